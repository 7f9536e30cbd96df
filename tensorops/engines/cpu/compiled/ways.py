"""The ways to run one step: which loop, along which modes its vectors lie, and which tensors pass through buffers."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....core import dtypes
from ....core.problem import Problem
from ....core.units import ceil_div
from ..prices import nanoseconds_of
from .boxes import Box
from .sides import CACHED_BYTES, OUT, A, B, Sides, volume
from .terms import terms_of
from .way import COPY, DOTS, LANES, TILE_HEIGHT, TILES, Way, vector_tensors

# A total in a register takes at most this many terms, or twice as many in `dots`. A part adds up at most as many such
# totals, or eight times as many in double precision. Together they stay under core.dtypes.longest_run.
_MOST_TERMS = 256
# Rows that are read side by side, where each is used once. The processor's prefetcher follows about this many.
_STREAMS = 16
# On a Zen 3, whose vectors have 32 bytes, tiles that stream 16 rows take twice as long as with this many.
_NARROW_STREAMS = 8
_COPY_BYTES, _LANES_BYTES, _LEAST_TILES_BYTES, _MOST_TILES_BYTES = 2**20, 2**15, 2**17, 3 * 2**20
_BUFFERED_BYTES, _PACKED_A_BYTES = 2**17, 3 * 2**17
# Panels repay their packing with this many columns, unless a fits in the first-level cache as it is.
_FEWEST_COLUMNS, _NEAREST_BYTES = 32, 2**15
_GOOD_NANOSECONDS_PER_BYTE = 0.085
# A sum is cut for the threads' sake until there are this many jobs. It must not depend on their actual number.
ENOUGH_JOBS, _LEAST_JOB_BYTES = 48, 2**18


def most_rounds(problem: Problem) -> int:
    """How many boxes of a sum may add to one total."""
    is_rounded = problem.reduce == "add" and dtypes.KIND[problem.dtype] in "fc"
    return _MOST_TERMS * dtypes.longest_run(problem.dtype) // dtypes.LONGEST_RUN if is_rounded else sys.maxsize


def _parts(sides: Sides, box: Sequence[int], is_alone: bool) -> int:
    """Into how many parts the sum is cut: for its digits, and so that a small result still gives threads work."""
    problem = sides.problem
    counts = [ceil_div(extent, size) for extent, size in zip(sides.extents, box)]
    rounds, read = volume(counts, sides.summed), sides.nbytes[A] + sides.nbytes[B]
    needed = ceil_div(rounds, most_rounds(problem))
    if not is_alone or (problem.scaling.reads_out and sides.nbytes[OUT] > _LEAST_JOB_BYTES):
        return needed
    wanted = min(ENOUGH_JOBS, read // _LEAST_JOB_BYTES) // volume(counts, problem.kept)
    # Adding up the parts must cost little beside reading the inputs, and beside the arithmetic.
    affordable = min(read // (16 * sides.sizes[OUT] * sides.itemsize), problem.volume(sides.summed) // 64)
    return max(needed, min(wanted, rounds, affordable))


def _copies(sides: Sides, room: float, run: list[int], direct: list[int]) -> Way:
    box, is_staged = Box(sides), not sides.problem.is_plain_copy
    box.fill(
        room * (_BUFFERED_BYTES if is_staged else _COPY_BYTES),
        (),
        {modes[0]: sides.lanes for modes in sides.modes if modes},
    )
    return Way(COPY, False, tuple(run), (is_staged, False, is_staged), tuple(box.sizes), sides.vector_bytes)


def _runs(sides: Sides, group: Sequence[int], tensors: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Modes of the group for vectors to lie along, each with those of the tensors that can then stay where they are."""
    able = [t for t in tensors if not sides.must_stage[t] and sides.run_within(group, [t])]
    alike = [[t for t in able if sides.dense[t][0] == sides.dense[leader][0]] for leader in able]
    is_settled = False  # Once some run fills its vectors, copying all the tensors cannot be better.
    for direct in map(list, dict.fromkeys(map(tuple, [*alike, *([t] for t in able)]))):
        run = sides.run_within(group, direct)
        length = sides.problem.volume(run)
        yield run, direct
        is_full = length >= 0.85 * sides.lanes * ceil_div(length, sides.lanes) or length == sides.problem.volume(group)
        if is_full and len(direct) == len(able):
            return
        is_settled |= is_full
    if not is_settled:
        leaders = sorted(
            (t for t in sides.largest_first if t in tensors), key=lambda t: not sides.run_within(group, [t])
        )
        yield sides.ordered(group, leaders), []


