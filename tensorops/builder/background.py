"""Jobs that no caller waits for. A thread takes each, and hands its searching and compiling to a process."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..core.process_limits import usable_cores
from ..cuda.device import is_started
from ..threads import try_to_start

VARIABLE = "TENSOROPS_BACKGROUND"
_MOST_WORKERS, _CORES_FOR_A_WORKER = 6, 2
_IDLE_SECONDS, _EXIT_SECONDS, _FORK_SECONDS = 20.0, 0.2, 1.0
# After so many processes have died or failed to start, no more are tried.
_MOST_LOSSES = 3

# Runs a picklable function of no arguments in the process, and gives its result.
Ask = Callable[[Callable[[], Any]], Any]


@dataclass(eq=False)
class Job:
    action: Callable[[Ask], None]
    worth: Callable[[], float]  # the worthiest job goes first. Below zero it is dropped
    is_done: bool = False  # whether or not it succeeded


class _Crew:
    """The threads of this process, and the jobs that wait for them."""

    def __init__(self, losses: int = 0) -> None:
        # Callers enter the lock itself. An interrupt could leave it held between a Condition's lines of Python.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.waiting: list[Job] = []
        self.members: list[_Member] = []
        self.idle_count, self.losses = 0, losses
        self.has_closed = threading.Event()

    def add(self, job: Job) -> None:
        with self.lock:
            # The job is listed last, so that an interrupt never leaves one that no thread knows of.
            self.changed.notify()
            most = min(_MOST_WORKERS, max(1, usable_cores() // _CORES_FOR_A_WORKER))
            if len(self.waiting) >= self.idle_count and len(self.members) < most:
                member = _Member(self, is_first=not any(member.is_first for member in self.members))
                member.thread = try_to_start(member.work, "tensorops background")
                if not member.thread:
                    job.is_done = True
                    return
                self.members.append(member)
            self.waiting.append(job)

    def take(self, member: "_Member") -> Job | None:
        """None once the member has been idle for long, or the crew has closed. It has then left the crew."""
        with self.lock:
            self.idle_count += 1
            self.changed.wait_for(lambda: self.waiting or self.has_closed.is_set(), _IDLE_SECONDS)
            self.idle_count -= 1
            if not self.waiting:
                self.leave(member)
                return None
            worths = [job.worth() for job in self.waiting]
            member.job = job = self.waiting[worths.index(max(worths))]
            for other, worth in zip(self.waiting, worths):
                other.is_done = worth < 0
            self.waiting = [other for other in self.waiting if other is not job and not other.is_done]
            return job

    def leave(self, member: "_Member") -> None:
        with self.lock:
            self.members = [other for other in self.members if other is not member]

    def drop_jobs(self) -> None:
        waiting, self.waiting = self.waiting, []
        for job in (*waiting, *(member.job for member in self.members if member.job)):
            job.is_done = True


class _Member:
    """A thread, with the process that it starts when a job first asks for it."""

    def __init__(self, crew: _Crew, is_first: bool) -> None:
        self._crew, self.is_first = crew, is_first
        self.thread: threading.Thread | None = None
        self.job: Job | None = None
        self.process: Any = None
        self.is_active = threading.Lock()  # held while the thread runs a job's own code

    def work(self) -> None:
        from .worker import Worker, take_seat

        crew, seat = self._crew, None if self.is_first else take_seat()
        if seat is None and not self.is_first:
            # The member keeps its place for a while, so that the crew does not try again at once.
            crew.has_closed.wait(_IDLE_SECONDS)
            crew.leave(self)
            return
        self.process = Worker(seat)
        while job := crew.take(self):
            with self.is_active:
                self._run(job)
            job.is_done, self.job, job = True, None, None
        self.process.close()

    def _run(self, job: Job) -> None:
        try:
            if not job.is_done and is_available():
                job.action(self._ask)
        except Exception:  # Calls go on at the tier that they have.
            logging.getLogger("tensorops").debug("a background job failed", exc_info=True)

    def _ask(self, function: Callable[[], Any]) -> Any:
        self.is_active.release()
        try:
            return self.process.ask(function)
        except (OSError, EOFError):
            self._crew.losses += 1
            raise
        finally:
            self.is_active.acquire()


_crew = _Crew()


def is_available() -> bool:
    # In a frozen or embedding program, sys.executable would start that program again.
    is_python = not hasattr(sys, "frozen") and os.path.basename(sys.executable or "").lower().startswith("python")
    is_wanted = os.name == "posix" and os.environ.get(VARIABLE) != "0"
    return is_python and is_wanted and _crew.losses < _MOST_LOSSES and not _crew.has_closed.is_set()


def submit(action: Callable[[Ask], None], worth: Callable[[], float] = lambda: float("inf")) -> Job:
    job = Job(action, worth, is_done=not is_available())
    if not job.is_done:
        _crew.add(job)
    return job


def is_busy() -> bool:
    return bool(_crew.waiting or any(member.job for member in _crew.members))


@atexit.register
def _stop() -> None:
    """A thread that is inside a CUDA library gets a moment to leave it, before the library shuts down."""
    deadline = time.monotonic() + _EXIT_SECONDS
    _crew.has_closed.set()
    for member in list(_crew.members):
        member.is_active.acquire(timeout=max(0.0, deadline - time.monotonic()))
        if member.process:
            member.process.kill()


def _end_threads() -> None:
    """A program with no threads of its own must fork as one, or Python warns of deadlocks. CUDA has threads anyway."""
    global _crew
    threads = {member.thread: member for member in _crew.members if member.thread}
    if not threads or is_started() or threading.active_count() > len(threads) + 1:
        return
    old, _crew = _crew, _Crew(_crew.losses)
    with old.lock:
        old.has_closed.set()
        old.drop_jobs()
        old.changed.notify_all()
    # A thread may be waiting for a lock that another hook holds across the fork.
    deadline = time.monotonic() + _FORK_SECONDS
    for thread, member in threads.items():
        # The member's process may not have been there to kill the first time.
        while thread.is_alive() and time.monotonic() < deadline:
            if member.process:
                member.process.kill()
            thread.join(0.01)


def _start_afresh() -> None:
    """A forked child has none of the threads, and must not keep its parent's processes alive."""
    global _crew
    old, _crew = _crew, _Crew()
    old.drop_jobs()
    for member in old.members:
        with suppress(AttributeError, OSError):
            member.process.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_threads, after_in_child=_start_afresh)
