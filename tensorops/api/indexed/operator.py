"""The operators that torch.compile keeps in its programs. No stored program holds them."""

import ast
from collections.abc import Sequence
from typing import Any

import torch

from ... import caches
from ...arrays import read_one
from ...arrays.indexed.libraries import library_for
from ...arrays.indexed.positions import Positions
from ...arrays.torch_private import internals, wants_gradient
from ...calls.indexed import Contraction, contraction_for
from ...core.indexed.expression import Expression, Lookup
from ...core.options import Options
from .autograd import Function, Step, remember, run
from .index import as_tensor

# Inductor's own graphs would copy an index to another tensor, which would then have to be prepared during the capture.
_TAGS = tuple(
    getattr(torch.Tag, name) for name in ("pt2_compliant_tag", "cudagraph_unsafe") if hasattr(torch.Tag, name)
)
_library = torch.library.Library("tensorops", "FRAGMENT")
_library.define("indexed_step(str step, SymInt[] extents, Tensor[] tensors) -> Tensor", tags=_TAGS)
_library.define("prepare_index(Tensor positions, SymInt size, str name) -> Tensor", tags=_TAGS)
_step_operator = torch.ops.tensorops.indexed_step.default
prepare_index = torch.ops.tensorops.prepare_index.default


@caches.bounded(1024)
def _text(contraction: Contraction) -> str:
    terms, output, lookups = contraction.expression
    options = contraction.options
    # An optimiser has no text. The dense step then finds its own order.
    options = (
        options
        if isinstance(options.optimize, str | bool) or type(options.optimize) is tuple
        else options._replace(optimize="auto")
    )
    return repr((terms, output, tuple(map(tuple, lookups)), contraction.names, tuple(options)))


@caches.bounded(1024)
def _contraction(text: str) -> Contraction:
    terms, output, lookups, names, options = ast.literal_eval(text)
    return contraction_for(Expression(terms, output, tuple(map(Lookup._make, lookups))), names, Options(*options))


def as_operator(
    contraction: Contraction, extents: Sequence[int], operands: Sequence[torch.Tensor], indices: Sequence[torch.Tensor]
) -> torch.Tensor:
    return _step_operator(_text(contraction), list(extents), [*operands, *indices])


def _step(text: str, extents: Sequence[int]) -> Step:
    contraction = _contraction(text)
    return Step(contraction, extents, [None] * len(contraction.expression.lookups))


def _outline(text: str, extents: Sequence[int], tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    contraction = _contraction(text)
    terms, output, _ = contraction.expression
    like = max(tensors[: len(terms)], key=lambda tensor: tensor.device.type != "cpu")
    shape, dtype = [extents[mode] for mode in output], getattr(torch, contraction.options.dtype)
    if contraction.options.order == "F":
        return like.new_empty(shape[::-1], dtype=dtype).permute(list(reversed(range(len(shape)))))
    return like.new_empty(shape, dtype=dtype)


class _Recorded(Function):
    """Goes on down PyTorch's dispatcher, so that a tracer below autograd still sees the operator."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        keys, text, extents = call
        remember(ctx, _step(text, extents), tensors)
        return _step_operator.redispatch(keys, text, extents, list(tensors))


def _under_autograd(keys: Any, text: str, extents: list[int], tensors: list[torch.Tensor]) -> torch.Tensor:
    below = keys.remove(keys.highestPriorityTypeId())
    if wants_gradient(tensors) or internals().may_have_tangents():
        return _Recorded.apply((below, text, extents), *tensors)
    return _step_operator.redispatch(below, text, extents, tensors)


def _prepared(array: torch.Tensor, size: int, name: str) -> torch.Tensor:
    """The result carries what is made of the positions to every step that reads it, backward too."""
    adapter, _, device, _ = read_one(array)[2]
    return as_tensor(Positions(array, size, f"index {name!r}"), library_for(adapter, device))


torch.library.register_kernel(
    _step_operator, None, lambda text, extents, tensors: run(_step(text, extents), tensors), lib=_library
)
torch.library.register_fake(_step_operator, _outline, lib=_library)
_library.impl("indexed_step", _under_autograd, "Autograd", with_keyset=True)
torch.library.register_kernel(prepare_index, None, _prepared, lib=_library)
torch.library.register_fake(
    prepare_index, lambda array, size, name: array.new_empty(array.shape, dtype=torch.int32), lib=_library
)
