"""Which blocks meet in a step, gathered into the largest dense products."""

from typing import NamedTuple

import numpy as np

from ...engines.grouped.problem import grid_of, runs_of, starts_of, totals_of

_MOST_MERGED_TERMS = 64


class _Moved(NamedTuple):
    """The groups of one kind, when products are merged."""

    counts: np.ndarray  # of each old product
    places: np.ndarray  # of each group in its new product
    totals: np.ndarray  # of each new product


def _places_within(labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each item, the total count of the earlier items with its label."""
    order, places = labels.argsort(kind="stable"), np.empty_like(counts)
    starts = starts_of(counts[order])
    firsts, lengths = _equal_runs(labels[order])
    places[order] = starts - starts[firsts].repeat(lengths)
    return places


class Products(NamedTuple):
    """Each product's counts of groups, and its blocks of a, b and c as a grouped problem orders them.

    Blocks are named by their numbers in their tensors. A step with one input has no blocks of b.
    """

    rows: np.ndarray
    columns: np.ndarray
    terms: np.ndarray
    a: np.ndarray
    b: np.ndarray | None
    c: np.ndarray

    def swapped(self) -> "Products":
        """With a and b changed over."""
        assert self.b is not None
        owners, places = runs_of(self.rows * self.columns)
        column, row = np.divmod(places, self.rows[owners])
        c = self.c[np.arange(len(owners)) - places + row * self.columns[owners] + column]
        return Products(self.columns, self.rows, self.terms, self.b, self.a, c)

    def separated(self) -> "Products":
        """With a product for each block of c, and no holes."""
        owners, row, column = grid_of(self.rows, self.columns)
        terms, ones = self.terms[owners], np.ones_like(owners)
        cells, term = runs_of(terms)
        a = self.a[starts_of(self.terms.repeat(self.rows))[row][cells] + term]
        b = None if self.b is None else self.b[starts_of(self.terms.repeat(self.columns))[column][cells] + term]
        if b is not None and not (is_real := b >= 0).all():
            terms, a, b = totals_of(is_real, terms), a[is_real], b[is_real]
        return Products(ones, ones, terms, a, b, self.c)

    def merged(self) -> "Products":
        """With products that read the same blocks of a as one, which reads them once. Its b has holes, named -1."""
        assert self.b is not None
        owners, term = runs_of(self.terms)
        read = self.a[starts_of(self.rows * self.terms)[owners] + term]
        distinct, read = np.unique(read, return_inverse=True)
        if len(distinct) == len(read):
            return self
        # Each product and each block takes the lowest number that it is connected to.
        labels, least = np.arange(len(self.rows)), np.full(len(distinct), len(self.rows))
        for _ in range(_MOST_MERGED_TERMS):
            np.minimum.at(least, read, labels[owners])
            labels, before = np.minimum.reduceat(least[read], starts_of(self.terms)), labels
            if (labels == before).all():
                break
        if (labels != before).any() or np.bincount(least).max() > _MOST_MERGED_TERMS:
            return self
        leaders, whole = np.unique(labels, return_inverse=True)
        rows, terms = self.rows[leaders], np.bincount(least)[leaders]
        columns = np.bincount(whole, self.columns).astype(np.int64)
        term_places = _places_within(least, np.ones_like(least))[read]
        row_places, column_places = runs_of(self.rows)[1], _places_within(whole, self.columns).repeat(self.columns)
        column_places += runs_of(self.columns)[1]

        def spread(blocks: np.ndarray, first: _Moved, second: _Moved) -> np.ndarray:
            product, row, column = grid_of(first.counts, second.counts)
            cells, owner = first.totals * second.totals, whole[product]
            grids = np.full(cells.sum(), -1)
            grids[starts_of(cells)[owner] + first.places[row] * second.totals[owner] + second.places[column]] = blocks
            return grids

        down, across = _Moved(self.rows, row_places, rows), _Moved(self.columns, column_places, columns)
        deep = _Moved(self.terms, term_places, terms)
        return Products(
            rows, columns, terms, spread(self.a, down, deep), spread(self.b, across, deep), spread(self.c, down, across)
        )

    def only(self, is_kept: np.ndarray) -> "Products":
        rows, columns, terms = self[:3]
        a, c = self.a[is_kept.repeat(rows * terms)], self.c[is_kept.repeat(rows * columns)]
        b = None if self.b is None else self.b[is_kept.repeat(columns * terms)]
        return Products(rows[is_kept], columns[is_kept], terms[is_kept], a, b, c)

    def plus(self, other: "Products") -> "Products":
        return Products._make(None if own is None else np.concatenate([own, more]) for own, more in zip(self, other))

    def onto(self, places: np.ndarray, count: int) -> "Products":
        """For a result with `count` blocks, of which c's are those at `places`. A place of -1 drops the block."""
        products = self._replace(c=places[self.c])
        if (places < 0).any():
            is_whole = totals_of(products.c < 0, self.rows * self.columns) == 0
            loose = products.only(~is_whole).separated()
            products = products.only(is_whole).plus(loose.only(loose.c >= 0))
        if len(products.c) == count:
            return products
        zeros = np.setdiff1d(np.arange(count), products.c)
        ones = np.ones_like(zeros)
        return products.plus(Products(ones, ones, 0 * ones, zeros[:0], zeros[:0], zeros))


def _equal_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts, and its length."""
    is_edge = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_edge[1:-1])
    edges = is_edge.nonzero()[0]
    return edges[:-1], edges[1:] - edges[:-1]


def _scrambled(count: int) -> np.ndarray:
    """Numbers whose sums over two different sets are equal with a chance of 2^-64. This is SplitMix64."""
    numbers = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers ^ numbers >> np.uint64(31)


class _Side:
    """One input's groups of lines, in families. The groups of a family have blocks in just the same groups of terms."""

    def __init__(self, lines: np.ndarray, terms: np.ndarray, is_shared: np.ndarray, marks: np.ndarray) -> None:
        used = is_shared[terms].nonzero()[0]
        self._blocks = used[np.lexsort((terms[used], lines[used]))]
        terms = terms[self._blocks]
        starts, lengths = _equal_runs(lines[self._blocks])
        signatures = np.add.reduceat(marks[terms], starts)
        order = signatures.argsort(kind="stable")
        self._first_member, self.members = _equal_runs(signatures[order])
        self._starts, leaders = starts[order], order[self._first_member]
        # An entry for each family and each of its groups of terms.
        self.family, self._place = runs_of(lengths[leaders])
        self.term = terms[starts[leaders][self.family] + self._place]

    def line_starts(self, families: np.ndarray) -> np.ndarray:
        owners, places = runs_of(self.members[families])
        return self._starts[self._first_member[families][owners] + places]

    def blocks(self, families: np.ndarray, entries: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the products' blocks, and one block for each of their groups of lines."""
        starts = self.line_starts(families)
        _, line, term = grid_of(self.members[families], terms)
        return self._blocks[starts[line] + self._place[entries][term]], self._blocks[starts]


def multiplied(
    a_lines: np.ndarray, b_lines: np.ndarray, terms: np.ndarray, most: int
) -> tuple[Products, np.ndarray, np.ndarray] | None:
    """Give the products, and for each block of c one of a in its row and one of b in its column.

    Each block comes with a number for its group of lines, and one for its group of terms, a's blocks first.
    Gives None if a table would have more than `most` entries.
    """
    distinct, terms = np.unique(terms, return_inverse=True)
    count, a_terms, b_terms = len(distinct), terms[: len(a_lines)], terms[len(a_lines) :]
    is_shared = (np.bincount(a_terms, minlength=count) > 0) & (np.bincount(b_terms, minlength=count) > 0)
    marks = _scrambled(count)
    a, b = _Side(a_lines, a_terms, is_shared, marks), _Side(b_lines, b_terms, is_shared, marks)

    # A product is a family of each side, with the groups of terms that both have.
    partners = np.bincount(b.term, minlength=count)
    if partners[a.term].sum() > most:
        return None
    in_a, place = runs_of(partners[a.term])
    in_b = b.term.argsort(kind="stable")[starts_of(partners)[a.term][in_a] + place]
    pairs = a.family[in_a] * len(b.members) + b.family[in_b]
    order = pairs.argsort(kind="stable")
    in_a, in_b = in_a[order], in_b[order]
    firsts, term_counts = _equal_runs(pairs[order])
    a_families, b_families = a.family[in_a[firsts]], b.family[in_b[firsts]]
    rows, columns = a.members[a_families], b.members[b_families]
    if max(rows @ columns, rows @ term_counts, columns @ term_counts) > most:
        return None
    a_blocks, in_row = a.blocks(a_families, in_a, term_counts)
    b_blocks, in_column = b.blocks(b_families, in_b, term_counts)
    _, row, column = grid_of(rows, columns)
    return Products(rows, columns, term_counts, a_blocks, b_blocks, np.arange(len(row))), in_row[row], in_column[column]


def added(results: np.ndarray) -> tuple[Products, np.ndarray]:
    """For one input, each of whose blocks has a number for its result. Also gives a block for each result."""
    order = results.argsort(kind="stable")
    firsts, counts = _equal_runs(results[order])
    ones = np.ones_like(counts)
    return Products(ones, ones, counts, order, None, np.arange(len(counts))), order[firsts]
