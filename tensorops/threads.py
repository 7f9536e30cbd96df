"""Helper threads that a call can do without.

concurrent.futures refuses work once the main thread has ended, and a process may be refused new threads at any time:
at shutdown from Python 3.12 on, or by its limits. Here the caller always takes part, and does whatever is left.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from .core.process_limits import own_cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def try_to_start(work: Callable[[], Any], name: str) -> threading.Thread | None:
    """A running daemon thread, or None if the process can have no more."""
    if sys.is_finalizing():  # Python 3.11 would wait for ever for the thread to start.
        return None

    def work_on(cores: frozenset[int]) -> None:
        if hasattr(os, "sched_setaffinity"):  # OpenMP may have pinned the caller, and a thread inherits that.
            os.sched_setaffinity(0, cores)
        work()

    thread = threading.Thread(target=work_on, args=[own_cores()], name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


class Team:
    """The calling thread and up to `size - 1` helpers, which each call `prepare` first.

    Use it in a `with` block. Its threads then never cross a fork, and none is still working after an interrupt.
    """

    def __init__(self, size: int, prepare: Callable[[], Any] = lambda: None) -> None:
        self._size, self._prepare = size, prepare
        self._helpers: list[threading.Thread] = []
        self._shifts: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def _help(self) -> None:
        try:
            self._prepare()
        except Exception:  # The others take its share, and meet the same fault if it matters.
            return
        for shift in iter(self._shifts.get, None):
            shift()

    def map(self, function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        """The results in order. After an error no further item starts, and the first error is raised."""
        waiting, results = deque(enumerate(items)), {}
        done: SimpleQueue[BaseException | None] = SimpleQueue()

        def shift() -> None:
            while True:
                try:
                    number, item = waiting.popleft()
                except IndexError:
                    return
                try:
                    results[number] = function(item)
                except BaseException as error:
                    waiting.clear()
                    done.put(error)
                    return
                done.put(None)

        try:
            for count in range(min(self._size, len(items)) - 1):
                if count == len(self._helpers):
                    if not (helper := try_to_start(self._help, "tensorops helper")):
                        break
                    self._helpers.append(helper)
                self._shifts.put(shift)
            shift()
            for _ in items:
                if (error := done.get()) is not None:
                    raise error
        finally:
            waiting.clear()
        return [results[number] for number in range(len(items))]

    def close(self) -> None:
        for _ in self._helpers:
            self._shifts.put(None)
        while self._helpers:
            self._helpers.pop().join()

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
