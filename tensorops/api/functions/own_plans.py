"""The operations that run through plans of their own: contractions with indices or blocks, and gathers."""

import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...arrays import to_host
from ...core import dtypes, notation
from ...core.blocks import Structure
from ...core.functions.graph import View
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.target import CPU
from ..blocks.contraction import array_of, type_for
from ..blocks.tensor import tensor_of
from ..indexed.contraction import read
from ..indexed.index import Index
from . import arithmetic
from .stand_in import StandIn
from .trace import Call, Trace, is_traced


class OwnContraction(NamedTuple):
    """The detail of an "own plan" statement, whose views are its operands and then its indices."""

    subscripts: Subscripts
    structures: tuple[Structure | None, ...]  # for each operand; None if it is dense
    conj: tuple[int, ...] = ()
    sizes: tuple[tuple[str, int], ...] = ()  # each index's name, and the extent of its axis


def _positions(trace: Trace, index: Any) -> View:
    if is_traced(index):
        return trace.array(index)._read()
    positions = index.to_numpy() if type(index) is Index else to_host(index)
    return trace.constant(positions)


def _indexed(
    trace: Trace,
    subscripts: str,
    operands: Sequence[Any],
    indices: Mapping[str, Any],
    sizes: Any,
    options: Options,
    out: Any,
    dtype: str,
) -> View:
    reading = read(subscripts, operands, indices, sizes, tuple(options), out)
    extents: dict[str, int] = {}
    for name, extent in zip(map(str, reading.contraction.names[: len(reading.indices)]), reading.extents):
        if extents.setdefault(name, extent) != extent:
            trace.refuse(f"index {name!r}, with axes of two extents,", "pass it under two names")
    views = [*(trace.view_of(x, dtype) for x in operands), *(_positions(trace, indices[name]) for name in extents)]
    shape = [reading.extents[mode] for mode in reading.contraction.expression.output]
    detail = OwnContraction(subscripts, (None,) * len(operands), tuple(options.conj), tuple(extents.items()))
    return (
        trace.graph.statement("own plan", shape, dtype, views, detail)
        if 0 not in shape
        else trace.graph.number(0, dtype, shape)
    )


def with_indices(
    call: Call,
    subscripts: str,
    operands: Sequence[Any],
    indices: Any,
    sizes: Any,
    options: Options,
    out: Any,
    *scalars: Any,
) -> StandIn:
    arrays = list(map(call.trace.array, operands))
    dtype = arithmetic.type_of_own(call, arrays, options, out)
    view = _indexed(call.trace, subscripts, arrays, indices, sizes, options, out, dtype)
    return arithmetic.scaled(call, call.trace.fresh(view, options.order == "C"), out, *scalars)


def with_blocks(call: Call, caller: Any, operands: Sequence[Any], out: Any, *scalars: Any) -> Any:
    """`caller` is api/blocks/contraction.py's for these structures."""
    trace, contraction, result = call.trace, caller.contraction, caller.dispatcher.tree(CPU).result
    if out is not None:
        call.refuse("into an out")
    arrays = [trace.array(array_of(operand)) for operand in operands]
    dtype = type_for([x._dtype for x in arrays], None, caller.options)
    structures = tuple(form if isinstance(form, Structure) else None for form in contraction.forms)
    terms, output, _ = notation.numbered(contraction.terms, contraction.output)
    detail = OwnContraction((tuple(terms), output), structures, tuple(caller.options.conj))
    shape = (result.length,) if isinstance(result, Structure) else result
    data = arithmetic.scaled(
        call,
        trace.fresh(trace.graph.statement("own plan", shape, dtype, [trace.view_of(x, dtype) for x in arrays], detail)),
        None,
        *scalars,
    )
    return tensor_of(result, data) if isinstance(result, Structure) else data


def gathered(call: Call, x: StandIn, axis: int, lists: Sequence[Any]) -> StandIn:
    """`x[..., first, second]`, for arrays of positions along the axes from this one on."""
    trace, shape, indices = call.trace, x._window.shape, {}
    for name, extent, positions in zip(string.ascii_uppercase, shape[axis:], lists):
        if not is_traced(positions):
            positions = to_host(positions)
            if (
                positions.dtype.kind in "iu"
                and positions.size
                and not -extent <= positions.min() <= positions.max() < extent
            ):
                raise IndexError(f"a position is out of bounds for an axis of extent {extent}")
            positions = positions % max(1, extent) if positions.dtype.kind in "iu" else positions
        indices[name] = positions
    kinds, shapes = (
        {dtypes.name_of(own.dtype) for own in indices.values()},
        {tuple(own.shape) for own in indices.values()},
    )
    if (
        not all(dtypes.KIND[name] in "iu" and name != "uint8" for name in kinds)
        or len(shapes) > 1
        or len(indices) < len(lists)
    ):
        call.refuse("with a mask, or with arrays of positions that broadcast")
    letters = iter(string.ascii_lowercase)
    before, picked, after = (
        "".join(next(letters) for _ in range(count)) for count in (axis, len(shapes.pop()), x.ndim - axis - len(lists))
    )
    subscripts = f"{before}{''.join(f'{name}[{picked}]' for name in indices)}{after}->{before}{picked}{after}"
    return trace.fresh(
        _indexed(trace, subscripts, [x], indices, None, Options(), None, x._dtype), axis == 0 and x._is_in_c_order
    )
