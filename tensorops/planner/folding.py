"""Operands whose values are known when planning: which of them to contract at once, and how to lay out the results."""

from collections.abc import Collection
from typing import Any, NamedTuple

from ..core.options import Options
from ..core.target import Target
from ..program.steps import Path
from . import paths
from .paths.networks import WRITE_COST
from .paths.step_tree import StepTree, by_number, subpath
from .planning import Planning, modes_of
from .request import Request
from .tensors import temporary
from .tree import MOST_NODES_PRICED, wanted_orders

_MOST_FOLDED_ELEMENTS = 2**26


class Subtree(NamedTuple):
    operands: list[int]
    path: Path


def split(path: Path, count: int, constants: Collection[int], joins: bool = True) -> tuple[list[Subtree], Path]:
    """The largest subtrees of constants alone, and the path over the other operands followed by those subtrees.

    Unless it `joins` them, each constant is a subtree by itself.
    """
    members: dict[int, tuple[list[int], list[int]]] = {n: ([n], []) for n in sorted(constants)}
    steps, rest = dict(enumerate(by_number(path, count), count)), []
    for number, (a, b) in steps.items():
        if joins and a in members and b in members:
            (left, left_steps), (right, right_steps) = members.pop(a), members.pop(b)
            members[number] = left + right, sorted([*left_steps, *right_steps, number])
        else:
            rest.append(number)

    variables = [n for n in range(count) if n not in constants]
    subtrees = [Subtree(leaves, subpath(steps, leaves, own)) for leaves, own in members.values()]
    return subtrees, subpath(steps, variables + list(members), rest)


def best_path(request: Request, optimize: Any, constants: Collection[int]) -> Path:
    """The path that leaves the least work for each call, once the constants are contracted among themselves."""
    terms, output, extents = modes_of(request)
    found = paths.candidates(terms, output, extents, optimize, request.calls)
    if optimize not in ("auto", "hq") or len(constants) < 2:
        return found[0]

    def cost(path: Path) -> int:
        tree, known, total = StepTree(terms, output, extents).follow(path), set(constants), 0
        for step, values in tree.steps.items():
            if known.issuperset(values):
                known.add(step)
            else:
                total += tree.work(step) + WRITE_COST // 2 * sum(map(tree.size, (*values, step)))
        return total

    import opt_einsum

    own = sorted(constants)
    needed: Any = output.union(*(term for n, term in enumerate(terms) if n not in constants))
    inputs: Any = [terms[n] for n in own]
    greedy = StepTree(inputs, needed, extents).follow(opt_einsum.paths.greedy(inputs, needed, dict(enumerate(extents))))
    tried: list[Path] = [()]
    for growth in (0, _MOST_FOLDED_ELEMENTS):
        tree, number = StepTree(terms, output), dict(enumerate(own))
        for step, (a, b) in greedy.steps.items():
            if a in number and b in number and greedy.size(step) <= max(greedy.size(a) + greedy.size(b), growth):
                number[step] = tree.join(number[a], number[b])
        if tree.path not in tried:
            tried.append(tree.path)
            left = [frozenset(tree.terms[value]) for value in tree.unused]
            found.append(tree.path + paths.candidates(left, output, extents, optimize, request.calls)[0])
    return min(found, key=cost)


def best_orders(request: Request, target: Target, options: Options, path: Path, first: int) -> dict[int, list[int]]:
    """For each input from position `first` on: the order of modes, fastest first, that its reading step prefers."""
    if 0 in request.extents:
        return {}
    planning = Planning(request, target, options, {}, path)
    router, orders = planning.router, {}
    leaves = [
        (child, node, position)
        for node in planning.steps
        for child in node.children
        if (position := child.tensor.buffer.position) is not None and position >= first
    ]
    for leaf, parent, position in sorted(leaves, key=lambda entry: -entry[0].tensor.size(request.extents))[
        :MOST_NODES_PRICED
    ]:
        offers = []
        for order in (leaf.tensor.modes, *wanted_orders(leaf, leaf.tensor.modes)):
            leaf.laid_out = temporary(request.extents, order, leaf.tensor.dtype)
            offers.append((router.least_cost([child.tensor for child in parent.children], parent.tensor), leaf.tensor))
        leaf.laid_out = min(offers, key=lambda offer: offer[0])[1]
        orders[position] = leaf.tensor.modes
    return orders
