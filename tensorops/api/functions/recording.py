"""Running a function once on stand-ins, and what is kept of that."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays import NUMPY, ArrayInfo, DeviceArray, outline
from ...builder.placement import described, home_of, leading_adapter
from ...calls import notes
from ...calls.functions import Inputs
from ...core.descriptor import TensorDescriptor
from ...core.errors import ArrayError, OptionError, UnsupportedError
from ...core.functions.graph import Function, View
from ...core.options import Options
from ..tracing import TRACES
from . import structure
from .library import Library
from .numbers import NumberStep
from .stand_in import Number
from .structure import Slot
from .subclasses import check_plain
from .trace import Trace, is_traced

_PLAIN_RESULTS = type(None), bool, int, float, complex, str


class Recording(NamedTuple):
    """A function as plain data. Its arrays are a call's, then those of the constant arguments, then captured ones."""

    name: str
    parameters: tuple[str, ...]  # the names of the positional arguments, as far as they have any
    arguments: dict[int | str, Slot]  # by position or keyword
    constants: tuple[int, ...]  # the positions of the arguments that calls leave out
    results: Slot  # its arrays count the function's results and then a call's arrays; its numbers count the steps
    function: Function
    inputs: Inputs
    number_types: tuple[str, ...]  # of a call's numbers: "float", "complex", or one of NumPy's
    number_steps: tuple[NumberStep, ...]
    scalars: tuple[tuple[int, int], ...]  # for each scalar statement: a number step, and 1 for its imaginary part
    boxed: tuple[int, ...]  # the results with no axes that NumPy would give as arrays
    is_differentiable: bool

    def name_of(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        return self.parameters[key] if key < len(self.parameters) else f"argument {key}"


class Recorded(NamedTuple):
    recording: Recording
    examples: list[ArrayInfo]  # for a call's arrays
    pointers: list[int | None]  # theirs; None for a descriptor
    constants: list[Any]


def is_array(value: Any) -> bool:
    is_foreign = hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__")
    return isinstance(value, np.ndarray | TensorDescriptor | DeviceArray) or (
        is_foreign and not isinstance(value, np.generic)
    )


def _is_numpys(number: Any) -> bool:
    return isinstance(number, np.generic)


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD))


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def library_for(trace: Trace, arrays: Sequence[ArrayInfo]) -> Library:
    home = home_of(arrays)
    names = {array.adapter.name for array in arrays} - {NUMPY.name}
    if "PyTorch" in names:
        from .for_torch import PyTorch

        return PyTorch(trace, home)
    from .for_numpy import CuPy, NumPy

    return (CuPy if leading_adapter(arrays, home).name == "CuPy" else NumPy)(trace, home)


class _Recorder:
    def __init__(self, given: Mapping[int | str, Any], constants: Sequence[int], options: Options) -> None:
        self._arrays: list[Any] = []
        self._numbers: list[Any] = []
        self.slots = {key: structure.slot_of(own, self._leaf) for key, own in given.items() if key not in constants}
        self.count = len(self._arrays)
        self.slots |= {key: structure.slot_of(given[key], self._constant_leaf) for key in constants}
        found = [(None, own) if isinstance(own, TensorDescriptor) else outline(own) for own in self._arrays]
        self.pointers = [pointer for pointer, _ in found]
        self.infos = described([info for _, info in found], options)
        self.trace = Trace(len(self._arrays))
        self.trace.library = library_for(self.trace, self.infos)
        self._results: dict[Any, tuple[int, View]] = {}
        self.boxed: list[int] = []

    def _leaf(self, value: Any) -> Slot:
        if type(value) in (float, complex) or isinstance(value, np.inexact):
            self._numbers.append(value)
            return Slot("number", len(self._numbers) - 1)
        if not is_array(value):
            return structure.fixed(value)
        if isinstance(value, TensorDescriptor) and value.conjugated:
            raise OptionError("a function's example cannot be a conjugated descriptor; call conj in the function")
        if isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):
            raise ArrayError(
                "a function of JAX's arrays cannot be planned; use jax.jit, with tensorops.jax.einsum in it"
            )
        check_plain(value)
        self._arrays.append(value)
        return Slot("array", len(self._arrays) - 1)

    def _constant_leaf(self, value: Any) -> Slot:
        if isinstance(value, TensorDescriptor):
            raise OptionError("a constant must be an array, and not a descriptor")
        return self._leaf(value) if is_array(value) else structure.fixed(value)

    def _number(self, position: int) -> Any:
        value, trace = self._numbers[position], self.trace
        number = trace.new_number("argument", position, {position: value.item() if _is_numpys(value) else value})
        if not _is_numpys(value) or not trace.library.has_typed_numbers:
            return number
        return trace.fresh(trace.view_of(number, trace.checked_type(value.dtype.name)))._changed(is_scalar=True)

    def stand_ins(self) -> dict[str, list[Any]]:
        ops = ["input"] * self.count + ["constant"] * (len(self.infos) - self.count)
        self.arrays = [self.trace.argument(op, n, info.layout) for n, (op, info) in enumerate(zip(ops, self.infos))]
        self._at_first = [x._storage.value for x in self.arrays]
        same: dict[Any, list[int]] = {}
        for n in range(self.count):
            same.setdefault((self.pointers[n] or -1 - n, self.infos[n].layout), []).append(n)
        self._groups = list(same.values())
        for group in self._groups:
            for n in group:
                self.arrays[n]._storage.twins = [self.arrays[other]._storage for other in group if other != n]
                vars(self.arrays[n])["_side"] = self.arrays[group[0]]._side
        return {"array": self.arrays, "number": list(map(self._number, range(len(self._numbers))))}

    def number_types(self) -> tuple[str, ...]:
        def name(number: Any) -> str:
            if _is_numpys(number) and self.trace.library.has_typed_numbers:
                return number.dtype.name
            return "complex" if np.iscomplexobj(number) else "float"

        return tuple(map(name, self._numbers))

    def constants(self) -> list[Any]:
        library = self.trace.library
        return [library.copy_of(library.checked(own)) for own in self._arrays[self.count :]]

    def result_leaf(self, value: Any) -> Slot:
        """Arrays are numbered backwards for now, from -1, since a call's own come after the results."""
        if type(value) is Number:
            return Slot("number", value._step)
        if type(value) in _PLAIN_RESULTS:
            return Slot("fixed", value)
        if not is_traced(value) and not is_array(value) and not isinstance(value, np.generic):
            self.trace.refuse(
                f"a result of type {type(value).__name__}",
                "return arrays and numbers, in tuples, lists, dicts, dataclasses or namespaces",
            )
        for position, argument in enumerate(self.arrays[: self.count]):
            if value is argument:
                return Slot("array", -1 - position)
        x = self.trace.array(value)
        if id(value) not in self._results:
            self.boxed += [len(self._results)] * (not x.ndim and not x._is_scalar and not isinstance(value, np.generic))
            self._results[id(value)] = len(self._results), x._read()
        return Slot("array", self._results[id(value)][0])

    def function(self) -> tuple[Function, list[tuple[int, int]]]:
        """Give the function, and the pairs of inputs that must be one array."""
        updates, twins = [], []
        for x in self.arrays:
            self.trace.check_side(x._side)
        if any(x._storage.value != first for x, first in list(zip(self.arrays, self._at_first))[self.count :]):
            self.trace.refuse("a write to an argument that is among the constants")
        for first, *others in self._groups:
            if self.arrays[first]._storage.value != self._at_first[first]:
                updates.append((first, self.arrays[first]._read()))
                twins += [(first, other) for other in others]
        for first, other in twins:  # The plan must know that both are the same memory.
            self._at_first[other].source.detail = first
        results = tuple(view for _, view in self._results.values())
        return Function(results, tuple(updates), self.trace.meter.peak), twins


