"""Derivatives in log-sum-exp, where each term counts with its probability, exp(term - result).

They are steps in the same semiring, so they neither overflow nor form the terms, and can be differentiated again.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

import torch

from ...arrays.torch_private import internals, wants_gradient
from ...core.errors import ArrayError
from ...core.lazy import cached_property
from .function import apply
from .labelled import Labelled, aligned
from .steps import OperatorStep


def _parts(weights: torch.Tensor) -> torch.Tensor:
    """The logarithms of the positive and of the negative weights, along a new first axis.

    A logarithm has no derivative at 0. So where the weights need one, it comes from two more parts, whose difference is
    0 in value and the weights in slope.
    """
    fixed = weights.detach()
    parts = [fixed.clamp(min=0), (-fixed).clamp(min=0)]
    if wants_gradient([weights]) or internals().is_transforming() or internals().may_have_tangents():
        peak = fixed.abs().amax()
        level = torch.where(peak > 0, peak, 1).expand(fixed.shape)
        return torch.stack([part.log() for part in (*parts, level + (weights - fixed), level)])
    return torch.stack(parts).log()


def _weighted_sum(
    step: OperatorStep, logarithms: Sequence[torch.Tensor], position: int, weights: torch.Tensor, last: Labelled
) -> torch.Tensor:
    """The sum of weights * exp(logarithms + last) onto the modes of `last`. The weights lie like one operand."""
    if internals().is_vectorised(weights):
        raise ArrayError("log-sum-exp has no gradient under vectorize=True; use torch.func.jacrev")
    (tensor, modes), terms, operands = last, list(step.terms), list(logarithms)
    part = max([step.unused_mode - 1, *modes]) + 1
    terms[position], operands[position] = (part, *terms[position]), _parts(weights) + operands[position]
    output = [part, *(mode for mode in modes if any(mode in term for term in terms))]
    sums = apply(step.changed(tuple(terms), tuple(output)), *operands)
    positive, negative, *sloping = (aligned(sums, output, [part, *modes]) + tensor).exp().unbind()
    if not sloping:
        return positive - negative
    slope = sloping[0] - sloping[1]
    return positive - negative + (slope - slope.detach())


class Marginals:
    """No mode of the step repeats or broadcasts."""

    def __init__(self, step: OperatorStep, operands: Sequence[torch.Tensor]) -> None:
        self.step, self.operands = step, operands

    @cached_property
    def _normaliser(self) -> torch.Tensor:
        result = apply(self.step, *self.operands)
        # Where every term is impossible, each has the probability 0.
        return torch.where(result == -math.inf, 0, -result)

    def gradients(self, gradient: torch.Tensor, positions: Sequence[int]) -> dict[int, Labelled]:
        step, operands, found = self.step, self.operands, {}
        for n in positions:
            modes = list(step.terms[n])
            own = step.changed((step.output, *step.terms[:n], *step.terms[n + 1 :]), optimize=step.path_toward(n))
            others = self._normaliser, *operands[:n], *operands[n + 1 :]
            found[n] = _weighted_sum(own, others, 0, gradient, (operands[n], modes)), modes
        return found

    def tangent(self, tangents: Mapping[int, torch.Tensor]) -> torch.Tensor:
        last = self._normaliser, list(self.step.output)
        return reduce(torch.add, (_weighted_sum(self.step, self.operands, n, t, last) for n, t in tangents.items()))
