"""A program compiled for a device, ready to run on pointers."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ..core.problem import Problem
from ..cuda.device import Device
from ..cuda.streams import free_retired
from ..engines import ENGINES
from ..engines.base import Candidate, Compiled, Declined, Run
from ..program.arena import predecessors
from ..program.steps import Program, Reference
from .marks import is_marking, marked
from .replay import Call, Place, Replay

Offer = tuple[Problem, Candidate]
_FEWEST_IN_A_GRAPH, _MOST_IN_A_GRAPH = 2, 512
_WORTH_A_THREAD_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class Executable:
    program: Program
    # Takes the operands' and the result's addresses, and a workspace of `workspace_bytes`.
    run: Run
    workspace_bytes: int
    calls: Sequence[Call]
    moves_data: bool = False  # `run` takes host arrays as they lie, and moves them a piece at a time
    note: str = ""
    # For a few of our kernels alone: `run` on these addresses and this workspace, as a quicker function of a stream.
    prepare: Callable[[Sequence[int], int], Callable[[int], None]] | None = None


def offers_of(program: Program) -> list[Offer]:
    return [(task.problem, task.candidate) for task in program.tasks]


def compile_offers(
    offers: Sequence[Offer], device: Device | None, workspace_limit: int | None
) -> dict[Offer, Compiled | Declined]:
    def compile_one(offer: Offer) -> Compiled | Declined:
        problem, candidate = offer
        with device.current() if device else nullcontext():
            return ENGINES[candidate.engine].compile(problem, candidate.recipe, device, workspace_limit)

    free_retired()
    distinct = list(dict.fromkeys(offers))
    if sum(candidate.setup_seconds > _WORTH_A_THREAD_SECONDS for _, candidate in distinct) < 2:
        return {offer: compile_one(offer) for offer in distinct}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC releases the interpreter's lock.
        return dict(zip(distinct, pool.map(compile_one, distinct)))


def link(
    program: Program, compiled: Sequence[Compiled], operand_count: int, device: Device | None = None
) -> Executable:
    """Join the compiled tasks. Workspaces that only compiling tells share the space after the arena."""

    def locate(reference: Reference) -> Place:
        buffer, offset = reference
        return (-1, program.offsets[buffer] + offset) if buffer.position is None else (buffer.position, offset)

    calls = [
        Call(code, [locate(r) for r in task.references], program.offsets[own] if own else program.arena_bytes)
        for task, code, own in zip(program.tasks, compiled, program.scratch)
    ]
    workspace_bytes = max([program.arena_bytes, *(call.scratch_offset + call.code.workspace_bytes for call in calls)])
    if is_marking():
        calls = [call._replace(code=marked(call.code, task)) for call, task in zip(calls, program.tasks)]
    if len(calls) == 1 and calls[0].places == [(position, 0) for position in range(operand_count + 1)]:
        return Executable(program, calls[0].code.run, workspace_bytes, calls, prepare=_preparer(calls))
    stages = _with_replays(program, calls, operand_count, device) if device else calls

    def run(pointers: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        bases = [*pointers, workspace]
        for stage in stages:
            if isinstance(stage, Replay):
                stage.run(bases, stream)
            else:
                code, places, scratch = stage
                code.run([bases[base] + offset for base, offset in places], workspace + scratch, stream, alpha, beta)

    return Executable(program, run, workspace_bytes, calls, prepare=_preparer(stages))


def _preparer(stages: Sequence[Call | Replay]) -> Callable[[Sequence[int], int], Callable[[int], None]] | None:
    calls = [(stage.code.nodes, stage) for stage in stages if isinstance(stage, Call) and stage.code.nodes]

    def prepare(pointers: Sequence[int], workspace: int) -> Callable[[int], None]:
        nodes = (node for nodes_of, call in calls for node in nodes_of(*call.addresses([*pointers, workspace])))
        launches = [node.kernel.fixed_launcher(node.blocks, node.threads, node.arguments) for node in nodes]

        def launch_all(stream: int) -> None:
            for launch in launches:
                launch(stream)

        return launches[0] if len(launches) == 1 else launch_all

    return prepare if len(calls) == len(stages) else None


def _with_replays(program: Program, calls: Sequence[Call], result: int, device: Device) -> Sequence[Call | Replay]:
    def can_replay(index: int) -> bool:
        """The result lies somewhere else at nearly every call."""
        return calls[index].code.nodes is not None and all(base != result for base, _ in calls[index].places)

    stages: list[Call | Replay] = []
    for is_replayed, group in itertools.groupby(range(len(calls)), can_replay):
        whole = list(group)
        for first in range(whole[0], whole[-1] + 1, _MOST_IN_A_GRAPH):
            part = range(first, min(first + _MOST_IN_A_GRAPH, whole[-1] + 1))
            members = calls[part.start : part.stop]
            if is_replayed and len(members) >= _FEWEST_IN_A_GRAPH:
                stages.append(Replay(members, predecessors(program, part), device))
            else:
                stages += members
    return stages
