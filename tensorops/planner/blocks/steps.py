"""One step of a block-sparse contraction as a grouped problem: its method, its digits, and its result's layout."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ...core.blocks import Sections
from ...core.problem import Access, Scaling
from ...core.target import Target
from ...engines.grouped.problem import (
    BATCH,
    COLUMNS,
    COPY,
    ELEMENTS,
    HOLE,
    ROWS,
    TERMS,
    THIN,
    TILES,
    Grouped,
    Groups,
    packed_strides,
    runs_of,
    starts_of,
)
from ...engines.kernels.grouped import fits_thin
from ...program.steps import Buffer
from .products import Products
from .tree import Modes, Value

# A product is skinny if its sum and one side are typically this short, and the other side this many times longer.
_SHORT, _SKINNY_RATIO = 48, 4
# A product with fewer results, or a batch with fewer multiply-adds for each of its lines, is taken element by element.
_FEW_RESULTS, _FEW_MULTIPLY_ADDS = 4, 2048
# So many neighbouring lines are read together, and a run of this many elements is as good as any longer one.
_LINES_AT_ONCE, _LINES_IN_A_VECTOR, _LONG_RUN = 32, 4, 16


@dataclass(frozen=True, eq=False)
class Placed:
    """A value in memory."""

    value: Value
    offsets: np.ndarray
    strides: np.ndarray
    order: Modes  # fastest first
    buffer: Buffer
    conj: bool = False

    @staticmethod
    def packed(value: Value, order: Sequence[int], buffer: Buffer) -> "Placed":
        strides = np.empty_like(value.shapes)
        strides[:, value.axes(order)] = packed_strides(value.shapes[:, value.axes(order)])
        return Placed(value, starts_of(value.sizes), strides, tuple(order), buffer)

    def continues(self, fast: int, slow: int) -> bool:
        """Whether the two modes can be one digit."""
        if (fast in self.order) != (slow in self.order):
            return False
        if fast not in self.order:
            return True
        first, second = self.value.axes((fast, slow))
        return not (self.strides[:, second] - self.strides[:, first] * self.value.shapes[:, first]).any()

    def table(self, blocks: np.ndarray, modes: Sequence[int]) -> np.ndarray:
        """The offsets of these blocks, and their strides in these modes. Block -1 is a hole."""
        whole = np.zeros((len(self.offsets) + 1, 1 + len(modes)), np.int64)
        whole[:-1, 0], whole[-1, 0] = self.offsets, HOLE
        for place, mode in enumerate(modes, 1):
            if mode in self.order:
                whole[:-1, place] = self.strides[:, self.value.modes.index(mode)]
        return whole.take(blocks, axis=0)


class Step(NamedTuple):
    """All that is known of a step before its result is laid out."""

    inputs: tuple[Placed, ...]
    products: Products
    kinds: tuple[Modes, ...]  # the modes of each kind
    lines: tuple[float, ...]  # of each kind, in a typical product

    @property
    def is_skinny(self) -> bool:
        _, rows, columns, terms = self.lines
        return len(self.inputs) == 2 and max(columns, terms) <= _SHORT and rows >= _SKINNY_RATIO * columns

    def swapped(self) -> "Step":
        swap = itemgetter(BATCH, COLUMNS, ROWS, TERMS)
        return Step(self.inputs[::-1], self.products.swapped(), swap(self.kinds), swap(self.lines))


class StepWriter:
    def __init__(self, sections: Sections, dtype: str, target: Target) -> None:
        self._dtype, self._target = dtype, target
        # A mode's typical extent is that of the section in which a random index lies.
        self._typical = [sum([n * n for n in cuts]) / sum(cuts) if any(cuts) else 1 for cuts in sections]

    def _volume(self, modes: Collection[int]) -> float:
        return math.prod([self._typical[mode] for mode in modes])

    def step(self, value: Value, inputs: tuple[Placed, ...]) -> Step:
        """The rows are the longer side."""
        a, b, products = inputs[0].order, inputs[-1].order, value.products
        assert products is not None
        kinds = (
            tuple(mode for mode in a if mode in b and mode in value.modes),
            tuple(mode for mode in a if mode not in b),
            tuple(mode for mode in b if mode not in a),
            tuple(mode for mode in a if mode not in value.modes),
        )
        if len(inputs) == 1 or not len(products.c):
            return Step(inputs, products, kinds, (1, 1, 1, 1))
        step = self._measured(Step(inputs, products, kinds, ()), value)
        step = step.swapped() if step.lines[COLUMNS] > step.lines[ROWS] else step
        # A skinny product is bound by memory, so zeros in its small operand cost less than reading the other twice.
        if step.is_skinny and (merged := step.products.merged()) is not step.products:
            wider = self._measured(step._replace(products=merged), value)
            return wider if wider.is_skinny else step
        return step

    def _measured(self, step: Step, result: Value) -> Step:
        digits = [[modes] for modes in step.kinds]
        sizes = np.array(
            [own.totals for own in self._groups(digits, step.products, step.inputs[0].value, result)], float
        )
        work = sizes.prod(axis=0)
        return step._replace(lines=tuple((sizes @ work / work.sum()).tolist()))

    def order_of_result(self, step: Step, summed_next: Collection[int]) -> list[int]:
        """Lay out an intermediate, so that modes which both its steps treat alike lie together, the longest inside."""
        classes = [
            [mode for mode in modes if (mode in summed_next) == is_summed]
            for modes in step.kinds[:TERMS]
            for is_summed in (False, True)
        ]
        if step.is_skinny:  # It streams its rows, and cannot transpose them.
            classes[2 * ROWS : 2 * COLUMNS] = []
            return [*step.kinds[ROWS], *(mode for own in classes for mode in own)]
        return [mode for own in sorted(classes, key=self._volume, reverse=True) for mode in own]

    def _fastest(self, tensor: Placed) -> int | None:
        return next((mode for mode in tensor.order if self._typical[mode] > 1.5), None)

    def _run(self, tensor: Placed, order: Sequence[int]) -> float:
        """How many elements lie side by side, when neighbouring lines with these digits are read together."""
        covered, left, run = {}, float(_LINES_AT_ONCE if self._target.is_gpu else _LINES_IN_A_VECTOR), 1.0
        for mode in order:
            covered[mode] = max(1, min(left, self._typical[mode]))
            left /= covered[mode]
        for mode in tensor.order:
            run *= covered.get(mode, self._typical[mode])
            if covered.get(mode, math.inf) < self._typical[mode]:
                break
        return min(run, _LONG_RUN)

    def _digits(self, modes: Collection[int], tensors: Sequence[Placed], traffic: Sequence[float]) -> list[list[int]]:
        """Order a kind's modes as the tensor does that would suffer most from another order, and merge neighbours."""
        modes = [mode for mode in modes if self._typical[mode] > 1]
        busiest = sorted(zip(traffic, tensors), key=lambda pair: -pair[0])
        if len(modes) > 1:
            orders = [[mode for mode in own.order if mode in modes] for _, own in busiest]
            orders = [order + [mode for mode in modes if mode not in order] for order in orders if order]
            modes = min(orders, key=lambda order: sum([amount / self._run(own, order) for amount, own in busiest]))
        digits: list[list[int]] = []
        for mode in modes:
            if digits and all(own.continues(digits[-1][-1], mode) for own in tensors):
                digits[-1].append(mode)
            else:
                digits.append([mode])
        return digits

    def _sides_of_copy(self, source: Placed, result: Placed) -> tuple[Modes, ...]:
        """The rows are the result's fastest modes, and the columns the source's."""
        rows, columns, left = list[int](), list[int](), set(result.order)
        while left:
            inside_result, inside_source = (
                next(mode for mode in own.order if mode in left) for own in (result, source)
            )
            is_shared = inside_result == inside_source and not columns and self._volume(rows) < _LINES_AT_ONCE
            if is_shared or self._volume(rows) <= self._volume(columns):
                rows.append(inside_result)
            else:
                columns.append(inside_source)
            left.difference_update(rows, columns)
        return (), tuple(rows), tuple(columns), ()

    def _method(self, step: Step, result: Placed) -> str:
        batch, rows, columns, terms = step.lines
        if len(step.inputs) == 1:
            return ELEMENTS if step.kinds[TERMS] else COPY
        is_batch_inside = batch > 1 and any(self._fastest(own) in step.kinds[BATCH] for own in (step.inputs[0], result))
        is_slight = rows * columns * terms < _FEW_MULTIPLY_ADDS or (is_batch_inside and min(columns, terms) < 2)
        return ELEMENTS if rows * columns <= _FEW_RESULTS or (batch > 1 and is_slight) else TILES

    def _groups(
        self, digits: Sequence[Sequence[Sequence[int]]], products: Products, a: Value, c: Value
    ) -> list[Groups]:
        """Each group has the extents of any block that lies in it."""
        rows, columns, terms = products[:3]
        in_c, in_a = starts_of(rows * columns), starts_of(rows * terms)
        (row_owners, row), (column_owners, column), (term_owners, term) = map(runs_of, (rows, columns, terms))
        examples = (
            (np.ones_like(rows), c, products.c[in_c]),
            (rows, c, products.c[in_c[row_owners] + row * columns[row_owners]]),
            (columns, c, products.c[in_c[column_owners] + column]),
            (terms, a, products.a[in_a[term_owners] + term]),
        )
        groups = []
        for own, (counts, value, blocks) in zip(digits, examples):
            shapes, extents = value.shapes.take(blocks, axis=0), np.ones((len(blocks), len(own)), np.int64)
            for place, digit in enumerate(own):
                for axis in value.axes(digit):
                    extents[:, place] *= shapes[:, axis]
            groups.append(Groups(counts, extents))
        return groups

    def problem(self, step: Step, result: Placed, scaling: Scaling) -> tuple[Grouped, tuple[Placed, ...]]:
        """Also gives the inputs, in the problem's order. The step's products name the result's blocks."""
        method = self._method(step, result)
        if method == TILES and not step.is_skinny and self._fastest(result) in step.kinds[COLUMNS]:
            step = step.swapped()
        inputs, products, kinds, (_, rows, columns, _) = step
        if method == ELEMENTS:
            products, kinds = products.separated(), (result.order, (), (), kinds[TERMS])
        elif method == COPY:
            kinds = self._sides_of_copy(inputs[0], result)
        tile = 64 if self._target.is_gpu else 400
        rereads = [max(1, other / tile) for other in (columns, rows)][: len(inputs)]
        tensors = *inputs, result
        traffic = [own.value.size * times for own, times in zip(tensors, (*rereads, 1.5))]
        digits = [self._digits(modes, tensors, traffic) for modes in kinds]
        first_modes = [digit[0] for own in digits for digit in own]
        numbers = (products.a, products.b)[: len(inputs)] + (products.c,)
        second_side = kinds[COLUMNS if method == COPY else TERMS]
        problem = Grouped(
            *((), tuple(Access((), self._dtype, conj=own.conj) for own in inputs), Access((), self._dtype)),
            *(self._dtype, scaling),
            method=method,
            kinds=tuple(self._groups(digits, products, inputs[0].value, result.value)),
            blocks=tuple(own.table(blocks, first_modes) for own, blocks in zip(tensors, numbers)),  # type: ignore[arg-type]
            along_terms=(self._fastest(inputs[0]) in second_side, self._fastest(inputs[-1]) in second_side),
        )
        if method == TILES and step.is_skinny and self._target.is_gpu and fits_thin(problem, self._target):
            problem = replace(problem, method=THIN)
        return problem, inputs
