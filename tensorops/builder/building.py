"""Planning and compiling together: an engine may still refuse once it sees the device."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..core.options import Options
from ..core.target import CPU
from ..cuda.device import Device
from ..engines import engines_on
from ..engines.base import Compiled, Declined
from ..planner.planning import plan_program
from ..planner.request import Request
from ..planner.slices.cuts import Cut, Parts, choose_cut, options_for_slice
from ..planner.slices.sizes import Sizes, slice_count
from ..program.launches import whole_call
from ..program.steps import Choices, Path, Program
from ..runtime.linking import Executable, compile_offers, link, offers_of
from ..runtime.slice_loop import Piece, SliceLoop

# For each device: the engines whose library proved to be missing, and what to install.
_missing: dict[Device | None, dict[Any, str]] = defaultdict(dict)
Build = Callable[[Request, Options, Sequence[Path]], Executable]


def known_refusals(device: Device | None) -> dict[Any, str]:
    return dict(_missing[device])


def build(
    request: Request,
    device: Device | None,
    options: Options,
    paths: Sequence[Path],
    choices: Choices | None = None,
    frugal: bool = False,
) -> Executable:
    refusals = known_refusals(device)
    while True:
        program = plan_program(
            request, device.target.share(request.repeats) if device else CPU, options, paths, refusals, choices, frugal
        )
        limit = program.workspace_bytes if frugal else options.memory_limit
        offers = offers_of(program)
        compiled = compile_offers(offers, device, None if limit is None else limit - program.arena_bytes)
        for (problem, candidate), answer in compiled.items():
            if isinstance(answer, Declined) and answer.always:
                refusals[candidate.engine] = _missing[device][candidate.engine] = answer.reason
            elif isinstance(answer, Declined):
                refusals[candidate.engine, problem, candidate.name] = answer.reason
        accepted = [answer for offer in offers if isinstance(answer := compiled[offer], Compiled)]
        if len(accepted) == len(offers):
            return link(program, accepted, len(request.inputs), device)


def fit(
    request: Request, device: Device | None, options: Options, given: Sequence[Path], make: Build, limit_name: str
) -> Executable:
    """Whole or in slices. `make` builds the request, or one slice of it. Errors call the limit `limit_name`."""
    cut = choose_cut(request, device.target if device else CPU, options, given, known_refusals(device), limit_name)
    if not isinstance(cut, Cut):
        return make(request, options, cut)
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
        compute = make(parts.compute(lengths), options, [cut.path])
        pieces[lengths] = Piece(compute, *helpers[parts.finish(lengths)]) if helpers else Piece(compute)
        runs[compute] += count

    in_order = dict.fromkeys([*(piece.compute for piece in pieces.values()), *runs])
    tasks = [replace(task, runs=runs[part]) for part in in_order if runs[part] for task in part.program.tasks]
    nbytes = parts.nbytes + max(part.workspace_bytes for part in runs)
    program = Program(tuple(tasks), {}, (), nbytes, request.result, pieces[cut.sizes].compute.program.choices)
    sliced = SliceLoop(extents, cut.sizes, parts.tensors, pieces, parts.sums, parts.nbytes, device, cut.seconds)
    records = [whole_call(sliced, len(request.inputs))]
    return Executable(program, records, records, nbytes, bool(request.moved), _describe(request, cut))


def _describe(request: Request, cut: Cut) -> str:
    cuts = [f"{name!r} by {size}" for name, size, e in zip(request.names, cut.sizes, request.extents) if size < e]
    count = slice_count(request.extents, cut.sizes, range(len(cut.sizes)))
    moved = ["the result" if n == len(request.inputs) else f"operand {n}" for n in request.moved]
    return (
        f"{count} slice(s)" + f": mode {', '.join(cuts)}" * bool(cuts) + f"; streams {', '.join(moved)}" * bool(moved)
    )
