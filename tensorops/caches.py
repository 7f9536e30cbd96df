"""The list of caches in memory, so that `cache_clear` can empty them all.

What `functools.cache` holds elsewhere is a constant or a live resource, and stays.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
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


def clear_all() -> None:
    for empty in _emptiers:
        empty()
