"""Walking over a reduction a block at a time, so that NumPy's temporaries stay small."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ...core.units import ceil_div

Block = tuple[slice, ...]


def block_shape(summed: Sequence[int], kept: Sequence[int], elements: int, least_summed: int) -> list[int]:
    """Extents along the summed and then the kept axes. The last axes fill first, so that rows of results are long."""
    room = elements // min(least_summed, math.prod(summed))
    shape: list[int] = []
    for extents, most in ((kept, room), (summed, elements)):
        for extent in reversed(extents):
            count = ceil_div(extent, max(1, most // math.prod(shape)))
            shape.append(ceil_div(extent, count))
    return shape[::-1]


def blocks(extents: Sequence[int], sizes: Sequence[int]) -> Iterator[Block]:
    return itertools.product(
        *([slice(first, first + size) for first in range(0, extent, size)] for extent, size in zip(extents, sizes))
    )
