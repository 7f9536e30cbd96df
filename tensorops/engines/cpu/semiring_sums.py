"""Contractions in other semirings, for which NumPy has no loop: the terms are formed a block at a time."""

from collections.abc import Callable

import numpy as np

from ...core import dtypes
from ...core.cascade import Cascade
from ...core.problem import Problem
from ...core.semirings import UFUNCS, multiplication, saturates
from .blocks import block_shape, blocks
from .sums import sum_over

# A block of this many terms stays in the second-level cache.
_BLOCK_TERMS = 2**14
_LEAST_SUM = 32
# Saturating takes many calls, most of them on one factor, so its blocks are larger and have more rows and columns.
_SATURATED_BLOCK = 2**16, 4


def _log_sum_exp(terms: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Several times quicker than numpy.logaddexp.reduce, and it rounds less. It overwrites `terms`."""
    peak = terms.max(axes, keepdims=True)
    peak[~np.isfinite(peak)] = 0
    np.exp(np.subtract(terms, peak, out=terms), out=terms)
    return np.log(sum_over(terms, axes, terms.dtype)) + peak.squeeze(axes)


def operation(problem: Problem, room: int) -> Callable[..., None]:
    """Takes the inputs, with an axis for each summed and then each kept mode, slowest first; and then the result."""
    kept, summed = ([problem.extents[mode] for mode in modes[::-1]] for modes in (problem.kept, problem.summed))
    is_saturated = saturates(problem.reduce, problem.dtype)
    most_terms, least_sum = _SATURATED_BLOCK if is_saturated else (_BLOCK_TERMS, _LEAST_SUM)
    sizes = block_shape(summed, kept, min(room, most_terms), least_sum)
    axes, dtype = tuple(range(len(summed))), dtypes.to_numpy(problem.dtype)
    reduce, combine = UFUNCS[problem.reduce], multiplication(problem.reduce, problem.combine, problem.dtype)
    is_rounded = problem.reduce == "logaddexp"
    total_type = np.result_type(dtype, np.float64) if is_rounded else dtype

    def operate(*views: np.ndarray) -> None:
        *inputs, out = views
        for results in blocks(kept, sizes[len(summed) :]):
            total: Cascade[np.ndarray] = Cascade(reduce)
            for terms in blocks(summed, sizes):
                parts = [view[(*terms, *results)] for view in inputs]
                block = combine(*parts) if len(parts) == 2 else parts[0].astype(dtype, order="C")
                part = _log_sum_exp(block, axes) if is_rounded else reduce.reduce(block, axes)
                total.push(part.astype(total_type, copy=False))
            out[results] = total.total()

    return operate
