"""Reading and writing through square brackets."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...core.functions.windows import Window
from .own_plans import gathered
from .stand_in import StandIn
from .trace import Call, Trace, is_traced
from .views import copied


def _is_basic(item: Any) -> bool:
    is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool) and not is_traced(item)
    return is_integer or item is None or item is ... or type(item) is slice


def _basic(trace: Trace, x: StandIn, items: tuple[Any, ...]) -> StandIn:
    has_ellipsis = any(item is ... for item in items)
    window, _ = trace.library.window_of(trace.library.hollow(x._window)[items if has_ellipsis else (*items, ...)])
    return x._changed(window=window, is_scalar=False)


def _evenly_spaced(trace: Trace, x: StandIn, items: tuple[Any, ...]) -> StandIn | None:
    """A view for fixed lists of positions in the first axes that advance in equal steps, as those of a diagonal do."""
    if len(items) > x.ndim or any(is_traced(item) or _is_basic(item) for item in items):
        return None
    lists = [np.asarray(item.tolist() if hasattr(item, "tolist") else item) for item in items]
    (shape, strides, offset), count = x._window, len(items)
    if any(own.dtype.kind not in "iu" or own.shape != lists[0].shape or own.ndim != 1 or not own.size for own in lists):
        return None
    if any(own.min() < 0 or own.max() >= extent for own, extent in zip(lists, shape)):
        return None
    places: Any = sum(own.astype(np.int64) * stride for own, stride in zip(lists, strides))
    steps = set(np.diff(places).tolist()) or {1}
    if len(steps) > 1 or 0 in steps:
        return None
    window = Window.of((lists[0].size, *shape[count:]), (*steps, *strides[count:]), offset + int(places[0]))
    return x._changed(window=window)


def _gathered(call: Call, x: StandIn, items: tuple[Any, ...]) -> StandIn:
    """For arrays of positions that stand side by side, among slices."""
    places = [n for n, item in enumerate(items) if not _is_basic(item)]
    is_sliced = all(item is None or item is ... or type(item) is slice for item in items if _is_basic(item))
    if not is_sliced or places[-1] - places[0] >= len(places) or any(type(items[n]) is bool for n in places):
        call.refuse("with arrays of positions that stand apart, or beside single positions")
    x = _basic(call.trace, x, tuple(slice(None) if n in places else item for n, item in enumerate(items)))
    is_from_the_end = any(item is ... for item in items[: places[0]])
    return gathered(call, x, places[0] + is_from_the_end * (x.ndim - len(items)), [items[n] for n in places])


def take(call: Call, x: Any, positions: Any, axis: Any) -> StandIn:
    x = call.trace.array(x)
    before = [slice(None)] * normalize_axis_index(axis, x.ndim)
    return copied(call.trace, getitem(call, x, (*before, positions)))


def _items(call: Call, index: Any) -> tuple[Any, ...]:
    return tuple(map(call.trace.library.index_item, index if type(index) is tuple else (index,)))


def getitem(call: Call, x: Any, index: Any) -> StandIn:
    trace, x, items = call.trace, call.trace.array(x), _items(call, index)
    if not all(map(_is_basic, items)):
        spaced = _evenly_spaced(trace, x, items)
        return _gathered(call, x, items) if spaced is None else copied(trace, spaced)
    found = _basic(trace, x, items)
    is_element = trace.library.has_scalars and not found.ndim and not any(item is ... for item in items)
    return trace.fresh(found._read()) if is_element else found


def setitem(call: Call, x: Any, index: Any, value: Any) -> None:
    trace, items = call.trace, _items(call, index)
    x = x if is_traced(x) else trace.library.adopted(x)
    target = _basic(trace, x, items) if all(map(_is_basic, items)) else _evenly_spaced(trace, x, items)
    trace.assign(call.refuse("with an array of positions") if target is None else target, value)
