"""A step for `vectorize=True`. Its batched gradients have no memory to read, and torch.einsum cannot take them."""

import math
from collections.abc import Collection, Sequence

import torch

from .labelled import Labelled, diagonal
from .steps import OperatorStep


def _summed(tensor: torch.Tensor, modes: list[int], needed: Collection[int]) -> Labelled:
    axes = [axis for axis, mode in enumerate(modes) if mode not in needed]
    return tensor.sum(axes) if axes else tensor, [mode for mode in modes if mode in needed]


def _product(first: Labelled, second: Labelled, needed: Collection[int], extents: dict[int, int]) -> Labelled:
    (a, left), (b, right) = _summed(*first, {*needed, *second[1]}), _summed(*second, {*needed, *first[1]})
    batch, summed = ([m for m in left if m in right and (m in needed) == is_kept] for is_kept in (True, False))
    rows, columns = [mode for mode in left if mode not in right], [mode for mode in right if mode not in left]

    def stack(tensor: torch.Tensor, modes: list[int], *groups: list[int]) -> torch.Tensor:
        whole = tensor.expand([extents[mode] for mode in modes]).permute([modes.index(m) for g in groups for m in g])
        return whole.reshape([math.prod(extents[mode] for mode in group) for group in groups])

    product, modes = (
        stack(a, left, batch, rows, summed).bmm(stack(b, right, batch, summed, columns)),
        batch + rows + columns,
    )
    return product.reshape([extents[mode] for mode in modes]), modes


def compute(step: OperatorStep, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """From left to right, by the operations that have rules for such tensors."""
    dtype, extents = getattr(torch, step.options.dtype), dict[int, int]()
    values = [diagonal(tensor.to(dtype), term) for tensor, term in zip(tensors, step.terms)]
    for tensor, modes in values:
        extents.update({mode: extent for mode, extent in zip(modes, tensor.shape) if extents.get(mode, 1) == 1})
    result = values[0]
    for n in range(1, len(values)):
        result = _product(
            result, values[n], {*step.output, *(m for _, later in values[n + 1 :] for m in later)}, extents
        )
    tensor, modes = _summed(*result, step.output)
    return tensor.permute([modes.index(mode) for mode in step.output])
