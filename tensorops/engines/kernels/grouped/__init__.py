"""The kernels for grouped problems. Each reads all its sizes from tables, so it is compiled once for each type."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ....core import dtypes, needs
from ....core.problem import Access, Problem, Scaling
from ....core.target import Target
from ....cuda.device import Device
from ....cuda.kernels import load_kernel
from ....cuda.streams import beside_captures
from ....threads import Team
from ...base import Candidate, multiply_adds, soft_max
from ...grouped.problem import BATCH, COLUMNS, ELEMENTS, METHODS, ROWS, TERMS, THIN, TILES, Grouped
from ...grouped.tables import STAGE, Tables, cut, cut_each, padded_totals, tables_of
from ..common import printing
from ..common.spec import OUTPUT, KernelSpec

_STRIP = 8
# The choices below were set on an H200, on the cases of benchmarks/blocks.py.
# The large tile is for sums longer than this, with more tiles than these for each multiprocessor.
_LONG_SUM, _MANY_TILES = 512, 8
# The method THIN: a block's threads and most rows, and the jobs that each multiprocessor should get.
_THIN_THREADS, _THIN_ROWS, _THIN_JOBS = 256, 2048, 6
# Its limits: the digits of a row, the terms, the columns, and the bytes of b.
_THIN_DIGITS, _THIN_TERMS, _THIN_COLUMNS, _THIN_BYTES = 4, 64, 128, 2**15
# The other methods' threads; the most elements that one takes, once each multiprocessor has so many jobs.
_THREADS, _ELEMENT_ROUNDS, _ELEMENT_JOBS = 256, 4, 16
_COPIED_LINES, _COPIED_BYTES = 256, 2**15
# A sum is cut where a job would take more than this share of the whole launch, but not into fewer stages than these.
_LONGEST_SHARE, _FEWEST_STAGES = 0.7, 6
_LAUNCH_SECONDS, _SHARE_OF_PEAK = 5e-6, 0.6


class Tile(NamedTuple):
    """The choices of tile_sums.cuh."""

    rows: int
    columns: int
    warps_down: int = 2
    warps_across: int = 2
    slots: int = 3
    resident: int = 2  # blocks on one multiprocessor
    on_matrix_units: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def shared_bytes(self, dtype: str) -> int:
        stages, sums = self.slots * (self.rows + self.columns) * STAGE, self.columns * (self.rows + 2)
        return max(stages, sums) * dtypes.ITEMSIZE[dtype]

    def source(self) -> str:
        """The text of tile_sums.cuh with what it needs. It follows a prelude."""
        sizes = {"TILE_ROWS": self.rows, "TILE_COLUMNS": self.columns, "SLOTS": self.slots, "RESIDENT": self.resident}
        return (
            printing.constants("constexpr int", WARPS_DOWN=self.warps_down, WARPS_ACROSS=self.warps_across, **sizes)
            + printing.constants("constexpr bool", ON_MATRIX_UNITS=self.on_matrix_units)
            + printing.header("grouped/fragments")
            + printing.header("grouped/tile_sums")
        )


def has_matrix_units(dtype: str, target: Target) -> bool:
    """Whether the units for doubles are the quickest way to multiply this type."""
    if dtypes.KIND[dtype] not in "fc" or needs.unmet("tiled kernels", target):
        return False
    return target.matrix_lanes("float64") >= target.lanes(dtype) / (1 if dtypes.part_size(dtype) == 8 else 2)


def tile_for(dtype: str, target: Target) -> Tile:
    if has_matrix_units(dtype, target):
        return Tile(64 if dtypes.is_complex(dtype) else 128, 64, on_matrix_units=True)
    return Tile(64, 32 if dtypes.ITEMSIZE[dtype] > 8 else 64, slots=2, resident=3)


def _tiles(dtype: str, target: Target) -> tuple[Tile, Tile]:
    """The tile for most problems, whose blocks hide each other's starts and ends, and that for the largest."""
    large = tile_for(dtype, target)
    return Tile(64, 64, slots=2, resident=4, on_matrix_units=True) if large.rows > 64 else large, large


