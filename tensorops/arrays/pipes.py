"""Slices of host arrays and datasets, moved to and from where a program runs."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .. import caches
from ..core.layout import Layout
from ..core.process_limits import usable_cores
from ..cuda import memory, streams
from ..cuda.device import Device
from ..threads import Team
from .adapter import host_viewer

Index = tuple[slice, ...]
# Several threads copy, because one core reaches only a fifth of the bus's speed. On a 16-core Xeon, smaller parts or
# more threads wait for the interpreter's lock, and larger parts do not fit the cache.
_PART_BYTES, _THREADS = 6 * 2**20, min(10, usable_cores())


class _Buffer(NamedTuple):
    address: int
    idle: streams.Event


# Pinning is slow, so buffers are kept for the next call.
_spare_pairs: dict[Device, list[list[_Buffer]]] = defaultdict(list)


class _Part(NamedTuple):
    """A piece of a slice that is contiguous in the slice's compact copy."""

    spans: tuple[tuple[int, int], ...]  # along each axis, from the slice's start
    view: Callable[[int], np.ndarray]
    offset_bytes: int
    nbytes: int

    def placed(self, within: Index) -> Index:
        return tuple([slice(axis.start + low, axis.start + high) for axis, (low, high) in zip(within, self.spans)])


@caches.bounded(64)
def _cut(layout: Layout, most_bytes: float) -> list[_Part]:
    """Cached, because no data moves to or from the GPU while Python splits a slice into parts."""
    whole, parts = layout.compacted(), []
    steps = [int(max(1, min(extent, most_bytes / stride))) for extent, stride in zip(whole.shape, whole.byte_strides)]
    for firsts in itertools.product(*map(range, [0] * len(steps), whole.shape, steps)):
        spans = tuple((first, min(first + step, extent)) for first, step, extent in zip(firsts, steps, whole.shape))
        own = whole._replace(shape=tuple(high - low for low, high in spans))
        parts.append(_Part(spans, host_viewer(own), sum(map(operator.mul, firsts, whole.byte_strides)), own.nbytes))
    return parts


def _parts(index: Index, like: Layout, most_bytes: float) -> list[_Part]:
    return _cut(like._replace(shape=tuple(axis.stop - axis.start for axis in index)), most_bytes)


def _read(view: np.ndarray, source: Any, index: Index) -> None:
    if index and not isinstance(source, np.ndarray):
        source.read_direct(view, index)
    else:
        view[...] = source[index]


def _pinned_run(source: Any, index: Index, like: Layout) -> tuple[int, int] | None:
    """The slice's address and size, if the GPU can fetch it as it lies."""
    if not index or not isinstance(source, np.ndarray) or like.swapped:
        return None
    block = source[index]
    wanted = like._replace(shape=block.shape).compacted().byte_strides
    is_compact = all(extent == 1 or own == stride for extent, own, stride in zip(block.shape, block.strides, wanted))
    run = block.ctypes.data, block.nbytes
    return run if block.size and is_compact and memory.is_pinned(*run) else None


class Pipe:
    """Moves slices to and from slots in the CPU's workspace. In its slot a slice is compact, in `like`'s order."""

    def mark(self) -> Any:
        """A marker of the work queued so far, which `fill` and `drain` take as `after`. The CPU needs none."""

    def fill(self, slot: int, source: Any, index: Index, like: Layout, after: Any) -> None:
        for part in _parts(index, like, math.inf):
            _read(part.view(slot), source, part.placed(index))

    def drain(self, slot: int, target: Any, index: Index, like: Layout, after: Any) -> None:
        for part in _parts(index, like, math.inf):
            target[part.placed(index)] = part.view(slot)


class _GpuPipe(Pipe):
    """Threads copy parts to and from pinned buffers, and two side streams move those while the GPU computes."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device, self._stream = device, stream
        self._inward, self._outward = (streams.side_stream(device.index, number) for number in range(2))
        self._team = Team(_THREADS, device.enter)
        self._pairs: list[list[_Buffer]] = []  # one for each thread

    def mark(self) -> streams.Event:
        return streams.Event(self._stream)

    def _each(self, move: Callable[[_Buffer, _Part], None], index: Index, like: Layout) -> None:
        def work(pair: list[_Buffer]) -> None:
            while part := parts.pop():
                pair.reverse()
                pair[0].idle.synchronize()
                try:
                    move(pair[0], part)
                except BaseException:
                    del parts[count:]  # The other threads then stop after the part that they hold.
                    raise

        found = _parts(index, like, _PART_BYTES)
        count = min(len(found), _THREADS)
        parts = [*[None] * count, *reversed(found)]  # A None stops each thread.
        while len(self._pairs) < count:
            self._pairs.append(self._new_pair())
        try:
            self._team.map(work, self._pairs[:count])
        finally:
            del parts[count:]

    def _new_pair(self) -> list[_Buffer]:
        try:
            return _spare_pairs[self._device].pop()
        except IndexError:
            return [_Buffer(memory.pinned(_PART_BYTES), streams.Event(self._inward)) for _ in range(2)]

    def fill(self, slot: int, source: Any, index: Index, like: Layout, after: Any) -> None:
        def upload(buffer: _Buffer, part: _Part) -> None:
            _read(part.view(buffer.address), source, part.placed(index))
            memory.upload(slot + part.offset_bytes, buffer.address, part.nbytes, self._inward)
            buffer.idle.record(self._inward)

        after.hold_back(self._inward)
        if pinned := _pinned_run(source, index, like):
            memory.upload(slot, *pinned, self._inward)
        else:
            self._each(upload, index, like)
        streams.wait_for(self._inward, self._stream)

    def drain(self, slot: int, target: Any, index: Index, like: Layout, after: Any) -> None:
        def download(buffer: _Buffer, part: _Part) -> None:
            memory.start_download(buffer.address, slot + part.offset_bytes, part.nbytes, self._outward)
            buffer.idle.record(self._outward)
            buffer.idle.synchronize()
            target[part.placed(index)] = part.view(buffer.address)

        after.hold_back(self._outward)
        self._each(download, index, like)

    def close(self) -> None:
        self._team.close()
        streams.synchronize(self._inward)
        streams.synchronize(self._outward)
        _spare_pairs[self._device] += self._pairs


@contextmanager
def open_pipe(device: Device | None, stream: int) -> Iterator[Pipe]:
    """Leaving the block, even by an interrupt, waits until no transfer touches the user's arrays any more."""
    if device is None:
        yield Pipe()
        return
    pipe = _GpuPipe(device, stream)
    try:
        yield pipe
    finally:
        pipe.close()
