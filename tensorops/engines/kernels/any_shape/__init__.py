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
def _multiplying_source(a: str, b: str, out: str, dtype: str, width: int) -> str:
    return (
        printing.prelude(Problem((), (), Access((), out), dtype), wide_indices=False)
        + "".join(f"using {name} = {printing.C_TYPES[own]};\n" for name, own in (("A", a), ("B", b), ("Out", out)))
        + printing.constants("constexpr int", ITEMS=_items(dtypes.ITEMSIZE[dtype]), WIDTH=width)
        + printing.header("any_shape/boxes")
        + printing.header("any_shape/multiply")
    )


def _in_vectors(problem: Problem, width: int) -> list[Column] | None:
    """The columns with so many neighbours in the result as one item, if every tensor allows that."""
    (extent, *units), *others = _columns(problem)
    if width == 1 or problem.scaling or units[-1] != 1 or any(unit != 0 and unit != 1 for unit in units):
        return None
    bits = extent
    for n, tensor in enumerate(problem.tensors):
        if units[n] == 1:
            bits |= tensor.alignment // tensor.itemsize
            for column in others:
                bits |= column[1 + n]
    return None if bits % width else [(extent // width, units[0] * width, units[1] * width, width), *others]


def multiplication(problem: Problem, processors: int) -> KernelSpec:
    """For a product of two inputs that sums nothing. The problem's modes are in the result's order."""
    (a, b), width = problem.inputs, _WIDEST_ITEM // max(tensor.itemsize for tensor in problem.tensors)
    vectors, leader = _in_vectors(problem, width), int(problem.size(b) > problem.size(a))
    items = _items(_WIDEST_ITEM if vectors else dtypes.ITEMSIZE[problem.dtype])
    layout, words, boxes = walk(vectors or _columns(problem), leader, items, reads_in_order=False)
    runs_along = [bool(stride) for stride in vectors[0][1:3]] if vectors else (0, 0)
    shape = pack("6i" + layout, [problem.scaling, a.conj, b.conj, bool(vectors), *runs_along, *words])
    source = _multiplying_source(a.dtype, b.dtype, problem.output.dtype, problem.dtype, width)
    blocks = min(boxes, processors * _BLOCKS_PER_PROCESSOR)
    return KernelSpec("multiply", source, blocks, THREADS, 0, (0, 1, OUTPUT), shape)
