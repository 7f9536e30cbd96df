"""The steps of a form on the GPU. Each turns extents and strides into launches by a little arithmetic."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...core import dtypes
from ...core.problem import Access, Problem, Scaling, normalised
from ...engines.cublas import Gemm, lean_workspace
from ...engines.kernels import general, transpose
from ...engines.kernels.common.spec import KernelSpec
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


def runs_of(modes: Sequence[int], values: Sequence[Value]) -> list[Run]:
    """The longest runs that these modes make in all the values. With no values they are one run, in this order."""
    if not values:
        return [tuple(modes)] if modes else []
    pairs = [{pair for pair in itertools.pairwise(v.modes) if pair[1] not in v.gaps} for v in values]
    joined, runs = set.intersection(*pairs), list[Run]()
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


# A step's launches, and the workspace that they need for themselves.
Launches = tuple[list[LaunchRecord], int]


class Loops(NamedTuple):
    """Any step, on the general kernel."""

    inputs: tuple[Value, ...]
    output: Value
    dtype: str
    scaling: Scaling = Scaling.NONE

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.inputs, self.output

    def problem(self, sizes: Sizes) -> Problem:
        modes = list(dict.fromkeys([mode for value in self.inputs for mode in value.modes]))
        *inputs, output = (
            Access(tuple([sizes.strides[v.number].get(m, 0) for m in modes]), v.dtype, v.alignment, v.conj)
            for v in self.values
        )
        return normalised([sizes.extents[m] for m in modes], inputs, output, self.dtype, scaling=self.scaling)

    def specs(self, sizes: Sizes, toolbox: Toolbox) -> list[KernelSpec]:
        problem = self.problem(sizes)
        return general.choose(problem, toolbox.target).specs(problem)

    def launches(self, sizes: Sizes, toolbox: Toolbox, stands_in: bool) -> Launches:
        problem, places = self.problem(sizes), [sizes.places[value.number] for value in self.values]
        if stands_in:
            return [LaunchRecord(toolbox.stand_in(problem), places)], 0
        recipe, scalar_type = general.choose(problem, toolbox.target), self.dtype if self.scaling else None
        records = [
            LaunchRecord(toolbox.kernel(s, scalar_type), places, sizes.scratch_offset) for s in recipe.specs(problem)
        ]
        return records, recipe.workspace_bytes(problem)


class Transposition(NamedTuple):
    """A copy that changes no type."""

    source: Value
    output: Value
    runs: Sequence[Run]  # in the output's order

    @property
    def values(self) -> tuple[Value, ...]:
        return self.source, self.output

    def specs(self, sizes: Sizes, toolbox: Toolbox) -> list[KernelSpec]:
        source, output = self.source, self.output
        read, written = sizes.strides[source.number], sizes.strides[output.number]
        columns = [(sizes.volume(run), read[run[0]], written[run[0]]) for run in self.runs]
        itemsize, alignment = dtypes.ITEMSIZE[source.dtype], min(source.alignment, output.alignment)
        return [transpose.spec(columns, itemsize, alignment, source.conj, toolbox.target.processors)]

    def launches(self, sizes: Sizes, toolbox: Toolbox, stands_in: bool) -> Launches:
        if stands_in:
            return Loops((self.source,), self.output, self.output.dtype).launches(sizes, toolbox, stands_in)
        places = sizes.places[self.source.number], sizes.places[self.output.number]
        return [LaunchRecord(toolbox.kernel(self.specs(sizes, toolbox)[0], None), places)], 0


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
        m, n, k = -(-volume(self.rows) // tall) * tall, -(-volume(self.columns) // wide) * wide, volume(self.summed)
        in_a, in_b, in_c = sizes.strides[a.value.number], sizes.strides[b.value.number], sizes.strides[c.value.number]
        left = Factor(0, a.operation, in_a[a.across[0]] if a.across else m if a.operation == "N" else k)
        right = Factor(1, b.operation, in_b[b.across[0]] if b.across else k if b.operation == "N" else n)
        product = Product(m, n, k, left, right, in_c[c.across[0]] if c.across else m, ())
        count, strides = 1, (0, 0, 0)
        if self.batch:
            mode = self.batch[0][0]
            count, strides = volume(self.batch[0]), (in_a.get(mode, 0), in_b.get(mode, 0), in_c[mode])
        return Gemm(product, count, strides, self.compute, lean_workspace(m * n * k * count))

    def specs(self, sizes: Sizes, toolbox: Toolbox) -> list[KernelSpec]:
        return []

    def launches(self, sizes: Sizes, toolbox: Toolbox, stands_in: bool) -> Launches:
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


Step = Loops | Transposition | Multiplication
