"""Bank conflicts in shared memory."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....core.units import ceil_div, round_up

_BANKS, _BANK_BYTES = 32, 4


def least_wavefronts(width_bytes: int) -> int:
    """The fewest clocks in which shared memory can serve a warp whose lanes all read different addresses."""
    return max(1, width_bytes // _BANK_BYTES)


def wavefronts(byte_offsets: Sequence[int], width_bytes: int) -> int:
    """The clocks that shared memory spends on one access by a warp, each lane taking `width_bytes`."""
    unit = max(width_bytes, _BANK_BYTES)
    slots = _BANKS * _BANK_BYTES // unit
    words = [offset // unit for offset in byte_offsets]
    # The hardware serves a wide access in groups of lanes. A group doubles if neighbouring lanes share addresses.
    shares = unit > _BANK_BYTES and (words[::2] == words[1::2] or words[::4] + words[1::4] == words[2::4] + words[3::4])
    lanes = slots * 2 if shares else slots
    total = 0
    for first in range(0, len(words), lanes):
        load = [0] * slots
        for word in set(words[first : first + lanes]):
            load[word % slots] += 1
        total += max(load)
    return total


class Skew(NamedTuple):
    """Moves each `period` of elements `step` further across the banks than the one before.

    With a `line`, it swizzles within lines of that many elements, which takes no room and keeps copies
    on their sectors. Otherwise it pads.
    """

    period: int = 1
    step: int = 0
    line: int = 0

    def __call__(self, at: int) -> int:
        shift = at // self.period * self.step
        return at ^ shift % self.line if self.line else at + shift

    @property
    def expression(self) -> str:
        shift = f"unsigned(at) / {self.period} * {self.step}"
        return f"at ^ int({shift} % {self.line})" if self.line else f"at + int({shift})"

    def length(self, elements: int) -> int:
        return round_up(elements, self.line) if self.line else self(elements)


def best_skew(starts: Sequence[int], spans: Sequence[int], vector: int, itemsize: int) -> tuple[Skew, float]:
    """Find the skew with the fewest conflicts for a warp that reads `starts`.

    Also gives its clocks as a multiple of the least. `spans` are the layout's strides. No skew splits a `vector`.
    """
    step, line = max(vector, _BANK_BYTES // itemsize), _BANKS * _BANK_BYTES // itemsize
    multiples = {span << shift for span in (*spans, line) for shift in range(6)}
    periods = sorted((period for period in multiples if period <= max(starts) and period % vector == 0), reverse=True)
    swizzles = [Skew(period, n * step, line) for period in periods for n in (1, 2) if period % line == 0]
    pads = [Skew(period, n * step) for period in periods for n in (1, 2) if period >= 6 * n * step]
    # The search stops at a lower bound. A skew shifts by whole steps, so words at the same place within their steps
    # can spread over no more banks than a line has steps.
    word = max(1, _BANK_BYTES // itemsize)
    crowd = max(Counter(at % step for at in {at - at % word for at in starts}).values())
    least = max(1.0, ceil_div(crowd, line // step) / least_wavefronts(itemsize))
    best = Skew(), math.inf
    for skew in (Skew(), *swizzles, *pads):
        clocks = wavefronts([skew(at) * itemsize for at in starts], itemsize) / least_wavefronts(itemsize)
        if clocks < best[1]:
            best = skew, clocks
        if clocks <= least:
            break
    return best
