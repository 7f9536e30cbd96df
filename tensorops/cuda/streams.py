"""Streams, and ordering between them."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..core.errors import OptionError
from .device import check, driver, get_gpu

DEFAULT_STREAM = 0
# The exchange protocols, and the driver, also know the default stream by this number.
LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2

# Handles are reused and never destroyed, because arrays remember the stream that made them.
_idle: dict[int, list[int]] = defaultdict(list)
_ours = {DEFAULT_STREAM}
_idle_sides: dict[int, list[int]] = defaultdict(list)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.sides: dict[tuple[int, int], _Side] = {}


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


class _Side:
    """When its thread ends, the stream passes to the next thread that needs one."""

    def __init__(self, device: int) -> None:
        self._home = _idle_sides[device]
        try:
            self.handle = self._home.pop()
        except IndexError:
            self.handle = int(check(driver().cuStreamCreate(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._home.append(self.handle)


def side_stream(device: int, number: int) -> int:
    """One of this thread's helper streams. They do not synchronise with the default stream, so they can be captured."""
    if (device, number) not in _per_thread.sides:
        _per_thread.sides[device, number] = _Side(device)
    return _per_thread.sides[device, number].handle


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


def follows_default(stream: int) -> bool:
    """Whether work on the default stream waits for this one, as it does for all but non-blocking streams."""
    if is_permanent(stream) or stream in (LEGACY_STREAM, _PER_THREAD_STREAM):
        return True
    return not check(driver().cuStreamGetFlags(stream)) & int(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)


@contextmanager
def beside_captures() -> Iterator[None]:
    """Inside, this thread may wait and free on other streams without spoiling a graph that any thread is capturing."""
    exchange = driver().cuThreadExchangeStreamCaptureMode
    before = check(exchange(driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        exchange(before)


class Event:
    """The moment when what a stream holds now is done."""

    def __init__(self, stream: int, *, sleeps: bool = False) -> None:
        """If it `sleeps`, a thread that waits for it leaves its core free, and wakes a little late."""
        api = driver()
        flags = api.CUevent_flags.CU_EVENT_DISABLE_TIMING | api.CUevent_flags.CU_EVENT_BLOCKING_SYNC * sleeps
        self._handle, self._destroy = check(api.cuEventCreate(flags)), api.cuEventDestroy
        self.record(stream)

    def record(self, stream: int) -> None:
        """Stand for a new moment."""
        check(driver().cuEventRecord(self._handle, stream))

    def synchronize(self) -> None:
        check(driver().cuEventSynchronize(self._handle))

    def hold_back(self, stream: int) -> None:
        """What is queued on `stream` from now on comes after this moment."""
        check(driver().cuStreamWaitEvent(stream, self._handle, 0))

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        # At exit the bindings may already be gone.
        if hasattr(self, "_handle") and not exiting():
            self._destroy(self._handle)


def wait_for(earlier: int, *later: int) -> None:
    """What is queued on the `later` streams from now on runs after what `earlier` holds now."""
    if any(stream != earlier for stream in later):
        event = Event(earlier)
        for stream in later:
            event.hold_back(stream)
