"""What all choosing by the clock needs: programs made ready to time, and a memory of the winners."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import store
from ..core.options import Options
from ..core.version import __version__
from ..cuda.device import Device
from ..engines.base import Compiled, Declined
from ..planner.request import Request
from ..program.steps import Choices, Path, Program
from ..runtime.linking import Executable, Offer, compile_offers, link, offers_of
from .timer import ProgramTimer

# Scratch arrays may exceed memory_limit by this much, so that a small problem is timed under any limit.
SPARE_BYTES = 4 * 2**20


class Verdict:
    """What a timing has found, kept on disk. `place` names the hardware, and whatever else the timing holds for."""

    def __init__(self, section: str, place: object, request: Request, options: Options, paths: Sequence[Path]) -> None:
        settings = options.engine, options.precision, options.memory_limit
        self._name = section, repr((__version__, place, replace(request, names=()), settings, paths))

    def read(self) -> Any:
        """Give the JSON value that was written, or None."""
        return json.loads(store.read(*self._name) or "null")

    def read_choices(self) -> Choices | None:
        if (remembered := self.read()) is None:
            return None
        path, routes = remembered
        return Choices(tuple(map(tuple, path)), tuple(map(tuple, routes)))

    def write(self, value: Any) -> None:
        store.write(*self._name, json.dumps(value).encode())


class Entrants:
    """Compiles each offer once, however many programs have it."""

    def __init__(self, request: Request, device: Device | None, limit: int | None, timer: ProgramTimer) -> None:
        self._operands, self._device, self._limit, self._timer = len(request.inputs), device, limit, timer
        self._compiled: dict[Offer, Compiled | Declined] = {}

    def linked(self, programs: Sequence[Program]) -> list[Executable | None]:
        """None for those that an engine refuses, that exceed the limit, or whose result has another layout."""
        offers = [offer for program in programs for offer in offers_of(program) if offer not in self._compiled]
        self._compiled |= compile_offers(offers, self._device, self._limit)
        return list(map(self._link, programs))

    def _link(self, program: Program) -> Executable | None:
        code = [answer for offer in offers_of(program) if isinstance(answer := self._compiled[offer], Compiled)]
        if len(code) < len(program.tasks) or program.results[0] != self._timer.result_layout:
            return None
        executable = link(program, code, self._operands, self._device)
        fits = executable.workspace_bytes <= (math.inf if self._limit is None else self._limit)
        return executable if fits and self._timer.has_room_for(executable) else None
