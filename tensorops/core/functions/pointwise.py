"""The problem of a pointwise step: the same instructions at every point of a grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..lazy import cached_property
from ..problem import Problem
from ..units import ceil_div, round_up

# A tensor that is so many times smaller than the largest has no say in the shape of a box.
_NEGLIGIBLE = 16


class Instruction(NamedTuple):
    """Besides a graph's elementwise operations, there are these.

    load                     `detail` has an input's position, and an offset in elements
    number                   `detail` is its value
    add, subtract, multiply  each is rounded by itself, as in the user's library
    negative
    dot                      the sum of the products of each two reads
    """

    op: str
    dtype: str
    reads: tuple[int, ...] = ()  # earlier instructions
    detail: Any = None


def bits_of(number: complex, dtype: str) -> bytes:
    """As a number of that type, in 16 bytes."""
    return np.array(number, dtypes.to_numpy(dtype)).tobytes().ljust(16, b"\0")


@dataclass(frozen=True)
class Pointwise(Problem):
    """The extents are the grid's. Where the output lacks modes, it has one sum over them for each of some parts.

    The inputs are the different ways in which the grid walks through the task's tensors.
    """

    sources: tuple[int, ...] = ()  # for each input, the position of its tensor among the task's
    instructions: tuple[Instruction, ...] = ()
    stores: tuple[tuple[int, int], ...] = ()  # each has an offset in the output, and an instruction
    parts: int = 1  # each takes an equal share of the summed boxes, and their results follow one another
    spelling: str = ""  # of its numbers, since 0.0 equals -0.0

    @cached_property
    def offsets(self) -> list[list[int]]:
        """For each input and then the output, the offsets that one point touches, in order."""
        found: list[set[int]] = [set() for _ in self.inputs]
        for instruction in self.instructions:
            if instruction.op == "load":
                found[instruction.detail[0]].add(instruction.detail[1])
        return [*map(sorted, found), sorted(offset for offset, _ in self.stores)]

    @cached_property
    def nbytes(self) -> list[int]:
        """For each input and then the output."""
        return [self.size(tensor) * len(own) * tensor.itemsize for tensor, own in zip(self.tensors, self.offsets)]

    @cached_property
    def bytes_moved(self) -> int:
        largest: dict[int, int] = {}
        for source, nbytes in zip(self.sources, self.nbytes):
            largest[source] = max(largest.get(source, 0), nbytes)
        return sum(largest.values()) + self.nbytes[-1]

    @cached_property
    def flops(self) -> int:
        each = sum(len(own.reads) if own.op == "dot" else bool(own.reads) for own in self.instructions)
        return math.prod(self.extents) * (each + bool(self.summed))

    @cached_property
    def large(self) -> list[int]:
        """The tensors that matter for the speed of memory."""
        return [n for n, nbytes in enumerate(self.nbytes) if nbytes * _NEGLIGIBLE >= max(self.nbytes)]

    @cached_property
    def lane_order(self) -> list[int]:
        """The modes as neighbouring lanes or threads take them: as in the output, or in a sum's largest input."""
        leader = self.tensors[self.nbytes.index(max(self.nbytes))] if self.summed else self.output
        return list(dict.fromkeys([*leader.modes, *range(len(self.extents))]))

    def run(self, position: int, box: Sequence[int]) -> tuple[int, int | None]:
        """The bytes of a tensor that a box has in one stretch, and the mode that would make it longer."""
        tensor, elements = self.tensors[position], 1
        for mode in tensor.modes:
            elements = max(elements, min(abs(tensor.strides[mode]), elements * len(self.offsets[position])))
            elements *= box[mode]
            if box[mode] < self.extents[mode]:
                return elements * tensor.itemsize, mode
        return elements * tensor.itemsize, None

    def box(self, points: int, first_run: int = 1) -> tuple[int, ...]:
        """Grow a box to at most so many points, always along the shortest run of any large tensor.

        Runs along the first mode of the lanes count as `first_run` times shorter than they are.
        """
        box = [1] * len(self.extents)
        while 2 * math.prod(box) <= points:
            runs = [self.run(position, box) for position in self.large]
            wanted = [
                (length / (first_run if mode == self.lane_order[0] else 1), mode)
                for length, mode in runs
                if mode is not None
            ]
            wanted = wanted or [(0, mode) for mode, extent in enumerate(self.extents) if box[mode] < extent]
            if not wanted:
                break
            mode = min(wanted)[1]
            box[mode] = min(self.extents[mode], 2 * box[mode])
        return tuple(map(_evened, self.extents, box))

    def boxes(self, box: Sequence[int], modes: Sequence[int]) -> int:
        return math.prod([ceil_div(self.extents[mode], box[mode]) for mode in modes])


def _evened(extent: int, side: int) -> int:
    """A side that leaves less of the last box empty. A long one stays a multiple of 4, to keep whole sectors."""
    even = ceil_div(extent, ceil_div(extent, side))
    return min(side, round_up(even, 4)) if side >= 8 and extent % even else even
