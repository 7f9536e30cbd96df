"""A program as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.layout import Layout
from ..core.problem import Problem
from ..engines.base import Candidate

Path = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class Buffer:
    """An operand or the result, by its position in a call, or else a temporary of some size."""

    position: int | None = None
    nbytes: int = 0


class Reference(NamedTuple):
    buffer: Buffer
    offset_bytes: int = 0


@dataclass(frozen=True)
class Task:
    """One engine call."""

    problem: Problem
    candidate: Candidate
    references: tuple[Reference, ...]  # the inputs, then the outputs
    subscripts: str
    passed_over: tuple[tuple[str, str | float], ...] = ()  # each other engine's reason, or its estimate
    writes: int = 1  # how many outputs there are
    runs: int = 1  # in one call of a sliced program

    @property
    def reads(self) -> list[Buffer]:
        return [reference.buffer for reference in self.references[: -self.writes]]

    @property
    def outputs(self) -> list[Buffer]:
        return [reference.buffer for reference in self.references[-self.writes :]]

    @property
    def output(self) -> Buffer:
        return self.references[-1].buffer


class Choices(NamedTuple):
    """All that planning decided, by name: the path, and a route for each node of its tree."""

    path: Path
    routes: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class Program:
    tasks: tuple[Task, ...]
    offsets: dict[Buffer, int]  # of the temporaries, in the arena
    scratch: Sequence[Buffer | None]  # each task's own workspace, if it lies in the arena
    arena_bytes: int
    result: Layout
    choices: Choices

    @property
    def seconds(self) -> float:
        return sum(task.candidate.seconds * task.runs for task in self.tasks)

    @property
    def flops(self) -> int:
        return sum(task.problem.flops * task.runs for task in self.tasks)

    @property
    def workspace_bytes(self) -> int:
        """Without what cuTENSOR asks for once it is compiled."""
        outside = (task.candidate.workspace_bytes for task, own in zip(self.tasks, self.scratch) if own is None)
        return self.arena_bytes + max(outside, default=0)
