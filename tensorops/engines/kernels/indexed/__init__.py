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

_LIMITS = Limits(tiny_extent=8, most_extent=32, most_terms=512, most_slots=32, has_gathering_lanes=True)
_WARP = 32
# These were set on an H200, on benchmarks/programs/indexed.py.
# A thread takes up to four vectors or entries at a time, as far as their loads and sums fit so many registers.
_LIGHT_WORDS, _OTHER_REGISTERS, _BATCH_REGISTERS = 32, 22, 3
_MOST_TERMS_IN_128_REGISTERS = 256
# A team's share of a run has from 2**7 to 2**10 entries. Only where the results are few may it have a
# quarter of that, since there would be too many parts to add.
_LEAST_RUN_BITS, _MOST_RUN_BITS = 7, 10
# A job that keeps takes up to 2**4 batches, if that leaves so many jobs for each resident thread.
_MOST_BATCH_BITS, _WAVES = 4, 4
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
    sums_lanes, width = lane is not None and not problem.output.strides[lane], _widest_vector(problem, lane)
    # A step that keeps has no sums to hold from entry to entry, so it can afford a second block of loads.
    most_loaded = MOST_LOADED_WORDS * (2 if nest.keeps else 1)
    while width > 1 and (width * loads > most_loaded or (width * sums > MOST_SUM_WORDS and not sums_lanes)):
        width //= 2
    held = min(width * loads, MOST_LOADED_WORDS) + min(sums * (1 if sums_lanes else width), MOST_SUM_WORDS)
    pieces = next((count for count in (4, 2) if count * max(held - sums * sums_lanes, terms) <= _LIGHT_WORDS), 1)

    # Few lanes with several vectors each share the work of finding an entry, and put more segments in a warp.
    vectors, fewest_lanes = 1 if lane is None else ceil_div(problem.extents[lane], width), 4 if sums_lanes else 8
    is_looked_up = any(lane in modes for _, modes in problem.lookups)
    repeats = next((n for n in (4, 2) if n <= pieces and vectors >= n * fewest_lanes and not is_looked_up), 1)
    lanes, batch = 1 << _bits(min(ceil_div(vectors, repeats), _WARP)), pieces // repeats
    if nest.keeps and batch * held > _LIGHT_WORDS:
        batch //= 2
    registers = pieces * held + _OTHER_REGISTERS + _BATCH_REGISTERS * batch * len(problem.gathers)
    # A multiprocessor has 512 registers for each thread of a block. Many terms need more than their values take.
    choices = (8, 6, 4) if terms <= _LIGHT_WORDS // 4 else (4,) if terms <= _MOST_TERMS_IN_128_REGISTERS else ()
    return Share(lanes, width, repeats, max(batch, 1), next((n for n in choices if registers <= 512 // n), 3))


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
    at_once = target.processors * share.resident * THREADS
    for_each_wave = entries * lines * share.lanes // (at_once * _WAVES)
    if config.nest.keeps:
        sharers = min(_bits(THREADS // share.lanes), _bits(entries))
        return sharers, sharers + _bits(share.batch) + _bits(min(for_each_wave // share.batch, 1 << _MOST_BATCH_BITS))
    sharers = _bits(min(entries // (2 * share.batch * segments), _WARP // share.lanes))
    has_few_results = segments * lines * share.lanes * _WARP < at_once
    shortest = 1 << (_LEAST_RUN_BITS - 2 * bool(has_few_results))
    return sharers, sharers + _bits(min(max(for_each_wave, shortest), 1 << _MOST_RUN_BITS))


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
