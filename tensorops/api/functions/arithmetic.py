"""The operations that compute. Each takes the call, and then the library's arguments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...builder.specification import arithmetic_type
from ...core import dtypes, notation
from ...core.errors import DTypeError, ShapeError
from ...core.functions.graph import Graph, View
from ...core.functions.windows import Window
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.semirings import ORDINARY
from ...planner.request import scalar_type
from ..numpy_like import _check_matmul, _matmul_subscripts, _tensordot_modes
from .stand_in import Number, StandIn
from .trace import Call, Trace, is_traced
from .views import copied, diagonal_of

# Higher powers of floats are not written as products, whose rounding errors add up.
_HIGHEST_POWER = 16


def _literal(view: View) -> Any:
    return view.source.detail if view.source.op == "number" else None


def _multiply(graph: Graph, a: View, b: View) -> View:
    for number, other in ((b, a), (a, b)):
        if _literal(number) is not None and dtypes.KIND[a.dtype] in "fc":
            return graph.sum([(_literal(number), other)])
    return graph.product([a, b], len(a.shape))


def _divide(graph: Graph, a: View, b: View) -> View:
    divisor = _literal(b)
    if divisor and not divisor.imag and abs(math.frexp(divisor.real)[0]) == 0.5 and 2**-64 < abs(divisor) < 2**64:
        return graph.sum([(1 / divisor, a)])
    return graph.elementwise("divide", [a, b], a.dtype)


def _power(trace: Trace, a: View, b: View) -> View:
    graph, exponent, is_inexact = trace.graph, _literal(b), dtypes.KIND[a.dtype] in "fc"
    if exponent == 0.5:
        return graph.elementwise("sqrt", [a], a.dtype)
    is_whole = exponent is not None and not exponent.imag and exponent.real % 1 == 0
    if is_inexact and not (is_whole and abs(exponent) <= _HIGHEST_POWER):
        return graph.elementwise("power", [a, b], a.dtype)
    if not is_whole or (exponent.real < 0 and not is_inexact):
        trace.refuse("a power of integers with an exponent that is not a fixed number from 0 up")
    one, total = trace.view_of(1, a.dtype).broadcast_to(a.shape), None
    for bit in f"{abs(int(exponent.real)):b}".lstrip("0"):
        total = a if total is None else _multiply(graph, total, total)
        total = _multiply(graph, total, a) if bit == "1" and total is not a else total
    return _divide(graph, one, total or one) if exponent.real < 0 else total or one


def _applied(trace: Trace, op: str, views: Sequence[View]) -> View:
    graph, first = trace.graph, views[0]
    if op in ("add", "subtract", "negative", "positive"):
        signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "positive": (1,)}[op]
        return graph.sum(list(zip(signs, views)))
    if op in ("multiply", "square"):
        return _multiply(graph, first, views[-1])
    if op in ("divide", "reciprocal"):
        dividend = first if op == "divide" else trace.view_of(1, first.dtype).broadcast_to(first.shape)
        return _divide(graph, dividend, views[-1])
    if op == "power":
        return _power(trace, *views)
    if op == "conj" and not dtypes.is_complex(first.dtype):
        return first
    return graph.elementwise(op, views, _real_type(first.dtype) if op == "abs" else first.dtype)


def _real_type(dtype: str) -> str:
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def computed(trace: Trace, op: str, operands: Sequence[Any], dtype: str) -> StandIn:
    """An elementwise operation in this type. As in the libraries, 16-bit floats are widened for it."""
    wide, views = dtypes.arithmetic(dtype), []
    operands = [own if type(own) in (bool, int, float, complex, Number) else trace.array(own) for own in operands]
    for operand in operands:
        stays_wide = not trace.library.rounds_numbers and not getattr(operand, "ndim", 0)
        views.append(trace.cast(trace.view_of(operand, wide if stays_wide else dtype), wide))
    shape = np.broadcast_shapes(*(view.shape for view in views))
    result = _applied(trace, op, [view.broadcast_to(shape) for view in views])
    is_in_c_order = all(getattr(operand, "_is_in_c_order", True) for operand in operands)
    return trace.fresh(trace.cast(result, dtype) if wide != dtype else result, is_in_c_order)


def elementwise(call: Call, *operands: Any, dtype: Any = None, casting: str = "") -> StandIn:
    """The type is that of the library's result, but for a result that goes to an `out`."""
    trace, op = call.trace, call.trace.library.operation_names.get(call.name, call.name)
    call.probe()
    result_type = trace.checked_type(trace.library.elementwise_type(op, operands, dtype))
    if op == "abs":
        result_type = dtypes.promote([result_type, trace.array(operands[0])._dtype])
    if op == "reciprocal" and dtypes.KIND[result_type] not in "fc":
        call.refuse("of integers")
    return computed(trace, op, operands, result_type)


