"""A function's program: the quickest that takes no more memory than the function does by itself."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core.errors import OutOfMemoryError
from ...core.functions.graph import LEAVES, Function, Statement, View, in_order
from ...core.functions.windows import Window
from ...core.layout import Layout, axis_order
from ...core.options import Options
from ...core.problem import Access, Problem
from ...core.target import CPU, Target
from ...core.units import format_bytes
from ...engines.base import Candidate
from ...program.arena import assemble, repacked
from ...program.steps import Buffer, Choices, Program, Reference, Task
from ..merging import merge
from ..request import Request
from ..routes import Refusals
from ..sharing import without_repeats
from .algebra import Algebra
from .instructions import Stored
from .lowering import Lowering, Thrift, on_buffers
from .ordering import in_thrifty_order
from .outline import Outline
from .prices import Prices, footprint_bytes
from .products import Pins, ProductPlanner, Slicer
from .sorting import sorted_statements

# The config of the task that puts a call's numbers into the workspace.
SCALARS = "the call's numbers"
# Searching for a tiled kernel and compiling it must save this share of a mean step, and at least so many seconds.
_SHARE_OF_A_STEP, _LEAST_SAVED_SECONDS, _KERNEL_SECONDS = 0.25, 4e-6, 0.5
_FEWEST_CALLS = 16
# The function's own library takes about so much besides its arrays, on a GPU and on the CPU.
_LIBRARY_BYTES = {True: 2**25 + 2**20, False: 2**20}
_NOTHING = Layout.dense((1,), "uint8")


class Written(NamedTuple):
    """The function as it was written, with each statement run by itself."""

    statements: int
    flops: int
    bytes_moved: int


class Planned(NamedTuple):
    """A call's operands are the function's arrays, and then the results of `preparation`.

    That runs once. Its operands are the constants, and one array that it does not read.
    """

    program: Program
    preparation: Program
    constant_count: int
    choices: dict[Request, Choices]
    written: Written
    rewrites: dict[str, list[str]]  # the user's lines, by what the algebra did there


def simplified(function: Function, options: Options) -> Function:
    """The function after its algebra, for a caller that runs the statements by itself."""
    algebra = Algebra(Prices.of(CPU), options.optimize)
    return function.with_roots(algebra.simplified(algebra.paired(function.roots)))


class FunctionPlanner:
    """A pure function of its arguments. `layouts` are the inputs', and then the constants'."""

    def __init__(
        self,
        function: Function,
        layouts: Sequence[Layout],
        constant_count: int,
        target: Target,
        options: Options,
        refusals: Refusals,
        pins: Pins,
        slicer: Slicer,
    ) -> None:
        self._function, self._layouts, self._options, self._slicer = function, layouts, options, slicer
        self._constant_count = constant_count
        self._prices = prices = Prices.of(target)
        self._algebra = Algebra(prices, options.optimize)
        self._paired = self._algebra.paired(function.roots)
        self._roots = self._algebra.simplified(self._paired)
        steps = [prices.seconds(own) for own in in_order(self._roots) if own.is_contraction]
        saving = max(_LEAST_SAVED_SECONDS, _SHARE_OF_A_STEP * sum(steps) / max(1, len(steps)))
        calls = (
            max(_FEWEST_CALLS, int(_KERNEL_SECONDS / saving))
            if target.is_gpu
            else int(_KERNEL_SECONDS / _LEAST_SAVED_SECONDS)
        )
        self._products = ProductPlanner(target, options, refusals, calls, pins)
        self._operands = [Buffer(position) for position in range(len(layouts))]
        self._products.alignments = {buffer: layout.alignment for buffer, layout in zip(self._operands, layouts)}
        order = "F" if options.order == "F" else "C"
        self._results = [Layout.dense(v.shape, v.dtype, axis_order(len(v.shape), order)) for v in function.results]
        # These get their positions once the number of prepared operands is known.
        self._result_buffers = [Buffer(0, is_result=True) for _ in self._results]

    def plan(self) -> Planned:
        limit = self._options.memory_limit
        own_bytes = max(0, self._function.peak_bytes - sum(result.nbytes for result in self._results))
        budget = min(own_bytes + _LIBRARY_BYTES[self._prices.target.is_gpu], math.inf if limit is None else limit)
        found = []
        for planned in self._attempts(budget):
            found.append(planned)
            if planned.program.workspace_bytes <= budget:
                return planned
        least = min(planned.program.workspace_bytes for planned in found)
        if limit is None or least <= limit:
            most = min(1.1 * least, math.inf if limit is None else limit)
            return next(planned for planned in found if planned.program.workspace_bytes <= most)
        return self._in_slices(limit, least)

    def _attempts(self, budget: float) -> Iterator[Planned]:
        yield self._lowered(self._roots, Thrift(6, 3, math.inf), shares=True)
        yield self._lowered(self._roots, Thrift(3, 1, budget / 2))
        yield self._lowered(self._roots, Thrift(2, 0, 0))
        yield self._lowered(self._paired, Thrift(2, 0, 0))._replace(rewrites={})

    def _in_slices(self, limit: int, least: int) -> Planned:
        for share in (1, 2, 4, 16):
            try:
                planned = self._lowered(self._roots, Thrift(2, 0, 0, limit // share))
            except OutOfMemoryError:
                break
            if (least := min(least, planned.program.workspace_bytes)) <= limit:
                return planned
        raise OutOfMemoryError(
            f"the plan needs {format_bytes(least)} ({least} bytes) but memory_limit is {format_bytes(limit)}; "
            "raise the limit, or have the function work on parts of its arrays"
        )

    def _operand(self, position: int) -> Stored:
        layout = self._layouts[position]
        return Stored(self._operands[position], Window.of(layout.shape, layout.strides), layout.dtype)

    def _lowered(self, roots: Sequence[View], thrift: Thrift, shares: bool = False) -> Planned:
        function = self._function.with_roots(sorted_statements(roots, self._prices, bool(self._options.engine)))
        statements = in_order(function.roots)
        given = {own: self._operand(own.detail) for own in statements if own.op in ("input", "constant")}
        scalars = [own for own in statements if own.op == "scalar"]
        numbers = Buffer(nbytes=8 * max((own.detail + 1 for own in scalars), default=0))
        given |= {own: Stored(numbers, Window((), (), own.detail), "float64") for own in scalars}
        results = [
            (view, Stored(buffer, Window.of(layout.shape, layout.strides), layout.dtype))
            for view, buffer, layout in zip(function.results, self._result_buffers, self._results)
        ]
        updates = [(view, self._operand(position)) for position, view in function.updates]
        wishes = [Window.dense(own.window.shape, own.window.slowest_first[::-1]) for _, own in (*results, *updates)]
        layouts = {own: stored.window for own, stored in given.items()}
        outline = Outline(function.roots, wishes, layouts, self._prices, thrift.most_temporaries)
        lowering = Lowering(outline, given, self._prices, self._products, thrift, self._slicer)
        lowering.run([result for result in results if result[0].window.size], updates)

        tasks = [self._scalars_task(numbers)] * bool(scalars) + lowering.tasks
        serials = [-1] * bool(scalars) + lowering.serials
        tasks = in_thrifty_order(tasks, serials)
        if shares:
            tasks = without_repeats(tasks)
        return Planned(
            *self._programs(tasks), self._constant_count, lowering.choices, self._written(), self._algebra.notes
        )

    def _scalars_task(self, buffer: Buffer) -> Task:
        problem = Problem((buffer.nbytes // 8,), (), Access((1,), "float64"), "float64")
        engine = "kernels" if self._prices.target.is_gpu else "cpu"
        return Task(
            problem, Candidate(engine, "arguments", self._prices.launch, SCALARS), (Reference(buffer),), SCALARS
        )

    def _programs(self, tasks: Sequence[Task]) -> tuple[Program, Program]:
        """Split off the tasks that give the same in every call."""
        constants = self._operands[len(self._operands) - self._constant_count :]
        varying = _varying(tasks, set(constants))
        each_call = [task for task in tasks if task.output in varying]
        once = [task for task in tasks if task.output not in varying]
        held = list(
            dict.fromkeys(b for task in each_call for b in task.inputs if b.position is None and b not in varying)
        )
        first = len(self._operands)
        places = {buffer: Buffer(first + n) for n, buffer in enumerate(held)}
        places |= {own: replace(own, position=first + len(held) + n) for n, own in enumerate(self._result_buffers)}
        program = repacked(assemble(merge(on_buffers(each_call, places)), self._results or [_NOTHING], Choices(())))
        places = {buffer: Buffer(n) for n, buffer in enumerate(constants)}
        places |= {buffer: Buffer(len(constants) + 1 + n, is_result=True) for n, buffer in enumerate(held)}
        prepared = [Layout.dense((buffer.nbytes,), "uint8") for buffer in held]
        return program, assemble(merge(on_buffers(once, places)), prepared, Choices(()))

    def _written(self) -> Written:
        computed = [own for own in in_order(self._paired) if own.op not in (*LEAVES, "copy")]
        return Written(len(computed), sum(map(_flops, computed)), sum(map(_bytes_moved, computed)))


def _varying(tasks: Sequence[Task], constants: set[Buffer]) -> set[Buffer]:
    """The buffers that must be written in every call: all but those temporaries that only constants flow into."""
    varying = {task.output for task in tasks if task.output.position is not None or task.candidate.config == SCALARS}
    while True:
        before = len(varying)
        for task in tasks:
            if any(b in varying or (b.position is not None and b not in constants) for b in task.inputs):
                varying.add(task.output)
        # A task that stays must find each buffer as it was at that point.
        read: set[Buffer] = set()
        for task in tasks:
            varying.update([task.output] if task.output in read else [])
            read.update(task.inputs if task.output in varying else [])
        if len(varying) == before:
            return varying


def _flops(statement: Statement) -> int:
    return 0 if statement.op == "patch" else math.prod(statement.extents) * (1 + statement.is_contraction)


def _bytes_moved(statement: Statement) -> int:
    if statement.op == "patch":
        return 2 * sum(map(footprint_bytes, statement.views[1:]))
    return statement.nbytes + sum(map(footprint_bytes, statement.views))
