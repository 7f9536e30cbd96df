"""One block of memory for a program's intermediates and workspaces, reused by lifetime."""

from collections import defaultdict
from collections.abc import Sequence

from ..layout import Layout
from ..units import round_up
from .steps import Buffer, Choices, Program, Task

# cuTENSOR and cuBLAS both ask this of a workspace.
ARENA_ALIGNMENT = 256
# A step with larger tensors fills the GPU, and would gain nothing from running beside another.
_SMALL_BYTES = 4 * 2**20


def assemble(tasks: Sequence[Task], result: Layout, choices: Choices, keeps_branches_apart: bool = False) -> Program:
    """Give each temporary the lowest place that is free from its first task to its last.

    Reusing a place orders two tasks. To keep branches apart, a small one passes only to tasks that come after anyway.
    """
    # The members of a batch each have an arena, and share one workspace.
    scratch = [
        Buffer(nbytes=task.candidate.workspace_bytes)
        if task.candidate.workspace_bytes and not task.problem.indirect
        else None
        for task in tasks
    ]
    users: dict[Buffer | None, int] = defaultdict(int)  # sets of tasks, as bits
    for index, task in enumerate(tasks):
        for buffer in (*task.reads, *task.outputs, scratch[index]):
            users[buffer] |= 1 << index
    history: dict[Buffer, int] = defaultdict(int)  # the tasks that a buffer's value waits for
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for index, task in enumerate(tasks):
        awaited = 0
        for buffer in task.reads if keeps_branches_apart else ():
            awaited |= history[buffer]
            history.update(dict.fromkeys(task.outputs, awaited | 1 << index))
        live = [
            buffer
            for buffer in live
            if users[buffer] >> index
            or (keeps_branches_apart and buffer.nbytes < _SMALL_BYTES and users[buffer] & ~awaited)
        ]
        for buffer in (*task.outputs, scratch[index]):
            if buffer is not None and buffer.position is None and buffer not in offsets:
                offsets[buffer] = _lowest_gap(buffer.nbytes, sorted((offsets[other], other.nbytes) for other in live))
                live.append(buffer)
    ends = (round_up(start + buffer.nbytes, ARENA_ALIGNMENT) for buffer, start in offsets.items())
    return Program(tuple(tasks), offsets, scratch, max(ends, default=0), result, choices)


def _lowest_gap(nbytes: int, blocks: Sequence[tuple[int, int]]) -> int:
    start = 0
    for low, size in blocks:
        if start + nbytes <= low:
            break
        start = round_up(low + size, ARENA_ALIGNMENT)
    return start


def predecessors(program: Program, indices: range) -> list[list[int]]:
    """For each of a run of tasks: the fewest earlier ones of the run that it must wait for, counted from its start."""

    def spans(buffers: Sequence[Buffer | None]) -> list[tuple[int, int]]:
        # Operands and result count as one place, since they may overlap.
        starts = [(program.offsets.get(buffer), buffer.nbytes) for buffer in buffers if buffer]
        return [(-1, 0) if start is None else (start, start + nbytes) for start, nbytes in starts]

    def meet(first: list[tuple[int, int]], second: list[tuple[int, int]]) -> bool:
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
