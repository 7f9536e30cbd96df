"""Plan: an operation made ready to run."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..arrays import HOST, ArrayInfo
from ..arrays.torch_adapter import TracedTensorError
from ..arrays.torch_private import is_dynamo_reading, is_watched
from ..builder import plan_files, saved
from ..builder.compiler import Compiler
from ..builder.definition import PlanDefinition
from ..builder.tuning import environment
from ..calls.batches import iterable, run_batch
from ..calls.batches.streamed import is_streamed, run_in_turn
from ..calls.binding import Binding, planned_binding
from ..calls.compiled import run_known
from ..calls.dispatcher import PlanDispatcher
from ..calls.fronts import Front, Settings, begins_in_c
from ..calls.workspace import borrow_workspace
from ..core.errors import OptionError, SubscriptError
from ..core.notation import shortened
from ..cuda.device import get_device
from ..planner.request import Aliases
from ..program.steps import Program
from . import drawing, explanation
from .profile.observing import is_wanted, observe, observe_batch
from .tracing import TRACES, form_of, is_zero, through_torch, trace_of

_NEUTRAL_OPTIONS = {"stream": (None,), "workspace": (None,)}


@dataclass(frozen=True)
class Step:
    """One engine call of a plan, counted over all slices. `seconds` is the cost model's estimate."""

    engine: str
    subscripts: str
    method: str
    flops: int
    bytes_moved: int
    seconds: float


