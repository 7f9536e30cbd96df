"""Whether a request runs whole, and if not, an outline of it that the engines have confirmed. Pure functions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core import dtypes
from ...core.errors import OutOfMemoryError
from ...core.notation import Mode
from ...core.options import Options
from ...core.target import Target
from ...core.units import format_bytes
from ...program.steps import Path, Program, Slices
from .. import paths
from ..paths.given_trees import SlicedPath
from ..paths.step_tree import StepTree
from ..planning import modes_of, plan_program
from ..request import Request
from ..routes import Refusals
from .cuts import LONG_SECONDS, MOST_DAYS, Cut, Parts, choose_cut, within_limit
from .outline import Outline, choose_outline
from .phases import Phase
from .sizes import FEW_OPERANDS, Slicer

# Fusion hardly ever saves a network more than this share of its largest intermediate.
_SURELY_HELD = 1 / 4
# A phase gets a kernel of its own only for a gain of about a five-hundredth of the whole, whose compiling takes half
# a second. So it counts on no more calls than fit into this time.
_HORIZON_SECONDS = 250


class Entry(NamedTuple):
    phase: Phase
    options: Options  # with the memory that is left for it
    cut: Cut | Sequence[Path]  # or else the path along which it runs whole


class Schedule(NamedTuple):
    path: Path
    entries: Sequence[Entry]

    @property
    def slices(self) -> Slices:
        def cuts(request: Request, cut: Cut) -> tuple[tuple[Mode, int], ...]:
            return tuple((name, size) for name, size, e in zip(request.names, cut.sizes, request.extents) if size < e)

        return tuple((p.last_step, cuts(p.request, cut) if isinstance(cut, Cut) else ()) for p, _, cut in self.entries)


def least_bytes(request: Request, given: Sequence[Path]) -> float:
    """Bound from below a network's workspace without slices. That spares planning whole what cannot fit."""
    if len(request.inputs) <= FEW_OPERANDS or 0 in request.extents:
        return 0
    trees = (StepTree(*modes_of(request)).follow(path) for path in given)
    largest = min(max(map(tree.size, list(tree.steps)[:-1])) for tree in trees)
    return min(largest, 2**200) * dtypes.ITEMSIZE[request.dtype] * _SURELY_HELD


def _whole(
    request: Request, target: Target, options: Options, given: Sequence[Path], refusals: Refusals
) -> tuple[Program, Program | None]:
    """The best program with no limit, and the best that fits, which may take another order or path."""
    best = plan_program(request, target, options._replace(memory_limit=None), given, refusals)
    if options.memory_limit is None or best.workspace_bytes <= options.memory_limit:
        return best, best
    network = modes_of(request)
    # The path from left to right is tried too, because on a chain it never holds more than two intermediates.
    others = paths.candidates(*network, False, request.calls) if options.optimize in ("auto", "hq") else []
    ordered = {
        path: Slicer(request, path, target) for path in (paths.depth_first(p, *network) for p in (*given, *others))
    }
    frugal = [p for p, slicer in ordered.items() if slicer.peak(request.extents) <= 1.02 * options.memory_limit]
    frugal.sort(key=lambda path: ordered[path].seconds(request.extents))
    found = (
        within_limit(request, target, options, [p], refusals) for p in dict.fromkeys([best.choices.path, *frugal[:1]])
    )
    return best, min(filter(None, found), key=lambda program: program.seconds, default=None)


def _confirmed(outline: Outline, target: Target, options: Options, refusals: Refusals) -> tuple[Schedule | None, float]:
    """The schedule, or None if a phase does not fit; and its time."""
    entries, total, is_alone = [], 0.0, len(outline.phases) == 1
    for phase, sizes in zip(outline.phases, outline.sizes):
        if not is_alone:
            calls = max(1, min(phase.request.calls, 2 ** int(math.log2(_HORIZON_SECONDS / outline.seconds))))
            phase = phase._replace(request=replace(phase.request, calls=calls))
        request, limit = phase.request, options.memory_limit
        own = options._replace(memory_limit=None if limit is None else limit - phase.scratch_offset)
        if limit is not None and own.memory_limit < 0:
            return None, 0.0
        # Given slices may cut nothing: their modes have the extent 1, or belong to an out that overlaps an operand.
        uncuttable = request.output if request.overlaps else ()
        is_uncut = all(sizes[mode] == extent or mode in uncuttable for mode, extent in enumerate(request.extents))
        is_whole = is_uncut and not request.moved and (outline.is_fixed or not is_alone)
        whole = within_limit(request, target, own, [phase.path], refusals) if is_whole else None
        if whole and (whole.seconds < LONG_SECONDS or outline.is_fixed):
            entries.append(Entry(phase, own, [phase.path]))
            total += whole.seconds
            continue
        cut = choose_cut(request, target, own, phase.path, sizes, outline.is_fixed, whole, refusals)
        if cut is None and whole is None:
            return None, 0.0
        entries.append(Entry(phase, own, cut or [phase.path]))
        total += cut.seconds if cut else whole.seconds  # type: ignore[union-attr]
    return Schedule(outline.path, entries), total


def choose_schedule(
    request: Request,
    target: Target,
    options: Options,
    given: Sequence[Path],
    slices: Slices,
    refusals: Refusals,
    limit_name: str,
) -> Schedule | Sequence[Path]:
    """A schedule, or else the paths along which to run the request whole."""
    limit = math.inf if options.memory_limit is None else options.memory_limit
    is_given = bool(slices) or isinstance(options.optimize, SlicedPath)
    best = whole = None
    if not is_given and least_bytes(request, given) <= limit:
        best, whole = _whole(replace(request, moved=()), target, options, given, refusals)
        if whole and not request.moved and whole.seconds < min(1.5 * best.seconds + 1e-3, LONG_SECONDS):
            return given if whole is best else [whole.choices.path]
    fits = best is not None and whole is best
    outline = choose_outline(request, target, options, [whole.choices.path] if whole and fits else given, slices)
    if fits and whole and len(outline.phases) == 1 and whole.seconds >= LONG_SECONDS:
        # Its slices are only for streaming, or for Ctrl-C.
        slicer = Slicer(outline.phases[0].request, outline.path, target)
        outline = outline._replace(sizes=[slicer.at_least(whole.seconds, outline.sizes[0], slack=0.1)])
    schedule, seconds = _confirmed(outline, target, options, refusals)
    if schedule is None and len(outline.phases) > 1:
        outline = choose_outline(request, target, options, [outline.path], (), in_one_phase=True)
        schedule, seconds = _confirmed(outline, target, options, refusals)
    if whole and not request.moved and (schedule is None or whole.seconds * (2 if fits else 1) < seconds):
        return [whole.choices.path]
    if schedule is None or seconds > MOST_DAYS * 24 * 3600:
        need = best.workspace_bytes if best else int(Slicer(request, outline.path, target).peak(request.extents))
        need += Parts(request, request.extents, False, False).nbytes
        why = "no slices fit" if schedule is None else f"slices that fit would take over {MOST_DAYS} days"
        advice = "an out that cannot overlap an operand" if request.overlaps else "a path with smaller intermediates"
        raise OutOfMemoryError(
            f"the plan needs {format_bytes(need)} ({need} bytes) but {limit_name} is {format_bytes(limit)}, "
            f"and {why}; allow more memory, or pass {advice}"
        )
    return schedule
