"""The derivatives of a step in another semiring. Each is a weighted sum over the step's terms."""

from collections.abc import Sequence

import torch

from ...core import dtypes
from ...core.semirings import SEMIRINGS
from . import algebra, assignments, marginals
from .labelled import Labelled, aligned, simplified, spread
from .steps import OperatorStep


def _prepared(
    step: OperatorStep, tensors: Sequence[torch.Tensor]
) -> tuple[assignments.Assignments | marginals.Marginals, dict[int, int]]:
    """What weighs the terms, and the extents."""
    dtype = dtypes.arithmetic(step.options.dtype)
    device = max(tensors, key=lambda tensor: tensor.device.type != "cpu").device
    widened = (algebra.cast(x.to(device), getattr(torch, dtype), SEMIRINGS[step.options.semiring]) for x in tensors)
    operands = [simplified(x, term) for x, term in zip(widened, step.terms)]
    extents = {mode: extent for x, modes in operands for mode, extent in zip(modes, x.shape)}
    terms, output = tuple(tuple(modes) for _, modes in operands), tuple(m for m in step.output if m in extents)
    kind = marginals.Marginals if step.options.semiring == "log-sum-exp" else assignments.Assignments
    return kind(step.changed(terms, output, dtype=dtype, order="C"), [x for x, _ in operands]), extents


def _like(tensor: torch.Tensor, term: Sequence[int], operand: torch.Tensor) -> torch.Tensor:
    return simplified(tensor.to(operand.device, operand.dtype), term)[0]


def gradients(
    step: OperatorStep, tensors: Sequence[torch.Tensor], gradient: torch.Tensor, wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    weights, extents = _prepared(step, tensors)
    if 0 in extents.values():
        return [torch.zeros_like(tensor) if is_wanted else None for tensor, is_wanted in zip(tensors, wanted)]
    positions = [position for position, is_wanted in enumerate(wanted) if is_wanted]
    found: dict[int, Labelled] = weights.gradients(_like(gradient, step.output, weights.operands[0]), positions)
    return [
        spread(*found[n], term, tensor.shape).to(tensor.device, tensor.dtype) if n in found else None
        for n, (tensor, term) in enumerate(zip(tensors, step.terms))
    ]


def tangent_of(
    step: OperatorStep, tensors: Sequence[torch.Tensor], tangents: Sequence[torch.Tensor | None]
) -> torch.Tensor:
    weights, extents = _prepared(step, tensors)
    like, dtype = weights.operands[0], getattr(torch, step.options.dtype)
    if 0 in extents.values():
        return like.new_zeros([extents.get(mode, 1) for mode in step.output], dtype=dtype)
    given = {n: _like(tangent, step.terms[n], like) for n, tangent in enumerate(tangents) if tangent is not None}
    return aligned(weights.tangent(given), weights.step.output, step.output).to(dtype)
