"""Functions that take NumPy's arguments and follow `contract`'s rules for results."""

import operator
from collections.abc import Iterable, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np

from .. import caches
from ..arrays import read_one, shape_of
from ..arrays.torch_private import is_dynamo_reading
from ..builder.options import checked_once
from ..calls.compiled import run_known
from ..calls.dispatcher import dispatcher_for
from ..core import dtypes, notation
from ..core.errors import DTypeError, OptionError, ShapeError, SubscriptError, TensorOpsError
from ..core.options import Options
from ..planner import paths
from . import handing_over
from .contraction import contract_behind
from .profile.observing import is_wanted, observe
from .quick_functions import quick_function
from .tracing import is_zero

_K, _SAFE, _SAME_KIND, _OPTIMAL, _GREEDY = "K", "safe", "same_kind", "optimal", "greedy"
_DEFAULTS = tuple(Options())


def _options(dtype: Any, casting: str, order: str, optimize: Any = "auto") -> tuple[Any, ...]:
    return dtype, casting, order, optimize, *_DEFAULTS[4:]


def _order(order: Any) -> Any:
    """NumPy also takes None, and lower case."""
    return order.upper() if isinstance(order, str) and len(order) == 1 else order or "K"


def _ranks(arrays: Sequence[Any]) -> tuple[int, ...]:
    return tuple([len(array.shape) if hasattr(array, "shape") else np.ndim(array) for array in arrays])


def _as_numpy_reads(subscripts: str, arrays: Sequence[Any]) -> str:
    ranks = _ranks(arrays)
    if is_dynamo_reading():
        from .autograd import for_dynamo

        return for_dynamo.as_numpy_reads(subscripts, ranks)
    return notation.as_numpy_reads(subscripts, ranks)


@quick_function("einsum", dtype=(None,), order=(_K,), casting=(_SAFE,), optimize=(False, True, _OPTIMAL, _GREEDY))
def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str = "K",
    casting: str = "safe",
    optimize: Any = False,
    alpha: Any = 1,
    beta: Any = 0,
) -> Any:
    """numpy.einsum. A good path is sought even with `optimize=False`, since every path gives the same value.

    A transpose or a diagonal of a NumPy array is a view, as in NumPy. `alpha` and `beta` are as in `contract`.
    """
    if not operands:
        raise SubscriptError("pass subscripts and operands, or each operand followed by the list of its modes")
    subscripts, arrays, is_traced = operands[0], operands[1:], is_dynamo_reading()
    if type(subscripts) is not str:
        subscripts, arrays = notation.split_arguments(subscripts, arrays)
    is_default = not is_traced and dtype is None and order is _K and casting is _SAFE
    is_keyed = is_default and (type(optimize) is bool or optimize is _OPTIMAL or optimize is _GREEDY)
    call_key = (subscripts, "einsum") if is_keyed else None
    notation.check_operand_count(len(arrays))
    if isinstance(subscripts, str) and notation.may_have_two_readings(subscripts):
        subscripts = _as_numpy_reads(subscripts, arrays)
    is_scaled = not (is_zero(beta) and isinstance(alpha, (int, float)) and alpha == 1)
    may_view = len(arrays) == 1 and not is_traced and out is None and dtype is None and order == "K" and not is_scaled
    if may_view and (view := handing_over.einsum_view(call_key, subscripts, arrays[0])) is not None:
        return view
    if not is_traced and handing_over.is_for_numpy_einsum(arrays, out, dtype):
        if is_scaled:
            raise OptionError("only NumPy can contract these operands, and it takes no alpha or beta")
        return handing_over.einsum(subscripts, arrays, out, dtype, order, casting, optimize)
    if (order := _order(order)) in ("K", "A"):
        flags = [x.flags for x in arrays if isinstance(x, np.ndarray)]
        is_fortran = (
            flags and all(f.f_contiguous for f in flags) and any(order == "A" or not f.c_contiguous for f in flags)
        )
        order = "F" if is_fortran else "C"
    # NumPy's own searches are slow or poor on large networks; a path is taken as it is.
    is_search = optimize is False or (isinstance(optimize, str) and optimize in ("greedy", "optimal"))
    options = _options(dtype, casting, order, "auto" if is_search else paths.frozen(optimize))
    return contract_behind(call_key, subscripts, arrays, options, out, alpha, beta)


