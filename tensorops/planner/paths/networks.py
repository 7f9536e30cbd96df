"""Paths for many operands, searched by cotengra for a time in proportion to what the contraction will cost.

The effort is counted in estimated seconds, never by the clock, so the same network always gets the same path.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...progress import progress_bar
from .step_tree import Modes, StepTree

# A multiply-add on the GPU costs about this fraction of writing and reading back an element.
WRITE_COST = 64
# A cautious rate for the irregular steps of a network.
_MULTIPLY_ADDS_PER_SECOND = 3e11
_FEWEST_CALLS, _MOST_CALLS = 30, 1000
_MOST_SECONDS = {"auto": 8.0, "hq": 60.0}
_MOST_ROUNDS = 12
# No refinement brings a path with more multiply-adds than this within reach, and refining such paths is very slow.
_HOPELESS = 2**120
# A path whose largest tensor is still so many times the memory will be sliced, and that search uses the time better.
_ROUNDS_BEFORE_SLICING, _FAR_TOO_LARGE = 3, 8


class _Found(NamedTuple):
    multiply_adds: int
    written: int
    largest: int
    path: Any

    @property
    def time(self) -> int:
        return self.multiply_adds + WRITE_COST * self.written


def _measure(path: Any, terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> _Found:
    tree = StepTree(terms, output, extents).follow(path)
    sizes = list(map(tree.size, tree.steps))
    return _Found(sum(map(tree.work, tree.steps)), sum(sizes), max(sizes[:-1], default=0), path)


def _in_symbols(terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> tuple[Any, Any, dict[str, int]]:
    import opt_einsum

    *inputs, kept = (tuple(map(opt_einsum.get_symbol, sorted(term))) for term in (*terms, output))
    return inputs, kept, {opt_einsum.get_symbol(mode): extent for mode, extent in enumerate(extents)}


def random_greedy(terms: Sequence[Modes], output: Modes, extents: Sequence[int], trials: int, seed: int) -> Any:
    import cotengrust

    network = _in_symbols(terms, output, extents)
    return cotengrust.optimize_random_greedy_track_flops(*network, ntrials=trials, seed=seed)[0]


def _improvers(
    terms: Sequence[Modes], output: Modes, extents: Sequence[int]
) -> Iterator[tuple[float, Callable[[Any], Any]]]:
    """Functions from a path to a better one, cheapest first, each with its estimated seconds for one operand."""
    inputs, kept, sizes = _in_symbols(terms, output, extents)

    def restart(seed: int) -> Any:
        return random_greedy(terms, output, extents, 128, seed)

    def refine(path: Any, seed: int, temperatures: int) -> Any:
        from cotengra import ContractionTree

        tree = ContractionTree.from_path(inputs, kept, sizes, path=path)
        if temperatures:
            tree.simulated_anneal_(tsteps=temperatures, numiter=20, minimize="flops", seed=seed)
        return tree.subtree_reconfigure_(subtree_size=8, minimize="flops", seed=seed).get_path()

    yield 1e-3, lambda path: restart(0)
    yield 4e-3, lambda path: refine(path, 0, 0)
    yield 15e-3, lambda path: refine(path, 0, 30)
    for seed in range(1, _MOST_ROUNDS):
        # Rounds alternate between the best path and a fresh one, because annealing seldom leaves a local minimum.
        yield 30e-3, lambda path, seed=seed: refine(path if seed % 2 else restart(seed), seed, 60)  # type: ignore[misc]


def horizon(calls: int) -> int:
    """The search may take as long as this many calls of the contraction. Equal horizons give equal paths."""
    return min(max(calls, _FEWEST_CALLS), _MOST_CALLS)


def search(
    terms: Sequence[Modes], output: Modes, extents: Sequence[int], quality: str, calls: int, room: float = math.inf
) -> list[Any]:
    """The path of least predicted time, and then that of least arithmetic, which fusion may make the quicker.

    `room` is the number of elements that the memory holds.
    """
    import opt_einsum

    greedy: Any = opt_einsum.paths.greedy
    found = [_measure(greedy(list(terms), output, dict(enumerate(extents))), terms, output, extents)]
    # An operand with more modes than a cubic lattice's counts as several, since every move then takes longer.
    spent, size = 0.0, max(len(terms), sum(map(len, terms)) / 6)
    with ExitStack() as stack:
        for seconds_each, improve in _improvers(terms, output, extents):
            best = min(found, key=lambda entry: entry.multiply_adds)
            worth = math.inf if quality == "hq" else horizon(calls) * min(best.time, 2**100) / _MULTIPLY_ADDS_PER_SECOND
            spent += seconds_each * size
            if spent > min(worth, _MOST_SECONDS[quality]) or (len(found) > 1 and best.multiply_adds > _HOPELESS):
                break
            if len(found) > _ROUNDS_BEFORE_SLICING and min(entry.largest for entry in found) > _FAR_TOO_LARGE * room:
                break
            if len(found) == 1:  # Importing the bar takes longer than most networks' whole search.
                bar = stack.enter_context(progress_bar("searching for a path", "rounds", None))
            found.append(_measure(improve(best.path), terms, output, extents))
            bar.update()
    return [min(found, key=lambda entry: entry.time).path, min(found, key=lambda entry: entry.multiply_adds).path]
