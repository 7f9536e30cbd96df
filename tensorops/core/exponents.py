"""Values as a mantissa and an exponent, for results beyond their type's range.

All scaling but the last is by powers of two. A magnitude's *level* is its exponent as frexp gives it, so it lies below
2**level. A *shift* is added to the levels of a tensor's elements, and taken off the tensor's exponent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from .layout import Layout
from .lazy import cached_property
from .problem import Access, Problem

TYPES = ("float32", "float64", "complex64", "complex128")
EXPONENT = Layout.dense((), "float64")
EXPONENT_BYTES = EXPONENT.nbytes
# log10(2) in two parts. The first has 25 bits, so its product with a binary exponent is exact.
LOG10_2_HIGH = float.fromhex("0x1.344135p-2")
LOG10_2_LOW = 5.801722962879576e-10
# Up to this binary exponent, the powers of two and ten are floats themselves.
PLAIN_EXPONENT = 1000
# A slice of zeros has this much taken off its exponent, so that it never outweighs another slice.
ZERO_OFFSET = 2.0**40


class Span(NamedTuple):
    """A tensor's range, 0 and infinities aside. The fields are numbers, or 0-d tensors where PyTorch records."""

    top: Any  # the level of the largest; 0 if there is none
    low: Any  # the level of the smallest; 0 if there is none
    exponent: Any  # the shift that gives what a plain call holds
    is_zero: Any


class Range(NamedTuple):
    """A type's levels, and the shifts that keep a step within them. balance.cuh does the same on a GPU."""

    top: int  # one below the type's highest, so that rounding cannot overflow
    bottom: int  # of the least normal number
    slack: int  # a shift that is no larger, and that nothing forces, is not worth a pass over memory
    larger: Callable[[Any, Any], Any] = max
    smaller: Callable[[Any, Any], Any] = min

    @property
    def largest_shift(self) -> int:
        """A third of it is still a normal number's exponent, and all of it takes any mantissa to 0."""
        return 3 * (self.top - 1)

    def _highest(self, span: Span) -> Any:
        return self.larger(self.top - span.top, 0)

    def _lowest(self, span: Span) -> Any:
        return self.smaller(self.bottom - span.low, 0)

    def _between(self, value: Any, one_end: Any, other_end: Any) -> Any:
        return self.smaller(self.larger(value, self.smaller(one_end, other_end)), self.larger(one_end, other_end))

    def lossless(self, a: Span, b: Span) -> Any:
        """The least total shift at which no element and no term of a product underflows."""
        return self.larger(self._lowest(a) + self._lowest(b), self.bottom + 1 - a.low - b.low)

    def shifts(self, a: Span, b: Span, largest_term: Any, growth: int) -> tuple[Any, Any]:
        """For the inputs of a product, whose sums are up to `growth` levels above its largest term.

        That term comes near 1, or as much higher as the smallest needs, short of an overflow.
        """
        # The exponent of a zero sets the scale of its derivatives, so it must not drift.
        slack = self.slack * (1 - 1 * (a.is_zero | b.is_zero))
        wanted = self.larger(-largest_term * (abs(largest_term) > slack), self.lossless(a, b))
        most = self.smaller(self._highest(a) + self._highest(b), self.top - growth - largest_term)
        total = self.smaller(wanted, most)

        even = (total + b.top - a.top) // 2
        first = even * (abs(even) > self.slack)
        # If some elements must underflow, let it be those that a plain call has lost already.
        plain_a, plain_b = (self.smaller(span.exponent, self._highest(span)) for span in (a, b))
        must_lose = self._lowest(a) + self._lowest(b) > total
        first = first + must_lose * (self._between(first, plain_a, total - plain_b) - first)
        first = self._between(first, self._lowest(a), total - self._lowest(b))
        first = self._between(first, total - self._highest(b), self._highest(a))
        return first, total - first


RANGES = {"float32": Range(127, -125, 16), "float64": Range(1023, -1021, 128)}


def growth_of(terms: int) -> int:
    """How many levels a sum of so many terms may lie above the largest."""
    return max(terms - 1, 0).bit_length()


class Goal(Enum):
    HIGH = "rescale"  # as high as the headroom allows, where small elements keep most
    DECIMAL = "rescale to base 10"  # the largest element comes to lie from 1 to 10
    LEVEL = "level"  # from the first of two exponents to the greater of them
    PARTIAL = "rescale a slice"  # as HIGH, but with ZERO_OFFSET


@dataclass(frozen=True)
class Rescaling(Problem):
    """Its tensors are the source, up to two vectors of exponents, the destination, and the new exponent."""

    goal: Goal = Goal.HIGH
    inherited: tuple[int, ...] = ()  # the lengths of those vectors, whose sum is the source's exponent
    is_in_place: bool = True
    headroom: int = 0  # levels that are left for a later sum


@dataclass(frozen=True)
class Balancing(Problem):
    """Its tensors are two sources, the exponents of those that have one, two destinations, and the product's exponent.

    The first source is the larger, and is the one that is left alone if it can be.
    """

    growth: int = 0
    inherited: tuple[bool, ...] = (False, False)
    are_in_place: tuple[bool, ...] = (True, True)

    @cached_property
    def shared(self) -> list[int]:
        """The modes of both sources, fastest first."""
        return [mode for mode in self.inputs[0].modes if self.inputs[1].strides[mode]]

    def own(self, tensor: Access) -> list[int]:
        return [mode for mode in tensor.modes if mode not in self.shared]

    @cached_property
    def flops(self) -> int:
        return 0

    @cached_property
    def bytes_moved(self) -> int:
        sizes = zip(map(self.size, self.inputs), self.are_in_place)
        return sum(size * (1 if is_in_place else 2) for size, is_in_place in sizes) * self.output.itemsize


def in_decimal(fraction: float, binary: int) -> tuple[int, float]:
    """The base-10 exponent of fraction * 2**binary, and 2**binary over that power of ten."""
    decimal = math.floor(binary * LOG10_2_HIGH + (binary * LOG10_2_LOW + math.log10(fraction)) + 1e-14)
    return decimal, ratio_of_powers(binary, decimal)


def ratio_of_powers(binary: int, decimal: int) -> float:
    """2**binary / 10**decimal, where that is near 1."""
    if abs(binary) <= PLAIN_EXPONENT:
        return math.ldexp(1, binary) / 10.0**decimal
    return 10 ** (binary * LOG10_2_HIGH - decimal + binary * LOG10_2_LOW)
