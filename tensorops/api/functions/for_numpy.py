"""Stand-ins for NumPy's and CuPy's arrays."""

import dis
import functools
import itertools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...arrays import HOST, to_host
from ...arrays.host import unwrapped
from ...builder.specification import arithmetic_type
from ...core import dtypes, notation
from ...core.functions.windows import Window
from ..tracing import TRACES
from . import arithmetic, indexing, structure, views
from .library import HANDLERS, Handler, Library, named
from .stand_in import StandIn, Traced
from .trace import Call, Trace, is_traced, is_users

# Its elements take no bytes, so no view of it can reach any memory.
_NOWHERE = np.empty(1, np.dtype([]))
_OPERATOR = dis.opmap["BINARY_OP"]
_MAKERS = "zeros", "empty", "ones", "zeros_like", "empty_like", "ones_like"
_CONVERTERS = "array", "asarray", "asanyarray", "ascontiguousarray"


class _Flags:
    """It calls an array contiguous only if that is certain."""

    def __init__(self, trace: Trace, is_in_c_order: bool, is_in_fortran_order: bool, is_writable: bool) -> None:
        self._trace, self.writeable = trace, is_writable
        self.c_contiguous = self.contiguous = self.c = is_in_c_order
        self.f_contiguous = self.fortran = self.f = is_in_fortran_order

    def __getattr__(self, name: str) -> Any:
        return self._trace.refuse(f"the flag {name}")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name.lower())


