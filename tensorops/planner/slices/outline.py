"""The path, the phases and their slices, chosen together on the light model."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...core import dtypes
from ...core.errors import OptionError
from ...core.options import Options
from ...core.target import Target
from ...program.steps import Path, Slices
from .. import paths
from ..paths import annealing
from ..paths.given_trees import SlicedPath
from ..paths.networks import horizon
from ..planning import modes_of
from ..request import Request
from .phases import Phase, Phases
from .sizes import FEW_OPERANDS, HOPELESS_SECONDS, Sizes, Slicer, usable_bytes

# An intermediate that is held whole between phases may take one of these shares of the limit.
_HELD_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64, 1 / 512)
# Phases must gain this much over one loop, and a search must have this much to gain.
_WORTH_PHASES, _WORTH_A_SEARCH = 1.1, 1.25
# Cutting stops at so many times the best outline's time, since undoing needless cuts seldom gains more.
_RELAXING_GAIN = 4


class Outline(NamedTuple):
    path: Path
    phases: Sequence[Phase]
    sizes: Sequence[Sizes]  # for each phase
    seconds: float  # infinite if it does not fit
    is_fixed: bool = False  # the slices were given, and stay if they fit


class _Outliner:
    def __init__(self, request: Request, target: Target, options: Options, in_one_phase: bool) -> None:
        self._request, self._target, self._options = request, target, options
        self._in_one_phase = in_one_phase
        self._limit = math.inf if options.memory_limit is None else options.memory_limit
        self._itemsize = dtypes.ITEMSIZE[dtypes.arithmetic(request.dtype)]
        self._network = modes_of(request)

    def _phases(self, path: Path) -> Phases:
        return Phases(self._request, self._options, paths.depth_first(path, *self._network))

    def _partitions(self, phases: Phases) -> Iterator[list[Phase]]:
        """One phase first."""
        shares = _HELD_SHARES if phases.can_cut and not self._in_one_phase else ()
        return map(phases.cut, dict.fromkeys([(), *(phases.ends(self._limit * s / self._itemsize) for s in shares)]))

    def _priced(
        self, path: Path, cut: list[Phase], sliced: Collection[int] | None, is_fixed: bool, to_beat: float
    ) -> Outline:
        """With `sliced`, the search for each phase's slices starts from those modes."""
        total, found = 0.0, []
        for phase in cut:
            slicer, extents = Slicer(phase.request, phase.path, self._target), phase.request.extents
            budget = usable_bytes(self._limit) - phase.scratch_offset
            sizes = tuple(1 if mode in (sliced or ()) else extent for mode, extent in zip(phase.modes, extents))
            if budget < 0 or (len(cut) > 1 and not phase.request.moved and slicer.peak(extents) <= budget):
                sizes = extents
            elif not is_fixed:
                sizes = slicer.within(budget, False, sizes, _RELAXING_GAIN * to_beat)
                sizes = slicer.relaxed(sizes, budget) if len(self._request.inputs) > FEW_OPERANDS else sizes
            total += slicer.seconds(sizes) if slicer.peak(sizes) <= budget or (len(cut) == 1) else math.inf
            found.append(sizes)
            if total > to_beat:
                return Outline(path, cut, (), math.inf)
        is_dropped = is_fixed and len(cut) > 1 and found == [phase.request.extents for phase in cut]
        return Outline(path, cut, found, math.inf if is_dropped else total, is_fixed)

    def along(
        self, path: Path, sliced: Collection[int] | None, best: Outline | None, is_fixed: bool = False
    ) -> Outline:
        """The best outline along this path, or else `best`."""
        phases = self._phases(path)
        for cut in self._partitions(phases):
            to_beat = best.seconds / (_WORTH_PHASES if len(best.phases) == 1 < len(cut) else 1) if best else math.inf
            outline = self._priced(phases.path, cut, sliced, is_fixed, to_beat)
            best = outline if best is None or outline.seconds < to_beat else best
        assert best is not None
        return best

    def restored(self, path: Path, slices: Slices) -> Outline:
        phases, wanted = self._phases(path), {step: dict(sizes) for step, sizes in slices}
        extents = dict(zip(self._request.names, self._request.extents))
        are_sizes = all(0 < size <= extents.get(name, 0) for own in wanted.values() for name, size in own.items())
        if not are_sizes or not wanted.keys() <= set(range(max(len(path), 1))):
            raise OptionError(f"the slices {slices!r:.80} do not fit the path and the extents")
        cut = phases.cut(wanted if phases.can_cut else ())
        found = []
        for phase in cut:
            own, request = wanted.get(phase.last_step, {}), phase.request
            found.append(tuple(min(own.get(name, e), e) for name, e in zip(request.names, request.extents)))
        return Outline(phases.path, cut, found, self._seconds(cut, found), is_fixed=True)

    def _seconds(self, cut: Sequence[Phase], found: Sequence[Sizes]) -> float:
        return sum(Slicer(phase.request, phase.path, self._target).seconds(sizes) for phase, sizes in zip(cut, found))

    def searched(self, given: Sequence[Path]) -> Outline:
        request, optimize = self._request, self._options.optimize
        is_ours = optimize in ("auto", "hq")
        # The path from left to right is tried too, because on a chain it never holds more than two intermediates.
        others = paths.candidates(*self._network, False, request.calls) if is_ours else []
        unsliced = {path: Slicer(request, path, self._target).seconds(request.extents) for path in (*given, *others)}
        best = None
        for path, seconds in unsliced.items():
            best = self.along(path, None, best) if best is None or seconds < best.seconds else best
        assert best is not None
        start = min(unsliced, key=unsliced.__getitem__)
        is_hopeful = _WORTH_A_SEARCH * unsliced[start] < min(best.seconds, HOPELESS_SECONDS)
        # A step holds a large tensor and the next, which is usually as large.
        largest = int(usable_bytes(min(self._limit, 2**62))) // (2 * self._itemsize)
        if len(request.inputs) <= FEW_OPERANDS or not is_hopeful or largest < 2:
            return best
        best = self.along(start, annealing.slices_of(start, *self._network, largest), best)
        worth = math.inf if optimize == "hq" else horizon(request.calls) * (best.seconds - unsliced[start])
        for path, sliced in annealing.search(start, *self._network, largest, optimize, worth) if is_ours else ():
            best = self.along(path, sliced, best)
        return best


def choose_outline(
    request: Request,
    target: Target,
    options: Options,
    given: Sequence[Path],
    slices: Slices,
    in_one_phase: bool = False,
) -> Outline:
    """With the `slices` of an earlier plan along the first path, if there are any. A pure function."""
    outliner = _Outliner(request, target, options, in_one_phase)
    if slices:
        return outliner.restored(given[0], slices)
    if isinstance(options.optimize, SlicedPath):
        return outliner.along(given[0], options.optimize.modes(request.terms), None, is_fixed=True)
    return outliner.along(given[0], None, None) if in_one_phase else outliner.searched(given)


def choose_loop(request: Request, target: Target, options: Options, given: Sequence[Path]) -> tuple[Path, Sizes]:
    """A path, and the slices of one loop around all of it."""
    outliner, tree = _Outliner(request, target, options, in_one_phase=True), options.optimize
    if isinstance(tree, SlicedPath):
        outline = outliner.along(given[0], tree.modes(request.terms), None, is_fixed=True)
    else:
        outline = outliner.searched(given)
    return outline.path, outline.sizes[0]
