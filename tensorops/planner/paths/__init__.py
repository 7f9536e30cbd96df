"""The order in which operands are contracted. A path lists pairs of positions, as opt_einsum's does."""

import math
import operator
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import opt_einsum
from opt_einsum import paths as searches

from ...core.errors import OptionError
from ...program.steps import Path
from . import networks
from .networks import Modes

# Dynamic programming finds the best path in milliseconds up to here.
_EXACT_OPERANDS = {"auto": 8, "hq": 11}


def frozen(optimize: Any) -> Any:
    """The `optimize` option as a hashable value: a name, False, a path, or an optimiser."""
    if optimize is True or optimize is None:
        return "auto"
    if isinstance(optimize, str):
        if optimize not in _EXACT_OPERANDS:
            try:
                searches.get_path_fn(optimize)
            except KeyError:
                raise OptionError(f"optimize={optimize!r} is unknown: use 'auto', 'hq', False or a path") from None
        return optimize
    if hasattr(optimize, "get_path"):  # cotengra's tree
        optimize = optimize.get_path()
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


def candidates(terms: Sequence[Modes], output: Modes, extents: Sequence[int], optimize: Any, calls: int) -> list[Path]:
    """Paths worth planning, the likeliest first."""
    count = len(terms)
    if isinstance(optimize, tuple):
        found: list[Any] = [optimize]
    elif count <= 2 or optimize is False:
        return [tuple((0, left - 1) if left < count else (0, 1) for left in range(count, 1, -1))]
    elif optimize in ("auto", "hq") and count <= _EXACT_OPERANDS[optimize]:
        found = _optimal(list(terms), output, dict(enumerate(extents)))
    elif optimize in ("auto", "hq"):
        found = networks.search(terms, output, extents, optimize, calls)
    else:
        found = [_ask(optimize, terms, output, extents)]
    distinct: dict[frozenset[int], Path] = {}
    for path in dict.fromkeys(tuple(map(tuple, path)) for path in found):
        pairs = _in_pairs(path, terms, output, extents)
        distinct.setdefault(_tree_of(pairs, count), pairs)
    return list(distinct.values())


def by_number(path: Sequence[Sequence[int]], count: int) -> list[tuple[int, int]]:
    """Pairs that number the operands, and then each step's result, once and for all."""
    live, steps = list(range(count)), []
    for number, step in enumerate(path, count):
        second, first = (live.pop(position) for position in sorted(step, reverse=True))
        steps.append((first, second))
        live.append(number)
    return steps


def by_position(steps: Sequence[tuple[int, int]], count: int) -> Path:
    """The inverse of `by_number`."""
    live, path = list(range(count)), []
    for number, step in enumerate(steps, count):
        path.append(tuple(sorted(map(live.index, step))))
        del live[path[-1][1]], live[path[-1][0]]
        live.append(number)
    return tuple(path)


def subpath(steps: Mapping[int, tuple[int, int]], leaves: Sequence[int], taken: Sequence[int]) -> Path:
    """A path over these nodes of a numbered tree, which takes these of its steps in this order."""
    new = {old: n for n, old in enumerate([*leaves, *taken])}
    return by_position([(new[a], new[b]) for a, b in map(steps.__getitem__, taken)], len(leaves))


def depth_first(path: Path, terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> Path:
    """The same tree, with the hungrier branch of each step finished first, so that few intermediates live at once."""
    count = len(terms)
    steps = by_number(path, count)
    sizes = [0] * count + [math.prod(extents[m] for m in modes) for modes in modes_along(steps, terms, output)[count:]]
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


def modes_along(steps: Sequence[tuple[int, int]], terms: Sequence[Modes], output: Modes) -> list[Modes]:
    """The modes of the operands, and then of each step's result."""
    values, uses = list(terms), Counter(mode for term in (*terms, output) for mode in term)
    for a, b in steps:
        uses.subtract([*values[a], *values[b]])
        values.append(frozenset(mode for mode in values[a] | values[b] if uses[mode]))
        uses.update(values[-1])
    return values


def _ask(optimiser: Any, terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> Any:
    """Optimisers expect letters for modes."""
    search = searches.get_path_fn(optimiser) if isinstance(optimiser, str) else optimiser
    *inputs, kept = (frozenset(map(opt_einsum.get_symbol, term)) for term in (*terms, output))
    sizes = {opt_einsum.get_symbol(mode): extents[mode] for term in terms for mode in term}
    try:
        return search(inputs, kept, sizes)
    except (TypeError, ValueError) as error:
        raise OptionError(f"the optimiser {optimiser!r:.80} failed: {error}") from error


def _optimal(terms: Any, output: Any, sizes: Any) -> list[Any]:
    """For the least predicted time, and for the least arithmetic."""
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
    modes = list(terms)
    uses = Counter(mode for term in (*terms, output) for mode in term)
    theirs, ours, pairs = list(range(len(terms))), list(range(len(terms))), []

    def join(group: list[int]) -> int:
        if len(group) == 1:
            return group[0]
        uses.subtract(mode for value in group for mode in modes[value])
        modes.append(frozenset(mode for value in group for mode in modes[value] if uses[mode]))
        uses.update(modes[-1])
        pairs.append(tuple(sorted(map(ours.index, group))))
        for position in reversed(pairs[-1]):
            del ours[position]
        ours.append(len(modes) - 1)
        return ours[-1]

    for step in path:
        if not step or len(set(step)) < len(step) or min(step) < 0 or max(step) >= len(theirs):
            raise OptionError(f"the path's step {tuple(step)} does not pick from the {len(theirs)} operand(s) left")
        group = [theirs.pop(position) for position in sorted(step, reverse=True)][::-1]
        if len(group) > 2:
            inside = Counter(mode for value in group for mode in modes[value])
            needed: Any = frozenset(mode for mode in inside if uses[mode] > inside[mode])
            sizes: Any = {mode: extents[mode] for mode in inside}
            members: Any = [modes[value] for value in group]
            for inner in searches.greedy(members, needed, sizes):
                group.append(join([group.pop(position) for position in sorted(inner, reverse=True)]))
        theirs.append(join(group))
    if len(theirs) > 1:
        raise OptionError(f"the path leaves {len(theirs)} of the {len(terms)} operands uncontracted")
    return tuple(pairs)
