"""A function's plan as a file and as a pickle. Both hold statements and never code; docs/functions.md has the keys.

Loading checks that every window stays within its statement, and plans anew. So no file can reach other memory.
"""

import base64
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...arrays import HOST, NUMPY, ArrayInfo, read_one, to_host
from ...builder import plan_files
from ...builder.functions import name_of
from ...builder.options import checked
from ...builder.placement import described
from ...builder.plan_files import Document, Source, blaming, field
from ...builder.saved import tensor_entry, tensor_of
from ...calls.functions import Inputs, fresh_copy
from ...core.descriptor import TensorDescriptor
from ...core.errors import ArgumentError, OptionError, PlanFileError
from ...core.functions.graph import Function, Graph, Statement, View, in_order
from ...core.layout import Layout
from ...core.options import Options
from ..loading import placed_options
from . import structure
from .entries import detail_entry, number_entry, number_step_of, require, slot_entry, slot_of, statement_of, view_of
from .plans import FunctionPlan
from .recording import Recording, array_names
from .trace import MOST_STATEMENTS

_OPTIONS = {"order": str, "optimize": (str, bool), "precision": str, "device": str, "tune": bool}
_OPTIONS |= {"engine": (str, type(None)), "memory_limit": (int, type(None))}
_KEPT_AS_THEY_ARE = "name", "parameters", "constants", "number_types", "scalars", "boxed", "is_differentiable"


def _tensor_entry(layout: Layout) -> Document:
    return tensor_entry(TensorDescriptor(range(len(layout.shape)), layout.shape, layout.dtype)._like(layout))


def to_json(plan: FunctionPlan, in_file: bool = True) -> str:
    """A file has the values of the captured arrays. A pickle has all the constants' values beside it."""
    recording, options, held = plan._recording, plan._options, plan._constants
    function, inputs = recording.function, recording.inputs
    statements = in_order(function.roots)
    numbers = {statement: n for n, statement in enumerate(statements)}
    given = len(array_names(recording)) - len(inputs.layouts) if in_file else len(held)
    if sum(array.nbytes for array in held[given:]) > plan_files.MAX_FILE_BYTES:
        raise PlanFileError(
            "the function's captured arrays do not fit a plan file; pass them as constants, or pickle the plan"
        )

    def view_entry(view: View) -> list[Any]:
        return [numbers[view.source], *view.window]

    entries = {
        **{name: getattr(recording, name) for name in _KEPT_AS_THEY_ARE},
        "arguments": [[key, slot_entry(slot)] for key, slot in recording.arguments.items()],
        "returns": slot_entry(recording.results),
        "inputs": list(map(_tensor_entry, inputs.layouts)),
        "held": [
            _tensor_entry(read_one(array)[2].layout)
            | {"values": base64.b64encode(to_host(array).tobytes()).decode() if n >= given else None}
            for n, array in enumerate(held)
        ],
        "number_steps": [
            [op, number_entry(detail) if op == "literal" else detail, is_complex]
            for op, detail, is_complex in recording.number_steps
        ],
        "statements": [
            [own.op, own.dtype, own.shape, list(map(view_entry, own.views)), detail_entry(own), own.where]
            for own in statements
        ],
        "results": list(map(view_entry, function.results)),
        "updates": [[position, view_entry(view)] for position, view in function.updates],
        "peak_bytes": function.peak_bytes,
        "twins": inputs.twins,
        "needs_layouts": inputs.needs_layouts,
        **{name: getattr(options, name) for name in _OPTIONS},
        "operands_on_host": all(array.device == HOST for array in plan._examples),
        "environment": plan._environment,
        "routes": [
            [name_of(request, own.path), own.routes]
            for run in plan._runs
            for request, own in run.binding.built.planned.choices.items()
        ],
    }
    return plan_files.to_json("function", entries, tables=("arguments", "inputs", "held", "statements", "routes"))


def _recording(document: Document, layouts: Sequence[Layout], source: Source) -> Recording:
    graph, statements, count = Graph(MOST_STATEMENTS), list[Statement](), len(document["inputs"])
    for entry in field(document, "statements", [list]):
        statements.append(statement_of(entry, graph, statements, layouts, document))
    results = tuple(view_of(entry, statements) for entry in field(document, "results", [list]))
    updates = tuple(
        (range(count).index(n), view_of(view, statements)) for n, view in field(document, "updates", [[int, list]])
    )
    require(all((view.shape, view.dtype) == (layouts[n].shape, layouts[n].dtype) for n, view in updates), "an update")
    types = tuple(field(document, "number_types", [str]))
    steps = tuple(number_step_of(own, n, len(types)) for n, own in enumerate(field(document, "number_steps", [list])))
    scalars = tuple((range(len(steps)).index(step), part) for step, part in field(document, "scalars", [[int, int]]))
    arguments = field(document, "arguments", [[(int, str), list]])
    twins = tuple((range(count).index(a), range(count).index(b)) for a, b in field(document, "twins", [[int, int]]))
    recording = Recording(
        field(document, "name", str),
        tuple(field(document, "parameters", [str])),
        {key: slot_of(slot, {"array": len(layouts), "number": len(types)}, None) for key, slot in arguments},
        tuple(field(document, "constants", [int])),
        slot_of(field(document, "returns", list), {"array": len(results) + count, "number": len(steps)}, source),
        Function(results, updates, field(document, "peak_bytes", int)),
        Inputs((), tuple(layouts[:count]), twins, field(document, "needs_layouts", bool)),
        types,
        steps,
        scalars,
        tuple(map(range(len(results)).index, field(document, "boxed", [int]))),
        field(document, "is_differentiable", bool),
    )
    require(len(array_names(recording)) >= count, "the arguments")
    return recording._replace(inputs=recording.inputs._replace(names=array_names(recording)[:count]))


