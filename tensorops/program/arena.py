"""One block of memory for a program's intermediates and workspaces, reused by lifetime."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..core.layout import Layout
from ..core.units import round_up
from .steps import Buffer, Choices, Program, Task

# cuTENSOR and cuBLAS both require a workspace with this alignment.
ARENA_ALIGNMENT = 256
# A step with larger tensors fills the GPU, and would gain nothing from running beside another.
_SMALL_BYTES = 4 * 2**20

Span = tuple[float, float]


def assemble(
    tasks: Sequence[Task], results: Sequence[Layout], choices: Choices, keeps_branches_apart: bool = False
) -> Program:
    """Give each temporary the lowest place that is free from its first task to its last.

    Reusing a place makes one task wait for another. With `keeps_branches_apart`, a small temporary's place is reused
    only by tasks that depend on all its users anyway, so that independent branches can run side by side.
    """
    # A batch's workspace stays out of the arena, because each member has its own arena but all share the workspace.
    scratch = [
        Buffer(nbytes=task.candidate.workspace_bytes)
        if task.candidate.workspace_bytes and not task.problem.indirect
        else None
        for task in tasks
    ]
    users: dict[Buffer | None, int] = defaultdict(int)  # the tasks that use each buffer, as bits
    for index, task in enumerate(tasks):
        for buffer in (*task.reads, *task.outputs, scratch[index]):
            users[buffer] |= 1 << index
    history: dict[Buffer, int] = defaultdict(int)  # the tasks that a buffer's value waits for
    offsets: dict[Buffer, int] = {}
    blocks: list[tuple[int, int]] = []  # the ranges of the arena that are taken, in order
    spent: list[Buffer] = []  # buffers that still take a range, though no later task reads them
    for index, task in enumerate(tasks):
        awaited = 0
        for buffer in task.reads if keeps_branches_apart else ():
            awaited |= history[buffer]
            history.update(dict.fromkeys(task.outputs, awaited | 1 << index))
        for buffer in [
            b for b in spent if not keeps_branches_apart or b.nbytes >= _SMALL_BYTES or not users[b] & ~awaited
        ]:
            spent.remove(buffer)
            blocks.remove(_block(offsets[buffer], buffer))
        written = [buffer for buffer in (*task.outputs, scratch[index]) if buffer and buffer.position is None]
        for buffer in written:
            if buffer not in offsets:
                offsets[buffer] = lowest_gap(buffer.nbytes, blocks)
                insort(blocks, _block(offsets[buffer], buffer))
        spent += [b for b in dict.fromkeys(task.reads + written) if b in offsets and users[b].bit_length() == index + 1]
    arena_bytes = max((_block(start, buffer)[1] for buffer, start in offsets.items()), default=0)
    return Program(tuple(tasks), offsets, scratch, arena_bytes, tuple(results), choices)


def _block(start: int, buffer: Buffer) -> tuple[int, int]:
    return start, start + round_up(buffer.nbytes, ARENA_ALIGNMENT)


def lowest_gap(nbytes: int, blocks: Sequence[tuple[int, int]]) -> int:
    start = 0
    for low, high in blocks:
        if start + nbytes <= low:
            break
        start = max(start, high)
    return start


def repacked(program: Program) -> Program:
    """With the largest temporaries placed first, which leaves fewer gaps than placing each as it comes."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for index, (task, scratch) in enumerate(zip(program.tasks, program.scratch)):
        for buffer in (*task.reads, *task.outputs, scratch):
            if buffer and buffer in program.offsets:
                lives[buffer] = lives.get(buffer, (index, index))[0], index
    offsets: dict[Buffer, int] = {}
    taken: list[list[tuple[int, int]]] = [[] for _ in program.tasks]  # the ranges in use during each task
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        during = taken[lives[buffer][0] : lives[buffer][1] + 1]
        offsets[buffer] = lowest_gap(buffer.nbytes, sorted(set().union(*during)))
        for blocks in during:
            blocks.append(_block(offsets[buffer], buffer))
    arena_bytes = max((_block(start, buffer)[1] for buffer, start in offsets.items()), default=0)
    return replace(program, offsets=offsets, arena_bytes=arena_bytes) if arena_bytes < program.arena_bytes else program


def predecessors(program: Program, indices: range) -> list[list[int]]:
    """List, for each task of a run, the fewest earlier tasks that it must wait for. Positions count within the run."""

    def span(buffer: Buffer) -> Span:
        """Temporaries lie from 0 up. Each operand and result has one place of its own below that."""
        if buffer.position is None:
            return program.offsets[buffer], program.offsets[buffer] + buffer.nbytes
        return (-math.inf, 0) if buffer.may_overlap else (-1 - buffer.position, -buffer.position)

    def spans(buffers: Sequence[Buffer | None]) -> list[Span]:
        return [span(buffer) for buffer in buffers if buffer]

    def meet(first: list[Span], second: list[Span]) -> bool:
        return any(low < end and start < high for low, high in first for start, end in second)

    reads = [spans(program.tasks[index].reads) for index in indices]
    writes = [spans([*program.tasks[index].outputs, program.scratch[index]]) for index in indices]
    direct: list[list[int]] = []
    ancestors: list[int] = []
    for n in range(len(indices)):
        direct.append([])
        ancestors.append(0)
        touches = reads[n] + writes[n]
        for earlier in reversed(range(n)):
            if not ancestors[n] >> earlier & 1 and (meet(touches, writes[earlier]) or meet(writes[n], reads[earlier])):
                direct[n].append(earlier)
                ancestors[n] |= ancestors[earlier] | 1 << earlier
    return direct
