"""An index that picks a matrix, on the CPU: the rows are sorted, and each group is one of many products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arrays.adapter import host_viewer
from ...core.indexed.nest import IndexedProblem
from ...core.indexed.products import Matrices
from ...core.layout import Layout
from ...core.problem import Access, Scaling
from ...core.target import CPU
from ..base import Compiled, Launch
from ..grouped.problem import matrix_products
from . import grouped


def _sorted_shapes(problem: IndexedProblem, modes: Matrices) -> list[tuple[int, ...]]:
    """Give the shapes of the two tensors that have the entries, once they are sorted."""
    extents, entries = problem.extents, problem.volume(problem.ordered)
    widths = modes.row if modes.scatters else modes.term, modes.column
    return [(entries, extents[modes.inner], extents[modes.batch], extents[width]) for width in widths]


@dataclass(slots=True, eq=False)
class _PickedLaunch(Launch):
    problem: IndexedProblem
    modes: Matrices

    def _listed(self, address: int, tensor: Access, width: int) -> np.ndarray:
        problem, modes = self.problem, (*self.problem.ordered, self.modes.inner, self.modes.batch, width)
        strides = tuple([tensor.strides[mode] * tensor.itemsize for mode in modes])
        return host_viewer(Layout(tuple([problem.extents[mode] for mode in modes]), strides, tensor.dtype))(address)

    def _multiply(self, ends: np.ndarray, addresses: Sequence[int], alpha: Any, beta: Any) -> None:
        """The addresses are those of the left operand, the right one and the result, sorted if they have entries."""
        problem, modes, ((picked, _),) = self.problem, self.modes, self.problem.lookups
        batches, inner, rows, columns, terms = (problem.extents[mode] for mode in modes[2:])
        left, right = problem.inputs[modes.left], problem.inputs[1 - modes.left]
        group, batch = np.indices((len(ends), batches)).reshape(2, -1)
        lengths = np.diff(ends, prepend=0).astype(np.int64)[group] * inner
        first = (ends[group].astype(np.int64) * inner - lengths) * batches + batch

        def of_picked(tensor: Access, row: int, column: int) -> tuple[Any, int, int]:
            strides = tensor.strides
            return group * strides[picked] + batch * strides[modes.batch], strides[row], strides[column]

        # The loops write along a result's rows, so each product is given as its transpose.
        by_columns = first * columns, 1, batches * columns
        sizes: tuple[Any, ...]
        if modes.scatters:
            sizes = columns, rows, lengths
            views = by_columns, (first * rows, batches * rows, 1), of_picked(problem.output, modes.column, modes.row)
        else:
            sizes = columns, lengths, terms
            views = of_picked(right, modes.column, modes.term), (first * terms, 1, batches * terms), by_columns
        table = np.empty((len(group), 4, 3), np.int64)
        for place, own in enumerate((sizes, *views)):
            table[:, place] = np.stack(np.broadcast_arrays(*own), axis=-1)
        tensors = tuple([Access((), problem.dtype, conj=own.conj) for own in (right, left, problem.output)])
        scaling = problem.scaling if modes.scatters else min(problem.scaling, Scaling.ALPHA)
        products = matrix_products(table[:, 0], table[:, 1:].swapaxes(0, 1), tensors, problem.dtype, scaling)  # type: ignore[arg-type]
        for launch in grouped.offer(products, CPU).config.compile(products).launches:
            launch.start([addresses[1], addresses[0], addresses[2]], 0, 0, alpha, beta)

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        problem, modes, ((picked, _),) = self.problem, self.modes, self.problem.lookups
        left, right, shapes = modes.left, 1 - modes.left, _sorted_shapes(problem, modes)
        order = host_viewer(Layout.dense(shapes[0][:1], "int32"))(addresses[-4])
        ends = host_viewer(Layout.dense((problem.extents[picked],), "int32"))(addresses[-3])
        places = np.unravel_index(order, [problem.extents[mode] for mode in problem.ordered])
        layouts = [Layout.dense(shape, problem.dtype) for shape in shapes]
        starts = workspace, workspace + layouts[0].nbytes
        first, second = (host_viewer(layout)(start) for layout, start in zip(layouts, starts))

        def sort(position: int, width: int, target: np.ndarray) -> None:
            listed = self._listed(addresses[position], problem.inputs[position], width)
            if len(places) == 1:
                np.take(listed, order, 0, target, mode="clip")  # The other modes would buffer the result.
            else:
                target[...] = listed[places]

        sort(left, modes.row if modes.scatters else modes.term, first)
        if modes.scatters:
            sort(right, modes.column, second)
            self._multiply(ends, (*starts, addresses[-1]), alpha, beta)
            return
        self._multiply(ends, (starts[0], addresses[right], starts[1]), alpha, 0)
        out = self._listed(addresses[-1], problem.output, modes.column)
        out[places] = second + beta * out[places] if problem.scaling.reads_out else second


def compile_products(problem: IndexedProblem, modes: Matrices) -> Compiled:
    """All its tensors have the type of its arithmetic."""
    sorted_bytes = sum(Layout.dense(shape, problem.dtype).nbytes for shape in _sorted_shapes(problem, modes))
    return Compiled((_PickedLaunch(problem, modes),), sorted_bytes)
