"""The calls that NumPy itself must take: on Python objects, and on arrays whose own library NumPy would ask."""

import string
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

# Bound now, since a program may put ours in their places.
from numpy import einsum as numpy_einsum
from numpy import matmul as numpy_matmul
from numpy import tensordot as numpy_tensordot
from numpy import transpose as numpy_transpose

from ..core import notation
from ..core.errors import SubscriptError

__all__ = ["changed", "einsum", "is_for_numpy", "is_object", "numpy_matmul", "numpy_tensordot", "transpose"]

_SERVED_BY_US = ("torch", "cupy", "jax", "jaxlib")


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


def is_for_numpy(arrays: Sequence[Any], out: Any = None, protocol: str = "__array_function__") -> bool:
    for array in arrays if out is None else (*arrays, out):
        if _overrides(type(array), protocol) or _holds_objects(array):  # type: ignore[arg-type]
            return True
    return False


def is_object(dtype: Any) -> bool:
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
    given = changed(
        out=(out, None), dtype=(dtype, None), order=(order, "K"), casting=(casting, "safe"), optimize=(optimize, False)
    )
    # numpy.shape would itself be handed to the array's library, which may not have it.
    shapes = [array.shape if hasattr(array, "shape") else np.shape(array) for array in arrays]
    return numpy_einsum(_in_letters(subscripts, shapes), *arrays, **given)


def _in_letters(subscripts: notation.Subscripts, shapes: Sequence[Sequence[int]]) -> str:
    """NumPy takes no other labels."""
    terms, output = notation.parse(subscripts, shapes)
    modes = dict.fromkeys(mode for term in terms for mode in term)
    if len(modes) > len(string.ascii_letters):
        raise SubscriptError(f"only NumPy can contract these operands, and {len(modes)} modes are past its limit of 52")
    letter = dict(zip(modes, string.ascii_letters))
    return notation.show_subscripts([[letter[mode] for mode in term] for term in terms], [letter[m] for m in output])


def transpose(array: Any, axes: Any) -> Any:
    result = numpy_transpose(array, axes)
    return result.copy() if isinstance(result, np.ndarray) else result
