"""Streams, ordering between them, and keeping objects alive for work in flight."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import OptionError
from . import reaper
from .device import Device, check, driver, get_device, get_gpu

DEFAULT_STREAM = 0
# The exchange protocols, and the driver, also know the default stream by this number.
LEGACY_STREAM = 1

# Handles are reused and never destroyed, because arrays remember the stream that made them.
_idle: dict[int, list[int]] = defaultdict(list)
_ours = {DEFAULT_STREAM}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.sides: dict[tuple[int, int], int] = {}


_per_thread = _PerThread()


class Stream:
    """A CUDA stream. Inside `with stream:` it is the current stream for NumPy arrays and DeviceArrays."""

    def __init__(self, device: str = "cuda") -> None:
        self._device = get_gpu(device)
        self._home = _idle[self._device.index]
        try:
            self._handle = self._home.pop()
        except IndexError:
            with self._device.current():
                self._handle = int(check(driver().cuStreamCreate(0)))
            _ours.add(self._handle)

    @property
    def handle(self) -> int:
        return self._handle

    @property
    def device(self) -> str:
        return f"cuda:{self._device.index}"

    def synchronize(self) -> None:
        """Block until all work queued so far is done."""
        with self._device.current():
            synchronize(self._handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

    def __enter__(self) -> "Stream":
        _per_thread.streams.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _per_thread.streams.pop()

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._home.append(self._handle)

    def __repr__(self) -> str:
        return f"<Stream {self._handle:#x} on {self.device}>"


def current_stream(device: int) -> int:
    for stream in reversed(_per_thread.streams):
        if stream._device.index == device:
            return stream._handle
    return DEFAULT_STREAM


def side_stream(device: int, number: int) -> int:
    """One of this thread's helper streams. They do not synchronise with the default stream, so they can be captured."""
    if (device, number) not in _per_thread.sides:
        handle = int(check(driver().cuStreamCreate(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)))
        weakref.finalize(
            threading.current_thread(), when_idle, get_device(device), driver().cuStreamDestroy, handle
        ).atexit = False
        _per_thread.sides[device, number] = handle
    return _per_thread.sides[device, number]


def is_permanent(stream: int) -> bool:
    return stream in _ours


def handle_of(stream: Any) -> int:
    """The raw handle of our stream, PyTorch's, CuPy's, or any other that speaks the protocol."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or handle < 0:
        raise OptionError(f"stream must be a tensorops, PyTorch or CuPy stream, or a raw handle, not {stream!r:.80}")
    return DEFAULT_STREAM if handle == LEGACY_STREAM else handle


def synchronize(stream: int) -> None:
    check(driver().cuStreamSynchronize(stream))


def is_capturing(stream: int) -> bool:
    status, capture = driver().cuStreamIsCapturing(stream)
    return bool(status or capture)


@contextmanager
def _mark(stream: int) -> Iterator[Any]:
    api = driver()
    event = check(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        check(api.cuEventRecord(event, stream))
        yield event
    finally:
        api.cuEventDestroy(event)


def wait_for(earlier: int, *later: int) -> None:
    """What is queued on the `later` streams from now on runs after what `earlier` holds now."""
    if any(stream != earlier for stream in later):
        with _mark(earlier) as event:
            for stream in later:
                check(driver().cuStreamWaitEvent(stream, event, 0))


def hold(objects: object, stream: int) -> None:
    """Keep `objects` alive until what `stream` holds now is done, so that their memory is not reused under it."""
    api = driver()
    flags = api.CUevent_flags.CU_EVENT_DISABLE_TIMING | api.CUevent_flags.CU_EVENT_BLOCKING_SYNC
    event = check(api.cuEventCreate(flags))
    check(api.cuEventRecord(event, stream))

    def release(_held: object = objects) -> None:
        api.cuEventSynchronize(event)
        api.cuEventDestroy(event)

    reaper.submit(release)


def when_idle(device: Device, action: Any, *arguments: Any) -> None:
    """Call `action` in the background once the GPU has finished what is queued, to free what that may use."""

    def wait_and_act() -> None:
        with device.current():
            driver().cuCtxSynchronize()
            action(*arguments)

    if device.usable:
        reaper.submit(wait_and_act)
