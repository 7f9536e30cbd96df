"""Choosing by the clock: whole programs that differ in one node's route are timed against each other."""

import json
import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .. import store
from ..arrays import HOST, NUMPY
from ..core.options import Options
from ..core.target import CPU
from ..core.version import __version__
from ..cuda import libraries
from ..cuda.device import Device
from ..engines.base import Compiled, Declined
from ..planner.planning import Pick, Planning
from ..planner.request import Request
from ..planner.tree import Node
from ..program.steps import Choices, Path
from ..progress import progress_bar
from ..runtime.linking import Executable, Offer, compile_offers, link, offers_of
from . import budget
from .building import build, known_refusals
from .timer import ProgramTimer

# A route is timed if the model puts it within _SLACK times the best. The two counts bound the work for one node.
_SLACK, _ROUTES_PER_NODE, _LIBRARY_VARIANTS = 2.5, 16, 8
_LEAST_SHARE_OF_TIME = 0.03
_LEAST_GAIN = 1.01
# Scratch arrays may exceed memory_limit by this much, so that a small problem is tuned under any limit.
_SPARE_BYTES = 4 * 2**20


def environment(device: Device | None) -> dict[str, str]:
    """The device and the libraries, which a remembered timing is valid for."""
    if device is None:
        return {"device": f"CPU of {CPU.processors} cores"}
    versions = {name: libraries.version(library) or "absent" for library, name in libraries.NAMES.items()}
    return {"device": f"{device.target.name}, {device.target.processors} multiprocessors", **versions}


def tune(request: Request, device: Device | None, options: Options, paths: Sequence[Path]) -> Choices | None:
    """The quickest choices that agree with the untuned plan, perhaps from the disk; None with no room to time any."""
    settings = options.engine, options.precision, options.memory_limit
    key = repr((__version__, environment(device), replace(request, names=()), settings, paths))
    if remembered := store.read("tuning", key):
        path, routes = json.loads(remembered)
        return Choices(tuple(map(tuple, path)), tuple(map(tuple, routes)))
    if not _has_room(request, device, options.memory_limit):
        return None
    untuned = build(request, device, options, paths)
    if not untuned.program.tasks:
        return untuned.program.choices
    with (
        device.current() if device else nullcontext(),
        closing(ProgramTimer(request, untuned.program.result, device, options.precision)) as timer,
    ):
        choices = _Tuner(request, device, options, untuned, timer).search(paths)
    store.write("tuning", key, json.dumps(choices).encode())
    return choices


def _has_room(request: Request, device: Device | None, limit: int | None) -> bool:
    """Whether the timer's scratch arrays fit. Smaller ones are not tried, because their times would mislead."""
    spans = [high - low for low, high in (layout.reach for layout in (*request.inputs, request.result))]
    # The timer also holds two results and their difference, and the random numbers that fill an operand.
    filling = max(span + 24 * min(span // layout.itemsize, 2**20) for span, layout in zip(spans, request.inputs))
    nbytes = sum(spans) + max(4 * request.result.nbytes, filling)
    if limit is not None:
        return nbytes <= limit + _SPARE_BYTES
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
        self._compiled: dict[Offer, Compiled | Declined] = {}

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
                if trial and self._beats(trial, best):
                    best = trial.executable
        return best.program.choices

    def _beats(self, trial: _Trial, holder: Executable) -> bool:
        """Time both programs again, because the best of many noisy timings is usually too low."""
        if trial.executable.program.choices == holder.program.choices:
            return False
        is_quicker = self._timer.seconds(trial.executable) * _LEAST_GAIN < self._timer.seconds(holder)
        return is_quicker and self._agrees(trial.executable)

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
                best = next((t for t in trials if t.seconds < best.seconds and self._beats(t, best.executable)), best)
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
        offers = [offer for program in programs for offer in offers_of(program) if offer not in self._compiled]
        self._compiled |= compile_offers(offers, self._device, self._options.memory_limit)
        trials = []
        for program, chosen in zip(programs, options):
            code = [answer for offer in offers_of(program) if isinstance(answer := self._compiled[offer], Compiled)]
            if len(code) == len(program.tasks) and program.result == self._untuned.program.result:
                executable = link(program, code, len(self._request.inputs), self._device)
                if executable.workspace_bytes <= self._limit and self._timer.has_room_for(executable):
                    trials.append(_Trial(self._timer.seconds(executable, to_beat), executable, chosen))
                    to_beat = min(to_beat, trials[-1].seconds)
            self._progress.update()
        return sorted(trials, key=lambda trial: trial.seconds)
