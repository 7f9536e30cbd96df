"""A contraction with indices in a library's own indexing, around a dense one: for tracers, and for `verify`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.indexed.expression import Expression, Term, distinct


class Library(NamedTuple):
    permuted: Callable[[Any, Sequence[int]], Any]
    broadcast: Callable[[Any, Sequence[int]], Any]
    arange: Callable[[int], Any]
    contract: Callable[[Sequence[Any], Sequence[Term], Term], Any]
    added_at: Callable[[Sequence[int], tuple[Any, ...], Any], Any]  # zeros of a shape, with values added at places


def in_passes(
    expression: Expression, extents: Sequence[int], operands: Sequence[Any], indices: Sequence[Any], library: Library
) -> Any:
    """`indices` and `extents` are indexed by mode. Every position must lie within its axis."""

    def places(term: Term) -> tuple[list[int], tuple[Any, ...], Term]:
        """Give an order of the axes, arrays that index the first ones, and the modes of what they select."""
        lookups = expression.lookups_in(term)
        outer, values = distinct(mode for lookup in lookups for mode in lookup.modes), {}
        for mode in outer:
            values[mode] = library.arange(extents[mode]).reshape([extents[m] if m == mode else 1 for m in outer])
        for picked, modes in lookups:
            values[picked] = indices[picked] if modes == outer else indices[picked][tuple([values[m] for m in modes])]
        order = sorted(range(len(term)), key=lambda axis: term[axis] not in values)
        return order, tuple([values[m] for m in term if m in values]), (*outer, *(m for m in term if m not in values))

    arrays, terms = [], []
    for term, operand in zip(expression.terms, operands):
        order, selection, modes = places(term)
        arrays.append(library.permuted(operand, order)[selection] if selection else operand)
        terms.append(modes)
    order, selection, modes = places(expression.output)
    present = tuple([mode for mode in modes if any(mode in term for term in terms)])
    product = library.contract(arrays, terms, present)
    if not selection:
        return product
    product = product.reshape([extents[mode] if mode in present else 1 for mode in modes])
    shape = [extents[expression.output[axis]] for axis in order]
    sums = library.added_at(shape, selection, library.broadcast(product, [extents[mode] for mode in modes]))
    return library.permuted(sums, [order.index(axis) for axis in range(len(order))])


def within_bounds(xp: Any, indices: Sequence[Any], extents: Sequence[int]) -> tuple[list[Any], Any]:
    """For signed positions that no one can look at: 0 in the place of each bad one, and whether there was none."""
    inside = [(index >= 0) & (index < extent) for index, extent in zip(indices, extents)]
    are_good = inside[0].all()
    for own in inside[1:]:
        are_good = are_good & own.all()
    return [xp.where(own, index, 0) for own, index in zip(inside, indices)], are_good


def spoiled(xp: Any, result: Any, are_good: Any, is_inexact: bool) -> Any:
    """Make a result NaN, and its derivatives too, unless its positions were good. An integer gets its least value."""
    if is_inexact:
        return result * xp.where(are_good, 1, xp.full_like(are_good, xp.nan, dtype=result.real.dtype))
    return (
        result & are_good if result.dtype == are_good.dtype else xp.where(are_good, result, xp.iinfo(result.dtype).min)
    )
