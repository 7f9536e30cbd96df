"""Processes that share the searches of one large plan, and end with it."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from ..core.process_limits import usable_cores
from ..planner.searches import SEARCHERS, Searchers
from ..threads import try_to_start
from . import background

_MOST_PROCESSES = 15
# A process takes about as long to start as this many searches.
_SEARCHES_FOR_A_PROCESS, _FEWEST_SEARCHES = 4, 24
# The processes have the lowest priority, so on a busy machine the caller does not wait long for one.
_PATIENCE_SECONDS = 0.5


class _Processes(Searchers):
    """The caller searches too, so nothing depends on a process starting or surviving."""

    def __init__(self) -> None:
        self._waiting: SimpleQueue[tuple[dict[int, Any], int, Callable[[], Any]] | None] = SimpleQueue()
        self._answered: SimpleQueue[None] = SimpleQueue()
        self._crew: list[tuple[threading.Thread, Any]] = []

    def expect(self, count: int) -> None:
        if count < _FEWEST_SEARCHES or not background.is_available():
            return
        from .worker import Worker

        for _ in range(min(count // _SEARCHES_FOR_A_PROCESS, usable_cores() - 1, _MOST_PROCESSES) - len(self._crew)):
            worker = Worker(None)
            if thread := try_to_start(lambda worker=worker: self._serve(worker), "tensorops searcher"):  # type: ignore[misc]
                self._crew.append((thread, worker))

    def _serve(self, worker: Any) -> None:
        with suppress(OSError, EOFError, RuntimeError):
            worker.ask(int)  # It takes no job until it has started.
            for answers, number, job in iter(self._waiting.get, None):
                answers[number] = worker.ask(job)
                self._answered.put(None)
        worker.close()

    def run(self, jobs: Sequence[Callable[[], Any]], advance: Callable[[], Any] = int) -> list[Any]:
        answers: dict[int, Any] = {}
        reported = 0
        for number, job in enumerate(jobs):
            self._waiting.put((answers, number, job))
        with suppress(Empty):
            while taken := self._waiting.get_nowait():
                answers[taken[1]] = taken[2]()
                while reported < len(answers):  # The processes' answers count too.
                    advance()
                    reported += 1
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with suppress(Empty):
            while len(answers) < len(jobs):
                self._answered.get(timeout=max(0.0, deadline - time.monotonic()))
        return [answers[number] if number in answers else job() for number, job in enumerate(jobs)]

    def close(self) -> None:
        for _ in self._crew:
            self._waiting.put(None)
        for thread, worker in self._crew:
            while thread.is_alive():  # Its process may not have been there to kill the first time.
                worker.kill()
                thread.join(0.01)


@contextmanager
def searching_side_by_side() -> Iterator[None]:
    if isinstance(SEARCHERS.get(), _Processes) or threading.current_thread().name.startswith("tensorops"):
        yield
        return
    token = SEARCHERS.set(processes := _Processes())
    try:
        yield
    finally:
        SEARCHERS.reset(token)
        processes.close()
