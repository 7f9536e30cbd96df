"""A problem as a batch of BLAS matrix products, with no copy."""

from itertools import product
from typing import NamedTuple

from ..core.problem import Access, Problem
from .base import Declined


class Factor(NamedTuple):
    position: int  # among the problem's inputs
    operation: str  # "N", "T" or "C"
    leading: int


class Product(NamedTuple):
    """Column-major C (m by n) = op(A) (m by k) times op(B) (k by n), for each index of the `batch` modes."""

    m: int
    n: int
    k: int
    a: Factor
    b: Factor
    c_leading: int
    batch: tuple[int, ...]


def _leading(problem: Problem, tensor: Access, rows: int | None, columns: int | None) -> int | None:
    """The leading dimension, if the tensor holds a column-major matrix over these modes."""
    if rows is not None and tensor.strides[rows] != 1:
        return None
    height = 1 if rows is None else problem.extents[rows]
    leading = height if columns is None else tensor.strides[columns]
    return leading if leading >= height else None


def _factor(problem: Problem, position: int, rows: int | None, columns: int | None) -> Factor | None:
    tensor = problem.inputs[position]
    if not tensor.conj and (leading := _leading(problem, tensor, rows, columns)):
        return Factor(position, "N", leading)
    leading = _leading(problem, tensor, columns, rows)
    return Factor(position, "C" if tensor.conj else "T", leading) if leading else None


def as_product(problem: Problem) -> Product | Declined:
    """Read the problem as matrix products, in the way that gives the largest matrices."""
    if len(problem.inputs) != 2 or problem.stages or not problem.is_sum_product:
        return Declined("it is not a product of two tensors")
    _, first, second, summed = problem.groups
    if len(summed) > 1:
        return Declined("the summed modes do not merge into one stride")
    if any(stride < 0 for tensor in problem.tensors for stride in tensor.strides):
        return Declined("a stride is negative")
    k = summed[0] if summed else None
    if k is not None and not (problem.extents[k] and all(tensor.strides[k] for tensor in problem.inputs)):
        return Declined("the sum is empty, or runs over one operand alone")

    def extent(mode: int | None) -> int:
        return 1 if mode is None else problem.extents[mode]

    found = []
    for left, rows, columns in ((0, first, second), (1, second, first)):
        for m, n in product([*rows[:1], None], [*columns, None]):
            a, b = _factor(problem, left, m, k), _factor(problem, 1 - left, k, n)
            if a and b and (c_leading := _leading(problem, problem.output, m, n)):
                batch = tuple(mode for mode in problem.kept if mode not in (m, n))
                found.append(Product(extent(m), extent(n), extent(k), a, b, c_leading, batch))
    if not found:
        return Declined("no unit stride makes matrices of the operands, or one is conjugated but not transposed")
    return max(found, key=lambda option: (option.m * option.n, option.m))
