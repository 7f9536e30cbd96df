"""The algebra: paths across statements, common factors taken out, and sums multiplied out.

Only sums that hold a contraction are reordered. A difference of close values elsewhere stays as it was written.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...core import dtypes
from ...core.functions.graph import Graph, Statement, View
from ...core.functions.windows import Window
from ...program.steps import Path
from .. import paths
from ..paths.quick import FEW_OPERANDS, quick_tree
from ..paths.step_tree import StepTree
from ..request import MANY_CALLS
from .prices import LONGEST_UNROLLED_SUM, Prices
from .rewriting import Pass

Term = tuple[complex, View]
# These bound the work for one statement.
_MOST_TERMS, _MOST_TRIED, _DEEPEST_SUM = 128, 12, 4
# Coefficients are multiplied together only within this range, so that none overflows or vanishes.
_WIDEST_COEFFICIENT = 2.0**24
# A product is thin if its result is so many times larger than its factors.
_THINNESS = 4
_PATHS_OF_THREE = [(pair, (0, 1)) for pair in ((0, 1), (0, 2), (1, 2))]


def is_moderate(coefficient: complex) -> bool:
    """Zero is not, since a library that is given it skips the product, and with that any NaN."""
    return 1 / _WIDEST_COEFFICIENT <= abs(coefficient) <= _WIDEST_COEFFICIENT


def _is_inexact(statement: Statement) -> bool:
    return dtypes.KIND[statement.dtype] in "fc"


def terms_of(statement: Statement) -> list[Term]:
    """The statement as a sum of scaled views. Empty if it is none."""
    if statement.op == "copy":
        return [(1, statement.views[0])]
    if statement.op == "divide" and (divisor := statement.views[1].source).op == "number":
        return [(1 / divisor.detail, statement.views[0])] if is_moderate(divisor.detail) else []
    return list(zip(statement.detail, statement.views)) if statement.op == "sum" and _is_inexact(statement) else []


def _short_path(factors: Sequence[View], rank: int) -> Path | None:
    """The path of least arithmetic, if all its sums are short. Its intermediates may then stay in registers."""
    extents = factors[0].shape
    if not 2 < len(factors) <= FEW_OPERANDS or max(extents[rank:], default=math.inf) > LONGEST_UNROLLED_SUM:
        return None
    terms = [frozenset(mode for mode, stride in enumerate(factor.window.strides) if stride) for factor in factors]
    output = frozenset().union(*terms).intersection(range(rank))
    path = paths.candidates(terms, output, extents, "auto", MANY_CALLS)[-1]
    tree = StepTree(terms, output, extents).follow(path)
    return path if all(tree.work(step) <= LONGEST_UNROLLED_SUM * tree.size(step) for step in tree.steps) else None


def in_pairs(graph: Graph, factors: Sequence[View], rank: int, optimize: Any) -> View:
    """A product of any number of factors, as products of one or two."""
    extents = factors[0].shape
    terms = [[mode for mode, stride in enumerate(factor.window.strides) if stride] for factor in factors]
    present = {mode for term in terms for mode in term}
    output = [mode for mode in range(rank) if mode in present]
    terms[0] += [mode for mode in range(rank, len(extents)) if mode not in present]
    if optimize == "auto" and len(factors) > FEW_OPERANDS:
        optimize = paths.candidates(list(map(frozenset, terms)), frozenset(output), extents, optimize, MANY_CALLS)[0]
    optimize = (optimize == "auto" and _short_path(factors, rank)) or optimize
    tree, values = quick_tree(terms, output, extents, optimize), list(factors)
    for number, step in tree.steps.items():
        kept = tree.terms[number]
        order = list(dict.fromkeys([*kept, *(mode for value in step for mode in tree.terms[value])]))
        source, window = graph.product([values[v].permuted(order) for v in step], len(kept))
        values.append(View(source, window.spread(kept, extents)))
    return values[-1].permuted(range(rank))


def _opened(factors: Sequence[View], position: int) -> list[View] | None:
    """With the factors of one factor in its place. Its summed axes follow all others."""
    (inner, window), rank = factors[position], len(factors[position].source.shape)
    summed = inner.extents[rank:]
    extents, opened = window.shape + summed, []
    for source, own in inner.views:
        if not (seen := window.through(own.permuted(range(rank)))):
            return None
        opened.append(View(source, Window(extents, seen.strides + own.strides[rank:], seen.offset)))
    others = [View(source, own.spread(range(len(own.shape)), extents)) for source, own in factors]
    return [*others[:position], *opened, *others[position + 1 :]]


class Algebra:
    def __init__(self, prices: Prices, optimize: Any) -> None:
        """With `optimize` False, every product stays as it was written."""
        self._prices, self._optimize = prices, optimize
        self._products: dict[Statement, int] = {}
        self.notes: dict[str, list[str]] = defaultdict(list)  # the user's lines, by what was done there

    def paired(self, roots: Sequence[View]) -> list[View]:
        """With no product of more than two factors."""
        return Pass(roots, self._prices).run(self._paired)

    def simplified(self, roots: Sequence[View]) -> list[View]:
        rules = [
            ("joined to an earlier product", self._joined),
            ("multiplied out", self._multiplied_out),
            ("a common factor taken out", self._factored),
            ("thin products stacked into one", self._stacked),
        ]
        for note, rule in rules if self._optimize is not False else ():
            one = Pass(roots, self._prices)
            roots = one.run(self._flattened, rule)
            self.notes[note] += one.accepted
        return Pass(roots, self._prices).run(self._flattened)

    def _paired(self, one: Pass, statement: Statement) -> View | None:
        if statement.op != "product" or len(statement.views) == 1:
            return None
        return in_pairs(one.graph, statement.views, len(statement.shape), self._optimize)

    def _products_within(self, one: Pass, statement: Statement) -> int:
        """Count the contractions that only this statement adds up. 0 if it has several readers."""
        if one.uses[statement] > 1:
            return 0
        if statement.op == "copy":
            return self._products_within(one, statement.views[0].source)
        return statement.is_contraction or self._products.get(statement, 0)

    def _flattened(self, one: Pass, statement: Statement) -> View | None:
        """One sum for all the sums that lead to contractions, so that each contraction can add to it."""
        waiting, reader = terms_of(statement)[::-1], one.only_reader
        count = self._products[statement] = sum(self._products_within(one, view.source) for _, view in waiting)
        is_left_to_reader = reader and reader.op == "sum" and count < _MOST_TERMS // 2
        if not count or is_left_to_reader:
            return None
        terms: list[Term] = []
        while waiting:
            coefficient, view = waiting.pop()
            inner = terms_of(view.source) if self._products_within(one, view.source) and view.is_whole else []
            inner = [(coefficient * own, term) for own, term in inner]
            has_room = len(terms) + len(waiting) + len(inner) <= _MOST_TERMS
            if inner and has_room and all(is_moderate(own) for own, _ in inner):
                waiting += [(own, one.graph.seen(view.window, term)) for own, term in inner[::-1]]
                if waiting[-1][1].source is view.source:  # It is a copy that no window can do without.
                    terms.append(waiting.pop())
            elif not (view.source.op == "number" and view.source.detail == 0 and is_moderate(coefficient)):
                terms.append((coefficient, view))
        total = one.graph.sum(terms)
        self._products[total.source] = count if count < _MOST_TERMS // 2 else 0
        return total

    def _gathered(self, one: Pass, factors: Sequence[View]) -> tuple[complex, list[View]]:
        """Open the factors that are scaled, and those that are products with one reader."""
        coefficient: complex = 1
        factors, position = list(factors), 0
        while position < len(factors):
            inner, opened = factors[position].source, None
            terms = terms_of(inner)
            is_scaling = len(terms) == 1 and is_moderate(coefficient * terms[0][0])
            if is_scaling and (window := factors[position].window.through(terms[0][1].window)):
                if one.uses[inner] <= 1 or terms[0][1].source.op != "product":
                    coefficient *= terms[0][0]
                    opened = [*factors[:position], View(terms[0][1].source, window), *factors[position + 1 :]]
            elif inner.op == "product" and one.uses[inner] <= 1 and len(factors) < FEW_OPERANDS:
                opened = _opened(factors, position)
            factors, position = (opened, position) if opened else (factors, position + 1)
        return coefficient, factors

    def _joined(self, one: Pass, statement: Statement) -> Iterator[View]:
        if statement.is_contraction and _is_inexact(statement):
            coefficient, factors = self._gathered(one, statement.views)
            if tuple(factors) == statement.views:
                return
            tries_all = len(factors) == 3 and not _short_path(factors, len(statement.shape))
            for path in _PATHS_OF_THREE if tries_all else ["auto"]:
                yield one.graph.sum([(coefficient, in_pairs(one.graph, factors, len(statement.shape), path))])

    def _open_terms(self, one: Pass, view: View, depth: int = 0) -> list[Term]:
        """A view as a sum, opened as far as the sums within it have one reader and hold contractions."""
        terms = terms_of(view.source) if one.uses[view.source] == 1 and depth < _DEEPEST_SUM else []
        seen = [view.window.through(term.window) for _, term in terms]
        opened = [
            (coefficient * own, inner)
            for (coefficient, term), window in zip(terms, seen)
            if window
            for own, inner in self._open_terms(one, View(term.source, window), depth + 1)
        ]
        is_sound = all(seen) and all(is_moderate(own) for own, _ in opened)
        return opened if is_sound and any(term.source.is_contraction for _, term in opened) else [(1, view)]

    def _multiplied_out(self, one: Pass, statement: Statement) -> Iterator[View]:
        if not statement.is_contraction or not _is_inexact(statement):
            return
        graph, rank = one.graph, len(statement.shape)
        for position, view in enumerate(statement.views):
            terms, others = self._open_terms(one, view), statement.views[:position] + statement.views[position + 1 :]
            sources = list(dict.fromkeys(term.source for _, term in terms if term.source.is_contraction))
            if len(terms) < 2 or len(sources) > _MOST_TRIED:
                continue
            products = {
                n: self._times(one, term, others, rank) for n, term in enumerate(terms) if term[1].source in sources
            }
            for taken in [sources, *([source] for source in sources if len(sources) > 1)]:
                left = [term for term in terms if term[1].source not in taken]
                outside = [products[n] for n, (_, term) in enumerate(terms) if term.source in taken]
                if left:
                    outside.insert(0, (1, in_pairs(graph, [graph.sum(left), *others], rank, "auto")))
                yield graph.sum(outside)

    def _times(self, one: Pass, term: Term, others: Sequence[View], rank: int) -> Term:
        """A contraction times the other factors, along its own best path."""
        factors = _opened([term[1], *others], 0) or [term[1], *others]
        coefficient, gathered = self._gathered(one, factors)
        if not is_moderate(coefficient * term[0]):
            coefficient, gathered = 1, factors
        return coefficient * term[0], in_pairs(one.graph, gathered, rank, "auto")

    def _factored(self, one: Pass, statement: Statement) -> Iterator[View]:
        """From a * b + a * c to a * (b + c)."""
        terms, rank = terms_of(statement), len(statement.shape)
        groups: dict[View, dict[int, View]] = defaultdict(dict)  # for each factor, what each term multiplies it by
        for n, pair in _pairs(one, terms).items():
            for shared, other in (pair, pair[::-1]):
                order = [*range(rank), *(axis for axis in shared.window.slowest_first if axis >= rank)]
                groups[shared.permuted(order)][n] = other.permuted(order)
        common = sorted((own for own in groups if len(groups[own]) > 1), key=lambda shared: -shared.window.size)
        for shared in common[:_MOST_TRIED]:
            inner = one.graph.sum([(terms[n][0], other) for n, other in groups[shared].items()])
            yield _with_term(one.graph, terms, groups[shared], one.graph.product([shared, inner], rank))

    def _stacked(self, one: Pass, statement: Statement) -> Iterator[View]:
        """From a * b + c * d to [a c] * [b d], which passes over the sum only once."""
        terms, rank = terms_of(statement), len(statement.shape)
        groups: dict[Any, dict[int, list[View]]] = defaultdict(dict)  # by the kept axes of each factor
        for n, pair in _pairs(one, terms).items():
            sizes = [factor.window.footprint for factor in pair]
            if min(sizes) > LONGEST_UNROLLED_SUM**2 and _THINNESS * sum(sizes) <= statement.size:
                pair = sorted(pair, key=lambda factor: _kept_axes(factor, rank))
                groups[tuple(_kept_axes(factor, rank) for factor in pair)][n] = pair
        for members in [own for own in groups.values() if len(own) > 1][:_MOST_TRIED]:
            for n, pair in members.items():
                smaller = pair[1].window.footprint < pair[0].window.footprint
                pair[smaller] = one.graph.sum([(terms[n][0], pair[smaller])])
            stacks = [_stack(one.graph, factors, rank) for factors in zip(*members.values())]
            yield _with_term(one.graph, terms, members, one.graph.product(stacks, rank))


def _pairs(one: Pass, terms: Sequence[Term]) -> dict[int, list[View]]:
    """The two factors of each term that is a contraction with no other reader."""
    found = {}
    for n, (coefficient, view) in enumerate(terms if len(terms) > 1 else ()):
        is_open = view.source.is_contraction and one.uses[view.source] == 1 and is_moderate(coefficient)
        if is_open and len(view.source.views) == 2 and (pair := _opened([view], 0)):
            found[n] = pair
    return found


def _with_term(graph: Graph, terms: Sequence[Term], replaced: Collection[int], view: View) -> View:
    """The sum, with one view in the place of the last of some terms, and without the others."""
    last = max(replaced)
    return graph.sum([(1, view) if n == last else own for n, own in enumerate(terms) if n == last or n not in replaced])


def _kept_axes(factor: View, rank: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if factor.window.strides[axis])


def _stack(graph: Graph, factors: Sequence[View], rank: int) -> View:
    """One factor whose summed axis runs through the summed axes of all these."""
    kept, lengths = _kept_axes(factors[0], rank), [math.prod(factor.shape[rank:]) for factor in factors]
    whole, pieces = Window.dense([*(factors[0].shape[axis] for axis in kept), sum(lengths)]), []
    for n, factor in enumerate(factors):
        piece = factor.permuted([*kept, *range(rank, len(factor.shape))])
        strides = whole.strides[:-1] + Window.dense(factor.shape[rank:]).strides
        pieces.append((Window(piece.shape, strides, sum(lengths[:n])), piece))
    source, window = graph.patch(graph.number(0, factors[0].dtype, whole.shape), pieces)
    return View(source, window.spread([*kept, rank], (*factors[0].shape[:rank], sum(lengths))))
