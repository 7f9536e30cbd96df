"""Kernels that read through indices and add by sorted segments. This file chooses. Its numbers may be formulas."""

import math
from collections.abc import Sequence

from ....core import dtypes
from ....core.errors import UnsupportedError
from ....core.formulas import pack, reciprocal
from ....core.indexed.nest import MOST_ENTRIES, IndexedProblem, Limits, Nest, modes_of, nest_of
from ....core.layout import FULL_ALIGNMENT
from ....core.problem import Access
from ....core.target import Target
from ....core.units import ceil_div, round_up
from ..common.printing import needs_wide_indices
from ..common.spec import WORKSPACE, KernelSpec
from .config import MOST_LOADED_WORDS, MOST_SUM_WORDS, PART_ELEMENTS, THREADS, Config, Share, Side
from .printing import source_of

_LIMITS = Limits(most_extent=32, most_terms=512, most_slots=32, has_gathering_lanes=True)
_WARP, _THREADS_PER_PROCESSOR = 32, 2048
# A thread keeps this many words of loads in flight.
_WORDS_IN_FLIGHT = 32
# A team's share of a run has from 2**7 to 2**10 entries. Shorter ones would leave too many parts to add.
_LEAST_RUN_BITS, _MOST_RUN_BITS = 7, 10
# A job that keeps takes up to 2**3 batches, if that leaves so many jobs for each resident thread.
_MOST_BATCH_BITS, _WAVES = 3, 4
# One launch adds up to 2**6 parts of a segment. More take two.
_MOST_GROUP_BITS = 6
_LONGEST_PRINTED_STRIDE = 2**14
_FEWEST_STAGED, _MOST_STAGED_BYTES = 12, 2**15


def _bits(count: int) -> int:
    """Give the least power of two that is not below `count`, as its exponent."""
    return int(max(count - 1, 0).bit_length())


def _fixed_modes(problem: IndexedProblem, nest: Nest) -> list[int]:
    return [*nest.unrolled, *dict(problem.known)]


