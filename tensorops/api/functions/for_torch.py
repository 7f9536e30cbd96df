"""Stand-ins for PyTorch's tensors."""

import operator
import string
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...arrays import HOST
from ...core import dtypes, notation
from ...core.functions.windows import Window
from ..torch import equations
from . import arithmetic, indexing, views
from .library import HANDLERS, Handler, Library, named
from .stand_in import StandIn
from .trace import Call, Trace, is_traced

_OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
_SHORT_NAMES = {short: name for name, short in _OPERATORS.items()}
_SHORT_NAMES |= {"div": "divide", "pow": "power", "neg": "negative"}
_OPTION_NAMES = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "p": "ord", "shifts": "shift", "diagonal": "k"}
_CASTS = "to type type_as float double half bfloat16 int long cfloat cdouble"
# These draw random numbers, which a plan would repeat in every call.
_RANDOM = "rand", "bernoulli", "dropout", "multinomial", "normal", "uniform", "poisson"


class TensorStandIn(StandIn, torch.Tensor):
    """It is a real tensor on the meta device, since PyTorch's C++ believes `isinstance`."""

    shape = property(lambda self: torch.Size(self._window.shape))
    dtype = property(lambda self: getattr(torch, self._dtype))
    device = property(lambda self: self._trace.library.torch_device)
    is_cuda = property(lambda self: self._trace.library.device != HOST)
    is_cpu = property(lambda self: not self.is_cuda)
    requires_grad = is_meta = is_sparse = is_nested = False
    layout = torch.strided
    # PyTorch's own setters would not ask the mode.
    real = property(lambda self: torch.real(self), lambda self, value: self._trace.assign(self.real, value))
    imag = property(lambda self: torch.imag(self), lambda self, value: self._trace.assign(self.imag, value))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        first: Any = next(own for own in _flat([*arguments, *options.values()]) if type(own) is cls)
        return first._trace.library.intercepted(function, arguments, options)


