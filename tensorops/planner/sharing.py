"""Identical sub-contractions, which arise when one array is passed as several operands."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..program.steps import Buffer, Path, Task
from .paths import Modes, by_position
from .request import Request


def without_repeats(tasks: Sequence[Task]) -> list[Task]:
    """A task that would compute what an earlier one did is dropped. Problems have no labels, so equal means equal."""
    first: dict[Any, Buffer] = {}
    same_as: dict[Buffer, Buffer] = {}
    kept = []
    for task in tasks:
        references = tuple(r._replace(buffer=same_as.get(r.buffer, r.buffer)) for r in task.references)
        if task.output.position is None and not task.problem.scaling:
            original = first.setdefault((task.problem, references[:-1], task.output.nbytes), task.output)
            if original is not task.output:
                same_as[task.output] = original
                continue
        kept.append(replace(task, references=references))
    return kept


def repeating_path(request: Request, finish: Callable[[list[Modes]], Path]) -> Path | None:
    """First joins pairs that occur several times, while they stay small; `finish` gives a path for what is left."""
    extents, same = request.extents, dict(request.aliases)
    terms = dict(enumerate(request.terms))
    values: dict[int, Any] = {n: same.get(n, n) for n in terms}
    steps: list[tuple[int, int]] = []

    def size(term: Sequence[int]) -> int:
        return math.prod(extents[mode] for mode in set(term))

    while True:
        holders = defaultdict(list)
        for n, term in terms.items():
            for mode in set(term):
                holders[mode].append(n)
        uses = Counter(request.output) + Counter({mode: len(found) for mode, found in holders.items()})
        alike = defaultdict(list)
        for a, b in sorted(
            {p for found in holders.values() for pair in itertools.pairwise(found) for p in (pair, pair[::-1])}
        ):
            both = terms[a] + terms[b]
            result = tuple(m for m in dict.fromkeys(both) if uses[m] > (m in terms[a]) + (m in terms[b]))
            if size(result) <= size(terms[a]) + size(terms[b]):
                alike[values[a], values[b], tuple(map(both.index, both + result))].append((a, b, result))
        look, pairs = max(((k, _apart(v)) for k, v in alike.items()), key=lambda item: len(item[1]), default=(0, []))
        if len(pairs) < 2:
            break
        for a, b, result in pairs:
            number = len(request.terms) + len(steps)
            terms[number], values[number] = result, hash(look)
            del terms[a], terms[b]
            steps.append((a, b))
    if not steps:
        return None
    rest = [frozenset(mode for mode in term if extents[mode] > 1) for term in terms.values()]
    return by_position(steps, len(request.terms)) + finish(rest)


def _apart(pairs: list[tuple[int, int, tuple[int, ...]]]) -> list[tuple[int, int, tuple[int, ...]]]:
    """Those that share no operand with an earlier one."""
    taken: set[int] = set()
    chosen = []
    for pair in pairs:
        if taken.isdisjoint(pair[:2]):
            taken.update(pair[:2])
            chosen.append(pair)
    return chosen
