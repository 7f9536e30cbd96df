"""A grouped problem cut into jobs, for kernels/grouped/table.cuh and native/loops/grouped/table.h."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import UnsupportedError
from .problem import BATCH, COLUMNS, ROWS, TERMS, Grouped, Groups, runs_of, starts_of, totals_of

# Where a sum is cut, each group of terms is counted in whole stages of this length.
STAGE = 16


class Spans(NamedTuple):
    """Stretches of one kind's lines, product after product."""

    counts: np.ndarray  # for each product
    table: np.ndarray  # for each span: its first group, its first line in that group, and its lines with the padding


def padded_totals(groups: Groups, unit: int) -> np.ndarray:
    """For each product, its units of lines, if every group is padded to whole ones."""
    return groups.totals if unit == 1 else totals_of(-(-groups.sizes // unit), groups.counts)


def _whole(groups: Groups, unit: int, totals: np.ndarray) -> Spans:
    table = np.zeros((len(totals), 3), np.int64)
    table[:, 0], table[:, 2] = groups.firsts, totals * unit
    return Spans(np.ones_like(totals), table)


def cut_into(groups: Groups, unit: int, totals: np.ndarray, counts: np.ndarray, grain: int = 1) -> Spans:
    """Cut each product's units of lines into so many spans, of about one length and of whole grains of units."""
    if counts.max() == 1:
        return _whole(groups, unit, totals)
    ends = np.concatenate([[0], (-(-groups.sizes // unit)).cumsum()])
    owners, places = runs_of(counts)
    total, count = totals[owners], counts[owners]
    grains = -(-total // grain)
    firsts, lasts = places * grains // count * grain, np.minimum((places + 1) * grains // count * grain, total)
    overall = ends[groups.firsts][owners] + firsts
    numbers = ends.searchsorted(overall, "right") - 1
    return Spans(counts, np.column_stack([numbers, (overall - ends[numbers]) * unit, (lasts - firsts) * unit]))


def cut(groups: Groups, unit: int, most_lines: Any, grain_lines: int = 0) -> Spans:
    """Cut each product's lines into the fewest spans of at most so many. `most_lines` may differ by product."""
    totals = padded_totals(groups, unit)
    return cut_into(groups, unit, totals, -(-totals // (most_lines // unit)), grain_lines // unit or 1)


def cut_each(groups: Groups, unit: int, most_lines: int) -> Spans:
    """The same, with no span that leaves its group."""
    spans = cut(Groups.single(groups.extents), unit, most_lines)
    return Spans(totals_of(spans.counts, groups.counts), spans.table)


def _jobs(problem: Grouped, spans: Sequence[Spans], firsts: np.ndarray, in_order: bool) -> np.ndarray:
    """A job for each choice of four spans of one product."""
    counts = np.array([own.counts for own in spans])
    if in_order:
        order = problem.blocks[-1][starts_of(problem.kinds[ROWS].counts * problem.kinds[COLUMNS].counts), 0].argsort()
    else:
        order = np.argsort(-problem.sizes.prod(axis=0) / counts.prod(axis=0), kind="stable")
    tables = [_narrowed(own.table + np.array([first, 0, 0])) for own, first in zip(spans, firsts)]
    starts = [starts_of(own.counts) for own in spans]
    # Each job starts as its product's first, since most kinds have one span in every product.
    first_jobs = np.zeros((problem.product_count, 14), np.int32)
    first_jobs[:, 0] = np.arange(problem.product_count)
    first_jobs[:, 2:] = np.hstack([table.take(start, axis=0) for table, start in zip(tables, starts)])
    totals = counts.prod(axis=0)[order]
    jobs, places = first_jobs[order].repeat(totals, axis=0), runs_of(totals)[1]
    # Jobs that run at one time then share the smaller operand, which stays in the cache.
    sides = sorted((ROWS, COLUMNS), key=lambda kind: problem.sizes[kind] @ problem.sizes[TERMS])
    for kind in (*sides, BATCH, TERMS):
        if len(tables[kind]) > problem.product_count:
            places, own = np.divmod(places, counts[kind][order].repeat(totals))
            jobs[:, 2 + 3 * kind : 5 + 3 * kind] = tables[kind].take(starts[kind][order].repeat(totals) + own, axis=0)
            if kind == TERMS:
                jobs[:, 1] = own
    return jobs


def _narrowed(table: np.ndarray) -> np.ndarray:
    if table.max(initial=0) >= 2**31 - 2**16:
        raise UnsupportedError("a block, or a sum over blocks, is past the limit of 2^31 elements; cut it smaller")
    return table.astype(np.int32)


class Tables(NamedTuple):
    job_count: int
    header: bytes
    content: bytes


def tables_of(
    problem: Grouped, batch: Spans, rows: Spans, columns: Spans, lanes: int = 1, in_order: bool = False
) -> Tables:
    """`lanes` threads share each sum of the method ELEMENTS.

    Jobs come `in_order` of their results' places, or else longest first, so that all end together.
    """
    count, kinds = problem.product_count, problem.kinds
    parts, part_strides = problem.parts or (np.ones(count, np.int64), 0)
    digits = [own.extents.shape[1] for own in kinds]
    firsts = np.cumsum([0, *(len(own.extents) for own in kinds)])
    terms = cut_into(kinds[TERMS], STAGE, padded_totals(kinds[TERMS], STAGE), parts)
    jobs = _jobs(problem, (batch, rows, columns, terms), firsts, in_order)

    groups, products = np.ones((firsts[-1], 1 + max(digits)), np.int64), np.zeros((count, 12), np.int64)
    for kind, own in enumerate(kinds):
        groups[firsts[kind] : firsts[kind + 1], : 1 + digits[kind]] = np.column_stack([own.sizes, own.extents])
        products[:, kind], products[:, 4 + kind] = firsts[kind] + own.firsts, own.counts
    first_block = 0
    for place, (first, second), blocks in zip((8, 9)[: len(problem.inputs)] + (10,), problem.sides, problem.blocks):
        products[:, place] = first_block + starts_of(kinds[first].counts * kinds[second].counts)
        first_block += len(blocks)
    products[:, 11] = part_strides

    pieces = [jobs, _narrowed(products), *problem.blocks, _narrowed(groups)]
    ends = np.cumsum([piece.nbytes for piece in pieces])
    conjugated = problem.inputs[0].conj, problem.inputs[-1].conj
    header = struct.pack(
        "3q18i",
        *(ends[0], ends[1], ends[-2]),
        *(*digits, *starts_of(np.array(digits)), 1 + sum(digits), groups.shape[1]),
        *(len(problem.inputs), problem.scaling, *conjugated, *problem.along_terms, lanes, 0),
    )
    return Tables(len(jobs), header, b"".join([np.ascontiguousarray(piece).data for piece in pieces]))
