"""The few operations that prepare positions, in the library whose arrays a call has."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ... import caches
from ...cuda import streams
from ...cuda.device import get_device
from .. import HOST, ArrayAdapter, to_device, to_host


class OnHost:
    """NumPy does the work, also for the CPU's arrays of other frameworks."""

    device = HOST

    def working(self) -> AbstractContextManager[Any]:
        """The other methods are called inside this."""
        return nullcontext() if self.device == HOST else get_device(self.device).current()

    def stream(self) -> int | None:
        """Give the stream on which the work is queued, if there is one."""
        return None

    def is_capturing(self) -> bool:
        return (stream := self.stream()) is not None and streams.is_capturing(stream)

    def taken(self, array: Any) -> Any:
        """Give an array of integers as one that this library works on."""
        return array if type(array) is np.ndarray else to_host(array)

    def placed(self, array: Any) -> Any:
        """Give what a call takes for an array that this library has made."""
        return array

    def bounds(self, array: Any) -> tuple[int, int]:
        return int(array.min()), int(array.max())

    def narrowed(self, array: Any) -> Any:
        """Copy to int32, in C order."""
        return np.array(array, np.int32, order="C")

    def arange(self, count: int) -> Any:
        return np.arange(count, dtype=np.int32)

    def sorted(self, keys: Any, size: int) -> tuple[Any, Any]:
        """Give the stable order of a flat array, and for each key below `size` where its entries end in that order."""
        # NumPy's vectorised sort is several times quicker than its stable one, and a key's place breaks the ties.
        pairs = np.left_shift(keys, 32, dtype=np.int64)
        pairs |= self.arange(len(keys))
        pairs.sort()
        return pairs.astype(np.int32), np.cumsum(np.bincount(keys, minlength=size), dtype=np.int32)


class Uploading(OnHost):
    """For arrays on a GPU whose library cannot be asked to sort. The tables are DeviceArrays."""

    def __init__(self, device: int) -> None:
        self.device = device

    def placed(self, array: Any) -> Any:
        return to_device(array, f"cuda:{self.device}")


class _OnGpu(OnHost):
    def __init__(self, adapter: ArrayAdapter, device: int) -> None:
        self._adapter, self.device = adapter, device

    def stream(self) -> int:
        return self._adapter.current_stream(self.device)


class WithCuPy(_OnGpu):
    def taken(self, array: Any) -> Any:
        return sys.modules["cupy"].asarray(array)

    def narrowed(self, array: Any) -> Any:
        return array.astype(np.int32, order="C")

    def arange(self, count: int) -> Any:
        return sys.modules["cupy"].arange(count, dtype=np.int32)

    def sorted(self, keys: Any, size: int) -> tuple[Any, Any]:
        order = keys.argsort()  # CuPy's is stable.
        return self.narrowed(order), self.narrowed(keys[order].searchsorted(self.arange(size), "right"))


class WithTorch(_OnGpu):
    def __init__(self, adapter: ArrayAdapter, device: int) -> None:
        super().__init__(adapter, device)
        self._torch, self._place = sys.modules["torch"], f"cuda:{device}"

    def taken(self, array: Any) -> Any:
        tensor = self._torch.as_tensor(array, device=self._place)
        return tensor if tensor.dtype.is_signed else tensor.long()  # PyTorch cannot compare wide unsigned types.

    def bounds(self, array: Any) -> tuple[int, int]:
        return tuple(self._torch.stack(array.aminmax()).tolist())

    def narrowed(self, array: Any) -> Any:
        return array.to(self._torch.int32, copy=True, memory_format=self._torch.contiguous_format)

    def arange(self, count: int) -> Any:
        return self._torch.arange(count, dtype=self._torch.int32, device=self._place)

    def sorted(self, keys: Any, size: int) -> tuple[Any, Any]:
        ascending, order = keys.sort(stable=True)
        return order.int(), self._torch.searchsorted(ascending, self.arange(size), right=True, out_int32=True)


ON_HOST = OnHost()
_uploading = caches.lasting(Uploading)  # All such libraries share one set of tables.


@caches.lasting
def library_for(adapter: ArrayAdapter, device: int) -> OnHost:
    if device == HOST:
        return ON_HOST
    kind = {"PyTorch": WithTorch, "CuPy": WithCuPy}.get(adapter.name)
    return kind(adapter, device) if kind else _uploading(device)
