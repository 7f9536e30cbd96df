"""A step of a contraction with indices as a task, which is what `Plan.steps` and the profile list."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.lazy import cached_property
from ...core.notation import Mode
from ...core.problem import Access, Problem
from ...engines.base import Candidate
from ...program.steps import Buffer, Reference, Task
from .nodes import Node


@dataclass(frozen=True)
class _Counted(Problem):
    """Only its counts mean anything."""

    counts: tuple[int, int] = (0, 0)

    @cached_property
    def flops(self) -> int:
        return self.counts[0]

    @cached_property
    def bytes_moved(self) -> int:
        return self.counts[1]


def task_of(node: Node, names: Sequence[Mode], engine: str, method: str, buffers: Sequence[Buffer] = ()) -> Task:
    """`buffers` are the inputs' and then the result's."""
    problem = _Counted((), (), Access((), node.dtype), node.dtype, counts=(node.flops, node.bytes_moved))
    references = tuple(map(Reference, buffers or [Buffer()]))
    return Task(problem, Candidate(engine, method, node.seconds, None), references, node.expression.show(names))
