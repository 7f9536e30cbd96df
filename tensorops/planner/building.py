"""Planning and compiling together: an engine may still refuse once it sees the device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..cuda.device import Device
from ..engines.base import Compiled, Declined
from ..errors import OutOfMemoryError
from ..program.arena import assemble
from ..program.binding import Executable, compile_offers, link, offers_of
from ..program.steps import Choices, Path, Program
from ..target import CPU, Target
from ..units import format_bytes
from .planning import Planning
from .request import Options, Request
from .routes import Refusals

# About what it takes to plan one step along a second path.
_STEP_PLANNING_SECONDS = 0.05
# For each device: the engines whose library proved to be missing, and what to install.
_missing: dict[Device | None, dict[Any, str]] = defaultdict(dict)


def plan_program(
    request: Request,
    target: Target,
    options: Options,
    paths: Sequence[Path],
    refusals: Refusals,
    choices: Choices | None = None,
    frugal: bool = False,
) -> Program:
    """The quickest program that fits the memory limit, or, if `frugal`, the one that needs least. A pure function."""
    if 0 in request.result.shape:
        return assemble([], request.result, Choices(paths[0]))
    limit = math.inf if options.memory_limit is None else options.memory_limit
    programs: list[Program] = []
    for path in [choices.path] if choices else paths:
        fitting = [program.seconds for program in programs if program.workspace_bytes <= limit]
        if fitting and not frugal and fitting[0] * options.calls < _STEP_PLANNING_SECONDS * len(path):
            break
        planning = Planning(request, target, options, refusals, path)
        # Repeated steps are dropped only from the finished program.
        to_beat = math.inf if frugal or request.aliases else min(fitting, default=math.inf)
        for allowance in [0] if frugal else [math.inf, limit, limit / 2, limit / 4, 0]:
            decision = planning.choose(allowance, choices.routes if choices else (), to_beat=to_beat)
            if decision is None:
                break
            programs.append(planning.program(decision.chosen, is_tight=allowance < math.inf))
            if programs[-1].workspace_bytes <= limit:
                break
    least = min(programs, key=lambda program: program.workspace_bytes)
    if least.workspace_bytes > limit:
        raise OutOfMemoryError(
            f"the plan needs {format_bytes(least.workspace_bytes)} ({least.workspace_bytes} bytes) but memory_limit "
            f"is {format_bytes(limit)}; raise the limit, or pass a path with smaller intermediates"
        )
    return least if frugal else min((p for p in programs if p.workspace_bytes <= limit), key=lambda p: p.seconds)


def known_refusals(device: Device | None) -> dict[Any, str]:
    return dict(_missing[device])


def build(
    request: Request,
    device: Device | None,
    options: Options,
    paths: Sequence[Path],
    choices: Choices | None = None,
    frugal: bool = False,
) -> Executable:
    refusals = known_refusals(device)
    while True:
        program = plan_program(
            request, device.target.share(request.repeats) if device else CPU, options, paths, refusals, choices, frugal
        )
        limit = program.workspace_bytes if frugal else options.memory_limit
        offers = offers_of(program)
        compiled = compile_offers(offers, device, None if limit is None else limit - program.arena_bytes)
        for (problem, candidate), answer in compiled.items():
            if isinstance(answer, Declined) and answer.always:
                refusals[candidate.engine] = _missing[device][candidate.engine] = answer.reason
            elif isinstance(answer, Declined):
                refusals[candidate.engine, problem, candidate.name] = answer.reason
        accepted = [answer for offer in offers if isinstance(answer := compiled[offer], Compiled)]
        if len(accepted) == len(offers):
            return link(program, accepted, len(request.inputs), device)
