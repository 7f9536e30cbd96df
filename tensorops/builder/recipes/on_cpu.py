"""The recipe for host arrays of any framework, on their addresses: NumPy's calls, or the compiled loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import native
from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.layout import Layout, axis_order
from ...core.problem import Scaling
from ...engines.base import Launch
from ...engines.cpu.blas_threads import MOST_WORK_ON_ONE_THREAD, WithinThreadLimit
from ...program.launches import whole_call
from . import on_numpy
from .cpu_steps import Steps
from .order import cpu_seconds, likeness
from .recipe import Bound, Recipe, Successor, executable_of

# A call with longer steps repays planning at once, and the planner may send it to a GPU.
_MOST_SECONDS = 0.02
# Choosing a step's loops takes about this long. A call that cannot repay that at once starts on NumPy.
_SETUP_SECONDS = 8e-4
# NumPy adds to `out` by way of a temporary as large.
_MOST_TEMPORARY_BYTES = 2**16
# NumPy's calls hold a result several times, so a larger one goes to the loops or to the planner.
_MOST_COPIED_BYTES = 2**22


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


class _Form(NamedTuple):
    in_numpy: on_numpy.Function
    seconds: float  # in NumPy
    steps: Steps | None
    setup_seconds: float  # of the steps
    wakes_blas: bool


class CpuRecipe(Recipe):
    def __init__(self, *arguments: Any, serves_torch: bool) -> None:
        super().__init__(*arguments)
        self.serves_torch = serves_torch

    def bind(self, layouts: Sequence[Layout], result: Layout | None = None) -> Bound | None:
        structure = self.structure
        if (extents := structure.extents(layouts)) is None or structure.one > on_numpy.MOST_MODES:
            return None
        key = likeness(extents, self.options.deterministic)
        if (form := self._forms.get(key, False)) is False:
            form = self._remember(key, self._form(extents, layouts))
        if form is None:
            return None
        if not structure.has_out:
            shape = [extents[mode] for mode in structure.output]
            layouts = [*layouts, Layout.dense(shape, structure.dtype, axis_order(len(shape), self.order))]
        seconds, successor, is_large = form.seconds, None, layouts[-1].nbytes > _MOST_COPIED_BYTES
        if form.steps:
            successor = Successor(partial(form.steps.bind, extents, layouts), form.setup_seconds)
            needs_no_copy = is_large or (self.scaling.reads_out and layouts[-1].nbytes > _MOST_TEMPORARY_BYTES)
            # BLAS's threads go on spinning, and PyTorch's threads then wait for a core.
            disturbs_torch = form.wakes_blas and self.serves_torch
            is_urgent = needs_no_copy or disturbs_torch or seconds / 2 > successor.setup_seconds
            if is_urgent and (executable := successor.make()):
                return Bound(executable, seconds / 2, seconds / 8)
        if is_large:
            return None
        scalar_type = dtypes.to_numpy(self.scalar_type)
        launch: Launch = NumPyLaunch(form.in_numpy, list(map(_viewer, layouts)), self.scaling, scalar_type)
        launch = WithinThreadLimit(launch) if form.wakes_blas else launch
        executable = executable_of([whole_call(launch, len(structure.terms))], layouts[-1], 0)
        return Bound(executable, seconds, seconds / 2, successor=successor)

    def _form(self, extents: Sequence[int], layouts: Sequence[Layout]) -> _Form | None:
        structure, tree = self.structure, self._tree(extents)
        sizes, count = [math.prod(layout.shape) for layout in layouts], max(1, len(tree.steps))
        steps = Steps(structure, tree, self.scaling, self.options.deterministic) if native.cpu_loops else None
        seconds = cpu_seconds(tree, sizes, structure.dtype)
        if (cpu_seconds(tree, sizes, "float32") / count if steps else seconds) > _MOST_SECONDS:
            return None
        *terms, output = (tuple([m for m in t if m != structure.one]) for t in (*structure.terms, structure.output))
        types = [dtypes.to_numpy(layout.dtype) for layout in layouts]
        in_numpy = on_numpy.contraction(tree, terms, output, types, structure.conj, structure.dtype)
        wakes_blas = any(tree.work(step) > MOST_WORK_ON_ONE_THREAD for step in tree.steps)
        return _Form(in_numpy, seconds, steps, count * _SETUP_SECONDS, wakes_blas)
