"""One run of a function on stand-ins."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from ...arrays import read_one
from ...core import dtypes
from ...core.errors import UnsupportedError
from ...core.functions.graph import Graph, View
from ...core.functions.windows import Window
from ...core.layout import Layout
from ..blocks.tensor import BlockTensor
from .numbers import NumberStep, value_of
from .stand_in import Number, StandIn, Traced
from .storage import Meter, Side, Storage
from .subclasses import has_own_arithmetic

if TYPE_CHECKING:
    from .library import Library

MOST_STATEMENTS = 50_000
# Frames in these packages are not the user's.
_LIBRARIES = "tensorops", "numpy", "scipy", "torch", "cupy", "cupyx", "opt_einsum", "einops", "copy"
_PYTHONS_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_signature = cache(inspect.signature)


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def is_traced(value: Any) -> bool:
    """Whether it is a stand-in, or a list or a tuple with one. A stand-in's `__class__` would mislead."""
    return issubclass(type(value), Traced) or (type(value) in (list, tuple) and any(map(is_traced, value)))


def _data_of(value: Any) -> Any:
    if type(value) in (list, tuple):
        return list(map(_data_of, value))
    return value._data if type(value) is BlockTensor else value


class Call(NamedTuple):
    """An operation as the function asked for it. `function` is the library's own."""

    trace: "Trace"
    name: str
    function: Callable[..., Any]
    arguments: Sequence[Any]
    options: Mapping[str, Any]

    def probe(self) -> Any:
        """Run the library's function on tiny arrays. That tells the result's type, and raises the library's errors."""
        tiny = self.trace.library.tiny
        with np.errstate(all="ignore"):
            return self.function(*map(tiny, self.arguments), **{k: tiny(v) for k, v in self.options.items()})

    def dtype(self) -> str:
        return self.trace.checked_type(dtypes.name_of(self.probe().dtype))

    def refuse(self, detail: str) -> NoReturn:
        self.trace.refuse(f"{self.name} {detail}")


