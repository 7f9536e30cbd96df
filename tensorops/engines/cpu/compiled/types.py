"""Which types and operators the compiled loops take, and the numbers by which they know them."""

from functools import cache

from .... import native
from ....core import dtypes
from ....core.problem import Problem, Scaling
from ....core.semirings import recast_zero

NONE = -1
# Sums and products wrap alike in every integer type, so the narrow ones borrow a wider one's loops.
_WRAPPING = {"uint64": "int64"} | dict.fromkeys(("int8", "uint8", "int16", "uint16", "uint32"), "int32")


@cache
def _contents() -> tuple[list[int], dict[str, int], dict[str, int]]:
    sizes, *lists = native.cpu_loops.contents()
    arithmetics, conversions = ({name: number for number, name in enumerate(names)} for names in lists)
    return sizes, arithmetics, conversions


def widest_vector_bytes() -> int:
    """Without the loops to ask, a guess for pricing BLAS."""
    return _contents()[0][-1] if native.cpu_loops else 32


def lane_type(problem: Problem) -> str:
    """The type in which the loops hold values."""
    if problem.is_plain_copy:
        return problem.output.dtype
    return _WRAPPING.get(problem.dtype, problem.dtype) if problem.is_sum_product or problem.is_copy else problem.dtype


def arithmetic(problem: Problem) -> int | None:
    operators = "add mul" if problem.is_copy else f"{problem.reduce} {problem.combine}"
    return NONE if problem.is_plain_copy else _contents()[1].get(f"{operators} {lane_type(problem)}")


def sum_of_products(dtype: str) -> int:
    return _contents()[1][f"add mul {dtype}"]


def conversion(source: str, target: str) -> int | None:
    """NONE if the bits stay, and None if the loops cannot do it. Booleans are converted too: any byte may be one."""
    if dtypes.KIND[source] in "iu" and dtypes.KIND[target] in "iu":
        if dtypes.ITEMSIZE[source] == dtypes.ITEMSIZE[target]:
            return NONE
        target = target.removeprefix("u")
    return NONE if source == target != "bool" else _contents()[2].get(f"{source} {target}")


def unsupported(problem: Problem) -> str:
    """Why the loops cannot run a problem. Empty if they can."""
    if 0 in problem.extents:
        return "an extent is 0"
    if problem.is_plain_copy:
        return ""
    if arithmetic(problem) is None or (problem.scaling and not problem.is_sum_product and not problem.is_copy):
        return f"there are no compiled loops for {problem.reduce} and {problem.combine} in {problem.dtype}"
    if problem.scaling == Scaling.DEVICE or any(t.negated or (t.conj and problem.is_copy) for t in problem.inputs):
        return "the compiled loops do not change signs in a copy, or read scalars on a GPU"
    lanes, out = lane_type(problem), problem.output.dtype
    if problem.is_copy and recast_zero(problem.reduce, problem.combine, problem.inputs[0].dtype, out):
        return "the compiled loops do not keep an infinity in a cast of integers"
    read = [tensor.dtype for tensor in problem.inputs] + [out] * problem.scaling.reads_out
    # A lane that is wider than the arithmetic holds only its low bits rightly, which is all that a narrow out keeps.
    keeps_too_much = dtypes.ITEMSIZE[out] > dtypes.ITEMSIZE[problem.dtype]
    for source, target in [*((dtype, lanes) for dtype in read), (lanes, out)]:
        if conversion(source, target) is None or keeps_too_much:
            return f"the compiled loops do not convert {source} to {target}"
    return ""
