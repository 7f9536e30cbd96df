"""A pointwise step through NumPy, a box at a time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....arrays.adapter import host_viewer
from ....core import dtypes
from ....core.functions.pointwise import Instruction, Pointwise
from ....core.layout import Layout
from ...base import Compiled, Launch

# All the values of a box are held at once. NumPy's overhead needs a least number of points all the same.
_MOST_VALUES, _FEWEST_POINTS = 2**17, 2**10


def _evaluate(instruction: Instruction, values: Sequence[Any]) -> Any:
    op, dtype = instruction.op, dtypes.to_numpy(instruction.dtype)
    if op == "number":
        return np.array(instruction.detail, dtype)
    if op == "cast":
        is_real = dtype.kind not in "cb"
        return (values[0].real if is_real and values[0].dtype.kind == "c" else values[0]).astype(dtype)
    if op == "dot":
        products = map(np.multiply, values[::2], values[1::2])
        return sum(products, next(products))
    if op == "complex":
        joined = np.empty(np.broadcast(*values).shape, dtype)
        joined.real, joined.imag = values
        return joined
    return getattr(np, op)(*values)


@dataclass(slots=True, eq=False)
class NumPyLaunch(Launch):
    problem: Pointwise
    box: tuple[int, ...]

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        problem, arrays = self.problem, dict[tuple[int, int], np.ndarray]()
        for n, (tensor, source) in enumerate(zip(problem.tensors, (*problem.sources, -1))):
            shape = tuple(extent if stride else 1 for extent, stride in zip(problem.extents, tensor.strides))
            view = host_viewer(Layout(shape, tuple(s * tensor.itemsize for s in tensor.strides), tensor.dtype))
            arrays |= {(n, offset): view(addresses[source] + offset * tensor.itemsize) for offset in problem.offsets[n]}
        outputs = [arrays[len(problem.inputs), offset] for offset, _ in problem.stores]
        if problem.summed:
            outputs[0][...] = 0
        for corner in itertools.product(*map(range, [0] * len(self.box), problem.extents, self.box)):
            self._run_box([slice(first, first + side) for first, side in zip(corner, self.box)], arrays, outputs)

    def _run_box(self, ranges: list[slice], arrays: dict[Any, np.ndarray], outputs: list[np.ndarray]) -> None:
        def within(array: np.ndarray) -> np.ndarray:
            index: Any = [own if extent > 1 else slice(None) for own, extent in zip(ranges, array.shape)]
            return array[(*index, ...)]

        problem, values = self.problem, list[Any]()
        for own in problem.instructions:
            is_load = own.op == "load"
            values.append(within(arrays[own.detail]) if is_load else _evaluate(own, [values[n] for n in own.reads]))
        for output, (_, value) in zip(map(within, outputs), problem.stores):
            if problem.summed:
                shape = [len(range(extent)[own]) for extent, own in zip(problem.extents, ranges)]
                output += np.broadcast_to(values[value], shape).sum(tuple(problem.summed), output.dtype, keepdims=True)
            else:
                output[...] = values[value]


@dataclass(frozen=True)
class InNumPy:
    def compile(self, problem: Pointwise) -> Compiled:
        points = max(_FEWEST_POINTS, _MOST_VALUES // len(problem.instructions))
        return Compiled((NumPyLaunch(problem, problem.box(points, first_run=4)),))
