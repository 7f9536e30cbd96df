"""The least time that a call could take: to move its arrays once, or to do its arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

from ... import caches
from ...core import dtypes, notation
from ...core.errors import TensorOpsError
from ...core.target import Target
from ...planner.paths.quick import MOST_OPERANDS, quick_tree


@caches.bounded(1024)
def _flops(subscripts: notation.Subscripts, shapes: tuple[tuple[int, ...], ...]) -> int:
    """Along a quick path. It is 0 for what plain einsum cannot say, so that the bytes alone count."""
    if not 1 < len(shapes) <= MOST_OPERANDS:
        return 0
    try:
        terms, output, _ = notation.numbered(*notation.parse(subscripts, shapes))
        extents = list(notation.extents_of(terms, shapes).values())
    except TensorOpsError:
        return 0
    tree = quick_tree([tuple(dict.fromkeys(term)) for term in terms], output, extents, "auto")
    return 2 * sum(map(tree.work, tree.steps))


def floor_seconds(
    subscripts: notation.Subscripts, operands: Sequence[Any], result: Any, flops: int | None, target: Target
) -> float:
    """0 if the result's type is none of ours."""
    try:
        dtype = dtypes.name_of(result.dtype)
        arrays = [array for array in (*operands, result) if hasattr(array, "shape")]
        nbytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    except (AttributeError, TypeError, TensorOpsError):
        return 0.0
    if flops is None:
        flops = _flops(subscripts, tuple(tuple(getattr(operand, "shape", ())) for operand in operands))
    return target.floor_seconds(nbytes, flops, dtype)
