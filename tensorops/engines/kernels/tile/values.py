"""The values that a tiled kernel keeps in shared memory: its inputs, then each stage's result."""

from typing import NamedTuple

from ....core import cards, dtypes
from ....core.lazy import cached_property
from ....core.problem import Problem
from ....core.target import Target
from ...base import sums_in_int32
from ..common.boxes import Box, volume


class Value(NamedTuple):
    modes: tuple[int, ...]  # fastest first; an intermediate's order is settled with its stage
    dtype: str
    is_ordered: bool  # false for an intermediate, whose order is still open

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZE[self.dtype]


class Stage(NamedTuple):
    """One step within a kernel. `reads` and `result` are positions among the values."""

    reads: tuple[int, ...]
    result: int
    modes: frozenset[int]
    summed: frozenset[int]


class Structure:
    """What every tiling of one problem has in common."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.values = [Value(tuple(tensor.modes), tensor.dtype, True) for tensor in problem.inputs]
        self.stages = []
        for reads, modes, result in problem.stage_modes:
            self.stages.append(Stage(reads, len(self.values), modes, modes - result))
            self.values.append(Value(tuple(sorted(result)), problem.held, False))
        self.values[-1] = Value(tuple(problem.kept), problem.dtype, True)
        self.last = self.stages[-1]
        # A box never cuts these modes, because an early stage must finish its sum before the next one starts.
        self.whole = frozenset().union(*(stage.summed for stage in self.stages[:-1]))
        self.words = max(1, dtypes.ITEMSIZE[problem.dtype] // 4)
        self.real_products = 4 if dtypes.is_complex(problem.dtype) else 1
        # The driver reserves 1 KiB of shared memory for each block.
        self.max_shared_bytes = target.shared_bytes - 1024

    @cached_property
    def is_tileable(self) -> bool:
        """Whether each summed mode is in everything that its stage reads, so that filling its overhang is harmless."""
        problem = self.problem
        if problem.reduce not in ("add", "mul") and problem.summed:
            # Overhangs hold the reduction's identity, which must fit the inputs' types and which a stage would alter.
            kinds = {dtypes.KIND[tensor.dtype] for tensor in problem.inputs}
            if problem.stages or (kinds != {"f"} and {tensor.dtype for tensor in problem.inputs} != {problem.dtype}):
                return False
        in_all = all(stage.summed <= set(self.values[v].modes) for stage in self.stages for v in stage.reads)
        return in_all and self.last.summed | self.whole == set(self.problem.summed)

    @cached_property
    def products(self) -> list[tuple[list[int], list[int], str | None]]:
        """For each stage: the modes of its first value alone, those of its last alone, and its factor type."""
        found = []
        for stage in self.stages:
            a, b = self.values[stage.reads[0]].modes, self.values[stage.reads[-1]].modes
            found.append(([m for m in a if m not in b], [m for m in b if m not in a], self.factor_type(stage)))
        return found

    def is_resident(self, value: int, box: Box) -> bool:
        """Whether the value fits one box, so that a block fetches it only once."""
        return all(box[mode] >= self.problem.extents[mode] for mode in self.values[value].modes)

    def footprint(self, box: Box, depth: int = 2) -> int:
        """The bytes of shared memory that a block needs for this box, before padding."""
        inputs = len(self.problem.inputs)
        return sum(
            volume(box, value.modes) * value.itemsize * (depth if n < inputs and not self.is_resident(n, box) else 1)
            for n, value in enumerate(self.values)
        )

    def factor_type(self, stage: Stage) -> str | None:
        """The type in which matrix units may multiply for this stage, losing no precision that was asked for."""
        problem, target = self.problem, self.target
        if len(stage.reads) != 2 or not stage.summed or not problem.is_sum_product:
            return None
        a, b = (self.values[value].dtype for value in stage.reads)
        if a == b == "int8" and sums_in_int32(problem):
            return "int8"
        if dtypes.KIND[problem.dtype] in "biu":
            return None
        if dtypes.part_size(problem.dtype) == 4:
            if a == b and a in dtypes.HALVES and problem.dtype == "float32":
                return a
            if problem.precision != "full":
                return "tf32"
        on_units = cards.rates_of(target.name, target.architecture).double_matrix
        return "float64" if on_units >= target.lanes(problem.dtype) else None

    def matrix_lanes(self, factor: str) -> float:
        """The matrix units' rate that this family's weights go with.

        From Hopper on, the loads of narrow factors are the limit, and the weights were fitted with twice Hopper's rate.
        On slower cards the units are the limit, so their own rate counts.
        """
        target = self.target
        excess = target.matrix_lanes("float16") / cards.HOPPER.half_matrix
        return target.matrix_lanes(factor) * (2 / excess if factor != "float64" and excess >= 1 else 1)
