"""Paths that are found in microseconds, for calls that cannot wait."""

from collections.abc import Sequence
from typing import Any

from . import candidates
from .networks import WRITE_COST
from .step_tree import StepTree, by_number

MOST_OPERANDS = 64
# Up to here the best path is found in well under a millisecond. Beyond, the path is a greedy one.
FEW_OPERANDS = 8
_MOST_WITH_OUTER_PRODUCTS = 6


def is_quick_to_order(optimize: Any) -> bool:
    return optimize is False or type(optimize) is tuple or optimize == "auto"


def likeness(extents: Sequence[int], is_exact: bool) -> tuple[int, ...]:
    """Equal for extents so close that one set of choices serves them. Exact ones make choices depend on no history."""
    return tuple(extents) if is_exact else tuple([int(extent.bit_length()) for extent in extents])


def quick_path(terms: Sequence[Sequence[int]], output: Sequence[int], extents: Sequence[int], optimize: Any) -> Any:
    if optimize != "auto":
        return candidates(list(map(frozenset, terms)), frozenset(output), extents, optimize, 1)[0]
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    import cotengrust

    *inputs, kept = ([chr(0x100 + mode) for mode in term] for term in (*terms, output))
    sizes = {chr(0x100 + mode): max(extent, 1) for mode, extent in enumerate(extents)}
    if len(terms) > FEW_OPERANDS:
        return cotengrust.optimize_greedy(inputs, kept, sizes, simplify=False)
    outer = len(terms) <= _MOST_WITH_OUTER_PRODUCTS
    return cotengrust.optimize_optimal(inputs, kept, sizes, f"combo-{WRITE_COST}", search_outer=outer, simplify=False)


def quick_tree(
    terms: Sequence[Sequence[int]], output: Sequence[int], extents: Sequence[int], optimize: Any
) -> StepTree:
    """No term may repeat a mode. A mode that one operand alone has is summed first, in a step of its own."""
    tree, seen, shared = StepTree(terms, output, extents), set(output), set()
    for term in terms:
        shared.update(seen.intersection(term))
        seen.update(term)
    values = [n if shared.issuperset(term) else tree.join(n) for n, term in enumerate(terms)]
    for left, right in by_number(quick_path([tree.terms[v] for v in values], output, extents, optimize), len(terms)):
        values.append(tree.join(values[left], values[right]))
    return tree
