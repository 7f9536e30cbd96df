"""profile(): what tensorops did in a program, and what it left to others."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ...calls import notes
from .table import table

# Calls on a GPU are timed by events, which are read this many calls later so that nobody waits for them.
_MOST_PENDING = 512


@dataclass(frozen=True)
class Row:
    """An expression at a line of the user's code."""

    subscripts: str
    where: str  # the file and the line
    calls: int
    seconds: float
    ran_on: str  # our engines, joined by "+", or else "torch", "numpy" or "xla"
    reason: str  # for handing it back; empty if we ran it
    floor_seconds: float = 0.0  # the least that the calls could take, or 0 if that is not known

    def merged(self, other: "Row") -> "Row":
        return replace(
            self,
            calls=self.calls + other.calls,
            seconds=self.seconds + other.seconds,
            ran_on="+".join(sorted({*self.ran_on.split("+"), *other.ran_on.split("+")})),
            floor_seconds=self.floor_seconds + other.floor_seconds,
        )


class Report:
    """The calls of all threads while a profile was open. Printing it gives a table."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str, str], Row] = {}
        self._pending: deque[tuple[Row, Callable[[], float]]] = deque()
        self._lock = threading.Lock()

    def _add(self, row: Row, seconds_on_gpu: Callable[[], float] | None) -> None:
        with self._lock:
            if seconds_on_gpu is None:
                self._merge(row)
            else:
                self._pending.append((row, seconds_on_gpu))
                self._settle(_MOST_PENDING)

    def _merge(self, row: Row) -> None:
        key = row.subscripts, row.where, row.reason
        self._rows[key] = self._rows[key].merged(row) if key in self._rows else row

    def _settle(self, most_left: int) -> None:
        while len(self._pending) > most_left:
            row, seconds_on_gpu = self._pending.popleft()
            self._merge(replace(row, seconds=seconds_on_gpu()))

    @property
    def rows(self) -> list[Row]:
        """The costliest first. Reading them waits for the GPU to finish the calls."""
        with self._lock:
            self._settle(0)
            return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def __repr__(self) -> str:
        return table(self.rows)


@contextmanager
def profile() -> Iterator[Report]:
    """Record every call until the block ends: `with profile() as report: ...`, and then `print(report)`."""
    report = Report()
    notes.profiles.append(report)
    try:
        yield report
    finally:
        notes.profiles.remove(report)
