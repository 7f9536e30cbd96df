"""Long sums of products, cut into chunks whose sums are then added accurately.

The chunks form one more axis of a NumPy call's result, so that one call takes many of them.
"""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import einsum as numpy_einsum  # Bound now, since a program may put ours in its place.
from numpy import matmul  # Bound now, since a program may put ours in its place.

from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.cascade import Cascade
from ...core.layout import Layout
from ...core.problem import Access, Problem
from ..base import Launch
from ..matrices import Product
from .blocks import block_shape, blocks
from .sums import is_long, sum_over

# A sum along contiguous memory is spread over at least this many vector lanes, each with a total of its own.
_LOOP_LANES, _BLAS_LANES = 4, 16
_LOOP_CHUNK = 256
# BLAS is quickest on large products, and takes their sums in runs of its own.
_WIDE_RESULTS, _WIDE_CHUNK = 2**12, 2**14
_BLOCK_ELEMENTS, _WIDE_BLOCK_ELEMENTS = 2**16, 2**22
_Viewer = Callable[[int], np.ndarray]
# The extent of an axis, the mode that it walks (None for no mode), and how many indices of the mode one step takes.
_Axis = tuple[int, int | None, int]


class _Chunks(NamedTuple):
    """Chunks of one length. An input's view has axes that count chunks, then the result's, then one chunk's."""

    counts: list[int]
    sizes: list[int]  # of a block, along the axes that count chunks
    offsets_bytes: list[int]
    viewers: list[_Viewer]


@dataclass(slots=True, eq=False)
class ChunkedLaunch(Launch):
    is_scaled: bool
    groups: list[_Chunks]
    result: _Viewer
    result_sizes: list[int]  # of a block
    sum_chunks: Callable[..., np.ndarray]

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        out = self.result(addresses[-1])
        wide = np.result_type(out, np.float64)
        inputs = [
            [view(address + offset) for view, address, offset in zip(group.viewers, addresses, group.offsets_bytes)]
            for group in self.groups
        ]
        for results in blocks(out.shape, self.result_sizes):
            total: Cascade[np.ndarray] = Cascade(lambda earlier, later: np.add(earlier, later, out=earlier))
            for group, views in zip(self.groups, inputs):
                for chunks in blocks(group.counts, group.sizes):
                    sums = self.sum_chunks(*(view[(*chunks, *results)] for view in views))
                    total.push(sum_over(sums, tuple(range(len(chunks))), wide))
            out[results] = total.total() * alpha if self.is_scaled else total.total()


def _lanes(problem: Problem, product: Product | None) -> int:
    is_contiguous = any(
        problem.extents[mode] >= _LOOP_CHUNK and all(tensor.strides[mode] == 1 for tensor in problem.inputs)
        for mode in problem.summed
    )
    return 1 if not is_contiguous else _BLAS_LANES if product else _LOOP_LANES


def is_needed(problem: Problem, product: Product | None) -> bool:
    if not problem.is_sum_product or dtypes.KIND[problem.dtype] not in "fc" or 0 in problem.extents:
        return False
    terms = problem.volume(problem.summed)
    if product and min(product.m, product.n) > 1:
        return is_long(terms, product.m, product.n, problem.dtype)
    return is_long(terms // _lanes(problem, product), dtype=problem.dtype)


def _multiply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The last three axes of each are the rows, the columns and the sum."""
    return matmul(left[..., 0, :], right[..., 0, :, :].swapaxes(-1, -2))


def _result_axes(problem: Problem, product: Product | None) -> list[_Axis]:
    """Slowest first. Those of a matrix product end with its rows and its columns, even where it has just one."""
    modes: list[int | None] = list(problem.kept[::-1])
    if product:
        own = [mode for mode in problem.kept if mode not in product.batch]
        sides = (problem.inputs[factor.position] for factor in (product.b, product.a))
        modes = [*product.batch[::-1], *(next((mode for mode in own if side.strides[mode]), None) for side in sides)]
    return [(1 if mode is None else problem.extents[mode], mode, 1) for mode in modes]


def _viewer(tensor: Access, axes: Sequence[_Axis]) -> _Viewer:
    strides = tuple(0 if mode is None else tensor.strides[mode] * step * tensor.itemsize for _, mode, step in axes)
    return host_viewer(Layout(tuple(extent for extent, _, _ in axes), strides, tensor.dtype))


def prepare(problem: Problem, product: Product | None, room: int) -> Launch:
    """No temporary has more than `room` elements."""
    chunk, elements = _LOOP_CHUNK * _lanes(problem, product), _BLOCK_ELEMENTS
    if product and min(product.m, product.n) > 1:
        is_wide = product.m * product.n >= _WIDE_RESULTS
        chunk, elements = (_WIDE_CHUNK, _WIDE_BLOCK_ELEMENTS) if is_wide else (dtypes.LONGEST_RUN, elements)
    elif product:
        chunk = dtypes.LONGEST_RUN * _lanes(problem, product)

    # A chunk takes the fastest summed modes whole, and a part of the next one.
    largest = max(problem.inputs, key=problem.size)
    outer = sorted(problem.summed, key=lambda mode: -abs(largest.strides[mode]))
    inner: list[int] = []
    while len(outer) > 1 and problem.volume([*inner, outer[-1]]) <= chunk:
        inner.insert(0, outer.pop())
    cut = outer.pop()
    size = min(problem.extents[cut], chunk // problem.volume(inner))
    full, rest = divmod(problem.extents[cut], size)
    outer_axes, inner_axes = ([(problem.extents[mode], mode, 1) for mode in modes] for modes in (outer, inner))
    kept = _result_axes(problem, product)

    groups: list[_Chunks] = []
    sizes: list[int] = []
    for first, count, length in [(0, full, size), (full * size, 1, rest)][: 1 + (rest > 0)]:
        counts = [*(problem.extents[mode] for mode in outer), count]
        sizes = sizes or block_shape(counts, [extent for extent, _, _ in kept], min(room, elements), 1)
        axes = [*outer_axes, (count, cut, size), *kept, (length, cut, 1), *inner_axes]
        offsets = [first * tensor.strides[cut] * tensor.itemsize for tensor in problem.inputs]
        groups.append(_Chunks(counts, sizes[: len(counts)], offsets, [_viewer(t, axes) for t in problem.inputs]))

    letters, dtype = string.ascii_letters[: len(axes)], dtypes.to_numpy(problem.dtype)
    subscripts = ",".join([letters] * len(problem.inputs)) + "->" + letters[: -1 - len(inner)]

    def sum_chunks(*views: np.ndarray) -> np.ndarray:
        if product:
            return _multiply(views[product.b.position], views[product.a.position])
        return numpy_einsum(subscripts, *views, dtype=dtype, casting="unsafe")

    result = _viewer(problem.output, kept)
    return ChunkedLaunch(bool(problem.scaling), groups, result, sizes[len(outer) + 1 :], sum_chunks)
