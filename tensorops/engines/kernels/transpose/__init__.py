"""The transposing kernel, which takes its shape at run time. Recipes use it; `permute` is its specialised kin."""

import struct
from collections.abc import Sequence
from functools import cache

from .... import caches
from ..common import printing
from ..common.spec import OUTPUT, KernelSpec

_THREADS, _BLOCKS_PER_PROCESSOR = 256, 3
_MOST_ITEMS, _WIDEST_ITEM = 2048, 16
_SHARED_BYTES = _MOST_ITEMS * 8 * 33 // 32
# Where each of the two overhanging modes, and the place in shared memory, lie in the kernel's packed word.
_OVERHANG_TAGS, _PLACE_TAG = (1, 1 << 12), 1 << 20
_CONJUGATING = {8: (1 << 63, 1 << 63), 16: (0, 1 << 63)}

# A mode's extent, and its strides in the source and in the target.
Column = tuple[int, int, int]


@cache
def source() -> str:
    return printing.header("common/hardware") + printing.header("transpose/transpose")


@caches.bounded(4096)
def _divisor(extent: int) -> tuple[int, int, int]:
    shift = (extent - 1).bit_length()
    return extent, (2**32 * (2**shift - extent) // extent + 1) % 2**32, shift


def _widened(columns: Sequence[Column], itemsize: int, alignment: int) -> tuple[Sequence[Column], int]:
    """If both tensors run along one mode, several of its elements move as one item."""
    extent, *unit = columns[0]
    if unit != [1, 1]:
        return columns, itemsize
    bits = extent | min(alignment, _WIDEST_ITEM) // itemsize
    for _, source_stride, target_stride in columns[1:]:
        bits |= source_stride | target_stride
    width = bits & -bits
    return [(extent // width, 1, 1), *((n, a // width, b // width) for n, a, b in columns[1:])], itemsize * width


def _box(extents: Sequence[int], read_order: Sequence[int], capacity: int) -> list[int]:
    """How much of each mode a box takes: long runs in both tensors, and at most two modes in part."""
    taken, write_order = [1] * len(extents), range(len(extents))
    for order, room in ((read_order, 32), (write_order, 32)):
        for mode in order:
            taken[mode] = max(taken[mode], min(extents[mode], room))
            if extents[mode] > room:
                break
            room //= extents[mode]
    volume = 1
    for length in taken:
        volume *= length
    for order in (write_order, read_order):
        for mode in order:
            others = volume // taken[mode]
            taken[mode] = min(extents[mode], capacity // others)
            if 32 < taken[mode] < extents[mode]:  # Whole sectors, and boxes of about one size.
                even = -(-extents[mode] // -(-extents[mode] // taken[mode]))
                taken[mode] = min(taken[mode] // 8 * 8, -(-even // 8) * 8)
            volume = others * taken[mode]
            if taken[mode] < extents[mode]:
                break
    return taken


def spec(columns: Sequence[Column], itemsize: int, alignment: int, conj: bool, processors: int) -> KernelSpec:
    """`columns` are in the target's order, fastest first. Neither tensor may reach past 2**31 elements."""
    flips = _CONJUGATING[itemsize] if conj else (0, 0)
    columns, itemsize = _widened(columns or [(1, 1, 1)], itemsize, alignment)
    extents = [column[0] for column in columns]
    # A mode along which the source repeats itself is read last.
    read_order = sorted(range(len(columns)), key=lambda mode: abs(columns[mode][1]) or 2**31)
    taken = _box(extents, read_order, _MOST_ITEMS // (2 if itemsize == _WIDEST_ITEM else 1))
    in_part = sorted((m for m in read_order if 1 < taken[m] < extents[m]), key=taken.__getitem__, reverse=True)
    overhang = dict(zip(in_part, _OVERHANG_TAGS[: len(in_part)], strict=True))

    digits: dict[int, tuple[int, ...]] = {}
    volume = 1
    for mode in read_order:
        if taken[mode] > 1:
            digits[mode] = (*_divisor(taken[mode]), *columns[mode][1:], overhang.get(mode, 0) + volume * _PLACE_TAG)
            volume *= taken[mode]
    words = [word for mode in (*digits, *sorted(digits)) for word in digits[mode]]
    boxes, last_places = 1, 0
    for mode, ((extent, source_stride, target_stride), length) in enumerate(zip(columns, taken)):
        if length < extent:
            count, tag = -(-extent // length), overhang.get(mode, 0)
            words += (*_divisor(count), source_stride * length, target_stride * length, (-extent % length) * tag)
            boxes, last_places = boxes * count, last_places + (length - 1) * tag
    count = len(words) // 6
    header = itemsize, volume, boxes, last_places, len(digits), count - 2 * len(digits)
    shape = struct.pack("2Q6I" + "3I2iI" * count, *flips, *header, *words)
    blocks = min(boxes, processors * _BLOCKS_PER_PROCESSOR)
    return KernelSpec("transpose", source(), blocks, _THREADS, _SHARED_BYTES, (0, OUTPUT), shape)
