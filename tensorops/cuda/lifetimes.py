"""The one owner of what queued work still needs, and the thread that frees it so that callers never wait.

`hold` keeps objects alive until a stream has passed them, or for as long as a captured graph may replay them.
"""

import atexit
import ctypes
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ..core.errors import LibraryError
from ..threads import try_to_start
from . import streams
from .device import Device, check, driver

_POLL_SECONDS = 0.25
# Finalisers add to this, and they can run inside any lock. That rules out concurrent.futures,
# whose submit holds a lock of the whole process; a SimpleQueue may be entered again.
_jobs: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
_postponed: list[Callable[[], Any]] = []
_thread: threading.Thread | None = None
_starting, _releasing = threading.Lock(), threading.Lock()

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
    """Call `action` in the background, with the device current. Safe in a finaliser, once `start` has run.

    An action that answers False is called again a little later.
    """

    def act() -> None:
        with device.current():
            if action(*arguments) is False:
                _postponed.append(act)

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
    with _releasing:
        for number, (lock, _) in list(_held_by_graphs.items()):
            if _try_lock(lock, 0):
                del _held_by_graphs[number]
                _free_lock(lock)


def _poll() -> None:
    _release_finished_graphs()
    with suppress(IndexError):
        while True:
            _jobs.put(_postponed.pop())


def _run(job: Callable[[], Any]) -> None:
    with suppress(LibraryError):  # The context has failed, which the next call reports.
        job()


def _work() -> None:
    polled = time.monotonic()
    with streams.beside_captures():
        while True:
            with suppress(Empty):
                job = _jobs.get(timeout=_POLL_SECONDS if _held_by_graphs or _postponed else None)
                if job is None:
                    return
                _run(job)
                del job  # The job holds what it was to free.
            if time.monotonic() - polled >= _POLL_SECONDS:
                polled = time.monotonic()
                _poll()


def _work_in_caller() -> None:
    _poll()
    with streams.beside_captures(), suppress(Empty):
        while job := _jobs.get_nowait():
            _run(job)


def _stop() -> None:
    assert _thread is not None
    if _thread.is_alive():
        _jobs.put(None)
        _thread.join()


def start() -> None:
    """See that the jobs get done. Where there can be no thread, as at shutdown, the caller does those that are due."""
    global _thread
    if _thread is None:
        with _starting:
            if _thread is None and (thread := try_to_start(_work, "tensorops lifetimes")):
                _thread = thread
                atexit.register(_stop)
    if _thread is None or not _thread.is_alive():
        _work_in_caller()


def free_with(owner: object, device: Device, action: Callable[..., Any], *arguments: Any) -> None:
    """`free`, once `owner` is gone."""
    start()
    weakref.finalize(owner, free, device, action, *arguments).atexit = False
