"""The tree of a block-sparse contraction: each value's blocks, and the order of steps that costs least on those."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.blocks import MOST_ELEMENTS, Sections, numbers_of, shapes_of, volumes_of
from ...core.errors import UnsupportedError
from ...core.lazy import cached_property
from ...engines.grouped.problem import starts_of, totals_of
from ...program.steps import Path
from .. import paths
from ..paths.quick import quick_path
from ..paths.step_tree import by_number, by_position
from .products import Products, added, multiplied

Modes = tuple[int, ...]
MOST_BLOCKS = 2**23
# A search drops a step with more blocks than this, and gives up after so many entries and exits of its queue.
_MOST_BLOCKS_IN_A_SEARCH, _MOST_TICKS = 2**20, 1000
_MOST_OPERANDS_IN_A_SEARCH = 10
# Planning and finding a block of a result take as long as so many multiply-adds.
_BLOCK_COST = 4000
# Two steps are fused only if what they multiply by is this many times smaller than the tensor that they take.
_LEAST_RATIO_TO_FUSE = 16


@dataclass(frozen=True, eq=False)
class Value:
    """An operand, or the result of a step. None of its blocks is empty."""

    modes: Modes
    blocks: np.ndarray  # their coordinates
    shapes: np.ndarray
    operands: int  # a bit for each that it stands for
    inputs: tuple["Value", ...] = ()
    products: Products | None = None
    cost: float = 0  # of all the steps that lead to it, in multiply-adds

    @cached_property
    def sizes(self) -> np.ndarray:
        return volumes_of(self.shapes)

    @cached_property
    def size(self) -> int:
        return int(self.sizes.sum())

    def axes(self, modes: Iterable[int]) -> list[int]:
        return [self.modes.index(mode) for mode in modes]

    def steps(self) -> Iterator["Value"]:
        """Each comes after its inputs."""
        waiting, backwards = [self], []
        while waiting:
            if (value := waiting.pop()).inputs:
                backwards.append(value)
                waiting += value.inputs
        return reversed(backwards)


def too_many_blocks() -> UnsupportedError:
    return UnsupportedError(f"a step would have more than the limit of {MOST_BLOCKS:,} blocks, or 2^62 elements")


class Network:
    """Modes are numbers, and `sections` cuts each. Moving an element costs as much as `move_cost` multiply-adds."""

    def __init__(self, sections: Sections, terms: Sequence[Modes], output: Modes, move_cost: float) -> None:
        self.sections, self.terms, self.output, self._move_cost = sections, terms, output, move_cost
        self._cuts = [np.array(cuts, np.int64) for cuts in sections]
        self._holders = [0] * len(sections)  # for each mode, a bit for each operand that has it, and for the output
        for position, term in enumerate((*terms, output)):
            for mode in term:
                self._holders[mode] |= 1 << position

    def value(self, modes: Modes, blocks: np.ndarray, operands: int = 0) -> Value:
        return Value(modes, blocks, shapes_of(blocks, [self._cuts[mode] for mode in modes]), operands)

    def numbers(self, modes: Sequence[int], *values: Value) -> np.ndarray:
        """Number the blocks of these values, one after another, by their sections in these modes."""
        coordinates = np.concatenate([value.blocks[:, value.axes(modes)] for value in values])
        return numbers_of(coordinates, [len(self.sections[mode]) for mode in modes])

    def _is_kept(self, mode: int, operands: int) -> bool:
        return bool(self._holders[mode] & ~operands)

    def alone(self, a: Value) -> Value:
        """A step with one input, which sums the modes that nothing else has, or else is a copy."""
        modes = tuple(mode for mode in a.modes if self._is_kept(mode, a.operands))
        products, sources = added(self.numbers(modes, a))
        blocks, shapes = (table[sources][:, a.axes(modes)] for table in (a.blocks, a.shapes))
        return Value(modes, blocks, shapes, a.operands, (a,), products, a.cost)

    def ready(self, a: Value) -> Value:
        """For a step with two inputs."""
        return a if all(self._is_kept(mode, a.operands) for mode in a.modes) else self.alone(a)

    def joined(self, a: Value, b: Value, most: int = _MOST_BLOCKS_IN_A_SEARCH) -> Value | None:
        """A step with two inputs. None if it would have more than so many blocks."""
        operands = a.operands | b.operands
        a_kept, b_kept = ([mode for mode in own.modes if self._is_kept(mode, operands)] for own in (a, b))
        shared, columns = [mode for mode in a.modes if mode in b.modes], [mode for mode in b_kept if mode not in a_kept]
        found = multiplied(self.numbers(a_kept, a), self.numbers(b_kept, b), self.numbers(shared, a, b), most)
        if found is None:
            return None
        products, in_row, in_column = found
        blocks, shapes = (
            np.concatenate([x[:, a.axes(a_kept)].take(in_row, 0), y[:, b.axes(columns)].take(in_column, 0)], axis=1)
            for x, y in ((a.blocks, b.blocks), (a.shapes, b.shapes))
        )
        # A product's three tensors have b r t, b c t and b r c elements, and it takes b r c t multiply-adds.
        cells, sizes = products.rows * products.columns, volumes_of(shapes, float)
        if sizes.sum() >= MOST_ELEMENTS:
            return None
        batch = shapes[starts_of(cells)][:, [a_kept.index(mode) for mode in shared if mode in a_kept]].prod(axis=1)
        in_a = totals_of(a.sizes[products.a], products.rows * products.terms)
        in_b = totals_of(b.sizes[products.b], products.columns * products.terms)
        work = np.sqrt(abs(totals_of(sizes, cells)) * in_a * in_b / batch).sum()
        cost = a.cost + b.cost + work + self._move_cost * (a.size + b.size + sizes.sum()) + _BLOCK_COST * len(sizes)
        return Value((*a_kept, *columns), blocks, shapes, operands, (a, b), products, cost)

    def along(self, path: Path, leaves: Sequence[Value]) -> Value | None:
        """Follow a path. A large tensor that meets two small ones in turn meets their product, if that is cheaper."""
        values, steps = dict(enumerate(leaves)), dict(enumerate(by_number(path, len(leaves)), len(leaves)))
        partner = {own: (number, other) for number, pair in steps.items() for own, other in (pair, pair[::-1])}
        for number, pair in steps.items():
            if number in values:
                continue
            small, large = sorted((values[own] for own in pair), key=lambda own: own.size)
            following, other = partner.get(number, (number, None))
            if other in values and (both := self._fused(large, small, values[other])):
                number, small = following, both
            if (value := self.joined(large, small, MOST_BLOCKS)) is None:
                return None
            values[number] = value
        return values[max(values)]

    def _fused(self, large: Value, first: Value, second: Value) -> Value | None:
        """The product of the two small values, if one step with it costs less than a step with each."""
        if _LEAST_RATIO_TO_FUSE * (first.size + second.size) > large.size or not (both := self.joined(first, second)):
            return None
        # The second step and the fused one write the same result, and the second one's arithmetic is left out.
        return both if self._least_cost(large, both, False) < self._least_cost(large, first) + second.cost else None

    def _least_cost(self, a: Value, b: Value, counts_result: bool = True) -> float:
        """Quickly, about the least that a step can cost, with the steps before it and the reading of its result."""
        shared = [mode for mode in a.modes if mode in b.modes]
        distinct, first, terms = np.unique(self.numbers(shared, a, b), return_index=True, return_inverse=True)
        sides = (a, terms[: len(a.blocks)]), (b, terms[len(a.blocks) :])
        depths = np.concatenate([own.shapes[:, own.axes(shared)] for own in (a, b)])[first].prod(axis=1)
        down, across = (np.bincount(numbers, own.sizes, len(distinct)) / depths for own, numbers in sides)
        cost = a.cost + b.cost + down * across @ depths + self._move_cost * (a.size + b.size)
        if not counts_result:
            return cost
        # No block of the result sums more pairs than there are blocks in the longest row or column.
        lines = (self.numbers([mode for mode in own.modes if mode not in shared], own) for own in (a, b))
        longest = min(np.unique(own, return_counts=True)[1].max(initial=1) for own in lines)
        pairs = np.dot(*(np.bincount(numbers, minlength=len(distinct)) for _, numbers in sides))
        return cost + (2 * self._move_cost * (down @ across) + _BLOCK_COST * pairs) / longest

    def _cheapest(self, leaves: Sequence[Value], room: float) -> Value | None:
        """Search the trees, cheapest first. A step's blocks are found only once the bound on its cost is lowest."""
        everything, ticks, settled = (1 << len(leaves)) - 1, itertools.count(), dict[int, Value]()
        waiting: list[tuple[float, int, tuple[Value, ...]]] = []

        def offer(cost: float, *members: Value) -> None:
            unread = sum(leaf.size for leaf in leaves if not any(leaf.operands & own.operands for own in members))
            heapq.heappush(waiting, (cost + self._move_cost * unread, next(ticks), members))

        for leaf in leaves:
            offer(-math.inf, leaf)
        while waiting and next(ticks) < _MOST_TICKS:
            members = heapq.heappop(waiting)[2]
            if (operands := sum(own.operands for own in members)) in settled:
                continue
            if len(members) == 2:
                if (value := self.joined(*members)) and (value.size <= room or operands == everything):
                    offer(value.cost + self._move_cost * value.size, value)
                continue
            [value] = members
            if operands == everything:
                return value
            for other in settled.values():
                if not other.operands & operands and self._may_meet(other, value):
                    offer(self._least_cost(other, value), other, value)
            settled[operands] = value
        return None

    def _may_meet(self, a: Value, b: Value) -> bool:
        """An outer product is tried only with a value that has no other partner."""
        return not set(a.modes).isdisjoint(b.modes) or any(set(own.modes) <= set(self.output) for own in (a, b))

    def _greedy(self, leaves: Sequence[Value]) -> Value | None:
        """Always take the step that shrinks the stored elements most."""
        live, ticks, waiting = dict[int, Value](), itertools.count(), list[tuple[int, int, Value]]()

        def admit(value: Value) -> None:
            for other in live.values():
                if not set(other.modes).isdisjoint(value.modes) and (step := self.joined(other, value)):
                    heapq.heappush(waiting, (step.size - other.size - value.size, next(ticks), step))
            live[value.operands] = value

        for leaf in leaves:
            admit(leaf)
        while len(live) > 1:
            step = heapq.heappop(waiting)[2] if waiting else self.joined(*itertools.islice(live.values(), 2))  # type: ignore[arg-type]
            if step is None:
                return None
            if all(own.operands in live for own in step.inputs):
                del live[step.inputs[0].operands], live[step.inputs[1].operands]
                admit(step)
        return live.popitem()[1]

    def tree(self, operands: Sequence[Value], optimize: Any, room: float = math.inf) -> tuple[Value, Path]:
        """Give the last step, and the path. A search keeps every intermediate within `room` elements, if it can."""
        if len(operands) == 1:
            paths.candidates([frozenset(self.terms[0])], frozenset(self.output), self._extents, optimize, 1)
            return self.alone(operands[0]), ()
        leaves = list(map(self.ready, operands))
        terms = [leaf.modes for leaf in leaves]
        if optimize not in ("auto", "hq") or len(leaves) == 2:
            path = quick_path(terms, self.output, self._extents, False if optimize in ("auto", "hq") else optimize)
            found = self.along(path, leaves)
        else:
            found = self._cheapest(leaves, room) if len(leaves) <= _MOST_OPERANDS_IN_A_SEARCH else None
            if found is None:
                as_dense = self.along(quick_path(terms, self.output, self._extents, optimize), leaves)
                found = min(filter(None, (as_dense, self._greedy(leaves))), key=lambda own: own.cost, default=None)
            path = _path_to(found, len(leaves)) if found else ()
        if found is None:
            raise too_many_blocks()
        return found, tuple(map(tuple, path))

    @property
    def _extents(self) -> list[int]:
        return list(map(sum, self.sections))


def _path_to(root: Value, count: int) -> Path:
    steps = [step for step in root.steps() if len(step.inputs) == 2]
    number = {1 << n: n for n in range(count)} | {step.operands: n for n, step in enumerate(steps, count)}
    return by_position([tuple(number[own.operands] for own in step.inputs) for step in steps], count)
