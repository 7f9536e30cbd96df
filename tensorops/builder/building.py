"""Planning and compiling together: an engine may still refuse once it sees the device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import UnsupportedError
from ..core.options import Options
from ..core.target import CPU
from ..cuda.device import Device
from ..engines.base import Compiled, Declined
from ..planner.planning import plan_program
from ..planner.request import Request
from ..program.steps import Choices, Path
from ..runtime.linking import Executable, Offer, compile_offers, link, offers_of
from .searchers import searching_side_by_side

# For each device: the engines whose library proved to be missing, and what to install.
_missing: dict[Device | None, dict[Any, str]] = defaultdict(dict)


def known_refusals(device: Device | None) -> dict[Any, str]:
    return dict(_missing[device])


def note_refusals(compiled: Mapping[Offer, Any], refusals: dict[Any, str], device: Device | None) -> None:
    for (problem, candidate), answer in compiled.items():
        if isinstance(answer, Declined) and answer.always:
            refusals[candidate.engine] = _missing[device][candidate.engine] = answer.reason
        elif isinstance(answer, Declined):
            refusals[candidate.engine, problem, candidate.name] = answer.reason


def build(
    request: Request,
    device: Device | None,
    options: Options,
    paths: Sequence[Path],
    choices: Choices | None = None,
    frugal: bool = False,
) -> Executable:
    refusals, target = known_refusals(device), device.target.share(request.repeats) if device else CPU
    while True:
        with searching_side_by_side():
            program = plan_program(request, target, options, paths, refusals, choices, frugal)
        limit = program.workspace_bytes if frugal else options.memory_limit
        offers = offers_of(program)
        compiled = compile_offers(offers, device, None if limit is None else limit - program.arena_bytes)
        note_refusals(compiled, refusals, device)
        if request.exponent and device and (reason := refusals.get("kernels")):
            raise UnsupportedError(f"strip_exponent=True needs our own kernels: {reason}")
        accepted = [answer for offer in offers if isinstance(answer := compiled[offer], Compiled)]
        if len(accepted) == len(offers):
            return link(program, accepted, len(request.inputs), device)
