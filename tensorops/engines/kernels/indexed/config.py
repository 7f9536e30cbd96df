"""All that the text of an indexed kernel depends on. No extent of an index, or of what it picks from, is among it."""

from typing import NamedTuple

from ....core.indexed.expression import Lookup
from ....core.indexed.nest import Known, Nest
from ....core.problem import Scaling

THREADS = 128
# A thread that adds the parts of a long segment takes so many elements.
PART_ELEMENTS = 4
# A pass over the entries holds so many 32-bit sums at most, and a block of its terms loads so many words ahead.
MOST_SUM_WORDS, MOST_LOADED_WORDS = 56, 64


class Side(NamedTuple):
    """How the kernel addresses one tensor."""

    dtype: str
    strides: tuple[tuple[int, int | None], ...]  # for each of its modes; None if the stride is an argument
    conj: bool = False
    bundle: int = 1  # so many neighbouring elements, along unrolled modes, are aligned for one load
    staged_at: int | None = None  # its first place in shared memory, if it is copied there


class Share(NamedTuple):
    """A thread's share of the work, as values.cuh names it."""

    lanes: int
    width: int
    repeats: int
    batch: int
    resident: int  # blocks on a multiprocessor, which limits the registers


class Config(NamedTuple):
    nest: Nest
    share: Share
    dtype: str
    scaling: Scaling
    inputs: tuple[Side, ...]
    indices: tuple[Side, ...]
    output: Side
    gathers: tuple[Lookup, ...]  # one for each of `indices`
    known: Known
    extents: tuple[int, ...]  # of the unrolled modes, and of the output's known ones; 0 for every other
    has_order: bool  # among its addresses, even if it does not use it
    has_wide_indices: bool
    staged_elements: int

    @property
    def sums_lanes(self) -> bool:
        return self.nest.lane is not None and self.nest.lane not in dict(self.output.strides)

    @property
    def digits(self) -> list[int]:
        """The modes whose extents are arguments."""
        nest = self.nest
        return list(dict.fromkeys(nest.rows + nest.key + nest.walked))

    @property
    def free_strides(self) -> list[tuple[int, int]]:
        """The tensor's number and the mode of each stride that is an argument."""
        sides = enumerate((*self.inputs, *self.indices, self.output))
        return [(number, mode) for number, side in sides for mode, stride in side.strides if stride is None]
