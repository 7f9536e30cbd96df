"""What torch.compile makes of a call with indices. It traces `contract`, and takes `_in_graph` as it is."""

from typing import Any

import torch

from ...arrays.torch_private import internals
from ..autograd import _concrete
from ..autograd.for_dynamo import outside_the_graph
from ..tracing import is_zero
from . import autograd
from .contraction import contract_indexed, read
from .index import Index, unprepared
from .operator import prepare_index


@torch.compiler.allow_in_graph
def _in_graph(
    subscripts: str,
    options: tuple[Any, ...],
    described: tuple[tuple[str, Any, bool], ...],
    sizes: tuple[tuple[str, Any], ...],
    alpha: Any,
    *tensors: torch.Tensor,
) -> torch.Tensor:
    """The indices come before the operands. Each is described by its name, its size, and whether it is prepared."""
    arrays, operands = {name: tensor for (name, _, _), tensor in zip(described, tensors)}, tensors[len(described) :]
    indices = {name: arrays[name] if size is None else unprepared(arrays[name], size) for name, size, _ in described}
    reading = read(subscripts, operands, indices, dict(sizes), _concrete(options))
    can_prepare = not internals().is_transforming() and not torch.compiler.is_exporting()
    plain = {name for name, _, is_prepared in described if can_prepare and not is_prepared}
    axes = [(str(name), extent) for name, extent, _ in zip(reading.contraction.names, reading.extents, reading.indices)]
    made: dict[tuple[str, str], torch.Tensor] = {}  # An extent may be a symbol, which has no hash.
    for name, extent in axes:
        if (name, str(extent)) not in made:
            made[name, str(extent)] = prepare_index(arrays[name], extent, name) if name in plain else arrays[name]
    return autograd.contract(reading._replace(indices=[made[name, str(n)] for name, n in axes]), operands, alpha)


def contract(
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
    has_tensors = any(isinstance(operand, torch.Tensor) for operand in (*operands, alpha))
    if out is not None or stream is not None or not is_zero(beta) or not has_tensors or indices is None:
        return outside_the_graph(
            contract_indexed, subscripts, operands, indices, sizes, options, out, alpha, beta, stream
        )
    described, tensors = [], []
    for name, index in indices.items():
        if not isinstance(index, Index):
            size, array = None, index
        elif index._tensor is not None:
            size, array = index._size, index._tensor
        else:
            size, array = index._size, index._array if index._positions is None else index._positions.to_numpy()
        described.append((name, size, isinstance(index, Index) and index._tensor is not None))
        tensors.append(array if isinstance(array, torch.Tensor) else torch.as_tensor(array))
    stated = () if sizes is None else tuple(sizes.items())
    return _in_graph(subscripts, options, tuple(described), stated, alpha, *tensors, *operands)
