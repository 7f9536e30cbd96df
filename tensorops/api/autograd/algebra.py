"""The rules of core/semirings.py for infinities, overflow and signs, in PyTorch's standard operators."""

import math
from collections.abc import Callable
from functools import partial

import torch

from ...core import dtypes, semirings
from ...core.semirings import Semiring


def multiplication(semiring: Semiring, dtype: torch.dtype) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    name = dtypes.name_of(dtype)
    if not semirings.saturates(semiring.reduce, name):
        return torch.mul if semiring.combine == "mul" else torch.add
    if semiring.combine == "mul":
        return _saturated_product
    return partial(_saturated_sum, zero=dtypes.identity(semiring.reduce, name))


def _saturated_sum(a: torch.Tensor, b: torch.Tensor, zero: float) -> torch.Tensor:
    limits = torch.iinfo(a.dtype)

    def is_infinite(x: torch.Tensor) -> torch.Tensor:
        return (x == limits.max) | ((x == limits.min) & (x < 0))

    # The range of a in which the sum does not overflow. An infinite b leaves only 0.
    least = (limits.min - b.clamp(max=0)).masked_fill(is_infinite(b), 0)
    most = (limits.max - b.clamp(min=0)).masked_fill(is_infinite(b), 0)
    sums = torch.minimum(torch.maximum(a, least), most) + b
    return torch.where(is_infinite(a) & ~(is_infinite(b) & (b == zero)), a, sums)


def _saturated_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A product that has wrapped is off by at least the type's whole range, which a rough product in floats shows."""
    limits, wrapped = torch.iinfo(a.dtype), a * b
    error, half = a.float() * b.float() - wrapped.float(), 2.0 ** (limits.bits - 1)
    return wrapped.masked_fill(error > half, limits.max).masked_fill(error < -half, limits.min)


def cast(tensor: torch.Tensor, dtype: torch.dtype, semiring: Semiring) -> torch.Tensor:
    """The semiring's zero stays its zero."""
    if tensor.dtype == dtype:
        return tensor
    source, target = dtypes.name_of(tensor.dtype), dtypes.name_of(dtype)
    zeros = semirings.recast_zero(semiring.reduce, semiring.combine, source, target)
    return tensor.to(dtype).masked_fill(tensor == zeros[0], zeros[1]) if zeros else tensor.to(dtype)


def guarded(tensor: torch.Tensor) -> torch.Tensor:
    """A factor as GUARDED_PRODUCT reads it."""
    unknown = math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
    return tensor.masked_fill(tensor < 0, unknown)