@begins_in_c
class Plan(Front):
    """An operation, planned and compiled. `plan` and `Operation.plan` make one; call it with the operands.

    It holds no arrays but its constants, and is safe to share between threads and streams.
    """

    def __init__(self, compiler: Compiler, primary: Binding) -> None:
        self._compiler, self._primary = compiler, primary
        self._dispatcher, self._note = PlanDispatcher(compiler, primary.request.aliases), ""
        compiler.keep(primary.request, primary.runner.device, self._program.choices, self._program.slices)
        self._front = Settings(self._dispatcher, False, self._dispatcher.table, _NEUTRAL_OPTIONS)
        self._form = form_of(compiler.definition, self._program.choices.path)

    def __call__(
        self,
        *operands: Any,
        out: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        stream: Any = None,
        workspace: Any = None,
    ) -> Any:
        """Return alpha * result + beta * out. `workspace` lends a dense array of `workspace_size` bytes."""
        if not is_dynamo_reading():
            is_plain, dispatcher = stream is None and workspace is None, self._dispatcher
            # The calls of a subclass have not been through the front.
            if (
                is_plain
                and (result := run_known(dispatcher, operands, out, alpha, beta, False, dispatcher.table)) is not None
            ):
                return result
            if is_wanted():
                options = {"out": out, "alpha": alpha, "beta": beta, "stream": stream, "workspace": workspace}
                again = partial(Plan.__call__, self, *operands, **options)
                return observe(self.subscripts, operands, again, stream, self.flops)
        if TRACES and (trace := trace_of(operands, out, alpha, beta)):
            return trace.own_call("Plan", out, self._form, operands, out, alpha, beta, stream)
        if not is_watched():
            try:
                return self._run(operands, out, alpha, beta, stream, workspace)
            except TracedTensorError:
                pass
        form = self._form if out is None and stream is None and workspace is None and is_zero(beta) else None
        return through_torch(form, operands, alpha, self._run, operands, out, alpha, beta, stream, workspace)

    def _run(self, operands: tuple[Any, ...], out: Any, alpha: Any, beta: Any, stream: Any, workspace: Any) -> Any:
        if workspace is not None:
            arrays = operands if out is None else (*operands, out)
            workspace = borrow_workspace(workspace, self.workspace_size, self._primary.runner.device, arrays)
        return self._dispatcher.call(operands, out, alpha, beta, stream, workspace)

    def map(
        self,
        operand_tuples: Iterable[Sequence[Any]],
        *,
        out: Iterable[Any] | None = None,
        alpha: Any = 1,
        beta: Any = 0,
        stream: Any = None,
        streams: int | None = None,
    ) -> list[Any]:
        """Call the plan on each tuple of operands, with one launch a step where their layouts agree.

        The outcome is that of a loop, so several tuples may add into one `out`. `streams=N` runs them
        one at a time over N streams instead. A generator's tuples run one by one as it yields them.
        """
        if self._compiler.specification.strip_exponent:
            raise OptionError("a plan with strip_exponent=True has no map; call it in a loop")
        if is_wanted():
            options = {"out": out, "alpha": alpha, "beta": beta, "stream": stream, "streams": streams}
            return observe_batch(self.subscripts, operand_tuples, partial(Plan.map, self, operand_tuples, **options))
        members = itertools.starmap(self._row, enumerate(iterable(operand_tuples, "operand_tuples")))
        if is_streamed(operand_tuples) or is_streamed(out):
            return run_in_turn(self._dispatcher, members, out, alpha, beta, stream, streams)
        rows = list(members)
        columns = [[row[n] for row in rows] for n in range(len(self._compiler.specification.inputs))]
        return run_batch(self._dispatcher, columns, out, alpha, beta, stream, streams)

    def _row(self, position: int, row: Any) -> Sequence[Any]:
        count = len(self._compiler.specification.inputs)
        if not isinstance(row, tuple | list) or len(row) != count:
            raise SubscriptError(f"entry {position} of operand_tuples must be a tuple of {count} operand(s)")
        return row

    @property
    def _program(self) -> Program:
        return self._primary.runner.executable.program

    def _least_workspace(self) -> int:
        device = self._primary.runner.device
        return self._compiler.draft(self._primary.fitting.request(device), device, frugal=True).workspace_bytes

    @property
    def subscripts(self) -> str:
        return self._compiler.specification.subscripts

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        return self._compiler.specification.output.extents

    @property
    def dtype(self) -> np.dtype:
        """The result's."""
        return self._compiler.specification.output.dtype

    @property
    def device(self) -> str:
        """Where the plan runs for arrays like those that it was made for."""
        index = self._primary.runner.device
        return "cpu" if index == HOST else f"cuda:{index}"

    @property
    def path(self) -> list[tuple[int, ...]]:
        """The order of contraction, in the form that `optimize` takes."""
        return list(self._program.choices.path) or [(0,)]

    @property
    def workspace_size(self) -> int:
        """Bytes that a call needs besides operands and result."""
        return self._primary.runner.executable.workspace_bytes

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(
            Step(
                t.candidate.engine,
                t.subscripts,
                t.candidate.name,
                t.problem.flops * t.runs,
                t.problem.bytes_moved * t.runs,
                t.candidate.seconds * t.runs,
            )
            for t in self._program.tasks
        )

    @property
    def flops(self) -> int:
        """Two for each multiply-add."""
        return sum(step.flops for step in self.steps)

    @property
    def bytes_moved(self) -> int:
        """With each step reading its inputs and writing its result once."""
        return sum(step.bytes_moved for step in self.steps)

    def explain(self) -> str:
        """The steps with their estimates, and why the other engines did not get them."""
        title = f"{self.subscripts} on {self.device}" + ", tuned" * self._compiler.was_tuned
        return explanation.explain("\n".join(filter(None, (title, self._note))), self._primary.runner.executable)

    def plot(self, ax: Any = None) -> Any:
        """Draw the tree of steps, with each one's engine and time, on matplotlib axes; returns the axes."""
        note = self._primary.runner.executable.note
        title = repr(self)[1:-1] + f"\none of {shortened(note)}" * bool(note)
        return drawing.draw(self._program, self._operand_names, title, ax)

    @property
    def _operand_names(self) -> list[str]:
        return [f"operand {position}" for position in range(len(self._compiler.specification.inputs))]

    def _repr_html_(self) -> str:
        return explanation.as_html(repr(self)[1:-1], self._primary.runner.executable)

    @property
    def _environment(self) -> dict[str, str]:
        device = self._primary.runner.device
        return environment(None if device == HOST else get_device(device))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the operation and the planner's choices as JSON, for `load_plan`."""
        plan_files.write(path, self._to_json())

    def _to_json(self) -> str:
        return saved.to_json(self._saved())

    def _saved(self) -> saved.Saved:
        definition, primary = self._compiler.definition, self._primary.fitting
        specification = definition.specification
        laid_out = replace(
            specification,
            inputs=tuple(t._like(array.layout) for t, array in zip(specification.inputs, primary.inputs)),
            output=specification.output._like(primary.out.layout if primary.out else specification.output._layout()),
        )
        options = definition.options._replace(tune=self._compiler.was_tuned)
        on_host = all(array.device == HOST for array in primary.inputs)
        laid_out_definition = PlanDefinition(laid_out, options)
        choices = self._program.choices
        # JAX's results are always in C order. Routes chosen for that do not fit the order that loading plans for.
        is_in_c_order = laid_out.output._layout().byte_strides == self._program.results[0].byte_strides
        is_overruled = any(array.adapter.c_order_only for array in primary.inputs)
        if is_overruled and (specification.any_order or not is_in_c_order) and not options.tune:
            choices = choices._replace(routes=())
        return saved.Saved(laid_out_definition, on_host, self._environment, choices, slices=self._program.slices)

    def __copy__(self) -> "Plan":
        return self

    def __deepcopy__(self, memo: Any) -> "Plan":
        return self  # Nothing that a caller can see ever changes.

    def __repr__(self) -> str:
        return f"<Plan {shortened(self.subscripts)} on {self.device}, {len(self.steps)} step(s)>"


def make_plan(
    definition: PlanDefinition, inputs: tuple[ArrayInfo, ...], out: ArrayInfo | None, aliases: Aliases = ()
) -> Plan:
    compiler = Compiler(definition)
    return Plan(compiler, planned_binding(compiler, inputs, out, aliases=aliases))
