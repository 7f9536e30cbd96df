"""The size of a step's boxes: long runs in the large tensors, and much arithmetic for each element that is fetched."""

from collections.abc import Sequence
from typing import Any

from ....core.units import ceil_div, round_up
from .sides import OUT, A, B, Sides, volume
from .way import Way

_LEAST_RUN_BYTES, _LONGEST_RUN_BYTES = 128, 8192
# A tensor that is this many times smaller than the largest does not shape the boxes.
_NEGLIGIBLE = 16
_FEWEST_PANEL_COLUMNS = 36


class Box:
    """It starts as one element, and only grows."""

    def __init__(self, sides: Sides) -> None:
        self._sides, self._extents, self.sizes = sides, sides.extents, [1] * len(sides.extents)
        self._fixed: set[int] = set()

    def grow(self, modes: Sequence[int], wanted: int, multiple: int = 1) -> None:
        """Until these modes, in order, have about so many elements. A first mode that is cut gets a `multiple`."""
        length = 1
        for mode in modes:
            extent, size = self._extents[mode], wanted // length
            if size > self.sizes[mode] and mode not in self._fixed:
                size = round_up(ceil_div(extent, max(1, round(extent / size))), multiple if length == 1 else 1)
                self.sizes[mode] = max(self.sizes[mode], min(size, extent))
            length *= self.sizes[mode]
            if self.sizes[mode] < extent:
                break

    def take_terms(self, most: int, run: Sequence[int] = (), multiple: int = 1) -> None:
        """Settle the summed modes, on at most so many terms. Both inputs' fastest modes get a share."""
        sides = self._sides
        inputs = [t for t in sides.largest_first if t != OUT]
        firsts = [sides.run_within(sides.summed, [t]) for t in inputs if sides.far[t]]
        wishes = [(first, int(most**0.5)) for first in firsts[::-1]]
        for modes, wanted in [(run, multiple), *wishes, (run, most), (sides.ordered(sides.summed, inputs), most)]:
            length = 1
            for mode in modes:
                extent, room = self._extents[mode], most * self.sizes[mode] // volume(self.sizes, sides.summed)
                size = ceil_div(extent, ceil_div(extent, max(1, min(wanted // length, room))))
                if run and mode == run[0] and round_up(size, multiple) <= min(room, extent):
                    size = round_up(size, multiple)
                self.sizes[mode] = max(self.sizes[mode], size)
                length *= self.sizes[mode]
        self._fixed.update(sides.summed)

    def nbytes(self) -> int:
        sizes, modes = self.sizes, self._sides.modes
        return (volume(sizes, modes[A]) + volume(sizes, modes[B]) + volume(sizes, modes[OUT])) * self._sides.itemsize

    def fill(
        self, room_bytes: float, groups: Sequence[tuple[Sequence[int], int, int]], multiples: dict[int, int]
    ) -> None:
        """Double the runs and the groups by turns while the box fits. A group has a first and a greatest size."""
        sides = self._sides
        largest = sides.nbytes[sides.largest_first[0]]
        wishes = [
            (
                sides.modes[t],
                max(1, _LEAST_RUN_BYTES // (size := sides.tensors[t].itemsize)),
                _LONGEST_RUN_BYTES // size,
            )
            for t in sides.largest_first
            if sides.nbytes[t] * _NEGLIGIBLE >= largest
        ]
        wishes = [wish for wish in (*groups, *wishes) if wish[0]]
        last = [(sides.ordered(sides.problem.kept, sides.largest_first), 2, 2**30)] * bool(sides.problem.kept)
        is_first = True  # The first sizes are needed for speed, so they may overfill the room.
        for waiting in (wishes, last):
            while waiting:
                turn, waiting = waiting, list[Any]()
                for modes, wanted, most in turn:
                    before = self.sizes[:]
                    self.grow(modes, wanted, multiples.get(modes[0], 1))
                    if self.sizes != before and self.nbytes() > room_bytes * (4 if is_first else 1):
                        self.sizes = before
                    elif wanted < most and wanted < sides.problem.volume(modes):
                        waiting.append((modes, min(2 * max(wanted, sides.run_length(modes, self.sizes)), most), most))
                is_first = False


def shared_out(sides: Sides, way: Way, jobs: int) -> tuple[int, ...]:
    """Halve the kept modes until there are so many boxes. No sum changes its order, and so no bit changes."""
    sizes, extents, kept = list(way.box), sides.extents, sides.problem.kept
    first = way.run[0] if way.run else None

    def spare(mode: int) -> float:
        """Cutting a batch costs nothing, and cutting a tensor's fastest mode costs most."""
        is_fastest = any(modes[:1] == [mode] for modes in sides.modes) or mode == first
        if way.has_panels and mode in sides.columns:  # Each range of columns packs the panels again.
            return sizes[mode] / _FEWEST_PANEL_COLUMNS
        return sizes[mode] / (3 * sides.lanes if is_fastest else 1 if mode in sides.batch else 4)

    while volume([ceil_div(extent, size) for extent, size in zip(extents, sizes)], kept) < jobs:
        mode = max((mode for mode in kept if sizes[mode] > 1), key=spare, default=None)
        if mode is None or (mode == first and sizes[mode] <= sides.lanes):
            break
        sizes[mode] = round_up(ceil_div(sizes[mode], 2), sides.lanes if mode == first else 1)
    return tuple(sizes)
