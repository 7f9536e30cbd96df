"""Building a request whole if it fits, and otherwise in phases and slices."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core.errors import UnsupportedError
from ..core.exponents import EXPONENT_BYTES, Goal
from ..core.options import Options
from ..core.target import CPU, Target
from ..cuda.device import Device
from ..engines import engines_on
from ..engines.base import Compiled
from ..planner import stripping
from ..planner.request import Request
from ..planner.slices.cuts import Cut, Parts, options_for_slice
from ..planner.slices.schedule import Schedule, choose_schedule
from ..planner.slices.sizes import FEW_OPERANDS, Sizes, slice_count
from ..program.arena import assemble
from ..program.launches import WORKSPACE, LaunchRecord, whole_call
from ..program.steps import Buffer, Choices, Path, Program, Reference, Slices, Task
from ..runtime.linking import Executable, compile_offers, link, offers_of
from ..runtime.phase_run import LinkedPhase, PhaseRun
from ..runtime.slice_loop import WATCHED_SECONDS, Levellers, Piece, SliceLoop
from .building import build, known_refusals
from .searchers import searching_side_by_side

# The last argument is the number that the request's first step has among the whole plan's routes.
Build = Callable[[Request, Options, Sequence[Path], int], Executable]
_MOST_DESCRIBED = 8


def fit(
    request: Request,
    device: Device | None,
    options: Options,
    given: Sequence[Path],
    slices: Slices,
    make: Build,
    limit_name: str,
) -> Executable:
    """`make` builds the request, or one slice of a phase. Errors call the limit `limit_name`."""
    with searching_side_by_side():
        schedule = choose_schedule(request, _target(device), options, given, slices, known_refusals(device), limit_name)
        if not isinstance(schedule, Schedule):
            return make(request, options, schedule, 0)
        built, routes = [], list[tuple[int, str]]()
        for phase, own, cut in schedule.entries:
            first = routes[-1][0] + 1 if routes else 0
            if isinstance(cut, Cut):
                built.append(_loop(phase.request, device, own, cut, make, first))
            else:
                built.append(make(phase.request, own, cut, first))
            routes += [(first + step, name) for step, name in built[-1].program.choices.routes]
    return _joined(request, device, schedule, built, Choices(schedule.path, tuple(routes)))


def _target(device: Device | None) -> Target:
    return device.target if device else CPU


def _pass_alone(task: Task, device: Device | None, limit: int | None) -> Executable:
    """A rescaling of tensors that are all addresses of its call."""
    positions = {buffer: Buffer(n) for n, buffer in enumerate(dict.fromkeys(r.buffer for r in task.references))}
    task = replace(task, references=tuple(Reference(positions[r.buffer]) for r in task.references))
    program = assemble([task], (), Choices(()))
    (compiled,) = compile_offers(offers_of(program), device, limit).values()
    if not isinstance(compiled, Compiled):
        raise UnsupportedError(f"strip_exponent=True needs our own kernels: {compiled.reason}")
    return link(program, [compiled], len(positions), device)


def _loop(request: Request, device: Device | None, options: Options, cut: Cut, make: Build, first: int) -> Executable:
    parts, extents = Parts(request, cut.sizes, cut.accumulates, device is not None), request.extents
    options = options_for_slice(options, parts)
    adder = next(engine for engine in engines_on(device is not None) if engine.adds_in_place)
    helping = options._replace(engine=adder.name, precision="full")
    terms = slice_count(extents, cut.sizes, set(range(len(extents))).difference(request.output))
    runs: Counter[Executable] = Counter()
    helpers: dict[Request, tuple[Executable, Executable]] = {}
    for lengths, count in parts.shapes(request.output).items() if cut.accumulates else ():
        add = build(parts.add(lengths), device, helping, [((0, 1),)])
        finish = build(parts.finish(lengths), device, helping, [()])
        helpers[parts.finish(lengths)] = add, finish
        runs.update({add: count * (terms - 1), finish: count})
    pieces: dict[Sizes, Piece] = {}
    for lengths, count in parts.shapes().items():
        compute = make(parts.compute(lengths), options, [cut.path], first)
        pieces[lengths] = Piece(compute, *helpers[parts.finish(lengths)]) if helpers else Piece(compute)
        runs[compute] += count
    levellers = None
    if request.exponent:
        pair = [(Buffer(), 1), (Buffer(), 1)]
        tasks = [stripping.rescale(r, _target(device), Goal.LEVEL, pair) for r in (parts.compute(cut.sizes), request)]
        partial, whole = (_pass_alone(task, device, options.memory_limit) for task in tasks)
        levellers = Levellers(partial, whole, parts.exponents)

    in_order = dict.fromkeys([*(piece.compute for piece in pieces.values()), *runs])
    tasks = [replace(task, runs=runs[part]) for part in in_order if runs[part] for task in part.program.tasks]
    nbytes = parts.nbytes + max(part.workspace_bytes for part in runs)
    program = Program(
        tuple(tasks), {}, (), nbytes, request.results(request.result), pieces[cut.sizes].compute.program.choices
    )
    loop = SliceLoop(
        extents, cut.sizes, parts.tensors, pieces, parts.sums, parts.nbytes, device, cut.seconds, levellers
    )
    records = [whole_call(loop, len(request.inputs) + len(program.results))]
    return Executable(program, records, records, nbytes, note=_describe(request, cut))


def _joined(
    request: Request, device: Device | None, schedule: Schedule, built: Sequence[Executable], choices: Choices
) -> Executable:
    count, linked = len(request.inputs), []
    for number, ((phase, _, _), executable) in enumerate(zip(schedule.entries, built)):
        exponent = [(WORKSPACE, number * EXPONENT_BYTES)] if request.exponent else []
        linked.append(LinkedPhase(executable, [*phase.places, *exponent], phase.scratch_offset))
    if request.exponent:
        task = stripping.rescale(request, _target(device), request.exponent, [(Buffer(), len(linked))])
        last = _pass_alone(task, device, schedule.entries[-1].options.memory_limit)
        linked.append(LinkedPhase(last, [(count, 0), (WORKSPACE, 0), (count + 1, 0)], linked[-1].scratch_offset))
    unwatched = sum(seconds for executable in built if (seconds := executable.program.seconds) <= WATCHED_SECONDS)
    run = PhaseRun(linked, device is not None, unwatched)
    records: list[LaunchRecord] = [whole_call(run, count + len(request.results(request.result)))]
    nbytes = max(phase.scratch_offset + phase.executable.workspace_bytes for phase in linked)
    tasks = tuple(task for phase in linked for task in phase.executable.program.tasks)
    # Slices for streaming would not suit arrays that lie on the device. A network's took a search, so they stay.
    slices = schedule.slices if not request.moved or count > FEW_OPERANDS else ()
    program = Program(tasks, {}, (), nbytes, request.results(request.result), choices, slices)
    return Executable(program, records, records, nbytes, bool(request.moved), _note(request, built))


def _describe(request: Request, cut: Cut) -> str:
    cuts = [f"{name!r} by {size}" for name, size, e in zip(request.names, cut.sizes, request.extents) if size < e]
    count = slice_count(request.extents, cut.sizes, range(len(cut.sizes)))
    return f"{count} slice(s)" + f": mode {', '.join(cuts)}" * bool(cuts)


def _note(request: Request, built: Sequence[Executable]) -> str:
    loops = [executable.note for executable in built if executable.note]
    parts = [f"{len(built)} phases, {len(loops)} of them in slices"] * (len(built) > 1) + loops[:_MOST_DESCRIBED]
    moved = ["the result" if n == len(request.inputs) else f"operand {n}" for n in request.moved]
    return "; ".join(parts + ["..."] * (len(loops) > _MOST_DESCRIBED) + [f"streams {', '.join(moved)}"] * bool(moved))
