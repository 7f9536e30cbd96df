"""PyTorch's own einsum, for a program whose extents are symbolic."""

from collections.abc import Sequence

import opt_einsum
import torch
from torch.functional import einsum as torch_einsum

from ..autograd.labelled import hint


def path_for(equation: str, operands: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    """The path that PyTorch would take. Symbolic extents are read as hints, where PyTorch would fix them."""
    strategy = torch.backends.opt_einsum.strategy
    if not _are_symbolic(operands):
        return opt_einsum.contract_path(equation, *operands, optimize=strategy)[0]
    shapes = [tuple(map(hint, operand.shape)) for operand in operands]
    return opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=strategy)[0]


def flattened(path: Sequence[Sequence[int]]) -> list[int]:
    """As PyTorch's operator takes it."""
    return [position for pair in path for position in pair]


def _are_symbolic(operands: Sequence[torch.Tensor]) -> bool:
    are_tensors = all(isinstance(operand, torch.Tensor) and not operand.is_nested for operand in operands)
    return are_tensors and any(isinstance(n, torch.SymInt) for operand in operands for n in operand.shape)


def einsum_for_any_extents(equation: str, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(operands) < 3 or not _are_symbolic(operands) or not torch.backends.opt_einsum.enabled:
        return torch_einsum(equation, *operands)
    return torch.ops.aten.einsum(equation, operands, path=flattened(path_for(equation, operands)))
