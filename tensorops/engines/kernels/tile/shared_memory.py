"""The layout of each value in shared memory, padded against bank conflicts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..common.banks import wavefronts
from ..common.boxes import Box
from .stages import PART, Mapped, Touch
from .values import Structure

_MAX_GROWTH = 1.5


class Placement(NamedTuple):
    strides: tuple[tuple[int, int], ...]  # (mode, stride), fastest first
    length: int


class Traffic(NamedTuple):
    """What one warp's accesses to one value cost, for one item."""

    instructions: float
    wavefronts: float


def _place(sizes: dict[int, int], pads: dict[int, int]) -> tuple[dict[int, int], int]:
    strides, length = {}, 1
    for mode, size in sizes.items():
        strides[mode] = length + pads.get(mode, 0)
        length = strides[mode] * size
    return strides, length


def _traffic(touch: Touch, elements: float, strides: dict[int, int], itemsize: int) -> Traffic:
    run, others = 1, [strides.get(mode, 0) * unit for mode, _, unit in touch.others]
    for stride, extent in sorted([(strides.get(mode, 0) * unit, extent) for mode, extent, unit in touch.own]):
        if stride == run:
            run *= extent
        else:
            others.append(stride)
    vector = math.gcd(run, max(1, 16 // itemsize), *others)
    offsets = [0] * 32
    for mode, indices in touch.lanes:
        if step := strides.get(mode, 0) * itemsize:
            offsets = [offset + index * step for offset, index in zip(offsets, indices)]
    return Traffic(elements / vector, elements / vector * wavefronts(offsets, vector * itemsize))


class _Use(NamedTuple):
    touch: Touch
    elements: float
    warps: float


def _padded(sizes: dict[int, int], uses: Sequence[_Use], itemsize: int, granule: int) -> tuple[float, Placement]:
    """Pad greedily, and give the clocks with the layout. Pads respect `granule`, so no mover's vector is split."""
    _, plain_length = _place(sizes, {})

    def cost(pads: dict[int, int]) -> float:
        strides, length = _place(sizes, pads)
        if length > _MAX_GROWTH * plain_length:
            return math.inf
        clocks = sum(use.warps * _traffic(use.touch, use.elements, strides, itemsize).wavefronts for use in uses)
        return clocks * (0.7 + 0.3 * length / plain_length)

    order, varying = list(sizes), {mode for use in uses for mode, _ in use.touch.lanes}
    top = max((position for position, mode in enumerate(order) if mode in varying), default=0)
    widths = sorted({max(granule, nbytes // itemsize) for nbytes in (4, 8, 16, 32, 64)})
    ideal = sum(use.warps * use.elements for use in uses) * itemsize / 4
    pads: dict[int, int] = {}
    best = cost(pads)
    for mode in order[1 : top + 1]:
        stride = _place(sizes, pads)[0][mode]
        if best <= ideal * 0.55 or stride % granule:
            continue
        for pad in widths:
            if pad * 2 <= stride and (tried := cost({**pads, mode: pad})) < best:
                best, pads = tried, {**pads, mode: pad}
    strides, length = _place(sizes, pads)
    return best, Placement(tuple(strides.items()), length)


def lay_out(
    structure: Structure, box: Box, stages: Sequence[Mapped], granules: Sequence[int], rounds: float
) -> tuple[list[Mapped], list[Placement]]:
    """Choose, one stage at a time, the arrangement of lanes and the pads that together take the fewest clocks."""
    values = structure.values
    placements: dict[int, Placement] = {}
    writes: dict[int, list[_Use]] = {}
    orders = {n: value.modes for n, value in enumerate(values) if value.is_ordered}
    arranged = []
    for stage in stages:
        options = []
        elements, result = stage.work(structure).elements, stage.stage.result
        for option in stage.arrangements(structure):
            order = orders.get(result) or tuple(dict.fromkeys([*option.result_order, *values[result].modes]))
            total, placed = 0.0, {}
            for touch, count in zip(option.touches(box), elements):
                n = touch.value
                use = _Use(touch, count, stage.items / 32 / (rounds if n == len(values) - 1 else 1))
                sizes = {mode: box[mode] for mode in (order if n == result else orders[n]) if box[mode] > 1}
                sizes |= {PART: stage.parts} if n == result and stage.parts > 1 else {}
                clocks, placed[n] = _padded(sizes, [*writes.get(n, []), use], values[n].itemsize, granules[n])
                total += clocks
            options.append((total, option, order, placed, use))
        _, option, orders[result], placed, use = min(options, key=lambda entry: entry[0])
        arranged.append(option)
        placements |= placed
        writes[result] = [use]
    return arranged, [placements[n] for n in range(len(values))]


def traffic_of(structure: Structure, box: Box, stage: Mapped, placements: Sequence[Placement]) -> list[Traffic]:
    """The traffic of each value that the stage reads, and then that of its result."""
    return [
        _traffic(touch, count, dict(placements[touch.value].strides), structure.values[touch.value].itemsize)
        for touch, count in zip(stage.touches(box), stage.work(structure).elements)
    ]
