"""`contract` and `einsum` as objects whose calls begin in C."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..arrays.torch_private import is_dynamo_reading
from ..calls.compiled import SHARED
from ..calls.fronts import Front, Settings, begins_in_c
from .profile.observing import is_wanted, observe_einsum

_Function = TypeVar("_Function", bound=Callable[..., Any])


@begins_in_c
class QuickFunction(Front):
    """Like a builtin function, it is pickled by its name and does not bind as a method."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function)
        self._function, self._front = function, settings

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if not is_dynamo_reading() and is_wanted():
            return observe_einsum(self, arguments, options)
        return self._function(*arguments, **options)

    def __get__(self, instance: Any, owner: Any = None) -> "QuickFunction":
        """With this method, `inspect` and `help` take the object for a function."""
        return self

    def __reduce__(self) -> str:
        return self._function.__qualname__

    def __repr__(self) -> str:
        return f"<function tensorops.{self._function.__name__}>"


def quick_function(tag: str | None, **neutral_options: tuple[Any, ...]) -> Callable[[_Function], _Function]:
    """Decorates a function of einsum's arguments. See `Settings` for the call key that the function must publish."""

    def decorate(function: _Function) -> _Function:
        return cast(_Function, QuickFunction(function, Settings(tag, True, SHARED, neutral_options)))

    return decorate