def _stages_b(sides: Sides) -> bool:
    """Tiles read single elements of b, from any strides. Only a b that would thrash the cache is copied."""
    if sides.must_stage[B] or not sides.modes[B]:
        return sides.must_stage[B]
    fastest, volume_of = sides.modes[B][0], sides.problem.volume
    if fastest in sides.batch:
        return volume_of(sides.run_within(sides.batch, [B])) * sides.itemsize > 16
    is_reused = volume_of(sides.rows) > 6 * sides.lanes and volume_of(sides.summed) > _STREAMS
    is_spread = volume_of(sides.summed) * volume_of(sides.columns) * sides.itemsize > CACHED_BYTES // 4
    return fastest not in sides.summed and is_reused and is_spread


def _tiles(sides: Sides, room: float, run: list[int], direct: list[int]) -> Way:
    height, width, depth = map(sides.problem.volume, (sides.rows, sides.columns, sides.summed))
    is_compact = height * depth * sides.itemsize <= CACHED_BYTES // 4
    has_panels = width >= _FEWEST_COLUMNS and depth > _STREAMS and height * depth * sides.itemsize > _NEAREST_BYTES
    room_bytes = room * min(
        max(_LEAST_TILES_BYTES, 24 * sides.itemsize * min(height, width, depth) ** 2), _MOST_TILES_BYTES
    )
    stages_b, tile_height = _stages_b(sides), TILE_HEIGHT * sides.lanes
    box, is_streamed = Box(sides), A in direct and not is_compact and width <= 4 and height > 4 * tile_height
    streams = _STREAMS if sides.vector_bytes > 32 else _NARROW_STREAMS
    box.take_terms(streams if is_streamed else _MOST_TERMS)
    rows = list(dict.fromkeys([*run, *sides.ordered(sides.rows, sides.largest_first)]))
    columns = sides.ordered(sides.columns, sides.largest_first)
    a_bytes = _PACKED_A_BYTES * (3 if has_panels else 1)  # Only one slab of panels need stay in the cache.
    tallest = max(tile_height, a_bytes // (volume(box.sizes, sides.summed) * sides.itemsize))
    multiples = ({run[0]: tile_height} if run else {}) | ({columns[0]: 8} if columns else {})
    wishes = [(rows, tile_height * (4 if has_panels else 1), tallest), (columns, 48, 2**20)]
    # A streamed a takes no room in the cache, and long rows suit the prefetcher.
    box.fill(room_bytes * (4 if is_streamed else 1), wishes, multiples)
    staged = A not in direct, stages_b, OUT not in direct
    return Way(TILES, sides.is_swapped, tuple(run), staged, tuple(box.sizes), sides.vector_bytes, has_panels)


def _lanes(sides: Sides, room: float, run: list[int], direct: list[int]) -> Way:
    box = Box(sides)
    box.take_terms(_STREAMS if direct else 4 * _STREAMS)
    rows, columns = (sides.ordered(group, sides.largest_first) for group in (sides.rows, sides.columns))
    box.fill(
        room * _LANES_BYTES * (4 if direct else 1),
        [(run, 4 * sides.lanes, 0), (rows, 4, 64), (columns, 4, 64)],
        {run[0]: sides.lanes},
    )
    staged = A not in direct, B not in direct, OUT not in direct
    return Way(LANES, False, tuple(run), staged, tuple(box.sizes), sides.vector_bytes)


def _dots(sides: Sides, room: float, run: list[int], direct: list[int]) -> Way:
    box, lanes = Box(sides), min(sides.lanes, sides.problem.volume(run))
    box.take_terms(_MOST_TERMS * lanes, run, sides.lanes)
    rows, columns = (sides.ordered(own, sides.largest_first) for own in (sides.rows, sides.columns))
    box.fill(room * _BUFFERED_BYTES, [(rows, 4, 64), (columns, 4, 64)], {})
    staged = A not in direct, sides.has_b and B not in direct, sides.must_stage[OUT]
    return Way(DOTS, False, tuple(run), staged, tuple(box.sizes), sides.vector_bytes)


def _loops_for(sides: Sides) -> list[tuple[int, bool]]:
    """The loops that are worth pricing, each with whether the inputs change places."""
    problem = sides.problem
    if problem.is_copy:
        return [(COPY, False)]
    narrowest = min(problem.volume(sides.rows), problem.volume(sides.columns))
    has_dots = bool(sides.shared) and narrowest <= 8
    wanted = {
        (DOTS, False): has_dots,
        (LANES, False): sides.batch and narrowest <= 32,
        (TILES, False): sides.rows or not (sides.batch or has_dots),
        (TILES, True): sides.has_b and any(problem.inputs[1].strides[mode] for mode in sides.columns),
    }
    return [loop for loop, is_wanted in wanted.items() if is_wanted]


class _Outline(NamedTuple):
    """A way before it has a box and a price, which take most of the time of a choice."""

    loop: int
    sides: Sides
    run: list[int]
    direct: list[int]  # the tensors whose vectors are read or written where they lie

    @property
    def moved_bytes(self) -> int:
        """Of the tensors that must pass through buffers for their vectors' sake."""
        return sum([self.sides.nbytes[t] for t in vector_tensors(self.sides, self.loop) if t not in self.direct])

    def priced(self, room: float = 1.0, is_alone: bool = True) -> Way:
        way = _WAY_OF[self.loop](self.sides, room, self.run, self.direct)
        way = way._replace(parts=_parts(self.sides, way.box, is_alone))
        return way._replace(nanoseconds=nanoseconds_of(terms_of(self.sides, way, is_alone)))


_WAY_OF = {COPY: _copies, TILES: _tiles, LANES: _lanes, DOTS: _dots}


def _outlines(problem: Problem, vector_bytes: int, far: Sequence[bool] = ()) -> Iterator[_Outline]:
    straight = Sides(problem, vector_bytes, False, far)
    for loop, is_swapped in _loops_for(straight):
        sides = Sides(problem, vector_bytes, True, far) if is_swapped else straight
        if loop == COPY:
            yield _Outline(loop, sides, list(sides.modes[OUT]), [A, OUT])
            continue
        group = {TILES: sides.rows, LANES: sides.batch, DOTS: sides.shared}[loop]
        for run, direct in _runs(sides, group, vector_tensors(sides, loop)):
            yield _Outline(loop, sides, run, direct)


def ranked(problem: Problem, vector_bytes: int, far: Sequence[bool] = (), room: float = 1.0) -> list[Way]:
    """Quickest first. `far` is given for a step within a block, which one thread runs. `room` scales the boxes."""
    found = [outline.priced(room, not far) for outline in _outlines(problem, vector_bytes, far)]
    return sorted(found, key=lambda way: way.nanoseconds)


def likely_quickest(problem: Problem, vector_bytes: int) -> Way:
    """For a call that waits. Ways that move less are priced first, and one near the speed of memory ends the search."""
    found = []
    for outline in sorted(_outlines(problem, vector_bytes), key=lambda outline: outline.moved_bytes):
        found.append(outline.priced())
        if not outline.moved_bytes and found[-1].nanoseconds < _GOOD_NANOSECONDS_PER_BYTE * sum(outline.sides.nbytes):
            break
    return min(found, key=lambda way: way.nanoseconds)


def widened(problem: Problem, way: Way, factor: int) -> Way:
    """Let the box grow with the extents, by up to `factor`, in the modes that it holds whole and no buffer has."""
    sides, box = Sides(problem, way.vector_bytes, way.is_swapped), list(way.box)
    fixed = {mode for t in (A, B, OUT) if way.staged[t] for mode in sides.modes[t]}
    for mode, extent in enumerate(problem.extents):
        has_room = mode not in sides.summed or factor * volume(box, sides.summed) <= _MOST_TERMS
        if box[mode] >= extent and mode not in fixed and has_room and not way.has_panels:
            box[mode] *= factor
    return way._replace(box=tuple(box))


def fits(problem: Problem, way: Way) -> bool:
    """Whether a way that was chosen for other extents gives each part of the sum some terms, and not too many."""
    rounds = math.prod([ceil_div(problem.extents[mode], way.box[mode]) for mode in problem.summed])
    return way.parts <= rounds and ceil_div(rounds, way.parts) <= most_rounds(problem)
