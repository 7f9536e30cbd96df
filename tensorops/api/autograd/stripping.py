"""`strip_exponent` with derivatives. The exponent is a constant, so the mantissa has the value's, over 10**exponent.

An intermediate that lies high in its type's range has a gradient that lies low. So the whole call is one function,
within which gradients and tangents have exponents of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from ...arrays.torch_private import internals, wants_gradient
from ...builder.options import checked_once
from ...calls.dispatcher import dispatcher_for
from ...core.dtypes import ITEMSIZE
from ...core.errors import ArrayError
from ...core.exponents import ZERO_OFFSET, Goal
from ...planner.request import MANY_CALLS
from . import scaled
from .function import apply, are_plain, gradient_step
from .labelled import hint, spread
from .lowering import lowered
from .scaled import Scaled
from .steps import OperatorStep, Steps

_COPIED_SHARE = 1 / 2
# Just above 10, so that the smallest elements are not scaled down only to be scaled up again.
_RESULT_LEVEL = 5
# A recorded program may run on other extents than it was recorded with.
_MOST_TERMS_OF_A_SYMBOLIC_SUM = 2**40


def _run(step: OperatorStep, tensors: Sequence[torch.Tensor]) -> Scaled:
    """On our own engines and passes. Modes are numbered afresh, so that the like steps of a chain share one plan."""
    numbers: dict[int, int] = {}
    *terms, output = (tuple(numbers.setdefault(m, len(numbers)) for m in term) for term in (*step.terms, step.output))
    options = checked_once(step.options, len(tensors))._replace(strip_exponent=Goal.HIGH)
    dispatcher = dispatcher_for((tuple(terms), output), options, MANY_CALLS if step.is_planned else 1)
    mantissa, exponent = dispatcher.call(tensors)
    # Without its offsets, the exponent of a zero gives its derivatives their scale.
    return Scaled(mantissa, exponent - (exponent / ZERO_OFFSET).round() * ZERO_OFFSET)


def _has_room_for_copies(step: OperatorStep, tensors: Sequence[torch.Tensor]) -> bool:
    """Scaled copies are saved for the next derivative. What is recorded has its memory planned by its compiler."""
    limit = step.options.memory_limit
    if limit is None or not are_plain(tensors):
        return True
    return sum(tensor.numel() for tensor in tensors) * ITEMSIZE[step.options.dtype] <= _COPIED_SHARE * limit


def _term_count(step: OperatorStep, tensors: Sequence[torch.Tensor]) -> int:
    summed: dict[int, int] = {}
    for tensor, term in zip(tensors, step.terms):
        for mode, extent in zip(term, tensor.shape):
            if mode not in step.output:
                if isinstance(extent, torch.SymInt):
                    return _MOST_TERMS_OF_A_SYMBOLIC_SUM
                summed[mode] = max(summed.get(mode, 0), hint(extent))
    return math.prod(summed.values())


def _product(step: OperatorStep, inputs: Sequence[Scaled]) -> Scaled:
    """One step. If PyTorch is watching, it sees operations that it can differentiate and record."""
    tensors, private = [tensor for tensor, _ in inputs], internals()
    is_vectorised = any(map(private.is_vectorised, tensors))
    is_followed = wants_gradient(tensors) or private.is_transforming() or private.may_have_tangents() or is_vectorised
    if are_plain(tensors) and not is_followed:
        result = _run(step, tensors)
    elif len(tensors) <= 2 and _has_room_for_copies(step, tensors):
        typed = [Scaled(tensor.to(getattr(torch, step.options.dtype)), exponent) for tensor, exponent in inputs]
        tensors, exponent = scaled.balanced(step, typed, _term_count(step, tensors))
        return Scaled(lowered(step, tensors) if is_vectorised else apply(step, *tensors), exponent)
    elif is_vectorised:
        raise ArrayError("strip_exponent=True in slices has no derivative under vectorize=True; use torch.func")
    elif not are_plain(tensors):
        raise ArrayError("PyTorch cannot record strip_exponent=True where memory_limit leaves no room for steps")
    else:
        result = Scaled(*_OneStep.apply(_Network([(tuple(range(len(tensors))), step)]), *tensors))
    return Scaled(result.tensor, sum((exponent for _, exponent in inputs), result.exponent))


@dataclass(frozen=True, eq=False)
class _Network:
    """Each value, whether an operand or a step's result, is read by one step."""

    steps: Steps

    def result(self, operands: Sequence[torch.Tensor]) -> Scaled:
        values = dict(enumerate(map(scaled.unscaled, operands)))
        for number, (reads, step) in enumerate(self.steps, len(operands)):
            values[number] = _product(step, [values.pop(n) for n in reads])
        return scaled.at_level(values.popitem()[1], _RESULT_LEVEL)

    def _values(self, operands: Sequence[torch.Tensor]) -> list[Scaled]:
        """All but the result. They are computed again, so a call holds no memory until its derivatives are taken."""
        values = list(map(scaled.unscaled, operands))
        for reads, step in self.steps[:-1]:
            values.append(_product(step, [values[n] for n in reads]))
        return values

    def gradients(
        self, operands: Sequence[torch.Tensor], gradient: Scaled, wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        values, is_wanted = self._values(operands), list(wanted)
        for reads, _ in self.steps:
            is_wanted.append(any(is_wanted[n] for n in reads))
        found = {len(values): gradient}
        for number, (reads, step) in reversed(list(enumerate(self.steps, len(operands)))):
            arriving = found.pop(number, None)
            conjugates = [Scaled(values[n].tensor.conj(), values[n].exponent) for n in reads]
            for position, n in enumerate(reads):
                if arriving and is_wanted[n]:
                    like = values[n].tensor
                    own = gradient_step(step, position, like)
                    tensor, exponent = _product(own, [arriving, *conjugates[:position], *conjugates[position + 1 :]])
                    if n < len(operands):
                        tensor = scaled.shifted(tensor, exponent)
                        tensor = (tensor if like.is_complex() else tensor.real).to(like.device, like.dtype)
                    found[n] = Scaled(spread(tensor, own.output, step.terms[position], like.shape), exponent)
        return [found[n].tensor if n in found else None for n in range(len(operands))]

    def tangent(self, operands: Sequence[torch.Tensor], given: Sequence[torch.Tensor | None]) -> Scaled:
        values = self._values(operands)
        tangents = {n: scaled.unscaled(tangent) for n, tangent in enumerate(given) if tangent is not None}
        for number, (reads, step) in enumerate(self.steps, len(operands)):
            rows = [
                [tangents.pop(n) if n == varied else values[n] for n in reads] for varied in reads if varied in tangents
            ]
            if rows:
                tangents[number] = scaled.total([_product(step, row) for row in rows])
        return tangents.popitem()[1]


class _Stripped(torch.autograd.Function):
    """Returns a mantissa and a binary exponent."""

    generate_vmap_rule = True

    @staticmethod
    def forward(network: _Network, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(network.result(operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.network = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1], *inputs[1:])
        ctx.save_for_forward(output[1], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _exponent: Any) -> tuple[torch.Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        exponent, *operands = ctx.saved_tensors
        return None, *ctx.network.gradients(operands, Scaled(gradient, -exponent), ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _network: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, None]:
        # PyTorch turns forward mode off in here, which would silently drop the tangents of an outer jvp.
        with internals().forward_mode_enabled():
            exponent, *operands = (forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors)
            tangent = ctx.network.tangent(operands, tangents)
            return scaled.shifted(tangent.tensor, tangent.exponent - exponent.detach()), None


class _OneStep(_Stripped):
    """A step that only our own passes can scale, since it has over two inputs or no room for their copies."""

    generate_vmap_rule = False

    @staticmethod
    def forward(network: _Network, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(scaled.total([_run(network.steps[0][1], operands)]))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, tuple[int, int]]:
        """Each member has an exponent of its own."""
        members = (
            _OneStep.apply(*(x if axis is None else x.select(axis, n) for x, axis in zip(arguments, in_dims)))
            for n in range(info.batch_size)
        )
        return tuple(map(torch.stack, zip(*members))), (0, 0)


def follow_stripped(steps: Steps, operands: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    # A stored program cannot hold a Function.
    if torch.compiler.is_exporting() or internals().is_tracing():
        return scaled.in_decimal(_Network(steps).result(operands))
    mantissa, exponent = _Stripped.apply(_Network(steps), *operands)
    return scaled.in_decimal(Scaled(mantissa, exponent.detach()))
