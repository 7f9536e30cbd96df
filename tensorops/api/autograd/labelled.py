"""Tensors together with their modes, for the derivatives that are written in PyTorch's own operations."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

Labelled = tuple[torch.Tensor, list[int]]
PLAIN = frozenset([torch.Tensor, torch.nn.Parameter])
# This stands in for a size that depends on data, in choosing a path.
_UNKNOWN_SIZE = 1024


def hint(size: Any) -> int:
    """Give an extent or stride. If torch.compile keeps it symbolic, this is its present value, which may not stay."""
    if not isinstance(size, torch.SymInt):
        return operator.index(size)  # Under torch.jit.trace it is a tensor, which `int` would warn of.
    return _UNKNOWN_SIZE if size.node.hint is None else size.node.hint


def diagonal(tensor: torch.Tensor, term: Sequence[int]) -> Labelled:
    modes = list(term)
    while repeated := [mode for mode in modes if modes.count(mode) > 1]:
        first = modes.index(repeated[0])
        second = modes.index(repeated[0], first + 1)
        tensor = tensor.diagonal(0, first, second)
        modes = [mode for axis, mode in enumerate(modes) if axis not in (first, second)] + repeated[:1]
    return tensor, modes


def simplified(tensor: torch.Tensor, term: Sequence[int]) -> Labelled:
    """A view in which no mode repeats or has the extent 1, so that nothing broadcasts."""
    tensor, modes = diagonal(tensor, term)
    long = [axis for axis, extent in enumerate(tensor.shape) if extent != 1]
    return tensor.reshape([tensor.shape[axis] for axis in long]), [modes[axis] for axis in long]


def aligned(tensor: torch.Tensor, own: Sequence[int], modes: Sequence[int]) -> torch.Tensor:
    """A view with an axis for each of `modes`, whose extent is 1 where the tensor lacks it."""
    shape = [tensor.shape[own.index(mode)] if mode in own else 1 for mode in modes]
    return tensor.permute([own.index(mode) for mode in modes if mode in own]).reshape(shape)


def spread(values: torch.Tensor, modes: Sequence[int], term: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    """To an operand's shape: repeated along the modes that it alone has, and zero off its diagonals."""
    if len(set(term)) == len(term) and type(values) in PLAIN and 0 < values.numel() == math.prod(shape):
        values = values.permute([modes.index(mode) for mode in term if mode in modes])
        return values if len(modes) == len(term) else values.view(shape)
    extents, axes = dict(zip(term, shape)), list(modes)
    if missing := [mode for mode in extents if mode not in modes]:
        values, axes = values[(None,) * len(missing)], missing + axes
    values = values.expand([extents[mode] for mode in axes])
    for n, mode in enumerate(term):
        if mode in term[:n]:
            values = torch.diag_embed(values.movedim(axes.index(mode), -1))
            axes.remove(mode)
            axes += [mode, mode]
    # A diagonal's axes are interchangeable, so any pairing of them will do.
    order = sorted(range(len(axes)), key=axes.__getitem__)
    ranks = sorted(range(len(term)), key=term.__getitem__)
    return values.permute([order[ranks.index(axis)] for axis in range(len(term))])
