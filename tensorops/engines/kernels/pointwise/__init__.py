"""Pointwise steps: sums of permuted and broadcast tensors, elementwise work, short products, and a reduction."""

import math
from collections.abc import Sequence

from ....core import dtypes
from ....core.functions.pointwise import Pointwise
from ....core.target import Target
from ....core.units import ceil_div
from ...base import Candidate, soft_max, uncached_share
from .source import AnyShape, Digit, InBoxes, needs_wide_indices

COMPILE_SECONDS = 0.15
# Every card gives a block 48 KiB of shared memory.
_MOST_SHARED_BYTES = 48 * 1024
# On an H200 these were best for sums of permutations, and for batches of 6 x 6 matrices.
_THREADS, _BLOCKS, _MOST_ITEMS = 128, 4, 8
# A thread takes points until it has so many bytes to load, or so many operations.
_BYTES_OF_A_THREAD, _OPERATIONS_OF_A_THREAD = 192, 256
# A tensor is staged if a warp would use less than this of each stretch that it touches.
_SHORTEST_STRETCH_BYTES = 64
_RANKS, _MOST_LOADS_OF_ANY_SHAPE = (4, 8), 40
_BLOCKS_OF_A_SUM = 8  # for each multiprocessor


def _operations(problem: Pointwise) -> int:
    return sum(max(1, len(own.reads) // 2) * (1 + dtypes.is_complex(own.dtype)) for own in problem.instructions)


def _as_digits(offsets: Sequence[int]) -> list[tuple[int, int]] | None:
    """The extents and strides that count through these offsets in order, if any do."""
    digits, count = [], 1
    while count < len(offsets):
        stride, extent = offsets[count] - offsets[0], 2
        while extent * count < len(offsets) and offsets[extent * count] == offsets[0] + extent * stride:
            extent += 1
        digits.append((extent, stride))
        count *= extent
    counted = [offsets[0]]
    for extent, stride in digits:
        counted = [offset + n * stride for n in range(extent) for offset in counted]
    return digits if counted == list(offsets) else None


def _stretch_bytes(problem: Pointwise, position: int, box: Sequence[int]) -> float:
    """The bytes that a warp touches in a tensor, for each separate stretch. Infinite if it touches only one."""
    tensor, spans, room = problem.tensors[position], {}, 32.0
    for mode in problem.lane_order:
        spans[mode] = min(box[mode], room)
        room /= spans[mode]
    stretch = 1.0
    for mode in tensor.modes:
        if abs(tensor.strides[mode]) <= stretch:
            stretch *= spans[mode]
    return stretch * tensor.itemsize if math.prod(spans[mode] for mode in tensor.modes) > 2 * stretch else math.inf


def _staging(problem: Pointwise, position: int, box: Sequence[int]) -> tuple[Digit, ...]:
    tensor, inner = problem.tensors[position], _as_digits(problem.offsets[position])
    stretch = _stretch_bytes(problem, position, box)
    is_sum = position == len(problem.inputs) and problem.summed
    if position not in problem.large or inner is None or is_sum:
        return ()
    if stretch >= min(_SHORTEST_STRETCH_BYTES, problem.run(position, box)[0]):
        return ()
    listed: list[tuple[int, int, int | None]] = [(extent, stride, None) for extent, stride in inner]
    listed += [(box[mode], tensor.strides[mode], mode) for mode in tensor.modes if box[mode] > 1]
    first = next(mode for mode in problem.lane_order if tensor.strides[mode] and box[mode] > 1)
    digits, shared_stride = [], 1
    for extent, stride, mode in sorted(listed, key=lambda digit: abs(digit[1])):
        shared_stride |= mode == first  # With an odd stride, neighbouring threads read different banks.
        digits.append(Digit(extent, stride, shared_stride, mode))
        shared_stride *= extent
    return tuple(digits)


def choose(problem: Pointwise, target: Target) -> InBoxes:
    operations, points = _operations(problem), math.prod(problem.extents)
    loaded_bytes = max(1, sum(problem.nbytes[:-1]) // points)
    most_items = min(_MOST_ITEMS, _BYTES_OF_A_THREAD // loaded_bytes, _OPERATIONS_OF_A_THREAD // operations)
    items = max(1, min(most_items, points // (_THREADS * 2 * target.processors)))
    size = _THREADS << items.bit_length() - 1
    while True:
        box = problem.box(size)
        staged = tuple(_staging(problem, n, box) if size >= 32 else () for n in range(len(problem.tensors)))
        threads = min(_THREADS, 32 * ceil_div(math.prod(box), 32))
        config = InBoxes(box, threads, _BLOCKS, staged)
        if config.shared_offsets(problem)[1] <= _MOST_SHARED_BYTES:
            return config
        size //= 2


def type_of_parts(dtype: str) -> str:
    return dtypes.arithmetic(dtype)


def parts(problem: Pointwise, target: Target) -> int:
    """Enough to fill the GPU, and to keep each running total short."""
    box = choose(problem, target).box
    jobs, rounds = problem.boxes(box, problem.kept), problem.boxes(box, problem.summed)
    wanted = min(rounds, max(1, _BLOCKS_OF_A_SUM * target.processors // jobs))
    return max(wanted, ceil_div(rounds, dtypes.longest_run(problem.dtype)))


def offers(problem: Pointwise, target: Target) -> list[Candidate]:
    points, clock = math.prod(problem.extents), 1 / target.clocks_per_second
    memory = sum(problem.nbytes) * uncached_share(problem, target) / target.bytes_per_second
    arithmetic = points * _operations(problem) * clock / target.lanes(problem.dtype)
    seconds = 2.5e-6 + soft_max(1.1 * memory, arithmetic)
    found = [Candidate("kernels", "pointwise", seconds, choose(problem, target), setup_seconds=COMPILE_SECONDS)]
    loads = sum(map(len, problem.offsets))
    rank = next((rank for rank in _RANKS if len(problem.extents) <= rank), 0)
    is_small = len(problem.instructions) <= 3 * _MOST_LOADS_OF_ANY_SHAPE and loads <= _MOST_LOADS_OF_ANY_SHAPE
    is_plain = len(problem.stores) == 1 and not problem.summed and not needs_wide_indices(problem, problem.extents)
    if rank and is_small and is_plain and points < 2**30:
        # A thread has few loads under way, and a warp may use only a part of each line that it touches.
        stretches = (min(128, _stretch_bytes(problem, n, problem.extents)) for n in range(len(problem.tensors)))
        lines = sum(
            len(own) * t.itemsize / stretch for own, t, stretch in zip(problem.offsets, problem.tensors, stretches)
        )
        indexing = (4 + loads) * rank / 64
        slower = soft_max(1.3 * memory, arithmetic + points * indexing * clock, 2 * points * lines * clock)
        found.append(Candidate("kernels", "pointwise, any shape", 2.5e-6 + slower, AnyShape(rank)))
    return found
