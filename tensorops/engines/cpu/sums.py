"""Which sums NumPy takes accurately in one call, and an accurate sum over any axes.

NumPy adds pairwise only along a contiguous axis. Elsewhere, as in einsum and in BLAS's kernels for vectors and small
matrices, it keeps a running total, and 2**18 equal float32 terms then lose all but three digits.
"""

import math

import numpy as np

from ...core.dtypes import LONGEST_RUN, longest_run

# BLAS splits the sum of a product with more multiply-adds than this into runs of a few hundred terms.
_LEAST_BLOCKED_PRODUCT, _LONGEST_BLOCKED_SUM = 2**20, 2**17
_RUN = 128


def is_long(terms: int, rows: int = 1, columns: int = 1, dtype: str = "float32") -> bool:
    """Whether a sum of floats must be taken in chunks. For numpy.matmul, also pass the shape of one result matrix."""
    is_blocked = rows > 1 and columns > 1 and rows * columns * terms > _LEAST_BLOCKED_PRODUCT
    return terms > (_LONGEST_BLOCKED_SUM if is_blocked else longest_run(dtype))


def sum_over(array: np.ndarray, axes: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """numpy.add.reduce in `dtype`, without its loss of digits on long sums. A sum over all axes is a 0-d array."""
    if dtype.kind not in "fc" or math.prod([array.shape[axis] for axis in axes]) <= LONGEST_RUN:
        return np.asarray(np.add.reduce(array, axes, dtype))
    # The longest axis goes first, so that the partial sums are as few as they can be.
    for axis in sorted((axis % array.ndim for axis in axes), key=lambda axis: -array.shape[axis]):
        array = _sum_along(array, axis, dtype)
    return array.squeeze(axes)


def _sum_along(array: np.ndarray, axis: int, dtype: np.dtype) -> np.ndarray:
    """The axis stays, with extent 1."""
    extent = array.shape[axis]
    if extent <= _RUN:
        return np.add.reduce(array, axis, dtype, keepdims=True)
    head, tail = np.split(array, [extent - extent % _RUN], axis)
    runs = head.reshape(*array.shape[:axis], extent // _RUN, _RUN, *array.shape[axis + 1 :])
    total = _sum_along(np.add.reduce(runs, axis + 1, dtype), axis, dtype)
    return np.add(total, np.add.reduce(tail, axis, dtype, keepdims=True), out=total)