def _tile_of(problem: Grouped, target: Target) -> Tile:
    usual, large = _tiles(problem.dtype, target)
    results = problem.sizes[:TERMS].prod(axis=0)
    is_deep = results @ problem.sizes[TERMS] > _LONG_SUM * results.sum()
    return large if is_deep and results.sum() > _MANY_TILES * large.rows * large.columns * target.processors else usual


def fits_thin(problem: Grouped, target: Target) -> bool:
    """Whether the method THIN can stand for TILES."""
    columns, terms = problem.sizes[COLUMNS], problem.sizes[TERMS]
    held_bytes = (np.ceil(columns / 8) * 8 * np.ceil(terms / 4) * 4).max() * dtypes.ITEMSIZE[problem.dtype]
    is_small = terms.max() <= _THIN_TERMS and columns.max() <= _THIN_COLUMNS and held_bytes <= _THIN_BYTES
    has_few_digits = problem.kinds[ROWS].extents.shape[1] <= _THIN_DIGITS and not problem.needs_wide_indices
    return bool(is_small) and has_few_digits and has_matrix_units(problem.dtype, target)


@cache
def kernel(
    method: str, tile: Tile, dtype: str, types: tuple[str, ...], is_wide: bool = False, has_addresses: bool = False
) -> KernelSpec:
    """A method's kernel, with no grid yet. `types` are those of a, b and the result."""
    itemsize = dtypes.ITEMSIZE[dtype]
    source = (
        printing.prelude(Problem((), (), Access((), dtype), dtype, Scaling.DEVICE), is_wide)
        + "".join(f"using {name} = {printing.C_TYPES[own]};\n" for name, own in zip(("A", "B", "Out"), types))
        + printing.constants("constexpr bool", HAS_ADDRESSES=has_addresses)
        + printing.header("grouped/table")
    )
    if method == TILES:
        source, threads, shared_bytes = source + tile.source(), tile.threads, tile.shared_bytes(dtype)
    elif method == THIN:
        limits = {"MOST_DIGITS": _THIN_DIGITS, "MOST_TERMS": _THIN_TERMS, "MOST_COLUMNS": _THIN_COLUMNS}
        source += printing.constants("constexpr int", RESIDENT=1 if dtypes.is_complex(dtype) else 2, **limits)
        threads, shared_bytes = _THIN_THREADS, 32 * (_THIN_TERMS + _THIN_COLUMNS) + 16 + _THIN_BYTES
    elif method == ELEMENTS:
        source += f"using Wide = {printing.C_TYPES[dtypes.promote([dtype, 'float64'])]};\n"
        threads, shared_bytes = _THREADS, 16 * _THREADS
    else:
        source += printing.constants("constexpr int", MOST_LINES=_COPIED_LINES)
        threads, shared_bytes = _THREADS, _COPIED_LINES * ((32 if is_wide else 16) + itemsize) + _COPIED_BYTES
    if method != TILES:
        source += printing.constants("constexpr int", THREADS=threads) + printing.header("grouped/fragments")
    return KernelSpec(f"grouped_{method}", source + printing.header(f"grouped/{method}"), 0, threads, shared_bytes, ())


@cache
def load_all(dtype: str, device: Device) -> None:
    """Compile a type's kernels side by side, so that no later structure waits for one."""
    methods = [method for method in METHODS if method != THIN or has_matrix_units(dtype, device.target)]
    tiles = _tiles(dtype, device.target)
    specs = list({kernel(method, tile, dtype, (dtype,) * 3, False, False) for method in methods for tile in tiles})

    def load(spec: KernelSpec) -> None:
        with device.current(), beside_captures():
            load_kernel(spec.source, spec.name, spec.shared_bytes, device)

    with Team(len(specs)) as team:  # NVRTC releases the interpreter's lock.
        team.map(load, specs)


def _lanes(problem: Grouped, processors: int) -> int:
    """How many threads share a sum: enough to read runs of terms, and to fill the card."""
    batch, _, _, terms = problem.sizes
    typical = (batch * terms * terms).sum() / max(1, (batch * terms).sum())
    to_fill = 4 * _THREADS * processors / batch.sum()
    wanted = min(max(to_fill, 32 * any(problem.along_terms)), typical / 4, _THREADS)
    return 1 << int(max(1, wanted)).bit_length() - 1


