"""The plan cache: bounded, thread-safe, least recently used first out."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import caches


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


@caches.bounded(512)
def cached(make: Callable[..., Any], *arguments: Any) -> Any:
    return make(*arguments)


def cache_info() -> CacheInfo:
    """How the plan cache has fared since it was last cleared."""
    hits, misses, maxsize, currsize = cached.cache_info()  # type: ignore[attr-defined]
    return CacheInfo(hits, misses, maxsize or 0, currsize)


def cache_clear() -> None:
    """Empty every cache in memory. Plans that you hold keep working; the disk is untouched."""
    caches.clear_all()
