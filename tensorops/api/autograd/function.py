"""One step as a PyTorch function. Each of its derivatives is another step, so they can be taken again."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.autograd import forward_ad

from ... import caches
from ...arrays.torch_adapter import TracedTensorError
from ...arrays.torch_private import internals, is_dynamo_reading, is_recorded, wants_gradient
from ...builder.options import checked_once
from ...calls import notes
from ...calls.compiled import run_known
from ...calls.dispatcher import dispatcher_for
from ...core import dtypes
from ...core.errors import ShapeError
from ...core.semirings import ORDINARY
from ...planner.request import MANY_CALLS
from ..profile.observing import is_wanted, observe
from .labelled import PLAIN, hint, spread
from .lowering import lowered
from .steps import OperatorStep

_WORTH_ASKING_ELEMENTS = 2**22
_SPARSEST_VIEW, _LEAST_SPAN = 4, 2**20


def run(step: OperatorStep, tensors: Sequence[torch.Tensor], call_key: Any = None) -> torch.Tensor:
    options, calls = checked_once(step.options, len(tensors)), MANY_CALLS if step.is_planned else 1
    return dispatcher_for((step.terms, step.output), options, calls).call(tensors, call_key=call_key)


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    return PLAIN.issuperset(map(type, tensors)) and not is_recorded()


def _for_saving(tensor: torch.Tensor) -> torch.Tensor:
    """A saved view keeps all of its base alive until the backward pass, so a small part of a large one is copied.

    So is a tensor from inference mode, which PyTorch refuses to save.
    """
    if tensor.is_inference():
        return tensor.clone()
    if tensor.is_contiguous() or type(tensor) not in PLAIN or tensor.layout is not torch.strided:
        return tensor
    span = sum([(extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride())])
    return tensor.clone() if span > max(_SPARSEST_VIEW * tensor.numel(), _LEAST_SPAN) else tensor


def apply(step: OperatorStep, *tensors: torch.Tensor) -> torch.Tensor:
    private = internals()
    if private.is_transforming():
        return Transformable.apply(step, *tensors)
    # torch.jit.trace cannot save a Function, and the operator has derivatives of its own.
    if (wants_gradient(tensors) or private.may_have_tangents()) and not private.is_tracing():
        return Contraction.apply(step, *map(_for_saving, tensors))
    return _compute(step, tensors)


def _compute(step: OperatorStep, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if (result := run_known(step.call_key, tensors, ignores_autocast=True)) is not None:
        return result
    if are_plain(tensors):
        try:
            return run(step, tensors, step.call_key)
        except TracedTensorError:  # A wrapper that has outlived its transform, which an operator unwraps.
            pass
    return as_operator(step, tensors)


def as_operator(step: OperatorStep, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    from .operator import operator

    return operator(step.changed(order="F" if step.options.order == "F" else "C").text, list(tensors))


def remember(ctx: Any, step: OperatorStep, tensors: Sequence[torch.Tensor], wanted: Sequence[bool]) -> None:
    """In a sum of products, an operand is saved only if another one wants a gradient."""
    ctx.step, count = step, sum(wanted) + (step.options.semiring != ORDINARY)
    ctx.looks = [(t.shape, t.stride(), t.dtype, t.device) if own else None for t, own in zip(tensors, wanted)]
    ctx.save_for_backward(*[tensor if count > own else None for tensor, own in zip(tensors, wanted)])
    if internals().may_have_tangents() or internals().is_transforming():
        ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)
    ctx.where = notes.observed.note.where if notes.profiles and notes.observed.note else ""


@caches.bounded(1024)
def _long_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted([axis for axis, extent in enumerate(shape) if extent != 1], key=lambda axis: -strides[axis]))


@caches.bounded(4096)
def _gradient_step(text: str, position: int, axes: tuple[int, ...]) -> OperatorStep:
    """Contract the result's gradient with the other operands, onto those of the operand's modes that they have."""
    step = OperatorStep.parse(text)
    terms = (step.output, *step.terms[:position], *step.terms[position + 1 :])
    present, term = {mode for term in terms for mode in term}, step.terms[position]
    # Laid out like the operand, whose long `axes` come slowest first. Where the operand broadcasts, it is summed.
    output = tuple(mode for mode in dict.fromkeys(term[axis] for axis in axes) if mode in present)
    return step.changed(terms=terms, output=output, order="C", optimize=step.path_toward(position))


def gradient_step(step: OperatorStep, position: int, operand: torch.Tensor) -> OperatorStep:
    axes = _long_axes(tuple(map(hint, operand.shape)), tuple(map(hint, operand.stride())))
    return _gradient_step(step.text, position, axes)


def awaited_looks(ctx: Any, is_large: bool) -> Sequence[Any]:
    """Drop the operands whose gradients this pass will not use, such as weights when only inputs are asked for."""
    looks, is_awaited = ctx.looks, internals().is_awaited
    if len(looks) - looks.count(None) < 2:
        return looks
    # Asking about a leaf can take PyTorch a tenth of a millisecond.
    return [
        look if look is None or (hasattr(node, "variable") and not is_large) or is_awaited(node) else None
        for look, (node, _) in zip(looks, ctx.next_functions)
    ]


def _awaited(ctx: Any, gradient: torch.Tensor | None) -> Sequence[Any]:
    if type(gradient) not in PLAIN or gradient is None:
        return ctx.looks
    return awaited_looks(ctx, gradient.numel() >= _WORTH_ASKING_ELEMENTS)


def _apply_in_backward_pass(step: OperatorStep, tensors: Sequence[torch.Tensor], where: str) -> torch.Tensor:
    if not is_wanted():
        return apply(step, *tensors)
    where = f"{where} (backward)" if where else "a backward pass"
    return observe((step.terms, step.output), tensors, partial(apply, step, *tensors), where=where)


def gradients(ctx: Any, gradient: torch.Tensor | None, looks: Sequence[Any]) -> list[torch.Tensor | None]:
    found: list[torch.Tensor | None] = [None] * len(ctx.looks)
    if gradient is None:
        return found
    step, saved, is_vectorised = ctx.step, ctx.saved_tensors, internals().is_vectorised(gradient)
    if step.options.semiring != ORDINARY:
        from . import semirings

        return semirings.gradients(step, saved, gradient, [look is not None for look in looks])
    if dtypes.is_complex(step.options.dtype):
        saved = [tensor if tensor is None else tensor.conj() for tensor in saved]
    is_symbolic = type(gradient) not in PLAIN
    for position, look in enumerate(looks):
        if look is None:
            continue
        (shape, strides, dtype, device), term = look, step.terms[position]
        axes = (
            _long_axes(*(tuple(map(hint, sizes)) for sizes in look[:2])) if is_symbolic else _long_axes(shape, strides)
        )
        own = _gradient_step(step.text, position, axes)
        tensors = gradient, *saved[:position], *saved[position + 1 :]
        if is_vectorised:
            values = lowered(own, tensors)
        # The compiled path declines a call that wants a gradient itself, or that anyone watches.
        elif (values := run_known(own.call_key, tensors, ignores_autocast=True)) is None:
            values = _apply_in_backward_pass(own, tensors, ctx.where)
        if values.dtype != dtype or values.device != device:
            values = (values if dtype.is_complex or not values.is_complex() else values.real).to(device, dtype)
        is_whole = own.output == term and values.shape == shape
        found[position] = values if is_whole else spread(values, own.output, term, shape)
    return found


def tangent_of(
    step: OperatorStep, tensors: Sequence[torch.Tensor], tangents: Sequence[torch.Tensor | None]
) -> torch.Tensor:
    if step.options.semiring != ORDINARY:
        from . import semirings

        return semirings.tangent_of(step, tensors, tangents)
    given = ((n, tangent) for n, tangent in enumerate(tangents) if tangent is not None)
    rows, is_vectorised = ((*tensors[:n], t, *tensors[n + 1 :]) for n, t in given), internals().is_vectorised
    terms = (lowered(step, row) if any(map(is_vectorised, row)) else apply(step, *row) for row in rows)
    return reduce(torch.add, terms)


class Contraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: OperatorStep, *tensors: torch.Tensor) -> torch.Tensor:
        remember(ctx, step, tensors, ctx.needs_input_grad[1:])
        return _compute(step, tensors)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if is_dynamo_reading():  # Compiled autograd makes a graph of the backward pass.
            from . import for_dynamo

            return None, *for_dynamo.gradients(ctx.step.text, ctx.looks, gradient, *ctx.saved_tensors)
        return None, *gradients(ctx, gradient, _awaited(ctx, gradient))

    @staticmethod
    def jvp(ctx: Any, _step: None, *tangents: torch.Tensor | None) -> torch.Tensor:
        return tangent_of(ctx.step, ctx.saved_tensors, tangents)


def apply_known(step: OperatorStep, *tensors: torch.Tensor) -> torch.Tensor | None:
    """`apply`, for the compiled path, which has seen plain tensors that want a gradient. None if their shapes clash."""
    try:
        return _apply_plainly(step, *map(_for_saving, tensors))
    except ShapeError:
        return None


# Function.apply only prepares for torch.func before it calls this.
_apply_plainly = super(torch.autograd.Function, Contraction).apply


class Transformable(Contraction):
    """In the form that torch.func needs, which takes several times as long to call."""

    @staticmethod
    def forward(step: OperatorStep, *tensors: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return _compute(step, tensors)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients(ctx, gradient, ctx.looks)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        remember(ctx, inputs[0], inputs[1:], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _step: None, *tangents: torch.Tensor | None) -> torch.Tensor:
        # PyTorch turns forward mode off in here, which would silently drop the tangents of an outer jvp.
        with internals().forward_mode_enabled():
            return tangent_of(ctx.step, [forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors], tangents)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], step: OperatorStep, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, int]:
        batch = step.unused_mode
        terms = (
            term if axis is None else (*term[:axis], batch, *term[axis:]) for term, axis in zip(step.terms, in_dims[1:])
        )
        return apply(step.changed(terms=tuple(terms), output=(batch, *step.output), optimize="auto"), *tensors), 0
