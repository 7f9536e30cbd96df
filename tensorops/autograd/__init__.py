"""Contractions that PyTorch can see into: for gradients, torch.compile, vmap and autocast.

It is imported only once a call needs it, since it imports PyTorch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .. import dtypes
from ..arrays import to_host
from ..builder.settings import Settings
from ..errors import ArrayError, DTypeError, ShapeError, SubscriptError
from ..notation import Subscripts
from ..semirings import ORDINARY
from .function import apply, hint
from .steps import steps_of

# For each operand of a plan, and then its result: the shape and type.
Planned = tuple[tuple[tuple[int, ...], str], ...]


@torch.compiler.disable
def outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _autocast(tensors: list[torch.Tensor], settings: Settings) -> torch.dtype | None:
    """The type that torch.einsum would multiply in, if autocast has a say."""
    kind = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    is_product = len(tensors) > 1 and settings.semiring == ORDINARY
    is_narrow = dtypes.promote(dtypes.name_of(t.dtype) for t in tensors) in (*dtypes.HALVES, "float32")
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and is_product and is_narrow else None


def _check(tensors: list[torch.Tensor], planned: Planned, any_type: bool) -> None:
    if len(tensors) != len(planned):
        raise SubscriptError(f"the plan takes {len(planned)} operand(s) but {len(tensors)} were passed")
    for position, (tensor, (shape, dtype)) in enumerate(zip(tensors, planned)):
        if tensor.shape != shape:
            raise ShapeError(f"operand {position} has shape {tuple(tensor.shape)} but the plan is for {shape}")
        if dtypes.name_of(tensor.dtype) != dtype and not any_type:
            raise DTypeError(f"operand {position} is {dtypes.name_of(tensor.dtype)} but the plan is for {dtype}")


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        return torch.from_numpy(to_host(array))
    return torch.from_dlpack(array)


def _concrete(value: Any) -> Any:
    """With dynamic shapes, torch.compile makes a symbol of every integer that it meets, labels too."""
    if isinstance(value, tuple):
        return tuple(map(_concrete, value))
    return int(value) if isinstance(value, torch.SymInt) else value


@torch.compiler.allow_in_graph
def contract(subscripts: Subscripts, options: tuple[Any, ...], planned: Planned, alpha: Any, *operands: Any) -> Any:
    if torch.compiler.is_compiling():
        subscripts, options, planned = _concrete((subscripts, options, planned))
    settings, tensors = Settings(*options), list(map(_as_tensor, operands))
    cheaper = _autocast(tensors, settings) if planned or settings.dtype is None else None
    if planned:
        _check(tensors, planned[:-1], any_type=cheaper is not None)
    if cheaper is not None:
        tensors = [tensor.to(cheaper) for tensor in tensors]
        settings = settings._replace(dtype=None, precision="fp16" if cheaper == torch.float16 else settings.precision)
    has_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if settings.semiring != ORDINARY and (has_gradient or isinstance(alpha, torch.Tensor) or alpha != 1):
        raise ArrayError(f"semiring={settings.semiring!r} has no gradient and no alpha; pass tensor.detach()")

    described = tuple((tuple(map(hint, tensor.shape)), dtypes.name_of(tensor.dtype)) for tensor in tensors)
    steps = steps_of(subscripts, described, settings, has_gradient)
    dtype = steps[-1][1].dtype
    values = [tensor.conj() if n in settings.conj else tensor for n, tensor in enumerate(tensors)]
    values = [
        v if dtypes.can_cast(name, dtype) else v.to(getattr(torch, dtype)) for v, (_, name) in zip(values, described)
    ]
    for reads, step in steps:
        values.append(apply(replace(step, is_planned=True) if planned else step, *(values[n] for n in reads)))
    result = _scaled(values[-1], alpha, dtype)
    return result.to(getattr(torch, planned[-1][1])) if planned and cheaper is None else result


def _scaled(result: torch.Tensor, alpha: Any, dtype: str) -> torch.Tensor:
    if isinstance(alpha, torch.SymFloat | torch.SymInt):
        return result * alpha
    if not isinstance(alpha, torch.Tensor):
        number = alpha if isinstance(alpha, int | float | complex) else to_host(alpha).item()
        return result if number == 1 else result * dtypes.scalar_for(number, dtype, "alpha")
    if alpha.ndim or not dtypes.can_cast(dtypes.name_of(alpha.dtype), dtype, "same_kind"):
        raise DTypeError(f"alpha must be a number or a 0-d array that fits a result of type {dtype}")
    return (result * alpha).to(result.dtype)