def _array(values: bytes, tensor: TensorDescriptor) -> np.ndarray:
    return np.frombuffer(values, tensor.dtype).reshape(tensor.extents).copy()


def _given_constants(
    recording: Recording, given: Sequence[Any], tensors: Sequence[TensorDescriptor], source: Source
) -> list[Any]:
    given = list(given) if isinstance(given, list | tuple) else [given]
    if len(given) != len(recording.constants):
        raise OptionError(
            f"{source} has constants at positions {list(recording.constants)}, but constants= lists {len(given)}"
        )
    names, count = array_names(recording), len(recording.inputs.layouts)
    leaves: dict[str, list[Any]] = {"array": [None] * len(names)}
    for position, value in zip(recording.constants, given):
        structure.collect(recording.arguments[position], value, leaves, recording.name_of(position))
    copies = []
    for name, array, tensor in zip(names[count:], leaves["array"][count:], tensors):
        info = read_one(array)[2]
        if (info.layout.shape, info.layout.dtype) != (tensor.extents, tensor._dtype):
            raise ArgumentError(f"{name} must be {tensor._dtype} of shape {tensor.extents}, as when the plan was made")
        copies.append(fresh_copy(array, info._replace(layout=Layout.dense(tensor.extents, tensor._dtype))))
    return copies


def load_function(
    document: Document,
    source: Source,
    device: str | None,
    constants: Sequence[Any],
    pickled: Sequence[bytes] | None = None,
) -> FunctionPlan:
    try:
        with blaming(source):
            inputs, held = (list(map(tensor_of, field(document, name, [dict]))) for name in ("inputs", "held"))
            recording = _recording(document, [tensor._layout() for tensor in (*inputs, *held)], source)
            options = checked(Options(**{name: field(document, name, kinds) for name, kinds in _OPTIONS.items()}), 0)
            given = 0 if pickled is not None else len(array_names(recording)) - len(inputs)
            values = pickled or [base64.b64decode(field(own, "values", str)) for own in document["held"][given:]]
            arrays = [_array(*pair) for pair in zip(values, held[given:], strict=True)]
            routes = {name: tuple(map(tuple, own)) for name, own in field(document, "routes", [[str, [[int, str]]]])}
            environment, is_on_host = field(document, "environment", dict), field(document, "operands_on_host", bool)
    except PlanFileError:
        raise
    except (ValueError, TypeError, IndexError, KeyError, OverflowError) as error:
        raise PlanFileError(f"{source} is damaged: {error}") from None
    except LookupError as error:
        raise PlanFileError(str(error)) from None
    arrays = [*(_given_constants(recording, constants, held, source) if pickled is None else ()), *arrays]
    options, notes = placed_options(options._replace(tune=False), device)
    examples = described([*inputs, *(read_one(array)[2] for array in arrays[:given])], options)[: len(inputs)]
    if is_on_host and not given:
        examples = [ArrayInfo(NUMPY, tensor._layout(), HOST) for tensor in inputs]
    plan = FunctionPlan(recording, examples, arrays, options, routes)
    if plan._environment != environment:
        setting = ", ".join(f"{key} {value}".removeprefix("device ") for key, value in environment.items())
        notes.append(f"was made on {setting:.200}")
    if notes:
        outcome = f"its statements are kept, and the rest is replanned for {plan.device}"
        plan._note = f"{source} {' and '.join(notes)}; {outcome}"
        warnings.warn(plan._note, stacklevel=3)
    return plan


def reduced(plan: FunctionPlan) -> tuple[Any, ...]:
    return unpickle_function, (to_json(plan, in_file=False), [to_host(array).tobytes() for array in plan._constants])


def unpickle_function(document: str, constants: Sequence[bytes]) -> FunctionPlan:
    """Stored pickles name this function, so its module, its name and its arguments must stay."""
    return load_function(plan_files.from_json(document, "the pickled plan"), "the pickled plan", None, (), constants)
