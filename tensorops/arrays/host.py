"""NumPy arrays, and whatever NumPy can read: scalars, lists, buffers."""

from typing import Any

import numpy as np

from ..core import dtypes
from ..core.descriptor import TensorDescriptor
from ..core.errors import ArrayError, OutOfMemoryError, ShapeError
from ..core.layout import Layout
from ..core.units import format_bytes
from .adapter import ALIGNMENTS, HOST, LOW_BITS, ArrayAdapter, ArrayInfo, Key, Maker

_MAX_AXES = 64


class NumPyAdapter(ArrayAdapter):
    name = "NumPy"

    def read(self, array: Any) -> tuple[Any, int, Key]:
        writable = isinstance(array, np.ndarray)
        if type(array) is not np.ndarray:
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

    def finish(self, result: Any) -> Any:
        return result if result.ndim else result[()]


def out_of_host_memory(needed_bytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"{format_bytes(needed_bytes)} of host memory are needed, and the system refused them")


def _converted(value: Any) -> np.ndarray:
    if value is None or isinstance(value, TensorDescriptor):
        raise ArrayError(f"expected an array, not {value!r:.80}; only plan takes TensorDescriptors")
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise ArrayError("a masked array would lose its mask; pass array.filled(0)")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArrayError(f"a {type(value).__name__} cannot be read as an array: {error}") from None


NUMPY = NumPyAdapter()
