"""Paths found together with their slices, by cotengra's annealing and reconfiguring.

A path that was found without slices in mind may repeat most of its work in every slice. As in networks.py, the effort
is counted in estimated seconds, so the same network always gets the same answer.
"""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...program.steps import Path
from ...progress import progress_bar
from ..searches import SEARCHERS
from .step_tree import Modes, StepTree, by_number, by_position


class _Effort(NamedTuple):
    most_seconds: float
    most_rounds: int
    sweeps: int  # at each temperature


# The start decides more than the length of a round does, so there are many short ones.
EFFORTS = {"auto": _Effort(16.0, 10, 5), "hq": _Effort(120.0, 48, 10)}
# Fusion saves many writes, and a path that avoids them at their full cost does much more arithmetic.
_WRITE_COST = 4
_OBJECTIVE = f"combo-{_WRITE_COST}"
# For each tensor: one sweep of the annealer, and slicing once.
_SWEEP_SECONDS, _SLICING_SECONDS = 1.5e-5, 5e-5
_TEMPERATURES, _SLICING_TEMPERATURES, _GREEDY_TRIALS = 40, 34, 32
# Much above 1.5 a tree loses the shape that its start gave it, and does not find as good a one again.
_HOT, _WARM, _COLD = 0.8, 0.4, 0.05
_FINALISTS = 3
# A path and the modes that it slices.
Found = tuple[Path, Modes]


class _Annealed(NamedTuple):
    cost: int
    path: Path
    sliced: tuple[str, ...]


class _Coarse:
    """The network once `path` has absorbed its small tensors, which would take most of the annealer's moves."""

    def __init__(self, path: Path, terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> None:
        from cotengra import get_symbol

        tree = StepTree(terms, output, extents).follow(path)
        self._count, self._first = len(terms), []
        # For each value that is left: its number among these first steps, and the operand that took the others in.
        numbers, hosts = {n: n for n in range(len(terms))}, {n: n for n in range(len(terms))}
        for step, values in list(tree.steps.items())[:-1]:
            if numbers.keys() >= set(values) and tree.size(step) <= max(map(tree.size, values)):
                self._first.append(tuple(map(numbers.pop, values)))
                numbers[step], hosts[step] = len(terms) + len(self._first) - 1, hosts[max(values, key=tree.size)]
        self._leaves, self._hosts = list(numbers.values()), [hosts[value] for value in numbers]
        self._inputs = [tuple(map(get_symbol, sorted(tree.terms[value]))) for value in numbers]
        self._output = tuple(map(get_symbol, sorted(output)))
        self._modes = {get_symbol(mode): mode for value in numbers for mode in sorted(tree.terms[value])}
        self._sizes = {label: extents[mode] for label, mode in self._modes.items()}
        self.size = max(len(numbers), sum(map(len, self._inputs)) / 4)

    def start(self, path: Path) -> _Annealed:
        """A path of the whole network, without the tensors that were absorbed."""
        places, steps = {host: n for n, host in enumerate(self._hosts)}, []
        for step, values in enumerate(by_number(path, self._count), self._count):
            present = tuple(places[value] for value in values if value in places)
            if len(present) == 2:
                steps.append(present)
                places[step] = len(self._hosts) + len(steps) - 1
            elif present:
                places[step] = present[0]
        return _Annealed(0, by_position(steps, len(self._hosts)), ())

    def greedy(self, seed: int) -> _Annealed:
        from cotengrust import optimize_random_greedy_track_flops as search

        path, _ = search(self._inputs, self._output, self._sizes, ntrials=_GREEDY_TRIALS, seed=seed)
        return _Annealed(0, tuple(map(tuple, path)), ())

    def tree(self, start: _Annealed) -> Any:
        from cotengra import ContractionTree

        tree = ContractionTree.from_path(self._inputs, self._output, self._sizes, path=start.path)
        tree.contract_stats()  # From the leaves up. The slicer would recurse from the root, too deep for a long tree.
        for label in start.sliced:
            tree.remove_ind_(label)
        return tree

    def found(self, annealed: _Annealed) -> Found:
        start = self._count + len(self._first)
        numbers = [*self._leaves, *range(start, start + len(self._leaves))]
        steps = [tuple(numbers[value] for value in step) for step in by_number(annealed.path, len(self._leaves))]
        return by_position(self._first + steps, self._count), frozenset(map(self._modes.__getitem__, annealed.sliced))


def _sliced(tree: Any, largest: int, seed: int) -> _Annealed:
    tree.slice_(target_size=largest, minimize=_OBJECTIVE, max_repeats=4, seed=seed)
    return _Annealed(tree.total_flops() + _WRITE_COST * tree.total_write(), tree.get_path(), tuple(tree.sliced_inds))


def slices_of(path: Path, terms: Sequence[Modes], output: Modes, extents: Sequence[int], largest: int) -> Modes:
    """The modes to slice so that no intermediate of this path has over `largest` elements."""
    network = _Coarse(path, terms, output, extents)
    return network.found(_sliced(network.tree(network.start(path)), largest, 0))[1]


def _anneal(network: _Coarse, start: _Annealed | None, largest: int, heat: float, sweeps: int, seed: int) -> _Annealed:
    """Slices come a few at a time while the tree is still hot enough to adapt to them."""
    tree, dice = network.tree(start or network.greedy(seed)), random.Random(seed)
    sizes = np.geomspace(float(min(max(tree.max_size(), largest), 2**1000)), largest, _SLICING_TEMPERATURES + 1)
    for temperature, size in zip(np.geomspace(heat, _COLD, _TEMPERATURES), [*sizes[1:], *[largest] * _TEMPERATURES]):
        if tree.sliced_inds:
            tree.unslice_rand_(seed=dice)
        tree.slice_(target_size=size + 0.5, minimize=_OBJECTIVE, max_repeats=1, seed=dice)
        heats = {"tstart": temperature, "tfinal": temperature}
        tree.simulated_anneal_(tsteps=1, numiter=sweeps, minimize=_OBJECTIVE, seed=dice, **heats)
    return _sliced(tree, largest, seed)


def search(
    path: Path, terms: Sequence[Modes], output: Modes, extents: Sequence[int], largest: int, quality: str, worth: float
) -> list[Found]:
    """The best few trees whose intermediates have at most `largest` elements in a slice, in about `worth` seconds."""
    import opt_einsum

    effort, greedy = EFFORTS[quality], opt_einsum.paths.greedy
    network = _Coarse(greedy(list(terms), output, dict(enumerate(extents))), terms, output, extents)
    each = network.size * _TEMPERATURES * (effort.sweeps * _SWEEP_SECONDS + _SLICING_SECONDS)
    rounds = min(int(min(worth, effort.most_seconds) / each), effort.most_rounds)
    if not rounds:
        return []
    searchers, again = SEARCHERS.get(), rounds // 4
    searchers.expect(4 * rounds)
    with progress_bar("searching for slices", "rounds", rounds) as bar:

        def best(starts: Sequence[_Annealed | None], heat: float) -> list[_Annealed]:
            jobs = [partial(_anneal, network, start, largest, heat, effort.sweeps, n) for n, start in enumerate(starts)]
            return sorted(searchers.run(jobs, bar.update))

        trees = best([network.start(path), *[None] * (rounds - again - 1)], _HOT)
        trees += best(trees[:again], _WARM)
    return list(map(network.found, sorted(trees)[:_FINALISTS]))
