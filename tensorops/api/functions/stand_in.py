"""The stand-ins that a function is run on. They have no values, and hand every operation to their trace."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ...core.functions.graph import View
from ...core.functions.windows import Window
from .storage import Side, Storage

if TYPE_CHECKING:
    from .trace import Trace

# Python's operators, by the names of NumPy's functions.
_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power", "matmul": "matmul"}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "abs"}
_REFUSED = {
    "bool": "a branch on a value",
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne", "contains"), "a comparison of values"),
    **dict.fromkeys(
        ("float", "int", "complex", "index", "round", "trunc", "floor", "ceil"), "turning a value into a Python number"
    ),
    **dict.fromkeys(("array", "dlpack", "reduce_ex"), "handing a value to code that reads its memory"),
    **{
        prefix + name: f"the operator {symbol}"
        for name, symbol in zip(
            ("floordiv", "mod", "divmod", "and", "or", "xor", "lshift", "rshift", "invert"),
            ("//", "%", "divmod", "&", "|", "^", "<<", ">>", "~"),
        )
        for prefix in ("", "r", "i")
    },
}


class Traced:
    """What the stand-ins for arrays and for numbers have in common."""

    __slots__ = ()
    _trace: "Trace"

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._trace.library.numpy_ufunc(name, getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        prefix = function.__module__.removeprefix("numpy").removeprefix(".")
        name = f"{prefix}.{function.__name__}".removeprefix(".")
        return self._trace.library.numpy_function(name, function, arguments, options)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *arguments: Any, **options: Any) -> Any:
        name = kernel.name.removeprefix("cupy_")
        ufunc = getattr(np, name, None) or self._trace.refuse(name)
        options |= {"out": arguments[-1]} if len(arguments) > ufunc.nin else {}
        return self._trace.call(name, ufunc, arguments[: ufunc.nin], options)

    def __format__(self, specification: str) -> str:
        return self._trace.refuse("formatting a value") if specification else repr(self)

    def __hash__(self) -> int:
        return id(self)


def _refusal(what: str) -> Callable[..., NoReturn]:
    return lambda self, *arguments, **options: self._trace.refuse(what)


for _name, _what in _REFUSED.items():
    setattr(Traced, f"__{_name}__", _refusal(_what))


class StandIn(Traced):
    """A window on a storage. Its `_part` is "real", "imag" or "conj" if it shows only that of complex elements."""

    __slots__ = ()
    _is_stand_in = True
    _storage: Storage
    _side: Side
    _window: Window
    _dtype: str
    _part: str
    _is_writable: bool
    _is_scalar: bool  # it stands for one of NumPy's scalars, which never change

    def _changed(self, **fields: Any) -> "StandIn":
        """Another stand-in, by default for the same memory."""
        made = self._trace.library.blank()
        vars(made).update(vars(self), **{f"_{name}": value for name, value in fields.items()})
        return made

    def _read(self) -> View:
        self._trace.check_side(self._side)
        graph = self._trace.graph
        view = self._storage.read(graph, self._window)
        return graph.elementwise(self._part, [view], self._dtype) if self._part else view

    def _write(self, view: View) -> None:
        """The view has this stand-in's shape and type."""
        graph, old = self._trace.graph, self._changed(part="", dtype=self._storage.value.dtype)._read()
        if not self._is_writable:
            raise ValueError("assignment destination is read-only")
        if self._window.footprint < self._window.size:
            self._trace.refuse("writing to a broadcast array")
        if self._part == "conj":
            view = graph.elementwise("conj", [view], old.dtype)
        elif self._part:
            parts = [
                view if own == self._part else graph.elementwise(own, [old], view.dtype) for own in ("real", "imag")
            ]
            view = graph.elementwise("complex", parts, old.dtype)
        self._storage.write(graph, self._window, view)
        self._side.writes = self._side.sharing.writes = self._side.sharing.writes + 1

    @property
    def _is_in_c_order(self) -> bool:
        """Whether its library would surely have its axes in that order, perhaps with gaps."""
        strides = [stride for stride in self._window.strides if stride]
        return len(strides) < 2 or (self._storage.is_laid_out and strides == sorted(strides, reverse=True))

    @property
    def ndim(self) -> int:
        return len(self._window.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self._window.shape) * self.itemsize

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize  # type: ignore[attr-defined]

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array with no axes")
        return self._window.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._trace.call("getitem", operator.getitem, (self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self._trace.call("setitem", operator.setitem, (self, index, value))

    def __copy__(self) -> Any:
        return self._trace.call("__copy__", operator.pos, (self,))

    def __deepcopy__(self, memo: Any) -> Any:
        return self._trace.call("__deepcopy__", operator.pos, (self,))

    def __repr__(self) -> str:
        return f"<stand-in for {self._dtype} of shape {self._window.shape}>"


def _add_operators(symbol: str, name: str) -> None:
    function, in_place = getattr(operator, symbol), getattr(operator, f"i{symbol}")

    def changing(self: StandIn, other: Any) -> Any:
        if self._is_scalar or (name == "matmul" and not self._trace.library.has_matmul_in_place):
            return function(self, other)
        return self._trace.call(name, in_place, (self, other), out=self)

    setattr(StandIn, f"__{symbol}__", lambda self, other: self._trace.call(name, function, (self, other)))
    setattr(StandIn, f"__r{symbol}__", lambda self, other: self._trace.call(name, function, (other, self)))
    setattr(StandIn, f"__i{symbol}__", changing)

    def of_numbers(first: Any, second: Any, trace: "Trace") -> Any:
        are_plain = all(type(own) in (bool, int, float, complex, Number) for own in (first, second))
        return trace.number_step(symbol, first, second) if are_plain else trace.call(name, function, (first, second))

    setattr(Number, f"__{symbol}__", lambda self, other: of_numbers(self, other, self._trace))
    setattr(Number, f"__r{symbol}__", lambda self, other: of_numbers(other, self, self._trace))


class Number(Traced):
    """It stands for a Python float or complex number. `_step` is its position among the trace's number steps."""

    def __init__(self, trace: "Trace", step: int, example: complex) -> None:
        self._trace, self._step, self._example = trace, step, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the function's `isinstance` answers as it would eagerly."""
        return type(self._example)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return NotImplemented  # The trace's mode has taken the call by now.

    real = property(lambda self: self._trace.number_step("real", self))
    imag = property(lambda self: self._trace.number_step("imag", self))

    def conjugate(self) -> Any:
        return self._trace.number_step("conjugate", self)

    def __hash__(self) -> int:
        return self._trace.refuse("using a number as a key")

    def __repr__(self) -> str:
        return f"<stand-in for a {type(self._example).__name__}>"


def _add_unary_operator(symbol: str, name: str) -> None:
    setattr(StandIn, f"__{symbol}__", lambda self: self._trace.call(name, getattr(operator, symbol), (self,)))
    setattr(Number, f"__{symbol}__", lambda self: self._trace.number_step(symbol, self))


for _symbol, _name in _BINARY.items():
    _add_operators(_symbol, _name)
for _symbol, _name in _UNARY.items():
    _add_unary_operator(_symbol, _name)
