"""One way to run a step, as plain data, and what follows from it."""

from itertools import compress, takewhile
from typing import NamedTuple

from ....core.units import ceil_div
from .sides import OUT, A, B, Sides, volume

# As native/loops/loops.h numbers them.
COPY, TILES, LANES, DOTS = range(4)
LINE_BYTES = 64
TILE_HEIGHT = 3  # in vectors
_NAMES = "boxes", "tiles", "lanes", "dots"


def vector_tensors(sides: Sides, loop: int) -> tuple[int, ...]:
    """Those that a loop reads or writes in vectors."""
    return {COPY: (A, OUT), TILES: (A, OUT), LANES: (A, B, OUT), DOTS: (A, B)[: 1 + sides.has_b]}[loop]


class Way(NamedTuple):
    loop: int
    is_swapped: bool  # the second input is a
    run: tuple[int, ...]  # the modes along which vectors lie, fastest first
    staged: tuple[bool, bool, bool]  # whether a, b and out pass through a buffer in the cache
    box: tuple[int, ...]
    vector_bytes: int
    has_panels: bool = False  # tiles read a from panels, as native/loops/panels.h describes
    parts: int = 1  # of the sum
    nanoseconds: float = 0.0  # on one thread

    @property
    def name(self) -> str:
        """Here a and b are the inputs in the problem's order, and c is the result."""
        letters = "bac" if self.is_swapped else "abc"
        packed = "".join(sorted(compress(letters, self.staged)))
        along = f" {'on panels of' if self.has_panels else 'along'} {letters[A]}" * (self.loop == TILES)
        return _NAMES[self.loop] + along + f", packing {packed}" * bool(packed)

    def buffer_order(self, sides: Sides, t: int) -> tuple[list[int], list[int]]:
        """The modes of a row of a tensor's buffer, and then its other modes; each fastest first."""
        own = sorted(sides.modes[t], key=lambda mode: mode in sides.batch)
        if t in vector_tensors(sides, self.loop):
            row = list(self.run)
        elif self.has_panels:
            row = [mode for mode in own if mode in sides.summed]
        else:
            row = list(takewhile(lambda mode: (mode in sides.summed) == (own[0] in sides.summed), own))
        return row, [mode for mode in own if mode not in row]

    def buffer_strides(self, sides: Sides, t: int) -> tuple[dict[int, int], int]:
        """Also gives its elements. Long rows take an odd number of lines, so that they fall on all sets of a cache."""
        row, others = self.buffer_order(sides, t)
        strides, step, line = {}, 1, max(1, LINE_BYTES // sides.itemsize)
        for mode in row:
            strides[mode], step = step, step * self.box[mode]
        if step > line and volume(self.box, others) > 1:
            lines = ceil_div(step, line)
            step = line * (lines | 1 if lines > 3 else lines)
        for mode in others:
            strides[mode], step = step, step * self.box[mode]
        return strides, step
