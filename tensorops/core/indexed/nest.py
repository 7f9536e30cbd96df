"""One step with indexed axes as a nest of loops: which part each mode plays. Both devices run it so.

The numbers here may be formulas, so no extent or stride is hashed.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import UnsupportedError
from ..formulas import value_of
from ..problem import Access, Problem
from .expression import Lookup, Term, distinct

# Kernels and loops number entries, segments and positions in 32 bits.
MOST_ENTRIES = 2**31 - 1
# The most positions of an index for whose values a kernel may be written.
MOST_KNOWN_POSITIONS = 4096
# The positions of the lookups that are unrolled, by their picked modes.
Known = tuple[tuple[int, tuple[int, ...]], ...]
# Beyond this stride, neighbouring lanes share no line of the cache.
_MOST_LANE_STRIDE = 16
# A longer sum is walked instead, so that many threads share it and no running total grows long.
_LONGEST_SUMMED_LANE = 4096


@dataclass(frozen=True)
class IndexedProblem(Problem):
    """No engine that reads only strides may be given one.

    A call's addresses are the inputs'; the positions of each of `gathers`; if `ordered` has modes, the order, the ends
    and the keys of the sorted entries; and the output's.
    """

    lookups: tuple[Lookup, ...] = ()
    known: Known = ()
    index_strides: tuple[tuple[int, ...], ...] = ()  # of each of `gathers`, by mode
    ordered: Term = ()  # the modes that number the sorted entries, slowest first
    key: Term = ()  # the output's modes that number the segments, slowest first, if it is a scatter
    longest: int = 0  # no segment has more entries

    @property
    def gathers(self) -> list[Lookup]:
        """The lookups of the inputs whose positions are read as the step runs."""
        unread = {*self.key, *dict(self.known)}
        return [lookup for lookup in self.lookups if lookup.picked not in unread]

    @property
    def has_order(self) -> bool:
        return bool(self.ordered or self.key)

    @property
    def looped(self) -> Term:
        """The modes over which the terms range, slowest first. Arrays that repeat their values may all lack one."""
        along_tensors = [mode for tensor in (self.output, *self.inputs) for mode in self.spanned(tensor)]
        in_indices = [mode for _, modes in self.lookups for mode in modes]
        others = [mode for mode, extent in enumerate(self.extents) if extent != 1]
        return _without(distinct(along_tensors + in_indices + others), dict(self.lookups))

    def spanned(self, tensor: Access) -> Term:
        """Give the modes along which the tensor's elements vary, as `Expression.spanned` does."""
        picking = dict(self.lookups)
        return distinct(own for mode in modes_of(tensor) for own in picking.get(mode, (mode,)))


def modes_of(tensor: Access) -> list[int]:
    """Give the tensor's modes, slowest first. Only speed depends on that order, so it leaves no guard."""
    present = [mode for mode, stride in enumerate(tensor.strides) if stride]
    return sorted(present, key=lambda mode: -abs(value_of(tensor.strides[mode])))


class Limits(NamedTuple):
    """How far a device unrolls small modes, and whether its lanes may look positions up."""

    tiny_extent: int  # up to here it unrolls any mode, and up to the next one those that gain by it
    most_extent: int
    most_terms: int
    most_slots: int
    has_gathering_lanes: bool


class Nest(NamedTuple):
    """For each row and segment, a walk over the segment's entries. At each entry, every term of the unrolled modes.

    The modes of `walked` number the entries, and those of `key` the segments. A nest that `keeps` has no sum over
    entries, and writes a result at each. Every list has its slowest mode first.
    """

    lane: int | None  # neighbouring threads, or the elements of a vector, take its indices
    unrolled: Term
    rows: Term
    key: Term
    ordered: Term
    inner: Term
    keeps: bool

    @property
    def walked(self) -> Term:
        return self.ordered + self.inner


def merged(problem: IndexedProblem) -> IndexedProblem:
    """Join the modes that lie side by side in every tensor and in no index, so that the lanes are long."""
    in_lookups = {mode for picked, modes in problem.lookups for mode in (picked, *modes)}
    for tensor in problem.tensors:
        for slow, fast in itertools.pairwise(modes_of(tensor)):
            extents, tensors = list(problem.extents), problem.tensors
            if in_lookups.isdisjoint((slow, fast)) and all(
                own.strides[slow] == own.strides[fast] * extents[fast] for own in tensors
            ):
                extents[slow], extents[fast] = 1, extents[slow] * extents[fast]
                *inputs, output = (
                    own._replace(strides=(*own.strides[:slow], 0, *own.strides[slow + 1 :])) for own in tensors
                )
                return merged(replace(problem, extents=tuple(extents), inputs=tuple(inputs), output=output))
    return problem


def _rough(number: int) -> int:
    """Round down to a power of two. A choice that rests on this holds for all like extents."""
    return 1 << int(number.bit_length()) >> 1


