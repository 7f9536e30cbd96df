"""Tensors with a binary exponent beside them, in PyTorch's standard operators. core/exponents.py has the rules."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from typing import NamedTuple

import torch

from ...arrays.torch_private import internals
from ...core import dtypes
from ...core.exponents import LOG10_2_HIGH, LOG10_2_LOW, RANGES, Range, Span, growth_of
from .labelled import aligned, diagonal
from .steps import OperatorStep


class Scaled(NamedTuple):
    """The value is tensor * 2**exponent. The exponent is a constant, in a 0-d tensor of float64."""

    tensor: torch.Tensor
    exponent: torch.Tensor


def unscaled(tensor: torch.Tensor) -> Scaled:
    return Scaled(tensor, torch.zeros((), dtype=torch.float64, device=tensor.device))


def _larger(a: torch.Tensor, b: torch.Tensor | int) -> torch.Tensor:
    """An exponent may lie on the host while the other is on a GPU, and `clamp` would refuse that."""
    return torch.maximum(a, b) if isinstance(b, torch.Tensor) else a.clamp_min(b)


def _smaller(a: torch.Tensor, b: torch.Tensor | int) -> torch.Tensor:
    return torch.minimum(a, b) if isinstance(b, torch.Tensor) else a.clamp_max(b)


def _range(tensor: torch.Tensor) -> Range:
    return RANGES[torch.finfo(tensor.dtype).dtype]._replace(larger=_larger, smaller=_smaller)


def _sizes(tensor: torch.Tensor) -> torch.Tensor:
    """Give the magnitudes of each element's larger finite part. They are compared, and never differentiated."""
    is_vectorised = internals().is_vectorised(tensor)  # Such a tensor cannot be detached.
    with torch.no_grad() if is_vectorised else nullcontext():
        values = tensor if is_vectorised else tensor.detach()
        parts = (values.real, values.imag) if values.is_complex() else (values,)
        return reduce(torch.maximum, [part.nan_to_num(0, 0, 0).abs_() for part in parts])


def _levels(sizes: torch.Tensor) -> torch.Tensor:
    """It is -inf for 0. A size just below a power of two may come out one too high, which does no harm."""
    return sizes.double().log2().floor() + 1


def _peak(sizes: torch.Tensor) -> torch.Tensor:
    return sizes.amax() if sizes.numel() else sizes.new_zeros(())


def _span(sizes: torch.Tensor, exponent: torch.Tensor) -> Span:
    peak = _peak(sizes)
    least = torch.where(sizes > 0, sizes, peak).amin() if sizes.numel() else peak
    return Span(_levels(peak).nan_to_num(neginf=0), _levels(least).nan_to_num(neginf=0), exponent, peak == 0)


def shifted(tensor: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """Times 2**shift. In thirds, since the whole power may not fit the type."""
    most, real = _range(tensor).largest_shift, getattr(torch, torch.finfo(tensor.dtype).dtype)
    shift = shift.clamp(-most, most)
    third = (shift / 3).trunc()
    factor = third.exp2().to(real)
    return (tensor * factor).mul_(factor).mul_((shift - 2 * third).exp2().to(real))


def at_level(value: Scaled, level: int) -> Scaled:
    """With its largest element there. Zeros stay as they are."""
    shift = (level - _levels(_peak(_sizes(value.tensor)))).nan_to_num(posinf=0)
    return Scaled(shifted(value.tensor, shift), value.exponent - shift)


def total(values: Sequence[Scaled]) -> Scaled:
    """Their sum: near 1, or as much higher as its smallest elements need."""
    limits, spans = _range(values[0].tensor), [_span(_sizes(tensor), exponent) for tensor, exponent in values]
    top = reduce(torch.maximum, [torch.where(s.is_zero, -math.inf, s.exponent + s.top) for s in spans])
    low = reduce(torch.minimum, [torch.where(s.is_zero, math.inf, s.exponent + s.low) for s in spans])
    exponent = torch.maximum(torch.minimum(top, low - limits.bottom), top + growth_of(len(values)) - limits.top)
    exponent = torch.where(top == -math.inf, values[0].exponent, exponent)
    return Scaled(reduce(torch.add, [shifted(tensor, own - exponent) for tensor, own in values]), exponent)


def _largest_term(step: OperatorStep, sizes: Sequence[torch.Tensor]) -> torch.Tensor:
    """Its level. An axis of extent 1 broadcasts."""
    shared, levels = [mode for mode in dict.fromkeys(step.terms[0]) if mode in step.terms[1]], []
    for own, term in zip(sizes, step.terms):
        own, modes = diagonal(own, term)
        axes = [axis for axis, mode in enumerate(modes) if mode not in shared]
        peaks = own.amax(axes) if axes else own
        levels.append(aligned(_levels(peaks), [mode for mode in modes if mode in shared], shared))
    return (levels[0] + levels[1]).amax()


def balanced(step: OperatorStep, inputs: Sequence[Scaled], term_count: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """One or two inputs, scaled so that the step loses nothing and cannot overflow; and its result's exponent."""
    if len(inputs) == 1:
        lone = total(inputs)
        excess = (_levels(_peak(_sizes(lone.tensor))) + growth_of(term_count) - _range(lone.tensor).top).clamp_min(0)
        return [shifted(lone.tensor, -excess)], lone.exponent + excess
    sizes = [_sizes(tensor) for tensor, _ in inputs]
    a, b = (_span(own, exponent) for own, (_, exponent) in zip(sizes, inputs))
    largest = a.top + b.top
    if all(own.numel() for own in sizes):
        largest = torch.where(a.is_zero | b.is_zero, largest, _largest_term(step, sizes).maximum(a.low + b.low))
    growth = growth_of(term_count) + dtypes.is_complex(step.options.dtype)
    shifts = _range(inputs[0].tensor).shifts(a, b, largest, growth)
    tensors = [shifted(tensor, shift) for (tensor, _), shift in zip(inputs, shifts)]
    return tensors, a.exponent + b.exponent - shifts[0] - shifts[1]


def in_decimal(value: Scaled) -> tuple[torch.Tensor, torch.Tensor]:
    """With the largest element from 1 to 10. Zeros have the exponent 0, unless their derivatives need another."""
    peak, limits = _peak(_sizes(value.tensor)).double(), torch.finfo(value.tensor.dtype)
    high, low = value.exponent * LOG10_2_HIGH, value.exponent * LOG10_2_LOW
    own = (high + (low + torch.where(peak > 0, peak, 1).log10()) + 1e-14).floor()
    own = torch.where((peak > 0) | (own.abs() > math.log10(limits.max) / 2), own, 0)
    return value.tensor * (10 ** (high - own + low)).to(getattr(torch, limits.dtype)), own
