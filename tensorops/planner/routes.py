"""The ways to compute one node: straight on an engine, or on copies laid out as a library needs them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import caches
from ..core import dtypes, needs
from ..core.errors import UnsupportedError
from ..core.notation import show_subscripts
from ..core.options import Options
from ..core.problem import Problem, Scaling, normalised
from ..core.semirings import GUARDED_PRODUCT
from ..core.target import Target
from ..engines import ENGINES, engines_on
from ..engines.base import Candidate, Declined, Engine, multiply_adds
from ..program.steps import Buffer, Reference, Task
from . import searches
from .request import Request
from .staging import Stager
from .tensors import Tensor

# Why compiling failed, keyed by an engine's name, or by that name with a problem and a candidate's name.
Refusals = Mapping[str | tuple[str, Problem, str], str]
# Pricing a node's staged routes takes about this long, so it is done only where it can be repaid.
STAGING_SECONDS = 2e-3
# In a large network a library's call costs this much extra, because it splits the CUDA graph in two.
_GRAPH_BREAK_SECONDS, _FEW_OPERANDS = 1.5e-5, 8
# In multiply-adds for each byte moved.
_LARGE_MATRICES = 4


class Route(NamedTuple):
    form: str
    tasks: tuple[Task, ...]
    main: int = 0  # the task that does the arithmetic; the others are copies

    @property
    def candidate(self) -> Candidate:
        return self.tasks[self.main].candidate

    @property
    def has_bounds(self) -> bool:
        """Whether a search must still turn an estimate into a config."""
        return any(task.candidate.config is None for task in self.tasks)

    @property
    def family(self) -> str:
        return f"{self.form}: {self.candidate.engine} "

    @property
    def name(self) -> str:
        return self.family + self.candidate.name

    @property
    def extra_bytes(self) -> int:
        copies = sum(task.output.nbytes for task in self.tasks[:-1])
        return copies + max(task.candidate.workspace_bytes for task in self.tasks)


@caches.bounded(4096)
def _propose(engine: str, problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    if reason := needs.declined(engine, {tensor.dtype for tensor in problem.tensors}, target):
        return Declined(reason)
    return searches.search(engine, problem, target) if search else ENGINES[engine].propose(problem, target, False)


def _has_batch_innermost(problem: Problem) -> bool:
    """Only large matrices count, since one tile can hold many small ones."""
    is_large = len(problem.inputs) == 2 and multiply_adds(problem) > _LARGE_MATRICES * problem.bytes_moved
    return is_large and any(tensor.modes[0] in problem.groups[0] for tensor in problem.tensors if tensor.modes)


class Router:
    def __init__(self, request: Request, target: Target, options: Options, refusals: Refusals) -> None:
        if request.exponent and options.precision == "fp16":  # Mantissas need float32's range. The digits are the same.
            options = options._replace(precision="tf32")
        self.request, self.target, self.options, self._refusals = request, target, options, refusals
        self.arithmetic = dtypes.arithmetic(request.dtype)
        self.held = dtypes.held_type(request.dtype, options.precision, request.reduce)
        self.scaled: Buffer | None = None  # whichever task writes this applies alpha and beta
        self._stager = Stager(request.extents, self.arithmetic, target.is_gpu)
        self._library_seconds = _GRAPH_BREAK_SECONDS * (target.is_gpu and len(request.inputs) > _FEW_OPERANDS)
        self._all_engines = [e for e in engines_on(target.is_gpu) if e.takes_tables or not request.repeats]
        self._engines = [ENGINES[options.engine]] if options.engine else self._all_engines
        self.can_fuse = any(engine.fuses_steps for engine in self._engines)
        usable = (e for e in self._engines if e.name not in refusals and not needs.declined(e.name, (), target))
        self._merge = next((engine.offer_to_merge for engine in usable if engine.offer_to_merge), None)

    def cost(self, tasks: Sequence[Task]) -> float:
        offers, calls = [task.candidate for task in tasks], self.request.calls
        return sum(
            o.seconds + o.setup_seconds / calls + self._library_seconds * (not ENGINES[o.engine].joins_graphs)
            for o in offers
        )

    def least_cost(self, inputs: Sequence[Tensor], output: Tensor) -> float:
        return min(self.cost(route.tasks) for route in self.routes(inputs, output, is_rough=True))

    def repays(self, gain_seconds: float, effort_seconds: float) -> bool:
        return gain_seconds * self.request.calls > effort_seconds

    def problem(self, inputs: Sequence[Tensor], output: Tensor, stages: tuple[tuple[int, ...], ...] = ()) -> Problem:
        request = self.request
        modes = list(dict.fromkeys(mode for tensor in (*inputs, output) for mode in tensor.strides))
        scaling = request.scaling if output.buffer is self.scaled else Scaling.NONE
        dtype = self.arithmetic
        if len(inputs) == 1 and inputs[0].strides.keys() <= output.strides.keys():
            own = dtypes.arithmetic(dtypes.promote([inputs[0].dtype, output.dtype]))
            dtype = request.scalar_type if scaling else own
        return normalised(
            [self._stager.extents[mode] for mode in modes],
            [tensor.access(modes) for tensor in inputs],
            output.access(modes),
            dtype,
            scaling=scaling,
            precision=self.options.precision,
            reduce=request.reduce,
            combine=GUARDED_PRODUCT if request.guards_signs and self.target.is_gpu else request.combine,
            stages=stages,
            held=self.held if stages else "",
            indirect=request.repeats > 0,
        )

    def _offers(self, problem: Problem, engine: str, search: bool) -> list[Candidate] | Declined:
        if engine in self._refusals:
            return Declined(self._refusals[engine])
        offered = _propose(engine, problem, self.target, search)
        if isinstance(offered, Declined) or not self._refusals:
            return offered
        left = [candidate for candidate in offered if (engine, problem, candidate.name) not in self._refusals]
        if any(not candidate.tuning_only for candidate in left):
            return left
        return Declined(self._refusals[engine, problem, offered[0].name])

    def tasks(
        self, problem: Problem, references: Sequence[Reference], subscripts: str, engines: Sequence[Engine]
    ) -> tuple[list[Task], str]:
        """A task for each offer of these engines, and the reasons of the engines that declined."""
        answers: dict[str, list[Candidate] | Declined] = {}
        summary: dict[str, str | float] = {}
        best = math.inf
        for engine in engines:
            if self.repays(best, engine.least_setup_seconds):
                answer = answers[engine.name] = self._offers(problem, engine.name, False)
                summary[engine.name] = answer.reason if isinstance(answer, Declined) else min(o.seconds for o in answer)
                best = min(best, math.inf if isinstance(answer, Declined) else answer[0].seconds)
        tasks = [
            Task(problem, offer, tuple(references), subscripts, tuple(s for s in summary.items() if s[0] != engine))
            for engine, answer in answers.items()
            if not isinstance(answer, Declined)
            for offer in answer
        ]
        return tasks, "; ".join(f"{engine}: {why}" for engine, why in summary.items() if isinstance(why, str))

    def _tasks_on(
        self,
        inputs: Sequence[Tensor],
        output: Tensor,
        engines: Sequence[Engine],
        stages: tuple[tuple[int, ...], ...] = (),
    ) -> tuple[list[Task], str]:
        references = [Reference(tensor.buffer) for tensor in (*inputs, output)]
        return self.tasks(self.problem(inputs, output, stages), references, self._subscripts(inputs, output), engines)

    def _subscripts(self, inputs: Sequence[Tensor], output: Tensor) -> str:
        terms = [[self.request.names[mode] for mode in tensor.term] for tensor in (*inputs, output)]
        return show_subscripts(terms[:-1], terms[-1])

    def searched(self, task: Task) -> list[Task]:
        """Every offer that the task's engine makes after a full search."""
        offers = self._offers(task.problem, task.candidate.engine, True)
        return [] if isinstance(offers, Declined) else [replace(task, candidate=offer) for offer in offers]

    def _cheapest(self, tasks: Sequence[Task], reasons: str) -> Task:
        usable = [task for task in tasks if not task.candidate.tuning_only]
        if not usable:
            raise UnsupportedError(f"no engine can make a copy that this operation needs ({reasons})")
        return min(usable, key=lambda task: self.cost([task]))

    def helper(self, problem: Problem, references: Sequence[Reference], subscripts: str) -> Task:
        """A task that prepares data. Any engine may run it, whichever one the user forced."""
        return self._cheapest(*self.tasks(problem, references, subscripts, self._all_engines))

    def copy(self, source: Tensor, target: Tensor) -> Task:
        return self._cheapest(*self._tasks_on([source], target, self._all_engines))

    def settled(self, task: Task) -> Task:
        """The helper task with a config, searched for now if its offer was only a bound on the time."""
        if task.candidate.config is not None:
            return task
        others, reasons = self.tasks(task.problem, task.references, task.subscripts, self._all_engines)
        return self._cheapest([t for t in (*self.searched(task), *others) if t.candidate.config is not None], reasons)

    def merged(self, inputs: Sequence[Tensor], output: Tensor) -> list[Route]:
        if len(self.request.inputs) < 3 or self._merge is None:
            return []
        problem = self.problem(inputs, output)
        if not (offer := self._merge(problem)):
            return []
        references = tuple(Reference(tensor.buffer) for tensor in (*inputs, output))
        return [Route("direct", (Task(problem, offer, references, self._subscripts(inputs, output)),))]

    def fused(self, inputs: Sequence[Tensor], output: Tensor, stages: tuple[tuple[int, ...], ...]) -> list[Route]:
        engines = [engine for engine in self._engines if engine.fuses_steps]
        return [Route(f"{len(stages)} fused", (task,)) for task in self._tasks_on(inputs, output, engines, stages)[0]]

    def routes(self, inputs: Sequence[Tensor], output: Tensor, is_rough: bool = False) -> list[Route]:
        tasks, reasons = self._tasks_on(inputs, output, self._engines)
        accepted = {task.candidate.engine for task in tasks}
        # A permutation must keep every bit, so an engine that multiplies by 1 is the last resort.
        if tasks and tasks[0].problem.is_plain_copy:
            tasks = [task for task in tasks if task.candidate.keeps_bits] or tasks
        routes = [Route("direct", (task,)) for task in tasks]
        # Copies can make BLAS quicker, since it needs matrices. Other engines get copies only if they have declined,
        # or if a tile of one matrix would use a sliver of each sector of memory.
        is_scattered = self.target.is_gpu and bool(tasks) and _has_batch_innermost(tasks[0].problem)
        engines = [
            e for e in self._engines if e.wants_matrices or e.name not in accepted or (is_scattered and e.fuses_steps)
        ]
        if tasks:
            best = min(self.cost(route.tasks) for route in routes)
            # A forced GPU engine that takes the step directly gets no copies, since another engine would make them.
            is_forced = bool(self.options.engine) and self.target.is_gpu
            least_staged = 1e-5 + self._library_seconds
            if is_rough and self._library_seconds:  # Copies cannot help a network's step that memory limits.
                least_staged += 1.3 * tasks[0].problem.bytes_moved / self.target.bytes_per_second
            # On the CPU, a call that adds to `out` is promised no temporary of that size.
            accumulates = tasks[0].problem.scaling.reads_out and not self.target.is_gpu
            if len(inputs) == 1 or is_forced or accumulates or not self.repays(best - least_staged, STAGING_SECONDS):
                engines = []
        for form, copies, matrices in self._stager.stagings(inputs, output) if engines else ():
            main, _ = self._tasks_on(matrices[:-1], matrices[-1], engines)
            if main:
                before = [self.copy(old, new) for old, new in zip(inputs, copies) if new is not old]
                after = [self.copy(copies[-1], output)] if copies[-1] is not output else []
                routes += [Route(form, (*before, task, *after), len(before)) for task in main]
        if not routes:
            who = f"engine={self.options.engine!r} declines" if self.options.engine else "every engine declines"
            raise UnsupportedError(f"{who} {self._subscripts(inputs, output)!r} ({reasons})")
        return routes
