"""The operator that exported and traced programs hold. Its name, its schema and a step's text are a stored format.

PyTorch may decompose it. For torch.export it then becomes standard operators, and otherwise our step operator.
"""

import torch

from ...arrays.torch_private import internals
from ...core import dtypes
from . import contract
from .labelled import hint
from .lowering import lowered
from .step_operator import step_operator
from .steps import Described, OperatorStep

_library = torch.library.Library("tensorops", "FRAGMENT")
_library.define("contract(str step, Tensor[] tensors) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
operator = torch.ops.tensorops.contract.default


def _decomposed(text: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    step = OperatorStep.parse(text)
    if step.options.dtype is None:
        return _replayed(step, tensors)
    return lowered(step, tensors) if internals().is_lowering() else step_operator(text, tensors)


def _replayed(step: OperatorStep, tensors: list[torch.Tensor]) -> torch.Tensor:
    """A step that names no type is a whole call, which autocast may change. A tensor after its operands is alpha."""
    count = len(step.terms)
    operands, alpha = tensors[:count], tensors[count] if len(tensors) > count else 1
    options = step.options
    planned: Described = ()
    if step.is_planned:
        given = tuple((tuple(map(hint, x.shape)), dtypes.name_of(x.dtype)) for x in operands)
        options = options._replace(dtype=dtypes.promote(dtype for _, dtype in given))
        planned = (*given, ((), options.dtype))
    return contract((step.terms, step.output), options, planned, (), alpha, *operands, is_replayed=True)


_library.impl("contract", _decomposed, "CompositeImplicitAutograd")
# vmap does not decompose an operator by itself.
_library.impl("contract", _decomposed, "FuncTorchDynamicLayerFrontMode")
