"""One step as a PyTorch function. Each of its derivatives is another step, so they can be taken again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import torch

from ..arrays.torch_kind import TracedTensorError
from ..builder.calls import call
from ..errors import ArrayError
from ..planner.request import MANY_CALLS
from ..semirings import ORDINARY
from .steps import Step

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def hint(size: Any) -> int:
    """An extent or stride; if torch.compile keeps it symbolic, its present value, with no promise that it stays."""
    return size if isinstance(size, int) else size.node.hint


def _run(step: Step, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return call(
        (step.terms, step.output), tensors, None, 1, 0, step.settings, None, MANY_CALLS if step.is_planned else 1
    )


@torch.library.custom_op("tensorops::contract", mutates_args=())
def _operator(step: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    return _run(Step.parse(step), tensors)


@_operator.register_fake
def _(text: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    step = Step.parse(text)
    extents: dict[int, Any] = {}
    for term, tensor in zip(step.terms, tensors):
        extents.update({mode: extent for mode, extent in zip(term, tensor.shape) if hint(extents.get(mode, 1)) == 1})
    like = max(tensors, key=lambda tensor: tensor.device.type != "cpu")
    shape, dtype = [extents[mode] for mode in step.output], getattr(torch, step.dtype)
    if step.order == "F":
        return like.new_empty(shape[::-1], dtype=dtype).permute(list(reversed(range(len(shape)))))
    return like.new_empty(shape, dtype=dtype)


def _are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    return all(type(tensor) in _PLAIN for tensor in tensors) and not torch.compiler.is_compiling()


def apply(step: Step, *tensors: torch.Tensor) -> torch.Tensor:
    if _are_plain(tensors):
        try:
            return _run(step, tensors)
        except TracedTensorError:
            pass
    return _Contraction.apply(step, *tensors)


@lru_cache(maxsize=512)
def _gradient_step(step: Step, position: int, fastest_last: tuple[int, ...]) -> Step:
    """Of the result's gradient and the other operands. It keeps those of the operand's modes that any of them has."""
    terms = (step.output, *step.terms[:position], *step.terms[position + 1 :])
    present = {mode for term in terms for mode in term}
    output = tuple(mode for mode in dict.fromkeys(fastest_last) if mode in present)
    return replace(step, terms=terms, output=output, order="C", optimize="auto")


def _spread(values: torch.Tensor, modes: Sequence[int], term: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    """To an operand's shape: repeated along the modes that it alone has, and zero off its diagonals."""
    extents, axes = dict(zip(term, shape)), list(modes)
    if missing := [mode for mode in extents if mode not in modes]:
        values, axes = values[(None,) * len(missing)], missing + axes
    values = values.expand([extents[mode] for mode in axes])
    for n, mode in enumerate(term):
        if mode in term[:n]:
            values = torch.diag_embed(values.movedim(axes.index(mode), -1))
            axes.remove(mode)
            axes += [mode, mode]
    # A diagonal's axes are interchangeable, so any pairing of them will do.
    order = sorted(range(len(axes)), key=axes.__getitem__)
    ranks = sorted(range(len(term)), key=term.__getitem__)
    return values.permute([order[ranks.index(axis)] for axis in range(len(term))])


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(step: Step, *tensors: torch.Tensor) -> torch.Tensor:
        if _are_plain(tensors):
            return _run(step, tensors)
        return _operator(replace(step, order="F" if step.order == "F" else "C").text, list(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.step, *tensors = inputs
        ctx.looks = [(t.shape, tuple(map(hint, t.stride())), t.dtype, t.device) for t in tensors]
        wanted = sum(ctx.needs_input_grad)
        ctx.save_for_backward(*(t if wanted > own else None for t, own in zip(tensors, ctx.needs_input_grad[1:])))
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        step, saved = ctx.step, [None if tensor is None else tensor.conj() for tensor in ctx.saved_tensors]
        gradients: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        for position, (term, (shape, strides, dtype, device)) in enumerate(zip(step.terms, ctx.looks)):
            if gradient is not None and ctx.needs_input_grad[1 + position]:
                # Laid out like the operand, or autograd would copy it. Where the operand broadcasts, it is summed.
                axes = sorted((axis for axis in range(len(term)) if hint(shape[axis]) != 1), key=lambda a: -strides[a])
                own = _gradient_step(_differentiable(step), position, tuple(term[axis] for axis in axes))
                values = apply(own, gradient, *saved[:position], *saved[position + 1 :])
                values = (values if dtype.is_complex or not values.is_complex() else values.real).to(device, dtype)
                gradients[1 + position] = _spread(values, own.output, term, shape)
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, _step: None, *tangents: torch.Tensor | None) -> torch.Tensor:
        step, saved = _differentiable(ctx.step), ctx.saved_tensors
        terms = (apply(step, *saved[:n], t, *saved[n + 1 :]) for n, t in enumerate(tangents) if t is not None)
        return reduce(torch.add, terms)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], step: Step, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, int]:
        batch = step.unused_mode
        terms = (
            term if axis is None else (*term[:axis], batch, *term[axis:]) for term, axis in zip(step.terms, in_dims[1:])
        )
        return apply(replace(step, terms=tuple(terms), output=(batch, *step.output), optimize="auto"), *tensors), 0


def _differentiable(step: Step) -> Step:
    if step.semiring != ORDINARY:
        raise ArrayError(f"semiring={step.semiring!r} has no gradient; pass tensor.detach()")
    return step
