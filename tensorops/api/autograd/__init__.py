"""Contractions that PyTorch can see into: for gradients, torch.compile, vmap and autocast.

It is imported only once a call needs it, since it imports PyTorch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import caches
from ...arrays import to_host
from ...arrays.torch_private import internals, wants_gradient
from ...builder.options import checked_once
from ...builder.specification import check_operands
from ...calls.cache import bindings
from ...calls.compiled import Arguments, PublishedFunction, key_of
from ...core import dtypes
from ...core.errors import DTypeError, OptionError, ShapeError
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.semirings import ORDINARY, SEMIRINGS, Semiring, needs_signs_checked, negative_operand
from ...planner.paths.given_trees import SlicedPath
from ...planner.paths.quick import likeness
from . import algebra
from .function import apply, apply_known, are_plain, as_operator
from .labelled import diagonal, hint
from .steps import Described, OperatorStep, Steps, steps_of
from .stripping import follow_stripped

_NARROW = (*dtypes.HALVES, "float32")
_MOST_REMEMBERED = 4096
_RECORDABLE_ALPHAS = (Real, torch.SymInt, torch.SymFloat, torch.Tensor)


class _Prepared(NamedTuple):
    casts: dict[int, torch.dtype]  # by the operand's position
    conjugated: frozenset[int]
    steps: Steps
    result_type: torch.dtype
    follows_autocast: bool  # by its own casts, or by those of what made its operands
    strips_exponent: bool
    semiring: Semiring
    guards_signs: bool  # where derivatives are taken


_remembered: caches.Bounded[Any, _Prepared] = caches.dictionary(_MOST_REMEMBERED)


def _prepare(
    form: tuple[Subscripts, Options, Described],
    looks: Sequence[tuple[Any, torch.dtype]],
    autocast: torch.dtype | None,
    has_gradient: bool,
    is_scaled: bool,
) -> _Prepared:
    subscripts, options, planned = form
    given = tuple((tuple(shape), dtypes.name_of(dtype)) for shape, dtype in looks)
    # As torch.einsum: products of single precision or less, unless another type was asked for.
    natural = dtypes.promote(name for _, name in planned[:-1] or given)
    is_open = options.dtype == planned[-1][1] == natural if planned else options.dtype is None
    is_narrow = {natural, dtypes.promote(name for _, name in given)}.issubset(_NARROW)
    is_product = len(given) > 1 and options.semiring == ORDINARY and not options.strip_exponent
    cheaper = autocast if is_product and is_open and is_narrow else None
    if planned:
        check_operands(given, planned[:-1], any_type=cheaper is not None)
    if cheaper is not None:
        precision = "fp16" if cheaper == torch.float16 else options.precision
        options = options._replace(dtype=dtypes.name_of(cheaper), casting="unsafe", precision=precision)
    if is_scaled and options.strip_exponent:
        raise OptionError("strip_exponent=True takes no alpha or beta")
    steps = steps_of(subscripts, given, options, has_gradient, is_planned=bool(planned))
    dtype, semiring = steps[-1][1].options.dtype, SEMIRINGS[options.semiring]
    result_type = planned[-1][1] if planned and cheaper is None else dtype
    if len(steps) > 1:
        held = dtypes.held_type(dtype, options.precision, semiring.reduce)
        steps = [(reads, step.changed(dtype=held)) for reads, step in steps]
    # As in a plain call, a sum is rounded last. In float16 it could overflow before alpha brought it down.
    if (dtype in dtypes.HALVES and result_type != dtype) or (dtype == "float16" and is_scaled):
        steps[-1] = steps[-1][0], steps[-1][1].changed(dtype="float32")
    casts = {n: getattr(torch, dtype) for n, (_, name) in enumerate(given) if not dtypes.can_cast(name, dtype)}
    conjugated, strips = frozenset(options.conj), bool(options.strip_exponent)
    follows_autocast = is_open and is_narrow and not strips
    guards = needs_signs_checked(options.semiring, dtype) and dtypes.KIND[dtype] == "f"
    return _Prepared(casts, conjugated, steps, getattr(torch, result_type), follows_autocast, strips, semiring, guards)


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        return torch.from_numpy(to_host(array))
    return torch.from_dlpack(array)


def _concrete(value: Any) -> Any:
    """With dynamic shapes, torch.compile makes a symbol of every integer that it meets, labels too."""
    if isinstance(value, tuple):
        return tuple(map(_concrete, value))
    return int(value) if isinstance(value, torch.SymInt) else value


def _guard_signs(steps: Steps, operands: list[torch.Tensor]) -> None:
    """A step of two operands takes any signs, but the next step and the search for the best term do not."""
    can_raise = are_plain(operands) and not internals().is_transforming()
    for reads, step in steps:
        for position, term in zip(reads, step.terms):
            if position >= len(operands):
                continue
            operand = operands[position]
            if not can_raise or operand.is_cuda:
                operands[position] = algebra.guarded(operand.to(getattr(torch, step.options.dtype)))
            elif (diagonal(operand.detach(), term)[0] < 0).any():
                raise negative_operand(position)


def _follow(prepared: _Prepared, values: list[torch.Tensor]) -> Any:
    for position, dtype in prepared.casts.items():
        values[position] = algebra.cast(values[position], dtype, prepared.semiring)
    for position in prepared.conjugated:
        values[position] = values[position].conj()
    if prepared.strips_exponent:
        return follow_stripped(prepared.steps, values)
    is_differentiated = prepared.guards_signs and (wants_gradient(values) or internals().may_have_tangents())
    if is_differentiated or (prepared.guards_signs and len(prepared.steps) > 1):
        _guard_signs(prepared.steps, values)
    for reads, step in prepared.steps:
        values.append(apply(step, *[values[n] for n in reads]))
    return values[-1]


def _must_repeat(operands: Sequence[torch.Tensor]) -> bool:
    """A checkpoint pairs the tensors that its two runs save by position, so the steps may not depend on a cache."""
    return len(operands) > 2 and internals().may_recompute()


def _follow_known(prepared: _Prepared, *operands: torch.Tensor) -> torch.Tensor | None:
    """For the compiled path, which has seen that the call is like the one that was prepared."""
    if _must_repeat(operands):
        return None
    try:
        return _follow(prepared, list(operands))
    except ShapeError:
        return None


def _cast_and_apply(casts: dict[int, torch.dtype], step: OperatorStep, *operands: torch.Tensor) -> torch.Tensor | None:
    """The usual call under autocast."""
    return apply_known(step, *[x.to(casts[n]) if n in casts else x for n, x in enumerate(operands)])


def _known_function(prepared: _Prepared, has_gradient: bool) -> Callable[..., torch.Tensor | None]:
    reads, step = prepared.steps[0]
    is_bare = step.options.semiring == ORDINARY and not (prepared.conjugated or prepared.strips_exponent)
    if has_gradient and is_bare and len(prepared.steps) == 1 and tuple(reads) == (0, 1):
        return partial(_cast_and_apply, prepared.casts, step) if prepared.casts else partial(apply_known, step)
    return partial(_follow_known, prepared)


def contract(
    subscripts: Subscripts,
    options: tuple[Any, ...],
    planned: Described,
    axes: tuple[int, ...],
    alpha: Any,
    *operands: Any,
    call_key: Any = None,
    is_replayed: bool = False,
) -> Any:
    """`planned` is empty, or else describes a plan's operands and then its result. `axes`, if any, permute it.

    A call is replayed if it comes from a stored program's operator, and then it must not become that operator again.
    """
    values = [x if isinstance(x, torch.Tensor) else _as_tensor(x) for x in operands]
    looks, is_plain = [(tensor.shape, tensor.dtype) for tensor in values], are_plain(values)
    if not is_plain:
        subscripts, options, planned = _concrete((subscripts, options, planned))
        looks = [(tuple(map(hint, shape)), dtype) for shape, dtype in looks]
    form = subscripts, checked_once(options, len(values)), planned
    kind, has_gradient = "cpu", False
    for tensor in values:
        kind, has_gradient = "cuda" if tensor.is_cuda else kind, has_gradient or tensor.requires_grad
    # torch.jit.trace checks itself by tracing again without gradients, and wants the same steps.
    has_gradient = has_gradient and (is_plain or not internals().is_tracing())
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    is_scaled = not isinstance(alpha, (int, float)) or alpha != 1
    manner = autocast, has_gradient and torch.is_grad_enabled(), is_scaled
    # Reuse the steps of similar extents. Each step checks the real extents when it runs.
    is_limited = form[1].memory_limit is not None or type(form[1].optimize) is SlicedPath
    is_exact = bool(planned) or not is_plain or form[1].deterministic or is_limited or _must_repeat(values)
    key = form, manner, is_exact, *[(likeness(shape, is_exact), dtype) for shape, dtype in looks]
    if (prepared := _remembered.get(key)) is None:
        prepared = _remembered.keep(key, _prepare(form, looks, *manner))
    is_stored = not is_plain and not is_replayed and (torch.compiler.is_exporting() or internals().is_tracing())
    if is_stored and prepared.follows_autocast and autocast is None and isinstance(alpha, _RECORDABLE_ALPHAS):
        ((_, whole),) = _prepare(form, looks, None, has_gradient=False, is_scaled=False).steps
        result = _recorded_without_type(whole, values, alpha)
        return result.permute(_concrete(axes)) if axes else result
    try:
        result = _follow(prepared, values)
    except ShapeError:
        _prepare(form, looks, *manner)  # It raises the same error in the user's own labels.
        raise
    if prepared.strips_exponent:
        return (result[0].permute(_concrete(axes)), result[1]) if axes else result
    # Publish only under gradients or autocast. For other calls this key belongs to the entry that launches them.
    is_followed = (manner[1] or autocast is not None) and all(isinstance(x, torch.Tensor) for x in operands)
    if (
        call_key is not None
        and is_followed
        and not is_exact
        and not is_scaled
        and (known := key_of(Arguments(call_key, operands, ignores_autocast=False), is_exact=False))
    ):
        bindings.keep(known, PublishedFunction, _known_function(prepared, manner[1])).publish(known)
    if is_scaled:
        result = _scaled(result.to(torch.promote_types(result.dtype, prepared.result_type)), alpha, form[1].semiring)
    result = result.permute(_concrete(axes)) if axes else result
    return algebra.cast(result, prepared.result_type, prepared.semiring)


def _recorded_without_type(step: OperatorStep, tensors: list[torch.Tensor], alpha: Any) -> torch.Tensor:
    """Record the call with no type, so that autocast can choose one when the program runs.

    Alpha goes along, since it comes before the rounding.
    """
    if isinstance(alpha, torch.Tensor):
        tensors = [*tensors, alpha]
    elif not isinstance(alpha, Real) or alpha != 1:
        tensors = [*tensors, torch.scalar_tensor(alpha, dtype=torch.float32, device="cpu")]
    return as_operator(step.changed(dtype=None), tensors)


def _scaled(result: torch.Tensor, alpha: Any, semiring: str) -> torch.Tensor:
    if semiring != ORDINARY and (isinstance(alpha, torch.Tensor) or alpha != 1):
        raise OptionError(f"semiring={semiring!r} takes no alpha or beta")
    dtype = dtypes.name_of(result.dtype)
    if isinstance(alpha, torch.SymFloat | torch.SymInt):
        return result * alpha
    if not isinstance(alpha, torch.Tensor):
        number = alpha if isinstance(alpha, (int, float, complex)) else to_host(alpha).item()
        return result * dtypes.scalar_for(number, dtype, "alpha")
    if alpha.ndim or not dtypes.can_cast(dtypes.name_of(alpha.dtype), dtype, "same_kind"):
        raise DTypeError(f"alpha must be a number or a 0-d array that fits a result of type {dtype}")
    return (result * alpha).to(result.dtype)
