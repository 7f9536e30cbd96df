"""The tree of steps that a path describes, and the layout of each intermediate."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..program.steps import Path
from .paths.step_tree import StepTree, by_number
from .routes import STAGING_SECONDS, Router
from .tensors import Tensor, temporary

# Choosing a node's layout prices its routes about this many times.
_PRICINGS = 15
# Only this many nodes, the largest, have their layouts priced, which bounds the time to plan a large network.
MOST_NODES_PRICED = 32


@dataclass(eq=False)
class Node:
    modes: frozenset[int]
    children: tuple["Node", ...] = ()
    parent: "Node | None" = None
    laid_out: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        assert self.laid_out is not None
        return self.laid_out


def grow(inputs: Sequence[Tensor], output: Tensor, path: Path) -> list[Node]:
    """The steps in the order that they run. A mode that one operand alone has is summed first."""
    tree = StepTree([tensor.strides for tensor in inputs], output.strides)

    def reduced(value: int) -> int:
        return tree.join(value) if len(tree.kept(value)) < len(tree.terms[value]) else value

    results = list(range(len(inputs)))  # in the tree, of the operands and then of the path's steps
    for left, right in by_number(path, len(inputs)):
        results.append(tree.join(reduced(results[left]), reduced(results[right])))
    # A result that broadcasts along a mode is computed once, and then copied.
    if not path or len(tree.terms[-1]) < len(output.strides):
        tree.join(results[-1])

    nodes = [Node(frozenset(tensor.strides), laid_out=tensor) for tensor in inputs]
    for step, values in tree.steps.items():
        nodes.append(Node(frozenset(tree.terms[step]), tuple(nodes[value] for value in values)))
        for child in nodes[-1].children:
            child.parent = nodes[-1]
    nodes[-1].modes, nodes[-1].laid_out = frozenset(output.strides), output
    return nodes[len(inputs) :]


def _natural_orders(inputs: Sequence[Tensor], modes: frozenset[int], extents: Sequence[int]) -> list[list[int]]:
    """Orders, fastest first, that are cheap to write: like the larger input's, then those of a matrix product."""
    large, *others = sorted(inputs, key=lambda tensor: -tensor.size(extents))
    small = others[0].modes if others else []
    new = [mode for mode in small if mode in modes and mode not in large.strides]
    place = next((i for i, mode in enumerate(large.modes) if mode not in modes), len(large.strides))
    in_place = [mode for mode in (*large.modes[:place], *new, *large.modes[place:]) if mode in modes]
    own = [mode for mode in large.modes if mode in modes and mode not in small]
    batch = [mode for mode in large.modes if mode in modes and mode in small]
    broadcast = sorted(modes.difference(in_place))
    return [order + broadcast for order in (in_place, own + new + batch, new + own + batch)]


def wanted_orders(node: Node, like: Sequence[int]) -> list[list[int]]:
    """Orders in which the node is a stack of matrices for the step that reads it."""
    assert node.parent is not None
    parent = node.parent
    siblings = [child for child in parent.children if child is not node]
    if not siblings:
        return []
    known = [other.tensor.modes for other in (parent, siblings[0]) if other.laid_out]
    order = [mode for mode in dict.fromkeys(itertools.chain(*known, like)) if mode in node.modes]
    summed = [mode for mode in order if mode not in parent.modes]
    batch = [mode for mode in order if mode in parent.modes and mode in siblings[0].modes]
    own = [mode for mode in order if mode not in siblings[0].modes]
    return [summed + own + batch, own + summed + batch]


def lay_out(steps: Sequence[Node], router: Router) -> None:
    """Give each intermediate the layout that makes writing it, and then reading it, cheapest."""
    extents, seconds = router.request.extents, router.least_cost

    def held(order: Sequence[int]) -> Tensor:
        return temporary(extents, order, router.held)

    def reading_seconds(node: Node, tensor: Tensor) -> float:
        assert node.parent is not None
        parent = node.parent
        # A sibling that is still to be laid out is taken to follow this node's order.
        rank = {mode: place for place, mode in enumerate(tensor.modes)}
        inputs = [
            tensor if child is node else child.laid_out or held(sorted(child.modes, key=lambda m: rank.get(m, m + 999)))
            for child in parent.children
        ]
        if parent.laid_out:
            return seconds(inputs, parent.tensor)
        return min(seconds(inputs, held(order)) for order in _distinct(_natural_orders(inputs, parent.modes, extents)))

    priced = set(heapq.nlargest(MOST_NODES_PRICED, steps, key=lambda node: math.prod(extents[m] for m in node.modes)))
    for node in steps:
        if node.laid_out:
            continue
        inputs = [child.tensor for child in node.children]
        orders = _natural_orders(inputs, node.modes, extents)
        node.laid_out = held(orders[0])
        if node not in priced:
            continue
        at_stake = seconds(inputs, node.tensor) + (reading_seconds(node, node.tensor) if node.parent else 0)
        if at_stake < 3e-5 or not router.repays(at_stake / 4, _PRICINGS * STAGING_SECONDS):
            continue
        options = [held(order) for order in _distinct(orders + (wanted_orders(node, orders[0]) if node.parent else []))]
        node.laid_out = min(
            options, key=lambda t: seconds(inputs, t) + (reading_seconds(node, t) if node.parent else 0)
        )


def _distinct(orders: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    return list(dict.fromkeys(map(tuple, orders)))
