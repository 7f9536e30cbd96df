"""A request too large for its memory, or too long to interrupt, as the same small request many times over."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core import dtypes
from ...core.errors import OutOfMemoryError
from ...core.exponents import EXPONENT_BYTES, Goal, growth_of
from ...core.layout import Layout
from ...core.options import Options
from ...core.problem import Scaling
from ...core.semirings import recast_zero
from ...core.target import Target
from ...core.units import round_up
from ...program.arena import ARENA_ALIGNMENT
from ...program.slices import Sliced
from ...program.steps import Path, Program
from ..planning import plan_program
from ..request import MANY_CALLS, Request
from ..routes import Refusals
from .sizes import (
    FEW_OPERANDS,
    HOPELESS_SECONDS,
    Sizes,
    Slicer,
    partial_buffers,
    slice_count,
    sliced_layout,
    usable_bytes,
)

# A call that is predicted to take longer is cut into slices of about a second.
LONG_SECONDS = 4.0
MOST_DAYS = 30
# The light model may be too hopeful, so each attempt aims at a share of the limit, with or without room for copies.
_ATTEMPTS = ((1, False), (1, True), (3 / 4, True), (1 / 2, True), (1 / 4, True), (1 / 16, True), (0, True))
# A network's operands are never all copied at once, and room for that would cut nearly every mode.
_NETWORK_ATTEMPTS = tuple((share, False) for share in (1, 7 / 8, 3 / 4, 1 / 2, 1 / 4, 1 / 16, 0))


class Cut(NamedTuple):
    path: Path
    sizes: Sizes
    accumulates: bool
    seconds: float
    transfer_seconds: float = 0.0


class Parts:
    """The requests that make up a cut, and the buffers that come first in its workspace."""

    def __init__(self, request: Request, sizes: Sizes, accumulates: bool, is_gpu: bool) -> None:
        self._request, self._sizes, self._accumulates = request, sizes, accumulates
        self._arithmetic = dtypes.arithmetic(request.dtype)
        self._tensors = list(zip((*request.terms, request.output), (*request.inputs, request.result)))
        self._calls = min(request.calls * slice_count(request.extents, sizes, range(len(sizes))), MANY_CALLS)
        self.nbytes = 0
        self.tensors = []
        for position, ((term, layout), there) in enumerate(zip(self._tensors, self._layouts(sizes))):
            count = (position in request.moved) * (1 + (is_gpu and there.shape != layout.shape))
            self.tensors.append(Sliced(term, layout, tuple(self._reserve(there.nbytes) for _ in range(count))))
        buffers = partial_buffers(request, sizes) * accumulates
        self.sums = tuple(self._reserve(self._partial(sizes).nbytes) for _ in range(buffers))
        self.exponents = self._reserve(3 * EXPONENT_BYTES * bool(request.exponent))

    def _reserve(self, nbytes: int) -> int:
        start, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, ARENA_ALIGNMENT)
        return start

    def _layouts(self, lengths: Sizes) -> list[Layout]:
        layouts = (sliced_layout(layout, term, self._sizes, lengths) for term, layout in self._tensors)
        return [layout.compacted() if n in self._request.moved else layout for n, layout in enumerate(layouts)]

    def _partial(self, lengths: Sizes) -> Layout:
        shape = [lengths[mode] for mode in self._request.output]
        return Layout.dense(shape, self._arithmetic, self._request.result.fastest_first)

    def shapes(self, modes: Collection[int] | None = None) -> dict[Sizes, int]:
        """The lengths that slices have, full ones first, and how many have each; counting only `modes`, if given."""
        kinds = []
        for mode, (extent, size) in enumerate(zip(self._request.extents, self._sizes)):
            is_cut = size < extent and (modes is None or mode in modes)
            kinds.append(
                [(size, extent // size), (extent % size, 1)][: 1 + (extent % size > 0)] if is_cut else [(size, 1)]
            )
        return {tuple(n for n, _ in kind): math.prod(count for _, count in kind) for kind in itertools.product(*kinds)}

    def compute(self, lengths: Sizes) -> Request:
        *inputs, result = self._layouts(lengths)
        plain = replace(self._request, any_order=False, overlaps=False, aliases=(), moved=(), calls=self._calls)
        piece = replace(plain, extents=lengths, inputs=tuple(inputs), result=result)
        if piece.exponent:
            summed = set(range(len(lengths))).difference(piece.output)
            headroom = growth_of(slice_count(self._request.extents, self._sizes, summed))
            piece = replace(piece, exponent=Goal.PARTIAL, headroom=headroom)
        return replace(piece, result=self._partial(lengths), scaling=Scaling.NONE) if self._accumulates else piece

    def _on_partials(self, lengths: Sizes, count: int) -> Request:
        """A request on `count` partial results, which have only the result's modes."""
        piece, output = self.compute(lengths), self._request.output
        extents = tuple(length if mode in output else 1 for mode, length in enumerate(lengths))
        return Request(
            (output,) * count,
            output,
            extents,
            piece.names,
            (piece.result,) * count,
            piece.result,
            self._arithmetic,
            calls=piece.calls,
        )

    def add(self, lengths: Sizes) -> Request:
        return replace(self._on_partials(lengths, 2), combine=self._request.reduce)

    def finish(self, lengths: Sizes) -> Request:
        whole = self._request
        copy = replace(self._on_partials(lengths, 1), result=self._layouts(lengths)[-1], scaling=whole.scaling)
        is_recast = recast_zero(whole.reduce, whole.combine, self._arithmetic, whole.result.dtype)
        return replace(copy, reduce=whole.reduce, combine=whole.combine) if is_recast else copy


