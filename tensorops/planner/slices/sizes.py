"""Which modes to cut into slices, and how finely. It searches on a light model of the tree, without the engines."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ...core import dtypes
from ...core.cascade import most_held
from ...core.layout import Layout
from ...core.target import Target
from ...core.units import ceil_div, round_up
from ...program.arena import ARENA_ALIGNMENT
from ...program.steps import Buffer, Path
from ..request import Request
from ..tensors import laid_over, restore_broadcast_sums
from ..tree import grow

Sizes = tuple[int, ...]  # a slice's extent in each mode
TRANSFER_BYTES_PER_SECOND = 2e10
HOPELESS_SECONDS = 1e9
# With up to so many operands the best path is known, and planning the request whole is quick.
FEW_OPERANDS = 8
# This much of the limit, or a fifth if that is less, is left for NumPy's buffers and for allocators that round up.
_MARGIN_BYTES = 2 * 2**20
# Each mode with a shorter last slice doubles the programs to compile.
_MOST_RAGGED_MODES = 3
_LEAST_WIDENED = 128
# Contiguous runs shorter than these waste bandwidth: the first in place, the second when the host moves slices.
_FULL_RUN_BYTES, _FULL_MOVED_RUN_BYTES = 128, 4096


def usable_bytes(limit: float) -> float:
    return limit - min(limit / 5, _MARGIN_BYTES)


def slice_count(extents: Sequence[int], sizes: Sizes, modes: Iterable[int]) -> int:
    return math.prod(ceil_div(extents[mode], sizes[mode]) for mode in modes if sizes[mode] < extents[mode])


def partial_buffers(request: Request, sizes: Sizes) -> int:
    """How many partial results a sum over these slices holds at once."""
    summed = set(range(len(sizes))).difference(request.output)
    return 1 + most_held(slice_count(request.extents, sizes, summed))


class _Volumes:
    """The products of many sets of modes at once."""

    def __init__(self, sets: Sequence[Iterable[int]]) -> None:
        self.sets = [list(modes) for modes in sets]
        self._owners = np.repeat(np.arange(len(sets)), [len(modes) for modes in self.sets])
        self._modes = np.array([mode for modes in self.sets for mode in modes], int)

    def __call__(self, sizes: Sizes) -> np.ndarray:
        logarithms = np.log2(np.maximum(np.array(sizes, float), 1))[self._modes]
        return np.exp2(np.minimum(np.bincount(self._owners, logarithms, len(self.sets)), 400))


class Slicer:
    def __init__(self, request: Request, path: Path, target: Target, transfer_rate: float = TRANSFER_BYTES_PER_SECOND):
        self._request, self._target, self._transfer_rate = request, target, transfer_rate
        self._layouts = [*request.inputs, request.result]
        are_copied = [n in request.moved or not layout.is_regular for n, layout in enumerate(self._layouts)]
        *inputs, output = given = [
            laid_over(Buffer(), term, layout.compacted() if is_copied else layout)
            for term, layout, is_copied in zip((*request.terms, request.output), self._layouts, are_copied)
        ]
        self._orders = [tensor.modes for tensor in given]
        restore_broadcast_sums(inputs, request.terms, request.output, request.extents)
        steps = grow(inputs, output, path)
        # Such a copy also holds what lies off the diagonals.
        self._given = _Volumes(
            [
                [mode for mode in order for _ in range(tensor.term.count(mode) if is_copied else 1)]
                for order, tensor, is_copied in zip(self._orders, given, are_copied)
            ]
        )
        self._given_itemsizes = np.array([layout.itemsize for layout in self._layouts])
        self._inner = _Volumes([node.modes for node in steps[:-1]])
        place = {node: n for n, node in enumerate(steps)}
        self._deaths = np.array([place[node.parent] + 1 for node in steps[:-1] if node.parent], int)
        self._work = _Volumes([node.modes.union(*(child.modes for child in node.children)) for node in steps])
        self._itemsize = dtypes.ITEMSIZE[dtypes.arithmetic(request.dtype)]
        self._summed = set(range(len(request.extents))).difference(request.output)
        # An out that overlaps an operand can be written only once all is read.
        self.fixed = set(request.output if request.overlaps else ())

    def count(self, sizes: Sizes) -> int:
        return slice_count(self._request.extents, sizes, range(len(sizes)))

    def accumulates(self, sizes: Sizes) -> bool:
        request = self._request
        return request.overlaps or bool(request.exponent) or slice_count(request.extents, sizes, self._summed) > 1

    def peak(self, sizes: Sizes) -> float:
        return self._memory(sizes, False)[0]

    def _memory(self, sizes: Sizes, copies: bool) -> tuple[float, float, list[int]]:
        """The peak, a smooth measure that falls with any large tensor, and the modes of the largest at the peak."""
        inner, given = self._inner(sizes) * self._itemsize + ARENA_ALIGNMENT, self._given(sizes)
        factors = np.full(len(given), float(copies * self._itemsize))
        for position in self._request.moved:
            factors[position] += self._given_itemsizes[position] * (1 + self._target.is_gpu)
        if self._request.exponent:  # A step reads its operands through scaled copies.
            factors[np.argsort(-given[:-1], kind="stable")[:2]] += self._itemsize
        factors[-1] += partial_buffers(self._request, sizes) * self._itemsize * self.accumulates(sizes)
        lasting = given * factors
        changes = np.append(inner, [0, 0]) - np.bincount(self._deaths, inner, len(inner) + 2)
        live = np.cumsum(changes)
        step = int(live.argmax())
        at_peak = np.append(inner * (np.arange(len(inner)) <= step) * (self._deaths > step), lasting)
        sets = self._inner.sets + self._orders
        modes = {mode for n in np.argsort(-at_peak, kind="stable")[:6] if at_peak[n] for mode in sets[n]}
        return live[step] + lasting.sum(), math.hypot(np.linalg.norm(inner), lasting.sum()), sorted(modes)

    def _run_bytes(self, position: int, sizes: Sizes) -> float:
        run = self._given_itemsizes[position]
        for mode in self._orders[position]:
            run *= sizes[mode]
            if sizes[mode] < self._request.extents[mode]:
                return run
        return math.inf

    def transfer_seconds(self, sizes: Sizes) -> float:
        extents, total, given = self._request.extents, 0.0, self._given(sizes) * self._given_itemsizes
        for position in self._request.moved:
            modes = set(self._orders[position])
            # Summed modes are the inner loop, and an array is moved only when its slice changes.
            is_inner = slice_count(extents, sizes, modes & self._summed) > 1
            changes = self.count(sizes) if is_inner else slice_count(extents, sizes, self._request.output)
            changes = changes if slice_count(extents, sizes, modes) > 1 else 1
            waste = 1 + _FULL_MOVED_RUN_BYTES / self._run_bytes(position, sizes) / 8
            total += changes * (given[position] * waste / self._transfer_rate + 1e-4)
        return total

    def seconds(self, sizes: Sizes) -> float:
        target, given = self._target, self._given(sizes) * self._given_itemsizes
        for position in np.argsort(-given)[:8]:
            given[position] *= 1 + _FULL_RUN_BYTES / self._run_bytes(position, sizes)
        nbytes = given.sum() + 2 * self._itemsize * self._inner(sizes).sum() + 3 * given[-1] * self.accumulates(sizes)
        rate = target.lanes(dtypes.arithmetic(self._request.dtype)) * target.clocks_per_second
        calls = (len(self._work.sets) + self.accumulates(sizes)) * 1e-5
        each = self._work(sizes).sum() / rate + nbytes / target.bytes_per_second + calls
        return min(self.count(sizes), 2**200) * each + self.transfer_seconds(sizes)

    def _halved(self, sizes: Sizes, mode: int) -> Sizes:
        """The sizes with this mode's about halved. A divisor of the extent is best, as it leaves no short slice."""
        extents, size = self._request.extents, sizes[mode]
        extent, count = extents[mode], ceil_div(extents[mode], size)
        near = range(max(count + 1, 2 * count - 500), min(3 * count, 2 * count + 500, extent) + 1)
        divisors = [extent // n for n in near if extent % n == 0]
        if divisors:
            new = min(divisors, key=lambda d: abs(math.log(2 * d / size)) + 0.3 * (d % 4 != 0))
        elif sum(e % s != 0 for m, (e, s) in enumerate(zip(extents, sizes)) if s and m != mode) < _MOST_RAGGED_MODES:
            new = round_up(ceil_div(size, 2), 16 if size > 128 else 1)
        else:
            new = next(d for d in range(min(size - 1, 10**5), 0, -1) if extent % d == 0)
        return (*sizes[:mode], new, *sizes[mode + 1 :])

    def _finer(self, sizes: Sizes, modes: Iterable[int]) -> list[Sizes]:
        return [self._halved(sizes, mode) for mode in modes if sizes[mode] > 1 and mode not in self.fixed]

    def within(self, budget: float, copies: bool, start: Sizes | None = None, most_seconds: float = math.inf) -> Sizes:
        """Slices of about `budget` bytes, or the finest worth trying. `copies` leaves room to copy the operands."""
        sizes = coarser = self.allowed(start or self._request.extents)
        while True:
            peak, measure, modes = self._memory(sizes, copies)
            options = self._finer(sizes, modes) if peak > budget else []
            seconds = self.seconds(sizes)
            if not options or seconds > min(most_seconds, HOPELESS_SECONDS):
                return self._widened(sizes, coarser, budget, copies) if self._request.moved else sizes
            gains = [math.log((measure + 1) / (self._memory(option, copies)[1] + 1)) for option in options]
            costs = [max(0, math.log(self.seconds(option) / seconds)) + 0.01 for option in options]
            coarser, sizes = sizes, options[int(np.argmax(np.divide(gains, costs)))]

    def with_result_within(self, budget: float, sizes: Sizes) -> Sizes:
        """The longest of the result's modes is halved each time, so that any small part lies in few slices."""
        output = self._request.output
        while math.prod(sizes[mode] for mode in output) * self._itemsize > max(budget, self._itemsize):
            sizes = self._halved(sizes, max(output, key=sizes.__getitem__))
        return sizes

    def allowed(self, sizes: Sizes) -> Sizes:
        return tuple(
            e if mode in self.fixed else size for mode, (e, size) in enumerate(zip(self._request.extents, sizes))
        )

    def relaxed(self, sizes: Sizes, budget: float) -> Sizes:
        """Undo the cuts that later ones made needless, the costliest first."""
        extents = self._request.extents
        while True:
            wider = []
            for mode, (extent, size) in enumerate(zip(extents, sizes)):
                if size < extent:
                    new = next((d for d in range(size + 1, min(8 * size, size + 4096)) if extent % d == 0), extent)
                    wider.append((*sizes[:mode], new, *sizes[mode + 1 :]))
            if not (fitting := [option for option in wider if self.peak(option) <= budget]):
                return sizes
            sizes = min(fitting, key=self.seconds)

    def _widened(self, sizes: Sizes, coarser: Sizes, budget: float, copies: bool) -> Sizes:
        """Undo as much of the last cut as fits, because the copying threads pause between slices."""
        for mode, (size, before) in enumerate(zip(sizes, coarser)):
            for eighths in (7, 6, 4) if size >= _LEAST_WIDENED and before > size else ():
                wider = (*sizes[:mode], (size + (before - size) * eighths // 8) // 16 * 16, *sizes[mode + 1 :])
                if self._memory(wider, copies)[0] <= budget:
                    return wider
        return sizes

    def at_least(self, count: float, sizes: Sizes, slack: float) -> Sizes:
        """Cut further until there are `count` slices, or until a cut would add more than `slack` to the time."""
        while self.count(sizes) < count:
            options = self._finer(sizes, sorted(self._work.sets[int(self._work(sizes).argmax())]))
            best = min(options, key=self.seconds, default=None)
            if best is None or self.seconds(best) > (1 + slack) * self.seconds(sizes):
                break
            sizes = best
        return sizes


def sliced_layout(layout: Layout, term: Sequence[int], sizes: Sizes, lengths: Sizes) -> Layout:
    """The layout of a slice of these `lengths`. Its alignment holds wherever it lies among slices of these `sizes`."""
    shape = tuple(min(own, lengths[mode]) for mode, own in zip(term, layout.shape))
    steps = (s * sizes[m] for m, own, s in zip(term, layout.shape, layout.byte_strides) if sizes[m] < own)
    return layout._replace(shape=shape, alignment=math.gcd(layout.alignment, *steps))
