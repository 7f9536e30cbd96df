"""The plan cache, which holds plans and the bindings of `contract`. It is bounded, and safe across threads."""

import os
import random
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import caches
from .compiled import Published

_MOST_PLANS, _MOST_BINDINGS = 512, 8192
_SAMPLE = 4
# For every table of bindings. A fork waits for it, so the child finds the tables whole and the lock free.
editing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=editing.acquire, after_in_parent=editing.release, after_in_child=editing.release)


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


@caches.bounded(_MOST_PLANS)
def cached(make: Callable[..., Any], *arguments: Any) -> Any:
    return make(*arguments)


class _Bindings:
    """When it is full, the least used of a few random members goes.

    Evicting the least recently used would miss at every call of a sweep that is longer than the cache.
    """

    def __init__(self) -> None:
        self._held: dict[Any, Any] = {}
        self.clear()

    def get(self, key: Any, make: Callable[..., Published], *arguments: Any) -> Any:
        if (found := self._held.get(key)) is not None:
            self._hits += 1
            return found
        self._misses += 1
        return self.keep(key, make, *arguments)

    def has(self, key: Any) -> bool:
        return key in self._held

    def keep(self, key: Any, make: Callable[..., Published], *arguments: Any) -> Any:
        """`get`, for what is no call's own binding, and so counts as neither a hit nor a miss."""
        if (found := self._held.get(key)) is not None:
            return found
        made = make(*arguments)
        with editing:
            if key not in self._held:
                if len(self._keys) >= _MOST_BINDINGS:
                    self._evict()
                self._keys.append(key)
            return self._held.setdefault(key, made)

    def _evict(self) -> None:
        sample = {
            place: self._held[self._keys[place]] for place in self._random.sample(range(len(self._keys)), _SAMPLE)
        }
        place = min(sample, key=lambda place: sample[place].calls - sample[place].forgotten_calls)
        for member in sample.values():  # What is no longer called loses its standing.
            member.forgotten_calls += (member.calls - member.forgotten_calls) // 2
        self._keys[place], self._keys[-1] = self._keys[-1], self._keys[place]
        evicted = self._held.pop(self._keys.pop())
        evicted.retire()
        self._hits += evicted.compiled_calls

    def clear(self) -> None:
        with editing:
            held, self._held = self._held, {}
            self._keys: list[Any] = []
            self._hits, self._misses, self._random = 0, 0, random.Random(0)
            for member in held.values():
                member.retire()

    def info(self) -> CacheInfo:
        with editing:
            hits = self._hits + sum(member.compiled_calls for member in self._held.values())
            return CacheInfo(hits, self._misses, _MOST_BINDINGS, len(self._keys))


bindings = _Bindings()
caches.register(bindings.clear)


def cache_info() -> CacheInfo:
    """How the plan cache has fared since it was last cleared."""
    return CacheInfo(*map(sum, zip(cached.cache_info(), bindings.info())))  # type: ignore[attr-defined]


def cache_clear() -> None:
    """Empty every cache in memory. Plans that you hold keep working; the disk is untouched."""
    caches.clear_all()
