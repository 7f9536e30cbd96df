"""The passes around the ordinary product that stands in for one in log-sum-exp.

Each input is shifted by its peak along the summed modes, so that no exponential exceeds 1. Where the two peaks lie
far apart along the sum, every term of a product underflows, and that element is summed term by term.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.layout import Layout
from ...core.lazy import cached_property
from ...core.problem import Access, Problem
from ...core.target import Target
from ..base import Candidate
from ..cpu.blocks import block_shape, blocks
from ..kernels.shifted import Shifted
from . import offer

# What underflows in a product of at least this size is below its last digit, however long the sum.
_LEAST_PRODUCT = {"float32": 2.0**-60, "float64": 2.0**-900}
TYPES = tuple(_LEAST_PRODUCT)


@dataclass(frozen=True)
class Logarithms(Problem):
    """The inputs are the step's two, the product and the two peaks. The first two are seldom read."""

    @cached_property
    def flops(self) -> int:
        return 2 * self.size(self.output)

    @cached_property
    def bytes_moved(self) -> int:
        return sum(self.size(tensor) * tensor.itemsize for tensor in self.tensors[2:])


def exponentials(problem: Problem, target: Target) -> tuple[Problem, Candidate]:
    """The inputs are a tensor and its peak."""
    return problem, offer("shifted exponentials", problem, target, Shifted(), _exponentials)


def logarithms(like: Problem, target: Target) -> tuple[Problem, Candidate]:
    problem = Logarithms(like.extents, like.inputs, like.output, like.dtype, reduce=like.reduce, combine=like.combine)
    return problem, offer("shifted logarithms", problem, target, Shifted(_LEAST_PRODUCT[like.dtype]), _logarithms)


def _view(problem: Problem, tensor: Access, address: int, modes: Sequence[int]) -> np.ndarray:
    strides = tuple(tensor.strides[mode] * tensor.itemsize for mode in modes)
    return host_viewer(Layout(tuple(problem.extents[mode] for mode in modes), strides, tensor.dtype))(address)


def _exponentials(problem: Problem, addresses: Sequence[int], room: int) -> None:
    source, peak, out = (_view(problem, *pair, problem.kept[::-1]) for pair in zip(problem.tensors, addresses))
    # A peak of -inf would turn its own elements into NaN.
    lowest = np.finfo(out.dtype).min
    for block in blocks(out.shape, block_shape((), out.shape, room, 1)):
        part = out[block]
        np.subtract(source[block], np.maximum(peak[block], lowest), out=part, dtype=out.dtype, casting="unsafe")
        np.exp(part, out=part)


def _logarithms(problem: Problem, addresses: Sequence[int], room: int) -> None:
    kept, tensors = problem.kept[::-1], list(zip(problem.tensors, addresses))
    a, b = (_view(problem, *pair, kept + problem.summed[::-1]) for pair in tensors[:2])
    products, peaks_of_a, peaks_of_b, out = (_view(problem, *pair, kept) for pair in tensors[2:])
    for block in blocks(out.shape, block_shape((), out.shape, room, 1)):
        product, peak = products[block], peaks_of_a[block] + peaks_of_b[block]
        values = np.log(product)
        values += peak
        if not product.min() >= _LEAST_PRODUCT[problem.dtype]:
            is_lost = ~(product >= _LEAST_PRODUCT[problem.dtype]) & ~((product == 0) & (peak == -np.inf))
            places = np.nonzero(is_lost)
            values[places] = _term_by_term(a[block], b[block], places, dtypes.to_numpy(problem.dtype), room)
        out[block] = values


def _term_by_term(a: np.ndarray, b: np.ndarray, places: Sequence[np.ndarray], dtype: np.dtype, room: int) -> np.ndarray:
    """The elements at `places`. The inputs have the kept axes, and then the summed ones."""
    summed, totals = a.shape[len(places) :], np.full(len(places[0]), -np.inf)
    sizes = block_shape((), summed, room, 1)
    count = max(1, room // int(np.prod(sizes)))
    for first in range(0, len(totals), count):
        own, rows = totals[first : first + count], [axis[first : first + count] for axis in places]
        for block in blocks(summed, sizes):
            index: Any = (*rows, *block)
            terms = np.add(a[index], b[index], dtype=dtype, casting="unsafe").reshape(len(own), -1)
            peak = terms.max(1, keepdims=True)
            peak[~np.isfinite(peak)] = 0
            np.exp(np.subtract(terms, peak, out=terms), out=terms)
            np.logaddexp(own, np.log(terms.sum(1, np.float64)) + peak[:, 0], out=own)
    return totals
