"""Contractions that PyTorch can see into: for gradients, torch.compile, vmap and autocast.

It is imported only once a call needs it, since it imports PyTorch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ... import caches
from ...arrays import to_host
from ...arrays.torch_private import refuse_recording
from ...builder.options import checked
from ...core import dtypes
from ...core.errors import DTypeError, OptionError, ShapeError, SubscriptError
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.semirings import ORDINARY
from .function import apply, are_plain, check_differentiable, hint
from .steps import Described, Steps, steps_of

_NARROW = (*dtypes.HALVES, "float32")


@torch.compiler.disable
def outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    refuse_recording()
    return function(*arguments)


def _check(given: Described, planned: Described, any_type: bool) -> None:
    if len(given) != len(planned):
        raise SubscriptError(f"the plan takes {len(planned)} operand(s) but {len(given)} were passed")
    for position, ((shape, dtype), (planned_shape, planned_dtype)) in enumerate(zip(given, planned)):
        if shape != planned_shape:
            raise ShapeError(f"operand {position} has shape {shape} but the plan is for {planned_shape}")
        if dtype != planned_dtype and not any_type:
            raise DTypeError(f"operand {position} is {dtype} but the plan is for {planned_dtype}")


@caches.bounded(512)
def _prepared(
    form: tuple[Subscripts, tuple[Any, ...], Described],
    looks: tuple[tuple[Any, torch.dtype], ...],
    autocast: torch.dtype | None,
    has_gradient: bool,
) -> tuple[dict[int, torch.dtype], tuple[int, ...], Steps, torch.dtype]:
    """The operands to cast first, those to conjugate, the steps, and the result's type."""
    subscripts, options, planned = form[0], checked(Options(*form[1]), len(looks)), form[2]
    given = tuple((tuple(shape), dtypes.name_of(dtype)) for shape, dtype in looks)
    # As torch.einsum: products of single precision or less, unless another type was asked for.
    natural = dtypes.promote(name for _, name in planned[:-1] or given)
    is_open = options.dtype == planned[-1][1] == natural if planned else options.dtype is None
    is_narrow = {natural, dtypes.promote(name for _, name in given)}.issubset(_NARROW)
    cheaper = autocast if len(given) > 1 and options.semiring == ORDINARY and is_open and is_narrow else None
    if planned:
        _check(given, planned[:-1], any_type=cheaper is not None)
    if cheaper is not None:
        precision = "fp16" if cheaper == torch.float16 else options.precision
        options = options._replace(dtype=dtypes.name_of(cheaper), casting="unsafe", precision=precision)
    if has_gradient:
        check_differentiable(options.semiring)
    steps = steps_of(subscripts, given, options, has_gradient, is_planned=bool(planned))
    dtype = steps[-1][1].options.dtype
    casts = {n: getattr(torch, dtype) for n, (_, name) in enumerate(given) if not dtypes.can_cast(name, dtype)}
    return casts, options.conj, steps, getattr(torch, planned[-1][1] if planned and cheaper is None else dtype)


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        return torch.from_numpy(to_host(array))
    return torch.from_dlpack(array)


def _concrete(value: Any) -> Any:
    """With dynamic shapes, torch.compile makes a symbol of every integer that it meets, labels too."""
    if isinstance(value, tuple):
        return tuple(map(_concrete, value))
    return int(value) if isinstance(value, torch.SymInt) else value


@torch.compiler.allow_in_graph
def contract(
    subscripts: Subscripts,
    options: tuple[Any, ...],
    planned: Described,
    axes: tuple[int, ...],
    alpha: Any,
    *operands: Any,
) -> Any:
    """`planned` is empty, or else describes a plan's operands and then its result. `axes`, if any, permute it."""
    values = [x if isinstance(x, torch.Tensor) else _as_tensor(x) for x in operands]
    form, looks = (subscripts, options, planned), tuple([(tensor.shape, tensor.dtype) for tensor in values])
    if not are_plain(values):
        form, looks = _concrete(form), tuple((tuple(map(hint, shape)), dtype) for shape, dtype in looks)
    kind = "cuda" if any(tensor.is_cuda for tensor in values) else "cpu"
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    has_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in values)
    casts, conjugated, steps, result_type = _prepared(form, looks, autocast, has_gradient)
    for position, dtype in casts.items():
        values[position] = values[position].to(dtype)
    for position in set(conjugated):
        values[position] = values[position].conj()
    for reads, step in steps:
        values.append(apply(step, *map(values.__getitem__, reads)))
    result = (
        values[-1]
        if isinstance(alpha, int | float) and alpha == 1
        else _scaled(values[-1], alpha, step.options.semiring)
    )
    result = result.permute(_concrete(axes)) if axes else result
    return result if result.dtype == result_type else result.to(result_type)


def _scaled(result: torch.Tensor, alpha: Any, semiring: str) -> torch.Tensor:
    if semiring != ORDINARY and (isinstance(alpha, torch.Tensor) or alpha != 1):
        raise OptionError(f"semiring={semiring!r} takes no alpha or beta")
    dtype = dtypes.name_of(result.dtype)
    if isinstance(alpha, torch.SymFloat | torch.SymInt):
        return result * alpha
    if not isinstance(alpha, torch.Tensor):
        number = alpha if isinstance(alpha, int | float | complex) else to_host(alpha).item()
        return result * dtypes.scalar_for(number, dtype, "alpha")
    if alpha.ndim or not dtypes.can_cast(dtypes.name_of(alpha.dtype), dtype, "same_kind"):
        raise DTypeError(f"alpha must be a number or a 0-d array that fits a result of type {dtype}")
    return (result * alpha).to(result.dtype)
