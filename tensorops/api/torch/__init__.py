"""torch.einsum's arguments and rules, on our engines."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.functional import einsum as torch_einsum  # A program may put ours in the place of torch.einsum.
from torch.overrides import has_torch_function

from ...arrays.torch_private import internals
from . import equations
from .choosing import ONE_PRODUCT, SMALL, contract_or_hand_back, why_pytorch_is_quicker
from .symbolic import einsum_for_any_extents


def _einsum(*args: Any) -> torch.Tensor:
    """torch.einsum. Whatever we cannot run, or run no quicker, goes to PyTorch itself, and so do all mistakes."""
    if torch.compiler.is_dynamo_compiling():
        from .compiling import einsum_in_graph

        return einsum_in_graph(*args)
    equation, operands = (args[0], args[1:]) if len(args) > 2 and type(args[0]) is str else equations.split(args)
    if equation is None or not operands:
        return torch_einsum(*args)
    is_overridden = has_torch_function(operands) and not internals().has_only_device_modes()
    why = why_pytorch_is_quicker(equation, operands)
    return contract_or_hand_back(equation, operands, why, is_overridden, _by_pytorch, args, equation, operands, why)


def _by_pytorch(args: Sequence[Any], equation: str, operands: Sequence[Any], why_quicker: str) -> torch.Tensor:
    if len(operands) > 2 and torch.compiler.is_exporting():
        return einsum_for_any_extents(equation, operands)
    result = torch_einsum(*args)
    # A result's layout must not change with its size.
    return result.contiguous() if why_quicker in (SMALL, ONE_PRODUCT) else result


# torch.compile leaves the function's own frames alone. Given the partial, it still reads the function.
internals().keep_uncompiled(_einsum)
einsum = functools.update_wrapper(functools.partial(_einsum), _einsum)
einsum.__name__ = einsum.__qualname__ = "einsum"
internals().script_as(einsum, "aten::einsum")
