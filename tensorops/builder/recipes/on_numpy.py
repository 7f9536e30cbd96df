"""The recipe for host arrays where the compiled loops are not built, or lack a type."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.formulas import Formula
from ...core.layout import Layout, axis_order
from ...core.problem import Scaling
from ...engines.base import Launch
from ...engines.cpu.blas_threads import MOST_WORK_ON_ONE_THREAD, WithinThreadLimit
from ...planner.paths.quick import likeness
from ...planner.paths.step_tree import StepTree
from ...program.launches import whole_call
from ...program.steps import Task
from . import numpy_calls
from .recipe import Prepared, Recipe, executable_of
from .values import RunStep, Value

# A longer call repays planning at once, and the planner may send it to a GPU.
_MOST_SECONDS = 0.02
# NumPy's calls hold a result several times, so a larger one goes to the planner.
_MOST_RESULT_BYTES = 2**22
# NumPy's einsum has this many labels.
_MOST_MODES = 52


@dataclass(slots=True, eq=False)
class NumPyLaunch(Launch):
    compute: numpy_calls.Function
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


def _rough_seconds(tree: StepTree, operand_sizes: Sequence[int], dtype: str) -> float:
    """NumPy has no BLAS for integers, and converts 16-bit floats slowly."""
    elements = math.fsum([*operand_sizes, *map(tree.size, tree.steps)])
    per_element, per_term = 6e-9 if dtype in dtypes.HALVES else 2e-9, 1e-9 if dtypes.KIND[dtype] in "biu" else 5e-11
    return per_element * elements + per_term * math.fsum(map(tree.work, tree.steps))


class _Form(NamedTuple):
    compute: numpy_calls.Function
    seconds: float
    wakes_blas: bool


class NumPyRecipe(Recipe):
    def bind(self, layouts: Sequence[Layout], result: Layout | None = None) -> Prepared | None:
        structure = self.structure
        if (extents := structure.extents(layouts)) is None or structure.one > _MOST_MODES:
            return None
        if any(Formula in map(type, layout.shape) for layout in layouts):  # Views cannot follow formulas.
            return None
        key = likeness(extents, self.options.deterministic)
        if (form := self._forms.get(key, False)) is False:
            form = self._forms.keep(key, self._choose(extents, layouts))
        shape = [extents[mode] for mode in structure.output]
        fresh = [] if structure.has_out else [Layout.dense(shape, structure.dtype, axis_order(len(shape), self.order))]
        every = [*layouts, *fresh]
        if form is None or every[-1].nbytes > _MOST_RESULT_BYTES:
            return None
        launch = NumPyLaunch(form.compute, list(map(_viewer, every)), self.scaling, dtypes.to_numpy(self.scalar_type))
        record = whole_call(WithinThreadLimit(launch) if form.wakes_blas else launch, len(every))
        describer = partial(self._describe, layouts, extents, form.seconds)
        return Prepared(executable_of([record], every[-1], 0, describer), form.seconds, form.seconds / 2)

    def _choose(self, extents: Sequence[int], layouts: Sequence[Layout]) -> _Form | None:
        structure, tree = self.structure, self._tree(extents)
        seconds = _rough_seconds(tree, [math.prod(layout.shape) for layout in layouts], structure.dtype)
        if seconds > _MOST_SECONDS:
            return None
        *terms, output = (tuple([m for m in t if m != structure.one]) for t in (*structure.terms, structure.output))
        types = [dtypes.to_numpy(layout.dtype) for layout in layouts]
        compute = numpy_calls.contraction(tree, terms, output, types, structure.conj, structure.dtype)
        return _Form(compute, seconds, any(tree.work(step) > MOST_WORK_ON_ONE_THREAD for step in tree.steps))

    def _describe(self, layouts: Sequence[Layout], extents: Sequence[int], seconds: float) -> list[Task]:
        """The whole call is one task, whose stages are its steps."""
        structure, count, order = self.structure, len(self.structure.terms), self._result_order(None)
        inputs = [self._given(number, conj) for number, conj in enumerate(structure.conj)]
        step = RunStep.of(inputs, Value(count, order, structure.result_type), structure.dtype, self.scaling)
        problem = step.problem(self._numbers(layouts, extents, order))
        problem = replace(problem, stages=tuple(self._tree(extents).steps.values()))
        return [self._task(step.values, problem, "cpu", "NumPy's calls", seconds)]
