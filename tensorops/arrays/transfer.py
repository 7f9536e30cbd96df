"""Copies of whole arrays between the host and a GPU."""

from typing import Any

import numpy as np

from ..core.layout import Layout
from ..cuda import memory
from .adapter import host_viewer
from .device_array import DEVICE_ARRAY


def upload(pointer: int, layout: Layout, device: int, stream: int, *, wait: bool) -> tuple[Any, int]:
    """A DeviceArray of `layout.compacted()`. Unless the caller will `wait`, the source may change at once."""
    compact = layout.compacted()
    array, address = DEVICE_ARRAY.maker(compact, device)(stream)
    # The driver reads pinned memory late, and ordinary memory before it returns.
    if not wait or layout[:3] != compact[:3] or layout.swapped:
        staged = np.ndarray(compact.shape, array.dtype, strides=compact.byte_strides)
        staged[...] = host_viewer(layout)(pointer)
        pointer = staged.ctypes.data
    memory.upload(address, pointer, layout.nbytes, stream)
    return array, address


def download_span(pointer: int, layout: Layout, stream: int) -> tuple[np.ndarray, int]:
    """Host memory that mirrors all that the array reaches, and its first element's address there."""
    low, high = layout.reach
    mirror = np.empty(high - low, np.uint8)
    memory.download(mirror.ctypes.data, pointer + low, high - low, stream)
    return mirror, mirror.ctypes.data - low


def download_into(host_pointer: int, layout: Layout, device_pointer: int, stream: int) -> None:
    """Fill a host array from a device array of `layout.compacted()`."""
    compact = layout.compacted()
    if layout[:3] == compact[:3] and not layout.swapped:
        memory.download(host_pointer, device_pointer, layout.nbytes, stream)
    else:
        _mirror, pointer = download_span(device_pointer, compact, stream)
        host_viewer(layout)(host_pointer)[...] = host_viewer(compact)(pointer)
