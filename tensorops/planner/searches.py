"""The engines' full searches. Each takes a tenth of a second or more, so they are remembered and run side by side."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from .. import caches
from ..core.problem import Problem
from ..core.target import Target
from ..engines import ENGINES
from ..engines.base import Candidate, Declined

_MOST_REMEMBERED = 4096
Answer = list[Candidate] | Declined
_found: caches.Bounded[tuple[str, Problem, Target], Answer] = caches.dictionary(_MOST_REMEMBERED)


class Searchers:
    """Runs searches one after another. The builder has a kind with processes, whose answers are the same."""

    def expect(self, count: int) -> None:
        """About so many searches will be asked for soon."""

    def run(self, jobs: Sequence[Callable[[], Any]], advance: Callable[[], Any] = int) -> list[Any]:
        """`advance` is called as each job ends."""
        answers = []
        for job in jobs:
            answers.append(job())
            advance()
        return answers


SEARCHERS: ContextVar[Searchers] = ContextVar("searchers", default=Searchers())  # noqa: B039


def _search(engine: str, problem: Problem, target: Target) -> Answer:
    return ENGINES[engine].propose(problem, target, True)


def search(engine: str, problem: Problem, target: Target) -> Answer:
    key = engine, problem, target
    return _found.get(key) or _found.keep(key, _search(*key))


def search_ahead(wanted: Iterable[tuple[str, Problem]], target: Target) -> None:
    """Those with most modes go first, since they take longest."""
    keys = [key for pair in dict.fromkeys(wanted) if (key := (*pair, target)) not in _found]
    keys.sort(key=lambda key: -len(key[1].extents) * (2 + len(key[1].stages)))
    for key, answer in zip(keys, SEARCHERS.get().run([partial(_search, *key) for key in keys])):
        _found.keep(key, answer)
