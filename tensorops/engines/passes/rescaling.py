"""Keeping a dense tensor near 1, with its exponent beside it.

An exponent is a whole number in a float64, and counts powers of two until the last pass turns it into powers of ten.
A tensor with no finite element but 0 has the exponent -inf, so that it never outweighs another in a sum.
"""

import math
from collections.abc import Sequence

import numpy as np

from ...arrays.adapter import host_viewer
from ...core import dtypes, exponents
from ...core.exponents import Goal, Rescaling
from ...core.layout import Layout
from ...core.problem import Access
from ...core.target import Target
from ..base import Candidate
from ..kernels.rescale import Rescale
from . import offer


def rescaling(
    nbytes: int, dtype: str, goal: Goal, inherited: tuple[int, ...], target: Target, is_in_place: bool = True
) -> tuple[Rescaling, Candidate]:
    """A complex tensor counts as twice as many real numbers."""
    size = dtypes.part_size(dtype)
    reals = Access((1,), f"float{8 * size}")
    problem = Rescaling(
        (nbytes // size,), (reals,), reals, reals.dtype, goal=goal, inherited=inherited, is_in_place=is_in_place
    )
    return problem, offer(goal.value, problem, target, Rescale(), _on_host)


def _vector(address: int, count: int, dtype: str) -> np.ndarray:
    return host_viewer(Layout.dense((count,), dtype))(address) if count else np.empty(0, dtype)


def _finite_peak(values: np.ndarray, room: int) -> float:
    peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    if math.isfinite(peak):
        return peak
    parts = (values[first : first + room] for first in range(0, len(values), room))
    return max(float(np.abs(part).max(where=np.isfinite(part), initial=0)) for part in parts)


def _on_host(problem: Rescaling, addresses: Sequence[int], room: int) -> None:
    source, target = (_vector(addresses[n], problem.extents[0], problem.dtype) for n in (0, -2))
    given = [float(_vector(at, count, "float64").sum()) for at, count in zip(addresses[1:], problem.inherited)]
    shift, factor = 0, 1.0
    if problem.goal is Goal.LEVEL:
        exponent = max(given)
        shift = 0 if given[0] == exponent else int(min(exponent - given[0], problem.largest_shift))
    elif not (peak := _finite_peak(source, room)):
        exponent = 0.0 if problem.goal is Goal.DECIMAL else -math.inf
    elif problem.goal is Goal.DECIMAL:
        fraction, shift = math.frexp(peak)
        exponent, factor = exponents.in_decimal(fraction, int(sum(given)) + shift)
    else:
        shift = math.frexp(peak)[1]
        shift = 0 if problem.is_in_place and abs(shift) <= problem.slack else shift
        exponent = sum(given) + shift
    if abs(shift) > problem.largest_shift // 4:  # So large a power of two may not fit the type.
        source, shift = np.multiply(source, math.ldexp(1, -(shift // 2)), out=target), shift - shift // 2
    if shift or factor != 1 or not problem.is_in_place:
        np.multiply(source, math.ldexp(factor, -shift), out=target)
    _vector(addresses[-1], 1, "float64")[0] = exponent
