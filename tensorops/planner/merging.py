"""Runs of tiny steps, gathered into a few launches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from ..core.problem import Access
from ..core.units import round_up
from ..engines.kernels import merged
from ..engines.kernels.merged import Member, Place, Size
from ..program.steps import Reference, Task, changing_buffers


class _Strand(NamedTuple):
    """Tasks that one block runs in order. Every result but the last is read only by one later task of the strand."""

    tasks: list[Task]
    size: Size
    is_leaf: bool  # it reads nothing but operands


def _extended(task: Task, feeders: Sequence[_Strand]) -> _Strand:
    """The strand that runs the feeders and then `task`. The feeders' results then stay in shared memory."""
    inner = [feeder.tasks[-1].output for feeder in feeders]
    own = Size(
        len(task.references) - 2 * len(feeders),
        merged.rows_of(task.problem) + 1 - 2 * len(feeders),
        sum(round_up(buffer.nbytes, 16) for buffer in inner),
    )
    is_leaf = all(buffer in inner or buffer.is_operand for buffer in task.reads)
    return _Strand(
        [*(member for feeder in feeders for member in feeder.tasks), task],
        reduce(Size.plus, (feeder.size for feeder in feeders), own),
        is_leaf and all(feeder.is_leaf for feeder in feeders),
    )


def _side_by_side(strands: Sequence[_Strand]) -> Size:
    total = reduce(Size.plus, (strand.size for strand in strands))
    return total._replace(shared_bytes=max(strand.size.shared_bytes for strand in strands))


def _launch(strands: Sequence[_Strand]) -> Task:
    tasks = [task for strand in strands for task in strand.tasks]
    places: dict[Reference, Place] = {}
    for strand in strands:
        offset = 0
        for task in strand.tasks[:-1]:
            places[task.references[-1]] = Place(False, offset)
            offset += round_up(task.output.nbytes, 16)
    reads = dict.fromkeys(own for task in tasks for own in task.references[:-1] if own not in places)
    # Operands are listed in the call's order, so that a lone launch can take the call's addresses unchanged.
    outside = [
        *sorted(reads, key=lambda reference: reference.buffer.position or 0),
        *(strand.tasks[-1].references[-1] for strand in strands),
    ]
    places |= {reference: Place(True, number) for number, reference in enumerate(outside)}
    members = tuple(
        tuple(Member(task.problem, tuple(places[r] for r in task.references)) for task in strand.tasks)
        for strand in strands
    )
    like = tasks[-1].problem
    problem = merged.Strands(
        (),
        (),
        Access((), like.dtype),
        like.dtype,
        like.scaling,
        reduce=like.reduce,
        combine=like.combine,
        strands=members,
    )
    candidate = replace(
        tasks[0].candidate,
        name=f"{len(tasks)} {merged.NAME}",
        seconds=merged.LAUNCH_SECONDS + max(sum(task.candidate.seconds for task in s.tasks) for s in strands),
        config=merged.Table(_side_by_side(strands)._replace(addresses=len(outside))),
    )
    subscripts = "; ".join(task.subscripts for task in tasks)
    merged_task = Task(problem, candidate, tuple(outside), subscripts, writes=len(strands))
    return replace(merged_task, scalars=tasks[-1].scalars, where=tasks[-1].where)


def _is_alike(first: Task, second: Task) -> bool:
    """One launch has one type, and one sum and product."""
    a, b = first.problem, second.problem
    return (a.dtype, a.reduce, a.combine) == (b.dtype, b.reduce, b.combine)


def _fills_output(task: Task) -> bool:
    return task.problem.size(task.problem.output) * task.problem.output.itemsize == task.output.nbytes


def _strands(tasks: Sequence[Task]) -> dict[int, _Strand]:
    """Find each strand, by the position of its last task."""
    readers, changing = Counter(buffer for task in tasks for buffer in task.reads), changing_buffers(tasks)
    strands: dict[int, _Strand] = {}
    open_ends: dict[Reference, int] = {}  # the strands that their one reader may take in, by their results
    for position, task in enumerate(tasks):
        if task.candidate.config != merged.NAME:
            continue
        ends = [end for reference in task.references[:-1] if (end := open_ends.get(reference)) is not None]
        ends = [end for end in ends if _is_alike(tasks[end], task)]
        while not (strand := _extended(task, [strands[end] for end in ends])).size.fits(merged.ROOM):
            ends.remove(max(ends, key=lambda end: strands[end].size.rows))
        for end in ends:
            del strands[end]
        is_fixed = task.output.may_overlap or task.problem.scaling  # A launch has scalars for one step.
        may_move = changing.isdisjoint([*task.reads, task.output]) and not is_fixed
        strands[position] = strand._replace(is_leaf=strand.is_leaf and may_move)
        if may_move and readers[task.output] == 1 and task.output.position is None and _fills_output(task):
            open_ends[task.references[-1]] = position
    return strands


def merge(tasks: Sequence[Task]) -> list[Task]:
    """Replace each strand by one launch, where its last task stood. Strands that read only operands share launches."""
    strands = _strands(tasks)
    launches: list[Task | list[_Strand]] = []
    leaves: list[_Strand] = []
    for position, task in enumerate(tasks):
        if task.candidate.config != merged.NAME:
            launches.append(task)
        elif strand := strands.get(position):
            if not strand.is_leaf:
                launches.append([strand])
            elif leaves and _is_alike(leaves[0].tasks[0], task) and _side_by_side([*leaves, strand]).fits(merged.ROOM):
                leaves.append(strand)
            else:
                launches.append(leaves := [strand])
    return [launch if isinstance(launch, Task) else _launch(launch) for launch in launches]
