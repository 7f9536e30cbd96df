"""Scaling one dense tensor, with its exponent beside it.

An exponent is a whole number in a float64, and counts powers of two until the last pass turns it into powers of ten.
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
    nbytes: int, dtype: str, goal: Goal, inherited: tuple[int, ...], target: Target, is_in_place: bool, headroom: int
) -> tuple[Rescaling, Candidate]:
    """A complex tensor counts as twice as many real numbers."""
    size = dtypes.part_size(dtype)
    reals = Access((1,), f"float{8 * size}")
    problem = Rescaling(
        (nbytes // size,),
        (reals,),
        reals,
        reals.dtype,
        goal=goal,
        inherited=inherited,
        is_in_place=is_in_place,
        headroom=headroom,
    )
    return problem, offer(goal.value, problem, target, Rescale(), _on_host)


def vector(address: int, count: int, dtype: str) -> np.ndarray:
    return host_viewer(Layout.dense((count,), dtype))(address) if count else np.empty(0, dtype)


def finite_sizes(values: np.ndarray) -> tuple[np.ndarray, float]:
    """A fresh array of the magnitudes, with 0 for those that are not finite; and the largest."""
    sizes = np.abs(values)
    if not math.isfinite(peak := float(sizes.max())):
        peak = float(np.nan_to_num(sizes, copy=False, posinf=0).max())
    return sizes, peak


def scale(source: np.ndarray, target: np.ndarray, shift: int, factor: float = 1.0) -> None:
    """By factor * 2**shift, in parts if that does not fit the type."""
    most = exponents.RANGES["float32" if source.itemsize == 4 else "float64"].top * 3 // 4
    while abs(shift) > most:
        part = most if shift > 0 else -most
        source, shift = np.multiply(source, math.ldexp(1, part), out=target), shift - part
    np.multiply(source, math.ldexp(factor, shift), out=target)


def _finite_peak(values: np.ndarray, room: int) -> float:
    peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    if math.isfinite(peak):
        return peak
    return max(finite_sizes(values[first : first + room])[1] for first in range(0, len(values), room))


def _on_host(problem: Rescaling, addresses: Sequence[int], room: int) -> None:
    source, target = (vector(addresses[n], problem.extents[0], problem.dtype) for n in (0, -2))
    given = [float(vector(at, count, "float64").sum()) for at, count in zip(addresses[1:], problem.inherited)]
    limits, shift, factor = exponents.RANGES[problem.dtype], 0, 1.0
    if problem.goal is Goal.LEVEL:
        exponent = max(given)
        shift = 0 if given[0] == exponent else int(max(given[0] - exponent, -limits.largest_shift))
    elif not (peak := _finite_peak(source, room)):
        exponent = {Goal.DECIMAL: 0.0, Goal.PARTIAL: sum(given) - exponents.ZERO_OFFSET}.get(problem.goal, sum(given))
    elif problem.goal is Goal.DECIMAL:
        fraction, level = math.frexp(peak)
        shift, (exponent, factor) = -level, exponents.in_decimal(fraction, int(sum(given)) + level)
    else:
        shift = limits.top - problem.headroom - math.frexp(peak)[1]
        exponent = sum(given) - shift
    if shift or factor != 1 or not problem.is_in_place:
        scale(source, target, shift, factor)
    vector(addresses[-1], 1, "float64")[0] = exponent
