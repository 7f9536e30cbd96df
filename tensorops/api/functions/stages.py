"""A function as stages: runs of fused statements, and between them contractions that have plans of their own."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...arrays import HOST, ArrayInfo
from ...arrays.torch_adapter import TracedTensorError
from ...arrays.torch_private import is_watched, wants_gradient
from ...builder.functions import Routes
from ...builder.placement import home_of, leading_adapter
from ...calls.functions import FunctionBinding, FunctionDispatcher, Inputs
from ...core.descriptor import TensorDescriptor
from ...core.errors import OptionError, UnsupportedError
from ...core.functions.graph import LEAVES, Function, Graph, Statement, View, in_order
from ...core.layout import Layout
from ...core.lazy import cached_property
from ...core.options import Options
from ...planner.functions.programs import simplified
from ...program.steps import Program
from ..blocks.contraction import array_of
from ..blocks.tensor import tensor_of
from ..contraction import plan
from ..indexed.index import Index


class Call(NamedTuple):
    """What all the stages of one call share."""

    values: list[Any]  # the call's arrays, and then what the stages have given
    scalars: Sequence[float] = ()
    stream: Any = None
    workspace: Any = None


class Run:
    """Fused statements. Its operands are the call's arrays, and then the values at the positions `reads`."""

    def __init__(
        self, calls: FunctionDispatcher, examples: Sequence[ArrayInfo], reads: Sequence[int], is_differentiable: bool
    ) -> None:
        self.calls, self.reads, self._is_differentiable = calls, reads, is_differentiable
        self.binding = FunctionBinding(calls, examples)
        self._count = len(examples) - len(reads)

    @property
    def program(self) -> Program:
        return self.binding.runner.executable.program

    @property
    def workspace_bytes(self) -> int:
        return self.binding.runner.executable.workspace_bytes

    @cached_property
    def _for_gradients(self) -> Function:
        return simplified(self.calls.function, self.calls.options)

    def __call__(self, call: Call) -> Sequence[Any]:
        arrays = call.values[: self._count] + [call.values[n] for n in self.reads]
        is_transformed = False
        if "torch" not in sys.modules or not (wants_gradient(arrays) or is_watched()):
            try:
                return self.calls.call(arrays, *call[1:])[: len(self.calls.function.results)]
            except TracedTensorError:
                is_transformed = True
        if call.stream is not None or call.workspace is not None:
            raise OptionError("a call that PyTorch follows, as for gradients, takes no stream or workspace")
        if not self._is_differentiable and (is_transformed or wants_gradient(arrays)):
            raise UnsupportedError(
                "the function uses detach or no_grad, so its plan has no gradient; call it under torch.no_grad()"
            )
        from .gradients import run_in_torch

        return run_in_torch(self.calls, self._for_gradients, arrays, call.scalars)


class OwnPlan:
    """A contraction with indices or blocks, of the values at the positions `reads`."""

    def __init__(
        self, statement: Statement, reads: Sequence[int], fixed: Mapping[str, Index], options: Options, home: int
    ) -> None:
        """`fixed` has the indices that are the same in every call. The others' values follow the operands'."""
        self._own, self.reads, self.where = statement.detail, reads, statement.where
        own, count = self._own, len(self._own.structures)
        descriptors = [TensorDescriptor(range(len(view.shape)), view.shape, view.dtype) for view in statement.views]
        self._varying = [name for name, _ in own.sizes if name not in fixed]
        indices = {name: fixed.get(name, tensor) for (name, _), tensor in zip(own.sizes, descriptors[count:])}
        arguments = [own.subscripts, *self._operands(descriptors)]
        if not isinstance(own.subscripts, str):
            terms, output = own.subscripts
            arguments = [*itertools.chain(*zip(arguments[1:], terms)), output]
        self._plan = plan(
            *arguments,
            dtype=statement.dtype,
            conj=own.conj,
            precision=options.precision,
            device="cpu" if home == HOST else f"cuda:{home}",
            indices=indices or None,
            sizes=dict(own.sizes) or None,
        )
        self.program, self.workspace_bytes = self._plan._program, self._plan.workspace_size

    def _operands(self, arrays: Sequence[Any]) -> list[Any]:
        return [array if form is None else tensor_of(form, array) for form, array in zip(self._own.structures, arrays)]

    def __call__(self, call: Call) -> Sequence[Any]:
        arrays = [call.values[n] for n in self.reads]
        indices = dict(zip(self._varying, arrays[len(self._own.structures) :]))
        options = {"indices": indices} if indices else {}
        return [array_of(self._plan(*self._operands(arrays), stream=call.stream, **options))]


