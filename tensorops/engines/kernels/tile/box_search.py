"""A beam search for boxes that give long runs in memory and much reuse for the shared memory that they take."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator

from .... import caches
from ....core.units import ceil_div, round_up
from ...base import soft_max
from ..common.boxes import SECTOR_BYTES, Box, fitted, run_of, vector_of, volume
from .stages import largest_divisor
from .values import Structure

_BEAM = 5
_LEVELS_PER_DOUBLING = 2
_USUAL_FOOTPRINT = 120 * 1024
# A block can keep this many 32-bit words of sums in registers from one round to the next.
_CARRIED_WORDS = 16 * 1024
# Cutting a mode that an early stage lacks repeats that stage. A box may multiply the arithmetic by at most this.
_MAX_REPETITION = 1.05
_FINISH_SECONDS, _FEW_WAVES = 1.8e-6, 3


@caches.bounded(4096)
def _ladder(extent: int, must_divide: bool) -> tuple[int, ...]:
    """The sizes that a box may take along one mode, each about twice the one before."""
    sizes, wanted = {extent}, 2
    while wanted * 1.4 < extent and wanted <= 2**14:
        if must_divide:
            sizes.add(largest_divisor(extent, wanted * 3 // 2))
        else:
            sizes.add(fitted(extent, wanted, 8 if wanted > 8 else 4 if wanted == 8 else 1))
        wanted *= 2
    if not must_divide and extent > 8:
        sizes.add(round_up(extent, 4))  # A size that overhangs to a multiple of 4 splits evenly among threads.
    return tuple(sorted(sizes - {1}))


def least_box(structure: Structure) -> Box:
    """The box that the search starts from: one element, except along the modes that must stay whole."""
    return tuple(extent if mode in structure.whole else 1 for mode, extent in enumerate(structure.problem.extents))


def arithmetic_clocks(structure: Structure, box: Box) -> float:
    """Estimate a multiprocessor's clocks for one box, given the reuse in registers that the box's sizes allow."""
    total, target = 0.0, structure.target
    most = 8 if structure.words == 1 else 6 if structure.words == 2 else 4
    divisors = tuple([largest_divisor(size, most) for size in box])
    lane_pipe = structure.real_products / target.lanes(structure.problem.dtype)
    for stage, (rows, columns, factor) in zip(structure.stages, structure.products):
        a, b = structure.values[stage.reads[0]], structure.values[stage.reads[-1]]
        reuse = min(most, volume(divisors, rows)), min(most, volume(divisors, columns))
        per_term = soft_max(1.2 * lane_pipe, (a.itemsize / reuse[0] + b.itemsize / reuse[1]) / 160)
        if factor:
            m, n = sorted((volume(box, rows), volume(box, columns)), reverse=True)
            k = volume(box, stage.summed)
            waste = round_up(m, 16) / m * round_up(n, 8) / n * round_up(k, 4 if factor == "float64" else 16) / k
            pipe = 1.3 * structure.real_products / structure.matrix_lanes(factor)
            per_term = min(
                per_term, waste * soft_max(pipe, max(a.itemsize, 4) * (1 / min(m, 32) + 1 / min(n, 24)) / 110)
            )
        total += per_term * volume(box, stage.modes) + 60
        if stage is not structure.last:
            total += volume(box, structure.values[stage.result].modes) * structure.words / 28
    return total


def rough_seconds(structure: Structure, box: Box) -> float:
    """An estimate from the box alone. It only ranks boxes, and must be much quicker than the cost model."""
    problem, target = structure.problem, structure.target
    counts = [ceil_div(extent, size) for extent, size in zip(problem.extents, box)]
    boxes, results = math.prod(counts), math.prod([counts[mode] for mode in problem.kept])
    memory = cache = 0.0
    clocks = boxes * (arithmetic_clocks(structure, box) + 60)
    for n, tensor in enumerate(problem.tensors):
        is_output = n == len(problem.inputs)
        modes = structure.values[-1 if is_output else n].modes
        run = run_of(problem.extents, box, tensor, modes)
        run_bytes, size = run.length * tensor.itemsize, volume(box, modes)
        fetches = results if is_output else min(boxes, target.processors) if structure.is_resident(n, box) else boxes
        spill = (SECTOR_BYTES - run.aligned_bytes) * (2 if is_output else 1)
        nbytes = problem.size(tensor) * tensor.itemsize
        memory += nbytes * (1 + (16 + spill / 2) / max(run_bytes, 8) * (nbytes > target.cache_bytes / 8))
        cache += fetches * size * tensor.itemsize * (1 + (8 + spill) / run_bytes)
        lines = size * tensor.itemsize / min(run_bytes, 128)
        clocks += fetches * (max(lines, size / 24 / vector_of(run, tensor.itemsize)) * (2.5 if is_output else 1.5))

    def seconds(jobs: int, writes: int) -> float:
        """The busiest multiprocessor sets the time."""
        own = clocks + (boxes > results) * writes * volume(box, problem.kept) * structure.words / 4
        limits = memory / target.bytes_per_second, cache / 2.2 / target.bytes_per_second, own / target.clocks_per_second
        return round_up(jobs, target.processors) / jobs * soft_max(*limits, sharpness=2)

    # A sum that is split among blocks fills the GPU, but needs a second kernel.
    split = seconds(boxes, min(boxes, results + 2 * target.processors)) + _FINISH_SECONDS
    return min(seconds(results, results), split)


def repeats_little(structure: Structure, box: Box) -> bool:
    problem, once, repeated = structure.problem, 0, 0
    for stage in structure.stages:
        size = problem.volume(list(stage.modes))
        once += size
        repeated += size * math.prod(ceil_div(e, box[m]) for m, e in enumerate(problem.extents) if m not in stage.modes)
    return repeated <= _MAX_REPETITION * once


def _is_feasible(structure: Structure, box: Box) -> bool:
    problem = structure.problem
    carries = any(box[mode] < problem.extents[mode] for mode in structure.last.summed)
    fits = not carries or volume(box, problem.kept) * structure.words <= _CARRIED_WORDS
    boxes = math.prod(ceil_div(extent, size) for extent, size in zip(problem.extents, box))
    return fits and boxes < 2**30 and repeats_little(structure, box)


def _evened(structure: Structure, box: Box) -> Iterator[Box]:
    """Boxes near this one, of which a small result has the same number for nearly every multiprocessor."""
    problem, processors = structure.problem, structure.target.processors
    counts = {mode: ceil_div(problem.extents[mode], box[mode]) for mode in problem.kept}
    results = math.prod(counts.values())
    waves = round(results / processors)
    for mode, count in counts.items() if 0 < waves <= _FEW_WAVES else ():
        if count > 2 and (wanted := waves * processors * count // results):
            size = ceil_div(problem.extents[mode], wanted)
            yield (*box[:mode], round_up(size, math.gcd(box[mode], 8)), *box[mode + 1 :])


def promising_boxes(structure: Structure) -> list[Box]:
    """Grow boxes a mode at a time, and keep the best few for each size of footprint. The best box comes first."""
    problem, values = structure.problem, structure.values
    is_fused = len(structure.stages) > 1
    # Fused sums get sizes that divide the extent, since a zero in an overhang could meet an infinity and become NaN.
    ladders = [_ladder(extent, is_fused and mode in problem.summed) for mode, extent in enumerate(problem.extents)]
    roles = [tuple(mode in value.modes for value in values) for mode in range(len(problem.extents))]
    start = least_box(structure)
    limit = min(structure.max_shared_bytes, max(_USUAL_FOOTPRINT, 2 * structure.footprint(start)))
    queue, seen, taken = [(0, 0.0, start)], {start}, Counter[int]()
    found: list[tuple[float, int, Box]] = []
    while queue:
        level, seconds, box = heapq.heappop(queue)
        taken[level] += 1
        if taken[level] > _BEAM:
            continue
        if _is_feasible(structure, box):
            found.append((seconds or rough_seconds(structure, box), level, box))
        # Modes that occur in the same values share a role. In each tensor, grow each role's fastest unfinished mode.
        moves: set[int] = set()
        for value in values:
            unfinished = [mode for mode in value.modes if box[mode] < problem.extents[mode]]
            moves.update({roles[mode]: mode for mode in unfinished[::-1]}.values() if value.is_ordered else ())
        for mode in sorted(moves):
            larger = [size for size in ladders[mode] if size > box[mode]]
            for size in larger[:2] if larger[:1] == [problem.extents[mode]] else larger[:1]:
                grown = (*box[:mode], size, *box[mode + 1 :])
                if grown in seen:
                    continue
                seen.add(grown)
                footprint = structure.footprint(grown)
                height = int(_LEVELS_PER_DOUBLING * math.log2(footprint))
                height = max(height, level + 1 if height < 20 else level)
                if taken[height] < _BEAM and (
                    footprint <= limit or (is_fused and structure.footprint(grown, 1) <= limit)
                ):
                    heapq.heappush(queue, (height, rough_seconds(structure, grown), grown))
    for _, level, box in found[:]:
        for even in set(_evened(structure, box)) - seen:
            seen.add(even)
            if _is_feasible(structure, even) and structure.footprint(even) <= limit:
                found.append((rough_seconds(structure, even), level, even))
    rank = Counter[int]()
    spread = []
    for seconds, level, box in sorted(found):
        # Add 8% for each better box of the same size, so that the list covers several sizes.
        # Add more for a large box, because fewer blocks then fit on a multiprocessor.
        crowding = 1 + 0.1 * structure.footprint(box) / _USUAL_FOOTPRINT
        spread.append((seconds * crowding * 1.08 ** rank[level], box))
        rank[level] += 1
    return [box for _, box in sorted(spread)]
