"""A request too large for its memory, or too long to interrupt, as the same small request many times over."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core import dtypes
from ...core.errors import OutOfMemoryError
from ...core.layout import Layout
from ...core.options import Options
from ...core.problem import Scaling
from ...core.target import Target
from ...core.units import format_bytes, round_up
from ...program.arena import ARENA_ALIGNMENT
from ...program.slices import Sliced
from ...program.steps import Path, Program
from .. import paths
from ..planning import modes_of, plan_program
from ..request import Request
from ..routes import Refusals
from .sizes import HOPELESS_SECONDS, Sizes, Slicer, partial_buffers, sliced_layout

# A call that is predicted to take longer is cut into slices of about a second.
LONG_SECONDS = 4.0
_MOST_DAYS = 30
# This much of the limit, or a fifth if that is less, is left for NumPy's buffers and for allocators that round up.
_MARGIN_BYTES = 2 * 2**20
# The light model may be too hopeful, so each attempt aims at a share of the limit, with or without room for copies.
_ATTEMPTS = ((1, False), (1, True), (1 / 2, True), (1 / 4, True), (1 / 16, True), (0, True))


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
        self.nbytes = 0
        self.tensors = []
        for position, ((term, layout), there) in enumerate(zip(self._tensors, self._layouts(sizes))):
            count = (position in request.moved) * (1 + (is_gpu and there.shape != layout.shape))
            self.tensors.append(Sliced(term, layout, tuple(self._reserve(there.nbytes) for _ in range(count))))
        buffers = partial_buffers(request, sizes) * accumulates
        self.sums = tuple(self._reserve(self._partial(sizes).nbytes) for _ in range(buffers))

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
        plain = replace(self._request, any_order=False, overlaps=False, aliases=(), moved=())
        piece = replace(plain, extents=lengths, inputs=tuple(inputs), result=result)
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
        return replace(self._on_partials(lengths, 1), result=self._layouts(lengths)[-1], scaling=self._request.scaling)


def _frugal_path(request: Request, target: Target, options: Options, given: Sequence[Path], budget: float) -> Path:
    """The path that is quickest once it is sliced to fit `budget`, according to the light model."""
    network = modes_of(request)
    # The path from left to right is tried too, because on a chain it never holds more than two intermediates.
    others = paths.candidates(*network, False, request.calls) if options.optimize in ("auto", "hq") else []
    seconds: dict[Path, float] = {}
    for path in dict.fromkeys(paths.depth_first(path, *network) for path in (*given, *others)):
        slicer = Slicer(request, path, target)
        if slicer.seconds(request.extents) < min(seconds.values(), default=math.inf):
            seconds[path] = slicer.seconds(slicer.within(budget, False))
    return min(seconds, key=seconds.__getitem__)


def choose_cut(
    request: Request, target: Target, options: Options, given: Sequence[Path], refusals: Refusals, limit_name: str
) -> Cut | Sequence[Path]:
    """A cut, or else the paths along which to run the request whole. A pure function."""
    limit = math.inf if options.memory_limit is None else options.memory_limit
    uncut, usable = replace(request, moved=()), limit - min(limit / 5, _MARGIN_BYTES)
    best = plan_program(uncut, target, options._replace(memory_limit=None), given, refusals)
    fits = best.workspace_bytes <= limit
    if fits and not request.moved and best.seconds < LONG_SECONDS:
        return given
    path, whole = best.choices.path, best if fits else None
    if not fits:
        path = _frugal_path(request, target, options, given, 1.02 * limit)  # The model rounds up.
        found = (_within(uncut, target, options, [p], refusals) for p in dict.fromkeys([best.choices.path, path]))
        whole = min(filter(None, found), key=lambda program: program.seconds, default=None)
        if whole and not request.moved and whole.seconds < min(1.5 * best.seconds + 1e-3, LONG_SECONDS):
            return [whole.choices.path]

    slicer, tried, cuts = Slicer(request, path, target), set(), []
    for share, copies in _ATTEMPTS:
        sizes = slicer.within(usable * share if share else 0, copies)
        if best.seconds >= LONG_SECONDS:
            sizes = slicer.at_least(best.seconds, sizes, slack=0.1)
        if slicer.seconds(sizes) > HOPELESS_SECONDS:
            cuts.append(Cut(path, sizes, True, math.inf))
            break
        if sizes not in tried:
            tried.add(sizes)
            parts = Parts(request, sizes, slicer.accumulates(sizes), target.is_gpu)
            is_needed = request.moved or slicer.count(sizes) > 1
            if is_needed and parts.nbytes <= limit and (seconds := _seconds(parts, path, target, options, refusals)):
                moving = slicer.transfer_seconds(sizes)
                cuts.append(Cut(path, sizes, slicer.accumulates(sizes), seconds + moving, moving))
        is_good = cuts and (copies or cuts[-1].seconds < 2 * (best.seconds + cuts[-1].transfer_seconds))
        if is_good or (fits and not request.moved):
            break
    cut = min(cuts, key=lambda cut: cut.seconds, default=None)
    if whole and not request.moved and (cut is None or whole.seconds * (2 if fits else 1) < cut.seconds):
        return [whole.choices.path]
    if cut is None or cut.seconds > _MOST_DAYS * 24 * 3600:
        need = best.workspace_bytes + Parts(request, request.extents, False, False).nbytes
        why = "no slices fit" if cut is None else f"slices that fit would take over {_MOST_DAYS} days"
        advice = "an out that cannot overlap an operand" if request.overlaps else "a path with smaller intermediates"
        raise OutOfMemoryError(
            f"the plan needs {format_bytes(need)} ({need} bytes) but {limit_name} is {format_bytes(limit)}, "
            f"and {why}; allow more memory, or pass {advice}"
        )
    return cut


def _seconds(parts: Parts, path: Path, target: Target, options: Options, refusals: Refusals) -> float | None:
    """The time of all the slices, or None if some shape of slice does not fit."""
    total = 1e-6
    for lengths, count in parts.shapes().items():
        piece = _within(parts.compute(lengths), target, options_for_slice(options, parts), [path], refusals)
        if piece is None:
            return None
        total += piece.seconds * min(count, 2**200)
    return total


def options_for_slice(options: Options, parts: Parts) -> Options:
    limit = options.memory_limit
    return (
        options
        if limit is None
        else options._replace(memory_limit=max(0, limit - min(limit // 5, _MARGIN_BYTES) - parts.nbytes))
    )


def _within(
    request: Request, target: Target, options: Options, given: Sequence[Path], refusals: Refusals
) -> Program | None:
    try:
        return plan_program(request, target, options, given, refusals)
    except OutOfMemoryError:
        return None
