"""Timing, briefly, the offers that the cost model cannot tell apart. `tune=True` goes much further."""

import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from ..core.errors import OutOfMemoryError
from ..core.options import Options
from ..core.process_limits import usable_cores
from ..cuda.device import Device
from ..cuda.streams import beside_captures
from ..planner.doubts import Doubts, Rival
from ..planner.planning import Pick, Planning, plan_program, planning_of
from ..planner.request import MANY_CALLS, Request
from ..planner.tree import Node
from ..program.steps import Choices, Path
from .building import known_refusals
from .contests import SPARE_BYTES, Entrants, Verdict
from .timer import ProgramTimer, scratch_bytes

# A quicker call is limited by the host. A slower one would make the planning slow.
_LEAST_SECONDS, _MOST_SECONDS = 2.5e-5, 2.5e-2
_FEWEST_TERMS, _MOST_OPERANDS = 2**20, 8
_FEWEST_RIVALS, _MOST_RIVALS = 2, 8
# No further step is searched for rivals once the planning has taken this long.
_SEARCH_SECONDS = 0.7
_ROUNDS, _ROUND_SECONDS = 3, 1e-3
# The model's choice stays unless it is clearly beaten.
_LEAST_GAIN = 1.02
_SHARE_OF_FREE_MEMORY = 0.25


def _applies(request: Request, options: Options) -> bool:
    is_plain = not (request.repeats or request.exponent or options.deterministic)
    is_large = math.prod(request.extents) >= _FEWEST_TERMS and 1 < len(request.inputs) <= _MOST_OPERANDS
    return is_plain and is_large and request.calls >= MANY_CALLS


def _has_room(request: Request, device: Device, limit: int | None) -> bool:
    nbytes = scratch_bytes(request, compares=False)
    is_allowed = limit is None or nbytes <= limit + SPARE_BYTES
    return is_allowed and nbytes <= _SHARE_OF_FREE_MEMORY * device.free_bytes()


def decide(request: Request, device: Device | None, options: Options, paths: Sequence[Path]) -> Choices | None:
    """None where the model's own choice stands untimed."""
    if device is None or not _applies(request, options):
        return None
    refusals, limit = known_refusals(device), options.memory_limit
    verdict = Verdict("close calls", device.target, request, options, paths)
    if remembered := verdict.read_choices():
        return remembered
    deadline = time.monotonic() + _SEARCH_SECONDS
    program = plan_program(request, device.target, options, paths, refusals)
    if not _LEAST_SECONDS < program.seconds < _MOST_SECONDS or not program.choices.routes:
        return None
    with device.current(), beside_captures(), suppress(OutOfMemoryError):
        if not _has_room(request, device, limit):
            return None
        planning = planning_of(request, device.target, options, refusals, program.choices.path)
        decision = planning.choose(pins=program.choices.routes)
        assert decision is not None
        # All of them are compiled side by side, so the wait is about that for one.
        count = max(_FEWEST_RIVALS, min(_MOST_RIVALS, usable_cores() - 1))
        rivals = Doubts(planning, decision).rivals(lambda: time.monotonic() > deadline)[:count]
        if not rivals:
            return None
        with closing(ProgramTimer(request, program.results[0], device, options.precision)) as timer:
            race = _Race(planning, decision.chosen, Entrants(request, device, limit, timer), timer, limit is not None)
            if choices := race.winner(rivals):
                verdict.write(choices)
            return choices
    return None


class _Race:
    def __init__(
        self, planning: Planning, chosen: dict[Node, Pick], entrants: Entrants, timer: ProgramTimer, is_tight: bool
    ) -> None:
        self._planning, self._chosen, self._is_tight = planning, chosen, is_tight
        self._entrants, self._timer = entrants, timer

    def _run(self, options: Sequence[dict[Node, Pick]]) -> list[tuple[dict[Node, Pick], Choices]]:
        """Quickest first. The first option has a head start."""
        programs = [self._planning.program(self._chosen | changes, self._is_tight) for changes in options]
        ready = {n: executable for n, executable in enumerate(self._entrants.linked(programs)) if executable}
        times = dict(zip(ready, self._timer.race(list(ready.values()), _ROUNDS, _ROUND_SECONDS) if ready else ()))
        return [
            (options[n], programs[n].choices) for n in sorted(ready, key=lambda n: times[n] * _LEAST_GAIN ** bool(n))
        ]

    def winner(self, rivals: Sequence[Rival]) -> Choices | None:
        ranking = self._run([{}, *(rival.changes for rival in rivals)])
        # Those that beat the model's choice at different steps may do better still together.
        together: dict[Node, Pick] = {}
        for changes, _ in ranking:
            if not changes:
                break
            together = together if together.keys() & changes.keys() else together | changes
        if ranking and len(together) > len(ranking[0][0]):
            ranking = self._run([ranking[0][0], together])
        return ranking[0][1] if ranking else None
