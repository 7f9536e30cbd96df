"""A program compiled for a device, ready to run on pointers."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ..core.needs import NEEDS
from ..core.problem import Problem
from ..core.process_limits import usable_cores
from ..cuda import libraries
from ..cuda.device import Device
from ..cuda.streams import beside_captures
from ..engines import ENGINES
from ..engines.base import Candidate, Compiled, Declined
from ..engines.passes import OnHost
from ..program.launches import LaunchRecord, records_of
from ..program.steps import Program, Task
from ..threads import Team
from .marks import is_marking, with_marks
from .replay import with_replays

Offer = tuple[Problem, Candidate]
_WORTH_A_THREAD_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class Executable:
    """Its records name all that it needs on the device, so whoever holds it holds that too."""

    program: Program
    records: Sequence[LaunchRecord]
    schedule: Sequence[LaunchRecord]  # the same launches, with runs of kernels gathered into graphs
    workspace_bytes: int
    moves_data: bool = False  # it takes host arrays as they lie, and moves them a piece at a time
    note: str = ""
    # A recipe's program lists no tasks. It works them out only when it is asked.
    describer: Callable[[], Sequence[Task]] | None = None

    def run(self, pointers: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        """`pointers` are the operands' addresses and then the results'."""
        bases = [*pointers, workspace]
        for record in self.schedule:
            record.start(bases, stream, alpha, beta)

    def describe(self) -> Sequence[Task]:
        """List what a call does. Each record has its task's position in this list."""
        return self.describer() if self.describer else self.program.tasks


def offers_of(program: Program) -> list[Offer]:
    return [(task.problem, task.candidate) for task in program.tasks]


def compile_offers(
    offers: Sequence[Offer], device: Device | None, workspace_limit: int | None
) -> dict[Offer, Compiled | Declined]:
    def compile_one(offer: Offer) -> Compiled | Declined:
        problem, candidate = offer
        if isinstance(candidate.config, OnHost):
            return candidate.config.compile(problem, workspace_limit)
        if device and candidate.engine in NEEDS and (reason := libraries.unmet(candidate.engine, device.target)):
            return Declined(reason, always=True)
        with device.current() if device else nullcontext(), beside_captures() if device else nullcontext():
            return ENGINES[candidate.engine].compile(problem, candidate.config, device, workspace_limit)

    distinct = list(dict.fromkeys(offers))
    if sum(candidate.setup_seconds > _WORTH_A_THREAD_SECONDS for _, candidate in distinct) < 2:
        return {offer: compile_one(offer) for offer in distinct}
    with Team(usable_cores()) as team:  # NVRTC releases the interpreter's lock.
        return dict(zip(distinct, team.map(compile_one, distinct)))


def link(
    program: Program,
    compiled: Sequence[Compiled],
    operand_count: int,
    device: Device | None = None,
    fewest_replayed: int = 2,
) -> Executable:
    records, workspace_bytes = records_of(program, compiled)
    records = with_marks(records, program.tasks) if is_marking() else records
    schedule = (
        with_replays(program, records, operand_count + len(program.results), device, fewest_replayed)
        if device
        else records
    )
    return Executable(program, records, schedule, workspace_bytes)
