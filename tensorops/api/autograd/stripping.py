"""`strip_exponent` with derivatives. The exponent is a constant, so the mantissa has the value's, over 10**exponent."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ...arrays.torch_private import internals
from ...core.dtypes import ITEMSIZE
from ...core.errors import ArrayError
from ...core.exponents import LOG10_2_HIGH, LOG10_2_LOW
from .function import apply, are_plain, gradients, remember, run, tangent_of
from .steps import OperatorStep, Steps

Stripped = tuple[torch.Tensor, torch.Tensor]
_COPIED_SHARE = 1 / 2


def _peak(tensor: torch.Tensor) -> torch.Tensor:
    """The largest finite magnitude of a real or an imaginary part, in float64."""
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.float64)
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.nan_to_num(0, 0, 0).abs_().amax().double()


def _near_one(tensor: torch.Tensor) -> Stripped:
    """Divided by a power of two, which is exact; and that power's exponent."""
    peak, limits = _peak(tensor), torch.finfo(tensor.dtype)
    largest = -math.log2(limits.tiny)
    exponent = torch.where(peak > 0, peak, 1).log2().floor().clamp(-largest, largest)
    return tensor * (-exponent).exp2().to(getattr(torch, limits.dtype)), exponent


def _in_decimal(tensor: torch.Tensor, binary: torch.Tensor, decimal: torch.Tensor) -> Stripped:
    """With the largest element from 1 to 10. Zeros have the exponent 0, unless their derivatives need another."""
    peak, limits = _peak(tensor), torch.finfo(tensor.dtype)
    high, low = binary * LOG10_2_HIGH, binary * LOG10_2_LOW
    own = (high + (low + torch.where(peak > 0, peak, 1).log10()) + 1e-14).floor()
    own = torch.where((peak > 0) | ((own + decimal).abs() > math.log10(limits.max) / 2), own, 0 - decimal)
    factor = (10 ** (high - own + low)).to(getattr(torch, limits.dtype))
    return tensor * factor, own + decimal


class _Whole(torch.autograd.Function):
    """A step that is rescaled inside. Given an exponent, it returns the mantissa for that."""

    @staticmethod
    def forward(step: OperatorStep, wanted: torch.Tensor | None, *tensors: torch.Tensor) -> Stripped:
        if not are_plain(tensors):
            raise ArrayError("PyTorch cannot record strip_exponent=True where memory_limit leaves no room for steps")
        mantissa, exponent = run(step.changed(strip_exponent=True), tensors)
        if wanted is None:
            return mantissa, exponent
        return torch.where(mantissa == 0, 0, mantissa * 10 ** (exponent - wanted)).to(mantissa.dtype), wanted.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Stripped) -> None:
        remember(ctx, inputs[0], inputs[2:], ctx.needs_input_grad[2:])
        ctx.mark_non_differentiable(output[1])
        ctx.exponent = output[1]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _exponent: Any) -> tuple[torch.Tensor | None, ...]:
        _refuse_vectorised([gradient])
        return None, None, *gradients(ctx, gradient, ctx.looks, _over(ctx.exponent))

    @staticmethod
    def jvp(ctx: Any, _step: None, _wanted: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, None]:
        with internals().forward_mode_enabled():
            _refuse_vectorised(tangents)
            primals = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            return tangent_of(ctx.step, primals, tangents, _over(ctx.exponent)), None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, tuple[int, int]]:
        """Each member has an exponent of its own."""
        members = (
            _Whole.apply(*(x if axis is None else x.select(axis, n) for x, axis in zip(arguments, in_dims)))
            for n in range(info.batch_size)
        )
        return tuple(map(torch.stack, zip(*members))), (0, 0)


def _refuse_vectorised(tensors: Sequence[torch.Tensor | None]) -> None:
    if any(tensor is not None and internals().is_vectorised(tensor) for tensor in tensors):
        raise ArrayError("strip_exponent=True in slices has no derivative under vectorize=True; use torch.func")


def _over(exponent: torch.Tensor) -> Callable[..., torch.Tensor]:
    return lambda step, *tensors: _Whole.apply(step, exponent, *tensors)[0]


def _has_room_for_copies(step: OperatorStep, inputs: Sequence[torch.Tensor]) -> bool:
    """Scaled copies are saved for the backward pass. What is recorded has its memory planned by its compiler."""
    limit = step.options.memory_limit
    if limit is None or not are_plain(inputs):
        return True
    return sum(tensor.numel() for tensor in inputs) * ITEMSIZE[step.options.dtype] <= _COPIED_SHARE * limit


def follow_stripped(steps: Steps, operands: list[torch.Tensor]) -> Stripped:
    dtype = getattr(torch, steps[-1][1].options.dtype)
    values, binary = dict(enumerate(operands)), torch.zeros((), dtype=torch.float64, device="cpu")
    decimal = binary
    for number, (reads, step) in enumerate(steps, len(operands)):
        inputs = [values.pop(n) for n in reads]
        if len(inputs) > 2 or not _has_room_for_copies(step, inputs):
            values[number], exponent = _Whole.apply(step, None, *inputs)
            decimal = decimal + exponent
        else:
            scaled, exponents = zip(*(_near_one(tensor.to(dtype)) for tensor in inputs))
            values[number], binary = apply(step, *scaled), sum(exponents, binary)
    result, exponent = _near_one(*values.values())
    return _in_decimal(result, binary + exponent, decimal)
