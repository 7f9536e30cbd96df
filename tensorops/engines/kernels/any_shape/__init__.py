"""The kernels that recipes use beside the general one. They take their shapes at run time, so each compiles once."""

from collections.abc import Sequence
from functools import cache

from ....core import dtypes
from ....core.formulas import pack
from ....core.problem import Access, Problem
from ..common import printing
from ..common.spec import OUTPUT, KernelSpec
from .boxes import THREADS, Column, walk

_BLOCKS_PER_PROCESSOR, _WIDEST_ITEM = 3, 16
# A box of the widest items, with one in 32 left empty.
_SHARED_BYTES = THREADS * 4 * _WIDEST_ITEM * 33 // 32
_CONJUGATING = {8: (1 << 63, 1 << 63), 16: (0, 1 << 63)}


def _items(itemsize: int) -> int:
    """That a thread holds at once."""
    return 4 if itemsize == _WIDEST_ITEM else 8


def _columns(problem: Problem) -> list[Column]:
    strides = problem.inputs[0].strides, problem.inputs[-1].strides, problem.output.strides
    return list(zip(problem.extents, *strides)) or [(1, 1, 1, 1)]


def _widened(columns: Sequence[Column], itemsize: int, alignment: int) -> tuple[Sequence[Column], int]:
    """If both tensors run along one mode, several of its elements move as one item."""
    extent, source_stride, _, target_stride = columns[0]
    if source_stride != 1 or target_stride != 1:
        return columns, itemsize
    bits = extent | min(alignment, _WIDEST_ITEM) // itemsize
    for _, source_stride, _, target_stride in columns[1:]:
        bits |= source_stride | target_stride
    width = bits & -bits
    return [
        (extent // width, 1, 0, 1),
        *((n, a // width, 0, b // width) for n, a, _, b in columns[1:]),
    ], itemsize * width


@cache
def _transposing_source() -> str:
    return "".join(map(printing.header, ("common/hardware", "any_shape/boxes", "any_shape/transpose")))


def transposition(problem: Problem, processors: int) -> KernelSpec:
    """For an unscaled copy that changes no type. The problem's modes are in the result's order."""
    (source,), output = problem.inputs, problem.output
    columns, itemsize = _widened(_columns(problem), source.itemsize, min(source.alignment, output.alignment))
    layout, words, boxes = walk(columns, 0, _items(itemsize), reads_in_order=True)
    shape = pack("2QI" + layout, [*(_CONJUGATING[source.itemsize] if source.conj else (0, 0)), itemsize, *words])
    blocks = min(boxes, processors * _BLOCKS_PER_PROCESSOR)
    return KernelSpec("transpose", _transposing_source(), blocks, THREADS, _SHARED_BYTES, (0, OUTPUT), shape)


@cache
def _multiplying_source(a: str, b: str, out: str, dtype: str) -> str:
    return (
        printing.prelude(Problem((), (), Access((), out), dtype), wide_indices=False)
        + "".join(f"using {name} = {printing.C_TYPES[own]};\n" for name, own in (("A", a), ("B", b), ("Out", out)))
        + printing.constants("constexpr int", ITEMS=_items(dtypes.ITEMSIZE[dtype]))
        + printing.header("any_shape/boxes")
        + printing.header("any_shape/multiply")
    )


def multiplication(problem: Problem, processors: int) -> KernelSpec:
    """For a product of two inputs that sums nothing. The problem's modes are in the result's order."""
    a, b = problem.inputs
    leader = int(problem.size(b) > problem.size(a))
    layout, words, boxes = walk(_columns(problem), leader, _items(dtypes.ITEMSIZE[problem.dtype]), reads_in_order=False)
    shape = pack("3i" + layout, [problem.scaling, a.conj, b.conj, *words])
    source = _multiplying_source(a.dtype, b.dtype, problem.output.dtype, problem.dtype)
    return KernelSpec(
        "multiply", source, min(boxes, processors * _BLOCKS_PER_PROCESSOR), THREADS, 0, (0, 1, OUTPUT), shape
    )
