"""The steps of a form on the GPU. Each turns extents and strides into launches by a little arithmetic."""

import itertools
import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ... import caches
from ...core import dtypes
from ...core.problem import Access, Problem, Scaling
from ...core.units import round_up
from ...engines.cublas import Gemm, lean_workspace
from ...engines.kernels import any_shape, general
from ...engines.matrices import Factor, Product
from ...program.launches import LaunchRecord, Place
from .toolbox import Toolbox

# Modes that lie one after another in memory, fastest first, and so act as one.
Run = tuple[int, ...]


class Value(NamedTuple):
    """A tensor of a form. Values are numbered: the operands, the result, and then the temporaries."""

    number: int
    modes: tuple[int, ...]  # fastest first
    dtype: str
    gaps: frozenset[int] = frozenset()  # the modes that do not begin where the faster ones end
    is_orderly: bool = True
    conj: bool = False
    alignment: int = 16

    @property
    def unit(self) -> int | None:
        """The mode of stride 1."""
        return self.modes[0] if self.modes and self.modes[0] not in self.gaps else None


@caches.bounded(1024)
def _neighbours(modes: Sequence[int], gaps: frozenset[int]) -> frozenset[tuple[int, int]]:
    return frozenset([pair for pair in itertools.pairwise(modes) if pair[1] not in gaps])


def runs_of(modes: Sequence[int], values: Sequence[Value]) -> list[Run]:
    """The longest runs that these modes make in all the values. With no values they are one run, in this order."""
    if not values:
        return [tuple(modes)] if modes else []
    if len(modes) < 2:
        return [(mode,) for mode in modes]
    joined, runs = frozenset.intersection(*[_neighbours(v.modes, v.gaps) for v in values]), list[Run]()
    for mode in values[0].modes:
        if mode in modes:
            if runs and (runs[-1][-1], mode) in joined:
                runs[-1] += (mode,)
            else:
                runs.append((mode,))
    return runs


class Sizes(NamedTuple):
    """The numbers of one call."""

    extents: Sequence[int]
    strides: Sequence[dict[int, int]]  # for each value, by mode
    places: Sequence[Place] = ()  # for each value
    scratch_offset: int = 0

    def volume(self, modes: Sequence[int]) -> int:
        return self.extents[modes[0]] if len(modes) == 1 else math.prod([self.extents[mode] for mode in modes])


class Means(Enum):
    """What runs the steps that cuBLAS does not."""

    STAND_INS = auto()
    LOADED_KERNELS = auto()
    ANY_KERNELS = auto()  # the caller waits for those that must be compiled


# A step's launches, and the workspace that they need for themselves. None if a kernel is missing.
Launches = tuple[list[LaunchRecord], int] | None


class Loops(NamedTuple):
    """Any step, on one of our kernels that take their shapes at run time."""

    inputs: tuple[Value, ...]
    output: Value
    dtype: str
    scaling: Scaling
    runs: Sequence[Run]  # the output's in its order, and then the summed ones

    @staticmethod
    def of(inputs: Sequence[Value], output: Value, dtype: str, scaling: Scaling) -> "Loops":
        values, by_owners = (output, *inputs), dict[tuple[bool, ...], list[int]]()
        modes = list(dict.fromkeys([mode for value in values for mode in value.modes]))
        for mode in modes:
            by_owners.setdefault(tuple([mode in value.modes for value in values]), []).append(mode)
        runs = [run for has, own in by_owners.items() for run in runs_of(own, list(itertools.compress(values, has)))]
        return Loops(tuple(inputs), output, dtype, scaling, sorted(runs, key=lambda run: modes.index(run[0])))

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.inputs, self.output

    @property
    def kernel(self) -> str:
        if not all(run[0] in self.output.modes for run in self.runs):
            return "general"
        if len(self.inputs) == 2:
            return "multiply"
        return "transpose" if self.inputs[0].dtype == self.output.dtype and not self.scaling else "general"

    def problem(self, sizes: Sizes) -> Problem:
        *inputs, output = [
            Access(tuple([sizes.strides[v.number].get(run[0], 0) for run in self.runs]), v.dtype, v.alignment, v.conj)
            for v in self.values
        ]
        return Problem(tuple(map(sizes.volume, self.runs)), tuple(inputs), output, self.dtype, self.scaling)

    def launches(self, sizes: Sizes, toolbox: Toolbox, means: Means) -> Launches:
        problem, places = self.problem(sizes), [sizes.places[value.number] for value in self.values]
        if means is Means.STAND_INS:
            return [LaunchRecord(toolbox.stand_in(problem), places)], 0
        if (kernel := self.kernel) == "general":
            recipe = general.choose(problem, toolbox.target)
            specs, workspace_bytes = recipe.specs(problem), recipe.workspace_bytes(problem)
        else:
            write = any_shape.transposition if kernel == "transpose" else any_shape.multiplication
            specs, workspace_bytes = [write(problem, toolbox.target.processors)], 0
        launches = [toolbox.kernel(s, self.dtype if self.scaling else None, means is Means.ANY_KERNELS) for s in specs]
        records = [LaunchRecord(launch, places, sizes.scratch_offset) for launch in launches if launch]
        return (records, workspace_bytes) if len(records) == len(specs) else None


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

    def gemm(self, sizes: Sizes) -> Gemm:
        (a, b, c), volume, (tall, wide) = self[:3], sizes.volume, self.padding
        m, n, k = round_up(volume(self.rows), tall), round_up(volume(self.columns), wide), volume(self.summed)
        in_a, in_b, in_c = sizes.strides[a.value.number], sizes.strides[b.value.number], sizes.strides[c.value.number]
        left = Factor(0, a.operation, in_a[a.across[0]] if a.across else m if a.operation == "N" else k)
        right = Factor(1, b.operation, in_b[b.across[0]] if b.across else k if b.operation == "N" else n)
        product = Product(m, n, k, left, right, in_c[c.across[0]] if c.across else m, ())
        count, strides = 1, (0, 0, 0)
        if self.batch:
            mode = self.batch[0][0]
            count, strides = volume(self.batch[0]), (in_a.get(mode, 0), in_b.get(mode, 0), in_c[mode])
        return Gemm(product, count, strides, self.compute, lean_workspace(m * n * k * count))

    def launches(self, sizes: Sizes, toolbox: Toolbox, means: Means) -> Launches:
        gemm, values = self.gemm(sizes), self.values
        launch = toolbox.gemm(gemm, values[0].dtype, values[2].dtype, self.dtype, bool(self.scaling))
        rounds = [[sizes.places[value.number] for value in values]]
        for run in self.batch[1:]:
            steps = [sizes.strides[v.number].get(run[0], 0) * dtypes.ITEMSIZE[v.dtype] for v in values]
            rounds = [
                [(base, offset + index * step) for (base, offset), step in zip(places, steps)]
                for index in range(sizes.volume(run))
                for places in rounds
            ]
        return [LaunchRecord(launch, places, sizes.scratch_offset) for places in rounds], gemm.workspace_bytes


Step = Loops | Multiplication
