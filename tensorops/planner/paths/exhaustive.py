"""Bounds for opt_einsum's exhaustive searches, whose time grows exponentially with the operands."""

from collections.abc import Sequence
from typing import Any

from .step_tree import Modes

# opt_einsum's own code takes well under a second for so many operands, even if each shares modes with all the others.
_MOST_OPERANDS = {"optimal": 6, "branch-all": 6, "branch-2": 10, "dp": 8, "dynamic-programming": 8, "auto-hq": 8}
# Above this, "auto-hq" is a greedy search.
_MOST_EXHAUSTED_BY_AUTO_HQ = 16
# Dynamic programming compares pairs of groups of operands, and this many groups take it a second or two.
_MOST_GROUPS = 2**11


def is_too_slow(optimize: Any, count: int) -> bool:
    name = optimize.lower() if isinstance(optimize, str) else ""
    return count > _MOST_OPERANDS.get(name, count) and not (name == "auto-hq" and count > _MOST_EXHAUSTED_BY_AUTO_HQ)


def _has_few_connected_groups(terms: Sequence[Modes]) -> bool:
    if len(terms) ** 2 > 2 * _MOST_GROUPS:  # Even a chain has more.
        return False
    neighbours = [[m for m, other in enumerate(terms) if term & other] for term in terms]
    groups = {frozenset([n]) for n in range(len(terms))}
    waiting = list(groups)
    while waiting and len(groups) <= _MOST_GROUPS:
        group = waiting.pop()
        larger = {group | {m} for n in group for m in neighbours[n]} - groups
        groups |= larger
        waiting += larger
    return len(groups) <= _MOST_GROUPS


def least_arithmetic(terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> Any | None:
    """The best path, or None if finding it would take long. Outer products are tried only among few operands."""
    tries_outer = 2 ** len(terms) <= _MOST_GROUPS
    if not tries_outer and not _has_few_connected_groups(terms):
        return None
    import cotengrust
    from opt_einsum import get_symbol

    *inputs, kept = (tuple(map(get_symbol, sorted(term))) for term in (*terms, output))
    sizes = {get_symbol(mode): extent for mode, extent in enumerate(extents)}
    return cotengrust.optimize_optimal(inputs, kept, sizes, minimize="flops", search_outer=tries_outer)
