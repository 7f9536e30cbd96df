"""Which statements one pointwise step computes on the way to its own, and on which grid.

The step's statement is its root. An axis of the root is in the grid, or it is unrolled: one point then computes all its
indices, and whatever they share is computed once. A place is where a point reads a statement: a window over the grid.
"""

import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...core import dtypes
from ...core.functions.graph import Statement
from ...core.functions.windows import Window
from .prices import LONGEST_UNROLLED_SUM, Prices, footprint_bytes
from .sorting import is_pointwise, is_reduction

# These bound a kernel's arguments, the time to compile it, and its registers.
_MOST_TENSORS, _MOST_READS, _MOST_HELD_BYTES = 32, 4000, 512
# A kernel with more ways through its tensors takes over half a second to compile. Two compile side by side.
# A step stops only at a statement that is deeper than one term of a sum, so that the next has enough to do.
_MOST_STRIDES, _DEPTH_OF_A_TERM = 48, 12
# A GPU's block holds what its points load in shared memory.
_MOST_STAGED_BYTES = 720
# A grid with fewer points would leave lanes idle, on a GPU and on the CPU.
_FEWEST_POINTS = {True: 2**14, False: 2**6}
_MOST_ROUNDS = 3

Places = dict[Window, None]


class Fused(NamedTuple):
    root: Statement
    loops: Window  # over the root's elements, or over a reduction's terms; some axes may be cut in two
    unrolled: tuple[int, ...]  # axes of `loops`
    inside: dict[Statement, Places]  # the root too
    loaded: dict[Statement, Places]
    seconds: float  # less what the statements inside would take by themselves


class _NeedsCut(Exception):
    def __init__(self, axis: int, faster: int) -> None:
        self.axis, self.faster = axis, faster


def places_in(loops: Window, unrolled: Sequence[int]) -> list[Window]:
    """The places that one point computes."""
    grid = loops.permuted([axis for axis in range(len(loops.shape)) if axis not in unrolled])
    return [grid._replace(offset=grid.offset + offset) for offset in _offsets(loops.permuted(unrolled))]


def _offsets(window: Window) -> list[int]:
    steps = ([n * stride for n in range(extent)] for extent, stride in zip(window.shape, window.strides))
    return list(map(sum, itertools.product(*steps)))


def reads_at(statement: Statement, place: Window) -> list[list[Window]] | None:
    """For each view: its places, one for each term of an unrolled sum. None if no strides can say them."""
    rank, found = len(statement.extents if is_reduction(statement) else statement.shape), []
    for _, window in statement.views:
        kept = window.permuted(range(rank))
        if not (first := place.through(kept)):
            if cut := place.cut_for(kept):
                raise _NeedsCut(*cut)
            return None
        summed = window.permuted(range(rank, len(window.shape)))
        found.append([Window(first.shape, first.strides, first.offset + offset) for offset in _offsets(summed)])
    return found


