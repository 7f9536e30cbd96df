"""From a function's statements and the layouts of its arrays to an executable."""

import ctypes
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ..core.errors import UnsupportedError
from ..core.functions.graph import Function
from ..core.layout import Layout
from ..core.options import Options
from ..core.problem import Access, Problem
from ..core.target import CPU
from ..cuda.device import Device
from ..engines import ENGINES
from ..engines.base import Candidate, Compiled, Declined, Launch
from ..engines.kernels.pointwise.numbers import numbers_launch
from ..planner.functions.programs import SCALARS, FunctionPlanner, Planned
from ..planner.request import Request
from ..program.steps import Buffer, Choices, Path, Program, Reference, Task
from ..runtime.linking import Executable, compile_offers, link
from . import slicing, tuning
from .building import build, known_refusals, note_refusals
from .searchers import searching_side_by_side

Routes = Mapping[str, tuple[tuple[int, str], ...]]
# From the compiled path, a shorter run of kernels starts sooner one by one than as a graph.
_FEWEST_REPLAYED = 12


class Built(NamedTuple):
    planned: Planned
    executable: Executable  # its alpha is the host address of the call's numbers
    preparation: Executable


@dataclass(frozen=True)
class Nested(Problem):
    """The problem of a task that is a whole executable, which is its config."""

    flops: int = 0
    bytes_moved: int = 0


@dataclass(slots=True, eq=False)
class NestedLaunch(Launch):
    executable: Executable

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        self.executable.run(addresses, workspace, stream, alpha, beta)


@dataclass(slots=True, eq=False)
class HostNumbers(Launch):
    nbytes: int

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        ctypes.memmove(addresses[0], alpha, self.nbytes)


def name_of(request: Request, path: Path) -> str:
    """The name under which a saved plan lists a request's routes."""
    return f"{zlib.crc32(repr((replace(request, calls=0), path)).encode()):08x}"


def _in_slices(device: Device | None, options: Options, request: Request, path: Path, limit: int) -> Task:
    def make(own: Request, own_options: Options, paths: Sequence[Path], first: int) -> Executable:
        return build(own, device, own_options, paths)

    executable = slicing.fit(request, device, options._replace(memory_limit=limit), [path], (), make, "memory_limit")
    program, nothing = executable.program, Access((), request.result.dtype)
    moved = sum(task.problem.bytes_moved * task.runs for task in program.tasks)
    problem = Nested((), (), nothing, request.dtype, request.scaling, flops=program.flops, bytes_moved=moved)
    engine = max(program.tasks, key=lambda task: task.candidate.seconds).candidate.engine
    offer = Candidate(engine, executable.note or "whole", program.seconds, executable, executable.workspace_bytes)
    references = tuple(Reference(Buffer(position)) for position in range(len(request.inputs) + 1))
    return Task(problem, offer, references, "; ".join(dict.fromkeys(task.subscripts for task in program.tasks)))


def _is_of_an_engine(task: Task) -> bool:
    return not isinstance(task.problem, Nested) and task.candidate.config != SCALARS


def _own_code(task: Task, device: Device | None) -> Compiled:
    """For the tasks that no engine compiles."""
    config, nbytes = task.candidate.config, task.output.nbytes
    if isinstance(config, Executable):
        return Compiled((NestedLaunch(config),), config.workspace_bytes)
    return Compiled((numbers_launch(nbytes, device) if device else HostNumbers(nbytes),))


def _linked(program: Program, compiled: Mapping[Any, Any], operand_count: int, device: Device | None) -> Executable:
    codes = [compiled[t.problem, t.candidate] if _is_of_an_engine(t) else _own_code(t, device) for t in program.tasks]
    tasks = tuple(
        t if t.scalars or t.candidate.config == SCALARS else replace(t, scalars=(1, 0)) for t in program.tasks
    )
    return link(replace(program, tasks=tasks), codes, operand_count, device, _FEWEST_REPLAYED)


def build_function(
    function: Function,
    layouts: Sequence[Layout],
    constant_count: int,
    device: Device | None,
    options: Options,
    routes: Routes,
) -> Built:
    """`routes` are those of a saved plan."""
    steering = Options(engine=options.engine, precision=options.precision)

    def pins(request: Request, path: Path) -> Choices | None:
        if saved := routes.get(name_of(request, path)) if routes else None:
            return Choices(path, saved)
        return tuning.tune(request, device, steering, [path]) if options.tune else None

    refusals, slicer = known_refusals(device), partial(_in_slices, device, steering)
    if not options.tune:
        slow = (name for name, engine in ENGINES.items() if engine.least_setup_seconds and name != options.engine)
        refusals = dict.fromkeys(slow, "it takes too long to load; pass tune=True") | refusals
    while True:
        with searching_side_by_side():
            planned = FunctionPlanner(
                function, layouts, constant_count, device.target if device else CPU, options, refusals, pins, slicer
            ).plan()
        tasks = filter(_is_of_an_engine, (*planned.preparation.tasks, *planned.program.tasks))
        compiled = compile_offers([(task.problem, task.candidate) for task in tasks], device, options.memory_limit)
        note_refusals(compiled, refusals, device)
        if reason := refusals.get("kernels"):
            raise UnsupportedError(f"on a GPU, a function's plan needs our own kernels: {reason}")
        if not any(isinstance(answer, Declined) for answer in compiled.values()):
            count = len(layouts) + len(planned.preparation.results)
            return Built(
                planned,
                _linked(planned.program, compiled, count, device),
                _linked(planned.preparation, compiled, planned.constant_count + 1, device),
            )
