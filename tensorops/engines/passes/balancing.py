"""Scaling the two dense inputs of a step by powers of two, so that it loses nothing and cannot overflow.

core/exponents.py chooses the powers. This measures what it needs to know, and applies them.
"""

import math
from collections.abc import Sequence

import numpy as np

from ...core import dtypes, exponents
from ...core.exponents import Balancing, Span
from ...core.problem import Access, Problem, normalised
from ...core.target import Target
from ..base import Candidate
from ..cpu.blocks import Block, block_shape, blocks
from ..cpu.views import viewer
from ..kernels.rescale import Balance
from . import offer
from .rescaling import finite_sizes, scale, vector

# A block of shared indices leaves room for this many elements of each.
_LEAST_RUN = 64


def balancing(
    step: Problem, inherited: tuple[bool, ...], are_in_place: tuple[bool, ...], target: Target
) -> tuple[Balancing, Candidate]:
    """The parts of a complex number count as one more mode, which each input has by itself."""
    parts, real = 1 + dtypes.is_complex(step.dtype), f"float{8 * dtypes.part_size(step.dtype)}"
    inputs = [
        Access((*(parts * stride for stride in tensor.strides), *own), real)
        for tensor, own in zip(step.inputs, ((1, 0), (0, 1)))
    ]
    like = normalised((*step.extents, parts, parts), inputs, Access((0,) * len(inputs[0].strides), real), real)
    growth = exponents.growth_of(parts * step.volume(step.summed))
    problem = Balancing(
        like.extents, like.inputs, like.output, real, growth=growth, inherited=inherited, are_in_place=are_in_place
    )
    return problem, offer("balance", problem, target, Balance(), _on_host)


def _span(values: np.ndarray, exponent: float, room: int) -> Span:
    peak, least = 0.0, math.inf
    for first in range(0, len(values), room):
        sizes, own_peak = finite_sizes(values[first : first + room])
        if own_peak:
            # Magnitudes are ordered as their bits are. Less 1, a zero wraps round and becomes the greatest.
            bits = sizes.view(f"u{sizes.itemsize}")
            own_least = sizes.min() or (np.subtract(bits, 1, out=bits).min() + 1).view(sizes.dtype)
            peak, least = max(peak, own_peak), min(least, float(own_least))
    return Span(math.frexp(peak)[1], math.frexp(least)[1], exponent, not peak)


def _peaks(view: np.ndarray, shared: Block, room: int) -> np.ndarray:
    """For each of these shared indices. The shared axes come first."""
    rank = len(shared)
    peaks, own = np.zeros(view[shared].shape[:rank], view.dtype), view.shape[rank:]
    for block in blocks(own, block_shape((), own, room // peaks.size, 1)):
        sizes, _ = finite_sizes(view[shared + block])
        np.maximum(peaks, sizes.max(tuple(range(rank, view.ndim))), out=peaks)
    return peaks


def _largest_term(problem: Balancing, addresses: Sequence[int], floor: int, room: int) -> int:
    shared = problem.shared[::-1]
    a, b = (viewer(problem, t, shared + problem.own(t)[::-1])(at) for t, at in zip(problem.inputs, addresses))
    extents, largest = a.shape[: len(shared)], floor
    run = min(_LEAST_RUN, max(a.size, b.size) // math.prod(extents))
    for block in blocks(extents, block_shape((), extents, room // run, 1)):
        (first, first_top), (second, second_top) = (np.frexp(_peaks(view, block, room)) for view in (a, b))
        largest = int(np.where(first * second > 0, first_top + second_top, floor).max(initial=largest))
    return largest


def _on_host(problem: Balancing, addresses: Sequence[int], room: int) -> None:
    counts, given = [problem.size(tensor) for tensor in problem.inputs], iter(addresses[2:-3])
    sources = [vector(address, count, problem.dtype) for address, count in zip(addresses, counts)]
    inherited = [float(vector(next(given), 1, "float64")[0]) if has else 0.0 for has in problem.inherited]
    a, b = (_span(source, exponent, room) for source, exponent in zip(sources, inherited))
    limits, largest = exponents.RANGES[problem.dtype], a.top + b.top
    if problem.shared and limits.lossless(a, b) > limits.top - problem.growth - largest:
        largest = _largest_term(problem, addresses, a.low + b.low, room)
    shifts = limits.shifts(a, b, largest, problem.growth)
    for source, address, shift, is_in_place in zip(sources, addresses[-3:], shifts, problem.are_in_place):
        if shift or not is_in_place:
            scale(source, vector(address, len(source), problem.dtype), int(shift))
    vector(addresses[-1], 1, "float64")[0] = sum(inherited) - sum(shifts)
