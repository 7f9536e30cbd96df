"""A function's statements. Each computes one value that never changes, from views of earlier values."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import dtypes
from ..errors import UnsupportedError
from .windows import Window

# The elementwise operations, with how many views each reads.
ELEMENTWISE = dict.fromkeys(("cast", "conj", "real", "imag", "abs", "sqrt", "exp"), 1)
ELEMENTWISE |= dict.fromkeys(("divide", "power", "complex"), 2)
# The operations that read nothing.
LEAVES = "input", "constant", "scalar", "number"


@dataclass(eq=False, slots=True, repr=False)
class Statement:
    """Besides the elementwise operations, there are these. The views of all but the last two have the same shape.

    input, constant  the array at position `detail` of a call. A constant is held by the plan
    scalar           a call's real number at position `detail`
    number           `detail` itself
    sum              the views times the coefficients in `detail`, added from left to right
    product          the views multiplied, and summed over the axes that follow those of `shape`
    copy             its view. It stands where no strides can say what a reshape shows
    own plan         a contraction with indices or blocks, which `detail` describes
    patch            its first view, with the others put in at the windows in `detail`
    """

    op: str
    shape: tuple[int, ...]
    dtype: str
    views: tuple["View", ...]
    detail: Any
    serial: int  # it is higher than that of any statement that this one reads
    where: str  # the user's file and line
    is_constant: bool  # it is the same in every call

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.ITEMSIZE[self.dtype]

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape, and then the extents that a product sums over."""
        return self.views[0].shape if self.views else self.shape

    @property
    def is_contraction(self) -> bool:
        return self.op in ("product", "dense") and len(self.extents) > len(self.shape)

    @property
    def whole(self) -> "View":
        return View(self, Window.dense(self.shape))


class View(NamedTuple):
    """The window counts a statement's elements in C order, however they come to lie in memory."""

    source: Statement
    window: Window

    @property
    def shape(self) -> tuple[int, ...]:
        return self.window.shape

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @property
    def is_whole(self) -> bool:
        return self.window.covers(self.source.size)

    def permuted(self, axes: Sequence[int]) -> "View":
        return View(self.source, self.window.permuted(axes))

    def broadcast_to(self, shape: Sequence[int]) -> "View":
        return View(self.source, self.window.broadcast_to(shape))


class Function(NamedTuple):
    results: tuple[View, ...]
    updates: tuple[tuple[int, View], ...]  # for each input that is written: its position, and what it holds at the end
    peak_bytes: int  # the most that its own arrays take at once when it runs eagerly

    @property
    def roots(self) -> list[View]:
        return [*self.results, *(view for _, view in self.updates)]

    def with_roots(self, roots: Sequence[View]) -> "Function":
        count = len(self.results)
        updates = tuple((position, view) for (position, _), view in zip(self.updates, roots[count:]))
        return self._replace(results=tuple(roots[:count]), updates=updates)


def in_order(roots: Iterable[View], known: Container[Statement] = ()) -> list[Statement]:
    """The statements that the roots need, each after those that it reads. What `known` ones read is not needed."""
    found, waiting = set(), [view.source for view in roots]
    while waiting:
        if (statement := waiting.pop()) not in found:
            found.add(statement)
            waiting += [view.source for view in statement.views if statement not in known]
    return sorted(found, key=lambda statement: statement.serial)


def count_uses(statements: Iterable[Statement], roots: Iterable[View]) -> Counter[Statement]:
    return Counter(view.source for views in (roots, *(s.views for s in statements)) for view in views)


