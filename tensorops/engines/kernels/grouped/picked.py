"""The kernels for an index that picks a matrix. They take all extents as arguments, and those may be formulas."""

from typing import NamedTuple

from .... import caches
from ....core import dtypes, needs
from ....core.errors import UnsupportedError
from ....core.formulas import pack, reciprocal
from ....core.indexed.nest import MOST_ENTRIES, IndexedProblem
from ....core.indexed.products import MOST_INDEX_MODES, Matrices
from ....core.layout import FULL_ALIGNMENT
from ....core.problem import Access, Problem, Scaling
from ....core.target import Target
from ....core.units import ceil_div, round_up
from ..common.printing import C_TYPES, constants, header, needs_wide_indices, prelude
from ..common.spec import OUTPUT, WORKSPACE, KernelSpec
from ..warpgroup.source import _instruction
from . import Tile, tile_for

# As in picked.cuh and picked_halves.cuh.
_BAND, _PART_THREADS = 8, 128
_HALF_ROWS, _HALF_THREADS, _STRIP_BYTES, _OTHER_BYTES = 128, 384, 64 * 128, 1024 + 8 * 16 * 144 + 128
_MOST_COLUMNS, _COLUMN_UNIT, _MOST_SLOTS, _RESERVED_BYTES = 256, 16, 8, 1024
# A segment is cut into parts if its tiles alone would leave half of the card idle. A part has at least 2**9 terms.
_LEAST_RUN_BITS, _PARTS_PER_PROCESSOR = 9, 2
_SHORT_SUM = 512


class Config(NamedTuple):
    types: tuple[str, ...]  # the left operand's, the right one's, the result's and the arithmetic's
    scaling: Scaling
    scatters: bool
    index_modes: int
    has_inner: bool
    conj: tuple[bool, ...]
    along_terms: tuple[bool, ...]
    has_wide_indices: bool
    tile: Tile | None  # None stands for Hopper's own instructions
    rows: int
    columns: int
    slots: int = 0

    @property
    def slot_bytes(self) -> int:
        return (2 + ceil_div(self.columns, 64)) * _STRIP_BYTES


@caches.bounded(64)
def _source(config: Config) -> str:
    *types, dtype = config.types
    element = Access((), dtype)
    source = (
        prelude(Problem((), (element, element), element, dtype), config.has_wide_indices)
        + "".join(f"using {name} = {C_TYPES[own]};\n" for name, own in zip(("Left", "Right", "Out"), types))
        + f"#define SCATTERS {int(config.scatters)}\nconstexpr Scaling SCALING = (Scaling){int(config.scaling)};\n"
        + constants("constexpr int", ROWS_IN_TILE=config.rows, COLUMNS_IN_TILE=config.columns)
        + constants("constexpr int", INDEX_MODES=config.index_modes, HAS_INNER=config.has_inner)
        + constants("constexpr int", PART_THREADS=_PART_THREADS)
        + constants("constexpr bool", CONJUGATES_LEFT=config.conj[0], CONJUGATES_RIGHT=config.conj[1])
        + constants("constexpr bool", LEFT_ALONG_TERMS=config.along_terms[0], RIGHT_ALONG_TERMS=config.along_terms[1])
        + header("common/divisor")
        + header("grouped/picked")
    )
    if config.tile:
        return source + config.tile.source() + header("grouped/picked_tiles")
    source += "using Factor = Left;\n" + constants(SLOTS=config.slots)
    source += "".join(_instruction(form, config.columns, types[0]) for form in ("SHARED", "HELD"))
    return source + header("warpgroup/hopper") + header("grouped/picked_halves")


def _is_in_vectors(problem: IndexedProblem, tensor: Access, mode: int) -> bool:
    """Whether it lies along this mode in whole, aligned vectors of eight elements."""
    others = [stride for other, stride in enumerate(tensor.strides) if other != mode]
    is_aligned = tensor.alignment >= FULL_ALIGNMENT and not any(stride % 8 for stride in others)
    return tensor.strides[mode] == 1 and problem.extents[mode] % 8 == 0 and is_aligned


