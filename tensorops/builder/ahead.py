"""Planning and compiling for calls that are still to come. All of it runs in the background."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..arrays import HOST
from ..core.layout import Layout
from ..core.options import Options
from ..core.problem import Problem
from ..core.target import CPU, Target
from ..cuda.device import Device, get_device
from ..cuda.kernels import load_kernel
from ..cuda.nvrtc import compile_cubin, stored_cubin
from ..cuda.streams import beside_captures
from ..engines import ENGINES, kernels
from ..engines.base import Compiled
from ..engines.kernels.common.spec import KernelSpec
from ..planner.planning import find_paths, plan_program
from ..planner.request import MANY_CALLS, Request
from ..planner.routes import Refusals
from ..program.steps import Path, Program
from ..runtime.linking import Executable, compile_offers, link, offers_of
from .background import Ask
from .building import known_refusals
from .contests import Verdict
from .fitting import Fitting

# A first plan leaves out gains of a few microseconds, and the libraries that are slow to load.
_FIRST_PLAN_CALLS = MANY_CALLS // 10
_LIBRARY_WORKSPACE_BYTES = 40 * 2**20


class Challenger(NamedTuple):
    """An executable that may be quicker than the one in use."""

    executable: Executable
    device: int
    verdict: Verdict | None = None  # it holds whether the challenger won
    has_won: bool = False  # in an earlier process


def compile_kernel(spec: KernelSpec, device: Device, ask: Ask) -> None:
    """A kernel that is on disk need not wait for the process, which takes a second to start."""
    architecture = device.target.architecture
    cubin = stored_cubin(spec.source, architecture) or ask(partial(compile_cubin, spec.source, architecture))
    with beside_captures():
        load_kernel(spec.source, spec.name, spec.shared_bytes, device, cubin)


@dataclass(frozen=True, eq=False)
class _Printed:
    """Takes a kernel's config's place, so that the caller's process need not unpickle that or print its source."""

    printed: list[KernelSpec]
    cubins: list[bytes]
    nbytes: int

    def specs(self, problem: Problem) -> list[KernelSpec]:
        return self.printed

    def workspace_bytes(self, problem: Problem) -> int:
        return self.nbytes


def _plan(request: Request, target: Target, options: Options, paths: Sequence[Path], refusals: Refusals) -> Program:
    """Runs in the process."""
    program = plan_program(request, target, options, paths or find_paths(request, options.optimize), refusals)
    printed = {}
    for problem, candidate in dict.fromkeys(offers_of(program)):
        if ENGINES[candidate.engine] is kernels.ENGINE:
            specs = kernels.specs(problem, candidate.config)
            cubins = [compile_cubin(spec.source, target.architecture) for spec in specs]
            config = _Printed(specs, cubins, candidate.config.workspace_bytes(problem))
            printed[problem, candidate] = replace(candidate, config=config)
    tasks = (replace(t, candidate=printed.get((t.problem, t.candidate), t.candidate)) for t in program.tasks)
    return replace(program, tasks=tuple(tasks))


def challenger(fitting: Fitting, current: Executable, device: int, is_thorough: bool, ask: Ask) -> Challenger | None:
    """What `plan` would give, with the same layout of the result and little more workspace. None if it has lost."""
    with nullcontext() if device == HOST else beside_captures():
        return _challenger(fitting, current, device, is_thorough, ask)


def _challenger(fitting: Fitting, current: Executable, device: int, is_thorough: bool, ask: Ask) -> Challenger | None:
    calls, options = MANY_CALLS if is_thorough else _FIRST_PLAN_CALLS, fitting.options
    gpu = None if device == HOST else get_device(device)
    result: Layout | None = current.program.results[0] if fitting.out is None else None
    if current.note or fitting.is_streamed(device):  # Slices depend on the memory that is free.
        return Challenger(fitting.fitted(device, calls, result)[1], device)

    request, target = fitting.request(device, calls, result), gpu.target if gpu else CPU
    paths = () if options.optimize in ("auto", "hq") else fitting.compiler.paths_for(request)
    arrays_bytes = sum(layout.nbytes for layout in (*request.inputs, request.result))
    roomy = max(current.workspace_bytes, arrays_bytes) + _LIBRARY_WORKSPACE_BYTES
    limit = roomy if options.memory_limit is None else fitting.workspace_limit(device)
    options = options._replace(memory_limit=limit, optimize="auto" if paths else options.optimize)
    verdict = Verdict("verdicts", (target, options.optimize), request, options._replace(memory_limit=None), paths)
    if (has_won := verdict.read()) is False:
        return None
    refusals = known_refusals(gpu)
    if not is_thorough and options.engine is None:
        refusals |= {name: "it is slow to load" for name, engine in ENGINES.items() if engine.least_setup_seconds}
    program = ask(partial(_plan, request, target, options, paths, refusals))
    if program.choices == current.program.choices:
        return None
    for config in dict.fromkeys(task.candidate.config for task in program.tasks):
        for spec, cubin in zip(config.printed, config.cubins) if isinstance(config, _Printed) else ():
            load_kernel(spec.source, spec.name, spec.shared_bytes, get_device(device), cubin)
    room = None if limit is None else limit - program.arena_bytes
    # One at a time, so that all of it happens on this thread.
    answers = {offer: compile_offers([offer], gpu, room)[offer] for offer in dict.fromkeys(offers_of(program))}
    compiled = [answer for offer in offers_of(program) if isinstance(answer := answers[offer], Compiled)]
    if len(compiled) < len(program.tasks):
        return None
    return Challenger(link(program, compiled, len(request.inputs), gpu), device, verdict, bool(has_won))
