"""The operator that runs a step on our engines. torch.compile cannot see into it, and so keeps it.

A recorded program calls it with nothing around it, so it needs every derivative of its own.
torch.library.custom_op is not used, because it takes a tangent for zero without a word.
"""

from functools import partial
from typing import Any

import torch

from ...arrays.torch_private import internals, wants_gradient
from ...calls.compiled import run_known
from ..profile.observing import is_wanted, observe
from .function import Contraction, Transformable, remember, run
from .labelled import hint
from .steps import OperatorStep, call_key_of

_library = torch.library.Library("tensorops", "FRAGMENT")
_library.define("contract_step(str step, Tensor[] tensors) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
step_operator = torch.ops.tensorops.contract_step.default


def _run_known(text: str, tensors: list[torch.Tensor]) -> torch.Tensor | None:
    """The compiled call path declines whatever PyTorch must see, gradients too. It takes no list."""
    return run_known(call_key_of(text), tuple(tensors), ignores_autocast=True)


def _compute(text: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    if (result := _run_known(text, tensors)) is not None:
        return result
    step = OperatorStep.parse(text)
    if is_wanted():
        return observe((step.terms, step.output), tensors, partial(_compute, text, tensors))
    return run(step, tuple(tensors), call_key_of(text))


def _outline(text: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    step = OperatorStep.parse(text)
    extents: dict[int, Any] = {}
    for term, tensor in zip(step.terms, tensors):
        extents.update({mode: extent for mode, extent in zip(term, tensor.shape) if hint(extents.get(mode, 1)) == 1})
    like = max(tensors, key=lambda tensor: tensor.device.type != "cpu")
    shape, dtype = [extents[mode] for mode in step.output], getattr(torch, step.options.dtype)
    if step.options.order == "F":
        return like.new_empty(shape[::-1], dtype=dtype).permute(list(reversed(range(len(shape)))))
    return like.new_empty(shape, dtype=dtype)


class _Recorded(Contraction):
    """Goes on down PyTorch's dispatcher, so that a tracer below autograd still sees the operator."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, str], *tensors: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        keys, text = call
        remember(ctx, OperatorStep.parse(text), tensors, ctx.needs_input_grad[1:])
        return step_operator.redispatch(keys, text, list(tensors))


def _under_autograd(keys: Any, text: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    # A compiled program calls this at every step, and a second trip through the dispatcher would double its cost.
    if (result := _run_known(text, tensors)) is not None:
        return result
    below = keys.remove(keys.highestPriorityTypeId())
    if wants_gradient(tensors) or internals().may_have_tangents():
        return _Recorded.apply((below, text), *tensors)
    return step_operator.redispatch(below, text, tensors)


def _under_transforms(text: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    return Transformable.apply(OperatorStep.parse(text), *tensors)


torch.library.register_kernel(step_operator, None, _compute, lib=_library)
torch.library.register_fake(step_operator, _outline, lib=_library)
_library.impl("contract_step", _under_autograd, "Autograd", with_keyset=True)
# This key comes before torch.func has begun on the call, which is the only place where it can take a Function.
_library.impl("contract_step", _under_transforms, "FuncTorchDynamicLayerFrontMode")
