"""A program compiled for a device, ready to run on pointers."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ..cuda.device import Device
from ..engines import ENGINES
from ..engines.base import Candidate, Compiled, Declined, Run
from ..problem import Problem
from .steps import Program, Reference

Offer = tuple[Problem, Candidate]
# Which address of a call a tensor counts from, the workspace's being -1, and how many bytes on it lies.
Place = tuple[int, int]
_WORTH_A_THREAD_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class Executable:
    program: Program
    # Takes the operands' and the result's addresses, and a workspace of `workspace_bytes`.
    run: Run
    workspace_bytes: int
    calls: Sequence[tuple[Run, Sequence[Place]]]


def offers_of(program: Program) -> list[Offer]:
    return [(task.problem, task.candidate) for task in program.tasks]


def compile_offers(
    offers: Sequence[Offer], device: Device | None, workspace_limit: int | None
) -> dict[Offer, Compiled | Declined]:
    def compile_one(offer: Offer) -> Compiled | Declined:
        problem, candidate = offer
        with device.current() if device else nullcontext():
            return ENGINES[candidate.engine].compile(problem, candidate.recipe, device, workspace_limit)

    distinct = list(dict.fromkeys(offers))
    if sum(candidate.setup_seconds > _WORTH_A_THREAD_SECONDS for _, candidate in distinct) < 2:
        return {offer: compile_one(offer) for offer in distinct}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC releases the interpreter's lock.
        return dict(zip(distinct, pool.map(compile_one, distinct)))


def link(program: Program, compiled: Sequence[Compiled], operand_count: int) -> Executable:
    """Join the compiled tasks. Their own workspaces share the space after the arena."""
    arena_bytes = program.arena_bytes
    workspace_bytes = arena_bytes + max((task.workspace_bytes for task in compiled), default=0)

    def locate(reference: Reference) -> Place:
        buffer, offset = reference
        return (-1, program.offsets[buffer] + offset) if buffer.position is None else (buffer.position, offset)

    calls = [(code.run, [locate(r) for r in task.references]) for task, code in zip(program.tasks, compiled)]
    if len(calls) == 1 and calls[0][1] == [(position, 0) for position in range(operand_count + 1)]:
        return Executable(program, calls[0][0], workspace_bytes, calls)

    def run(pointers: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        bases, scratch = [*pointers, workspace], workspace + arena_bytes
        for call, places in calls:
            call([bases[base] + offset for base, offset in places], scratch, stream, alpha, beta)

    return Executable(program, run, workspace_bytes, calls)
