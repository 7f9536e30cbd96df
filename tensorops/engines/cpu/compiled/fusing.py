"""Several steps run on one block of a mode after another, so that their intermediates stay in the cache."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ....core import dtypes
from ....core.problem import Access, Problem, Scaling, normalised, packed
from ....core.units import ceil_div, round_up
from ...base import Declined
from ..prices import seconds_of
from . import types, ways
from .records import Place
from .sides import CACHED_BYTES
from .way import LINE_BYTES, Way

# Smaller intermediates stay in a cache anyway.
_LEAST_SAVED_BYTES = 2**21
_BLOCK_BYTES, _MOST_BLOCK_BYTES, _FEWEST_BLOCKS = 2**17, 2**20, 16
# Where an intermediate has the modes that its step adds to the larger input's, and the mode of the blocks.
_LAYOUTS = "in place", "blocks first", "new first"


class Step(NamedTuple):
    problem: Problem
    places: list[Place]
    far: list[bool]


class Fusion(NamedTuple):
    mode: int
    blocks: int
    size: int
    last_size: int
    layout: str
    ways: tuple[Way, ...]
    last_ways: tuple[Way, ...]
    nanoseconds: float

    @property
    def seconds(self) -> float:
        return seconds_of(self.nanoseconds)


def held_order(
    large: Sequence[int], small: Sequence[int], kept: Collection[int], is_new_first: bool = False
) -> list[int]:
    """An intermediate follows its step's larger input, with the new modes where the first summed one was."""
    place = 0 if is_new_first else next((n for n, mode in enumerate(large) if mode not in kept), len(large))
    new = [mode for mode in small if mode not in large]
    return [mode for mode in (*large[:place], *new, *large[place:]) if mode in kept]


def steps_of(problem: Problem, mode: int, size: int, block_size: int, layout: str) -> tuple[list[Step], int]:
    """The steps of a block with `size` indices of the mode, and the bytes that their intermediates take."""
    extents = [size if own == mode else extent for own, extent in enumerate(problem.extents)]
    *values, result = (
        (t, Place(n, 0, t.strides[mode] * t.itemsize * block_size), problem.size(t) * t.itemsize > CACHED_BYTES)
        for n, t in enumerate(problem.tensors)
    )
    steps, held_bytes = [], 0
    for number, (reads, modes, kept) in enumerate(problem.stage_modes, 1):
        inputs, is_last = [values[value][0] for value in reads], number == len(problem.stages)
        if not is_last:
            by_size = sorted(inputs, key=problem.size, reverse=True)
            order = held_order(by_size[0].modes, by_size[-1].modes, kept, layout == "new first")
            order.sort(key=lambda own: layout == "blocks first" and own != mode)
            strides = packed(extents, order)
            held = Access(tuple([strides.get(own, 0) for own in range(len(extents))]), problem.dtype)
            values.append((held, Place(types.NONE, held_bytes), False))
            held_bytes += round_up(strides[order[-1]] * extents[order[-1]] * held.itemsize, LINE_BYTES)
        tensors, places, far = zip(*(values[value] for value in reads), result if is_last else values[-1])
        own_extents = [extent if own in modes else 1 for own, extent in enumerate(extents)]
        fields = {"reduce": problem.reduce, "combine": problem.combine}
        scaling = problem.scaling if is_last else Scaling.NONE
        step = normalised(own_extents, inputs, tensors[-1], problem.dtype, scaling=scaling, **fields)
        steps.append(Step(step, list(places), list(far)))
    return steps, held_bytes


def _ways(problem: Problem, mode: int, size: int, layout: str, vector_bytes: int) -> tuple[Way, ...] | None:
    """None if a step cannot run within a block."""
    found = []
    for step in steps_of(problem, mode, size, size, layout)[0]:
        if types.unsupported(step.problem) or step.problem.is_copy:
            return None
        found.append(next((way for way in ways.ranked(step.problem, vector_bytes, step.far) if way.parts == 1), None))
    return tuple(filter(None, found)) if all(found) else None


def best(problem: Problem, vector_bytes: int) -> Fusion | Declined:
    results = [kept for _, _, kept in problem.stage_modes]
    saved_bytes = sum(problem.volume(list(kept)) for kept in results[:-1]) * dtypes.ITEMSIZE[problem.dtype]
    if saved_bytes < _LEAST_SAVED_BYTES:
        return Declined("the intermediates are small")
    if frozenset().union(*(tensor.modes for tensor in problem.inputs)) != frozenset(range(len(problem.extents))):
        return Declined("no input has one of the modes")
    shared = [m for m in frozenset.intersection(*results) if saved_bytes <= problem.extents[m] * _MOST_BLOCK_BYTES]
    if not shared:
        return Declined("no long mode is kept by every step")
    largest = max(problem.tensors, key=problem.size)
    mode = max(sorted(shared), key=lambda mode: abs(largest.strides[mode]))
    extent = problem.extents[mode]
    size = max(1, min(extent * _BLOCK_BYTES // saved_bytes, extent // _FEWEST_BLOCKS))
    # A mode that is some tensor's fastest needs long runs, and one that makes the rows of a product needs many rows.
    size = max(size, min(384, extent * _MOST_BLOCK_BYTES // 2 // saved_bytes, extent // _FEWEST_BLOCKS))
    size = size // 48 * 48 or size
    blocks, found = ceil_div(extent, size), []
    last_size = extent - (blocks - 1) * size
    for layout in _LAYOUTS:
        if chosen := _ways(problem, mode, size, layout, vector_bytes):
            found.append((sum(way.nanoseconds for way in chosen) * extent / size, layout, chosen))
    for nanoseconds, layout, chosen in sorted(found):
        if last := chosen if last_size == size else _ways(problem, mode, last_size, layout, vector_bytes):
            return Fusion(mode, blocks, size, last_size, layout, chosen, last, nanoseconds)
    return Declined("a step cannot run within a block")
