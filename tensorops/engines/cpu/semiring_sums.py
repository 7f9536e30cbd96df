"""Contractions in other semirings, for which NumPy has no loop: the terms are formed a block at a time."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from ...core import dtypes
from ...core.problem import Problem
from ...core.semirings import UFUNCS

# Stays in the second-level cache.
_BLOCK_TERMS = 2**14
_LEAST_SUM = 32


def _log_sum_exp(terms: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Several times quicker than numpy.logaddexp.reduce, and it rounds less. It overwrites `terms`."""
    peak = terms.max(axes, keepdims=True)
    peak[~np.isfinite(peak)] = 0
    np.exp(np.subtract(terms, peak, out=terms), out=terms)
    return np.log(terms.sum(axes)) + peak.squeeze(axes)


def _block(kept: list[int], summed: list[int], terms: int) -> list[int]:
    """Extents of a block, summed axes first, so that reducing works on long rows of results."""
    room = terms // min(_LEAST_SUM, math.prod(summed))
    block: list[int] = []
    for extent in kept[::-1]:
        block.append(min(extent, max(1, room // math.prod(block))))
    for extent in summed[::-1]:
        block.append(min(extent, max(1, terms // math.prod(block))))
    return block[::-1]


def operation(problem: Problem, room: int) -> Callable[..., None]:
    """Takes the inputs, with an axis for each summed and then each kept mode, slowest first; and then the result."""
    kept, summed = ([problem.extents[mode] for mode in modes[::-1]] for modes in (problem.kept, problem.summed))
    sizes, axes, dtype = (
        _block(kept, summed, min(room, _BLOCK_TERMS)),
        tuple(range(len(summed))),
        dtypes.to_numpy(problem.dtype),
    )
    starts = [range(0, extent, size) for extent, size in zip(summed + kept, sizes)]
    reduce, combine = UFUNCS[problem.reduce], UFUNCS[problem.combine]
    is_rounded = problem.reduce == "logaddexp"
    total_type = np.result_type(dtype, np.float64) if is_rounded else dtype

    def cuts(part: slice) -> "itertools.product[tuple[slice, ...]]":
        return itertools.product(*([slice(i, i + axis.step) for i in axis] for axis in starts[part]))

    def operate(*views: np.ndarray) -> None:
        *inputs, out = views
        for results in cuts(slice(len(summed), None)):
            total = None
            for terms in cuts(slice(len(summed))):
                parts = [view[(*terms, *results)] for view in inputs]
                if len(parts) == 2:
                    block = combine(*parts, dtype=dtype, casting="unsafe", order="C")
                else:
                    block = parts[0].astype(dtype, order="C")
                part = _log_sum_exp(block, axes) if is_rounded else reduce.reduce(block, axes)
                total = part.astype(total_type) if total is None else reduce(total, part)
            out[results] = total

    return operate
