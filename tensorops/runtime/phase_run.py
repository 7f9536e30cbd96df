"""Running the phases of a sliced program one after another."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..engines.base import Launch
from ..program.launches import Place
from .linking import Executable
from .slice_loop import watched


class LinkedPhase(NamedTuple):
    executable: Executable
    places: Sequence[Place]
    scratch_offset: int


@dataclass(frozen=True, eq=False)
class PhaseRun(Launch):
    phases: Sequence[LinkedPhase]
    is_on_gpu: bool
    seconds: float  # of the phases that show no progress of their own

    def start(self, addresses: Sequence[Any], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        bases = [*addresses, workspace]
        with closing(watched(len(self.phases), "phases", self.seconds, stream if self.is_on_gpu else None)) as progress:
            for phase in self.phases:
                # A dataset stands for its own address, and takes no offset.
                pointers = [bases[base] + offset if offset else bases[base] for base, offset in phase.places]
                scalars = (alpha, beta) if phase is self.phases[-1] else (1, 0)
                phase.executable.run(pointers, workspace + phase.scratch_offset, stream, *scalars)
                next(progress, None)
