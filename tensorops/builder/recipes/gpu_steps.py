"""The steps of a form on the GPU. Each turns extents and strides into launches by a little arithmetic."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ...core import dtypes
from ...core.problem import Problem, Scaling
from ...core.units import round_up
from ...engines.base import Launch
from ...engines.cublas import Gemm, lean_workspace
from ...engines.kernels import any_shape, general
from ...engines.matrices import Factor, Product
from ...program.launches import Place
from .toolbox import Toolbox
from .values import CallNumbers, Run, RunStep, Value


class Means(Enum):
    """What runs the steps that cuBLAS does not."""

    STAND_INS = auto()
    LOADED_KERNELS = auto()
    ANY_KERNELS = auto()  # the caller waits for those that must be compiled


# A step's launches with their tensors' places, and the workspace that they need. None if a kernel is missing.
Launches = tuple[list[tuple[Launch, Sequence[Place]]], int] | None


class Loops(RunStep):
    """Any step, on one of our kernels that take their shapes at run time."""

    @property
    def kernel(self) -> str:
        if not all(run[0] in self.output.modes for run in self.runs):
            return "general"
        if len(self.inputs) == 2:
            return "multiply"
        return "transpose" if self.inputs[0].dtype == self.output.dtype and not self.scaling else "general"

    def launches(self, numbers: CallNumbers, toolbox: Toolbox, means: Means) -> Launches:
        problem, places = self.problem(numbers), [numbers.places[value.number] for value in self.values]
        if means is Means.STAND_INS:
            return [(toolbox.stand_in(problem), places)], 0
        if (kernel := self.kernel) == "general":
            recipe = general.choose(problem, toolbox.target)
            specs, workspace_bytes = recipe.specs(problem), recipe.workspace_bytes(problem)
        else:
            write = any_shape.transposition if kernel == "transpose" else any_shape.multiplication
            specs, workspace_bytes = [write(problem, toolbox.target.processors)], 0
        launches = [toolbox.kernel(s, self.dtype if self.scaling else None, means is Means.ANY_KERNELS) for s in specs]
        loaded: Any = [(launch, places) for launch in launches if launch]
        return (loaded, workspace_bytes) if len(loaded) == len(specs) else None

    def method(self, means: Means) -> tuple[str, str]:
        return "kernels", "PyTorch's stand-in" if means is Means.STAND_INS else self.kernel


class Matrices(NamedTuple):
    """A value as cuBLAS reads it: column-major matrices whose columns start along `across`."""

    value: Value
    operation: str
    across: Run


class Multiplication(NamedTuple):
    """c = a times b by cuBLAS, for each index of the batch. The host loops over all its runs but the first."""

    a: Matrices
    b: Matrices
    c: Matrices
    rows: Run
    columns: Run
    summed: Run
    batch: Sequence[Run]
    padding: tuple[int, int]  # the rows and the columns are rounded up to multiples of these
    compute: str
    dtype: str
    scaling: Scaling

    @property
    def values(self) -> tuple[Value, ...]:
        return self.a.value, self.b.value, self.c.value

    @property
    def output(self) -> Value:
        return self.c.value

    def gemm(self, numbers: CallNumbers) -> Gemm:
        (a, b, c), volume, (tall, wide) = self[:3], numbers.volume, self.padding
        m, n, k = round_up(volume(self.rows), tall), round_up(volume(self.columns), wide), volume(self.summed)
        in_a, in_b, in_c = (
            numbers.strides[a.value.number],
            numbers.strides[b.value.number],
            numbers.strides[c.value.number],
        )
        left = Factor(0, a.operation, in_a[a.across[0]] if a.across else m if a.operation == "N" else k)
        right = Factor(1, b.operation, in_b[b.across[0]] if b.across else k if b.operation == "N" else n)
        product = Product(m, n, k, left, right, in_c[c.across[0]] if c.across else m, ())
        count, strides = 1, (0, 0, 0)
        if self.batch:
            mode = self.batch[0][0]
            count, strides = volume(self.batch[0]), (in_a.get(mode, 0), in_b.get(mode, 0), in_c[mode])
        return Gemm(product, count, strides, self.compute, lean_workspace(m * n * k * count))

    def launches(self, numbers: CallNumbers, toolbox: Toolbox, means: Means) -> Launches:
        gemm, values = self.gemm(numbers), self.values
        launch = toolbox.gemm(gemm, values[0].dtype, values[2].dtype, self.dtype, bool(self.scaling))
        rounds = [[numbers.places[value.number] for value in values]]
        for run in self.batch[1:]:
            steps = [numbers.strides[v.number].get(run[0], 0) * dtypes.ITEMSIZE[v.dtype] for v in values]
            rounds = [
                [(base, offset + index * step) for (base, offset), step in zip(places, steps)]
                for index in range(numbers.volume(run))
                for places in rounds
            ]
        return [(launch, places) for places in rounds], gemm.workspace_bytes

    def method(self, means: Means) -> tuple[str, str]:
        return "cublas", "gemm"

    def problem(self, numbers: CallNumbers) -> Problem:
        """This is only to describe the step."""
        return RunStep.of(self.values[:2], self.output, self.dtype, self.scaling).problem(numbers)


Step = Loops | Multiplication