def _aligned_elements(tensor: Access, modes: Sequence[int]) -> int:
    """Count the elements, up to 16 bytes, of which the address and these modes' strides are multiples."""
    count = max(min(tensor.alignment, FULL_ALIGNMENT) // tensor.itemsize, 1)
    while count > 1 and any(tensor.strides[mode] % count for mode in modes):
        count //= 2
    return count


def _widest_vector(problem: IndexedProblem, lane: int | None) -> int:
    if lane is None or any(lane in modes for _, modes in problem.lookups):
        return 1
    width = FULL_ALIGNMENT // 2
    for tensor in problem.tensors:
        if tensor.strides[lane]:
            others = [mode for mode in modes_of(tensor) if mode != lane]
            width = min(width, _aligned_elements(tensor, others) if tensor.strides[lane] == 1 else 1)
    while problem.extents[lane] % width:
        width //= 2
    return width


def _share(problem: IndexedProblem, nest: Nest) -> Share:
    fixed, words, lane = _fixed_modes(problem, nest), ceil_div(dtypes.ITEMSIZE[problem.dtype], 4), nest.lane
    terms = int(problem.volume(nest.unrolled))

    def places(tensor: Access) -> int:
        return int(problem.volume([mode for mode in fixed if tensor.strides[mode]]))

    on_lanes = [tensor for tensor in problem.inputs if lane is None or lane in problem.spanned(tensor)]
    loads, sums = words * sum(min(places(tensor), terms) for tensor in on_lanes), words * places(problem.output)
    keeps_lanes = lane is None or bool(problem.output.strides[lane])
    width = _widest_vector(problem, lane)
    while width > 1 and (width * loads > MOST_LOADED_WORDS or width * sums * keeps_lanes > MOST_SUM_WORDS):
        width //= 2
    lanes = 1 if lane is None else 1 << _bits(min(ceil_div(problem.extents[lane], width), _WARP))
    in_flight = width * max(loads, sums if nest.keeps else 1, terms)
    batch = 4 if 4 * in_flight <= _WORDS_IN_FLIGHT else 2 if 2 * in_flight <= _WORDS_IN_FLIGHT else 1
    return Share(lanes, width, 1, batch, 1 if terms == 1 else 3)


def _side(problem: IndexedProblem, tensor: Access, nest: Nest) -> Side:
    """A stride is printed if it is 1, or if it lies within a row, where no count of entries can change it."""
    fixed, modes = _fixed_modes(problem, nest), modes_of(tensor)
    varying = {mode for picked, own in problem.lookups for mode in (picked, *own)}.union(modes[:1]).difference(fixed)
    strides: dict[int, int | None] = {}
    for place, mode in enumerate(modes):
        stride, faster = tensor.strides[mode], modes[place + 1 :]
        is_in_row = varying.isdisjoint(faster) and (modes[0] in varying or set(faster).issubset(fixed))
        is_printed = stride == 1 or (mode in fixed and is_in_row and 0 < stride <= _LONGEST_PRINTED_STRIDE)
        strides[mode] = int(stride) if is_printed else None
    own = [strides[mode] for mode in modes if mode in fixed]
    has_vectors = nest.lane is not None and strides.get(nest.lane) == 1
    bundle = 1
    if 1 in own and None not in own and not has_vectors:
        bundle = _aligned_elements(tensor, [mode for mode in modes if mode not in fixed])
    return Side(tensor.dtype, tuple(sorted(strides.items())), tensor.conj, bundle)


def _inputs(problem: IndexedProblem, nest: Nest) -> tuple[tuple[Side, ...], int]:
    """Give each input's side, and how many elements of them are staged in shared memory."""
    sides, staged = [], 0
    for tensor in problem.inputs:
        sides.append(_side(problem, tensor, nest))
        if set(nest.unrolled).issuperset(modes := modes_of(tensor)):
            count = round_up(int(problem.volume(modes)), 4)
            if count >= _FEWEST_STAGED and (staged + count) * dtypes.ITEMSIZE[problem.dtype] <= _MOST_STAGED_BYTES:
                sides[-1], staged = sides[-1]._replace(staged_at=staged), staged + count
    return tuple(sides), staged


def choose(problem: IndexedProblem) -> Config:
    nest = nest_of(problem, _LIMITS)
    fixed = [mode for mode in _fixed_modes(problem, nest) if mode in nest.unrolled or problem.output.strides[mode]]
    inputs, staged_elements = _inputs(problem, nest)
    return Config(
        nest,
        _share(problem, nest),
        problem.dtype,
        problem.scaling,
        inputs,
        tuple([_side(problem, Access(strides, "int32"), nest) for strides in problem.index_strides]),
        _side(problem, problem.output, nest),
        tuple(problem.gathers),
        problem.known,
        tuple([int(extent) if mode in fixed else 0 for mode, extent in enumerate(problem.extents)]),
        problem.has_order,
        needs_wide_indices(problem, problem.extents),
        staged_elements,
    )


def _sharer_and_run_bits(config: Config, entries: int, segments: int, lines: int, target: Target) -> tuple[int, int]:
    """Choose how many teams share a task, and how many entries a run has. Each line walks all entries."""
    share = config.share
    for_each_thread = entries * lines * share.lanes // (target.processors * _THREADS_PER_PROCESSOR)
    if config.nest.keeps:
        sharers = _bits(THREADS // share.lanes)
        batches = _bits(min(for_each_thread // (_WAVES * share.batch), 1 << _MOST_BATCH_BITS))
        return min(sharers, _bits(entries)), min(sharers, _bits(entries)) + _bits(share.batch) + batches
    sharers = _bits(min(entries // (2 * share.batch * segments), _WARP // share.lanes))
    return sharers, sharers + _bits(min(max(for_each_thread // _WAVES, 1 << _LEAST_RUN_BITS), 1 << _MOST_RUN_BITS))


def specs(
    problem: IndexedProblem, config: Config, target: Target, workspace_limit: int | None
) -> tuple[list[KernelSpec], int]:
    """Give the launches, and the bytes of workspace that they need."""
    nest, share, extents = config.nest, config.share, problem.extents
    width = 1 if nest.lane is None else extents[nest.lane]
    kept = 1 if config.sums_lanes else width
    pieces, rows = ceil_div(kept, share.lanes * share.repeats * share.width), problem.volume(nest.rows)
    entries, inner, segments = problem.volume(nest.walked), problem.volume(nest.inner), problem.volume(nest.key)
    longest = problem.longest * inner if nest.key and problem.longest else entries
    sharer_bits, run_bits = _sharer_and_run_bits(config, entries, segments, rows * pieces, target)

    row_elements = kept * math.prod([config.extents[mode] or 1 for mode, _ in config.output.strides])
    part_bytes = rows * row_elements * dtypes.ITEMSIZE[problem.dtype]
    parts = 0
    while not nest.keeps and (parts := ceil_div(entries, 1 << run_bits) if longest >= 1 << run_bits else 0):
        if workspace_limit is None or parts * part_bytes <= workspace_limit:
            break
        run_bits += 1
    tasks = ceil_div(entries, 1 << run_bits) if nest.keeps else parts + segments
    columns = ceil_div(row_elements, PART_ELEMENTS)
    blocks = ceil_div(tasks * rows * pieces * (share.lanes << sharer_bits), THREADS)
    if max(tasks * rows * pieces, parts * rows * columns, blocks) > MOST_ENTRIES - THREADS:
        raise UnsupportedError(f"a kernel with indices has at most {MOST_ENTRIES:,} jobs; cut the arrays")

    all_strides = [*(tensor.strides for tensor in problem.inputs), *problem.index_strides, problem.output.strides]
    strides = [all_strides[number][mode] for number, mode in config.free_strides] + [0]
    divisors = [*(extents[mode] for mode in config.digits), 1, inner, pieces, rows, columns]
    words = [word for extent in divisors for word in (extent, *reciprocal(max(extent, 1)))]
    words += width, sharer_bits, entries, tasks, run_bits, parts
    layout = f"{len(strides)}{'q' if config.has_wide_indices else 'i'}{len(words) + 2}I"
    tensors = (*range(len(all_strides) + 3 * config.has_order), WORKSPACE)
    source, shared_bytes = source_of(config), config.staged_elements * dtypes.ITEMSIZE[problem.dtype]

    def spec(name: str, blocks: int, spacing_bits: int = 0, group_bits: int = 0) -> KernelSpec:
        shape = pack(layout, [*strides, *words, spacing_bits, group_bits])
        return KernelSpec(name, source, blocks, THREADS, shared_bytes, tensors, shape)

    launches = [spec("indexed", blocks)]
    if parts:
        bits, blocks = _bits(ceil_div(longest, 1 << run_bits)), ceil_div(parts * rows * columns, THREADS)
        steps = [(0, bits)] if bits <= _MOST_GROUP_BITS else [(0, bits // 2), (bits // 2, bits)]
        launches += [spec("add_parts", blocks, *step) for step in steps]
    return launches, parts * part_bytes
