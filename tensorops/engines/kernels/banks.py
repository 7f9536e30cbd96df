"""Bank conflicts in shared memory."""

from collections.abc import Sequence

_BANKS, _BANK_BYTES = 32, 4


def least_wavefronts(width_bytes: int) -> int:
    """For a warp whose lanes all read different addresses."""
    return max(1, width_bytes // _BANK_BYTES)


def wavefronts(byte_offsets: Sequence[int], width_bytes: int) -> int:
    """The clocks that shared memory spends on one access by a warp, each lane taking `width_bytes`."""
    unit = max(width_bytes, _BANK_BYTES)
    slots = _BANKS * _BANK_BYTES // unit
    words = [offset // unit for offset in byte_offsets]
    # Wide accesses are served some lanes at a time; twice as many, if neighbours share their addresses.
    shares = unit > _BANK_BYTES and (words[::2] == words[1::2] or words[::4] + words[1::4] == words[2::4] + words[3::4])
    lanes = slots * 2 if shares else slots
    total = 0
    for first in range(0, len(words), lanes):
        load = [0] * slots
        for word in set(words[first : first + lanes]):
            load[word % slots] += 1
        total += max(load)
    return total
