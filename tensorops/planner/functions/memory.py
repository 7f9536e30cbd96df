"""Where a function's statements lie while its tasks are made, and which memory a step may overwrite."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ...core import dtypes
from ...core.functions.graph import Statement, View
from ...core.functions.windows import Window
from ...program.steps import Buffer
from .instructions import Stored
from .outline import for_source

_LAST = 2**62


def unlisted(op: str, shape: Sequence[int], dtype: str, views: Sequence[View] = (), detail: object = None) -> Statement:
    """A statement that only lowering needs."""
    return Statement(op, tuple(shape), dtype, tuple(views), detail, _LAST + bool(views), "", False)


def fresh(layout: Window, dtype: str) -> Stored:
    return Stored(Buffer(nbytes=layout.size * dtypes.ITEMSIZE[dtype]), layout, dtype)


def meet(first: Stored, second: Stored) -> bool:
    (low, high), (start, end) = first.window.reach, second.window.reach
    return first.buffer is second.buffer and low < end and start < high


def fills_buffer(stored: Stored) -> bool:
    size = stored.window.size
    return size * dtypes.ITEMSIZE[stored.dtype] == stored.buffer.nbytes and stored.window.covers(size)


def place_of_source(view: View, place: Stored) -> Stored | None:
    """Given where a view is to lie, tell where its statement is."""
    window = for_source(view, place.window)
    return place._replace(window=window) if window else None


class Memory:
    def __init__(self, given: Mapping[Statement, Stored], readers: Counter[Statement]) -> None:
        """`given` has the leaves that are in memory from the start."""
        self.stored: dict[Statement, Stored] = {}
        self.unread = readers.copy()  # how many steps have yet to read each statement
        self.writable: set[Buffer] = set()  # of the call's arrays
        self._tenants: dict[Buffer, list[Statement]] = defaultdict(list)
        for statement, stored in given.items():
            self.keep(statement, stored)

    def keep(self, statement: Statement, stored: Stored) -> None:
        """Nothing overwrites the memory while the statement has readers."""
        self.stored[statement] = stored
        self._tenants[stored.buffer].append(statement)

    def found(self, view: View) -> Stored | None:
        stored = self.stored.get(view.source)
        window = stored and view.window.through(stored.window)
        return stored._replace(window=window) if stored and window else None

    def as_view(self, stored: Stored, shape: Sequence[int]) -> View:
        self.stored[statement := unlisted("input", shape, stored.dtype)] = stored
        return statement.whole

    def holds_any(self, buffer: Buffer, statements: Iterable[Statement]) -> bool:
        return any(self.stored[own].buffer is buffer for own in statements)

    def is_spent(self, buffer: Buffer, successor: Statement) -> bool:
        """Whether no later step reads the buffer, so that this statement may overwrite it."""
        is_ours = buffer in self.writable or (buffer.position is None and bool(self._tenants[buffer]))
        return is_ours and all(
            not self.unread[own] and own.op != "scalar" and own.is_constant <= successor.is_constant
            for own in self._tenants[buffer]
        )

    def started(self, statement: Statement, others: Iterable[Statement]) -> Stored | None:
        """The memory of the statement's first view, if the statement can change it there while it reads `others`."""
        found = self.found(statement.views[0])
        if not found or not self.is_spent(found.buffer, statement) or found.window.footprint < found.window.size:
            return None
        is_whole = found.buffer in self.writable or fills_buffer(found)
        return found if is_whole and not self.holds_any(found.buffer, others) else None