def contraction(
    trace: Trace, subscripts: Subscripts, operands: Sequence[Any], dtype: str, conj: Sequence[int] = ()
) -> View:
    views = [trace.view_of(operand, trace.checked_type(dtype)) for operand in operands]
    views = [_applied(trace, "conj", [view]) if n in conj else view for n, view in enumerate(views)]
    terms, output = notation.parse(subscripts, [view.shape for view in views])
    extents = notation.extents_of(terms, [view.shape for view in views])
    number = {mode: n for n, mode in enumerate(dict.fromkeys([*output, *extents]))}
    space = [extents[mode] for mode in number]
    spread = [
        View(view.source, view.window.spread([number[m] for m in term], space)) for view, term in zip(views, terms)
    ]
    return trace.graph.product(spread, len(output))


def type_of_own(call: Call, arrays: Sequence[StandIn], options: Options, out: Any) -> str:
    """For a call of our own. The options that only steer the planner give way to those of the function's plan."""
    if options.semiring != ORDINARY or options.strip_exponent:
        call.refuse("with a semiring or strip_exponent")
    out_type = None if out is None else dtypes.name_of(out.dtype)
    return call.trace.checked_type(
        arithmetic_type([x._dtype for x in arrays], out_type, options.dtype, options.casting)
    )


def scaled(call: Call, result: StandIn, out: Any, alpha: Any, beta: Any, stream: Any) -> StandIn:
    """Give alpha * result + beta * out."""
    trace, dtype = call.trace, result._dtype if out is None else dtypes.name_of(out.dtype)
    wide, is_in_c_order = scalar_type(result._dtype, dtype), result._is_in_c_order
    if stream is not None or is_traced(beta) or hasattr(beta, "shape") or (beta and out is None):
        call.refuse("with a stream, or with a beta that is no Python number or that has no out")
    if out is not None and tuple(out.shape) != result._window.shape:
        raise ShapeError(f"out has shape {tuple(out.shape)} but the result has {result._window.shape}")
    if is_traced(alpha) or hasattr(alpha, "shape"):
        if (alpha := trace.array(alpha)).ndim or not dtypes.can_cast(alpha._dtype, wide, "same_kind"):
            raise DTypeError(f"alpha must be a number that fits a result of type {wide}, not {alpha}")
        result = computed(trace, "multiply", [result, alpha], wide)
    elif alpha != 1:
        result = computed(trace, "multiply", [result, dtypes.scalar_for(alpha, wide, "alpha")], wide)
    if beta:
        old = computed(trace, "multiply", [out, dtypes.scalar_for(beta, wide, "beta")], wide)
        result = computed(trace, "add", [old, result], wide)
    return trace.fresh(trace.cast(result._read(), dtype), is_in_c_order)


def own_contraction(
    call: Call, subscripts: Subscripts, operands: Sequence[Any], options: Options, out: Any, *scalars: Any
) -> StandIn:
    trace, arrays = call.trace, list(map(call.trace.array, operands))
    view = contraction(trace, subscripts, arrays, type_of_own(call, arrays, options, out), options.conj)
    return scaled(call, trace.fresh(view, options.order == "C"), out, *scalars)


def own_plan(call: Call, form: Any, operands: Sequence[Any], out: Any, *scalars: Any) -> StandIn:
    if form is None:
        call.refuse("of an operation that is no contraction")
    subscripts, options, tensors, restoring = form
    given = [(x._window.shape, x._dtype) for x in map(call.trace.array, operands)]
    if given != list(tensors[:-1]):
        raise ShapeError(f"the plan was made for {list(tensors[:-1])!r:.200}, not for {given!r:.200}")
    subscripts = subscripts[0], tuple(subscripts[1][axis] for axis in restoring or range(len(subscripts[1])))
    options = Options(*options)._replace(order="any" if restoring else Options(*options).order)
    result = own_contraction(call, subscripts, operands, options, out, *scalars)
    return result if out is not None or result._dtype == tensors[-1][1] else copied(call.trace, result, tensors[-1][1])


def einsum_view(x: StandIn, subscripts: Subscripts) -> StandIn | None:
    """What einsum gives for one operand if it sums nothing."""
    (term,), output = notation.parse(subscripts, [x._window.shape])
    if set(term) != set(output):
        return None
    extents = notation.extents_of([term], [x._window.shape])
    return x._changed(window=x._window.spread(list(map(output.index, term)), [extents[mode] for mode in output]))


def _product(call: Call, subscripts: Subscripts, *operands: Any, conj: Sequence[int] = ()) -> StandIn:
    trace = call.trace
    dtype = trace.library.product_type(call, [trace.array(operand) for operand in operands])
    return trace.fresh(contraction(trace, subscripts, operands, dtype, conj), is_array=call.name == "tensordot")


def _shapes(call: Call, *operands: Any) -> list[tuple[int, ...]]:
    return [call.trace.array(operand)._window.shape for operand in operands]


