"""Streams, ordering between them, and keeping objects alive for work in flight."""

import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from ..core.errors import OptionError
from . import reaper
from .device import Device, check, driver, get_device, get_gpu

DEFAULT_STREAM = 0
# The exchange protocols, and the driver, also know the default stream by this number.
LEGACY_STREAM = 1

# Handles are reused and never destroyed, because arrays remember the stream that made them.
_idle: dict[int, list[int]] = defaultdict(list)
_ours = {DEFAULT_STREAM}
_retired: deque[tuple[Any, ...]] = deque()
_MOST_RETIRED = 64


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
            threading.current_thread(), retire, get_device(device), driver().cuStreamDestroy, handle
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


class Event:
    """The moment when what a stream holds now is done."""

    def __init__(self, stream: int) -> None:
        api = driver()
        self._handle, self._destroy = (
            check(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)),
            api.cuEventDestroy,
        )
        self.record(stream)

    def record(self, stream: int) -> None:
        """Stand for a new moment."""
        check(driver().cuEventRecord(self._handle, stream))

    def synchronize(self) -> None:
        check(driver().cuEventSynchronize(self._handle))

    def hold_back(self, stream: int) -> None:
        """What is queued on `stream` from now on comes after this moment."""
        check(driver().cuStreamWaitEvent(stream, self._handle, 0))

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._destroy(self._handle)


def wait_for(earlier: int, *later: int) -> None:
    """What is queued on the `later` streams from now on runs after what `earlier` holds now."""
    if any(stream != earlier for stream in later):
        event = Event(earlier)
        for stream in later:
            event.hold_back(stream)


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


def retire(device: Device, action: Any, *arguments: Any) -> None:
    """`when_idle` for small things, but put off: waiting for the GPU would spoil a graph that a user is capturing."""
    _retired.append((device, action, *arguments))


def free_retired() -> None:
    """Called when compiling, which is what adds to them, and which is no part of a capture."""
    if len(_retired) > _MOST_RETIRED:
        with suppress(IndexError):
            while True:
                when_idle(*_retired.popleft())
