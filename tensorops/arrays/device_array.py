"""DeviceArray: enough of a GPU array to keep data there when NumPy is all that is installed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.errors import ArrayError
from ..core.layout import Layout
from ..cuda import memory, streams
from ..cuda.device import get_device
from . import dlpack
from .adapter import ArrayAdapter, ArrayInfo, Key, Maker
from .consumers import keeper_of


class DeviceArray:
    """An array on a GPU, as `to_device` and `contract` return it.

    It has no arithmetic. `to_numpy` brings it back; PyTorch, CuPy and JAX take it without a copy,
    through DLPack or `__cuda_array_interface__`.
    """

    __slots__ = ("__weakref__", "_layout", "_memory")
    _layout: Layout
    _memory: memory.Allocation

    def __init__(self) -> None:
        raise ArrayError("make a DeviceArray with tensorops.to_device")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._layout.strides

    @property
    def dtype(self) -> np.dtype:
        return dtypes.to_numpy(self._layout.dtype)

    @property
    def device(self) -> str:
        return f"cuda:{self._memory.device.index}"

    def _view(self, shape: Sequence[int], strides: Sequence[int]) -> "DeviceArray":
        """The same memory under other axes. Like every DeviceArray, the view must cover it with no gaps."""
        view, layout = object.__new__(DeviceArray), self._layout
        byte_strides = tuple(stride * layout.itemsize for stride in strides)
        view._layout, view._memory = layout._replace(shape=tuple(shape), byte_strides=byte_strides), self._memory
        return view

    def to_numpy(self) -> np.ndarray:
        """A copy on the host. Waits for the work that writes this array."""
        copy = np.ndarray(self.shape, self.dtype, strides=self._layout.byte_strides)
        with self._memory.device.current():
            memory.download(copy.ctypes.data, self._memory.pointer, self.nbytes, self._memory.stream)
        return copy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ArrayError("a DeviceArray cannot reach the host without a copy")
        return np.asarray(self.to_numpy(), dtype)

    def __reduce__(self) -> Any:
        raise ArrayError("a DeviceArray cannot be pickled or copied; use to_numpy and to_device")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._layout.dtype == "bfloat16":
            raise AttributeError("__cuda_array_interface__ has no bfloat16; use DLPack")
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self._layout.byte_strides,
            "typestr": self.dtype.str,
            "data": (self._memory.pointer if self.size else 0, False),
            "stream": self._memory.stream or streams.LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.GPU_DEVICES[0], self._memory.device.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only lent where it lies; to_numpy copies it to the host")
        with self._memory.device.current():
            if stream != -1:
                handle = streams.handle_of(stream or streams.DEFAULT_STREAM)
                self._memory.share_with(handle, keeper_of(handle, self._memory.device.index) if handle else None)
        return dlpack.lend(self._memory, self._memory.pointer, self._layout, self.__dlpack_device__(), max_version)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.shape} {self._layout.dtype} on {self.device}>"


class DeviceArrayAdapter(ArrayAdapter):
    name = "DeviceArray"
    rank = 1

    def read(self, array: Any) -> tuple[Any, int, Key]:
        return array, array._memory.pointer, (self, array._layout, array._memory.device.index)

    def describe(self, key: Key) -> ArrayInfo:
        return ArrayInfo(*key)

    def maker(self, layout: Layout, device: int) -> Maker:
        gpu, nbytes = get_device(device), layout.nbytes

        def make(stream: int) -> tuple[Any, int]:
            array = object.__new__(DeviceArray)
            array._layout, array._memory = layout, memory.Allocation(nbytes, gpu, stream)
            return array, array._memory.pointer

        return make

    def home_stream(self, owner: Any, device: int) -> int:
        return owner._memory.stream

    def adopt(self, result: Any, stream: int) -> None:
        result._memory.move_to(stream)

    def note_written(self, out: Any, owner: Any, stream: int) -> None:
        out._memory.move_to(stream)


DEVICE_ARRAY = DeviceArrayAdapter()
