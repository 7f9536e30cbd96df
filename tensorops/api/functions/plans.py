"""The plan of a whole function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...arrays import HOST, ArrayInfo
from ...arrays.torch_private import is_dynamo_reading
from ...builder.functions import Routes
from ...builder.options import checked, positions_of
from ...builder.placement import home_of
from ...builder.tuning import environment
from ...calls.batches import iterable
from ...calls.functions import FunctionDispatcher
from ...core import dtypes
from ...core.errors import ArgumentError, OptionError, OutOfMemoryError, UnsupportedError
from ...core.functions.graph import in_order
from ...core.layout import Layout
from ...core.lazy import cached_property
from ...core.notation import shortened
from ...core.options import Options
from ...core.units import format_bytes
from ...cuda.device import get_device
from ...program.steps import Choices, Program
from ...runtime.linking import Executable
from .. import drawing, explanation
from ..plans import Plan
from ..profile.observing import is_wanted, observe
from ..tracing import TRACES, trace_of
from . import numbers, structure
from .recording import Recording, record
from .stages import Call, OwnPlan, Run, Stages
from .subclasses import check_plain

# The options that say what one contraction computes.
_NOT_FOR_FUNCTIONS = "dtype", "casting", "conj", "semiring", "strip_exponent"


class NoSuchMember(UnsupportedError, AttributeError):
    """A member of `Plan` that only one contraction has."""


def plan_function(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    options: Options,
    constants: Iterable[int],
    **others: Any,
) -> "FunctionPlan":
    """`others` are the options of `plan` that must be None."""
    options, defaults = checked(options, len(arguments)), Options()
    refused = [name for name in _NOT_FOR_FUNCTIONS if getattr(options, name) != getattr(defaults, name)]
    refused += [name for name, value in others.items() if value is not None]
    refused += ["a path for optimize"] * (not isinstance(options.optimize, str | bool))
    if refused:
        raise OptionError(
            f"a function's plan does not take {refused[0]}; give it to the contraction that needs it, "
            "or pass the function's own argument of that name by position"
        )
    positions = sorted(set(positions_of(constants, "constants", len(arguments))))
    recording, examples, pointers, held = record(function, arguments, keywords, positions, options)
    return FunctionPlan(recording, examples, held, options, {}, pointers)


class FunctionPlan(Plan):
    """Call it as the function, without the arguments that are constants."""

    def __init__(
        self,
        recording: Recording,
        examples: Sequence[ArrayInfo],
        constants: Sequence[Any],
        options: Options,
        routes: Routes,
        pointers: Sequence[int | None] = (),
    ) -> None:
        self._recording, self._note, self._options, self._constants = recording, "", options, constants
        self._examples = examples
        whole = FunctionDispatcher(recording.function, recording.inputs, constants, options, routes)
        whole.check([example._replace(writable=True) for example in examples])
        if pointers and None not in pointers:
            whole.check_sharing(examples, [pointer or 0 for pointer in pointers])
        self._stages = Stages(
            recording.function, recording.inputs, examples, constants, options, routes, recording.is_differentiable
        )
        self._runs = [stage for stage in self._stages.stages if isinstance(stage, Run)]
        if options.memory_limit is not None and self.workspace_size > options.memory_limit:
            needed, limit = format_bytes(self.workspace_size), format_bytes(options.memory_limit)
            raise OutOfMemoryError(f"the plan needs {needed} but memory_limit is {limit}")
        self._slots = {key: slot for key, slot in recording.arguments.items() if key not in recording.constants}
        self._positions: list[int | str] = [key for key in self._slots if type(key) is int]
        # A call may pass by position what the example passed by keyword, and the other way round.
        named = list(enumerate(recording.parameters))
        self._keys = {name: n for n, name in named if n in self._slots}
        self._positions += [name for n, name in named if n not in recording.arguments]
        types = {statement.dtype for statement in in_order(recording.function.roots)}
        self._is_all_double = types <= {"float64", "complex128"}
        self._is_of_pytorch = any(array.adapter.name == "PyTorch" for array in examples)
        self._takes_integers = all(name.startswith(("float", "bfloat", "complex")) for name in types)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """`stream` and `workspace` are as for any plan, unless the function has arguments of those names."""
        if is_dynamo_reading():
            from ..autograd.for_dynamo import outside_the_graph

            return outside_the_graph(self._call, arguments, keywords)
        return self._call(arguments, keywords)

    def _given(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[int | str, Any]:
        given = dict(zip(self._positions, arguments))
        given.update({self._keys.get(name, name): value for name, value in keywords.items()})
        if given.keys() != self._slots.keys() or len(given) != len(arguments) + len(keywords):
            recording = self._recording
            wanted, passed = (", ".join(map(recording.name_of, keys)) or "nothing" for keys in (self._slots, given))
            raise ArgumentError(
                f"the plan of {recording.name} takes {wanted:.300}, "
                f"but the call has {len(arguments) + len(keywords)} argument(s): {passed:.300}"
            )
        return given

    def _call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        recording, stream, workspace = self._recording, None, None
        if keywords:
            stream, workspace = (
                None if name in self._slots or name in self._keys else keywords.pop(name, None)
                for name in ("stream", "workspace")
            )
        leaves = {"array": [None] * len(recording.inputs.layouts), "number": [None] * len(recording.number_types)}
        for key, value in self._given(arguments, keywords).items():
            slot = self._slots[key]
            if slot.kind == "array":
                leaves["array"][slot.detail] = value
            else:
                structure.collect(slot, value, leaves, recording.name_of(key))
        arrays, values, scalars = leaves["array"], [], []
        if TRACES and (trace := trace_of(arrays, leaves["number"])):
            trace.refuse(f"a call of the plan of {recording.name}", "call the function itself")
        for array in dict(zip(map(type, arrays), arrays)).values():
            check_plain(array)
        if recording.number_steps:
            given = list(map(self._number, leaves["number"], recording.number_types))
            values = numbers.evaluated(recording.number_steps, given)
            scalars = [values[step].imag if part else values[step].real for step, part in recording.scalars]
        run = partial(self._stages, Call(list(arrays), scalars, stream, workspace))
        results = observe(f"{recording.name}()", arrays, run, stream, has_floor=False) if is_wanted() else run()
        for position in recording.boxed:
            if isinstance(results[position], np.generic):
                results[position] = np.asarray(results[position])
        return structure.built(recording.results, {"array": results + arrays, "number": values})

    def _number(self, value: Any, planned: str) -> Any:
        """Another type of number is taken where the function would have given the same types with it."""
        given = value.dtype.name if isinstance(value, np.generic) else type(value).__name__
        is_complex = planned.startswith("complex")
        is_double = given in ("float", "float64", *("complex", "complex128") * is_complex)
        is_whole = given == "int" and self._takes_integers
        is_pythons = planned in ("float", "complex")
        # NumPy's scalars have a type, which PyTorch ignores.
        has_no_type = given == "float" or is_whole or (is_double and self._is_of_pytorch)
        is_wide = self._is_all_double and (is_pythons or planned in ("float64", "complex128"))
        if given != planned and not (is_pythons and has_no_type) and not (is_wide and (is_double or is_whole)):
            raise ArgumentError(f"a number of the call is {value!r:.60}, but the plan was made for a {planned} there")
        return complex(value) if is_complex else float(value)

    def map(self, operand_tuples: Iterable[Sequence[Any]], *, stream: Any = None, **options: Any) -> list[Any]:
        """Call the plan on each tuple of arguments in turn."""
        if options:
            raise OptionError(f"the map of a function's plan does not take {next(iter(options))}")
        keywords = {} if stream is None else {"stream": stream}
        return [self(*row, **keywords) for row in iterable(operand_tuples, "operand_tuples")]

    def _only_result(self, member: str) -> Any:
        if self._recording.results != structure.Slot("array", 0) or not self._recording.function.results:
            raise NoSuchMember(
                f"the plan of {self._recording.name} has no {member}, since its result is not one new array"
            )
        return self._program.results[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._only_result("shape").shape

    @property
    def dtype(self) -> np.dtype:
        return dtypes.to_numpy(self._only_result("dtype").dtype)

    @property
    def subscripts(self) -> str:
        raise NoSuchMember("a function's plan has no subscripts; its steps have")

    @property
    def path(self) -> list[tuple[int, ...]]:
        raise NoSuchMember("a function's plan has no path; its steps show the order of contraction")

    @cached_property
    def _program(self) -> Program:
        """The stages' tasks, to be shown and not to be run."""
        stages, function = self._stages.stages, self._recording.function
        tasks = [
            replace(task, where=task.where or (stage.where,)) if isinstance(stage, OwnPlan) else task
            for stage in stages
            for task in stage.program.tasks
        ]
        results = tuple(Layout.dense(view.shape, view.dtype) for view in function.results)
        return Program(tuple(tasks), {}, (None,) * len(tasks), self.workspace_size, results, Choices(()))

    @property
    def _outline(self) -> Executable:
        return Executable(self._program, (), (), self.workspace_size)

    @property
    def workspace_size(self) -> int:
        return self._stages.workspace_bytes

    @property
    def _device(self) -> int:
        return self._runs[-1].binding.runner.device if self._runs else home_of(self._examples)

    @property
    def device(self) -> str:
        return "cpu" if self._device == HOST else f"cuda:{self._device}"

    @property
    def _environment(self) -> dict[str, str]:
        return environment(None if self._device == HOST else get_device(self._device))

    def explain(self) -> str:
        """The steps with the user's lines and their estimates, and what the plan saves."""
        planned = [run.binding.built.planned for run in self._runs]
        own = [task for stage in self._stages.stages if isinstance(stage, OwnPlan) for task in stage.program.tasks]
        counts = [
            *(each.written for each in planned),
            *((1, task.problem.flops, task.problem.bytes_moved) for task in own),
        ]
        steps, flops, moved = map(sum, zip((0, 0, 0), *counts))
        once, rewrites = sum(len(each.preparation.tasks) for each in planned), dict[str, list[str]]()
        for what, where in (rewrite for each in planned for rewrite in each.rewrites.items()):
            rewrites[what] = rewrites.get(what, []) + where
        lines = [
            f"{self._recording.name} on {self.device}" + ", tuned" * self._options.tune,
            self._note,
            f"as written: {steps} step(s), {flops:.3g} flops, {format_bytes(moved)} moved, "
            f"{format_bytes(self._recording.function.peak_bytes)} of arrays at once",
            f"as planned: {len(self.steps)} step(s), {self.flops:.3g} flops, {format_bytes(self.bytes_moved)} moved",
            f"{once} more step(s) ran once, on constants" * bool(once),
            *(
                f"{what}: {shortened(', '.join(dict.fromkeys(where)), 200)}"
                for what, where in rewrites.items()
                if where
            ),
        ]
        return explanation.explain("\n".join(filter(None, lines)), self._outline)

    def plot(self, ax: Any = None) -> Any:
        positions = (buffer.position for task in self._program.tasks for buffer in task.inputs if buffer.is_operand)
        names = [*self._recording.inputs.names, *["constants"] * (1 + max(filter(None, positions), default=0))]
        return drawing.draw(self._program, names, repr(self)[1:-1], ax, is_tree=False)

    def _repr_html_(self) -> str:
        return explanation.as_html(repr(self)[1:-1], self._outline)

    def _to_json(self) -> str:
        from .files import to_json

        return to_json(self)

    def __reduce__(self) -> tuple[Any, ...]:
        from .files import reduced

        return reduced(self)

    def __repr__(self) -> str:
        return f"<Plan of {shortened(self._recording.name)} on {self.device}, {len(self.steps)} step(s)>"
