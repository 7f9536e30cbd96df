"""PyTorch's own einsum, for a program whose extents are symbolic."""

from collections.abc import Sequence

import opt_einsum
import torch
from torch.functional import einsum as torch_einsum

from ..autograd.labelled import hint


def einsum_for_any_extents(equation: str, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """torch.einsum shows opt_einsum the extents of three or more operands, which fixes them. This shows it hints."""
    settings = torch.backends.opt_einsum
    are_tensors = all(isinstance(operand, torch.Tensor) and not operand.is_nested for operand in operands)
    is_symbolic = are_tensors and any(isinstance(n, torch.SymInt) for operand in operands for n in operand.shape)
    if len(operands) < 3 or not is_symbolic or not settings.enabled:
        return torch_einsum(equation, *operands)
    shapes = [tuple(map(hint, operand.shape)) for operand in operands]
    path, _ = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=settings.strategy)
    return torch.ops.aten.einsum(equation, operands, path=[position for pair in path for position in pair])
