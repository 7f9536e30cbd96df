"""The recipe for host arrays of any framework, as one launch on their addresses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.layout import Layout, axis_order
from ...core.problem import Scaling
from ...engines.base import Launch
from ...program.launches import whole_call
from . import on_numpy
from .order import cpu_seconds, likeness
from .recipe import Bound, Recipe, executable_of

# A longer call repays planning at once, and the planner may send it to a GPU.
_MOST_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class NumPyLaunch(Launch):
    compute: on_numpy.Function
    viewers: Sequence[Callable[[int], np.ndarray]]  # the operands', then the result's
    scaling: Scaling
    scalar_type: np.dtype

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        *operands, out = [view(address) for view, address in zip(self.viewers, addresses)]
        value = self.compute(*operands)
        if self.scaling:
            value = value * self.scalar_type.type(alpha)
        if self.scaling.reads_out:
            value = value + out * self.scalar_type.type(beta)
        out[...] = value


def _viewer(layout: Layout) -> Callable[[int], np.ndarray]:
    if 1 in layout.shape:
        strides = tuple([stride for stride, extent in zip(layout.byte_strides, layout.shape) if extent > 1])
        layout = Layout(tuple([extent for extent in layout.shape if extent > 1]), strides, layout.dtype)
    return host_viewer(layout)


class CpuRecipe(Recipe):
    def bind(self, layouts: Sequence[Layout], result: Layout | None = None) -> Bound | None:
        structure = self.structure
        if (extents := structure.extents(layouts)) is None:
            return None
        key = likeness(extents, self.options.deterministic)
        compute, seconds = self._forms.get(key) or self._remember(key, self._form(extents, layouts))
        if compute is None:
            return None
        if not structure.has_out:
            shape = [extents[mode] for mode in structure.output]
            layouts = [*layouts, Layout.dense(shape, structure.dtype, axis_order(len(shape), self.order))]
        launch = NumPyLaunch(compute, list(map(_viewer, layouts)), self.scaling, dtypes.to_numpy(self.scalar_type))
        return Bound(executable_of([whole_call(launch, len(structure.terms))], layouts[-1], 0), seconds, seconds / 2)

    def _form(self, extents: Sequence[int], layouts: Sequence[Layout]) -> tuple[on_numpy.Function | None, float]:
        structure, tree = self.structure, self._tree(extents)
        seconds = cpu_seconds(tree, [math.prod(layout.shape) for layout in layouts])
        if seconds > _MOST_SECONDS or structure.one > on_numpy.MOST_MODES:
            return None, seconds
        *terms, output = (tuple([m for m in t if m != structure.one]) for t in (*structure.terms, structure.output))
        types = [dtypes.to_numpy(layout.dtype) for layout in layouts]
        return on_numpy.contraction(tree, terms, output, types, structure.conj, structure.dtype), seconds
