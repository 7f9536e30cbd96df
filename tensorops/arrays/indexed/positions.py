"""Positions that are known to lie within an axis, and the tables that are made from them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from ... import caches
from ...core import dtypes
from ...core.errors import ArrayError, DTypeError, PositionError, UnsupportedError
from ...core.indexed.expression import Lookup, Term, distinct
from ...core.indexed.nest import MOST_ENTRIES, MOST_KNOWN_POSITIONS
from ...cuda import lifetimes, streams
from .. import HOST, read_one, to_host
from .libraries import ON_HOST, OnHost, library_for

# An Index is sorted when it is made, unless its axis is this much longer than itself. It may then only ever gather.
_SPARSEST_SORTED = 16
_MOST_SORTINGS = 8
_serial_numbers = itertools.count()


class Table(NamedTuple):
    """Arrays that a step reads besides its operands."""

    arrays: tuple[Any, ...]
    stream: int | None = None  # on which they were made, and in whose order they are freed
    made: streams.Event | None = None
    longest: int = 0  # if they are a sorting: no segment has more entries


@contextmanager
def reading(tables: Sequence[Table], stream: int | None) -> Iterator[None]:
    """Inside, work on the stream may read the tables. They outlive it, and any graph that it is captured in."""
    is_captured = stream is not None and streams.is_capturing(stream)
    foreign = [table for table in tables if table.stream != stream or is_captured]
    for table in foreign:
        if table.made is not None and stream is not None and not is_captured:
            table.made.hold_back(stream)
    yield
    if foreign and stream is not None:
        lifetimes.hold(foreign, stream)


def _table(library: OnHost, arrays: Sequence[Any], longest: int = 0) -> Table:
    stream = library.stream()
    made = None if stream is None or library.is_capturing() else streams.Event(stream)
    return Table(tuple(map(library.placed, arrays)), stream, made, longest)


def check_integers(dtype: str, subject: str) -> None:
    if dtypes.KIND[dtype] not in "iu":
        raise DTypeError(f"{subject} is {dtype}, but positions must be integers")


def check_bounds(low: int, high: int, size: int, subject: str) -> None:
    if low < 0 or high >= size:
        raise PositionError(f"{subject} has position {low if low < 0 else high}, outside an axis of extent {size}")


def _refuse_capture(library: OnHost, subject: str) -> None:
    if library.is_capturing():
        raise ArrayError(
            f"{subject} cannot be prepared during a graph capture; make an Index from an array on this GPU beforehand"
        )


class Positions:
    """A private copy, so it never changes. Threads may share it: at worst two of them make the same table."""

    def __init__(self, array: Any, size: int, subject: str, is_reused: bool = False) -> None:
        """`subject` names the index in an error. Positions that are reused get at once what would need a wait."""
        if getattr(array, "requires_grad", False):  # It is one of floats, and that is what the error should say.
            array = array.detach()
        adapter, layout, device, _ = read_one(array)[2]
        self.shape, self.size, self._subject = layout.shape, size, subject
        self._number, count = next(_serial_numbers), math.prod(layout.shape)
        if count or not isinstance(array, list | tuple):  # NumPy takes an empty list for floats.
            check_integers(layout.dtype, subject)
        if max(count, size) > MOST_ENTRIES:
            raise UnsupportedError(f"{subject} or its axis is past the limit of {MOST_ENTRIES:,} positions")
        library = library_for(adapter, device)
        # The host must know the values of a small index, and one download then also serves to check them.
        is_small = count <= MOST_KNOWN_POSITIONS
        with library.working():
            _refuse_capture(library, subject)
            checker = ON_HOST if is_small else library
            given = checker.taken(array)
            if count:
                check_bounds(*checker.bounds(given), size, subject)
            self._copies: dict[OnHost, Any] = {checker: checker.narrowed(given)}
            self._tables: dict[OnHost, Table] = {}
            self._sortings: caches.Bounded[Any, Table] = caches.Bounded(_MOST_SORTINGS)
            self.small = self._copies[ON_HOST].tobytes() if is_small else None
            self.home = library if is_reused else checker
            self.table(self.home)
            if is_reused and library.device != HOST and size <= _SPARSEST_SORTED * count:
                self._sortings[library] = self._sort(library, self._copy(library), (size,), measures=True)

    def to_numpy(self) -> np.ndarray:
        """Give the host's copy, which must not be changed."""
        if ON_HOST not in self._copies:
            table = self._tables[self.home]
            if table.made is not None:
                table.made.synchronize()
            self._copies[ON_HOST] = to_host(table.arrays[0])
        return self._copies[ON_HOST]

    def _copy(self, library: OnHost) -> Any:
        if library not in self._copies:
            _refuse_capture(library, self._subject)
            self._copies[library] = library.taken(self.to_numpy())
        return self._copies[library]

    def table(self, library: OnHost) -> Table:
        """Give the positions themselves."""
        if (table := self._tables.get(library)) is None:
            with library.working():
                table = self._tables[library] = _table(library, [self._copy(library)])
        return table

    def _sort(self, library: OnHost, keys: Any, shape: tuple[int, ...], measures: bool = False) -> Table:
        count, size = math.prod(keys.shape), math.prod(shape)
        order, ends = (
            library.sorted(keys.reshape(count), size) if count else (keys.reshape(0), library.arange(size) * 0)
        )
        longest = len(order)
        if measures and len(ends) > 1:
            longest = max(int(ends[0]), int((ends[1:] - ends[:-1]).max()))
        return _table(library, [order, ends.reshape(shape), keys], longest)


