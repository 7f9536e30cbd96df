"""Reading and making the arrays of each framework."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import caches
from ..core import dtypes
from ..core.errors import ArrayError
from ..cuda import streams
from ..cuda.device import get_device, get_gpu
from . import transfer
from .adapter import HOST, ArrayAdapter, ArrayInfo, Column, Key, host_viewer
from .cupy_adapter import CuPyAdapter
from .device_array import DEVICE_ARRAY, DeviceArray
from .exchange import EXCHANGE, JaxAdapter
from .host import NUMPY
from .stored import STORED
from .torch_adapter import TorchAdapter

__all__ = [
    "DEVICE_ARRAY",
    "HOST",
    "NUMPY",
    "STORED",
    "ArrayAdapter",
    "ArrayInfo",
    "Column",
    "DeviceArray",
    "Key",
    "describe",
    "read_all",
    "read_one",
    "to_device",
]

_FRAMEWORKS: tuple[tuple[str, str, Callable[[], ArrayAdapter]], ...] = (
    ("torch", "Tensor", caches.lasting(TorchAdapter)),
    ("cupy", "ndarray", caches.lasting(CuPyAdapter)),
    ("jax", "Array", caches.lasting(JaxAdapter)),
    ("h5py", "Dataset", lambda: STORED),
)
_readers: dict[type, Callable[[Any], tuple[Any, int, Key]]] = {DeviceArray: DEVICE_ARRAY.read}


def _find_reader(array: Any) -> Callable[[Any], tuple[Any, int, Key]]:
    for module, class_name, adapter in _FRAMEWORKS:
        if isinstance(array, getattr(sys.modules.get(module), class_name, ())):
            return _readers.setdefault(type(array), adapter().read)
    if isinstance(array, np.ndarray):
        return _readers.setdefault(type(array), NUMPY.read)
    # These are not remembered by type: one class may hold host arrays and device arrays.
    exchanges = hasattr(array, "__dlpack_device__") or hasattr(array, "__cuda_array_interface__")
    return EXCHANGE.read if exchanges else NUMPY.read


def read_all(arrays: Iterable[Any]) -> tuple[list[Any], list[int], tuple[Key, ...]]:
    """For each array: what keeps its memory alive, its address, and its key."""
    owners, pointers, keys = [], [], []
    for array in arrays:
        owner, pointer, key = (_readers.get(type(array)) or _find_reader(array))(array)
        owners.append(owner)
        pointers.append(pointer)
        keys.append(key)
    return owners, pointers, tuple(keys)


def read_column(arrays: Sequence[Any]) -> Column:
    if len(set(map(type, arrays))) == 1 and (reader := _readers.get(type(arrays[0]))):
        return reader.__self__.read_column(arrays)  # type: ignore[attr-defined]
    owners, pointers, keys = read_all(arrays)
    return Column(owners, pointers, (NUMPY, keys))


def describe(key: Key) -> ArrayInfo:
    return key[0].describe(key)


def read_one(array: Any) -> tuple[Any, int, ArrayInfo]:
    """What keeps the array's memory alive, its address, and its description."""
    (owner,), (pointer,), (key,) = read_all([array])
    return owner, pointer, describe(key)


def outline(array: Any) -> tuple[int, ArrayInfo]:
    return (_readers.get(type(array)) or _find_reader(array)).__self__.outline(array)  # type: ignore[attr-defined]


def aliases_of(pointers: Sequence[int], keys: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """The position of each array that an earlier one repeats, with that one's."""
    first: dict[Any, int] = {}
    pairs = ((n, first.setdefault(array, n)) for n, array in enumerate(zip(pointers, keys)))
    return tuple(pair for pair in pairs if pair[0] != pair[1])


def shape_of(array: Any) -> tuple[int, ...]:
    return tuple(array.shape) if hasattr(array, "shape") else read_one(array)[2].layout.shape


def to_host(array: Any) -> np.ndarray:
    """A NumPy copy of any array."""
    owner, pointer, (adapter, layout, device, _) = read_one(array)
    if adapter is STORED:
        return to_host(np.asarray(array))
    if device != HOST:
        with get_device(device).current():
            _mirror, pointer = transfer.download_span(pointer, layout, adapter.home_stream(owner, device))
    values = host_viewer(layout)(pointer).astype(dtypes.to_numpy(layout.dtype))
    if layout.conj:
        np.conjugate(values, out=values)
    return np.negative(values, out=values) if layout.negated else values


def to_device(array: Any, device: str = "cuda", *, stream: Any = None) -> DeviceArray:
    """Copy a host array to a GPU. The order of its axes in memory is kept."""
    gpu = get_gpu(device)
    owner, pointer, info = read_one(array)
    if info.device != HOST:
        raise ArrayError(f"the array is already on cuda:{info.device}; pass it as it is")
    if info.adapter is STORED:
        return to_device(np.asarray(array), device, stream=stream)
    if info.layout.conj or info.layout.negated:
        return to_device(owner.resolve_conj().resolve_neg(), device, stream=stream)
    handle = streams.current_stream(gpu.index) if stream is None else streams.handle_of(stream)
    with gpu.current():
        result, _ = transfer.upload(pointer, info.layout, gpu.index, handle, wait=True)
        streams.synchronize(handle)
        DEVICE_ARRAY.adopt(result, handle)
    return result
