"""torch.einsum's arguments and rules, on our engines."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.functional import einsum as torch_einsum  # `patch` leaves this name alone.
from torch.overrides import has_torch_function

from ...arrays.torch_private import internals, is_recorded
from ...calls.compiled import run_known
from ...core.errors import ArrayError, OutOfMemoryError, ShapeError
from ...core.options import Options
from ..contraction import contract_behind
from . import equations

# By whether TF32 is allowed. The device is named so that TENSOROPS_DEVICE does not move a model's work.
OPTIONS = {
    (kind, is_allowed): tuple(Options(precision="tf32" if is_allowed and kind == "cuda" else "full", device=kind))
    for kind in ("cpu", "cuda")
    for is_allowed in (False, True)
}


def einsum(*args: Any) -> torch.Tensor:
    """torch.einsum. Whatever we cannot run, or run no quicker, goes to PyTorch itself, and so do all mistakes."""
    if torch.compiler.is_dynamo_compiling():
        from .compiling import einsum_in_graph

        return einsum_in_graph(*args)
    private = internals()
    equation, operands = (args[0], args[1:]) if len(args) > 2 and type(args[0]) is str else equations.split(args)
    if equation is None or not operands or (has_torch_function(operands) and not private.has_only_device_modes()):
        return _by_pytorch(args, equation, operands)
    # A checkpoint pairs the tensors that its two runs save by position, and we save others than PyTorch does.
    # One run may be PyTorch's, since a patch or a mode can end between them, so both must be.
    if private.may_recompute():
        return _by_pytorch(args, equation, operands)
    is_allowed = private.allows_tf32()
    call_key = equation, is_allowed, "torch"
    if (result := run_known(call_key, operands)) is not None:
        return result
    if not is_recorded() and not private.is_transforming() and equations.are_ours(operands):
        subscripts = equations.read(equation, tuple([operand.ndim for operand in operands]))
        if subscripts and all(operand.numel() for operand in operands):
            try:
                return contract_behind(call_key, subscripts, operands, OPTIONS[operands[0].device.type, is_allowed])
            except (ArrayError, OutOfMemoryError, ShapeError):
                pass
    return _by_pytorch(args, equation, operands)


def _by_pytorch(args: Sequence[Any], equation: str | None, operands: Sequence[Any]) -> torch.Tensor:
    if equation is None or len(operands) < 3 or not torch.compiler.is_exporting():
        return torch_einsum(*args)
    from .symbolic import einsum_for_any_extents

    return einsum_for_any_extents(equation, operands)