def choose(problem: IndexedProblem, modes: Matrices, target: Target) -> Config:
    left, right, output = problem.inputs[modes.left], problem.inputs[1 - modes.left], problem.output
    # A single entry has no stride.
    between_rows = sum(abs(left.strides[mode]) for mode in (*problem.ordered, modes.inner)) or 2
    along_terms = (
        not modes.scatters and abs(left.strides[modes.term]) < between_rows,
        not modes.scatters and abs(right.strides[modes.term]) < abs(right.strides[modes.column]),
    )
    tile = tile_for(problem.dtype, target)
    config = Config(
        types=(left.dtype, right.dtype, output.dtype, problem.dtype),
        scaling=problem.scaling,
        scatters=modes.scatters,
        index_modes=len(problem.ordered),
        has_inner=problem.extents[modes.inner] != 1,
        conj=(left.conj, right.conj),
        along_terms=along_terms,
        has_wide_indices=needs_wide_indices(problem, problem.extents),
        tile=tile,
        rows=tile.columns,
        columns=tile.rows,
    )
    are_halves = left.dtype == right.dtype and left.dtype in dtypes.HALVES and output.dtype in (left.dtype, "float32")
    if (
        are_halves
        and not needs.unmet("warpgroups", target)
        and along_terms[0] != modes.scatters
        and _is_in_vectors(problem, left, modes.row if modes.scatters else modes.term)
        and _is_in_vectors(problem, right, modes.term if along_terms[1] else modes.column)
        and _is_in_vectors(problem, output, modes.column)
    ):
        columns = problem.extents[modes.column]
        even = int(round_up(ceil_div(columns, ceil_div(columns, _MOST_COLUMNS)), _COLUMN_UNIT))
        config = config._replace(tile=None, rows=_HALF_ROWS, columns=even)
        room = target.shared_bytes - _RESERVED_BYTES - _OTHER_BYTES
        return config._replace(slots=min(_MOST_SLOTS, room // config.slot_bytes))
    return config


def _run_bits(entries: int, tiles: int, target: Target) -> int:
    """Choose the length of a segment's parts, as a power of two. No segment is as long as 2**31."""
    if 2 * tiles >= target.processors:
        return 31
    return max(_LEAST_RUN_BITS, int((entries * tiles // (_PARTS_PER_PROCESSOR * target.processors)).bit_length()))


def specs(
    problem: IndexedProblem, modes: Matrices, config: Config, target: Target, workspace_limit: int | None
) -> tuple[list[KernelSpec], int]:
    """Give the launches, and the bytes of workspace that they need."""
    extents, ((picked, _),) = problem.extents, problem.lookups
    batches, inner, rows, columns, terms = (extents[mode] for mode in modes[2:])
    entries, groups = problem.volume(problem.ordered) * inner, extents[picked]
    row_tiles = ceil_div(rows, config.rows) if modes.scatters else entries // config.rows + groups
    column_tiles = ceil_div(columns, config.columns)
    in_task, run_bits, parts = row_tiles * column_tiles, 31, 0
    part_elements, itemsize = batches * rows * columns, dtypes.ITEMSIZE[problem.dtype]
    if modes.scatters and problem.longest * inner >= 1 << (bits := _run_bits(entries, in_task * batches, target)):
        count = ceil_div(entries, 1 << bits)
        if workspace_limit is None or count * part_elements * itemsize <= workspace_limit:
            run_bits, parts = bits, count
    tiles = in_task * batches * (parts + groups if modes.scatters else 1)
    if max(entries, tiles) > MOST_ENTRIES - 2**10:
        raise UnsupportedError(f"a kernel with indices has at most {MOST_ENTRIES:,} jobs; cut the arrays")

    absent = len(extents) - 1
    listed = (*problem.ordered, *[absent] * (MOST_INDEX_MODES - len(problem.ordered)))
    strides = [
        tensor.strides[mode]
        for tensor, own, other in (
            (problem.inputs[modes.left], modes.row, modes.term),
            (problem.inputs[1 - modes.left], modes.column, modes.term),
            (problem.output, modes.row, modes.column),
        )
        for mode in (picked, modes.batch, own, other, modes.inner, *listed)
    ]
    divisors = inner, *(extents[mode] for mode in listed), _BAND * column_tiles, in_task, batches
    words = [word for extent in divisors for word in (extent, *reciprocal(extent))]
    words += groups, rows, columns, terms, row_tiles, tiles, parts, run_bits
    shape = pack(f"{len(strides)}{'q' if config.has_wide_indices else 'i'}{len(words)}I", strides + words)
    order = 2 + len(problem.gathers)
    tensors, source = (modes.left, 1 - modes.left, order, order + 1, order + 2, OUTPUT, WORKSPACE), _source(config)
    if config.tile:
        grid = tiles, config.tile.threads, config.tile.shared_bytes(problem.dtype)
    else:
        # Blocks that stay load a tile while they store the last. For long sums, the card's own balancing gains more.
        is_short = (entries // groups if modes.scatters else terms) <= _SHORT_SUM
        grid = (
            min(tiles, target.processors) if is_short else tiles,
            _HALF_THREADS,
            config.slots * config.slot_bytes + _OTHER_BYTES,
        )
    launches = [KernelSpec("picked", source, *grid, tensors, shape)]
    if parts:
        blocks = ceil_div(parts * part_elements, _PART_THREADS)
        launches.append(KernelSpec("add_picked_parts", source, blocks, _PART_THREADS, 0, tensors, shape))
    return launches, parts * part_elements * itemsize
