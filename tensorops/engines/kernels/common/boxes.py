"""Boxes of a problem's index space, and how a block's threads move a box of one tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .... import caches
from ....core.layout import FULL_ALIGNMENT
from ....core.problem import Access, Problem
from ....core.units import ceil_div, round_up

# A box has a size for every mode of the problem. A size may exceed the mode's extent.
Box = tuple[int, ...]
SECTOR_BYTES = 32


@caches.bounded(4096)
def fitted(extent: int, wanted: int, multiple: int) -> int:
    """A size near `wanted` that cuts `extent` with little overhang."""
    sizes = range(
        round_up(ceil_div(3 * wanted, 4), multiple), max(3 * wanted // 2, multiple) + 1, max(multiple, wanted // 16)
    )
    return min(
        sizes or [multiple], key=lambda size: round_up(extent, size) / extent + 0.12 * abs(math.log2(size / wanted))
    )


class Digit(NamedTuple):
    """One digit of a mixed-radix index. It takes `extent` values, and each moves `unit` places along a mode."""

    mode: int
    extent: int
    unit: int


class Run(NamedTuple):
    """The longest stretch of a box that lies without gaps in a tensor's memory."""

    modes: tuple[int, ...]
    length: int
    aligned_bytes: int  # every run's start and length are multiples of this, up to a sector


def run_of(extents: Sequence[int], box: Box, tensor: Access, modes: Sequence[int]) -> Run:
    """Find the run of a box in a tensor. `modes` are the tensor's modes, fastest first."""
    length, count, divisor, strides = 1, 0, 0, tensor.strides
    for mode in modes:
        if strides[mode] != length:
            break
        count += 1
        if box[mode] != extents[mode]:
            divisor = length * extents[mode]
            length *= box[mode]
            break
        length *= box[mode]
    divisor = math.gcd(divisor, length, *[strides[mode] for mode in modes[count:]])
    # Alignment is only recorded up to 16 bytes, and a tensor that has that much nearly always starts on a sector.
    base = tensor.alignment if tensor.alignment < FULL_ALIGNMENT else SECTOR_BYTES
    return Run(tuple(modes[:count]), length, math.gcd(divisor * tensor.itemsize, base))


def vector_of(run: Run, itemsize: int) -> int:
    return max(1, min(run.aligned_bytes, FULL_ALIGNMENT) // itemsize)


class Axis(NamedTuple):
    """Modes of a box that follow one another in the tensor, so that threads can walk them as one."""

    length: int
    stride: int
    far: tuple[tuple[int, int], ...]  # its digits on the other side of the copy
    last_mode: int  # the only one of the axis's modes that can overhang the tensor
    step: int = 1  # how many elements one thread takes in a pass
    lanes: int = 1

    @property
    def passes(self) -> int:
        return ceil_div(self.length, self.step * self.lanes)


class Mover(NamedTuple):
    """How a block's threads share the copying of one tensor's box. box.cuh carries it out."""

    axes: tuple[Axis, ...]
    vector: int

    @property
    def lanes(self) -> int:
        return math.prod([axis.lanes for axis in self.axes])

    @property
    def passes(self) -> int:
        return math.prod([axis.passes for axis in self.axes])

    @property
    def instructions(self) -> int:
        """How many copy instructions all warps issue together."""
        return ceil_div(self.lanes, 32) * self.passes

    def splits_sectors(self, itemsize: int) -> bool:
        """Whether padding shifts short runs off their sectors. Through L1, an H200 copies those 25% quicker."""
        is_shifted = any(axis.far[0][1] * itemsize % SECTOR_BYTES for axis in self.axes[1:])
        return is_shifted and self.axes[0].length * itemsize <= 256

    def far_offsets(self, lanes: Sequence[int]) -> list[int]:
        """The offsets at which these lanes start, on the other side of the copy."""
        offsets = []
        for lane in lanes:
            offset = 0
            for axis in self.axes:
                lane, position = divmod(lane, axis.lanes)
                position *= axis.step
                for extent, stride in axis.far:
                    position, index = divmod(position, extent)
                    offset += index * stride
            offsets.append(offset)
        return offsets


def mover(problem: Problem, tensor: Access, box: Box, far: Mapping[int, int], vector: int, threads: int) -> Mover:
    """Share a box among threads in the tensor's memory order. `far` has the strides on the other side of the copy."""
    axes: list[Axis] = []
    for mode in tensor.modes:
        size, stride, far_stride = box[mode], tensor.strides[mode], far.get(mode, 0)
        if size == 1:
            continue
        last = axes[-1] if axes else None
        if last and box[last.last_mode] == problem.extents[last.last_mode] and stride == last.stride * last.length:
            if len(last.far) == 1 and far_stride == last.far[0][1] * last.length:
                axes[-1] = Axis(last.length * size, last.stride, ((last.length * size, last.far[0][1]),), mode)
                continue
            if len(axes) == 1 and last.length % vector:  # A vector spans modes, and is gathered on the far side.
                axes[-1] = Axis(last.length * size, last.stride, (*last.far, (size, far_stride)), mode)
                continue
        axes.append(Axis(size, stride, ((size, far_stride),), mode))
    for position, axis in enumerate(axes):
        step = vector if position == 0 else 1
        lanes = ceil_div(axis.length // step, ceil_div(axis.length // step, threads))
        axes[position] = Axis(*axis[:4], step, lanes)
        threads //= lanes
    return Mover(tuple(axes), vector)


def box_counts(problem: Problem, box: Box) -> list[int]:
    return [ceil_div(extent, size) for extent, size in zip(problem.extents, box)]


def ragged_modes(problem: Problem, box: Box) -> list[int]:
    """The modes along which the last box overhangs the problem."""
    return [mode for mode, (extent, size) in enumerate(zip(problem.extents, box)) if extent % size]


def volume(box: Box, modes: Sequence[int] | frozenset[int]) -> int:
    return math.prod([box[mode] for mode in modes])


def describe(box: Box) -> str:
    return "x".join(map(str, box)) or "1"