class Trace:
    library: "Library"

    def __init__(self, input_count: int) -> None:
        self.graph, self.meter = Graph(MOST_STATEMENTS), Meter()
        self.refusal: UnsupportedError | None = None  # kept, since the function may catch it
        self.is_over, self._thread = False, threading.get_ident()
        self.needs_layouts = False  # what the function gives depends on how its arguments lie in memory
        self.is_differentiable = True
        self.number_steps: list[NumberStep] = []
        self.scalars: dict[tuple[int, int], int] = {}  # a position for the real or imaginary part of some steps
        self.captured: list[Any] = []  # copies of the arrays that the function reads from elsewhere
        self._examples: list[Any] = []  # the value of each number step
        self._first_captured = input_count
        self._copies: dict[Any, int] = {}

    def locate(self) -> str:
        frame: FrameType | None = sys._getframe(1)
        while frame and not is_users(frame):
            frame = frame.f_back
        self.graph.where = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
        return self.graph.where

    def refuse(self, what: str, advice: str = "") -> NoReturn:
        if self.is_over:
            raise UnsupportedError(
                f"{self.locate()}: a stand-in has outlived the planning of its function, and has no values"
            )
        error = UnsupportedError(f"{self.locate()}: {what} cannot be planned" + f"; {advice}" * bool(advice))
        self.refusal = self.refusal or error
        raise error

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        out: Any = None,
    ) -> Any:
        """Note an operation, and give the stand-in for its result. An operation in place has an `out`."""
        call, handler = Call(self, name, function, arguments, options or {}), self.library.handlers.get(name)
        if handler is None or self.is_over:
            self.refuse(name)
        if threading.get_ident() != self._thread:
            self.refuse(f"{name} in another thread")
        self.locate()
        self.library.check_state(name)
        given = {self.library.option_names.get(key, key): value for key, value in call.options.items()}
        out = given.pop("out", None) if out is None else out
        try:
            _signature(handler).bind(call, *arguments, **given)
        except TypeError as error:
            self.refuse(f"{name} with these arguments ({error})")
        try:
            with self.library.unwatched():
                result = handler(call, *arguments, **given)
                return result if out is None else self.written(out[0] if type(out) is tuple else out, result)
        except UnsupportedError as error:
            self.refusal = self.refusal or error
            raise

    def must_see(self, values: Sequence[Any]) -> bool:
        return is_traced(self.library.current(_data_of(values)))

    def own_call(self, name: str, out: Any, *arguments: Any) -> Any:
        """A call of one of our own functions. The arguments are those of its handler."""
        return self.call(f"tensorops.{name}", int, arguments, out=out)

    def written(self, out: Any, result: StandIn) -> StandIn:
        target = out if is_traced(out := self.library.current(out)) else self.library.adopted(out)
        self.assign(target, result)
        return target

    def assign(self, target: StandIn, value: Any) -> None:
        view, shape = self.view_of(value, target._dtype), target._window.shape
        extra = max(0, len(view.shape) - len(shape))
        if any(extent != 1 for extent in view.shape[:extra]) or np.broadcast_shapes(view.shape[extra:], shape) != shape:
            raise ValueError(f"could not broadcast an array of shape {view.shape} into shape {shape}")
        target._write(View(view.source, view.window.permuted(range(extra, len(view.shape)))).broadcast_to(shape))

    def check_side(self, side: Side) -> None:
        if side.is_behind and not side.sharing.is_certain:
            self.refuse(
                "using an array after a write to one that may share its memory",
                "whether a reshape copies depends here on a layout that the library chooses, so copy() the array first",
            )
        self.needs_layouts |= side.is_behind

    def check_plain(self, value: Any) -> None:
        if not is_traced(value) and has_own_arithmetic(type(value)):
            self.refuse(f"a {type(value).__name__}, which has arithmetic of its own,", "use its plain values")

    def checked_type(self, dtype: str) -> str:
        return self.refuse(f"the type {dtype}") if dtypes.part_size(dtype) > 8 else dtype

    def stand_in(self, storage: Storage, window: Window, is_scalar: bool = False) -> StandIn:
        made = self.library.blank()
        vars(made).update(_trace=self, _storage=storage, _side=Side(), _window=window, _dtype=storage.value.dtype)
        vars(made).update(_part="", _is_writable=not is_scalar, _is_scalar=is_scalar)
        return made

    def fresh(self, view: View, is_in_c_order: bool = True, is_array: bool = False) -> StandIn:
        """A new array. NumPy makes a scalar instead of one with no axes, unless it `is_array`."""
        is_scalar = self.library.has_scalars and not view.shape and not is_array
        return self.stand_in(Storage(view, is_in_c_order, self.meter), Window.dense(view.shape), is_scalar)

    def argument(self, op: str, position: int, layout: Layout) -> StandIn:
        """Its storage has the elements in the order in which the example has them."""
        whole = self.graph.statement(op, layout.shape, self.checked_type(layout.dtype), (), position)
        window = Window.dense(layout.shape, layout.fastest_first)
        value = self.graph.seen(whole.window.permuted(layout.fastest_first[::-1]), whole)
        return self.stand_in(Storage(value, Window.of(layout.shape, layout.strides) == window), window)

    def capture(self, array: Any) -> View:
        """An array from elsewhere, with the values that it has now. Permuted views of one array share a copy."""
        self.check_plain(array)
        array = self.library.checked(array)
        _, pointer, (_, layout, _, _) = read_one(array)
        if not layout.shape or 0 in layout.shape:
            return self.graph.number(
                array.item() if not layout.shape else 0, self.checked_type(layout.dtype), layout.shape
            )
        window = Window.of(layout.shape, layout.byte_strides)
        axes = [axis for axis in window.slowest_first if window.strides[axis]]
        index = tuple(slice(None) if stride else 0 for stride in window.strides)
        values = self.library.permuted(array[(*index, ...)], [sorted(axes).index(axis) for axis in axes])
        key = pointer, window.permuted(axes), layout.dtype
        if key not in self._copies or not self.library.are_equal(self.captured[self._copies[key]], values):
            self._copies[key] = len(self.captured)
            self.captured.append(self.library.copy_of(values))
        position, dtype = self._first_captured + self._copies[key], self.checked_type(layout.dtype)
        source, own = self.graph.statement("constant", tuple(values.shape), dtype, (), position)
        return View(source, own.spread(axes, layout.shape))

    def constant(self, values: np.ndarray) -> View:
        """Values of our own, such as the positions of an index."""
        self.captured.append(self.library.copy_of(self.library.checked(values)))
        position = self._first_captured + len(self.captured) - 1
        return self.graph.statement("constant", values.shape, values.dtype.name, (), position)

    def array(self, value: Any) -> StandIn:
        """A stand-in for anything that the library would take for an array."""
        if issubclass(type(value := self.library.current(value)), StandIn):
            return value if value._trace is self else self.refuse("a stand-in from another function's planning")
        if type(value) is Number:
            return self.fresh(self.view_of(value, "complex128" if isinstance(value, complex) else "float64"))
        if is_traced(value):
            return self.call("stack", np.stack, (list(map(self.array, value)),))
        view = self.capture(value)
        return self.stand_in(Storage(view, False), Window.dense(view.shape))._changed(is_writable=False)

    def view_of(self, value: Any, dtype: str) -> View:
        """Cast to a type."""
        graph = self.graph
        if type(value) is Number:
            keys = [(value._step, part) for part in range(1 + isinstance(value, complex))]
            positions = [self.scalars.setdefault(key, len(self.scalars)) for key in keys]
            parts = [graph.statement("scalar", (), "float64", (), position) for position in positions]
            view = graph.elementwise("complex", parts, "complex128") if len(parts) > 1 else parts[0]
        elif type(value) in _PYTHONS_TYPES:
            view = graph.number(value, _PYTHONS_TYPES[type(value)])
        else:
            view = self.array(value)._read()
        return self.cast(view, dtype)

    def cast(self, view: View, dtype: str) -> View:
        if view.source.op != "number":
            return self.graph.elementwise("cast", [view], dtype)
        value, kind = view.source.detail, dtypes.KIND[dtype]
        value = value if kind in "bc" else value.real
        if kind in "iu":
            return self.graph.number(dtypes.scalar_for(int(value), dtype, "a number"), dtype, view.shape)
        with np.errstate(all="ignore"):
            rounded = np.array(float(value) if kind == "f" else value, dtypes.to_numpy(dtype))
        return self.graph.number(rounded.astype(dtypes.arithmetic(dtype)).item(), dtype, view.shape)

    def new_number(self, op: str, detail: Any, arguments: Any = ()) -> Number:
        if len(self.number_steps) >= MOST_STATEMENTS or self.is_over:
            self.refuse(f"arithmetic on numbers past the limit of {MOST_STATEMENTS:,} statements")
        self._examples.append(value := value_of(NumberStep(op, detail, False), self._examples, arguments))
        self.number_steps.append(NumberStep(op, detail, isinstance(value, complex)))
        return Number(self, len(self.number_steps) - 1, value)

    def number_step(self, op: str, *operands: Any) -> Number:
        numbers = [own if type(own) is Number else self.new_number("literal", own) for own in operands]
        return self.new_number(op, tuple(number._step for number in numbers))
