"""`contract` for subscripts with indexed axes: it reads the call, and hands it to whoever must see it."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ... import caches
from ...arrays import HOST, read_one, shape_of
from ...arrays.indexed.positions import Positions
from ...arrays.torch_adapter import TracedTensorError
from ...arrays.torch_private import internals, is_recorded, is_watched, refuse_recording, wants_gradient
from ...builder.options import checked_once
from ...calls.indexed import Contraction, contraction_for
from ...core import groups
from ...core.errors import ArrayError, DTypeError, OptionError, UnsupportedError
from ...core.indexed.expression import Expression
from ...core.indexed.notation import Notation
from ...core.notation import Mode
from ...core.options import Options
from ...core.semirings import ORDINARY
from ...cuda import streams
from ...cuda.device import get_device
from ..blocks import has_blocks
from ..tracing import TRACES, is_zero, trace_of
from .index import Index, has_no_values


class Reading(NamedTuple):
    """A call whose shapes have been checked. Its lists are indexed by mode."""

    contraction: Contraction
    extents: Sequence[int]
    indices: Sequence[Any]  # each an Index or an array


@caches.bounded(1024)
def _notation(subscripts: str, ranks: tuple[int, ...], index_ranks: tuple[tuple[str, int], ...]) -> Notation:
    return Notation(subscripts, ranks, dict(index_ranks))


@caches.bounded(1024)
def _contraction(notation: Notation, broadcast: Expression | None, options: Options) -> Contraction:
    for name, default in (("semiring", ORDINARY), ("strip_exponent", False), ("tune", False)):
        if (value := getattr(options, name)) != default:
            raise OptionError(f"{name}={value!r} cannot be combined with indices")
    if options.engine not in (None, "kernels", "cpu"):
        raise UnsupportedError(f"engine={options.engine!r} cannot read or write through indices")
    expression = broadcast or notation.expression
    return contraction_for(expression, notation.names_in(expression), options)


def _stated(sizes: Any) -> list[tuple[Mode, int, str]]:
    if type(sizes) is not dict or not all(type(size) is int and size >= 0 for size in sizes.values()):
        symbolic = [sys.modules["torch"].SymInt] if "torch" in sys.modules else []
        sizes = dict(groups.checked_sizes(sizes, symbolic))
    return [(name, size, "sizes") for name, size in sizes.items()]


def _shapes_of(arrays: Sequence[Any]) -> list[Any]:
    try:
        return [array.shape for array in arrays]
    except AttributeError:
        return list(map(shape_of, arrays))


def _shape_of_index(index: Any, name: Any) -> tuple[int, ...]:
    try:
        return shape_of(index)
    except (ArrayError, DTypeError) as error:
        raise DTypeError(f"index {name!r} must be an array of integers, not {index!r:.60}") from error


def read(
    subscripts: Any, operands: Sequence[Any], indices: Any, sizes: Any, options: tuple[Any, ...], out: Any = None
) -> Reading:
    """The arrays may be anything that has a shape."""
    if has_blocks(operands, out):
        raise OptionError("indices cannot be combined with a BlockTensor")
    indices = {} if indices is None else indices
    if type(indices) is not dict and not isinstance(indices, Mapping):
        raise OptionError(f"indices maps names to arrays of positions, such as {{'s': senders}}, not {indices!r:.80}")
    shapes, stated = _shapes_of(operands), [] if sizes is None else _stated(sizes)
    index_shapes, ranks = {}, []
    for name, index in indices.items():
        if type(index) is Index:
            stated.append((name, index._size, "its Index"))
        index_shapes[name] = shape = index._shape if type(index) is Index else _shape_of_index(index, name)
        ranks.append((name, len(shape)))
    notation = _notation(subscripts, tuple(map(len, shapes)), tuple(ranks))
    names, out_shape = notation.index_names, None if out is None else shape_of(out)
    expression, extents = notation.fitted(shapes, list(map(index_shapes.__getitem__, names)), stated, out_shape)
    broadcast = None if expression is notation.expression else expression
    contraction = _contraction(notation, broadcast, checked_once(options, len(operands)))
    return Reading(contraction, extents, list(map(indices.__getitem__, names)))


def prepared(reading: Reading, keeps_traced: bool = False) -> list[Any]:
    """Give the Positions of each indexed axis. A plain array is checked now, once for each extent that it has.

    With `keeps_traced`, an array that a framework is following stays as it is.
    """
    found: list[Any] = []
    made: dict[tuple[int, int], Positions] = {}
    for picked, index in enumerate(reading.indices):
        if type(index) is Index:
            index = index._array if index._positions is None else index._positions
        if type(index) is not Positions and not (keeps_traced and has_no_values(index)):
            key = id(index), reading.extents[picked]
            index = made[key] = made.get(key) or Positions(index, key[1], subject_of(reading.contraction, picked))
        found.append(index)
    return found


def subject_of(contraction: Contraction, picked: int) -> str:
    return f"index {contraction.names[picked]!r}"


def _run(reading: Reading, operands: tuple[Any, ...], out: Any, alpha: Any, beta: Any, stream: Any) -> Any:
    if stream is not None and not all(type(index) is Index for index in reading.indices):
        _wait_for(stream, reading.indices)
    return reading.contraction.run(operands, prepared(reading), reading.extents, out, alpha, beta, stream)


def _wait_for(stream: Any, indices: Sequence[Any]) -> None:
    """A plain array is prepared on its library's current stream, and the named one may still be writing it."""
    for index in indices:
        if type(index) is not Index and (device := read_one(index)[2].device) != HOST:
            with get_device(device).current():
                if not streams.is_capturing(handle := streams.handle_of(stream)):
                    streams.synchronize(handle)


@cache
def _autograd() -> Any:
    from . import autograd

    return autograd


def contract_indexed(
    subscripts: Any,
    operands: tuple[Any, ...],
    indices: Any,
    sizes: Any,
    options: tuple[Any, ...],
    out: Any,
    alpha: Any,
    beta: Any,
    stream: Any,
) -> Any:
    if "torch" in sys.modules and internals().has_function_modes() and not is_recorded():
        with internals().without_function_modes():
            return contract_indexed(subscripts, operands, indices, sizes, options, out, alpha, beta, stream)
    if TRACES and (
        trace := trace_of(operands, out, alpha, beta, list(indices.values()) if type(indices) is dict else ())
    ):
        given = subscripts, operands, indices, sizes, checked_once(options, len(operands)), out, alpha, beta, stream
        return trace.own_call("contract with indices", out, *given)
    reading = read(subscripts, operands, indices, sizes, options, out)
    if not is_watched() and not wants_gradient(operands):
        try:
            return _run(reading, operands, out, alpha, beta, stream)
        except TracedTensorError:
            pass
    is_pure, jax, torch = out is None and stream is None and is_zero(beta), *map(sys.modules.get, ("jax", "torch"))
    if torch is not None and any(isinstance(array, torch.Tensor) for array in (*operands, alpha)):
        if is_pure:
            return _autograd().contract(reading, operands, alpha)
        refuse_recording()
    elif is_pure and jax is not None:
        indices = [index._array if type(index) is Index else index for index in reading.indices]
        if any(isinstance(array, jax.core.Tracer) for array in (*operands, alpha, *indices)):
            from . import under_jax

            return under_jax.contract(reading, operands, alpha)
    # If an array is followed, reading it raises the error that says what it cannot pass through.
    return _run(reading, operands, out, alpha, beta, stream)
