"""The tasks of a program, and the buffers that they read and write."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.layout import Layout
from ..core.notation import Mode
from ..core.problem import Problem
from ..engines.base import Candidate

Path = tuple[tuple[int, ...], ...]
# An alpha and a beta.
Scalars = tuple[Any, Any]
# For each phase of a sliced program: its last step's position in the path, and a slice's extent in each cut mode.
Slices = tuple[tuple[int, tuple[tuple[Mode, int], ...]], ...]


@dataclass(frozen=True, eq=False)
class Buffer:
    """An operand or a result, by its position in a call, or else a temporary of some size."""

    position: int | None = None
    nbytes: int = 0
    is_result: bool = False
    may_overlap: bool = False  # it is a result that may share memory with the operands

    @property
    def is_operand(self) -> bool:
        return self.position is not None and not self.is_result


class Reference(NamedTuple):
    """Where one of a task's tensors starts."""

    buffer: Buffer
    offset_bytes: int = 0


@dataclass(frozen=True)
class Task:
    """One call of an engine: a problem, the offer that was chosen for it, and where its tensors lie."""

    problem: Problem
    candidate: Candidate
    references: tuple[Reference, ...]  # the inputs, then the outputs
    subscripts: str
    passed_over: tuple[tuple[str, str | float], ...] = ()  # each other engine's reason, or its estimate
    writes: int = 1  # how many outputs there are
    runs: int = 1  # how often one call runs the task, which is more than once only in a sliced program
    scalars: Scalars | None = None  # a scaled task with none of its own takes the call's
    where: tuple[str, ...] = ()  # the lines of the user's function that it computes

    @property
    def inputs(self) -> list[Buffer]:
        return [reference.buffer for reference in self.references[: -self.writes]]

    @property
    def reads(self) -> list[Buffer]:
        """The inputs, and the output too if the task adds to it."""
        return self.inputs + self.outputs * self.problem.scaling.reads_out

    @property
    def outputs(self) -> list[Buffer]:
        return [reference.buffer for reference in self.references[-self.writes :]]

    @property
    def output(self) -> Buffer:
        return self.references[-1].buffer


def changing_buffers(tasks: Sequence[Task]) -> set[Buffer]:
    """Find the buffers that hold more than one value in turn. A task that touches one must keep its place."""
    writers = Counter(buffer for task in tasks for buffer in task.outputs)
    updated = {buffer for task in tasks for buffer in task.outputs if buffer.is_operand or buffer in task.reads}
    return updated | {buffer for buffer, count in writers.items() if count > 1}


class Choices(NamedTuple):
    """All that planning decided, by name: the path, and a route for each node of its tree."""

    path: Path
    routes: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class Program:
    """Tasks in the order in which they run, with a place in the arena for each temporary."""

    tasks: tuple[Task, ...]
    offsets: dict[Buffer, int]  # each temporary's offset in the arena, in bytes
    scratch: Sequence[Buffer | None]  # each task's own workspace, if it lies in the arena
    arena_bytes: int
    results: tuple[Layout, ...]  # in a call, their addresses follow the operands'
    choices: Choices
    slices: Slices = ()

    @property
    def seconds(self) -> float:
        return sum(task.candidate.seconds * task.runs for task in self.tasks)

    @property
    def flops(self) -> int:
        return sum(task.problem.flops * task.runs for task in self.tasks)

    @property
    def workspace_bytes(self) -> int:
        """The workspace as far as planning knows it. cuTENSOR only tells its own need once it is compiled."""
        outside = (task.candidate.workspace_bytes for task, own in zip(self.tasks, self.scratch) if own is None)
        return self.arena_bytes + max(outside, default=0)
