"""The plan cache: bounded, thread-safe, least recently used first out."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from ..cuda.nvrtc import load_kernel


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


@lru_cache(maxsize=512)
def cached(make: Callable[..., Any], *arguments: Any) -> Any:
    return make(*arguments)


def cache_info() -> CacheInfo:
    """How the plan cache has fared since it was last cleared."""
    hits, misses, maxsize, currsize = cached.cache_info()
    return CacheInfo(hits, misses, maxsize or 0, currsize)


def cache_clear() -> None:
    """Drop cached plans and loaded kernels from memory. Plans that you hold keep working; the disk is untouched."""
    cached.cache_clear()
    load_kernel.cache_clear()