def matmul(call: Call, a: Any, b: Any) -> StandIn:
    first, second = _shapes(call, a, b)
    _check_matmul(first, second)
    result = _product(call, _matmul_subscripts(len(first), len(second)), a, b)
    result._storage.is_laid_out = len(first) < 3 and len(second) < 3
    return result


def tensordot(call: Call, a: Any, b: Any, axes: Any = 2) -> StandIn:
    first, second = _shapes(call, a, b)
    left, right, subscripts = _tensordot_modes(axes, len(first), len(second))
    if [first[axis] for axis in left] != [second[axis] for axis in right]:
        raise ValueError(f"{call.name} cannot sum axes {left} of shape {first} with axes {right} of shape {second}")
    return _product(call, subscripts, a, b)


def dot(call: Call, a: Any, b: Any) -> StandIn:
    """`dot` or `inner`."""
    first, second = _shapes(call, a, b)
    return tensordot(call, a, b, (-1, -1 if call.name == "inner" else -min(2, len(second))) if first and second else 0)


def _flattened(trace: Trace, x: Any) -> StandIn:
    view = trace.array(x)._read()
    return trace.fresh(trace.graph.seen(Window.dense([view.window.size]), view))


def outer(call: Call, a: Any, b: Any) -> StandIn:
    """`outer` or `vdot`."""
    a, b = _flattened(call.trace, a), _flattened(call.trace, b)
    if call.name == "vdot" and len(a) != len(b):
        raise ValueError(f"vdot cannot multiply {len(a)} elements with {len(b)}")
    return _product(call, "i,i->", a, b, conj=[0]) if call.name == "vdot" else _product(call, "i,j->ij", a, b)


def kron(call: Call, a: Any, b: Any) -> StandIn:
    trace, a, b = call.trace, call.trace.array(a), call.trace.array(b)
    rank = max(a.ndim, b.ndim)
    first, second = ((1,) * (rank - x.ndim) + x._window.shape for x in (a, b))
    axes = tuple(range(2 * rank))
    terms = axes[2 * (rank - a.ndim) :: 2], axes[2 * (rank - b.ndim) + 1 :: 2]
    output = tuple(sorted(terms[0] + terms[1]))
    view = contraction(trace, (terms, output), [a, b], call.dtype())
    return trace.fresh(trace.graph.seen(Window.dense([m * n for m, n in zip(first, second)]), view), False)


def summed(trace: Trace, x: StandIn, axis: Any, keepdims: bool, dtype: str) -> StandIn:
    shape = x._window.shape
    axes = range(x.ndim) if axis is None or not shape else normalize_axis_tuple(axis, x.ndim)
    view = contraction(trace, ((tuple(range(x.ndim)),), tuple(n for n in range(x.ndim) if n not in axes)), [x], dtype)
    if keepdims:
        view = trace.graph.seen(Window.dense([1 if n in axes else extent for n, extent in enumerate(shape)]), view)
    return trace.fresh(view, x._is_in_c_order)


def total(call: Call, x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> StandIn:
    """`sum` or `mean`."""
    trace, x, dtype = call.trace, call.trace.array(x), call.dtype()
    if call.name == "sum":
        return summed(trace, x, axis, keepdims, dtype)
    if dtypes.KIND[dtype] not in "fc":
        call.refuse("in integers")
    sums = summed(trace, x, axis, keepdims, dtypes.arithmetic(dtype))
    means = computed(trace, "divide", [sums, x._window.size // max(1, sums._window.size)], sums._dtype)
    return trace.fresh(trace.cast(means._read(), dtype), x._is_in_c_order)


def trace_of(call: Call, x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> StandIn:
    return summed(call.trace, diagonal_of(call.trace.array(x), offset, axis1, axis2), -1, False, call.dtype())


def norm(call: Call, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> StandIn:
    """The norms that are sums: a vector's of order 1 or 2, and Frobenius's."""
    trace, x, dtype = call.trace, call.trace.array(x), call.dtype()
    is_of_vectors = call.name != "linalg.norm" or (x.ndim if axis is None else np.size(axis)) == 1
    if type(ord) is Number or not (ord in (None, "fro") or (ord in (1, 2) and is_of_vectors)):
        call.refuse(f"of order {ord!r}")
    wide, view = dtypes.arithmetic(dtype), x._read()
    if ord == 1:
        sizes = computed(trace, "abs", [x], dtypes.promote([wide, x._dtype]))
        return trace.fresh(trace.cast(summed(trace, sizes, axis, keepdims, wide)._read(), dtype), x._is_in_c_order)
    if dtypes.is_complex(x._dtype):
        parts = [trace.graph.elementwise(op, [view], wide) for op in ("real", "imag")]
    else:
        parts = [trace.cast(view, wide)]
    squares = trace.fresh(trace.graph.sum([(1, _multiply(trace.graph, own, own)) for own in parts]))
    root = _applied(trace, "sqrt", [summed(trace, squares, axis, keepdims, wide)._read()])
    return trace.fresh(trace.cast(root, dtype), x._is_in_c_order)