class Stages:
    """Only the last stage writes the call's arrays, so an error before it leaves them alone."""

    def __init__(
        self,
        function: Function,
        inputs: Inputs,
        examples: Sequence[ArrayInfo],
        constants: Sequence[Any],
        options: Options,
        routes: Routes,
        is_differentiable: bool,
    ) -> None:
        self._function, self._inputs, self._examples = function, inputs, list(examples)
        self._constants, self._options, self._routes = constants, options, routes
        self._is_differentiable, self._count = is_differentiable, len(examples)
        self.stages: list[Run | OwnPlan] = []
        self._positions: dict[View, int] = {}  # among a call's values
        self._known: set[Statement] = set()  # those whose whole is among the values
        self._statements = in_order(function.roots)
        self._done: set[Statement] = set()
        for statement in self._statements:
            if statement.op == "input":
                self._positions[statement.whole] = statement.detail
            elif statement.op == "own plan":
                self._add_own_plan(statement)
        self._results = self._add_last_run()
        self._spent = self._spent_after_each()

    def _note(self, view: View) -> None:
        home = home_of(self._examples)
        self._positions[view] = len(self._examples)
        layout = Layout.dense(view.shape, view.dtype)
        self._examples.append(ArrayInfo(leading_adapter(self._examples, home), layout, home))

    def _run(self, results: Sequence[View], updates: Sequence[tuple[int, View]] = ()) -> Run:
        """Copy the statements that are still to be computed, with inputs in the place of those that are known."""
        part = self._function._replace(results=tuple(results), updates=tuple(updates))
        statements, count = in_order(part.roots, self._known), self._count
        reads = [self._positions[own.whole] for own in statements if own in self._known]
        graph, new = Graph(), dict[Statement, Statement]()
        for own in statements:
            graph.where = own.where
            if own in self._known:
                op, views, detail = "input", [], count + reads.index(self._positions[own.whole])
            else:
                op, views = own.op, [View(new[source], window) for source, window in own.views]
                detail = own.detail + len(reads) if op == "constant" else own.detail
            new[own] = graph.statement(op, own.shape, own.dtype, views, detail).source
        part = part.with_roots([View(new[source], window) for source, window in part.roots])
        examples = [*self._examples[:count], *(self._examples[n] for n in reads)]
        names, layouts = (*self._inputs.names, *["an intermediate"] * len(reads)), tuple(own.layout for own in examples)
        inputs = self._inputs._replace(names=names, layouts=layouts)
        calls = FunctionDispatcher(part, inputs, self._constants, self._options, self._routes)
        return Run(calls, examples, reads, self._is_differentiable)

    def _add_own_plan(self, statement: Statement) -> None:
        count = len(statement.detail.structures)
        fixed, views = {}, list(statement.views[:count])
        for (name, size), view in zip(statement.detail.sizes, statement.views[count:]):
            if view.source.op == "constant" and view == view.source.whole:
                fixed[name] = Index(self._constants[view.source.detail - self._count], size)
            else:
                views.append(view)
        if wanted := [view for view in dict.fromkeys(views) if view not in self._positions]:
            # What later stages read of this run's statements becomes a result of it too.
            inside = {own for own in in_order(wanted, self._known) if own not in self._known and own.op not in LEAVES}
            self._done |= inside | {statement}
            later = [view for own in self._statements if own not in self._done for view in own.views]
            later += self._function.roots
            shared = list(dict.fromkeys(view.source for view in later if view.source in inside))
            results = list(dict.fromkeys([*wanted, *(own.whole for own in shared)]))
            self.stages.append(self._run(results))
            for view in results:
                self._note(view)
            self._known.update(shared)
        reads = [self._positions[view] for view in views]
        self.stages.append(OwnPlan(statement, reads, fixed, self._options, home_of(self._examples)))
        self._note(statement.whole)
        self._known.add(statement)
        self._done.add(statement)

    def _add_last_run(self) -> list[int]:
        """Give each result's position. A contraction's own result needs no copy."""
        results, positions, fresh = self._function.results, [], list[View]()
        for n, view in enumerate(results):
            is_ready = view.source.op == "own plan" and view == view.source.whole and results.index(view) == n
            is_ready = is_ready and self._options.order != "F"
            positions.append(self._positions[view] if is_ready else len(self._examples) + len(fresh))
            fresh += [view] * (not is_ready)
        if fresh or self._function.updates or not self.stages:
            self.stages.append(self._run(fresh, self._function.updates))
        return positions

    def _spent_after_each(self) -> list[list[int]]:
        last = {n: stage for stage in self.stages for n in stage.reads if n >= self._count and n not in self._results}
        return [[n for n in stage.reads if last.get(n) is stage] for stage in self.stages]

    @property
    def workspace_bytes(self) -> int:
        """The most that a stage needs together with the values that wait meanwhile."""
        made, waiting, most = self._count, 0, 0
        for stage, spent in zip(self.stages, self._spent):
            first, made = made, made + len(stage.program.results)
            fresh = range(first, min(made, len(self._examples)))
            waiting += sum(self._examples[n].layout.nbytes for n in fresh if n not in self._results)
            most = max(most, waiting + stage.workspace_bytes)
            waiting -= sum(self._examples[n].layout.nbytes for n in set(spent))
        return most

    def __call__(self, call: Call) -> list[Any]:
        if len(self.stages) > 1 and call.workspace is not None:
            raise OptionError("a function with indices or blocks allocates its own memory, and takes no workspace")
        values = call.values
        for stage, spent in zip(self.stages, self._spent):
            values += stage(call)
            for n in spent:
                values[n] = None
        return [values[n] for n in self._results]
