"""Choosing by the clock: whole programs that differ in one node's route are timed against each other."""

import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from typing import NamedTuple

import numpy as np

from ..arrays import HOST, NUMPY
from ..core.lazy import cached_property
from ..core.options import Options
from ..core.target import CPU
from ..cuda import libraries
from ..cuda.device import Device
from ..planner.planning import Pick, Planning
from ..planner.request import Request
from ..planner.tree import Node
from ..program.steps import Choices, Path
from ..progress import progress_bar
from ..runtime.linking import Executable
from . import budget, close_calls
from .building import build, known_refusals
from .contests import SPARE_BYTES, Entrants, Verdict
from .timer import ProgramTimer, scratch_bytes

# A route is timed if the model puts it within _SLACK times the best. The two counts bound the work for one node.
_SLACK, _ROUTES_PER_NODE, _LIBRARY_VARIANTS = 2.5, 16, 8
_LEAST_SHARE_OF_TIME = 0.03
_LEAST_GAIN = 1.01
_ROUNDS, _ROUND_SECONDS = 3, 1.5e-3
# The last word is a longer race against the untuned plan, which only a clear gain wins.
_FINAL_ROUNDS, _FINAL_GAIN = 9, 1.02


def environment(device: Device | None) -> dict[str, str]:
    """The device and the libraries, which a remembered timing is valid for."""
    if device is None:
        return {"device": f"CPU of {CPU.processors} cores"}
    versions = {name: libraries.version(library) or "absent" for library, name in libraries.NAMES.items()}
    return {"device": f"{device.target.name}, {device.target.processors} multiprocessors", **versions}


def tune(request: Request, device: Device | None, options: Options, paths: Sequence[Path]) -> Choices | None:
    """The quickest choices that agree with the untuned plan, perhaps from the disk; None with no room to time any."""
    verdict = Verdict("tuning", environment(device), request, options, paths)
    if remembered := verdict.read_choices():
        return remembered
    if not _has_room(request, device, options.memory_limit):
        return None
    untuned = build(request, device, options, paths, close_calls.decide(request, device, options, paths))
    if not untuned.program.tasks:
        return untuned.program.choices
    with (
        device.current() if device else nullcontext(),
        closing(ProgramTimer(request, untuned.program.results[0], device, options.precision)) as timer,
    ):
        choices = _Tuner(request, device, options, untuned, timer).search(paths)
    verdict.write(choices)
    return choices


def _has_room(request: Request, device: Device | None, limit: int | None) -> bool:
    """Whether the timer's scratch arrays fit. Smaller ones are not tried, because their times would mislead."""
    nbytes = scratch_bytes(request, compares=True)
    if limit is not None:
        return nbytes <= limit + SPARE_BYTES
    return device is not None or nbytes <= budget.SURELY_FREE_BYTES or nbytes <= budget.room(HOST, NUMPY)


class _Trial(NamedTuple):
    seconds: float
    executable: Executable
    chosen: dict[Node, Pick]


