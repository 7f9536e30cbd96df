"""Passes over memory that the planner puts around a step. They are no contractions, so no engine bids for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.problem import Problem
from ...core.target import Target
from ..base import Candidate, Compiled, Launch

# Elements in each of NumPy's temporaries: enough to hide its overhead, and few enough for the cache.
_MOST_ELEMENTS, _FEWEST_ELEMENTS, _BYTES_FOR_AN_ELEMENT = 2**16, 2**9, 128
# Takes the problem, its tensors' addresses, and how many elements a temporary may have.
HostFunction = Callable[[Any, Sequence[int], int], None]


@dataclass(slots=True, eq=False)
class HostLaunch(Launch):
    function: HostFunction
    problem: Problem
    room: int

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        self.function(self.problem, addresses, self.room)


class OnHost(NamedTuple):
    """The config of a pass on the CPU."""

    function: HostFunction

    def compile(self, problem: Problem, workspace_limit: int | None) -> Compiled:
        room = _MOST_ELEMENTS if workspace_limit is None else workspace_limit // _BYTES_FOR_AN_ELEMENT
        return Compiled((HostLaunch(self.function, problem, min(max(room, _FEWEST_ELEMENTS), _MOST_ELEMENTS)),))


def offer(name: str, problem: Problem, target: Target, kernel: Any, function: HostFunction) -> Candidate:
    """`kernel` is the config for a GPU, and `function` does the same on the CPU."""
    seconds = 2 * problem.bytes_moved / target.bytes_per_second
    if target.is_gpu:
        return Candidate("kernels", name, 2.5e-6 + seconds, kernel, kernel.workspace_bytes(problem))
    return Candidate("cpu", name, 1e-5 + seconds, OnHost(function))
