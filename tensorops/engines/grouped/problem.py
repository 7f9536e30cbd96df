"""The problem of many products of different sizes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...core.blocks import volumes_of
from ...core.lazy import cached_property
from ...core.problem import Access, Problem, Scaling

BATCH, ROWS, COLUMNS, TERMS = range(4)
# For each of a, b and c: the kinds of the two groups that pick one of a product's blocks.
A_SIDES, B_SIDES, C_SIDES = (ROWS, TERMS), (COLUMNS, TERMS), (ROWS, COLUMNS)
# The methods. THIN is TILES for few columns and terms. ELEMENTS has every kept digit in the batch.
# COPY has one input, and at most one group of each kind.
TILES, THIN, ELEMENTS, COPY = METHODS = "tiles", "thin", "elements", "copy"
# The offset of a block of b that is all zeros and lies nowhere. Only TILES and THIN take one.
HOLE = -(2**63)


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Where each run begins, if runs of these lengths follow one another."""
    return counts.cumsum() - counts


def runs_of(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each member of such runs: its run, and its place in that run."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - starts_of(counts)[owners]


def grid_of(heights: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cell of several grids: its grid, and its row and its column, counted over all the grids."""
    owners, places = runs_of(heights * widths)
    rows, columns = np.divmod(places, widths[owners])
    return owners, starts_of(heights)[owners] + rows, starts_of(widths)[owners] + columns


def totals_of(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The sum of each run."""
    sums, ends = np.concatenate([[0], values.cumsum()]), counts.cumsum()
    return sums[ends] - sums[ends - counts]


def packed_strides(extents: np.ndarray) -> np.ndarray:
    """For each row of extents, fastest first: the strides of a block with no gaps."""
    strides = np.ones_like(extents)
    for digit in range(1, extents.shape[1]):
        strides[:, digit] = strides[:, digit - 1] * extents[:, digit - 1]
    return strides


@dataclass(frozen=True, eq=False)
class Groups:
    """The groups of one kind, product after product. None is empty."""

    counts: np.ndarray  # for each product
    extents: np.ndarray  # for each group, those of its digits, fastest first

    @staticmethod
    def single(extents: np.ndarray) -> "Groups":
        return Groups(np.ones(len(extents), np.int64), extents)

    @staticmethod
    def trivial(count: int) -> "Groups":
        """For so many products: one group with no digits, and so with one line."""
        return Groups.single(np.ones((count, 0), np.int64))

    @cached_property
    def sizes(self) -> np.ndarray:
        return volumes_of(self.extents)

    @cached_property
    def firsts(self) -> np.ndarray:
        """The first group of each product."""
        return starts_of(self.counts)

    @cached_property
    def totals(self) -> np.ndarray:
        """The lines of each product."""
        return totals_of(self.sizes, self.counts)


class Parts(NamedTuple):
    """For each product: into how many parts its sum is cut, and the distance between their results."""

    counts: np.ndarray
    strides: np.ndarray


@dataclass(frozen=True, eq=False)
class Grouped(Problem):
    """For each product, c[batch, row, column] is the sum over terms of a[batch, row, term] * b[batch, column, term].

    A product has one group in its batch, and any number of the other kinds. A tensor has a block for each pair of
    groups of its two sides, in C order. A block is a row of a table: its offset, and then its stride in each digit,
    kind after kind. Both count elements. The inherited fields give only the types, the conjugates and the scaling.
    """

    method: str = TILES
    kinds: tuple[Groups, ...] = ()  # the groups of each
    blocks: tuple[np.ndarray, ...] = ()  # for each tensor
    along_terms: tuple[bool, ...] = (
        False,
        False,
    )  # whether each input is best read along its second side
    parts: Parts | None = None
    has_addresses: bool = False  # each tensor is a table of addresses, and an offset is a position in that table

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def product_count(self) -> int:
        return len(self.kinds[BATCH].counts)

    @property
    def sides(self) -> tuple[tuple[int, int], ...]:
        return (*(A_SIDES, B_SIDES)[: len(self.inputs)], C_SIDES)

    @cached_property
    def sizes(self) -> np.ndarray:
        """For each kind and product, the lines. They are floats, whose products cannot overflow."""
        return np.array([own.totals for own in self.kinds], float)

    @cached_property
    def flops(self) -> int:
        return 0 if self.method == COPY else len(self.inputs) * int(self.sizes.prod(axis=0).sum())

    @cached_property
    def bytes_moved(self) -> int:
        """With each product reading its blocks and writing its result once."""
        batch, rows, columns, terms = self.sizes
        read = rows * columns if self.method == COPY else rows * terms + columns * terms * (len(self.inputs) - 1)
        written = rows * columns * (1 + self.scaling.reads_out)
        return int((batch * (read * self.inputs[0].itemsize + written * self.output.itemsize)).sum())

    @cached_property
    def needs_wide_indices(self) -> bool:
        """Whether an element may lie 2^31 or more from the start of its block."""
        longest = np.concatenate([own.extents.max(axis=0, initial=1) for own in self.kinds]) - 1.0
        return any((abs(blocks[:, 1:]) @ longest).max(initial=0) >= 2**31 for blocks in self.blocks)

    def in_parts(self, counts: np.ndarray) -> tuple["Grouped", "Grouped", int]:
        """Give a problem that writes so many parts of each sum, one that adds them up, and the elements between."""
        batch, rows, columns, _ = self.kinds
        owners, row, column = grid_of(rows.counts, columns.counts)
        extents = np.hstack([batch.extents[owners], rows.extents[row], columns.extents[column]])
        sizes, results = extents.prod(axis=1), batch.totals * rows.totals * columns.totals
        offsets = starts_of(sizes) + starts_of(results * (counts - 1))[owners]
        held, kept = np.zeros_like(self.blocks[-1]), 1 + extents.shape[1]
        held[:, 0], held[:, 1:kept] = offsets, packed_strides(extents)
        between = Access((), self.dtype)
        writing = replace(
            self, output=between, scaling=Scaling.NONE, blocks=(*self.blocks[:-1], held), parts=Parts(counts, results)
        )
        trivial = Groups.trivial(len(owners))
        adding = Grouped(
            *((), (between,), self.output, self.dtype, self.scaling),
            method=ELEMENTS,
            kinds=(Groups.single(extents), trivial, trivial, Groups.single(counts[owners, None])),
            blocks=(
                np.column_stack([held[:, :kept], results[owners]]),
                np.column_stack([self.blocks[-1][:, :kept], 0 * owners]),
            ),
        )
        return writing, adding, int((results * counts).sum())


def matrix_products(
    sizes: np.ndarray, matrices: np.ndarray, tensors: tuple[Access, Access, Access], dtype: str, scaling: Scaling
) -> Grouped:
    """Plain products c = a @ b, each with a row of `sizes`: its rows, columns and terms.

    `matrices[tensor, product]` has an offset, the stride between rows, and the stride between columns.
    The engines write along a result's rows, so results in C order are best given as c.T = b.T @ a.T.
    """
    matrices, sizes = matrices[:, sizes[:, :2].all(axis=1)], sizes[sizes[:, :2].all(axis=1)]
    has_terms, blocks = sizes[:, 2] > 0, np.zeros((3, len(sizes), 4), np.int64)
    for own, given, places in zip(blocks, matrices, ([0, ROWS, TERMS], [0, TERMS, COLUMNS], [0, ROWS, COLUMNS])):
        own[:, places] = given
    a, b, c = blocks[0, has_terms], blocks[1, has_terms], blocks[2]
    terms = Groups(has_terms.astype(np.int64), sizes[has_terms, 2:])

    def mostly_runs_along(blocks: np.ndarray, kind: int, other: int) -> bool:
        return bool(2 * (abs(blocks[:, kind]) < abs(blocks[:, other])).sum() > len(blocks))

    along_terms = mostly_runs_along(a, TERMS, ROWS), mostly_runs_along(b, TERMS, COLUMNS)
    return Grouped(
        *((), tensors[:2], tensors[2], dtype, scaling),
        kinds=(Groups.trivial(len(sizes)), Groups.single(sizes[:, :1]), Groups.single(sizes[:, 1:2]), terms),
        blocks=(a, b, c),
        along_terms=along_terms,
    )
