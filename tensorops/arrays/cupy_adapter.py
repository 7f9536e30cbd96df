"""CuPy's arrays. The adapter is made when the first one is seen, so CuPy is never imported first."""

import math
from contextlib import AbstractContextManager
from typing import Any

from ..core import dtypes
from ..core.layout import Layout
from ..cuda.device import get_device
from .adapter import ALIGNMENTS, LOW_BITS, Allocator, ArrayAdapter, ArrayInfo, Key, Maker


class _RawStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class CuPyAdapter(ArrayAdapter):
    name = "CuPy"
    rank = 3
    follows_current_stream = has_compiled_path = True

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def read(self, array: Any) -> tuple[Any, int, Key]:
        data = array.data
        pointer = data.ptr
        return array, pointer, (self, array.shape, array.strides, array.dtype, data.device_id, pointer & LOW_BITS)

    def describe(self, key: Key) -> ArrayInfo:
        _, shape, strides, dtype, device, low_bits = key
        return ArrayInfo(self, Layout(shape, strides, dtypes.name_of(dtype), ALIGNMENTS[low_bits]), device)

    def maker(self, layout: Layout, device: int) -> Maker:
        cupy, shape, strides, nbytes = self._cupy, layout.shape, layout.byte_strides, layout.nbytes
        dtype = dtypes.to_numpy(layout.dtype)

        def make(stream: int) -> tuple[Any, int]:
            try:
                data = cupy.cuda.alloc(nbytes)
            except MemoryError:
                raise get_device(device).out_of_memory(nbytes) from None
            return cupy.ndarray(shape, dtype, data, strides), data.ptr

        return make

    def allocator(self, layout: Layout, device: int) -> Allocator:
        return Allocator(self._empty, dtypes.to_numpy(layout.dtype), MemoryError)

    def _empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        data = self._cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        return self._cupy.ndarray(shape, dtype, data, tuple([stride * dtype.itemsize for stride in strides]))

    def cached_bytes(self, device: int) -> int:
        with self._cupy.cuda.Device(device):
            return self._cupy.get_default_memory_pool().free_bytes()

    def current_stream(self, device: int) -> int:
        return self._cupy.cuda.get_current_stream(device).ptr

    def allocating_on(self, stream: int, device: int) -> AbstractContextManager[Any]:
        streams = self._cupy.cuda.Stream
        if hasattr(streams, "from_external"):
            return streams.from_external(_RawStream(stream))
        return self._cupy.cuda.ExternalStream(stream, device)  # CuPy 13