class Fuser:
    """It is asked for the steps from the last to the first, and `stored` grows by what each loads."""

    def __init__(
        self, statements: Sequence[Statement], stored: Collection[Statement], prices: Prices, most_temporaries: int
    ) -> None:
        """One step reads at most so many large intermediates, since they must all be in memory at once."""
        self._stored, self._prices, self._most_temporaries = stored, prices, most_temporaries
        self._readers: dict[Statement, list[Statement]] = {statement: [] for statement in statements}
        self._ranks = _depth_first(statements)
        self._depths: dict[Statement, int] = {}
        self._needs_memory: dict[Statement, bool] = {}
        for statement in statements:
            for source, _ in statement.views:
                self._readers[source].append(statement)
            self._depths[statement] = 1 + max((self._depths[source] for source, _ in statement.views), default=0)
            sources = (self._needs_memory[source] for source, _ in statement.views)
            self._needs_memory[statement] = any(sources) if is_pointwise(statement) else bool(statement.views)

    def alone(self, root: Statement) -> Fused:
        """A step that loads all that its root reads, but for numbers."""
        loops = Window.dense(root.shape)
        inside, loaded = {root: {loops: None}}, dict[Statement, Places]()
        for source, window in root.views:
            (inside if source.op == "number" else loaded).setdefault(source, {})[window] = None
        return Fused(root, loops, (), inside, loaded, 0.0)

    def fuse(self, root: Statement) -> Fused:
        loops = Window.dense(root.extents if is_reduction(root) else root.shape)
        while True:
            try:
                best = last = self._grown(root, loops, ())
                break
            except _NeedsCut as needed:
                loops = loops.cut(needed.axis, needed.faster)
        for _ in range(0 if is_reduction(root) else _MOST_ROUNDS):
            if (unrolled := self._more_unrolled(last)) == last.unrolled:
                break
            try:
                last = self._grown(root, loops, unrolled)
            except _NeedsCut:
                break
            best = last if last.seconds < best.seconds else best
        return best

    def _more_unrolled(self, fused: Fused) -> tuple[int, ...]:
        """Add the short axes along which something large is read again and again."""
        root, loops, unrolled = fused[:3]
        grid = [axis for axis in range(len(loops.shape)) if axis not in unrolled]
        points, fewest = math.prod(loops.shape[axis] for axis in grid), _FEWEST_POINTS[self._prices.target.is_gpu]
        held_bytes = len(fused.inside[root]) * root.nbytes // root.size
        for statement, places in (*fused.inside.items(), *fused.loaded.items()):
            for place in places if statement.size * LONGEST_UNROLLED_SUM**2 >= root.size else ():
                for axis, extent, stride in zip(grid, place.shape, place.strides):
                    fits = held_bytes * extent <= _MOST_HELD_BYTES and points >= extent * fewest
                    if not stride and axis not in unrolled and 1 < extent <= LONGEST_UNROLLED_SUM and fits:
                        unrolled, points, held_bytes = (*unrolled, axis), points // extent, held_bytes * extent
        return tuple(sorted(unrolled))

    def _grown(self, root: Statement, loops: Window, unrolled: tuple[int, ...]) -> Fused:
        """Take statements in from the root backwards, each once all its readers have been decided."""
        prices, first = self._prices, places_in(loops, unrolled)
        points, reads, seconds = first[0].size, 0, 0.0
        inside: dict[Statement, Places] = {}
        wanted: dict[Statement, Places] = {root: dict.fromkeys(first)}
        waiting = [(0, root)]
        while waiting:
            statement = heapq.heappop(waiting)[1]
            places = wanted[statement]
            count = len(places) * sum(window.size // statement.size for _, window in statement.views)
            is_deep = self._depths[statement] > _DEPTH_OF_A_TERM
            is_full = reads + count > _MOST_READS or (is_deep and self._has_many_strides(wanted))
            if statement is not root and (is_full or not self._takes_in(statement, inside, wanted)):
                continue
            found = [reads_at(statement, place) for place in places]
            if None in found:
                continue
            inside[statement] = wanted.pop(statement)
            reads += 0 if is_reduction(statement) else count
            seconds += (len(places) * points - statement.size) * prices.evaluation(statement) * (statement is not root)
            seconds -= prices.launch + prices.traffic(statement.nbytes) + self._loading(statement, statement.size, 1)
            for own in filter(None, found):
                for (source, _), source_places in zip(statement.views, own):
                    if source not in wanted:
                        heapq.heappush(waiting, (-self._ranks[source], source))
                    wanted.setdefault(source, {}).update(dict.fromkeys(source_places))
        seconds += sum(self._load_seconds(statement, places) for statement, places in wanted.items())
        loaded_bytes = sum(dtypes.ITEMSIZE[s.dtype] * len(own) for s, own in wanted.items() if s.size >= points)
        is_too_large = reads > _MOST_READS or (prices.target.is_gpu and loaded_bytes > _MOST_STAGED_BYTES)
        seconds += math.inf if unrolled and is_too_large else 0
        return Fused(root, loops, unrolled, inside, wanted, seconds)

    def _has_many_strides(self, wanted: Mapping[Statement, Places]) -> bool:
        strides = ({place.strides for place in places} for places in wanted.values())
        return self._prices.target.is_gpu and sum(map(len, strides)) > _MOST_STRIDES

    def _loading(self, statement: Statement, evaluations: int, walks: int) -> float:
        """The loads of a statement's views, if it is evaluated so often along so many walks through it."""
        prices, seconds = self._prices, 0.0
        for view in statement.views:
            if view.source.op != "number":
                loads = evaluations * (view.window.size // statement.size)
                passes = walks * prices.traffic(footprint_bytes(view))
                seconds += loads * dtypes.ITEMSIZE[view.dtype] * prices.load_byte + passes
        return seconds

    def _load_seconds(self, statement: Statement, places: Places) -> float:
        loaded_bytes = sum(place.size for place in places if any(place.strides)) * dtypes.ITEMSIZE[statement.dtype]
        return loaded_bytes * self._prices.load_byte + _walks(places) * self._prices.traffic(statement.nbytes)

    def _takes_in(
        self, statement: Statement, inside: Collection[Statement], wanted: Mapping[Statement, Places]
    ) -> bool:
        if statement.op == "number":
            return True
        if not is_pointwise(statement) or is_reduction(statement) or statement in self._stored:
            return False
        prices, places, root = self._prices, wanted[statement], next(iter(inside))
        read_bytes = sum(map(footprint_bytes, statement.views))
        if statement.is_constant and not root.is_constant and statement.nbytes <= read_bytes:
            return False  # It is computed once for all calls.
        held_bytes = len(places) * dtypes.ITEMSIZE[statement.dtype]
        if held_bytes > 2 * _MOST_HELD_BYTES or not self._has_room(statement, root, wanted):
            return False
        evaluations = sum(place.size for place in places)
        again = max(0, evaluations - statement.size) * prices.evaluation(statement)
        taken_in = again + self._loading(statement, evaluations, _walks(places))
        loaded = self._load_seconds(statement, places)
        alone = prices.launch + prices.traffic(statement.nbytes) + self._loading(statement, statement.size, 1)
        if all(reader in inside for reader in self._readers[statement]):
            # Unrolled axes share the loads that this counts one by one.
            return evaluations <= statement.size or taken_in <= loaded + alone
        # Other steps would compute it again, so it must be cheap all the way down.
        is_shallow = all(not self._needs_memory[s] or s in self._stored for s, _ in statement.views)
        computed = taken_in + statement.size * prices.evaluation(statement)
        share = alone / len(self._readers[statement]) / 2
        return (is_shallow or len(statement.views) == 1) and computed <= loaded + share

    def _has_room(self, statement: Statement, root: Statement, wanted: Collection[Statement]) -> bool:
        def temporaries(statements: Collection[Statement]) -> Iterator[Statement]:
            return (s for s in statements if self._needs_memory[s] and 4 * s.size >= root.size)

        after = {*wanted, *(source for source, _ in statement.views)} - {statement}
        most = max(self._most_temporaries, len(list(temporaries(wanted))))
        return len(after) <= max(_MOST_TENSORS, len(wanted)) and len(list(temporaries(after))) <= most


def _depth_first(statements: Sequence[Statement]) -> dict[Statement, int]:
    """An order in which each term of a long sum comes just before its addition, so a step can stop between two."""
    ranks: dict[Statement, int] = {}
    waiting = list(statements)
    while waiting:
        if missing := [source for source, _ in reversed(waiting[-1].views) if source not in ranks]:
            waiting += missing
        else:
            ranks.setdefault(waiting.pop(), len(ranks))
    return ranks


def _walks(places: Places) -> int:
    """Count the different orders in which the places walk through a statement. Each is a pass over memory."""
    return len({tuple(axis for axis in place.slowest_first if place.strides[axis]) for place in places})
