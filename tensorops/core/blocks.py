"""The structure of a block-sparse tensor: how its axes are cut, which blocks exist, and where they lie."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import ShapeError
from .lazy import cached_property

Sections = tuple[tuple[int, ...], ...]
MOST_ELEMENTS = 2**62
_FEW_ROWS = 200


def numbers_of(coordinates: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """Number rows of coordinates, each below its count. Equal rows get equal numbers, and the order is lexical."""
    if math.prod(counts) < MOST_ELEMENTS:
        return coordinates @ np.array([math.prod(counts[axis + 1 :]) for axis in range(len(counts))], np.int64)
    return np.unique(coordinates, axis=0, return_inverse=True)[1].reshape(-1)


def shapes_of(coordinates: np.ndarray, sections: Sequence[Any]) -> np.ndarray:
    shapes = np.empty_like(coordinates)
    for axis, cuts in enumerate(sections):
        shapes[:, axis] = np.asarray(cuts, np.int64)[coordinates[:, axis]]
    return shapes


def volumes_of(shapes: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """The product of each row. NumPy's own is slow along a short axis, unless the rows are few."""
    if len(shapes) < _FEW_ROWS:
        return np.multiply.reduce(shapes, 1, dtype)
    volumes: np.ndarray = np.ones(len(shapes), dtype)
    for extents in shapes.T:
        volumes *= extents
    return volumes


@dataclass(frozen=True, eq=False)
class Structure:
    """Its arrays hold int64, and nobody writes to them."""

    sections: Sections
    blocks: np.ndarray  # a row of coordinates for each
    given_offsets: np.ndarray | None = None  # None if the blocks follow one another

    @cached_property
    def key(self) -> bytes:
        """Equal for equal structures, and quick to hash again."""
        head = [len(self.sections), len(self.blocks), *(n for cuts in self.sections for n in (len(cuts), *cuts))]
        offsets = b"" if self.is_packed else self.offsets.tobytes()
        return np.array(head, np.int64).tobytes() + self.blocks.tobytes() + offsets

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self.key == other.key

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self.sections, self.blocks, self.given_offsets)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.sections))

    @cached_property
    def shapes(self) -> np.ndarray:
        return shapes_of(self.blocks, self.sections)

    @cached_property
    def sizes(self) -> np.ndarray:
        return volumes_of(self.shapes)

    @cached_property
    def offsets(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes if self.given_offsets is None else self.given_offsets

    @cached_property
    def is_packed(self) -> bool:
        return self.given_offsets is None or bool((self.offsets == self.packed.offsets).all())

    @cached_property
    def packed(self) -> "Structure":
        return Structure(self.sections, self.blocks)

    @cached_property
    def length(self) -> int:
        """The elements that its data must have."""
        return int((self.offsets + self.sizes)[self.sizes > 0].max(initial=0))

    @cached_property
    def has_overlaps(self) -> bool:
        used = np.flatnonzero(self.sizes)
        order = used[self.offsets[used].argsort()]
        return bool((np.diff(self.offsets[order]) < self.sizes[order][:-1]).any())

    @cached_property
    def places(self) -> list[tuple[slice, tuple[int, ...]]]:
        """For each block: its stretch of the data, and its shape."""
        stretches = map(slice, self.offsets.tolist(), (self.offsets + self.sizes).tolist())
        return list(zip(stretches, map(tuple, self.shapes.tolist())))

    def show(self, number: int) -> str:
        return f"block {number}, at {tuple(self.blocks[number].tolist())},"


def checked_sections(sections: Any) -> Sections:
    try:
        checked = tuple([tuple(map(operator.index, cuts)) for cuts in sections])
    except TypeError:
        raise ShapeError(f"sections must have a list of whole numbers for each axis, not {sections!r:.80}") from None
    for axis, cuts in enumerate(checked):
        if min(cuts, default=0) < 0 or sum(cuts) >= MOST_ELEMENTS:
            raise ShapeError(f"the sections of axis {axis} must be from 0 up to 2^62 in all, not {list(cuts)!r:.80}")
    return checked


def whole_numbers(values: Any, name: str, row: tuple[int, ...]) -> np.ndarray:
    """A copy in int64, each of whose entries has the shape `row`."""
    wanted = f"a row of {row[0]} whole number(s), one for each axis," if row else "a whole number"
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = np.array(None)
    if array.shape == (0,):
        return np.zeros((0, *row), np.int64)
    if (array.dtype.kind not in "iu" and array.size) or not array.ndim or array.shape[1:] != row:
        raise ShapeError(f"{name} must have {wanted} for each block, not {values!r:.80}")
    return array.astype(np.int64, order="C")


def check(structure: Structure) -> None:
    blocks, counts = structure.blocks, [len(cuts) for cuts in structure.sections]
    for number, axis in np.argwhere((blocks < 0) | (blocks >= np.array(counts)))[:1]:
        raise ShapeError(f"{structure.show(number)} lies outside axis {axis}, which has {counts[axis]} section(s)")
    numbers = numbers_of(blocks, counts)
    order = numbers.argsort(kind="stable")
    for place in np.flatnonzero(np.diff(numbers[order]) == 0)[:1]:
        raise ShapeError(f"{structure.show(order[place + 1])} repeats block {order[place]} on every axis")
    if volumes_of(structure.shapes, float).sum() >= MOST_ELEMENTS:
        raise ShapeError("the blocks have more than 2^62 elements")
    if len(offsets := structure.offsets) != len(blocks):
        raise ShapeError(f"offsets has {len(offsets)} entries for {len(blocks)} block(s)")
    for number in np.flatnonzero((offsets < 0) | (offsets >= MOST_ELEMENTS))[:1]:
        raise ShapeError(f"{structure.show(number)} has the offset {offsets[number]}, which is not from 0 up to 2^62")
