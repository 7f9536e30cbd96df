"""Device memory from a stream-ordered pool, and copies to and from it."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from .. import caches
from ..core import needs
from ..core.errors import DeviceError
from . import lifetimes, streams
from .device import Device, check, driver


@caches.lasting
def _pool(device: Device) -> Any:
    if reason := needs.unmet("own memory", device.target):
        raise DeviceError(f"cuda:{device.index} cannot hold the arrays: {reason}")
    api = driver()
    properties = api.CUmemPoolProps()
    properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.index
    pool = check(api.cuMemPoolCreate(properties))
    # By default every synchronisation would give the memory back, and a loop would map it anew each time.
    threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    check(api.cuMemPoolSetAttribute(pool, threshold, api.cuuint64_t(device.total_bytes // 8)))
    return pool


class Allocation:
    """Memory that may be used on `stream` at once, and is freed in that stream's order."""

    __slots__ = ("__weakref__", "_fence", "_readers", "device", "nbytes", "pointer", "stream")

    def __init__(self, nbytes: int, device: Device, stream: int) -> None:
        self.pointer, self.nbytes, self.device, self.stream = 0, max(nbytes, 1), device, stream
        self._readers: dict[int, object] = {}
        self._fence: Callable[[], None] | None = None
        if nbytes > device.total_bytes:
            raise device.out_of_memory(nbytes)
        entered = device.enter()
        try:
            pool = _pool(device)
            reply = driver().cuMemAllocFromPoolAsync(self.nbytes, pool, stream)
        finally:
            if entered:
                device.leave()
        if reply[0] and reply[0].name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise device.out_of_memory(nbytes)
        self.pointer = int(check(reply))

    def move_to(self, stream: int) -> None:
        """Follow the stream that last wrote the memory, unless its owner might destroy that stream."""
        if streams.is_permanent(stream):
            self.stream = stream
        elif not streams.is_capturing(stream):
            streams.wait_for(stream, streams.DEFAULT_STREAM)
            self.stream = streams.DEFAULT_STREAM

    def share_with(self, stream: int, keeper: object = None) -> None:
        """Let a consumer use the memory on its own stream, which `keeper` keeps from being destroyed.

        A consumer may let go while its stream still reads, so freeing waits for that stream. It cannot wait for
        a non-blocking stream that has no keeper, whose owner must hold on until it is done, as DLPack asks.
        """
        streams.wait_for(self.stream, stream)
        lifetimes.start()
        if stream == self.stream:
            return
        if streams.is_permanent(stream):
            self._readers[stream] = None
        elif streams.follows_default(stream):
            self._readers[streams.DEFAULT_STREAM] = None
        elif keeper is not None:
            self._readers[stream] = keeper

    def free_after(self, fence: Callable[[], None]) -> None:
        """For a consumer that does not tell its stream: `fence` returns once all that it has queued is done."""
        lifetimes.start()
        self._fence = fence

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if not self.pointer or not self.device.usable or exiting():
            return
        if self._readers or self._fence:
            lifetimes.free(self.device, _free_when_read, self.pointer, self.stream, self._readers, self._fence)
            return
        entered = self.device.enter()
        with streams.beside_captures():
            driver().cuMemFreeAsync(self.pointer, self.stream)
        if entered:
            self.device.leave()


def _free_when_read(pointer: int, stream: int, readers: dict[int, object], fence: Callable[[], None] | None) -> bool:
    """Waits for single streams, because synchronising the context would spoil any graph that is being captured.

    It answers False while one of those streams is itself being captured, since an event there would join the graph.
    """
    if fence:
        fence()
    for reader in readers:
        if streams.is_capturing(reader):
            return False
        event = streams.Event(reader, sleeps=True)
        if streams.is_capturing(reader):  # Another thread has begun to capture since the last look.
            return False
        event.synchronize()
    if streams.is_capturing(stream):
        return False
    driver().cuMemFreeAsync(pointer, stream)
    return True


def upload(device_pointer: int, host_pointer: int, nbytes: int, stream: int) -> None:
    """Returns once pageable host memory has been read."""
    if nbytes:
        check(driver().cuMemcpyHtoDAsync(device_pointer, host_pointer, nbytes, stream))


def holding(content: bytes, device: Device) -> Allocation:
    """A copy that is ready on every stream at once. Making it waits for no queued work, and joins no capture."""
    with device.current(), streams.beside_captures():
        side = streams.side_stream(device.index, -1)
        allocation = Allocation(len(content), device, side)
        upload(
            allocation.pointer, ctypes.cast(ctypes.c_char_p(content), ctypes.c_void_p).value or 0, len(content), side
        )
        streams.synchronize(side)
    allocation.move_to(streams.DEFAULT_STREAM)
    return allocation


def start_download(host_pointer: int, device_pointer: int, nbytes: int, stream: int) -> None:
    check(driver().cuMemcpyDtoHAsync(host_pointer, device_pointer, nbytes, stream))


def download(host_pointer: int, device_pointer: int, nbytes: int, stream: int) -> None:
    """Returns once the host memory has been written."""
    if nbytes:
        start_download(host_pointer, device_pointer, nbytes, stream)
        streams.synchronize(stream)


def pinned(nbytes: int) -> int:
    """Host memory that the GPU copies at full speed. It is never freed."""
    return int(check(driver().cuMemHostAlloc(nbytes, 0)))


def is_pinned(host_pointer: int, nbytes: int) -> bool:
    """Whether all of it lies in one block that the driver knows."""
    attribute = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
    first, last = (driver().cuPointerGetAttribute(attribute, host_pointer + offset) for offset in (0, nbytes - 1))
    return not first[0] and not last[0] and first[1] == last[1]


def fill(device_pointer: int, nbytes: int, pattern_pointer: int, pattern_bytes: int, stream: int) -> None:
    """Repeat a pattern from the host."""
    done = min(nbytes, pattern_bytes)
    upload(device_pointer, pattern_pointer, done, stream)
    while done < nbytes:
        check(driver().cuMemcpyDtoDAsync(device_pointer + done, device_pointer, min(done, nbytes - done), stream))
        done *= 2


def release_unused(device: Device) -> None:
    """Give what the pool does not need back to the frameworks."""
    check(driver().cuMemPoolTrimTo(_pool(device), 0))


def cached_bytes(device: Device) -> int:
    """What the pool holds and does not use."""
    if needs.unmet("own memory", device.target):
        return 0
    names = driver().CUmemPool_attribute
    held, used = (
        int(check(driver().cuMemPoolGetAttribute(_pool(device), name)))
        for name in (names.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, names.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
    )
    return held - used


def device_of(pointer: int) -> int:
    attribute = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(driver().cuPointerGetAttribute(attribute, pointer)))
