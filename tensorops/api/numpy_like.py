"""Functions that take NumPy's arguments and follow `contract`'s rules for results."""

import operator
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from numpy import einsum as numpy_einsum  # Bound now, since a program may put ours in its place.

from ..arrays import read_one, shape_of
from ..core import dtypes
from ..core.errors import DTypeError, ShapeError, SubscriptError
from .contraction import contract


def einsum(
    *operands: Any, out: Any = None, dtype: Any = None, order: str = "K", casting: str = "safe", optimize: Any = False
) -> Any:
    """numpy.einsum. A good path is sought even with `optimize=False`, since every path gives the same value."""
    if not operands:
        raise SubscriptError("pass subscripts and operands, or each operand followed by the list of its modes")
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    if any(x.dtype == object for x in arrays) or (dtype is not None and dtype in (object, "O", "object")):
        # Only NumPy can multiply Python objects.
        options: dict[str, Any] = {"out": out, "order": order, "casting": casting, "optimize": optimize}
        return numpy_einsum(*operands, **options, **({} if dtype is None else {"dtype": dtype}))
    order = order.upper() if isinstance(order, str) else order or "K"
    if order in ("K", "A"):
        is_fortran = all(x.flags.f_contiguous for x in arrays) and any(
            order == "A" or not x.flags.c_contiguous for x in arrays
        )
        order = "F" if is_fortran else "C"
    # NumPy's own searches are slow or poor on large networks; a path is taken as it is.
    is_search = optimize is False or (isinstance(optimize, str) and optimize in ("greedy", "optimal"))
    return contract(
        *operands, out=out, dtype=dtype, order=order, casting=casting, optimize="auto" if is_search else optimize
    )


def _axes(axes: Any, rank: int, role: str) -> list[int]:
    try:
        given = [operator.index(axis) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    except TypeError:
        raise DTypeError(f"{role} must be integers, not {axes!r:.80}") from None
    if not all(-rank <= axis < rank for axis in given) or len({axis % rank for axis in given}) < len(given):
        raise ShapeError(f"{role} {tuple(given)} must be different axes of an array that has {rank}")
    return [axis % rank for axis in given]


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """numpy.tensordot: sums over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    first, second = shape_of(a), shape_of(b)
    if hasattr(axes, "__index__") and not getattr(axes, "ndim", 0):
        axes = range(-axes, 0), range(axes)
    if not isinstance(axes, Sized) or not isinstance(axes, Iterable) or len(axes) != 2:
        raise ShapeError(f"axes must be a count, or the axes of a and those of b, not {axes!r:.80}")
    left, right = (_axes(own, len(shape), f"{name}'s axes") for own, shape, name in zip(axes, (first, second), "ab"))
    if [first[axis] for axis in left] != [second[axis] for axis in right]:
        raise ShapeError(
            f"tensordot cannot sum axes {tuple(left)} of shape {first} with axes {tuple(right)} of shape {second}"
        )
    modes = [left[right.index(axis)] if axis in right else len(first) + axis for axis in range(len(second))]
    output = [mode for mode in (*range(len(first)), *modes) if mode not in left]
    return contract(a, list(range(len(first))), b, modes, output)


def transpose(a: Any, axes: Any = None) -> Any:
    """numpy.transpose, as a fresh array in C order and never a view."""
    rank = len(shape_of(a))
    order = list(range(rank))[::-1] if axes is None else _axes(axes, rank, "axes")
    if len(order) != rank:
        raise ShapeError(f"axes {tuple(order)} must name each of the array's {rank} axes")
    return contract(a, list(range(rank)), order)


def matmul(
    x1: Any, x2: Any, /, out: Any = None, *, casting: str = "same_kind", order: str = "K", dtype: Any = None
) -> Any:
    """numpy.matmul: vectors, matrices, and stacks of matrices that broadcast against each other."""
    a, b = shape_of(x1), shape_of(x2)
    if not a or not b or a[-1] != b[-min(2, len(b))]:
        raise ShapeError(
            f"matmul cannot multiply shapes {a} and {b}: the first's last axis must match the second's rows"
        )
    try:
        np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ShapeError(f"matmul cannot multiply shapes {a} and {b}: their stacks do not broadcast") from None
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if out is not None and dtype is None:  # Unlike einsum, matmul leaves out's type out of the promotion.
        dtype = dtypes.promote(read_one(x)[2].layout.dtype for x in (x1, x2))
    rows, columns = "i" * (len(a) > 1), "j" * (len(b) > 1)
    subscripts = f"...{rows}k,...k{columns}->...{rows}{columns}"
    return contract(
        subscripts, x1, x2, out=out, casting=casting, order="C" if order in ("K", "A") else order, dtype=dtype
    )
