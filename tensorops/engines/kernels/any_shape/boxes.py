"""Cutting a step into boxes, and the words that tell boxes.cuh of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....core.formulas import reciprocal
from ....core.units import ceil_div, round_up

THREADS = 256
# Where each of the two overhanging modes, and the place in the source's order, lie in the kernel's packed word.
_OVERHANG_TAGS, _PLACE_TAG = (1, 1 << 12), 1 << 20
_SHORTEST_RUN = 32

# A mode's extent, and its strides in two inputs and in the result.
Column = tuple[int, int, int, int]


class Walk(NamedTuple):
    layout: str
    words: list[int]
    boxes: int


def _box(extents: Sequence[int], read_order: Sequence[int], capacity: int) -> list[int]:
    """How much of each mode a box takes: long runs in both orders, and at most two modes in part."""
    taken, write_order = [1] * len(extents), range(len(extents))
    for order in (read_order, write_order):
        room = _SHORTEST_RUN
        for mode in order:
            taken[mode] = max(taken[mode], min(extents[mode], room))
            if extents[mode] > room:
                break
            room //= extents[mode]
    volume = math.prod(taken)
    for order in (write_order, read_order):
        for mode in order:
            others = volume // taken[mode]
            taken[mode] = min(extents[mode], capacity // others)
            if _SHORTEST_RUN < taken[mode] < extents[mode]:  # Whole sectors, and boxes of about one size.
                even = ceil_div(extents[mode], ceil_div(extents[mode], taken[mode] // 8 * 8))
                taken[mode] = round_up(even, 8)
            volume = others * taken[mode]
            if taken[mode] < extents[mode]:
                break
    return taken


def walk(columns: Sequence[Column], leader: int, items: int, reads_in_order: bool) -> Walk:
    """`columns` are in the result's order, fastest first. A box has long runs in that order and in input `leader`'s.

    A thread takes so many `items` of a box. No tensor may reach past 2**31 elements.
    """
    extents = [column[0] for column in columns]
    # A mode along which the input repeats itself is read last.
    read_order = sorted(range(len(columns)), key=lambda mode: abs(columns[mode][1 + leader]) or 2**31)
    taken = _box(extents, read_order, THREADS * items)
    in_part = sorted((m for m in read_order if 1 < taken[m] < extents[m]), key=taken.__getitem__, reverse=True)
    overhang = dict(zip(in_part, _OVERHANG_TAGS[: len(in_part)], strict=True))

    grid, boxes, last_places = [], 1, 0
    for mode, ((extent, *strides), length) in enumerate(zip(columns, taken)):
        if length < extent:
            count, tag = ceil_div(extent, length), overhang.get(mode, 0)
            grid.append((count, *reciprocal(count), *[stride * length for stride in strides], (-extent % length) * tag))
            boxes, last_places = boxes * count, last_places + (length - 1) * tag
    digits, volume = {}, 1
    for mode in read_order:
        if taken[mode] > 1:
            tag = overhang.get(mode, 0) + volume * _PLACE_TAG
            digits[mode] = (taken[mode], *reciprocal(taken[mode]), *columns[mode][1:], tag)
            volume *= taken[mode]
    every = [*grid, *map(digits.__getitem__, sorted(digits)), *(digits.values() if reads_in_order else ())]
    words = [volume, boxes, last_places, len(digits), len(grid), *[word for digit in every for word in digit]]
    return Walk("5I" + "3I3iI" * len(every), words, boxes)
