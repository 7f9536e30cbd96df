"""Where the elements of an array lie in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from . import dtypes

# No engine's accesses are wider, so larger alignments would only multiply a plan's bindings.
FULL_ALIGNMENT = 16


def dense_strides(shape: Sequence[int], fastest_first: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in fastest_first:
        strides[axis] = unit
        unit *= max(shape[axis], 1)
    return tuple(strides)


def axis_order(rank: int, order: str) -> range:
    """The axes of a C- or F-ordered array, fastest first."""
    return range(rank) if order == "F" else range(rank - 1, -1, -1)


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The range [low, high) of offsets that an array touches, from its first element."""
    if 0 in shape:
        return 0, 0
    steps = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    return sum(s for s in steps if s < 0), sum(s for s in steps if s > 0) + itemsize


class Layout(NamedTuple):
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str
    alignment: int = FULL_ALIGNMENT
    conj: bool = False
    negated: bool = False
    swapped: bool = False

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: str, fastest_first: Sequence[int] | None = None) -> "Layout":
        order = axis_order(len(shape), "C") if fastest_first is None else fastest_first
        return cls(tuple(shape), dense_strides(shape, order, dtypes.ITEMSIZE[dtype]), dtype)

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZE[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride // self.itemsize for stride in self.byte_strides)

    @property
    def reach(self) -> tuple[int, int]:
        return reach(self.shape, self.byte_strides, self.itemsize)

    @property
    def fastest_first(self) -> list[int]:
        return sorted(axis_order(len(self.shape), "C"), key=lambda axis: abs(self.byte_strides[axis]))

    @property
    def is_regular(self) -> bool:
        """Whether elements can be addressed as values of their type."""
        strides = (stride for extent, stride in zip(self.shape, self.byte_strides) if extent > 1)
        whole = all(stride % self.itemsize == 0 for stride in strides)
        return whole and not self.swapped and self.alignment >= min(self.itemsize, FULL_ALIGNMENT)

    @property
    def may_self_overlap(self) -> bool:
        covered = self.itemsize
        for axis in self.fastest_first:
            extent, stride = self.shape[axis], abs(self.byte_strides[axis])
            if extent > 1 and stride < covered:
                return 0 not in self.shape
            covered += (extent - 1) * stride
        return False

    def compacted(self) -> "Layout":
        """A fresh array of native byte order with no gaps, whose axes lie in the same order."""
        return Layout.dense(self.shape, self.dtype, self.fastest_first)._replace(conj=self.conj, negated=self.negated)
