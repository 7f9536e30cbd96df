"""Several steps run on one block of a mode after another, so that their intermediates stay in the cache.

Every step but the last keeps that mode. If the last sums it, the blocks add up to parts, as parts.py describes.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ....core import dtypes
from ....core.problem import Access, Problem, Scaling, normalised, packed
from ....core.units import ceil_div, round_up
from ...base import Declined
from . import parts, types, ways
from .records import Place
from .sides import CACHED_BYTES, volume
from .way import LINE_BYTES, Way

# Smaller intermediates stay in a cache anyway.
_LEAST_SAVED_BYTES = 2**21
# The parts of a sum are at least this many times smaller than the intermediates.
_LEAST_SAVING = 4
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
    blocks_per_job: int = 1
    parts: int = 1  # more if the last step sums the mode

    @property
    def name(self) -> str:
        return "blocks" if self.parts == 1 else "blocks of a sum"

    @property
    def vector_bytes(self) -> int:
        return self.ways[0].vector_bytes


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
    problem = problem if mode in problem.kept else parts.writing(problem)
    *values, result = (
        (t, Place(n, 0, t.strides[mode] * t.itemsize * block_size), problem.size(t) * t.itemsize > CACHED_BYTES)
        for n, t in enumerate(problem.tensors)
    )
    if mode not in problem.kept:  # The workspace's address follows the result's.
        part_bytes = problem.size(problem.output) * problem.output.itemsize
        result = result[0], Place(len(problem.tensors), 0, part_bytes, holds_parts=True), result[2]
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


def _block_size(extent: int, saved_bytes: int) -> int:
    size = max(1, min(extent * _BLOCK_BYTES // saved_bytes, extent // _FEWEST_BLOCKS))
    # A mode that is some tensor's fastest needs long runs, and one that makes the rows of a product needs many rows.
    size = max(size, min(384, extent * _MOST_BLOCK_BYTES // 2 // saved_bytes, extent // _FEWEST_BLOCKS))
    return size // 48 * 48 or size


def _in_parts(problem: Problem, fusion: Fusion, most_parts: int) -> Fusion:
    """Few parts, as long as there are jobs for many threads and no total takes too many terms."""
    last = steps_of(problem, fusion.mode, fusion.size, fusion.size, fusion.layout)[0][-1].problem
    rounds = volume([ceil_div(*pair) for pair in zip(last.extents, fusion.ways[-1].box)], last.summed)
    wanted = ceil_div(fusion.blocks, min(ways.ENOUGH_JOBS, most_parts))
    blocks_per_job = max(1, min(wanted, ways.most_rounds(problem) // rounds))
    return fusion._replace(blocks_per_job=blocks_per_job, parts=ceil_div(fusion.blocks, blocks_per_job))


def _along(problem: Problem, mode: int, saved_bytes: int, vector_bytes: int) -> Fusion | None:
    extent, found = problem.extents[mode], []
    size = _block_size(extent, saved_bytes)
    blocks = ceil_div(extent, size)
    last_size = extent - (blocks - 1) * size
    for layout in _LAYOUTS:
        if chosen := _ways(problem, mode, size, layout, vector_bytes):
            found.append((sum(way.nanoseconds for way in chosen) * extent / size, layout, chosen))
    for nanoseconds, layout, chosen in sorted(found):
        if last := chosen if last_size == size else _ways(problem, mode, last_size, layout, vector_bytes):
            return Fusion(mode, blocks, size, last_size, layout, chosen, last, nanoseconds)
    return None


def fusions(problem: Problem, vector_bytes: int) -> list[Fusion] | Declined:
    """At most two: along a mode that the result keeps, and along one that the last step sums."""
    held = [kept for _, _, kept in problem.stage_modes[:-1]]
    saved_bytes = sum(problem.volume(list(kept)) for kept in held) * dtypes.ITEMSIZE[problem.dtype]
    if saved_bytes < _LEAST_SAVED_BYTES:
        return Declined("the intermediates are small")
    if frozenset().union(*(tensor.modes for tensor in problem.inputs)) != frozenset(range(len(problem.extents))):
        return Declined("no input has one of the modes")
    largest = max(problem.tensors, key=problem.size)
    shared = [m for m in frozenset.intersection(*held) if saved_bytes <= problem.extents[m] * _MOST_BLOCK_BYTES]
    shared.sort(key=lambda mode: (-abs(largest.strides[mode]), mode))
    kept, summed = ([mode for mode in shared if mode in group] for group in (problem.kept, problem.summed))
    found = [_along(problem, kept[0], saved_bytes, vector_bytes)] if kept else []
    most_parts = saved_bytes // (_LEAST_SAVING * parts.nbytes(problem, 1))
    # The loops add to a part without converting it.
    is_plain = types.conversion(problem.dtype, types.lane_type(problem)) == types.NONE
    can_sum = summed and is_plain and most_parts >= _FEWEST_BLOCKS and not types.unsupported(parts.adding(problem, 2))
    if can_sum and (fusion := _along(problem, summed[0], saved_bytes, vector_bytes)):
        found.append(_in_parts(problem, fusion, most_parts))
    return list(filter(None, found)) or Declined("no long mode passes through every step")
