"""The order in which operands are contracted. A path lists pairs of positions, as opt_einsum's does."""

import math
import operator
import random
from collections.abc import Hashable, Sequence
from typing import Any

from ...core.errors import OptionError
from ...program.steps import Path
from ..request import MANY_CALLS
from . import exhaustive, networks
from .given_trees import SlicedPath, from_tree
from .step_tree import Modes, StepTree, by_number, subpath

# Up to this many operands, dynamic programming finds the best path quickly.
_EXACT_OPERANDS = {"auto": 8, "hq": 11}
# opt_einsum's searches of these names reseed the `random` module, under the program's other threads too.
_RANDOM_TRIALS = {"random-greedy": 32, "random-greedy-128": 128}


def frozen(optimize: Any) -> Any:
    """The `optimize` option as a hashable value: a name, False, a path, a sliced path, or an optimiser."""
    if optimize is True or optimize is None:
        return "auto"
    if isinstance(optimize, str):
        if optimize not in _EXACT_OPERANDS:
            from opt_einsum import paths as searches

            try:
                searches.get_path_fn(optimize)
            except KeyError:
                raise OptionError(f"optimize={optimize!r} is unknown: use 'auto', 'hq', False or a path") from None
        return optimize
    if hasattr(optimize, "get_path") and not isinstance(optimize, type):  # cotengra's tree
        optimize = from_tree(optimize)
    if isinstance(optimize, SlicedPath):
        return optimize
    if optimize is False or (callable(optimize) and isinstance(optimize, Hashable) and not isinstance(optimize, type)):
        return optimize
    try:
        steps = list(optimize)
        if steps and isinstance(steps[0], str):
            if steps[0] != "einsum_path":  # NumPy's (name, size limit)
                return frozen(steps[0])
            del steps[0]
        return tuple(tuple(map(operator.index, step)) for step in steps)
    except TypeError:
        raise OptionError(f"optimize must be a name, False, a path or an optimiser, not {optimize!r:.80}") from None


def candidates(
    terms: Sequence[Modes], output: Modes, extents: Sequence[int], optimize: Any, calls: int, room: float = math.inf
) -> list[Path]:
    """Paths worth planning, the likeliest first. `room` is the number of elements that the memory holds."""
    count = len(terms)
    if isinstance(optimize, tuple | SlicedPath):
        found: list[Any] = [optimize.path if isinstance(optimize, SlicedPath) else optimize]
    elif count <= 2 or optimize is False:
        return [tuple((0, left - 1) if left < count else (0, 1) for left in range(count, 1, -1))]
    elif optimize in ("auto", "hq") and count <= _EXACT_OPERANDS[optimize]:
        found = _optimal(list(terms), output, dict(enumerate(extents)))
    elif optimize in ("auto", "hq"):
        found = networks.search(terms, output, extents, optimize, calls, room)
    elif exhaustive.is_too_slow(optimize, count):
        best = exhaustive.least_arithmetic(terms, output, extents)
        found = [best] if best else networks.search(terms, output, extents, "auto", MANY_CALLS)
    elif optimize in _RANDOM_TRIALS:
        found = [networks.random_greedy(terms, output, extents, _RANDOM_TRIALS[optimize], seed=0)]
    else:
        found = [_ask(optimize, terms, output, extents)]
    distinct: dict[frozenset[int], Path] = {}
    for path in dict.fromkeys(tuple(map(tuple, path)) for path in found):
        pairs = _in_pairs(path, terms, output, extents)
        distinct.setdefault(_tree_of(pairs, count), pairs)
    return list(distinct.values())


def depth_first(path: Path, terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> Path:
    """The same tree, with the branch that needs more memory computed first, so that few intermediates live at once."""
    count = len(terms)
    tree = StepTree(terms, output, extents).follow(path)
    steps, sizes = list(tree.steps.values()), [0] * count + list(map(tree.size, tree.steps))
    peaks, leaves = [0] * count, list(range(count))
    for number, step in enumerate(steps, count):
        a, b = sorted(step, key=lambda n: (sizes[n] - peaks[n], leaves[n]))
        steps[number - count] = a, b
        peaks.append(max(peaks[a], sizes[a] + peaks[b], sizes[a] + sizes[b] + sizes[number]))
        leaves.append(min(leaves[a], leaves[b]))
    backwards, waiting = [], [count + len(steps) - 1]
    while waiting:
        if (number := waiting.pop()) >= count:
            backwards.append(number)
            waiting += steps[number - count]
    return subpath(dict(enumerate(steps, count)), range(count), backwards[::-1])


def _ask(optimiser: Any, terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> Any:
    """Call an optimiser of opt_einsum's kind, which expects letters for modes."""
    import opt_einsum

    search = opt_einsum.paths.get_path_fn(optimiser) if isinstance(optimiser, str) else optimiser
    *inputs, kept = (frozenset(map(opt_einsum.get_symbol, term)) for term in (*terms, output))
    sizes = {opt_einsum.get_symbol(mode): extents[mode] for term in terms for mode in term}
    state = random.getstate()
    try:
        path = search(inputs, kept, sizes)
    except (TypeError, ValueError) as error:
        raise OptionError(f"the optimiser {optimiser!r:.80} failed: {error}") from error
    finally:
        random.setstate(state)  # Optimisers seed it with constants.
    try:
        return tuple(tuple(map(operator.index, step)) for step in path)
    except TypeError:
        raise OptionError(f"the optimiser {optimiser!r:.80} returned {path!r:.80}, which is no path") from None


def _optimal(terms: Any, output: Any, sizes: Any) -> list[Any]:
    """The best path by predicted time, and the best by arithmetic alone."""
    from opt_einsum import paths as searches

    goals = (f"combo-{networks.WRITE_COST}", "flops")
    return [searches.DynamicProgramming(goal, search_outer=True)(terms, output, sizes) for goal in goals]


def _tree_of(path: Path, count: int) -> frozenset[int]:
    """The sets of operands that the path joins, as bit masks; paths that differ only in order share them."""
    masks = [1 << position for position in range(count)]
    for a, b in by_number(path, count):
        masks.append(masks[a] | masks[b])
    return frozenset(masks[count:])


def _in_pairs(path: Sequence[Sequence[int]], terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> Path:
    """Check a path, and rewrite its steps of one operand or many as steps of two."""
    tree, live = StepTree(terms, output), list(range(len(terms)))

    def join(group: list[int]) -> int:
        return group[0] if len(group) == 1 else tree.join(*group)

    for step in path:
        if not step or len(set(step)) < len(step) or min(step) < 0 or max(step) >= len(live):
            raise OptionError(f"the path's step {tuple(step)} does not pick from the {len(live)} operand(s) left")
        group = [live.pop(position) for position in sorted(step, reverse=True)][::-1]
        if len(group) > 2:
            from opt_einsum import paths as searches

            members: Any = [frozenset(tree.terms[value]) for value in group]
            needed: Any = frozenset(tree.kept(*group))
            for inner in searches.greedy(members, needed, {mode: extents[mode] for term in members for mode in term}):
                group.append(join([group.pop(position) for position in sorted(inner, reverse=True)]))
        live.append(join(group))
    if len(live) > 1:
        raise OptionError(f"the path leaves {len(live)} of the {len(terms)} operands uncontracted")
    return tree.path
