"""NumPy arrays, and whatever NumPy can read: scalars, lists, buffers."""

import array as array_module
import sys
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.descriptor import TensorDescriptor
from ..core.errors import ArrayError, OutOfMemoryError, ShapeError
from ..core.formulas import value_of
from ..core.layout import Layout
from ..core.units import format_bytes
from .adapter import ALIGNMENTS, HOST, LOW_BITS, Allocator, ArrayAdapter, ArrayInfo, Key, Maker

# The subclasses of ndarray that only carry tags, as PySCF's do. The compiled path reads this set.
TAGGED_TYPES: set[type] = set()
_MOST_TAGGED_TYPES = 256
_MAX_AXES = 64
_PLAIN = frozenset({bool, int, float, complex, np.ndarray})
# These sequences cannot hold arrays.
_FLAT = (str, bytes, bytearray, memoryview, range, array_module.array)


class NumPyAdapter(ArrayAdapter):
    name = "NumPy"
    has_compiled_path = True

    def read(self, array: Any) -> tuple[Any, int, Key]:
        writable = isinstance(array, np.ndarray)
        if type(array) is not np.ndarray:
            _note_if_tagged(type(array))
            array = _converted(array)
        pointer = array.ctypes.data
        key = self, array.shape, array.strides, array.dtype, pointer & LOW_BITS, writable and array.flags.writeable
        return array, pointer, key

    def describe(self, key: Key) -> ArrayInfo:
        _, shape, strides, dtype, low_bits, writable = key
        layout = Layout(shape, strides, dtypes.name_of(dtype), ALIGNMENTS[low_bits], swapped=not dtype.isnative)
        return ArrayInfo(self, layout, HOST, writable)

    def maker(self, layout: Layout, device: int) -> Maker:
        if len(layout.shape) > _MAX_AXES:
            raise ShapeError(f"the result has {len(layout.shape)} axes, past NumPy's limit of {_MAX_AXES}")
        shape, strides, dtype = layout.shape, layout.byte_strides, dtypes.to_numpy(layout.dtype)

        def make(stream: int) -> tuple[Any, int]:
            try:
                array = np.ndarray(shape, dtype, strides=strides)
            except MemoryError:
                raise out_of_host_memory(layout.nbytes) from None
            return array, array.ctypes.data

        return make

    def allocator(self, layout: Layout, device: int) -> Allocator:
        strides = [value_of(s) for extent, s in zip(layout.shape, layout.byte_strides) if value_of(extent) > 1]
        make = _empty_in_c_order if strides == sorted(strides, reverse=True) else _empty
        return Allocator(make, dtypes.to_numpy(layout.dtype), MemoryError, None if layout.shape else itemgetter(()))

    def finish(self, result: Any) -> Any:
        return result if result.ndim else result[()]


def _empty_in_c_order(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.empty(shape, dtype)


def _empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, strides=[stride * dtype.itemsize for stride in strides])


def _note_if_tagged(kind: type) -> None:
    """A subclass that has no mask, and leaves NumPy's functions alone, is read as a plain array."""
    if issubclass(kind, np.ndarray) and len(TAGGED_TYPES) < _MOST_TAGGED_TYPES and not hasattr(kind, "mask"):
        protocols = "__array_function__", "__array_ufunc__"
        if all(getattr(kind, name) is getattr(np.ndarray, name) for name in protocols):
            TAGGED_TYPES.add(kind)


def out_of_host_memory(needed_bytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"{format_bytes(needed_bytes)} of host memory are needed, and the system refused them")


def _converted(value: Any) -> np.ndarray:
    if value is None or isinstance(value, TensorDescriptor):
        raise ArrayError(f"expected an array, not {value!r:.80}; only plan takes TensorDescriptors")
    try:
        return np.asarray(unwrapped(value))
    except ArrayError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArrayError(f"a {type(value).__name__} cannot be read as an array: {error}") from None


def unwrapped(value: Any) -> Any:
    """Nested lists of numbers and plain arrays with the same values. numpy.asarray would drop masks and units."""
    if type(value) in _PLAIN or isinstance(value, np.generic):
        return value
    if isinstance(value, Sequence) and not isinstance(value, _FLAT) and not hasattr(value, "__array__"):
        return value if _PLAIN.issuperset(map(type, value)) else list(map(unwrapped, value))
    if (dask := sys.modules.get("dask.array")) and isinstance(value, dask.Array):
        return unwrapped(value.compute())
    refuse_loss(value)
    array = np.asanyarray(value)  # A wrapper, such as a NetCDF variable, may hand over a masked array.
    refuse_loss(array)
    return array if array.dtype != object else value


def refuse_loss(value: Any) -> None:
    if (xarray := sys.modules.get("xarray")) and isinstance(value, (xarray.DataArray, xarray.Variable)):
        refuse_loss(value.data)
        return
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise ArrayError("a masked array would lose its mask; pass array.filled(0)")
    # A unit on an array that NumPy treats as any other is only a note, which NumPy drops too.
    if getattr(type(value), "__array_function__", None) not in (None, np.ndarray.__array_function__):
        unit = next((str(own) for name in ("unit", "units") if (own := getattr(value, name, None)) is not None), "")
        if unit and not unit.endswith("dimensionless"):
            raise ArrayError(f"a {type(value).__name__} would lose its unit, {unit:.40}; pass its plain values")


NUMPY = NumPyAdapter()
