"""A contraction with indices as a PyTorch function. A derivative is another, with gather and scatter changed over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch.autograd import forward_ad

from ... import caches
from ...arrays.indexed.positions import Positions, check_integers
from ...arrays.torch_adapter import TracedTensorError
from ...arrays.torch_private import internals, is_dynamo_reading, is_recorded, wants_gradient
from ...builder.specification import arithmetic_type
from ...calls import notes
from ...calls.indexed import Contraction, contraction_for
from ...core import dtypes
from ...core.indexed.expression import Expression, Lookup, Term
from ...core.semirings import ORDINARY
from .. import autograd as dense
from ..autograd.function import are_plain, awaited_looks
from ..autograd.labelled import spread
from ..autograd.lowering import lowered
from ..profile.observing import is_wanted, observe
from .contraction import Reading, prepared, subject_of
from .index import POSITIONS_ATTRIBUTE, as_tensor
from .passes import Library, in_passes, spoiled, within_bounds

_NARROW = frozenset([*dtypes.HALVES, "float32"])
_WORTH_ASKING_TERMS = 2**28


@dataclass(slots=True)
class Step:
    """A function's arguments are the operands, and then each index that is a tensor."""

    contraction: Contraction  # its options name the type
    extents: Sequence[int]
    indices: Sequence[Positions | None]  # None stands for the next of those tensors

    @property
    def operand_count(self) -> int:
        return len(self.contraction.expression.terms)

    def all_indices(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        rest = iter(tensors[self.operand_count :])
        return [next(rest) if index is None else index for index in self.indices]


@caches.bounded(1024)
def _typed(
    contraction: Contraction, types: tuple[torch.dtype, ...], autocast: torch.dtype | None, is_scaled: bool
) -> tuple[Contraction, dict[int, torch.dtype], torch.dtype]:
    """Give the contraction to run, the casts that come first, and the result's type, by a dense call's rules."""
    options, names = contraction.options, list(map(dtypes.name_of, types))
    dtype = arithmetic_type(names, None, options.dtype, options.casting)
    if autocast is not None and len(types) > 1 and options.dtype is None and dtype in _NARROW:
        dtype = dtypes.name_of(autocast)
        options = options._replace(precision="fp16" if dtype == "float16" else options.precision)
    casts = {n: getattr(torch, dtype) for n, name in enumerate(names) if not dtypes.can_cast(name, dtype)}
    # A sum could overflow float16 before alpha brought it down.
    options = options._replace(dtype="float32" if dtype == "float16" and is_scaled else dtype, casting="safe", conj=())
    return contraction_for(contraction.expression, contraction.names, options), casts, getattr(torch, dtype)


def contract(reading: Reading, operands: Sequence[Any], alpha: Any) -> torch.Tensor:
    values = [x if isinstance(x, torch.Tensor) else dense._as_tensor(x) for x in operands]
    autocast, is_scaled = None, not isinstance(alpha, int | float) or alpha != 1
    if internals().is_autocasting():
        kind = "cuda" if any(value.is_cuda for value in values) else "cpu"
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    contraction, casts, dtype = _typed(reading.contraction, tuple([x.dtype for x in values]), autocast, is_scaled)
    for position, own in casts.items():
        values[position] = values[position].to(own)
    for position in reading.contraction.options.conj:
        values[position] = values[position].conj()
    indices = prepared(reading, keeps_traced=True)
    for picked, index in enumerate(indices):
        if type(index) is not Positions:
            check_integers(dtypes.name_of(index.dtype), subject_of(contraction, picked))
            values.append(index)
    step = Step(contraction, reading.extents, [index if type(index) is Positions else None for index in indices])
    result = apply(step, *values)
    return dense._scaled(result, alpha, ORDINARY).to(dtype) if is_scaled else result


def apply(step: Step, *tensors: torch.Tensor) -> torch.Tensor:
    private = internals()
    if private.is_tracing() or torch.compiler.is_exporting():
        return _lowered(step, tensors)
    if private.is_transforming():
        return Transformable.apply(step, *tensors)
    if wants_gradient(tensors) or private.may_have_tangents():
        return Function.apply(step, *tensors)
    return _compute(step, tensors)


def run(step: Step, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    indices = step.indices
    if None in indices:
        given = [getattr(index, POSITIONS_ATTRIBUTE, index) for index in step.all_indices(tensors)]
        indices = prepared(Reading(step.contraction, step.extents, given))
    return step.contraction.run(tuple(tensors[: step.operand_count]), indices, step.extents)  # type: ignore[arg-type]


def _compute(step: Step, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if are_plain(tensors):
        try:
            return run(step, tensors)
        except TracedTensorError:  # A wrapper that has outlived its transform, which an operator unwraps.
            pass
    from .operator import as_operator

    return as_operator(step.contraction, step.extents, tensors[: step.operand_count], _index_tensors(step, tensors))


def _index_tensors(step: Step, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [as_tensor(index) if type(index) is Positions else index for index in step.all_indices(tensors)]


def _lowered(step: Step, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """In PyTorch's own indexing, for a program that is stored, and for batched gradients."""
    options, operands = step.contraction.options, tensors[: step.operand_count]
    device = max(operands, key=lambda tensor: tensor.device.type != "cpu").device
    indices = [index.to(device, torch.int64) for index in _index_tensors(step, tensors)]
    indices, are_good = within_bounds(torch, indices, step.extents)

    def product(gathered: Sequence[torch.Tensor], terms: Sequence[Term], output: Term) -> torch.Tensor:
        wide = getattr(torch, dtypes.arithmetic(options.dtype))
        own = dense.OperatorStep(tuple(terms), output, options._replace(dtype=dtypes.name_of(wide)))
        return lowered(own, [tensor.to(device, wide) for tensor in gathered])

    def added_at(shape: Sequence[int], places: tuple[torch.Tensor, ...], values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(shape).index_put(places, values, accumulate=True)

    library = Library(torch.permute, torch.Tensor.expand, partial(torch.arange, device=device), product, added_at)
    result = in_passes(step.contraction.expression, step.extents, operands, indices, library)
    return spoiled(torch, result.to(getattr(torch, options.dtype)), are_good, dtypes.KIND[options.dtype] in "fc")


def _applied(step: Step, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return _lowered(step, tensors) if any(map(internals().is_vectorised, tensors)) else apply(step, *tensors)


@caches.bounded(4096)
def _gradient(contraction: Contraction, position: int) -> Contraction:
    options = contraction.options._replace(order="C", optimize="auto")
    return contraction_for(contraction.expression.transposed(position), contraction.names, options)


def remember(ctx: Any, step: Step, tensors: Sequence[torch.Tensor]) -> None:
    """An operand is saved only if another one wants a gradient."""
    wanted = ctx.needs_input_grad[1:]
    ctx.step, count = step, sum(wanted)
    ctx.looks = [(t.shape, t.dtype, t.device) if own else None for t, own in zip(tensors, wanted)]
    ctx.save_for_backward(*[tensor if count > own else None for tensor, own in zip(tensors, wanted)])
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)
    ctx.where = notes.observed.note.where if notes.profiles and notes.observed.note else ""


def _awaited(ctx: Any) -> Sequence[Any]:
    if is_recorded():
        return ctx.looks
    return awaited_looks(ctx, math.prod(ctx.step.extents[len(ctx.step.indices) :]) >= _WORTH_ASKING_TERMS)


def _gradients(ctx: Any, gradient: torch.Tensor | None, looks: Sequence[Any]) -> list[torch.Tensor | None]:
    found: list[torch.Tensor | None] = [None] * len(looks)
    if gradient is None:
        return found
    step, saved = ctx.step, ctx.saved_tensors
    contraction = step.contraction
    if dtypes.is_complex(contraction.options.dtype):
        saved = [tensor if tensor is None else tensor.conj() for tensor in saved]
    for position, look in enumerate(looks):
        if look is None:
            continue
        (shape, dtype, device), own = look, _gradient(contraction, position)
        tensors = (gradient, *saved[:position], *saved[position + 1 :])
        compute = partial(_applied, Step(own, step.extents, step.indices), tensors)
        if not is_dynamo_reading() and is_wanted():
            where = f"{ctx.where} (backward)" if ctx.where else "a backward pass"
            values = observe(own.expression.show(own.names), tensors[: step.operand_count], compute, where=where)
        else:
            values = compute()
        if values.dtype != dtype or values.device != device:
            values = (values if dtype.is_complex or not values.is_complex() else values.real).to(device, dtype)
        modes, term = own.expression.output, contraction.expression.terms[position]
        found[position] = values if modes == term else spread(values, modes, term, shape)
    return found


def _tangent(step: Step, tensors: Sequence[torch.Tensor], tangents: Sequence[torch.Tensor | None]) -> torch.Tensor:
    rows = ((*tensors[:n], tangent, *tensors[n + 1 :]) for n, tangent in enumerate(tangents) if tangent is not None)
    return reduce(torch.add, (_applied(step, row) for row in rows))


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *tensors: torch.Tensor) -> torch.Tensor:
        remember(ctx, step, tensors)
        return _compute(step, tensors)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *_gradients(ctx, gradient, ctx.looks if is_dynamo_reading() else _awaited(ctx))

    @staticmethod
    def jvp(ctx: Any, _step: None, *tangents: torch.Tensor | None) -> torch.Tensor:
        return _tangent(ctx.step, ctx.saved_tensors, tangents)


class Transformable(Function):
    """In the form that torch.func needs, which takes several times as long to call."""

    @staticmethod
    def forward(step: Step, *tensors: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return _compute(step, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        remember(ctx, inputs[0], inputs[1:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *_gradients(ctx, gradient, ctx.looks)

    @staticmethod
    def jvp(ctx: Any, _step: None, *tangents: torch.Tensor | None) -> torch.Tensor:
        # PyTorch turns forward mode off in here, which would silently drop the tangents of an outer jvp.
        with internals().forward_mode_enabled():
            return _tangent(ctx.step, [forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors], tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], step: Step, *tensors: torch.Tensor) -> tuple[torch.Tensor, int]:
        contraction, batch, axes = step.contraction, len(step.extents), iter(in_dims[1:])

        def batched(term: Term) -> Term:
            axis = next(axes)
            return term if axis is None else (*term[:axis], batch, *term[axis:])

        terms, output, lookups = contraction.expression
        terms = tuple([batched(term) for term in terms])
        lookups = tuple(
            [own if step.indices[own.picked] else Lookup(own.picked, batched(own.modes)) for own in lookups]
        )
        options = contraction.options._replace(optimize="auto")
        contraction = contraction_for(Expression(terms, (batch, *output), lookups), (*contraction.names, "_"), options)
        return apply(Step(contraction, [*step.extents, info.batch_size], step.indices), *tensors), 0
