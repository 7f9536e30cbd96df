"""What PyTorch is doing with the present call."""

import sys
from typing import Any

from ..core.errors import ArrayError


def is_recorded(torch: Any) -> bool:
    """Whether PyTorch wants to see every operation: to compile, export, trace or count it."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def is_dynamo_reading() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_watched() -> bool:
    """Gradients outside torch.func show in the tensors themselves."""
    torch = sys.modules.get("torch")
    return torch is not None and (
        is_recorded(torch) or torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active()
    )


def refuse_recording(torch: Any) -> None:
    """A trace would leave out a call that PyTorch cannot see, and give garbage when it is run."""
    if torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        raise ArrayError("PyTorch can trace only a contraction of tensors with no out=, stream=, workspace= or batch")
