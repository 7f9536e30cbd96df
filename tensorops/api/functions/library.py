"""What a trace needs to know of the library that the function is written for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NoReturn

from ...core.functions.windows import Window
from . import arithmetic, indexing, own_plans, views
from .stand_in import Number, StandIn
from .trace import Call, Trace

Handler = Callable[..., Any]


def named(handler: Handler, names: str) -> dict[str, Handler]:
    return dict.fromkeys(names.split(), handler)


# The operations that both libraries call by the same names.
HANDLERS: dict[str, Handler] = {
    **named(arithmetic.elementwise, "add subtract multiply divide true_divide power negative positive abs absolute"),
    **named(arithmetic.elementwise, "sqrt exp square reciprocal"),
    **named(arithmetic.dot, "dot inner"),
    **named(arithmetic.outer, "outer vdot"),
    **named(arithmetic.total, "sum mean"),
    **named(arithmetic.norm, "linalg.norm"),
    **named(views.viewed, "transpose swapaxes moveaxis squeeze broadcast_to diagonal split T mT"),
    **named(views.reshape, "reshape ravel"),
    **named(views.part, "real imag"),
    **named(views.filled_like, "zeros_like ones_like empty_like full_like"),
    **named(views.join, "stack concatenate hstack vstack"),
    "tensorops.contract": arithmetic.own_contraction,
    "tensorops.contract with indices": own_plans.with_indices,
    "tensorops.contract with blocks": own_plans.with_blocks,
    "tensorops.Plan": arithmetic.own_plan,
    "kron": arithmetic.kron,
    "matmul": arithmetic.matmul,
    "tensordot": arithmetic.tensordot,
    "trace": arithmetic.trace_of,
    "getitem": indexing.getitem,
    "setitem": indexing.setitem,
    "roll": views.roll,
    "diag": views.diag,
    "__deepcopy__": lambda call, x: views.copied(call.trace, x),
}


class Library:
    """A subclass has the stand-ins' class, and the operations under the library's own names."""

    handlers: ClassVar[Mapping[str, Handler]]
    option_names: ClassVar[Mapping[str, str]] = {}  # where they are not NumPy's
    operation_names: ClassVar[Mapping[str, str]] = {"true_divide": "divide", "absolute": "abs", "conjugate": "conj"}
    has_scalars = False  # a result with no axes is a value, and no array
    has_matmul_in_place = False  # `a @= b` writes a, and does not only bind the name anew
    rounds_numbers = True  # to a 16-bit array's type, before they meet it
    has_typed_numbers = True  # the type of a NumPy scalar counts

    def __init__(self, trace: Trace, device: int) -> None:
        self.trace, self.device = trace, device

    def watching(self) -> AbstractContextManager[Any]:
        """While the function runs, this catches the calls that would not reach the stand-ins by themselves."""
        raise NotImplementedError

    def unwatched(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def blank(self) -> StandIn:
        raise NotImplementedError

    def numpy_function(self, name: str, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return self.trace.refuse(f"NumPy's {name} in a function of another library's arrays")

    def numpy_ufunc(self, name: str, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return self.numpy_function(name, function, arguments, options)

    def tiny(self, value: Any) -> Any:
        """With an array of one element in the place of each array."""
        if type(value) in (list, tuple):
            return type(value)(map(self.tiny, value))
        self.trace.check_plain(value)
        return type(value._example)(1) if type(value) is Number else self.tiny_array(value)

    def tiny_array(self, value: Any) -> Any:
        raise NotImplementedError

    def elementwise_type(self, op: str, operands: Sequence[Any], dtype: Any) -> str:
        raise NotImplementedError

    def product_type(self, call: Call, operands: Sequence[StandIn]) -> str:
        raise NotImplementedError

    def hollow(self, window: Window) -> Any:
        """An array with this window's strides and no memory."""
        raise NotImplementedError

    def window_of(self, hollow: Any) -> tuple[Window, bool]:
        """Give its window, and whether it may be written."""
        raise NotImplementedError

    def index_item(self, item: Any) -> Any:
        """What the library makes of one item between square brackets."""
        return item

    def check_state(self, name: str) -> None:
        """Take note of the library's settings that change what an operation does."""

    def check_device(self, device: Any) -> None:
        """Refuse an array on another device than the arguments'."""

    def checked(self, value: Any) -> Any:
        """As one of the library's arrays, if its values can be captured."""
        raise NotImplementedError

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        raise NotImplementedError

    def copy_of(self, array: Any) -> Any:
        """In C order."""
        raise NotImplementedError

    def are_equal(self, first: Any, second: Any) -> bool:
        return bool((first == second).all())

    def current(self, value: Any) -> Any:
        """The stand-in that has taken a real array's place, or else the value itself."""
        return value

    def adopted(self, array: Any) -> StandIn:
        """A stand-in that takes the place of a real array, which is about to be written."""
        raise NotImplementedError

    def refuse_to_adopt(self) -> NoReturn:
        advice = "pass that array as an argument, or make it with zeros or zeros_like"
        self.trace.refuse("a write to an array from elsewhere", advice)
