"""A program as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..engines.base import Candidate
from ..layout import Layout
from ..problem import Problem
from ..units import round_up

# cuTENSOR and cuBLAS both ask this of a workspace.
ARENA_ALIGNMENT = 256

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
    references: tuple[Reference, ...]  # the inputs, then the output
    subscripts: str
    passed_over: tuple[tuple[str, str | float], ...] = ()  # each other engine's reason, or its estimate


class Choices(NamedTuple):
    """All that planning decided, by name: the path, and a route for each node of its tree."""

    path: Path
    routes: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class Program:
    tasks: tuple[Task, ...]
    offsets: dict[Buffer, int]  # of the temporaries, in the arena
    arena_bytes: int
    result: Layout
    choices: Choices

    @property
    def seconds(self) -> float:
        return sum(task.candidate.seconds for task in self.tasks)

    @property
    def workspace_bytes(self) -> int:
        """Without what cuTENSOR asks for once it is compiled."""
        return self.arena_bytes + max((task.candidate.workspace_bytes for task in self.tasks), default=0)


def assemble(tasks: Sequence[Task], result: Layout, choices: Choices) -> Program:
    """Give each temporary the lowest place in the arena that is free from its first task to its last."""
    last_use = {reference.buffer: index for index, task in enumerate(tasks) for reference in task.references}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []
    arena_bytes = 0
    for index, task in enumerate(tasks):
        buffer = task.references[-1].buffer
        if buffer.position is None and buffer not in offsets:
            live = sorted(block for block in live if block[2] >= index)
            start, size = 0, round_up(buffer.nbytes, ARENA_ALIGNMENT)
            for low, high, _ in live:
                if start + size <= low:
                    break
                start = high
            offsets[buffer] = start
            live.append((start, start + size, last_use[buffer]))
            arena_bytes = max(arena_bytes, start + size)
    return Program(tuple(tasks), offsets, arena_bytes, result, choices)
