"""An index that picks a matrix: each group of equal positions is one matrix product."""

from typing import NamedTuple

from .expression import Expression, Term
from .nest import IndexedProblem

MOST_INDEX_MODES = 3


class PickedProduct(NamedTuple):
    """The entries are the index's modes and then `inner`. Each of the other fields lists the modes of one kind.

    If it gathers, `result[entry, column] = left[entry, term] * right[picked, term, column]`, and there is no `row`.
    If it scatters, `result[picked, row, column] = left[entry, row] * right[entry, column]`, and there is no `term`.
    """

    scatters: bool
    left: int  # that input's position
    batch: Term
    inner: Term
    row: Term
    column: Term
    term: Term


def product_of(expression: Expression) -> PickedProduct | None:
    tensors = (*expression.terms, expression.output)
    if len(tensors) != 3 or len(expression.lookups) != 1:
        return None
    ((picked, listed),), output = expression.lookups, expression.output
    if any(len(set(own)) < len(own) for own in (*tensors, listed)) or not 0 < len(listed) <= MOST_INDEX_MODES:
        return None
    scatters = picked in output
    left = int(output[-1] in tensors[0] if scatters else picked in tensors[0])
    in_order = tensors[left], tensors[1 - left], output

    def modes_in(*pattern: bool) -> Term:
        modes = (mode for mode in expression.looped if mode not in listed)
        return tuple([mode for mode in modes if tuple(mode in own for own in in_order) == pattern])

    of_entries = True, scatters, not scatters
    others = modes_in(True, not scatters, scatters)
    product = PickedProduct(
        *(scatters, left, modes_in(True, True, True), modes_in(*of_entries)),
        *(others if scatters else (), modes_in(False, True, True), () if scatters else others),
    )
    is_whole = len(listed) + sum(map(len, product[2:])) == len(expression.looped)
    # One row may serve several entries, as a token does for each of its experts.
    has_entries = all((mode in output) != scatters and (scatters or mode not in in_order[1]) for mode in listed)
    return product if is_whole and has_entries and others and product.column else None


class Matrices(NamedTuple):
    """A `PickedProduct` with one mode of each kind. Where it has none, that is a mode of extent 1."""

    scatters: bool
    left: int
    batch: int
    inner: int
    row: int
    column: int
    term: int


def matrices_of(product: PickedProduct, problem: IndexedProblem) -> Matrices | None:
    """None if the modes of some kind have not merged, or if nothing is to be multiplied."""
    kinds = [[mode for mode in modes if problem.extents[mode] != 1] for modes in product[2:]]
    if not problem.lookups or any(len(modes) > 1 for modes in kinds):
        return None
    return Matrices(
        product.scatters, product.left, *[modes[0] if modes else len(problem.extents) - 1 for modes in kinds]
    )