def _flat(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if type(value) in (list, tuple) else [value]


def _einsum(call: Call, *arguments: Any) -> StandIn:
    trace, (equation, operands) = call.trace, equations.split(arguments)
    arrays = list(map(trace.array, operands))
    if equation is None:
        call.refuse("with these arguments")
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    # Unlike NumPy, PyTorch sums over an ellipsis that the output lacks.
    sums_ellipsis = bool(arrow) and "..." not in output
    terms, kept = notation.parse(inputs + arrow + "..." * sums_ellipsis + output, [x._window.shape for x in arrays])
    subscripts = terms, tuple(mode for mode in kept if not sums_ellipsis or mode in set(string.ascii_letters))
    if len(arrays) == 1 and (view := arithmetic.einsum_view(arrays[0], subscripts)) is not None:
        return view
    return trace.fresh(arithmetic.contraction(trace, subscripts, arrays, call.dtype()), False)


def _elementwise(
    call: Call,
    first: Any,
    *others: Any,
    other: Any = None,
    exponent: Any = None,
    alpha: Any = 1,
    rounding_mode: Any = None,
) -> StandIn:
    operands = [first, *others, *(own for own in (other, exponent) if own is not None)]
    if rounding_mode is not None or len(operands) > 2:
        call.refuse("with these arguments")
    if is_traced(alpha) or alpha != 1:
        wide = dtypes.arithmetic(call.trace.library.elementwise_type("add", operands, None))
        scaled = arithmetic.computed(call.trace, "multiply", [operands[1], alpha], wide)
        total = arithmetic.computed(call.trace, _SHORT_NAMES.get(call.name, call.name), [first, scaled], wide)
        return views.copied(call.trace, total, call.trace.library.elementwise_type("add", operands, None))
    return arithmetic.elementwise(call, *operands)


def _total(call: Call, x: Any, axis: Any = None, keepdims: bool = False, *, dtype: Any = None) -> StandIn:
    return arithmetic.total(call, x, None if axis in ((), []) else axis, keepdims=keepdims)


def _norm(
    call: Call, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, *, dtype: None = None
) -> StandIn:
    return arithmetic.norm(call, x, ord, axis, keepdims) if dtype is None else call.refuse("with a dtype")


def _cast(call: Call, x: StandIn, *arguments: Any, **options: Any) -> StandIn:
    library = call.trace.library
    given = *arguments, options.get("device")
    devices = [own for own in given if isinstance(own, str | int | torch.device) and type(own) is not bool]
    for device in (*devices, *(own.device for own in arguments if isinstance(own, torch.Tensor))):
        library.check_device(device)
    others = [own for own in arguments if not any(own is device for device in devices)]
    typing = {"dtype": options["dtype"]} if "dtype" in options else {}
    dtype = call._replace(arguments=(x, *others), options=typing).dtype()
    if dtype != x._dtype or options.get("copy"):
        return _clone(call, x, options.get("memory_format"), dtype)
    if "memory_format" in options or any(own is True for own in others):
        call.refuse("with these options")
    return x


def _clone(call: Call, x: Any, memory_format: Any = None, dtype: str | None = None) -> StandIn:
    return views.copied(call.trace, x, dtype, "K" if memory_format is None else "F")


def _filled(call: Call, x: Any, value: Any = 0) -> StandIn:
    if isinstance(value, torch.Tensor) and value.ndim:
        call.refuse("with an array of values")
    return views.filled(call.trace, x.shape, value, dtypes.name_of(x.dtype))


def _conjugated_now(call: Call, x: Any) -> StandIn:
    return arithmetic.computed(call.trace, "conj", [x], x._dtype) if x.is_complex() else x


def _new(
    call: Call,
    x: StandIn,
    *arguments: Any,
    size: Any = None,
    fill_value: Any = None,
    dtype: Any = None,
    device: Any = None,
) -> StandIn:
    """`new_zeros` and its kind."""
    call.trace.library.check_device(device)
    if call.name == "new_full":
        size, fill_value = (*arguments, *(own for own in (size, fill_value) if own is not None))
    shape = torch.empty(*arguments if size is None else [size], device="meta").shape
    value = fill_value if call.name == "new_full" else int(call.name == "new_ones")
    return views.filled(call.trace, shape, value, dtypes.name_of(dtype or x._dtype))


def _conjugate(call: Call, x: Any) -> StandIn:
    x = call.trace.array(x)
    return x._changed(part="" if x._part else "conj") if dtypes.is_complex(x._dtype) else x


def _resolved(call: Call, x: StandIn) -> StandIn:
    """Whether an argument is a conjugate yet to be carried out is a matter of its layout."""
    if not dtypes.is_complex(x._dtype):
        return x
    x._side.sharing.is_certain = False
    return views.linked(call.trace, x, x._window.shape, None)


def _detach(call: Call, x: StandIn) -> StandIn:
    call.trace.is_differentiable = False
    return x._changed()


def _flip(call: Call, x: Any, *axes: Any, axis: Any = None) -> StandIn:
    x = call.trace.array(x)
    flipped = np.lib.array_utils.normalize_axis_tuple(list(_flat(axes or [axis])), x.ndim)
    shape, strides, offset = x._window
    offset += sum(max(0, shape[n] - 1) * strides[n] for n in flipped)
    window = Window(shape, tuple(-own if n in flipped else own for n, own in enumerate(strides)), offset)
    return call.trace.fresh(x._changed(window=window)._read(), x._is_in_c_order)


def _about_shape(call: Call, x: StandIn, *arguments: Any, **options: Any) -> Any:
    hollow = torch.empty(x._window.shape, dtype=getattr(torch, x._dtype), device="meta")
    return call.function(hollow, *arguments, **call.options)


def _sized(call: Call, a: Any, b: Any) -> StandIn:
    """`mm` and its kind, which take only some ranks."""
    call.probe()
    return arithmetic.matmul(call, a, b)


class PyTorch(Library):
    handlers: ClassVar[Mapping[str, Handler]] = {
        **HANDLERS,
        **named(_elementwise, "subtract multiply divide true_divide power " + " ".join(_SHORT_NAMES)),
        **named(views.viewed, "permute swapdims movedim t unsqueeze expand expand_as narrow select unbind chunk"),
        **named(views.reshape, "view view_as reshape_as flatten unflatten"),
        **named(views.join, "cat concat"),
        **named(_total, "sum mean"),
        **named(_norm, "norm linalg.norm linalg.vector_norm"),
        **named(_sized, "mm bmm mv dot"),
        **named(_cast, _CASTS),
        **named(_new, "new_zeros new_ones new_empty new_full"),
        **named(_about_shape, "size dim ndimension numel nelement element_size is_complex is_floating_point"),
        **named(_detach, "detach data"),
        **named(_resolved, "resolve_conj"),
        **named(views.same, "positive __copy__"),
        **named(lambda call, x: _conjugate(call, x.mT if x.ndim > 1 else x), "mH H adjoint"),
        "einsum": _einsum,
        "tensordot": lambda call, a, b, axis=2: arithmetic.tensordot(call, a, b, axis),
        "conj": _conjugate,
        "conj_physical": _conjugated_now,
        "flip": _flip,
        "index_select": lambda call, x, axis, index: indexing.take(call, x, index.reshape(-1), axis),
        "clone": _clone,
        "contiguous": lambda call, x: views.contiguous(call.trace, x),
        "is_contiguous": lambda call, x: x._is_in_c_order and x._window.is_in_c_order(),
        "copy": lambda call, x, value: call.trace.array(value),
        **named(_filled, "fill zero"),
        "result_type": lambda call, a, b: call.probe(),
    }
    option_names, operation_names = _OPTION_NAMES, {**Library.operation_names, **_SHORT_NAMES}
    rounds_numbers = has_typed_numbers = _is_unwatched = False

    def __init__(self, trace: Trace, device: int) -> None:
        super().__init__(trace, device)
        self.torch_device = torch.device("cpu" if device == HOST else f"cuda:{device}")
        self._nothing, self._has_gradients = torch.empty(0, device="meta"), torch.is_grad_enabled()
        self._made: set[int] = set()  # the memory that the function has made, by its address
        self._adopted: dict[int, tuple[Any, StandIn]] = {}

    def blank(self) -> StandIn:
        return self._nothing.as_subclass(TensorStandIn)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # With gradients on, it shows where the function turns them off.
        with torch.enable_grad(), _Mode(self):
            yield

    def intercepted(self, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if self._is_unwatched and not is_traced([*arguments, *options.values()]):
            return function(*arguments, **options)
        name = getattr(function, "__name__", "")
        if self._adopted:
            arguments, options = self.current(arguments), {key: self.current(own) for key, own in options.items()}
        if name.startswith(_RANDOM):
            self.trace.refuse(f"drawing random numbers with {name}", "pass them as an argument")
        given = list(_flat([*arguments, *options.values()]))
        if not is_traced(given):
            result = function(*arguments, **options)
            self._made |= _addresses(list(_flat([result]))) - _addresses(given)
            return result
        if name in ("__get__", "__set__"):
            return self.trace.call("setting " * (name == "__set__") + function.__self__.__name__, function, arguments)
        name = name.replace("linalg_", "linalg.")
        bare = name.strip("_")
        if name.startswith("__r") and bare[1:] in self.handlers:
            return self.trace.call(bare[1:], lambda a, b: function(b, a), arguments[::-1])
        is_in_place = (name.startswith("__i") and bare[1:] in self.handlers) or name == f"{bare}_"
        if is_in_place and self.handlers.get(bare) in (views.viewed, _detach):
            self.trace.refuse(name)
        bare = bare[1:] if is_in_place and name.startswith("__") else bare
        out = arguments[0] if is_in_place else None
        return self.trace.call(bare if bare in self.handlers else name, function, arguments, options, out)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        before, self._is_unwatched = self._is_unwatched, True
        try:
            yield
        finally:
            self._is_unwatched = before

    def index_item(self, item: Any) -> Any:
        """A tensor of one integer and no axes counts as that integer, and so gives a view."""
        if not isinstance(item, torch.Tensor) or item.ndim or item.dtype in (torch.bool, torch.uint8):
            return item
        return self.trace.refuse("a view at a position that is a tensor") if is_traced(item) else operator.index(item)

    def check_state(self, name: str) -> None:
        if torch.is_autocast_enabled(self.torch_device.type):
            self.trace.refuse(f"{name} under autocast")
        self.trace.is_differentiable &= torch.is_grad_enabled()

    def current(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.current, value))
        with self.unwatched():
            found = self._adopted.get(next(iter(_addresses([value])), 0)) if self._adopted else None
            return value if found is None else self._view_of(found[1], value)

    def _view_of(self, whole: StandIn, value: Any) -> StandIn:
        if value.dtype != whole.dtype or value.is_conj() or value.is_neg():  # type: ignore[attr-defined]
            self.refuse_to_adopt()
        return whole._changed(window=Window.of(value.shape, value.stride(), value.storage_offset()))

    def adopted(self, array: Any) -> StandIn:
        """Only a tensor that the function has made. The mode sees every later use of its memory."""
        if not isinstance(array, torch.Tensor) or not array.numel():
            return views.copied(self.trace, array)
        if (address := array.untyped_storage().data_ptr()) not in self._made:
            self.refuse_to_adopt()
        whole = array.as_strided([array.untyped_storage().nbytes() // array.element_size()], [1], 0)
        if self.checked(whole).view(torch.uint8).any():
            stand_in = views.copied(self.trace, whole)
        else:
            stand_in = views.filled(self.trace, whole.shape, 0, dtypes.name_of(whole.dtype))
        self._adopted[address] = array, stand_in
        return self.current(array)

    def tiny_array(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return torch.ones((1,) * value.ndim, dtype=value.dtype, device="cpu")

    def elementwise_type(self, op: str, operands: Sequence[Any], dtype: Any) -> str:
        tiny = self.tiny(operands)
        if not any(isinstance(own, torch.Tensor) for own in tiny):
            return dtypes.name_of(getattr(np, op)(*tiny).dtype)
        return dtypes.name_of(getattr(torch, "pow" if op == "power" else op)(*tiny).dtype)

    def product_type(self, call: Call, operands: Sequence[StandIn]) -> str:
        return call.dtype()

    def hollow(self, window: Window) -> Any:
        size = max(1, window.reach[1])
        return torch.empty(size, dtype=torch.uint8, device="meta").as_strided(*window)

    def window_of(self, hollow: Any) -> tuple[Window, bool]:
        return Window.of(hollow.shape, hollow.stride(), hollow.storage_offset()), True

    def check_device(self, device: Any) -> None:
        wanted = self.torch_device if device is None else torch.device(device)
        if wanted.type != self.torch_device.type or wanted.index not in (None, self.torch_device.index):
            self.trace.refuse(f"a tensor on {wanted}, in a function of tensors on {self.torch_device},")

    def checked(self, value: Any) -> Any:
        tensor = torch.as_tensor(value)
        if tensor.requires_grad and self._has_gradients:
            advice = "pass it as an argument, detach it, or plan under torch.no_grad()"
            self.trace.refuse("capturing a tensor that requires a gradient", advice)
        return tensor.detach().resolve_conj().resolve_neg()

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(axes)

    def copy_of(self, array: Any) -> Any:
        return array.to(self.torch_device, copy=True, memory_format=torch.contiguous_format).contiguous()

    def are_equal(self, first: Any, second: Any) -> bool:
        return super().are_equal(first, second.to(self.torch_device))

    def numpy_ufunc(self, name: str, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """NumPy's scalars meet tensors as Python's numbers do."""
        if options or type(arguments[0]) in (np.ndarray, TensorStandIn) or name not in (*_OPERATORS, "sqrt", "exp"):
            return self.numpy_function(name, function, arguments, options)
        plain = [own.item() if issubclass(type(own), np.generic) else own for own in arguments]
        if name in ("sqrt", "exp"):
            return self.trace.number_step(name, *plain)
        return getattr(plain[1], f"__r{_OPERATORS[name]}__")(plain[0])


def _addresses(values: Sequence[Any]) -> set[int]:
    tensors = (own for own in values if type(own) in (torch.Tensor, torch.nn.Parameter) and own.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class _Mode(TorchFunctionMode):
    def __init__(self, library: PyTorch) -> None:
        self._library = library

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return self._library.intercepted(function, arguments, options or {})
