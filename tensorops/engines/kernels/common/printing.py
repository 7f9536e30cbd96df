"""Turning choices into CUDA C++. Nothing here chooses, and only numbers and our own type names are printed."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

from ....core import dtypes, semirings
from ....core.layout import reach
from ....core.problem import Problem, Scaling

C_TYPES = {
    "bool": "Bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "Half",
    "bfloat16": "BFloat",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
# An index is written in digits, fastest first; each has an extent and a stride.
Digits = Sequence[tuple[int, int]]


@cache
def header(name: str) -> str:
    """The text of a .cuh file, named by its folder and stem, such as "tile/stages"."""
    from importlib import resources

    return (resources.files(__package__.rpartition(".")[0]) / f"{name}.cuh").read_text(encoding="utf-8")


def needs_wide_indices(problem: Problem, extents: Sequence[int]) -> bool:
    """`extents` include whatever boxes overhang."""
    ranges = (reach(extents, tensor.strides, 1) for tensor in problem.tensors)
    return any(high - low >= 2**31 for low, high in ranges)


def _operators(problem: Problem) -> tuple[str, str]:
    """How to reduce and how to combine, in the names of numbers.cuh."""
    reduce, combine = problem.reduce.upper(), problem.combine.upper()
    if problem.combine == semirings.GUARDED_PRODUCT:
        return "GUARDED_MAX", combine
    if semirings.saturates(problem.reduce, problem.dtype):
        return reduce, "SATURATED_MUL" if problem.combine == "mul" else f"PLUS_UNDER_{reduce}"
    return reduce, combine


def _kept_infinity(problem: Problem) -> int:
    """The sign of the semiring's zero, if the problem is a cast that must keep it."""
    if not problem.is_copy:
        return 0
    zeros = semirings.recast_zero(problem.reduce, problem.combine, problem.inputs[0].dtype, problem.output.dtype)
    return 0 if zeros is None else 1 if problem.reduce == "min" else -1


def prelude(problem: Problem, wide_indices: bool) -> str:
    reduce, combine = _operators(problem)
    nothing = 0 if reduce == "GUARDED_MAX" else dtypes.identity(problem.reduce, problem.dtype)
    if math.isinf(nothing):
        value = f"__uint_as_float({0xFF800000 if nothing < 0 else 0x7F800000:#x}u)"
    else:
        value = f"(long long){int(nothing) % 2**64}ull"
    return (
        f"{header('common/hardware')}\n#define ALL_TYPES {', '.join(C_TYPES.values())}\n"
        + constants("constexpr bool", INDIRECT=problem.indirect, HAS_DEVICE_SCALARS=problem.scaling == Scaling.DEVICE)
        + constants("constexpr int", KEPT_INFINITY=_kept_infinity(problem))
        + f"{header('common/numbers')}\nusing Sum = {C_TYPES[problem.dtype]};\n"
        f"using Index = {'long long' if wide_indices else 'int'};\n"
        f"constexpr Operator REDUCE = {reduce}, COMBINE = {combine};\n"
        f"INLINE Sum nothing() {{ return plainly_converted<Sum>({value}); }}\n"
    )


def constants(prefix: str = "constexpr unsigned", **values: int) -> str:
    return f"{prefix} {', '.join(f'{name} = {int(value)}' for name, value in values.items())};\n"


def struct(name: str, lines: Iterable[str]) -> str:
    return f"struct {name} {{\n" + "".join(f"    {line.rstrip()}\n" for line in lines) + "};\n"


def digit(index: str, extents: Sequence[int], position: int) -> str:
    """One digit of `index`, which is less than the product of `extents`."""
    if extents[position] == 1:
        return "0"
    below, above = math.prod(extents[:position]), math.prod(extents[position + 1 :])
    return index + f" / {below}" * (below > 1) + f" % {extents[position]}" * (above > 1)


def offset(index: str, digits: Digits, cast: str = "int") -> str:
    """The sum of the digits of `index`, each times its stride."""
    merged: list[tuple[int, int]] = []
    for extent, stride in digits:
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0] * extent, merged[-1][1]
        elif extent > 1:
            merged.append((extent, stride))
    extents = [extent for extent, _ in merged]
    terms = [
        f"{cast}({digit(index, extents, position)})" + f" * {stride}" * (stride != 1)
        for position, (_, stride) in enumerate(merged)
        if stride
    ]
    return " + ".join(terms) or "0"


def offset_function(name: str, digits: Digits, cast: str = "int") -> str:
    return f"static INLINE {cast} {name}(unsigned i) {{ return {offset('i', digits, cast)}; }}"
