"""What a way makes the processor do, counted by cause. engines/cpu/prices.py has a weight for each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from ....core import dtypes
from ....core.units import ceil_div
from ..prices import Terms, halves
from .sides import CACHED_BYTES, OUT, A, B, Sides, volume
from .way import COPY, DOTS, LANES, LINE_BYTES, TILES, Way, vector_tensors

# The instructions of one term, where it is not a fused multiply-add.
_INSTRUCTIONS = {("add", "int32"): 3, ("add", "int64"): 4, ("add", "bool"): 1}
_SEMIRING_INSTRUCTIONS = 5


def _count_move(
    terms: Terms, sides: Sides, box: Sequence[int], orders: Sequence[list[int]], count: float, size: int
) -> None:
    """Count the work of moving so many elements between two layouts whose first modes are these."""
    first, second = ([mode for mode in order if box[mode] > 1] for order in orders)
    run, is_cut = size, False
    while first and second and first[0] == second[0] and not is_cut:
        run, is_cut = run * box[first[0]], box[first[0]] < sides.extents[first[0]]
        first, second = first[1:], second[1:]
    count *= size / run
    if run not in (1, 2, 4, 8) or is_cut or not (first and second):
        terms["moved runs"] += count
        terms["moved vectors"] += count * (run // sides.vector_bytes)
        return
    pairs = (first, second[0]), (second, first[0])
    sides_of_tile = [
        sides.run_length(order[: order.index(other)] if other in order else order, box) for order, other in pairs
    ]
    lanes = (sides.vector_bytes if run >= 4 else 16) // run
    for rows, few, many in zip(sides_of_tile, (first, second), (second, first)):
        if 1 < rows < min(lanes, 8 if run >= 4 else 5) and many[0] in few:
            alike = takewhile(lambda pair: pair[0] == pair[1], zip(few[few.index(many[0]) :], many))
            if sides.run_length([mode for mode, _ in alike], box) >= lanes:
                terms["woven vectors"] += count / lanes
                terms["shuffles"] += count / lanes * (rows - 1)
                return
    side = 2 ** int(math.log2(max(1, min(*sides_of_tile, 16, sides.vector_bytes // run))))
    overlap = math.prod([ceil_div(length, side) * side / length for length in sides_of_tile])
    terms["transposed squares"] += count * overlap / side**2
    terms["transposed rows"] += count * overlap / side
    terms["shuffles"] += count * overlap / side * math.log2(side)


def _count_memory(terms: Terms, sides: Sides, way: Way, t: int, touched: float) -> None:
    nbytes, size = sides.nbytes[t], sides.tensors[t].itemsize
    if not sides.far[t]:
        terms["cached lines"] += touched * size / LINE_BYTES
        return
    run_bytes = sides.run_length(sides.dense[t], way.box) * size
    kind = "written" if t == OUT else "read"
    terms[f"{kind} lines"] += nbytes / LINE_BYTES
    terms["lines fetched again"] += (touched * size - nbytes) / LINE_BYTES
    terms[f"{kind} runs"] += touched * size / run_bytes * min(1, run_bytes / LINE_BYTES) ** 0.5


def _count_loop(terms: Terms, sides: Sides, way: Way, counts: Sequence[int]) -> None:
    problem, box = sides.problem, way.box
    direct = [t for t in vector_tensors(sides, way.loop) if not way.staged[t]]
    length = sides.run_length(way.run, box) if direct else volume(box, way.run)
    vectors = math.prod(counts) * math.prod(box) / length * ceil_div(length, sides.lanes)
    vectors *= (1 + math.prod(sides.extents) / (math.prod(counts) * math.prod(box))) / 2  # The last boxes are smaller.
    is_float = problem.reduce == "add" and dtypes.KIND[sides.lane_type] in "fc"
    parts = 1 + dtypes.is_complex(sides.lane_type)
    instructions = parts if is_float else _INSTRUCTIONS.get((problem.reduce, sides.lane_type), _SEMIRING_INSTRUCTIONS)
    depth = volume(box, sides.summed)
    # Before AVX-512, a vector that is not full is loaded apart from the others, and slowly.
    short_share = (sides.vector_bytes < 64 and length % sides.lanes > 0) / ceil_div(length, sides.lanes)
    if way.loop != TILES:
        terms["short loads"] += vectors * short_share * 2
    if way.loop == LANES:
        terms["lane terms"] += vectors * instructions
        terms["lane results"] += vectors / depth * parts
    elif way.loop == DOTS:
        terms["dot terms"] += vectors * instructions
        terms["dot results"] += problem.volume(problem.kept) * volume(counts, sides.summed) * parts
    else:
        height = volume(box, sides.rows) // length * ceil_div(length, sides.lanes)
        width, widest = volume(box, sides.columns), (8 if sides.vector_bytes == 64 else 4) // parts
        tiles = ceil_div(height, 3) * (width // widest + (width % widest).bit_count())
        terms["panel terms" if way.has_panels else "tile terms"] += vectors * instructions * halves(way.vector_bytes)
        terms["tile turns"] += vectors / (height * width) * tiles
        terms["short loads"] += vectors / (height * width) * tiles * height / ceil_div(height, 3) * short_share
        terms["tiles"] += vectors / (height * width * depth) * tiles
        terms["tile results"] += vectors / depth * parts
        if sides.far[OUT] and OUT in direct:
            terms["scattered stores"] += vectors / depth / min(3, ceil_div(length, sides.lanes))
        if way.has_panels:
            terms["panel vectors"] += vectors / width
            terms["panel columns"] += vectors / height * ceil_div(height, 24) / sides.lanes
        elif sides.far[A] and A in direct:
            terms["loads in place"] += vectors / width * ceil_div(width, widest)


def terms_of(sides: Sides, way: Way, is_alone: bool = True) -> Terms:
    """A step that is not alone runs within blocks, which share one start and one set of tables."""
    terms: Terms = defaultdict(float)
    box, counts = way.box, [ceil_div(extent, size) for extent, size in zip(sides.extents, way.box)]
    terms["boxes"], has_rounds = math.prod(counts), volume(counts, sides.summed) > 1
    terms["calls"] = 1 if is_alone else 0.1
    if way.loop != COPY and is_alone:  # Each shape of box has its own tables.
        shapes = 2 ** sum([extent % size > 0 for extent, size in zip(sides.extents, box)])
        groups = sides.summed, sides.rows, sides.columns, sides.batch
        terms["table entries"] = shapes * (
            100 + sum(volume(box, g) / (sides.lanes if set(g) & set(way.run) else 1) for g in groups)
        )
    walked = [mode for mode in walking_order(sides) if counts[mode] > 1]
    for t in (A, B, OUT) if sides.has_b else (A, OUT):
        tensor, touched = sides.tensors[t], float(sides.sizes[t])
        if t == OUT:
            touched *= (way.parts if way.staged[t] else volume(counts, sides.summed) ** 0.5) * (
                1 + sides.problem.scaling.reads_out
            )
        else:
            # A box stays in its buffer, or in the cache, while only modes that the tensor lacks change.
            stays = 0 if has_rounds else next((n for n, m in enumerate(walked) if tensor.strides[m]), len(walked))
            touched *= volume(counts, [mode for mode in walked[stays:] if not tensor.strides[mode]])
        _count_memory(terms, sides, way, t, touched)
        if way.staged[t]:
            row, others = way.buffer_order(sides, t)
            is_padded = volume(box, row) * sides.itemsize > LINE_BYTES
            _count_move(
                terms, sides, box, [sides.dense[t], row if is_padded else row + others], touched, tensor.itemsize
            )
            passes = sides.converts[t] + (t == OUT and bool(sides.problem.scaling))
            terms["converted vectors"] += touched / sides.lanes * passes
            if volume(box, sides.modes[t]) * sides.itemsize > CACHED_BYTES:
                terms["lines fetched again"] += touched * sides.itemsize / LINE_BYTES
    if way.loop != COPY:
        _count_loop(terms, sides, way, counts)
    elif not way.staged[A]:
        _count_move(terms, sides, box, [sides.dense[A], sides.dense[OUT]], sides.sizes[OUT], sides.itemsize)
    return terms


def walking_order(sides: Sides) -> list[int]:
    """Boxes follow the largest tensor through memory. Modes that it lacks change first, so it is fetched once."""
    leader = OUT if sides.problem.is_copy else sides.largest_first[0]
    every = sides.ordered(range(len(sides.extents)), [leader, *sides.largest_first])
    return sorted(
        every,
        key=lambda mode: (mode in sides.batch and mode not in sides.modes[leader][:1], mode in sides.modes[leader]),
    )
