"""One pass over a function, in which a rule may replace each statement by a cheaper way to the same value."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ...core.functions.graph import Graph, Statement, View, count_uses, in_order
from .prices import Prices

# A rewrite must save this share of what it replaces, since the prices are rough.
_LEAST_GAIN = 0.05
_MOST_REWRITES_OF_ONE = 32

# Gives other ways to a statement's value.
Rule = Callable[["Pass", Statement], Iterable[View]]


class Pass:
    """It copies the statements in order to a new graph, and counts each one's readers, those to come included.

    So the price of a rewrite is that of the statements which gain their first reader, less those which lose their last.
    """

    def __init__(self, roots: Sequence[View], prices: Prices) -> None:
        self.graph, self.prices, self._roots = Graph(), prices, roots
        self.uses: Counter[Statement] = Counter()
        self.accepted: list[str] = []  # the user's line of each rewrite
        self._old = in_order(roots)
        self._old_uses = count_uses(self._old, roots)
        self._last_reader = {view.source: statement for statement in self._old for view in statement.views}
        self.only_reader: Statement | None = None  # of the statement that the rule is given, in the old graph

    def _count(self, statement: Statement, change: int) -> list[Statement]:
        """Add a reader or take one away. Gives the statements that thereby come into use, or fall out of it."""
        changed, waiting = [], [statement]
        while waiting:
            own = waiting.pop()
            self.uses[own] += change
            if self.uses[own] == (change > 0):
                changed.append(own)
                waiting += [view.source for view in own.views]
        return changed

    def _gain(self, old: Statement, new: Statement) -> float:
        added, dropped = self._count(new, 1), self._count(old, -1)
        self._count(old, 1)
        self._count(new, -1)
        largest = max((statement.size for statement in dropped), default=0)
        if any(statement.size > largest for statement in added):
            return 0.0
        return (1 - _LEAST_GAIN) * sum(map(self.prices.seconds, dropped)) - sum(map(self.prices.seconds, added))

    def _replaced(self, view: View, other: View) -> View:
        """`other` shows the whole of the view's statement."""
        new = self.graph.seen(view.window, other)
        self._count(new.source, 1)
        self._count(view.source, -1)
        return new

    def _improved(self, view: View, rule: Rule) -> View:
        for _ in range(_MOST_REWRITES_OF_ONE):
            statement = view.source
            offers = [(self._gain(statement, other.source), other) for other in rule(self, statement)]
            gain, best = max(offers, key=lambda offer: offer[0], default=(0.0, view))
            if gain <= 0:
                break
            self.accepted.append(statement.where)
            view = self._replaced(view, best)
        return view

    def run(self, always: Callable[["Pass", Statement], View | None], priced: Rule | None = None) -> list[View]:
        """`always` is applied whatever it costs, and then `priced` for as long as that pays. Gives the new roots."""
        graph, new = self.graph, dict[Statement, View]()
        for old in self._old:
            graph.where = old.where
            self.only_reader = self._last_reader.get(old) if self._old_uses[old] == 1 else None
            view = graph.like(old, [graph.seen(window, new[source]) for source, window in old.views])
            self._count(view.source, 1)
            for source, _ in old.views:
                self._count(new[source].source, -1)
            if self.uses[view.source] == 1 and old.op != "copy":
                if other := always(self, view.source):
                    view = self._replaced(view, other)
                view = self._improved(view, priced) if priced else view
            self.uses[view.source] += self._old_uses[old] - 1
            new[old] = view
        return [graph.seen(window, new[source]) for source, window in self._roots]
