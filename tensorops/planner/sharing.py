"""Identical sub-contractions, which arise when one array is passed as several operands."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..program.steps import Buffer, Path, Task, changing_buffers
from .paths.step_tree import Modes, StepTree
from .request import Request


def without_repeats(tasks: Sequence[Task]) -> list[Task]:
    """A task that would compute what an earlier one did is dropped. Problems have no labels, so equal means equal."""
    first: dict[Any, Buffer] = {}
    same_as: dict[Buffer, Buffer] = {}
    kept, changing = [], changing_buffers(tasks)
    for task in tasks:
        references = tuple(r._replace(buffer=same_as.get(r.buffer, r.buffer)) for r in task.references)
        # Neither an input nor the output may change later. A scaled task's value must not depend on the call either.
        is_settled = changing.isdisjoint(r.buffer for r in task.references)
        is_pure = is_settled and task.writes == 1 and (task.scalars or not task.problem.scaling)
        if task.output.position is None and is_pure:
            place = references[-1].offset_bytes, task.output.nbytes
            original = first.setdefault((task.problem, references[:-1], place, repr(task.scalars)), task.output)
            if original is not task.output:
                same_as[task.output] = original
                continue
        kept.append(replace(task, references=references))
    return kept


def repeating_path(request: Request, finish: Callable[[list[Modes]], Path]) -> Path | None:
    """First joins pairs that occur several times, while they stay small; `finish` gives a path for what is left."""
    tree, same = StepTree(request.terms, request.output, request.extents), dict(request.aliases)
    contents: dict[int, Any] = {n: same.get(n, n) for n in range(tree.operand_count)}
    while True:
        holders = defaultdict(list)
        for value in tree.unused:
            for mode in set(tree.terms[value]):
                holders[mode].append(value)
        alike = defaultdict(list)
        for a, b in sorted(
            {p for found in holders.values() for pair in itertools.pairwise(found) for p in (pair, pair[::-1])}
        ):
            both, result = tree.terms[a] + tree.terms[b], tree.kept(a, b)
            if tree.volume(result) <= tree.size(a) + tree.size(b):
                alike[contents[a], contents[b], tuple(map(both.index, both + result))].append((a, b))
        form, pairs = max(((k, _apart(v)) for k, v in alike.items()), key=lambda item: len(item[1]), default=(0, []))
        if len(pairs) < 2:
            break
        for pair in pairs:
            contents[tree.join(*pair)] = hash(form)
    if not tree.steps:
        return None
    return tree.path + finish([frozenset(m for m in tree.terms[n] if request.extents[m] > 1) for n in tree.unused])


def _apart(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The pairs that share no operand with an earlier chosen pair."""
    taken: set[int] = set()
    chosen = []
    for pair in pairs:
        if taken.isdisjoint(pair):
            taken.update(pair)
            chosen.append(pair)
    return chosen
