"""The picks that the cost model cannot tell from the ones that it chose."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from ..engines import ENGINES
from ..program.steps import Task
from .planning import Decision, Pick, Planning
from .tree import Node

# A rival must have a chance to save these shares of its step's time, and of the program's.
_LEAST_OF_STEP, _LEAST_OF_PROGRAM = 0.25, 0.08
# A step that takes at worst this many times as long as a copy of its bytes is worth only rivals that are nearly free.
_NEAR_FLOOR = 1.55
# Reading alone is quicker than copying, so a step may take this little of a copy's time.
_LEAST_OF_FLOOR = 0.9
_OFFERS_OF_A_KIND = 6


class Rival(NamedTuple):
    turn: int  # how many better ones of its kind there are
    seconds: float  # what the model thinks that it adds to the program
    changes: dict[Node, Pick]


def _at_worst(pick: Pick) -> float:
    return sum(task.candidate.seconds * ENGINES[task.candidate.engine].doubt for task in pick.route.tasks)


def _kind(pick: Pick) -> tuple[object, ...]:
    """The model errs alike on the picks of one kind."""
    offer = pick.route.candidate
    return offer.engine, offer.name.split()[0], pick.sources, len(pick.route.tasks) > 1


def _is_nearly_free(pick: Pick, holder: Pick) -> bool:
    """cuBLAS needs no compiling, and other kernels for the holder's own problem are compiled beside its kernel."""
    (task, *others), held = pick.route.tasks, holder.route.tasks[holder.route.main]
    is_alike = not others and task.problem == held.problem and task.candidate.engine == held.candidate.engine
    return is_alike or all(ENGINES[task.candidate.engine].is_precompiled for task in pick.route.tasks)


class Doubts:
    def __init__(self, planning: Planning, decision: Decision) -> None:
        self._planning, (self._chosen, self._totals) = planning, decision

    def rivals(self, is_late: Callable[[], bool] = lambda: False) -> list[Rival]:
        """The best of each kind come first, and among those the likeliest. The slowest step is searched first."""
        found: list[Rival] = []
        for node in sorted(self._planning.used(self._chosen), key=lambda node: -self._chosen[node].seconds):
            found += self._rivals_at(node)
            if is_late():
                break
        return sorted(found, key=lambda rival: rival[:2])

    def _floor(self, task: Task) -> float:
        return task.problem.bytes_moved / self._planning.router.target.bytes_per_second

    def _might_win(self, pick: Pick, node: Node) -> bool:
        holder, totals = self._chosen[node], self._totals
        at_best = sum(
            max(_LEAST_OF_FLOOR * self._floor(task), task.candidate.seconds / ENGINES[task.candidate.engine].doubt)
            for task in pick.route.tasks
        )
        fed, holder_fed = (sum(totals.get(source, 0.0) for source in one.sources) for one in (pick, holder))
        gain = _at_worst(holder) + holder_fed - at_best - fed
        return gain > max(_LEAST_OF_STEP * holder.seconds, _LEAST_OF_PROGRAM * totals[self._planning.steps[-1]])

    def _rivals_at(self, node: Node) -> Iterator[Rival]:
        planning, holder = self._planning, self._chosen[node]
        is_near_floor = _at_worst(holder) < _NEAR_FLOOR * self._floor(holder.route.tasks[holder.route.main])
        kinds = defaultdict(list)
        for pick in planning.picks(node):
            is_affordable = not is_near_floor or _is_nearly_free(pick, holder)
            if is_affordable and not pick.route.candidate.is_fallback and self._might_win(pick, node):
                kinds[_kind(pick)].append(pick)
        for kind, alike in kinds.items():
            unlike: dict[object, Pick] = {}
            for pick in self._settled(min(alike, key=lambda pick: pick.seconds)):
                if _kind(pick) == kind:
                    unlike.setdefault(pick.route.candidate.likeness or pick.route.name, pick)
            for turn, pick in enumerate(islice(unlike.values(), _OFFERS_OF_A_KIND)):
                is_new = pick.route.name != holder.route.name and self._might_win(pick, node)
                if is_new and (changes := self._with_configs({node: pick})):
                    yield Rival(turn, planning.total(pick, self._totals) - self._totals[node], changes)

    def _settled(self, rough: Pick) -> list[Pick]:
        picks = (pick for pick in self._planning.settle(rough, False) if not pick.route.candidate.tuning_only)
        return sorted(picks, key=lambda pick: pick.seconds)

    def _with_configs(self, changes: dict[Node, Pick]) -> dict[Node, Pick] | None:
        """A rival may need steps that were fused away, and so were never searched."""
        chosen = self._chosen | changes
        for node in self._planning.used(chosen):
            if chosen[node].has_bounds:
                if not (found := self._settled(chosen[node])):
                    return None
                changes[node] = found[0]
        return changes