def _lane(problem: IndexedProblem, candidates: Sequence[int]) -> int | None:
    """Choose the mode along which most of the traffic lies side by side."""
    scores = dict.fromkeys(candidates, 0.0)
    for tensor in problem.tensors:
        volume = math.prod([_rough(problem.extents[mode]) for mode in problem.spanned(tensor)])
        for mode in candidates:
            if tensor.strides[mode] and (stride := abs(tensor.strides[mode])) <= _MOST_LANE_STRIDE:
                scores[mode] += volume * min(_rough(problem.extents[mode]), 32) / math.sqrt(int(stride))
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best is not None and scores[best] else None


def _gains_by_unrolling(problem: IndexedProblem, mode: int, lane: int | None) -> bool:
    """It does if a loaded value then serves several terms, or a thread then reads all of a run."""
    on_lanes = [tensor for tensor in problem.inputs if lane in problem.spanned(tensor)]
    is_inside_lane = lane is not None and any(
        tensor.strides[mode] and abs(tensor.strides[mode]) < abs(tensor.strides[lane]) for tensor in problem.tensors
    )
    return is_inside_lane or any(not tensor.strides[mode] for tensor in on_lanes)


def _unrolled(problem: IndexedProblem, candidates: Sequence[int], lane: int | None, limits: Limits) -> Term:
    extents, picking = problem.extents, dict(problem.lookups)
    chosen = list(distinct(picking[picked][0] for picked, _ in problem.known))
    in_output = [mode for mode in (*chosen, *dict(problem.known)) if problem.output.strides[mode]]
    terms, slots = problem.volume(chosen), problem.volume(in_output)
    for mode in candidates:
        most_extent = limits.most_extent if _gains_by_unrolling(problem, mode, lane) else limits.tiny_extent
        if 0 < extents[mode] <= most_extent:
            more_slots = slots * extents[mode] if problem.output.strides[mode] else slots
            if terms * extents[mode] <= limits.most_terms and (more_slots <= limits.most_slots or more_slots == slots):
                terms, slots = terms * extents[mode], more_slots
                chosen.append(mode)
    return tuple(chosen)


def _without(modes: Sequence[int], *groups: Collection[int | None]) -> Term:
    return tuple([mode for mode in modes if not any(mode in group for group in groups)])


def nest_of(problem: IndexedProblem, limits: Limits) -> Nest:
    known, output = dict(problem.known), problem.output.strides
    in_known = {modes[0] for picked, modes in problem.lookups if picked in known}
    in_indices = {mode for _, modes in problem.lookups for mode in modes}
    looped = _without(problem.looped, in_known)

    barred = in_indices if not limits.has_gathering_lanes else problem.ordered if problem.key else ()
    may_be_lane = [m for m in _without(looped, barred) if output[m] or problem.extents[m] <= _LONGEST_SUMMED_LANE]
    lane = _lane(problem, may_be_lane)
    unrolled = _unrolled(problem, _without(looped, in_indices, [lane])[::-1], lane, limits)
    ordered = problem.ordered if problem.key or lane not in problem.ordered else ()
    rest = _without(looped, unrolled, [lane])
    kept, summed = tuple([m for m in rest if output[m]]), tuple([m for m in rest if not output[m]])
    if problem.key:
        nest = Nest(lane, unrolled, _without(kept, ordered), problem.key, ordered, _without(summed, ordered), False)
    elif summed:
        nest = Nest(lane, unrolled, kept, (), (), summed, False)
    else:
        nest = Nest(lane, unrolled, (), (), ordered, _without(kept, ordered), True)
    if problem.volume(nest.walked) > MOST_ENTRIES or problem.volume(nest.rows + nest.key) > MOST_ENTRIES:
        raise UnsupportedError(f"a step with indices may add or write at most {MOST_ENTRIES:,} rows; cut the arrays")
    return nest


class Unrolling:
    """The terms of the unrolled modes, and the slots of the output to which they add."""

    def __init__(self, unrolled: Term, extents: Sequence[int], output: Collection[int], known: Known) -> None:
        """If positions are `known`, their mode is the first of `unrolled`. Only the extents of all those are read."""
        self.modes = (*unrolled, *dict(known))
        self.slot_modes = [mode for mode in self.modes if mode in output]
        self.slot_extents = [int(extents[mode]) for mode in self.slot_modes]
        # For each slot, its terms. A term has a value for each of `modes`.
        self.slots: list[list[tuple[int, ...]]] = [[] for _ in range(math.prod(self.slot_extents))]
        places = [self.modes.index(mode) for mode in self.slot_modes]
        for values in itertools.product(*(range(extents[mode]) for mode in unrolled)):
            term, slot = (*values, *(positions[values[0]] for _, positions in known)), 0
            for place, extent in zip(places, self.slot_extents):
                slot = slot * extent + term[place]
            self.slots[slot].append(term)
