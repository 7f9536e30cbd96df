"""The one owner of what queued work still needs, and the thread that frees it so that callers never wait.

`hold` keeps objects alive until a stream has passed them, or for as long as a captured graph may replay them.
"""

import atexit
import ctypes
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any

from ..core.errors import LibraryError
from . import streams
from .device import Device, check, driver

_GRAPH_POLL_SECONDS = 0.25
# Finalisers add to this, and they can run inside any lock. That rules out concurrent.futures,
# whose submit holds a lock of the whole process; a SimpleQueue may be entered again.
_jobs: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()

# The driver tells of a graph's end by calling a C function on a thread of its own, perhaps after Python has shut
# down. Releasing one of Python's plain locks is safe there, where a callback into Python would not be.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE_LOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value
# For each capture: the lock that its graph releases in the end, and the objects that it holds, by their ids.
_held_by_graphs: dict[int, tuple[int, dict[int, object]]] = {}


def hold(objects: object, stream: int) -> None:
    """Keep `objects` alive for the work that `stream` holds now. Call with the stream's device current."""
    start()
    if streams.is_capturing(stream):
        _hold_for_graph(objects, stream)
    else:
        _jobs.put(partial(_wait, streams.Event(stream, sleeps=True), objects))


def hold_if_captured(objects: object, stream: int) -> None:
    """For what queued work no longer needs, but a graph's later replays may: library plans and their scalars."""
    if stream and streams.is_capturing(stream):
        start()
        _hold_for_graph(objects, stream)


def free(device: Device, action: Callable[..., Any], *arguments: Any) -> None:
    """Call `action` in the background, with the device current. Safe in a finaliser, once `start` has run."""

    def act() -> None:
        with device.current():
            action(*arguments)

    if device.usable:
        _jobs.put(act)


def _wait(event: streams.Event, held: object) -> None:
    event.synchronize()


def _hold_for_graph(objects: object, stream: int) -> None:
    api = driver()
    status, capture, number, graph, *_ = api.cuStreamGetCaptureInfo(stream)
    if status or capture != api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return  # The capture has failed, so there will be no graph.
    if int(number) not in _held_by_graphs:
        lock = _new_lock()
        _try_lock(lock, 0)
        flags = api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = check(api.cuUserObjectCreate(lock, api.CUhostFn(_RELEASE_LOCK), 1, flags))
        check(api.cuGraphRetainUserObject(graph, token, 1, api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))
        _held_by_graphs[int(number)] = lock, {}
        _jobs.put(_release_finished_graphs)  # It also wakes the thread, which then keeps looking.
    _held_by_graphs[int(number)][1][id(objects)] = objects


def _release_finished_graphs() -> None:
    for number, (lock, _) in list(_held_by_graphs.items()):
        if _try_lock(lock, 0):
            del _held_by_graphs[number]
            _free_lock(lock)


def _work() -> None:
    # Otherwise waiting here would spoil a graph that another thread is capturing.
    driver().cuThreadExchangeStreamCaptureMode(driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    while True:
        try:
            job = _jobs.get(timeout=_GRAPH_POLL_SECONDS if _held_by_graphs else None)
        except Empty:
            job = _release_finished_graphs
        if job is None:
            return
        with suppress(LibraryError):  # The context has failed, which the next call reports.
            job()
        del job  # It holds what it was to free.


@cache
def start() -> None:
    def stop() -> None:
        _jobs.put(None)
        thread.join()

    thread = threading.Thread(target=_work, name="tensorops lifetimes", daemon=True)
    thread.start()
    atexit.register(stop)


def free_with(owner: object, device: Device, action: Callable[..., Any], *arguments: Any) -> None:
    """`free`, once `owner` is gone."""
    start()
    weakref.finalize(owner, free, device, action, *arguments).atexit = False
