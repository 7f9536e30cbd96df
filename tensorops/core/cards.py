"""The rates of NVIDIA's cards, which the driver does not tell, or tells wrongly.

They are the data sheets' dense rates, divided by the multiprocessors and the clock. Only Hopper's have been measured.
"""

import re
from functools import cache
from typing import NamedTuple


class Rates(NamedTuple):
    """Real multiply-adds that one multiprocessor does in a clock. 0 stands for no matrix units for that type."""

    single: float
    double: float
    half_matrix: float = 0  # of 16-bit factors, with sums in float32
    double_matrix: float = 0


HOPPER = Rates(128, 64, 2048, 128)
_BY_ARCHITECTURE = {
    50: Rates(128, 4),
    52: Rates(128, 4),
    60: Rates(64, 32),  # P100
    61: Rates(128, 4),
    70: Rates(64, 32, 512),  # V100
    72: Rates(64, 2, 512),  # Jetson Xavier
    75: Rates(64, 2, 512),  # T4, RTX 20
    80: Rates(64, 32, 1024, 64),  # A100, A30
    86: Rates(128, 2, 512),  # A10, A40, RTX 30
    87: Rates(128, 2, 1024),  # Jetson Orin
    89: Rates(128, 2, 512),  # L4, L40S, RTX 40
    90: HOPPER,  # H100, H200
    100: Rates(128, 64, 4096, 64),  # B200
    103: Rates(128, 2, 4096),  # B300
    110: Rates(128, 2, 4096),  # Jetson Thor
    120: Rates(128, 2, 512),  # RTX PRO, RTX 50
    121: Rates(128, 2, 512),  # GB10
}
# A card that is not listed is taken for a modest one, so that host arrays go to it only for a clear gain.
_UNLISTED = Rates(128, 2, 256)
# Cards that are slower than their architecture, by a word of their name. The first word that fits counts.
_CUT_DOWN: dict[str, dict[str, float]] = {
    "GTX": {"half_matrix": 0},
    "GeForce": {"half_matrix": 256},
    "L40": {"half_matrix": 256},
    "H800": {"double": 2, "double_matrix": 2},
    "H20": {"double": 3, "half_matrix": 512, "double_matrix": 3},
}

# For cards that share the host's memory, the driver's figures are wrong or zero. These are for one multiprocessor.
_SHARED_BYTES_PER_SECOND = {72: 137e9 / 8, 87: 205e9 / 16, 110: 273e9 / 20, 121: 273e9 / 48}
_UNTOLD_BYTES_PER_SECOND = 100e9


@cache
def rates_of(name: str, architecture: int) -> Rates:
    words = re.findall(r"\w+", name)
    cuts = next((cuts for word, cuts in _CUT_DOWN.items() if word in words), {})
    return _BY_ARCHITECTURE.get(architecture, _UNLISTED)._replace(**cuts)


def peak_bytes_per_second(architecture: int, processors: int, by_the_driver: float) -> float:
    if architecture in _SHARED_BYTES_PER_SECOND:
        return processors * _SHARED_BYTES_PER_SECOND[architecture]
    return by_the_driver or _UNTOLD_BYTES_PER_SECOND
