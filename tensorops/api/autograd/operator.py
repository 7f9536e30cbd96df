"""The operator that PyTorch records when it compiles, exports or traces. Its argument is a step's text."""

from typing import Any

import torch

from .function import gradients, hint, remember, run
from .steps import OperatorStep


@torch.library.custom_op("tensorops::contract", mutates_args=())
def operator(step: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    return run(OperatorStep.parse(step), tensors)


@operator.register_fake
def _(text: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    step = OperatorStep.parse(text)
    extents: dict[int, Any] = {}
    for term, tensor in zip(step.terms, tensors):
        extents.update({mode: extent for mode, extent in zip(term, tensor.shape) if hint(extents.get(mode, 1)) == 1})
    like = max(tensors, key=lambda tensor: tensor.device.type != "cpu")
    shape, dtype = [extents[mode] for mode in step.output], getattr(torch, step.options.dtype)
    if step.options.order == "F":
        return like.new_empty(shape[::-1], dtype=dtype).permute(list(reversed(range(len(shape)))))
    return like.new_empty(shape, dtype=dtype)


# An exported program holds the operator alone.
operator.register_autograd(
    lambda ctx, gradient: (None, gradients(ctx, gradient)),
    setup_context=lambda ctx, inputs, output: remember(
        ctx, OperatorStep.parse(inputs[0]), inputs[1], [t.requires_grad for t in inputs[1]]
    ),
)
