"""NumPy views of a problem's tensors."""

from collections.abc import Callable, Sequence

import numpy as np

from ...arrays.adapter import host_viewer
from ...core.layout import Layout
from ...core.problem import Access, Problem


def viewer(problem: Problem, tensor: Access, modes: Sequence[int]) -> Callable[[int], np.ndarray]:
    """One axis for each of `modes`, with stride 0 where the tensor lacks it."""
    shape = tuple(problem.extents[m] for m in modes)
    return host_viewer(Layout(shape, tuple(tensor.strides[m] * tensor.itemsize for m in modes), tensor.dtype))