class _Tuner:
    def __init__(
        self, request: Request, device: Device | None, options: Options, untuned: Executable, timer: ProgramTimer
    ) -> None:
        self._request, self._device, self._options, self._untuned = request, device, options, untuned
        self._limit = math.inf if options.memory_limit is None else options.memory_limit
        self._timer = timer
        self._agreements: dict[Executable, bool] = {}
        self._entrants = Entrants(request, device, options.memory_limit, timer)

    @cached_property
    def _reference(self) -> np.ndarray:
        return self._timer.result(self._untuned)

    def search(self, paths: Sequence[Path]) -> Choices:
        target = self._device.target if self._device else CPU
        best, untuned = self._untuned, self._untuned.program
        with progress_bar("tuning", "candidates", 0) as self._progress:
            for path in paths:
                planning = Planning(self._request, target, self._options, known_refusals(self._device), path)
                pins = untuned.choices.routes if path == untuned.choices.path else ()
                decision = planning.choose(
                    self._limit, pins, everywhere=True, to_beat=math.inf if pins else 1.5 * untuned.seconds
                )
                trial = decision and self._descend(planning, *decision)
                if trial and self._beats(trial.executable, best):
                    best = trial.executable
        return (best.program if self._beats(best, self._untuned, _FINAL_ROUNDS, _FINAL_GAIN) else untuned).choices

    def _beats(self, rival: Executable, holder: Executable, rounds: int = _ROUNDS, gain: float = _LEAST_GAIN) -> bool:
        """Time both programs again, because the best of many noisy timings is usually too low."""
        if rival.program.choices == holder.program.choices:
            return False
        rival_seconds, holder_seconds = self._timer.race([rival, holder], rounds, _ROUND_SECONDS)
        return rival_seconds * gain < holder_seconds and self._agrees(rival)

    def _agrees(self, executable: Executable) -> bool:
        if executable not in self._agreements:
            self._agreements[executable] = self._timer.agree(self._timer.result(executable), self._reference)
        return self._agreements[executable]

    def _descend(self, planning: Planning, chosen: dict[Node, Pick], totals: dict[Node, float]) -> _Trial | None:
        """From the last node to the first, keep whichever route makes the whole program quickest."""
        program = planning.program(chosen)
        best = next(iter(self._trials(planning, [chosen])), None)
        needed = set(planning.steps[-1:])
        for node in reversed(planning.steps):
            if best is None or node not in needed:
                continue
            if planning.router.cost(best.chosen[node].route.tasks) >= _LEAST_SHARE_OF_TIME * program.seconds:
                options = [
                    {**best.chosen, node: pick} for pick in self._rivals(planning, node, totals, best.chosen[node])
                ]
                trials = self._trials(planning, options, best.seconds)
                best = next(
                    (t for t in trials if t.seconds < best.seconds and self._beats(t.executable, best.executable)), best
                )
            needed.update(best.chosen[node].sources)
        return best

    def _rivals(self, planning: Planning, node: Node, totals: dict[Node, float], holder: Pick) -> list[Pick]:
        ranked = planning.ranked(node, totals, _SLACK * totals[node])
        least = min([totals[node], *(seconds for seconds, _ in ranked)])
        plain, variants = [], []
        for seconds, pick in ranked:
            main = pick.route.candidate
            if pick.route.name == holder.route.name or main.is_fallback or seconds > _SLACK * least:
                continue
            # A library's other algorithms can take seconds to compile, so try them only where it already looks best.
            if main.tuning_only and seconds <= least * (1.05 if main.setup_seconds > 1 else 1.5):
                variants.append(pick)
            elif not main.tuning_only:
                plain.append(pick)
        # The best route of each family comes first, so that the limit on their number leaves no family untimed.
        turns = [
            sum(earlier.route.family == pick.route.family for earlier in plain[:n]) for n, pick in enumerate(plain)
        ]
        by_turn = [pick for _, _, pick in sorted(zip(map(bool, turns), range(len(plain)), plain))]
        return by_turn[:_ROUTES_PER_NODE] + variants[:_LIBRARY_VARIANTS]

    def _trials(
        self, planning: Planning, options: Sequence[dict[Node, Pick]], to_beat: float = math.inf
    ) -> list[_Trial]:
        """Time a program for each option, quickest first. Those that are refused or exceed the limit are left out."""
        programs = [planning.program(chosen, is_tight=self._limit < math.inf) for chosen in options]
        self._progress.total += len(programs)
        trials = []
        for executable, chosen in zip(self._entrants.linked(programs), options):
            if executable:
                trials.append(_Trial(self._timer.seconds(executable, to_beat), executable, chosen))
                to_beat = min(to_beat, trials[-1].seconds)
            self._progress.update()
        return sorted(trials, key=lambda trial: trial.seconds)
