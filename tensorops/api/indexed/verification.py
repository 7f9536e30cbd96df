"""What a call with indices should give, by NumPy's own indexing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import opt_einsum

from ...arrays import to_host
from ...core.indexed.expression import Term
from ...core.options import Options
from ..verification import _Reference
from .contraction import read
from .index import Index
from .passes import Library, in_passes

# The gathered operands of so many terms are held at a time.
_MOST_TERMS = 2**23
_MOST_LONG_DOUBLE_TERMS = 10**8


def _einsum(arrays: Sequence[np.ndarray], terms: Sequence[Term], output: Term) -> np.ndarray:
    *inputs, result = ("".join(map(opt_einsum.get_symbol, term)) for term in (*terms, output))
    return np.asarray(opt_einsum.contract(",".join(inputs) + "->" + result, *arrays))


def _added_at(shape: Sequence[int], places: tuple[np.ndarray, ...], values: np.ndarray) -> np.ndarray:
    sums = np.zeros(shape, values.dtype)
    np.add.at(sums, places, values)
    return sums


def host_indices(indices: Any) -> Any:
    """Copy them before the call, which may overwrite one through `out`."""
    if not hasattr(indices, "items"):
        return indices
    return {name: index if type(index) is Index else to_host(index) for name, index in indices.items()}


class IndexedReference(_Reference):
    def __init__(
        self, subscripts: Any, indices: Any, sizes: Any, got: np.ndarray, arrays: Sequence[np.ndarray], *scaling: Any
    ) -> None:
        self._arrays, (self._alpha, self._beta, self._old) = arrays, scaling
        contraction, self._extents, given = read(subscripts, arrays, indices, sizes, tuple(Options()), got)
        self._expression = expression = contraction.expression
        self._indices = [index.to_numpy() if type(index) is Index else index.astype(np.int64) for index in given]
        self._terms = math.prod([self._extents[mode] for mode in expression.looped])
        scatters = expression.lookups_in(expression.output)
        kept = set(expression.spanned(expression.output))
        repeats = [np.unique(self._indices[picked], return_counts=True)[1].max(initial=0) for picked, _ in scatters]
        summed = [self._extents[mode] for mode in expression.looped if mode not in kept]
        self.longest_sum = math.prod([*summed, *map(int, repeats)])
        self._has_one_order = len(arrays) == 1

    def _einsum(self, arrays: Sequence[np.ndarray], in_steps: bool = False) -> np.ndarray:
        expression, extents = self._expression, list(self._extents)
        cut = max([m for _, modes in expression.lookups for m in modes], key=extents.__getitem__, default=None)
        library = Library(np.transpose, np.broadcast_to, np.arange, _einsum, _added_at)
        if cut is None or self._terms <= _MOST_TERMS:
            return np.asarray(in_passes(expression, extents, arrays, self._indices, library))
        total = np.zeros([extents[mode] for mode in expression.output], arrays[0].dtype)
        whole, size = extents[cut], max(1, extents[cut] * _MOST_TERMS // self._terms)
        for start in range(0, whole, size):
            extents[cut] = min(size, whole - start)
            *parts, target = (
                array[(*[slice(start, start + size) if mode == cut else slice(None) for mode in term], ...)]
                for array, term in zip(
                    (*arrays, *self._indices, total),
                    (*expression.terms, *(modes for _, modes in expression.lookups), expression.output),
                )
            )
            target += in_passes(expression, extents, parts[: len(arrays)], parts[len(arrays) :], library)
        return total

    def is_cheap(self) -> bool:
        return self._terms <= _MOST_LONG_DOUBLE_TERMS
