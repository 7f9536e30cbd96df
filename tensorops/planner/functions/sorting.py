"""Sorting the statements into those for the engines and those for pointwise steps. Two more operations arise here.

dense       a product for the engines. `detail` tells for each view whether it is conjugated
accumulate  its views times the coefficients in `detail`. All but the first are dense products that add to it. A first
            coefficient of 0 says that there is nothing to add to
"""

import math
from collections.abc import Sequence

from ...core import dtypes
from ...core.functions.graph import ELEMENTWISE, Graph, Statement, View
from .algebra import Term, is_moderate, terms_of
from .prices import LONGEST_UNROLLED_SUM, Prices
from .rewriting import Pass


def is_pointwise(statement: Statement) -> bool:
    return statement.op in ELEMENTWISE or statement.op in ("sum", "product", "copy", "number")


def is_reduction(statement: Statement) -> bool:
    """Whether it is a product whose sum is a part of its step's grid."""
    return statement.op == "product" and math.prod(statement.extents) > LONGEST_UNROLLED_SUM * statement.size


def behind_copies(statement: Statement) -> Statement:
    while statement.op == "copy" and statement.views[0].is_whole:
        statement = statement.views[0].source
    return statement


def sorted_statements(roots: Sequence[View], prices: Prices, is_engine_forced: bool) -> list[View]:
    def sort(one: Pass, statement: Statement) -> View | None:
        if statement.is_contraction and (is_engine_forced or not _suits_pointwise(one, statement)):
            return _dense(one.graph, statement)
        return _chained(one, statement) if statement.op == "sum" and terms_of(statement) else None

    return Pass(roots, prices).run(sort)


def _suits_pointwise(one: Pass, statement: Statement) -> bool:
    prices, terms = one.prices, math.prod(statement.extents)
    if is_reduction(statement):  # It gains only by computing its largest factor on the way.
        sources = [behind_copies(source) for source, window in statement.views if window.footprint == terms]
        is_computed = any(is_pointwise(s) and not is_reduction(s) and not s.is_constant for s in sources)
        return is_computed and dtypes.KIND[statement.dtype] in "fc"
    # A small factor costs few loads, since points share them.
    large = sum(window.footprint > LONGEST_UNROLLED_SUM**2 for _, window in statement.views)
    loads = terms * large * dtypes.ITEMSIZE[statement.dtype] * prices.load_byte
    saved = prices.launch + 2 * prices.traffic(statement.nbytes)  # if a neighbour takes it in
    return loads + statement.size * prices.evaluation(statement) < prices.seconds(statement) + saved


def _dense(graph: Graph, statement: Statement) -> View:
    """The engines conjugate and widen their operands as they read them."""
    views, conjugated = [], []
    for view in statement.views:
        is_conjugated = False
        while (source := view.source).op in ("conj", "cast") and not source.is_constant:
            window = view.window.through(source.views[0].window)
            if not window or not dtypes.can_cast(source.views[0].dtype, source.dtype):
                break
            view, is_conjugated = View(source.views[0].source, window), is_conjugated ^ (source.op == "conj")
        views.append(view)
        conjugated.append(is_conjugated)
    return graph.statement("dense", statement.shape, statement.dtype, views, tuple(conjugated))


def _adds_in_place(one: Pass, coefficient: complex, view: View, total: Statement) -> bool:
    while view.is_whole and one.uses[view.source] == 1 and view.source.op == "copy":
        view = view.source.views[0]
    is_own = view.is_whole and one.uses[view.source] == 1 and view.source.is_constant == total.is_constant
    return view.source.op == "dense" and is_own and is_moderate(coefficient)


def _chain(graph: Graph, terms: Sequence[Term]) -> Term:
    """Two terms at a time, so that a step can stop anywhere in a long sum."""
    total = terms[0]
    for term in terms[1:]:
        total = 1, graph.sum([total, term])
    return total


def _chained(one: Pass, statement: Statement) -> View:
    graph, products, others = one.graph, list[Term](), list[Term]()
    for term in terms_of(statement):
        (products if _adds_in_place(one, *term, statement) else others).append(term)
    if not products:
        return graph.sum([_chain(graph, others)])
    # The products can start from the other terms only if those come first. A pointwise reader takes them in for free.
    first_product = min(behind_copies(view.source).serial for _, view in products)
    is_read_pointwise = one.only_reader and is_pointwise(one.only_reader) and not is_reduction(one.only_reader)
    start: Term = 0, graph.number(0, statement.dtype, statement.shape)
    if others and not is_read_pointwise and all(view.source.serial < first_product for _, view in others):
        start, others = _chain(graph, others), []
        start = start if is_moderate(start[0]) else (1, graph.sum([start]))
    coefficients, views = zip(start, *products)
    total = graph.statement("accumulate", statement.shape, statement.dtype, views, coefficients)
    return graph.sum([_chain(graph, [*others, (1, total)])])
