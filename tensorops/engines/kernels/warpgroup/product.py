"""A problem as a batch of matrix products, in which each index runs over several modes."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ....core import dtypes
from ....core.problem import Access, Problem

SECTOR_BYTES = 32
_MUCH_LARGER = 4
_PIECES = {"full": 3, "tf32": 2, "fp16": 2, "bf16": 1}


class Method(IntEnum):
    """What the matrix units multiply. The kernel has the same names."""

    AS_HALVES = 0
    AS_PIECES = 1  # each single-precision number is a sum of bfloat16 pieces
    AS_DOUBLES = 2

    @property
    def word(self) -> str:
        return self.name.removeprefix("AS_").lower()


class Digit(NamedTuple):
    """An index counts through its digits, the first fastest. A mode may be cut into two digits."""

    mode: int
    extent: int
    unit: int = 1


Order = tuple[Digit, ...]
# Each digit's extent, and its stride in one tensor.
Steps = tuple[tuple[int, int], ...]


class Side(NamedTuple):
    """An operand, which is the elementwise product of some inputs, with the largest first."""

    inputs: tuple[int, ...]
    modes: tuple[int, ...]  # those that the other operand lacks


class Product(NamedTuple):
    method: Method
    sides: tuple[Side, Side]
    factors: tuple[int, ...]  # the inputs that multiply the sums
    batch: tuple[int, ...]
    summed: tuple[int, ...]
    # A second product multiplies the sums by this. It sums over the second side's modes, and its own take their place.
    onward: Side | None = None


def as_product(problem: Problem) -> Product | None:
    """The problem as a product, if one stage sums and the others only multiply, or if it is two products in a row."""
    stages, count = problem.stage_modes, len(problem.inputs)
    summing = [(reads, result) for reads, modes, result in stages if modes != result]
    if not problem.is_sum_product or any(len(reads) != 2 for reads, _, _ in stages):
        return None
    if any(dtypes.KIND[dtype] not in "fc" for dtype in (problem.dtype, *(t.dtype for t in problem.tensors))):
        return None
    if len(summing) != 1:
        return _as_two_products(problem) if len(summing) == len(stages) == 2 else None

    def leaves(value: int) -> list[int]:
        return [value] if value < count else [leaf for read in stages[value - count][0] for leaf in leaves(read)]

    reads, result = summing[0]
    inputs = [tuple(sorted(leaves(value), key=lambda n: -problem.size(problem.inputs[n]))) for value in reads]
    first, second = ({mode for n in side for mode in problem.inputs[n].modes} for side in inputs)
    factors = tuple(n for n in range(count) if n not in inputs[0] + inputs[1])
    if not result.issuperset(problem.kept):
        return None
    a, b = (
        Side(side, tuple(mode for mode in problem.kept if mode in modes))
        for side, modes in zip(inputs, (first - second, second - first))
    )
    batch = tuple(mode for mode in problem.kept if mode not in a.modes + b.modes)
    return Product(_method(problem, inputs[0] + inputs[1]), (a, b), factors, batch, tuple(problem.summed))


def _as_two_products(problem: Problem) -> Product | None:
    """The first product's sums stay with the threads that made them, so the second must keep its rows."""
    (pair, modes, middle), (reads, _, _) = problem.stage_modes
    method, summed, passed = _method(problem, range(3)), modes - middle, middle.difference(problem.kept)
    # Pieces need two long sums, and their sums take twice the registers.
    if method == Method.AS_PIECES or summed | passed != set(problem.summed):
        return None
    for order in (pair, pair[::-1]):
        inputs = *order, min(reads)
        a, b, c = (set(problem.inputs[n].modes) for n in inputs)
        if summed <= a & b and passed <= (b & c) - a:
            left, right, onward = (
                Side((n,), tuple(sorted(own))) for n, own in zip(inputs, (a - b - c, passed, c - a - b))
            )
            batch = tuple(mode for mode in problem.kept if mode not in left.modes + onward.modes)
            return Product(method, (left, right), (), batch, tuple(sorted(summed)), onward)
    return None


def _method(problem: Problem, inputs: Sequence[int]) -> Method:
    if dtypes.part_size(problem.dtype) == 8:
        return Method.AS_DOUBLES
    # A product of two inputs is rounded to the type that intermediates are held in.
    types = {problem.inputs[n].dtype for n in inputs} | ({problem.held} if len(inputs) > 2 else set())
    is_narrow = problem.dtype == "float32" and len(types) == 1 and types <= set(dtypes.HALVES)
    return Method.AS_HALVES if is_narrow else Method.AS_PIECES


def pieces_of(problem: Problem, product: Product) -> int:
    return _PIECES[problem.precision] if product.method == Method.AS_PIECES else 1


def pairs_pieces(problem: Problem, product: Product) -> bool:
    """Whether pieces are multiplied in a way that is symmetric in the operands, so that x @ x.T is symmetric.

    That takes more registers, and so is kept for what may be such a product: like sides, and no factor after them.
    """
    first, second = ((problem.volume(side.modes), len(side.inputs)) for side in product.sides)
    return pieces_of(problem, product) > 1 and first == second and not product.factors


def volume(order: Order) -> int:
    return math.prod(digit.extent for digit in order)


def steps(tensor: Access, order: Order) -> Steps:
    """The order's steps in this tensor. Digits that continue each other there are merged."""
    merged: list[tuple[int, int]] = []
    for mode, extent, unit in order:
        stride = tensor.strides[mode] * unit
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0] * extent, merged[-1][1]
        else:
            merged.append((extent, stride))
    return tuple(merged)


def ordered(problem: Problem, modes: Sequence[int], tensor: Access) -> Order:
    """The modes in the tensor's order, with those that it lacks last."""
    by_stride = sorted(modes, key=lambda mode: abs(tensor.strides[mode]) or math.inf)
    return tuple(Digit(mode, problem.extents[mode]) for mode in by_stride)


def orders(problem: Problem, modes: Sequence[int], a: Access, b: Access) -> list[Order]:
    """The ways to count through these modes that suit two tensors which have them."""
    leaders = [tensor for tensor in (a, b) if tensor.modes and tensor.modes[0] in modes]
    if len({tensor.modes[0] for tensor in leaders}) < 2:
        # Even if its fastest mode is not among these, a much larger tensor gains from longer runs.
        larger = [b] * (problem.size(b) > _MUCH_LARGER * problem.size(a))
        return list(dict.fromkeys(ordered(problem, modes, tensor) for tensor in [(leaders or [a])[0], *larger]))
    found = [ordered(problem, modes, tensor) for tensor in leaders]
    return list(dict.fromkeys([*found, _crossed(problem, found[0], a, b), _crossed(problem, found[1], b, a)]))


def _crossed(problem: Problem, order: Order, a: Access, b: Access) -> Order:
    """A sector of each tensor's fastest mode comes first, so that a tile uses all of the sectors that it touches."""
    inner = {
        t.modes[0]: next(n for n in range(SECTOR_BYTES // t.itemsize, 0, -1) if problem.extents[t.modes[0]] % n == 0)
        for t in (a, b)
    }
    outer = [Digit(mode, problem.extents[mode] // size, size) for mode, size in inner.items()]
    digits = [*(Digit(*item) for item in inner.items()), *outer, *(d for d in order if d.mode not in inner)]
    return tuple(digit for digit in digits if digit.extent > 1)