class ArrayStandIn(StandIn):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the function's `isinstance` answers as it would eagerly."""
        frame = sys._getframe(1)
        if frame.f_code.co_code[frame.f_lasti] == _OPERATOR:
            # CuPy's `@` would believe it, and read this object as one of its own.
            return ArrayStandIn
        return self.dtype.type if self._is_scalar else self._trace.library.module.ndarray  # type: ignore[attr-defined]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._window.shape

    @property
    def size(self) -> int:
        return self._window.size

    @property
    def dtype(self) -> np.dtype:
        return dtypes.to_numpy(self._dtype)

    @property
    def flags(self) -> Any:
        is_dense = self._is_in_c_order and self._window.is_in_c_order()
        return _Flags(self._trace, is_dense, is_dense and self.ndim < 2, self._is_writable)

    @property
    def device(self) -> Any:
        library: Any = self._trace.library
        return "cpu" if library.module is np else library.module.cuda.Device(library.device)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return self._trace.library.module  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if not callable(getattr(self.__class__, name)):
            return self._trace.call(name, operator.attrgetter(name), (self,))

        def method(x: Any, *arguments: Any, **options: Any) -> Any:
            return getattr(x, name)(*arguments, **options)

        handled = f".{name}" if f".{name}" in NumPy.handlers else name
        return lambda *arguments, **options: self._trace.call(handled, method, (self, *arguments), options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("real", "imag"):
            self._trace.refuse(f"setting {name}")
        self._trace.assign(getattr(self, name), value)


def _einsum(
    call: Call,
    first: Any,
    *rest: Any,
    dtype: Any = None,
    order: str = "K",
    casting: str = "safe",
    optimize: Any = False,
) -> StandIn:
    trace, (subscripts, operands) = call.trace, notation.split_arguments(first, rest)
    arrays = list(map(trace.array, operands))
    if isinstance(subscripts, str):
        subscripts = notation.as_numpy_reads(subscripts, [x.ndim for x in arrays])
    out = call.options.get("out")
    if len(arrays) == 1 and out is None and (view := arithmetic.einsum_view(arrays[0], subscripts)) is not None:
        return view if view.ndim else trace.fresh(view._read())
    out_type = None if out is None else dtypes.name_of(out.dtype)
    result_type = arithmetic_type([x._dtype for x in arrays], out_type, dtype, casting)
    return trace.fresh(arithmetic.contraction(trace, subscripts, arrays, result_type), order == "C")


def _converted(
    call: Call, x: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None, subok: bool = False
) -> StandIn:
    """`array`, `asarray` and their kind."""
    trace, x = call.trace, call.trace.array(x)
    name = x._dtype if dtype is None else trace.checked_type(dtypes.name_of(dtype))
    order = "C" if call.name == "ascontiguousarray" else order
    copies = call.options.get("copy", call.name == "array")
    # NumPy also has an enumeration for this, whose member for "if needed" is neither true nor false.
    if name != x._dtype or getattr(copies, "value", copies) == 1 or x._is_scalar:
        x = views.copied(trace, x._changed(is_scalar=False), name, order)
    elif order in ("C", "F"):
        x = views.contiguous(trace, x) if order == "C" else views.contiguous(trace, x.T).T  # type: ignore[attr-defined]
    return x[None] if call.name == "ascontiguousarray" and not x.ndim else x


def _astype(call: Call, x: StandIn, dtype: Any, order: str = "K", casting: str = "", *, copy: bool = True) -> StandIn:
    name = call.dtype()
    if copy or name != x._dtype:
        return views.copied(call.trace, x, name, order)
    return _converted(call._replace(options={}), x, None, order)


def _conjugate(call: Call, x: StandIn) -> StandIn:
    """NumPy's method gives a real array itself, and CuPy's does too."""
    return arithmetic.computed(call.trace, "conj", [x], x._dtype) if dtypes.is_complex(x._dtype) else x


def _flatten(call: Call, x: ArrayStandIn, order: str = "C") -> StandIn:
    if order not in ("C", "F"):
        call.refuse(f"in order {order!r}")
    return views.reshaped(call.trace, views.copied(call.trace, x if order == "C" else x.T, None, "C"), [x.size])


def _copy_to(call: Call, target: Any, value: Any, casting: str = "") -> None:
    call.probe()
    indexing.setitem(call, target, ..., value)


def _about_types(call: Call, *arguments: Any) -> Any:
    return call.probe()


def _about_shape(call: Call, x: Any, *arguments: Any) -> Any:
    return call.function(call.trace.library.hollow(call.trace.array(x)._window), *arguments)


def _outer(call: Call, a: Any, b: Any) -> StandIn:
    """The `outer` of a ufunc."""
    a, b = call.trace.array(a), call.trace.array(b)
    return arithmetic.elementwise(call._replace(name=call.name.removesuffix(".outer")), a[(..., *[None] * b.ndim)], b)


def _einsum_path(call: Call, *arguments: Any, **options: Any) -> Any:
    real = [np.broadcast_to(0.0, x._window.shape) if is_traced(x) else x for x in arguments]
    return call.function(*real, **options)


def _vector_norm(call: Call, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> StandIn:
    return arithmetic.norm(call, x, ord, axis, keepdims)


def _copy(call: Call, x: Any, order: str = "K") -> StandIn:
    return views.copied(call.trace, call.trace.array(x)._changed(is_scalar=False), None, order)


def _fill_diagonal(call: Call, x: Any, value: Any) -> None:
    if not is_traced(x) or x.ndim != 2 or call.trace.array(value).ndim > 1:
        call.refuse("with these arguments")
    call.trace.assign(views.diagonal_of(x), value)


class NumPy(Library):
    handlers: ClassVar[Mapping[str, Handler]] = {
        **HANDLERS,
        **named(arithmetic.elementwise, "conj conjugate"),
        **named(views.viewed, "permute_dims matrix_transpose rollaxis expand_dims flip unstack atleast_1d atleast_2d"),
        **named(_converted, " ".join(_CONVERTERS)),
        **named(_conjugate, ".conj .conjugate"),
        **named(_about_types, "result_type iscomplexobj isrealobj"),
        **named(_about_shape, "shape ndim size"),
        **named(_outer, "add.outer subtract.outer multiply.outer divide.outer"),
        "einsum": _einsum,
        "einsum_path": _einsum_path,
        "linalg.vector_norm": _vector_norm,
        "astype": _astype,
        "copy": _copy,
        ".copy": lambda call, x, order="C": views.copied(call.trace, x, None, order),
        "__copy__": lambda call, x: views.copied(call.trace, x),
        "flatten": _flatten,
        "take": indexing.take,
        "fill": views.fill,
        "copyto": _copy_to,
        "fill_diagonal": _fill_diagonal,
    }
    has_scalars, has_matmul_in_place, module = True, True, np
    _lone: int | None = None  # the id of an array that `adopted` may take

    def blank(self) -> StandIn:
        return ArrayStandIn()

    def numpy_function(self, name: str, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return self.trace.call(name, function, arguments, options)

    def numpy_ufunc(self, name: str, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        (out,) = options.get("out", (None,))[:1]
        if type(out) is np.ndarray and _references(out) <= _references_of_a_lone_array() and _is_rebound():
            is_lone = out.base is None or (out.base.base is None and _references(out.base) <= 2)
            self._lone = id(out) if is_lone else None
        return self.trace.call(name, function, arguments, options)

    def adopted(self, array: Any) -> StandIn:
        """Only in `name += x`, and if nothing but that name refers to the array's memory."""
        is_lone, self._lone = id(array) == self._lone, None
        return views.copied(self.trace, array) if is_lone else self.refuse_to_adopt()

    def tiny_array(self, value: Any) -> Any:
        is_array = issubclass(type(value), StandIn | np.ndarray | self.module.ndarray)
        if getattr(value, "_is_scalar", False):
            return value.dtype.type(1)
        return _ones((1,) * value.ndim, value.dtype) if is_array else value

    def elementwise_type(self, op: str, operands: Sequence[Any], dtype: Any) -> str:
        with np.errstate(all="ignore"):
            return dtypes.name_of(getattr(np, op)(*self.tiny(operands), dtype=dtype).dtype)

    def product_type(self, call: Call, operands: Sequence[StandIn]) -> str:
        return dtypes.promote(x._dtype for x in operands)

    def hollow(self, window: Window) -> Any:
        whole = as_strided(_NOWHERE, (2, *window.shape), (window.offset, *window.strides))
        return whole[1, ...]

    def window_of(self, hollow: Any) -> tuple[Window, bool]:
        offset = hollow.ctypes.data - _NOWHERE.ctypes.data
        return Window.of(hollow.shape, hollow.strides, offset), hollow.flags.writeable

    def checked(self, value: Any) -> Any:
        is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
        is_foreign = hasattr(type(value), "__cuda_array_interface__") and not isinstance(value, self.module.ndarray)
        if is_tensor or (is_foreign and self.device == HOST):
            self.trace.refuse(f"capturing a {type(value).__name__} when no argument is one", "pass it as an argument")
        if is_foreign:
            return to_host(value)
        is_on_gpu = self.module is not np and isinstance(value, self.module.ndarray)
        return value if is_on_gpu else np.asarray(unwrapped(value))

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        return array.transpose(axes)

    def copy_of(self, array: Any) -> Any:
        return self.module.array(array, array.dtype.newbyteorder("="), order="C")

    def _replaced_names(self) -> list[str]:
        return [*_MAKERS, *_CONVERTERS]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """These functions ask no array what to do, so for the time being they are wrapped."""
        places = [(*_owner(self.module, name), name) for name in self._replaced_names()]
        with _replacing:
            originals = [getattr(owner, attribute) for owner, attribute, _ in places]
            try:
                for (owner, attribute, name), original in zip(places, originals):
                    setattr(owner, attribute, _wrapped(name, original))
                yield
            finally:
                for (owner, attribute, _), original in zip(places, originals):
                    setattr(owner, attribute, original)


class CuPy(NumPy):
    has_scalars = False

    def __init__(self, trace: Trace, device: int) -> None:
        super().__init__(trace, device)
        self.module = sys.modules["cupy"]
        self.has_matmul_in_place = hasattr(self.module.ndarray, "__imatmul__")

    def are_equal(self, first: Any, second: Any) -> bool:
        return super().are_equal(first, self.module.asarray(second))

    def _replaced_names(self) -> list[str]:
        names = {*_MAKERS, *(name for name in self.handlers if not name.startswith((".", "_", "tensorops")))}
        names = {name for name in names if not name.endswith(".outer")}  # A ufunc's methods cannot be replaced.
        found = {name: getattr(*_owner(self.module, name), None) for name in names if hasattr(*_owner(np, name))}
        return [name for name, own in found.items() if callable(own) and not isinstance(own, self.module.ufunc)]


_replacing, _ones = threading.RLock(), np.ones


def _owner(module: Any, name: str) -> tuple[Any, str]:
    *path, attribute = name.split(".")
    return functools.reduce(getattr, path, module), attribute


def _wrapped(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """It changes nothing for other threads, nor for the libraries' own code."""

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        trace = TRACES.get(threading.get_ident())
        if trace is not None and name in trace.library.handlers and is_traced([*arguments, *options.values()]):
            return trace.call(name, getattr(*_owner(np, name)), arguments, options)
        made = original(*arguments, **options)
        if trace is None or name not in _MAKERS or made.dtype.kind not in "fc" or not _has_stand_ins(sys._getframe(1)):
            return made
        trace.locate()
        dtype = trace.checked_type(made.dtype.name)
        return views.filled(trace, made.shape, int("ones" in name), dtype, made.flags.c_contiguous)

    return wrapper


def _has_stand_ins(frame: types.FrameType) -> bool:
    """Code that sees none may need a real array, such as to hand it to C."""
    return is_users(frame) and any(map(_holds_stand_in, frame.f_locals.values()))


def _holds_stand_in(value: Any, depth: int = 4) -> bool:
    kind = None if issubclass(type(value), Traced) else structure.kind_of_class(type(value))
    if not kind or not depth:
        return issubclass(type(value), Traced)
    first = itertools.islice(structure.entries_of(value, kind).values(), 64)
    return any(_holds_stand_in(own, depth - 1) for own in first)


def _is_rebound() -> bool:
    """Whether the user's code is at an operator whose result goes to a local name."""
    frame = sys._getframe(3)
    instructions = (own for own in dis.get_instructions(frame.f_code) if own.offset >= frame.f_lasti)
    following = (own.opname for own in instructions if own.opname != "EXTENDED_ARG")
    return next(following) == "BINARY_OP" and next(following).startswith("STORE_FAST")


_references = sys.getrefcount


@functools.cache
def _references_of_a_lone_array() -> int:
    """What `numpy_ufunc` counts if one local name alone refers to an array. Pythons and NumPys differ in that."""

    class Counter:
        def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> int:
            (out,) = options["out"]
            return _references(out)

    lone: Any = _ones(1)
    lone += Counter()
    return lone