def choose_cut(
    request: Request,
    target: Target,
    options: Options,
    path: Path,
    start: Sizes,
    is_fixed: bool,
    whole: Program | None,
    refusals: Refusals,
) -> Cut | None:
    """Slices no coarser than `start` that the engines can run within the limit. `whole` is a program that fits."""
    limit = math.inf if options.memory_limit is None else options.memory_limit
    slicer, cuts = Slicer(request, path, target), []

    def priced(sizes: Sizes) -> Cut | None:
        if slicer.seconds(sizes) > HOPELESS_SECONDS:
            return Cut(path, sizes, True, math.inf)
        parts = Parts(request, sizes, slicer.accumulates(sizes), target.is_gpu)
        is_needed = request.moved or slicer.count(sizes) > 1
        if is_needed and parts.nbytes <= limit and (seconds := _seconds(parts, path, target, options, refusals)):
            moving = slicer.transfer_seconds(sizes)
            return Cut(path, sizes, slicer.accumulates(sizes), seconds + moving, moving)
        return None

    if is_fixed and (cut := priced(slicer.allowed(start))):
        return cut
    tried: dict[Sizes, Cut | None] = {}
    is_network = len(request.inputs) > FEW_OPERANDS
    for share, copies in _NETWORK_ATTEMPTS if is_network else _ATTEMPTS:
        sizes = slicer.within(usable_bytes(limit) * share if share else 0, copies, start)
        if whole:
            sizes = slicer.at_least(whole.seconds, sizes, slack=0.1)
        cut = tried[sizes] = tried[sizes] if sizes in tried else priced(sizes)
        if cut and (each := cut.seconds / min(slicer.count(sizes), 2**200)) >= LONG_SECONDS and each < math.inf:
            cut = priced(slicer.at_least(cut.seconds, sizes, slack=0.1)) or cut
        cuts += [cut] if cut else []
        is_good = cuts and (copies or is_network or cuts[-1].seconds < 2 * slicer.seconds(sizes))
        if is_good or whole or (cut and cut.seconds == math.inf):
            break
    return min(cuts, key=lambda cut: cut.seconds, default=None)


def _seconds(parts: Parts, path: Path, target: Target, options: Options, refusals: Refusals) -> float | None:
    """The time of all the slices, or None if some shape of slice does not fit."""
    total = 1e-6
    for lengths, count in parts.shapes().items():
        piece = within_limit(parts.compute(lengths), target, options_for_slice(options, parts), [path], refusals)
        if piece is None:
            return None
        total += piece.seconds * min(count, 2**200)
    return total


def options_for_slice(options: Options, parts: Parts) -> Options:
    limit = options.memory_limit
    return options if limit is None else options._replace(memory_limit=max(0, int(usable_bytes(limit)) - parts.nbytes))


def within_limit(
    request: Request, target: Target, options: Options, given: Sequence[Path], refusals: Refusals
) -> Program | None:
    try:
        return plan_program(request, target, options, given, refusals)
    except OutOfMemoryError:
        return None
