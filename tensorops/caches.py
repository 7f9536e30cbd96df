"""The list of caches in memory, so that `cache_clear` can empty them all.

What `functools.cache` or `lasting` holds is a constant or a live resource, and stays.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_emptiers: list[Callable[[], None]] = []


def register(empty: Callable[[], None]) -> None:
    _emptiers.append(empty)


def bounded(maxsize: int, *, typed: bool = False) -> Callable[[_Function], _Function]:
    """`functools.lru_cache`, on the list."""

    def decorate(function: _Function) -> _Function:
        cached = lru_cache(maxsize, typed)(function)
        register(cached.cache_clear)
        return cast(_Function, cached)

    return decorate


def lasting(make: _Function) -> _Function:
    """`functools.cache`, for a value whose identity or address counts. Every caller gets the first that was made.

    `functools.cache` alone gives threads that ask at once a value each, and keeps only one of them alive.
    """
    first: dict[tuple[Any, ...], Any] = {}

    @cache
    @wraps(make, updated=())
    def shared(*arguments: Any) -> Any:
        return first.setdefault(arguments, make(*arguments))

    return cast(_Function, shared)


class Bounded(dict[_Key, _Value]):
    """A dictionary that drops its oldest entry to make room. Threads may share it."""

    def __init__(self, most: int) -> None:
        self._most = most

    def keep(self, key: _Key, value: _Value) -> _Value:
        if len(self) >= self._most:
            with suppress(KeyError, RuntimeError, StopIteration):  # Another thread may be doing the same.
                del self[next(iter(self))]
        self[key] = value
        return value


def dictionary(most: int) -> Bounded[Any, Any]:
    """Make a `Bounded` that is on the list."""
    made: Bounded[Any, Any] = Bounded(most)
    register(made.clear)
    return made


def clear_all() -> None:
    for empty in _emptiers:
        empty()
