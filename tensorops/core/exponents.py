"""Values as a mantissa and an exponent, for results beyond their type's range."""

import math
from dataclasses import dataclass
from enum import Enum

from .layout import Layout
from .problem import Problem

TYPES = ("float32", "float64", "complex64", "complex128")
EXPONENT = Layout.dense((), "float64")
EXPONENT_BYTES = EXPONENT.nbytes
# log10(2) in two parts. The first has 25 bits, so its product with a binary exponent is exact.
LOG10_2_HIGH = float.fromhex("0x1.344135p-2")
LOG10_2_LOW = 5.801722962879576e-10
# Up to this binary exponent, the powers of two and ten are floats themselves.
PLAIN_EXPONENT = 1000


class Goal(Enum):
    NEAR_ONE = "rescale"  # by a power of two, which is exact
    DECIMAL = "rescale to base 10"  # the largest element comes to lie from 1 to 10
    LEVEL = "level"  # from the first of two exponents to the greater of them


@dataclass(frozen=True)
class Rescaling(Problem):
    """Its tensors are the source, up to two vectors of exponents, the destination, and the new exponent."""

    goal: Goal = Goal.NEAR_ONE
    inherited: tuple[int, ...] = ()  # the lengths of those vectors, whose sum is the source's exponent
    is_in_place: bool = True

    @property
    def slack(self) -> int:
        """A tensor whose largest element is within so many doublings of 1 is left as it is, which saves a pass."""
        return 8 if self.dtype == "float32" else 32

    @property
    def largest_shift(self) -> int:
        """Half of it is still a normal number's exponent, and all of it takes any mantissa to 0."""
        return 2 * 126 if self.dtype == "float32" else 2 * 1022


def in_decimal(fraction: float, binary: int) -> tuple[int, float]:
    """The base-10 exponent of fraction * 2**binary, and 2**binary over that power of ten."""
    decimal = math.floor(binary * LOG10_2_HIGH + (binary * LOG10_2_LOW + math.log10(fraction)) + 1e-14)
    if abs(binary) <= PLAIN_EXPONENT:
        return decimal, math.ldexp(1, binary) / 10.0**decimal
    return decimal, 10 ** (binary * LOG10_2_HIGH - decimal + binary * LOG10_2_LOW)