def _axes(axes: Any, rank: int, role: str) -> list[int]:
    try:
        given = [operator.index(axis) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    except TypeError:
        raise DTypeError(f"{role} must be integers, not {axes!r:.80}") from None
    if not all(-rank <= axis < rank for axis in given) or len({axis % rank for axis in given}) < len(given):
        raise ShapeError(f"{role} {tuple(given)} must be different axes of an array that has {rank}")
    return [axis % rank for axis in given]


def _tensordot_key(axes: Any) -> Any:
    """None unless `axes` has one of its usual forms."""
    if type(axes) is int:
        return "tensordot", axes
    if type(axes) in (tuple, list) and len(axes) == 2:
        left, right = axes
        if type(left) is type(right) is int:
            return "tensordot", (left, right)
        if (
            type(left) in (tuple, list)
            and type(right) in (tuple, list)
            and {int}.issuperset(map(type, (*left, *right)))
        ):
            return "tensordot", (tuple(left), tuple(right))
    return None


def _tensordot_modes(axes: Any, first: int, second: int) -> tuple[list[int], list[int], notation.Subscripts]:
    """For operands of these ranks: the axes of each that are summed, and the subscripts."""
    if hasattr(axes, "__index__") and not getattr(axes, "ndim", 0):
        axes = range(-axes, 0), range(axes)
    if not isinstance(axes, Sized) or not isinstance(axes, Iterable) or len(axes) != 2:
        raise ShapeError(f"axes must be a count, or the axes of a and those of b, not {axes!r:.80}")
    left, right = (_axes(own, rank, f"{name}'s axes") for own, rank, name in zip(axes, (first, second), "ab"))
    partners = dict(zip(right, left))
    modes = tuple(partners.get(axis, first + axis) for axis in range(second))
    return left, right, ((tuple(range(first)), modes), tuple(m for m in (*range(first), *modes) if m not in left))


_usual_tensordot_modes = caches.bounded(1024)(_tensordot_modes)


def _tensordot_subscripts(a: Any, b: Any, axes: Any) -> notation.Subscripts:
    try:
        return _tensordot_modes(axes, *_ranks((a, b)))[2]
    except (TensorOpsError, ValueError):  # The call itself says what is wrong.
        return "tensordot"


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """numpy.tensordot: sums over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    call_key = None
    if not is_dynamo_reading():
        if (call_key := _tensordot_key(axes)) and (result := run_known(call_key, (a, b))) is not None:
            return result
        if is_wanted():
            return observe(_tensordot_subscripts(a, b, axes), (a, b), partial(tensordot, a, b, axes))
        if call_key and type(a) is type(b) is np.ndarray:
            # The usual road to a first call takes as long as NumPy's whole function.
            subscripts = _usual_tensordot_modes(call_key[1], a.ndim, b.ndim)[2]
            if (result := dispatcher_for(subscripts, checked_once(_DEFAULTS, 2)).first_call((a, b))) is not None:
                return result
        if handing_over.is_for_numpy((a, b)):
            return handing_over.tensordot(a, b, axes)
    first, second = shape_of(a), shape_of(b)
    ranks = len(first), len(second)
    left, right, subscripts = (
        _usual_tensordot_modes(call_key[1], *ranks) if call_key else _tensordot_modes(axes, *ranks)
    )
    if [first[axis] for axis in left] != [second[axis] for axis in right]:
        raise ShapeError(
            f"tensordot cannot sum axes {tuple(left)} of shape {first} with axes {tuple(right)} of shape {second}"
        )
    return contract_behind(call_key, subscripts, (a, b), _DEFAULTS)


def transpose(a: Any, axes: Any = None) -> Any:
    """numpy.transpose, as a fresh array in C order and never a view."""
    call_key = None
    if not is_dynamo_reading():
        if axes is None or (type(axes) in (tuple, list) and {int}.issuperset(map(type, axes))):
            call_key = "transpose", None if axes is None else tuple(axes)
            if (result := run_known(call_key, (a,))) is not None:
                return result
        if is_wanted():
            return observe("transpose", (a,), partial(transpose, a, axes))
        if handing_over.is_for_numpy((a,)):
            return handing_over.transpose(a, axes)
    rank = len(shape_of(a))
    order = list(range(rank))[::-1] if axes is None else _axes(axes, rank, "axes")
    if len(order) != rank:
        raise ShapeError(f"axes {tuple(order)} must name each of the array's {rank} axes")
    return contract_behind(call_key, ((tuple(range(rank)),), tuple(order)), (a,), _DEFAULTS)


def _check_matmul(a: Sequence[int], b: Sequence[int]) -> None:
    if not a or not b or a[-1] != b[-min(2, len(b))]:
        raise ShapeError(
            f"matmul cannot multiply shapes {a} and {b}: the first's last axis must match the second's rows"
        )
    if any(m != n and m != 1 and n != 1 for m, n in zip(reversed(a[:-2]), reversed(b[:-2]))):
        raise ShapeError(f"matmul cannot multiply shapes {a} and {b}: their stacks do not broadcast")


def _matmul_subscripts(first_rank: int, second_rank: int) -> str:
    rows, columns = "i" * (first_rank > 1), "j" * (second_rank > 1)
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


def matmul(
    x1: Any, x2: Any, /, out: Any = None, *, casting: str = "same_kind", order: str = "K", dtype: Any = None
) -> Any:
    """numpy.matmul: vectors, matrices, and stacks of matrices that broadcast against each other."""
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    call_key = None
    if not is_dynamo_reading():
        is_default = dtype is None and casting is _SAME_KIND and order is _K
        if is_default and (result := run_known(call_key := ("matmul",), (x1, x2), out)) is not None:
            return result
        if is_wanted():
            again = partial(matmul, x1, x2, out, casting=casting, order=order, dtype=dtype)
            return observe(_matmul_subscripts(*_ranks((x1, x2))), (x1, x2), again)
        given = handing_over.changed(
            out=(out, None), casting=(casting, _SAME_KIND), order=(order, _K), dtype=(dtype, None)
        )
        is_for_numpy = handing_over.is_for_numpy_matmul((x1, x2), given)
        if is_for_numpy and (result := handing_over.matmul(x1, x2, given)) is not NotImplemented:
            return result
    a, b = shape_of(x1), shape_of(x2)
    _check_matmul(a, b)
    if out is not None and dtype is None:  # Unlike einsum, matmul leaves out's type out of the promotion.
        dtype = dtypes.promote(read_one(x)[2].layout.dtype for x in (x1, x2))
    subscripts = _matmul_subscripts(len(a), len(b))
    order = "C" if (order := _order(order)) in ("K", "A") else order
    return contract_behind(call_key, subscripts, (x1, x2), _options(dtype, casting, order), out)
