"""Paths found together with their slices, by cotengra's annealing and reconfiguring.

A path that was found without slices in mind may repeat most of its work in every slice. As in networks.py, the effort
is counted in estimated seconds, so the same network always gets the same answer.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...program.steps import Path
from ...progress import progress_bar
from .step_tree import Modes, StepTree, by_number, by_position

MOST_SECONDS = {"auto": 16.0, "hq": 120.0}
# Fusion saves many writes, and a path that avoids them at their full cost does much more arithmetic.
_OBJECTIVE = "combo-4"
# For each tensor: one sweep of the annealer, and slicing once.
_SWEEP_SECONDS, _SLICING_SECONDS = 4e-5, 3e-4
_TEMPERATURES, _FEWEST_SWEEPS, _MOST_SWEEPS = 40, 4, 40
_HOTTEST, _WARM, _COLDEST = 1.5, 0.6, 0.05
_MOST_ROUNDS = 16
# A path and the modes that it slices.
Found = tuple[Path, Modes]


class _Coarse:
    """The network once a path has absorbed its small tensors, which would take most of the annealer's moves."""

    def __init__(self, path: Path, terms: Sequence[Modes], output: Modes, extents: Sequence[int]) -> None:
        from cotengra import get_symbol

        tree = StepTree(terms, output, extents).follow(path)
        self._count, self._first = len(terms), []
        numbers, rest = {n: n for n in range(len(terms))}, []
        for step, values in tree.steps.items():
            if (
                numbers.keys() >= set(values)
                and tree.size(step) <= max(map(tree.size, values))
                and step < len(path) * 2
            ):
                self._first.append(tuple(map(numbers.pop, values)))
                numbers[step] = len(terms) + len(self._first) - 1
            else:
                rest.append(step)
        self._leaves, place = list(numbers.values()), {value: n for n, value in enumerate([*numbers, *rest])}
        self._path = by_position([tuple(place[value] for value in tree.steps[step]) for step in rest], len(numbers))
        self._inputs = [tuple(map(get_symbol, sorted(tree.terms[value]))) for value in numbers]
        self._output = tuple(map(get_symbol, sorted(output)))
        self._modes = {get_symbol(mode): mode for value in numbers for mode in sorted(tree.terms[value])}
        self._sizes = {label: extents[mode] for label, mode in self._modes.items()}
        self.size = max(len(numbers), sum(map(len, self._inputs)) / 4)

    def tree(self) -> Any:
        from cotengra import ContractionTree

        tree = ContractionTree.from_path(self._inputs, self._output, self._sizes, path=self._path)
        tree.contract_stats()  # From the leaves up. The slicer would recurse from the root, too deep for a long tree.
        return tree

    def found(self, tree: Any) -> Found:
        start = self._count + len(self._first)
        numbers = [*self._leaves, *range(start, start + len(self._leaves))]
        steps = [tuple(numbers[value] for value in step) for step in by_number(tree.get_path(), len(self._leaves))]
        return by_position(self._first + steps, self._count), frozenset(map(self._modes.__getitem__, tree.sliced_inds))


def slices_of(path: Path, terms: Sequence[Modes], output: Modes, extents: Sequence[int], largest: int) -> Modes:
    """The modes to slice so that no intermediate of this path has over `largest` elements."""
    network = _Coarse(path, terms, output, extents)
    return network.found(network.tree().slice_(target_size=largest, minimize=_OBJECTIVE, seed=0))[1]


def _anneal(tree: Any, largest: int, hottest: float, sweeps: int, seed: int, advance: Callable[[], Any]) -> Any:
    """Slices come a few at a time while the tree is still hot enough to adapt to them."""
    dice, slicing = random.Random(seed), _TEMPERATURES * 2 // 3
    sizes = [*np.geomspace(max(tree.max_size(), largest) * 1.0, largest, slicing), *[largest] * _TEMPERATURES]
    for temperature, size in zip(np.geomspace(hottest, _COLDEST, _TEMPERATURES), sizes):
        step = {"tstart": temperature, "tfinal": temperature, "target_size": size + 0.5, "target_size_initial": size}
        tree.simulated_anneal_(tsteps=1, numiter=sweeps, minimize=_OBJECTIVE, seed=dice, **step)
        advance()
    tree.subtree_reconfigure_(minimize=_OBJECTIVE, seed=seed)
    return tree.slice_(target_size=largest, minimize=_OBJECTIVE, seed=seed)


def search(
    path: Path, terms: Sequence[Modes], output: Modes, extents: Sequence[int], largest: int, seconds: float
) -> Iterator[Found]:
    """Trees whose intermediates have at most `largest` elements in a slice: as many as there is time for."""
    network = _Coarse(path, terms, output, extents)
    sweeps = int(min((seconds / network.size / _TEMPERATURES - _SLICING_SECONDS) / _SWEEP_SECONDS, _MOST_SWEEPS))
    if sweeps < _FEWEST_SWEEPS:
        return
    each = network.size * _TEMPERATURES * (sweeps * _SWEEP_SECONDS + _SLICING_SECONDS)
    rounds, trees = min(max(int(seconds / each), 1), _MOST_ROUNDS), list[Any]()
    with progress_bar("searching for slices", "steps", rounds * _TEMPERATURES) as bar:
        for seed in range(rounds):
            # Rounds alternate between a fresh start and the best tree so far.
            start = min(trees, key=lambda tree: tree.total_flops()).copy() if seed % 2 else network.tree()
            trees.append(_anneal(start, largest, _WARM if seed % 2 else _HOTTEST, sweeps, seed, bar.update))
            yield network.found(trees[-1])
