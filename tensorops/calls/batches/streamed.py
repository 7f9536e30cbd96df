"""Batches whose members are made as they are asked for, perhaps in a buffer that the one before still needs."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...arrays.torch_private import is_watched, refuse_recording
from ...core.errors import ShapeError
from ..dispatcher import Dispatcher
from ..scalars import scaling_of
from . import check_streams, iterable

_STORES: tuple[type, ...] = (list, tuple, deque, type({}.values()), itertools.repeat, itertools.product)
_ITERATORS = (zip, reversed, *map(type, (iter([]), iter(()), reversed([]), iter(np.empty(0)))))
_ENDED: Any = object()


def is_streamed(members: Any) -> bool:
    """Whether asking for a member may run the caller's code, which could change the members before it."""
    if type(members) in _ITERATORS:
        # What pickle would rebuild such an iterator from is what it draws on.
        return any(map(is_streamed, members.__reduce__()[1]))
    is_stored = type(members) in _STORES or hasattr(members, "shape")
    return not is_stored and hasattr(members, "__iter__")


def side_by_side(first: Iterable[Any], second: Iterable[Any], roles: tuple[str, str]) -> Iterator[tuple[Any, Any]]:
    pairs = itertools.zip_longest(iterable(first, roles[0]), iterable(second, roles[1]), fillvalue=_ENDED)
    for count, pair in enumerate(pairs):
        if pair[0] is _ENDED or pair[1] is _ENDED:
            shorter, longer = roles if pair[0] is _ENDED else roles[::-1]
            raise ShapeError(f"{shorter} ended after {count} member(s), but {longer} has more")
        yield pair


def run_in_turn(
    dispatcher: Dispatcher,
    members: Iterable[Sequence[Any]],
    out: Iterable[Any] | None,
    alpha: Any,
    beta: Any,
    stream: Any,
    streams: int | None,
) -> list[Any]:
    """Each member is started before the next is asked for."""
    check_streams(streams)
    scaling_of(alpha, beta, out is not None)
    if is_watched():
        refuse_recording()
    calls = zip(members, itertools.repeat(None)) if out is None else side_by_side(members, out, ("the batch", "out"))
    return [dispatcher.call(member, own_out, alpha, beta, stream) for member, own_out in calls]