def wanted_parts(problem: Grouped, target: Target) -> np.ndarray:
    """For each product, into how many parts to cut its sum, so that a few long jobs do not leave the card idle."""
    batch, rows, columns, terms = problem.kinds
    if problem.method == TILES:
        tile = _tile_of(problem, target)
        down, across = padded_totals(rows, _STRIP) * _STRIP, padded_totals(columns, _STRIP) * _STRIP
        jobs = batch.totals * -(-down // tile.rows) * -(-across // tile.columns)
        at_once, fewest = tile.resident * target.processors, _FEWEST_STAGES
    elif problem.method == ELEMENTS:
        lanes = _lanes(problem, target.processors)
        jobs, at_once, fewest = -(-batch.totals * lanes // _THREADS), 4 * target.processors, max(lanes // 2, 4)
    else:
        return batch.counts
    stages = padded_totals(terms, STAGE)
    longest = max(fewest, int(_LONGEST_SHARE * (jobs @ stages) / at_once))
    return batch.counts if stages.max() <= 2 * longest else np.maximum(1, -(-stages // longest))


class GroupedConfig(NamedTuple):
    tile: Tile
    processors: int

    def _tables(self, problem: Grouped) -> Tables:
        batch, rows, columns, _ = problem.kinds
        if problem.method == ELEMENTS:
            lanes = _lanes(problem, self.processors)
            rounds = np.clip(
                int(batch.totals.sum()) * lanes // (_ELEMENT_JOBS * _THREADS * self.processors), 1, _ELEMENT_ROUNDS
            )
            spans = cut(batch, 1, _THREADS // lanes * rounds), cut(rows, 1, 1), cut(columns, 1, 1)
            return tables_of(problem, *spans, lanes)
        if problem.method == TILES:
            # Warps take fragments in turns, so a tile takes as long as if every turn were full.
            height, width = 16 * self.tile.warps_down, 8 * self.tile.warps_across
            sides = cut(rows, _STRIP, self.tile.rows, height), cut(columns, _STRIP, self.tile.columns, width)
        elif problem.method == THIN:
            share = int(problem.sizes[BATCH] @ problem.sizes[ROWS]) // (_THIN_JOBS * self.processors)
            each = np.clip(share // _THIN_THREADS * _THIN_THREADS, _THIN_THREADS, _THIN_ROWS)
            sides = cut_each(rows, 32, each), cut(columns, 1, _THIN_COLUMNS)
        else:
            elements = _COPIED_BYTES // dtypes.ITEMSIZE[problem.dtype]
            down = cut(rows, 1, np.clip(elements // columns.totals, 96, _COPIED_LINES))
            sides = down, cut(columns, 1, np.minimum(elements // -(-rows.totals // down.counts), _COPIED_LINES))
        return tables_of(problem, cut(batch, 1, 1), *sides)

    def specs(self, problem: Grouped) -> list[KernelSpec]:
        types = problem.inputs[0].dtype, problem.inputs[-1].dtype, problem.output.dtype
        bare = kernel(
            problem.method, self.tile, problem.dtype, types, problem.needs_wide_indices, problem.has_addresses
        )
        jobs, header, content = self._tables(problem)
        return [bare._replace(blocks=jobs, tensors=(0, len(problem.inputs) - 1, OUTPUT), shape=header, table=content)]

    def workspace_bytes(self, problem: Grouped) -> int:
        return 0


def offer(problem: Grouped, target: Target) -> Candidate:
    """The problem must have at least one product."""
    arithmetic = multiply_adds(problem) / (target.matrix_lanes(problem.dtype) * target.clocks_per_second)
    seconds = _LAUNCH_SECONDS + soft_max(arithmetic, problem.bytes_moved / target.bytes_per_second) / _SHARE_OF_PEAK
    config = GroupedConfig(_tile_of(problem, target), target.processors)
    return Candidate("kernels", f"grouped {problem.method}", seconds, config)
