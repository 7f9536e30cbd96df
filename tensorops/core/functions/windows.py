"""Windows: strided selections from a run of elements. Every transpose, slice, diagonal and broadcast is one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..layout import axis_order, dense_strides, reach


class Window(NamedTuple):
    """Strides and the offset count elements. An axis of extent 1 has stride 0, so that equal windows compare equal."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Window":
        return cls(tuple(shape), tuple([stride if extent > 1 else 0 for extent, stride in zip(shape, strides)]), offset)

    @classmethod
    def dense(cls, shape: Sequence[int], fastest_first: Sequence[int] | None = None) -> "Window":
        order = axis_order(len(shape), "C") if fastest_first is None else fastest_first
        return cls.of(shape, dense_strides(shape, order))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def footprint(self) -> int:
        """The size without the axes that only repeat elements."""
        return math.prod([extent for extent, stride in zip(self.shape, self.strides) if stride])

    @property
    def reach(self) -> tuple[int, int]:
        """The range [low, high) of the elements that it touches."""
        low, high = reach(self.shape, self.strides, 1)
        return self.offset + low, self.offset + high

    @property
    def slowest_first(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def permuted(self, axes: Sequence[int]) -> "Window":
        """Axes that are not listed stay at their first index."""
        return Window(tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes]), self.offset)

    def broadcast_to(self, shape: Sequence[int]) -> "Window":
        return Window(tuple(shape), (0,) * (len(shape) - len(self.shape)) + self.strides, self.offset)

    def spread(self, modes: Sequence[int], extents: Sequence[int]) -> "Window":
        """Over a space of modes, of which each axis is one. Axes with the same mode make a diagonal."""
        strides = [0] * len(extents)
        for mode, stride in zip(modes, self.strides):
            strides[mode] += stride
        return Window(tuple(extents), tuple(strides), self.offset)

    def merged(self) -> "Window":
        """The same elements in the same order, on as few axes as possible."""
        shape: list[int] = []
        strides: list[int] = []
        for extent, stride in zip(self.shape, self.strides):
            if shape and strides[-1] == extent * stride and extent > 1:
                shape[-1] *= extent
                strides[-1] = stride
            elif extent > 1:
                shape.append(extent)
                strides.append(stride)
        return Window(tuple(shape), tuple(strides), self.offset)

    def reshaped(self, shape: Sequence[int]) -> "Window | None":
        """None if that needs a copy."""
        return self if tuple(shape) == self.shape else Window.dense(shape).through(self)

    def is_in_c_order(self) -> bool:
        return self.merged().strides in ((), (1,))

    def covers(self, size: int) -> bool:
        """Whether it shows each of so many elements just once."""
        return self.size == size and not self.offset and self.permuted(self.slowest_first).is_in_c_order()

    def through(self, inner: "Window") -> "Window | None":
        """This window counts the elements that `inner` shows, in C order. Give it in terms of what `inner` counts.

        None if no strides can say that.
        """
        inner = inner.merged()
        if len(inner.shape) < 2:
            unit = inner.strides[0] if inner.shape else 0
            return Window(self.shape, tuple([s * unit for s in self.strides]), inner.offset + self.offset * unit)
        start = _coordinates(self.offset, inner.shape)
        lowest, highest, strides = list(start), list(start), []
        for extent, stride in zip(self.shape, self.strides):
            total = 0
            for axis, place in enumerate(_coordinates(self.offset + stride, inner.shape) if stride else ()):
                step = place - start[axis]
                total += step * inner.strides[axis]
                (highest if step > 0 else lowest)[axis] += step * (extent - 1)
            strides.append(total)
        if min(lowest) < 0 or any(high >= extent for high, extent in zip(highest, inner.shape)):
            return None
        return Window(self.shape, tuple(strides), inner.offset + sum([p * s for p, s in zip(start, inner.strides)]))

    def cut_for(self, inner: "Window") -> tuple[int, int] | None:
        """An axis that runs across two of `inner`'s, and the extent of its faster part. A cut there helps `through`."""
        for boundary in Window.dense(inner.merged().shape).strides:
            for axis, (extent, stride) in enumerate(zip(self.shape, self.strides)):
                if 0 < stride < boundary < stride * extent and not (boundary % stride or stride * extent % boundary):
                    return axis, boundary // stride
        return None

    def cut(self, axis: int, faster: int) -> "Window":
        """With that axis as two."""
        shape = *self.shape[:axis], self.shape[axis] // faster, faster, *self.shape[axis + 1 :]
        return Window(shape, (*self.strides[:axis], self.strides[axis] * faster, *self.strides[axis:]), self.offset)


def _coordinates(position: int, shape: Sequence[int]) -> list[int]:
    coordinates = [0] * len(shape)
    for axis in range(len(shape) - 1, -1, -1):
        position, coordinates[axis] = divmod(position, shape[axis])
    return coordinates