def _counted_on(slot: Slot, result_count: int) -> Slot:
    if slot.kind == "array" and slot.detail < 0:
        return Slot("array", result_count - 1 - slot.detail)
    return slot._replace(children=tuple(_counted_on(child, result_count) for child in slot.children))


def _is_unchanged(slot: Slot, value: Any, leaves: Mapping[str, Sequence[Any]]) -> bool:
    found = {kind: list(own) for kind, own in leaves.items()}
    try:
        structure.collect(slot, value, found, "")
    except ValueError:
        return False
    return all(now is before for kind in leaves for now, before in zip(found[kind], leaves[kind]))


def record(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    constants: Sequence[int],
    options: Options,
) -> Recorded:
    thread = threading.get_ident()
    if thread in TRACES:
        TRACES[thread].refuse("planning another function")
    recorder = _Recorder(dict([*enumerate(arguments), *keywords.items()]), constants, options)
    trace, leaves = recorder.trace, recorder.stand_ins()
    given = {key: structure.built(slot, leaves, is_watched=True) for key, slot in recorder.slots.items()}
    constant_arrays = recorder.constants()
    # A profile must not take the calls on stand-ins for work.
    TRACES[thread], note, notes.observed.note = trace, notes.observed.note, notes.Note()
    try:
        with trace.library.watching():
            returned = function(*(given[n] for n in range(len(arguments))), **{key: given[key] for key in keywords})
    except Exception as error:
        if trace.refusal is not None and error is not trace.refusal:
            raise trace.refusal from error
        raise
    else:
        results = structure.slot_of(returned, recorder.result_leaf)
        graph, twins = recorder.function()
    finally:
        del TRACES[thread]
        trace.is_over, notes.observed.note = True, note
    if trace.refusal is not None:
        raise trace.refusal
    recording = Recording(
        _name(function),
        _parameters(function),
        {},
        tuple(constants),
        _counted_on(results, len(graph.results)),
        graph,
        Inputs((), (), (), False),
        recorder.number_types(),
        tuple(trace.number_steps),
        tuple(trace.scalars),
        tuple(recorder.boxed),
        trace.is_differentiable,
    )
    for key, slot in recorder.slots.items():
        if not _is_unchanged(slot, given[key], leaves):
            raise UnsupportedError(
                f"{recording.name} puts something into its argument {recording.name_of(key)}, or takes it out, "
                "which cannot be planned; return the new value, or write into the array that is there"
            )
        recording.arguments[key] = structure.with_orders(slot, given[key])
    examples = recorder.infos[: recorder.count]
    inputs = Inputs(array_names(recording), tuple(own.layout for own in examples), tuple(twins), trace.needs_layouts)
    return Recorded(
        recording._replace(inputs=inputs),
        examples,
        recorder.pointers[: recorder.count],
        [*constant_arrays, *trace.captured],
    )


def array_names(recording: Recording) -> tuple[str, ...]:
    """For a call's arrays, and then those of the constant arguments."""
    names: dict[int, str] = {}
    for key, argument in recording.arguments.items():
        leaves = structure.named_leaves(argument, recording.name_of(key))
        names |= {slot.detail: name for name, slot in leaves if slot.kind == "array"}
    return tuple(names[position] for position in sorted(names))
