"""A finished tiling as plain data, and the printing of its CUDA source."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....core import dtypes
from ....core.problem import Problem
from ....core.units import round_up
from .. import general
from ..common import box_printing, boxes, printing
from ..common.boxes import Box, Digit, Mover
from ..common.printing import C_TYPES, constants, digit, offset_function
from ..common.spec import OUTPUT, WORKSPACE, KernelSpec
from .shared_memory import Placement
from .stages import PART, LaneStage, Mapped, MatrixStage, count

_FACTORS = {**C_TYPES, "tf32": "Tf32"}
_TOTALS = {"float64": "double", "int8": "int"}


class Slot(NamedTuple):
    """A value in shared memory."""

    dtype: str
    placement: Placement
    copies: int  # one for each round in flight

    @property
    def copy_bytes(self) -> int:
        return round_up(self.placement.length * dtypes.ITEMSIZE[self.dtype], 16)


class Tiling(NamedTuple):
    """The config of a tiled kernel. tile.cuh explains jobs, rounds, splits and parts."""

    box: Box
    kept_order: tuple[int, ...]  # the modes along which jobs are numbered, fastest first
    sum_order: tuple[int, ...]  # the same for the rounds of a job
    threads: int
    blocks_per_processor: int
    blocks: int
    depth: int  # how many rounds' inputs lie in shared memory at once
    stages: tuple[Mapped, ...]
    slots: tuple[Slot, ...]
    movers: tuple[Mover, ...]  # the inputs', then the output's
    splits: int = 1
    finish: general.General | None = None  # the kernel that adds up the splits
    is_persistent: bool = True  # whether a block does many jobs

    @property
    def name(self) -> str:
        stages = ", then ".join(stage.name for stage in self.stages)
        splits = f", {self.splits} splits" * (self.splits > 1)
        splits += ", persistent" * self.is_persistent
        return f"tile {boxes.describe(self.box)}, {self.threads} threads, depth {self.depth}{splits}: {stages}"

    @property
    def shared_bytes(self) -> int:
        return sum(slot.copy_bytes * slot.copies for slot in self.slots)

    def workspace_bytes(self, problem: Problem) -> int:
        return general.shares_bytes(problem, self.splits)

    def specs(self, problem: Problem) -> list[KernelSpec]:
        inputs = tuple(range(len(problem.inputs)))
        if self.finish is None:
            return [self._spec(problem, (*inputs, OUTPUT))]
        shares, total = general.split_sum(problem, self.splits)
        return [self._spec(shares, (*inputs, WORKSPACE)), self.finish.spec(total, (WORKSPACE, WORKSPACE, OUTPUT))]

    def _spec(self, problem: Problem, tensors: tuple[int, ...]) -> KernelSpec:
        return KernelSpec("tile", _source(problem, self), self.blocks, self.threads, self.shared_bytes, tensors)


def _has_subtotals(problem: Problem, tiling: Tiling) -> bool:
    """Whether a sum gains from a second set of sums, which lessens its rounding, and has the registers for it."""
    last, dtype = tiling.stages[-1], problem.dtype
    if dtypes.KIND[dtype] not in "fc" or problem.reduce not in ("add", "logaddexp") or not isinstance(last, LaneStage):
        return False
    # Double precision and log-sum-exp lose digits that matter only in a long running total.
    is_long = problem.volume(problem.summed) > tiling.splits * last.parts * dtypes.longest_run(dtype)
    gains = is_long or (dtype in ("float32", "complex64") and problem.reduce == "add")
    return gains and count(last.sums) * dtypes.ITEMSIZE[dtype] <= 32


def _offsets(name: str, digits: Sequence[Digit], slot: Slot) -> str:
    strides = dict(slot.placement.strides)
    return offset_function(name, [(extent, unit * strides.get(mode, 0)) for mode, extent, unit in digits])


def _lane_lines(stage: LaneStage, a: Slot, b: Slot, c: Slot) -> list[str]:
    sums, inner, outer = count(stage.sums), count(stage.inner), count(stage.outer)
    unroll = max(1, min(4, 96 // (sums * inner)))
    walks = {"item": stage.item, "sum": stage.sums, "inner": stage.inner, "outer": stage.outer}
    return [
        constants("static constexpr unsigned", SUMS=sums, INNER_TERMS=inner, OUTER_TERMS=outer, UNROLL=unroll),
        *(
            _offsets(f"{name}_{walk}", digits, slot)
            for name, slot in (("a", a), ("b", b))
            for walk, digits in walks.items()
        ),
        _offsets("c_item", stage.result_item, c),
        _offsets("c_sum", stage.sums, c),
    ]


def _matrix_lines(stage: MatrixStage, a: Slot, b: Slot, c: Slot) -> list[str]:
    grid, tiles = stage.warp_grid, stage.row_tiles * stage.column_tiles
    units = {"first_row": 16 * stage.row_tiles, "first_column": 8 * stage.column_tiles, "part": 1}
    warp = [Digit(PART, grid[0] * grid[1], 0), Digit(PART, stage.parts, 1), *stage.batch]
    return [
        f"using Factor = {_FACTORS[stage.factor]};",
        f"using Total = {_TOTALS.get(stage.factor, 'float')};",
        constants(
            "static constexpr unsigned",
            ROWS=count(stage.rows),
            COLUMNS=count(stage.columns),
            TERMS=count(stage.terms),
            PARTS=stage.parts,
            ROW_TILES=stage.row_tiles,
            COLUMN_TILES=stage.column_tiles,
            LANE_TERMS=stage.lane_terms,
            STEPS=stage.steps,
            UNROLL=stage.steps if stage.steps * tiles <= 96 and stage.steps <= 16 else 4,
        ),
        *(
            f"static INLINE unsigned {name}(unsigned i) {{ return {digit('i', grid, position)} * {unit}; }}"
            for position, (name, unit) in enumerate(units.items())
        ),
        *(_offsets(f"{name}_warp", warp, slot) for name, slot in (("a", a), ("b", b), ("c", c))),
        _offsets("a_row", stage.rows, a),
        _offsets("a_term", stage.terms, a),
        _offsets("b_column", stage.columns, b),
        _offsets("b_term", stage.terms, b),
        _offsets("c_row", stage.rows, c),
        _offsets("c_column", stage.columns, c),
    ]


def _stage_struct(name: str, stage: Mapped, slots: Sequence[Slot]) -> str:
    values = stage.reads[0], stage.reads[-1], stage.stage.result
    a, b, c = (slots[value] for value in values)
    lines = _lane_lines(stage, a, b, c) if isinstance(stage, LaneStage) else _matrix_lines(stage, a, b, c)
    return printing.struct(
        name,
        [
            " ".join(f"using {role} = Value{value};" for role, value in zip("ABC", values)),
            f"using Sums = {'LaneSums' if isinstance(stage, LaneStage) else 'MatrixSums'}<{name}>;",
            constants("static constexpr unsigned", INPUTS=len(stage.reads), ITEMS=stage.items),
            *lines,
        ],
    )


def _source(problem: Problem, tiling: Tiling) -> str:
    box, inputs = tiling.box, range(len(problem.inputs))
    counts, ragged = boxes.box_counts(problem, box), set(boxes.ragged_modes(problem, box))
    kept, summed = ([Digit(mode, counts[mode], 1) for mode in order] for order in (tiling.kept_order, tiling.sum_order))
    text = [box_printing.preamble(problem, box, kept, summed, tiling.splits), printing.header("tile/stages")]
    rounds, offset_bytes = math.prod(counts[mode] for mode in tiling.sum_order) // tiling.splits, 0
    for n, slot in enumerate(tiling.slots):
        conjugated = n in inputs and problem.inputs[n].conj
        where = {
            "OFFSET_BYTES": offset_bytes,
            "SLOT_BYTES": slot.copy_bytes * (slot.copies > 1),
            "CONJUGATED": conjugated,
        }
        text.append(
            printing.struct(
                f"Value{n}", [f"using T = {C_TYPES[slot.dtype]};", constants("static constexpr int", **where)]
            )
        )
        offset_bytes += slot.copy_bytes * slot.copies
    for n, tensor in enumerate(problem.inputs):
        flags = {"RESIDENT": all(counts[mode] == 1 for mode in tensor.modes)}
        fills = any(mode in ragged for mode in tensor.modes if mode in problem.summed)
        lines = box_printing.mover_lines(problem, box, n, tiling.movers[n])
        lines += box_printing.input_lines(problem, n, tiling.movers[n], fills)
        text.append(
            printing.struct(f"In{n}", [f"using Value = Value{n};", constants("static constexpr bool", **flags), *lines])
        )
    lines = box_printing.mover_lines(problem, box, len(inputs), tiling.movers[-1])
    text.append(printing.struct("Out", lines + box_printing.output_lines(problem)))
    early = [f"Stage{n}" for n in range(len(tiling.stages) - 1)]
    text += [_stage_struct(name, stage, tiling.slots) for name, stage in zip([*early, "Last"], tiling.stages)]
    return "".join(
        [
            *text,
            f"using Inputs = List<{', '.join(f'In{n}' for n in inputs)}>;\n",
            f"using EarlyStages = List<{', '.join(early)}>;\n",
            constants(
                JOBS=math.prod(counts[mode] for mode in tiling.kept_order) * tiling.splits,
                SUM_BOXES=math.prod(counts[mode] for mode in tiling.sum_order),
                SPLITS=tiling.splits,
            ),
            constants("constexpr Index", SPLIT_STRIDE=problem.volume(problem.kept) * (tiling.splits > 1)),
            constants(
                "constexpr int",
                THREADS=tiling.threads,
                BLOCKS_PER_PROCESSOR=tiling.blocks_per_processor,
                DEPTH=tiling.depth,
                HAS_SUBTOTALS=rounds >= 4 and _has_subtotals(problem, tiling),
                ROUNDS_PER_SUBTOTAL=1 << rounds.bit_length() // 2,
                IS_PERSISTENT=tiling.is_persistent,
                PARTS=tiling.stages[-1].parts,
                PART_STRIDE=dict(tiling.slots[-1].placement.strides).get(PART, 0),
            ),
            printing.header("tile/tile"),
        ]
    )