class Graph:
    """It makes statements, and gives equal work the same statement whatever the order of its axes."""

    def __init__(self, most_statements: float = math.inf) -> None:
        self.where, self._most = "", most_statements
        self._statements: dict[Any, Statement] = {}

    def __len__(self) -> int:
        return len(self._statements)

    def statement(self, op: str, shape: Sequence[int], dtype: str, views: Sequence[View], detail: Any = None) -> View:
        """Just as it is given."""
        # Numbers are compared as text, which tells 0.0 from -0.0.
        key = op, tuple(shape), dtype, tuple(views), repr(detail) if op in ("number", "sum") else detail
        if key not in self._statements:
            if len(self) >= self._most:
                raise UnsupportedError(f"{self.where}: the function is past the limit of {self._most:,} statements")
            is_constant = op not in ("input", "scalar") and all(view.source.is_constant for view in views)
            self._statements[key] = Statement(*key[:4], detail, len(self), self.where, is_constant)
        return self._statements[key].whole

    def number(self, value: complex, dtype: str, shape: Sequence[int] = ()) -> View:
        return self.statement("number", (), dtype, (), value).broadcast_to(shape)

    def seen(self, window: Window, view: View) -> View:
        """What a window shows of the elements that a view shows."""
        if 0 in window.shape:
            return self.number(0, view.dtype, window.shape)
        if composed := window.through(view.window):
            return View(view.source, composed)
        return View(self.statement("copy", view.shape, view.dtype, [view]).source, window)

    def elementwise(self, op: str, views: Sequence[View], dtype: str, detail: Any = None) -> View:
        if op == "cast" and views[0].dtype == dtype:
            return views[0]
        return self._in_one_order(op, views, len(views[0].shape), dtype, detail)

    def sum(self, terms: Sequence[tuple[complex, View]]) -> View:
        coefficients, views = zip(*terms)
        if coefficients == (1,):
            return views[0]
        return self.elementwise("sum", views, views[0].dtype, coefficients)

    def product(self, views: Sequence[View], rank: int) -> View:
        """The first `rank` axes are kept."""
        extents, dtype = views[0].shape, views[0].dtype
        if 0 in extents:
            return self.number(0, dtype, extents[:rank])
        idle = [axis for axis in range(rank, len(extents)) if not any(view.window.strides[axis] for view in views)]
        repeats = math.prod(extents[axis] for axis in idle)
        if len(views) == 1 and len(idle) == len(extents) - rank:
            total = View(views[0].source, views[0].window.permuted(range(rank)))
        else:
            total = self._in_one_order("product", sorted(views, key=lambda v: _rank_of(v, rank)), rank, dtype, None)
        if repeats == 1 or dtype == "bool":
            return total
        wide = dtypes.arithmetic(dtype)
        count = self.number(dtypes.scalar_for(repeats, wide, "a count"), wide, total.shape)
        return self.elementwise("cast", [self.product([self.elementwise("cast", [total], wide), count], rank)], dtype)

    def patch(self, base: View, pieces: Sequence[tuple[Window, View]]) -> View:
        windows, views = zip(*pieces)
        return self.statement("patch", base.shape, base.dtype, [base, *views], windows)

    def like(self, statement: Statement, views: Sequence[View]) -> View:
        """The same statement, of other views."""
        op = statement.op
        if op == "copy":
            return views[0]
        if op == "product":
            return self.product(views, len(statement.shape))
        if op == "sum" or op in ELEMENTWISE:
            return self.elementwise(op, views, statement.dtype, statement.detail)
        return self.statement(op, statement.shape, statement.dtype, views, statement.detail)

    def _in_one_order(self, op: str, views: Sequence[View], rank: int, dtype: str, detail: Any) -> View:
        """Order the axes by the views' strides, and leave out those along which no view moves."""
        extents = views[0].shape
        if 0 in extents:
            return self.number(0, dtype, extents[:rank])
        leaders = sorted([view.window for view in views], key=lambda window: -window.footprint)
        moving = [axis for axis in range(len(extents)) if any(window.strides[axis] for window in leaders)]
        moving.sort(key=lambda axis: (axis >= rank, [-abs(window.strides[axis]) for window in leaders]))
        kept = [axis for axis in moving if axis < rank]
        ordered = [View(source, window.permuted(moving)) for source, window in views]
        source, window = self.statement(op, [extents[axis] for axis in kept], dtype, ordered, detail)
        return View(source, window.spread(kept, extents[:rank]))


def _rank_of(view: View, rank: int) -> tuple[Any, ...]:
    """A key by which to order a product's factors, which the order of the axes does not change."""
    source, (_, strides, offset) = view
    return source.serial, offset, sorted(filter(None, strides[:rank])), sorted(filter(None, strides[rank:]))
