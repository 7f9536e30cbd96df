"""The calls that NumPy itself must take: views, and those on objects or on arrays whose own library NumPy would ask."""

import string
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

# Bound now, since a program may put ours in their places.
from numpy import einsum as numpy_einsum
from numpy import matmul as numpy_matmul
from numpy import tensordot as numpy_tensordot
from numpy import transpose as numpy_transpose

from .. import caches
from ..arrays.host import unwrapped
from ..calls import notes
from ..calls.cache import bindings
from ..calls.compiled import Arguments, PublishedFunction, key_of
from ..core import notation
from ..core.errors import SubscriptError, TensorOpsError
from ..planner import paths

_SERVED_BY_US = ("torch", "cupy", "jax", "jaxlib", "tensorops")
_REASON = "Python objects, or arrays whose own library NumPy asks"


@cache
def _overrides(kind: type, protocol: str) -> bool:
    """Units, laziness or labels are then the array's own business, and reading its numbers would strip them."""
    method = getattr(kind, protocol, None)
    return method not in (None, getattr(np.ndarray, protocol)) and not any(
        base.__module__.partition(".")[0] in _SERVED_BY_US for base in kind.__mro__
    )


def _holds_objects(value: Any) -> bool:
    if hasattr(value, "dtype"):
        return getattr(value.dtype, "kind", None) == "O"
    if hasattr(value, "shape") or hasattr(value, "__array__"):
        return False  # Converting it could be costly.
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return False  # Reading it as an operand will say what is wrong.
    return array.dtype.kind == "O" and all(hasattr(item, "__mul__") for item in array.flat)


def _is_of(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_for_numpy(
    arrays: Sequence[Any],
    out: Any = None,
    protocol: str = "__array_function__",
    suits_dask: Callable[[Any], bool] = lambda array: True,
) -> bool:
    """Dask leaves `out` unwritten, and takes no tensors of PyTorch's. We then compute its arrays at the call."""
    for array in arrays if out is None else (*arrays, out):
        if not _overrides(type(array), protocol):  # type: ignore[arg-type]
            if _holds_objects(array):
                return True
        elif not _is_of(array, "dask.array", "Array") or (
            suits_dask(array) and out is None and not any(_is_of(other, "torch", "Tensor") for other in arrays)
        ):
            return True
    return False


def _refuse_masks(arrays: Sequence[Any]) -> None:
    """NumPy's products would count the masked elements, and so would Dask's einsum."""
    for array in arrays:
        if isinstance(array, np.ma.MaskedArray | list | tuple):
            unwrapped(array)


def is_for_numpy_einsum(arrays: Sequence[Any], out: Any, dtype: Any) -> bool:
    """Dask's einsum drops the masks of its blocks."""
    return _is_object(dtype) or is_for_numpy(arrays, out, suits_dask=_has_no_mask)


def _has_no_mask(lazy: Any) -> bool:
    return not isinstance(lazy._meta, np.ma.MaskedArray)


def is_for_numpy_matmul(arrays: Sequence[Any], options: dict[str, Any]) -> bool:
    """Dask's matmul takes no options."""
    out, dtype = options.get("out"), options.get("dtype")
    return _is_object(dtype) or is_for_numpy(arrays, out, "__array_ufunc__", lambda lazy: not options)


def _is_object(dtype: Any) -> bool:
    return dtype is not None and dtype in (object, np.object_, "O", "object")


def changed(**options: tuple[Any, Any]) -> dict[str, Any]:
    """Each comes with its default. Other libraries take few of NumPy's options, so defaults are left out."""
    return {
        name: value
        for name, (value, default) in options.items()
        if value is not default and not (isinstance(value, str) and value == default)
    }


def einsum(
    subscripts: notation.Subscripts,
    arrays: Sequence[Any],
    out: Any,
    dtype: Any,
    order: str,
    casting: str,
    optimize: Any,
) -> Any:
    _refuse_masks(arrays)
    order, optimize = "K" if order == "any" else order, _as_numpy_writes(optimize)
    given = changed(
        out=(out, None), dtype=(dtype, None), order=(order, "K"), casting=(casting, "safe"), optimize=(optimize, False)
    )
    # numpy.shape would itself be handed to the array's library, which may not have it.
    shapes = [array.shape if hasattr(array, "shape") else np.shape(array) for array in arrays]
    notes.handed_back("numpy", _REASON)
    return numpy_einsum(_in_letters(subscripts, shapes), *arrays, **given)


@caches.bounded(1024)
def _viewing_subscripts(subscripts: notation.Subscripts, rank: int) -> str | None:
    """In letters, if they only transpose one operand or take its diagonals."""
    shapes = [(2,) * rank]
    with suppress(TensorOpsError):
        (term,), output = notation.parse(subscripts, shapes)
        return _in_letters(subscripts, shapes) if set(term) == set(output) and rank else None
    return None


def _view(letters: str, array: np.ndarray) -> np.ndarray | None:
    try:
        view = numpy_einsum(letters, array)
    except ValueError:
        return None
    notes.handed_back("numpy", "it is a view")
    return view


def einsum_view(call_key: Any, subscripts: notation.Subscripts, array: Any) -> np.ndarray | None:
    """NumPy's view, where it gives one, since programs write through it. None leaves the call and its errors to us."""
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        return None
    if (letters := _viewing_subscripts(subscripts, array.ndim)) is None:
        return None
    if call_key is not None and (key := key_of(Arguments(call_key, (array,)), is_exact=False)):
        bindings.keep((key, "view"), PublishedFunction, partial(_view, letters)).publish(key)
    return _view(letters, array)


def _as_numpy_writes(optimize: Any) -> Any:
    """Its own search stands in for those that it lacks, since every path gives the same value."""
    if optimize is None or isinstance(optimize, bool):
        return optimize
    own = paths.frozen(optimize)
    if type(own) is tuple:
        return ["einsum_path", *own]
    return optimize if own in ("greedy", "optimal") else True


def _in_letters(subscripts: notation.Subscripts, shapes: Sequence[Sequence[int]]) -> str:
    """NumPy takes no other labels."""
    terms, output = notation.parse(subscripts, shapes)
    modes = dict.fromkeys(mode for term in terms for mode in term)
    if len(modes) > len(string.ascii_letters):
        raise SubscriptError(f"only NumPy can contract these operands, and {len(modes)} modes are past its limit of 52")
    letter = dict(zip(modes, string.ascii_letters))
    return notation.show_subscripts([[letter[mode] for mode in term] for term in terms], [letter[m] for m in output])


def tensordot(a: Any, b: Any, axes: Any) -> Any:
    _refuse_masks((a, b))
    notes.handed_back("numpy", _REASON)
    return numpy_tensordot(a, b, axes)


def matmul(a: Any, b: Any, options: dict[str, Any]) -> Any:
    """NotImplemented if their library lacks the product and, as xarray does, lets NumPy's einsum read them plainly."""
    _refuse_masks((a, b))
    notes.handed_back("numpy", _REASON)
    try:
        return numpy_matmul(a, b, **options)
    except NotImplementedError:
        if is_for_numpy((a, b), options.get("out")):
            raise
        return NotImplemented


def transpose(array: Any, axes: Any) -> Any:
    notes.handed_back("numpy", _REASON)
    result = numpy_transpose(array, axes.tolist() if isinstance(axes, np.ndarray) else axes)
    return result.copy() if isinstance(result, np.ndarray) else result