class Sorting:
    """An order of the entries of some lookups, by the modes of `key`. Each is picked by one, or lies in one."""

    def __init__(self, lookups: Sequence[Lookup], key: Term) -> None:
        self._lookups, self.key = tuple(lookups), key
        self.ordered = distinct(mode for lookup in lookups for mode in lookup.modes)
        self._is_simple = len(key) == 1 and self.ordered == lookups[0].modes

    def table(self, library: OnHost, indices: Sequence[Positions], extents: Sequence[int]) -> Table:
        """Give the order, the end of each key's segment in that order, and each entry's key.

        `indices` and `extents` are indexed by mode.
        """
        own = [indices[lookup.picked] for lookup in self._lookups]
        keeper, name = own[0], cast(Any, library)
        if not self._is_simple:
            keeper = max(own, key=lambda positions: math.prod(positions.shape))
            name = library, self._lookups, self.key, *[positions._number for positions in own]
        if (table := keeper._sortings.get(name)) is not None:
            return table
        shape = tuple([extents[mode] for mode in self.key])
        if max(math.prod(shape), math.prod([extents[mode] for mode in self.ordered])) > MOST_ENTRIES:
            raise UnsupportedError(f"the output's indexed axes together are past the limit of {MOST_ENTRIES:,} places")
        with library.working():
            sources, stream = [positions.table(library) for positions in own], library.stream()
            copies = [positions._copy(library) for positions in own]
            with reading(sources, stream):
                keys = copies[0] if self._is_simple else self._keys(library, copies, extents)
                table = keeper._sort(library, keys, shape)
            # What a graph makes exists only once it is replayed.
            return table if library.is_capturing() else keeper._sortings.keep(name, table)

    def _keys(self, library: OnHost, copies: Sequence[Any], extents: Sequence[int]) -> Any:
        values = {
            mode: library.arange(extents[mode]).reshape([extents[mode] if own == mode else 1 for own in self.ordered])
            for mode in self.ordered
        }
        for (picked, modes), copy in zip(self._lookups, copies):
            values[picked] = copy[tuple([values[mode] for mode in modes])]
        keys = 0
        for mode in self.key:
            keys = keys * extents[mode] + values[mode]
        return library.narrowed(keys)
