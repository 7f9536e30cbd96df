"""The operations that move elements and compute none. Each takes the call, and then the library's arguments."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...core import dtypes
from ...core.functions.graph import View
from ...core.functions.windows import Window
from .stand_in import StandIn
from .storage import Side, merges_axes
from .trace import Call, Trace


def viewed(call: Call, x: Any, *arguments: Any, **options: Any) -> Any:
    """Any function that gives views. The library runs it on an array that has strides and no memory."""
    x, library = call.trace.array(x), call.trace.library
    others = [library.hollow(own._window) if issubclass(type(own), StandIn) else own for own in arguments]
    found = call.function(library.hollow(x._window), *others, **call.options)

    def wrapped(hollow: Any) -> StandIn:
        window, is_writable = library.window_of(hollow)
        is_scalar = x._is_scalar and not window.shape
        return x._changed(window=window, is_writable=x._is_writable and is_writable, is_scalar=is_scalar)

    return type(found)(map(wrapped, found)) if type(found) in (tuple, list) else wrapped(found)


def same(call: Call, x: StandIn) -> StandIn:
    return x


def copied(trace: Trace, x: Any, dtype: str | None = None, order: str | None = "K") -> StandIn:
    x = trace.array(x)
    is_in_c_order = order == "C" or (order != "F" and x._is_in_c_order)
    return trace.fresh(trace.cast(x._read(), dtype or x._dtype), is_in_c_order, is_array=not x._is_scalar)


def linked(trace: Trace, x: StandIn, shape: Sequence[int], window: Window | None) -> StandIn:
    """A view with this window, or with None a copy. The choice between the two depends on how x lies in memory."""
    view, sharing = x._read(), x._side.sharing
    sharing.is_certain &= x._storage.is_laid_out and not x._part
    if window:
        made = x._changed(window=window)
    else:
        made = trace.fresh(trace.graph.seen(Window.dense(shape), view), is_array=True)
    return made._changed(side=Side(sharing, sharing.writes), is_scalar=False)


def contiguous(trace: Trace, x: StandIn) -> StandIn:
    return linked(trace, x, x._window.shape, x._window if x._window.is_in_c_order() else None)


def reshaped(trace: Trace, x: StandIn, shape: Sequence[int]) -> StandIn:
    shape = tuple(shape)
    if 0 in shape or not merges_axes(x._window.shape, shape):
        window = Window.dense(shape) if 0 in shape else x._window.reshaped(shape)
        return x._changed(window=window, is_scalar=x._is_scalar and not shape)
    return linked(trace, x, shape, x._window.reshaped(shape))


def reshape(call: Call, x: Any, *arguments: Any, **options: Any) -> StandIn:
    """Any function that gives the same elements in another shape."""
    x, library = call.trace.array(x), call.trace.library
    if any(isinstance(own, str | type) or type(own).__name__.lower().endswith("dtype") for own in arguments):
        call.refuse("with an order or a type by position")
    if options.get("order", "C") not in ("C", "F") or options.get("copy") is not None:
        call.refuse("with these options")
    others = [library.hollow(own._window) if issubclass(type(own), StandIn) else own for own in arguments]
    in_c_order = {key: own for key, own in call.options.items() if key != "order"}
    shape = tuple(call.function(library.hollow(Window.dense(x._window.shape)), *others, **in_c_order).shape)
    if options.get("order") == "F":
        return _reversed(reshaped(call.trace, _reversed(x), shape[::-1]))
    return reshaped(call.trace, contiguous(call.trace, x) if call.name == "ravel" else x, shape)


def _reversed(x: StandIn) -> StandIn:
    return x._changed(window=x._window.permuted(range(x.ndim)[::-1]))


def part(call: Call, x: Any) -> StandIn:
    """`real` or `imag`."""
    trace, x = call.trace, call.trace.array(x)
    dtype = call.dtype()
    if not dtypes.is_complex(x._dtype):
        return x if call.name == "real" else filled(trace, x._window.shape, 0, dtype)._changed(is_writable=False)
    if x._part:  # Of a conjugate that PyTorch has yet to carry out. Its sign is lost in a view of a view.
        x._side.sharing.is_certain = False
        x = linked(trace, x, x._window.shape, None)
    return x._changed(part=call.name, dtype=dtype)


def filled(trace: Trace, shape: Sequence[int], value: Any, dtype: str, is_in_c_order: bool = True) -> StandIn:
    return trace.fresh(trace.view_of(value, dtype).broadcast_to(shape), is_in_c_order, is_array=True)


def filled_like(call: Call, x: Any, *arguments: Any, shape: Any = None, order: str = "K", **options: Any) -> StandIn:
    """`zeros_like` and its kind. What the library would leave empty is zero."""
    x = call.trace.array(x)
    given: Any = arguments[0] if arguments else options.get("fill_value")
    value: Any = given if call.name == "full_like" else int(call.name == "ones_like")
    call.trace.library.check_device(options.get("device"))
    call = call._replace(options={key: own for key, own in call.options.items() if key not in ("shape", "device")})
    shape = x._window.shape if shape is None else tuple(np.atleast_1d(shape).tolist())
    if issubclass(type(value), StandIn) and value.ndim:
        call.refuse("with an array of values")
    return filled(call.trace, shape, value, call.dtype(), order == "C" or (order != "F" and x._is_in_c_order))


def fill(call: Call, x: StandIn, value: Any = 0) -> None:
    call.trace.assign(x, value)


def _joined(trace: Trace, views: Sequence[View], axis: int) -> View:
    shape = list(views[0].shape)
    if len({(len(view.shape), view.shape[:axis], view.shape[axis + 1 :]) for view in views}) > 1:
        raise ValueError(f"arrays of shapes {[view.shape for view in views]!r:.200} cannot be joined along axis {axis}")
    shape[axis] = sum(view.shape[axis] for view in views)
    strides, pieces, start = Window.dense(shape).strides, [], 0
    for view in views:
        pieces += [(Window.of(view.shape, strides, start * strides[axis]), view)] * bool(view.window.size)
        start += view.shape[axis]
    nothing = trace.graph.number(0, views[0].dtype, shape)
    return trace.graph.patch(nothing, pieces) if len(pieces) > 1 else pieces[0][1] if pieces else nothing


def join(call: Call, arrays: Sequence[Any], axis: Any = 0, *, dtype: Any = None, casting: str = "") -> StandIn:
    """`stack`, `concatenate`, `hstack` or `vstack`."""
    trace, name = call.trace, call.name
    arrays = list(map(trace.array, arrays))
    result_type = call._replace(arguments=(arrays, *call.arguments[1:])).dtype()
    views = [trace.cast(x._read(), result_type) for x in arrays]
    shapes = [view.shape for view in views]
    if name == "stack":
        axis = normalize_axis_index(axis, len(shapes[0]) + 1)
        shapes = [(*shape[:axis], 1, *shape[axis:]) for shape in shapes]
    elif name in ("hstack", "vstack"):
        shapes = [(1,) * (1 + (name == "vstack") - len(shape)) + shape for shape in shapes]
        axis = int(name == "hstack" and len(shapes[0]) > 1)
    elif axis is None:
        axis, shapes = 0, [(math.prod(shape),) for shape in shapes]
    views = [trace.graph.seen(Window.dense(shape), view) for shape, view in zip(shapes, views)]
    joined = _joined(trace, views, normalize_axis_index(axis, len(shapes[0])))
    return trace.fresh(joined, all(x._is_in_c_order for x in arrays))


def _range_of(view: View, axis: int, start: int, stop: int) -> View:
    shape, strides, offset = view.window
    shape = *shape[:axis], stop - start, *shape[axis + 1 :]
    return View(view.source, Window.of(shape, strides, offset + start * strides[axis]))


def roll(call: Call, x: Any, shift: Any, axis: Any = None) -> StandIn:
    trace, x = call.trace, call.trace.array(x)
    view, shape = x._read(), x._window.shape
    if axis is None:
        view, axis = trace.graph.seen(Window.dense([view.window.size]), view), 0
    for count, own_axis in np.broadcast(shift, axis) if view.window.size else ():
        own_axis = normalize_axis_index(own_axis, len(view.shape))
        extent = view.shape[own_axis]
        cut = extent - operator.index(count) % extent
        view = _joined(trace, [_range_of(view, own_axis, cut, extent), _range_of(view, own_axis, 0, cut)], own_axis)
    return trace.fresh(trace.graph.seen(Window.dense(shape), view), x._is_in_c_order, is_array=True)


def diagonal_of(x: StandIn, offset: int = 0, axis1: int = 0, axis2: int = 1) -> StandIn:
    library = x._trace.library
    window, _ = library.window_of(library.hollow(x._window).diagonal(offset, axis1, axis2))
    return x._changed(window=window)


def diag(call: Call, x: Any, k: int = 0) -> StandIn:
    trace, x, dtype = call.trace, call.trace.array(x), call.dtype()
    if x.ndim == 2:
        diagonal = diagonal_of(x, k)
        return diagonal._changed(is_writable=False) if trace.library.has_scalars else copied(trace, diagonal)
    square = filled(trace, [len(x) + abs(k)] * 2, 0, dtype)
    trace.assign(diagonal_of(square, k), x)
    return square
