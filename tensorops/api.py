"""contract and plan: einsum's notation in front of the builder."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from . import notation
from .arrays import Key, Placed, describe, read_all, read_one
from .builder.cache import cached
from .builder.placement import described
from .builder.plans import Plan, make_plan
from .builder.preference import DEVICE_VARIABLE, PlanPreference, check_choice
from .builder.scalars import scaling_of
from .builder.specification import Specification, arithmetic_type
from .builder.variants import Variant
from .builder.workshop import Blueprint, Workshop
from .descriptor import TensorDescriptor
from .errors import OptionError
from .notation import Subscripts
from .planner import paths
from .problem import Scaling
from .units import parse_bytes


class _Settings(NamedTuple):
    dtype: Any = None
    casting: str = "safe"
    order: str = "C"
    optimize: Any = "auto"
    memory_limit: Any = None
    precision: str = "full"
    device: Any = None
    engine: str | None = None
    conj: Any = ()
    tune: bool = False


def contract(
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    dtype: Any = None,
    casting: str = "safe",
    order: str = "C",
    optimize: Any = "auto",
    memory_limit: int | str | None = None,
    precision: str = "full",
    device: str | None = None,
    engine: str | None = None,
    tune: bool = False,
    conj: Iterable[int] = (),
    stream: Any = None,
) -> Any:
    """Return alpha * einsum(subscripts, *operands) + beta * out, as a fresh array of the operands' kind or in `out`.

    Takes both of numpy.einsum's forms. Plans are cached, so it is safe in a loop. The options are
    described in docs/reference.md.
    """
    if type(subscripts) is not str:
        subscripts, operands = notation.split_arguments(subscripts, operands)
    has_out = out is not None
    owners, pointers, keys = read_all((*operands, out) if has_out else operands)
    scaling, alpha, beta = scaling_of(alpha, beta, has_out)
    if type(optimize) is not str:
        optimize = paths.frozen(optimize)
    if type(conj) is not tuple:
        conj = _positions(conj)
    settings = dtype, casting, order, optimize, memory_limit, precision, device, engine, conj, tune
    default_device = os.environ.get(DEVICE_VARIABLE)
    try:
        variant = cached(_variant, subscripts, settings, default_device, keys, has_out, scaling)
    except TypeError:
        _refuse_unhashable(_Settings(*settings))
        raise
    return variant.run(owners, pointers, out, alpha, beta, stream, None)


def plan(
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    casting: str = "safe",
    order: str = "C",
    optimize: Any = "auto",
    memory_limit: int | str | None = None,
    precision: str = "full",
    device: str | None = None,
    engine: str | None = None,
    tune: bool = False,
    conj: Iterable[int] = (),
) -> Plan:
    """Plan and compile what `contract` would compute. The operands and `out` are arrays or TensorDescriptors."""
    subscripts, operands = notation.split_arguments(subscripts, operands)
    tensors = [
        tensor if isinstance(tensor, TensorDescriptor) else read_one(tensor)[2]
        for tensor in (operands if out is None else (*operands, out))
    ]
    settings = _Settings(dtype, casting, order, optimize, memory_limit, precision, device, engine, conj, tune)
    blueprint = _blueprint(subscripts, settings, tensors, out is not None)
    placed = described(tensors, blueprint.preference)
    example_out = None if out is None else placed[-1]._replace(writable=True)
    return cached(make_plan, blueprint, tuple(placed[: len(operands)]), example_out)


def _variant(
    subscripts: Subscripts,
    settings: tuple[Any, ...],
    default_device: str | None,  # only a part of the cache's key
    keys: tuple[Key, ...],
    has_out: bool,
    scaling: Scaling,
) -> Variant:
    arrays = [describe(key) for key in keys]
    workshop = Workshop(_blueprint(subscripts, _Settings(*settings), arrays, has_out))
    return Variant.for_arrays(workshop, arrays, has_out, scaling, calls=1)


def _blueprint(
    subscripts: Subscripts, settings: _Settings, tensors: Sequence[TensorDescriptor | Placed], has_out: bool
) -> Blueprint:
    check_choice("order", settings.order, ("C", "F", "any"))
    layouts = [tensor.layout if isinstance(tensor, Placed) else tensor._layout() for tensor in tensors]
    out = layouts.pop() if has_out else None
    shapes = [layout.shape for layout in layouts]
    terms, output = notation.parse(subscripts, shapes)
    extents = notation.extents_of(terms, shapes)
    dtype = arithmetic_type(
        [layout.dtype for layout in layouts], out.dtype if out else None, settings.dtype, settings.casting
    )

    conjugated = set(_positions(settings.conj))
    if not conjugated <= set(range(len(terms))):
        raise OptionError(f"conj={settings.conj!r} must list positions among the {len(terms)} operand(s), from 0")
    conjugated ^= {n for n, tensor in enumerate(tensors) if isinstance(tensor, TensorDescriptor) and tensor.conjugated}
    inputs = [TensorDescriptor(term, layout.shape, layout.dtype) for term, layout in zip(terms, layouts)]
    inputs = [tensor.conj() if position in conjugated else tensor for position, tensor in enumerate(inputs)]

    shape = tuple(extents[mode] for mode in output)
    if out is not None and out.shape == shape:
        result = TensorDescriptor(output, shape, out.dtype, strides=out.compacted().strides)
    else:
        result = TensorDescriptor(output, shape, dtype, order="F" if settings.order == "F" else "C")
    result = result.conj() if len(terms) in conjugated else result
    any_order = settings.order == "any" and out is None
    specification = Specification(tuple(inputs), result, dtype, settings.casting, any_order=any_order)
    preference = PlanPreference(
        optimize=settings.optimize,
        precision=settings.precision,
        device=settings.device,
        engine=settings.engine,
        tune=settings.tune,
    )
    limit = None if settings.memory_limit is None else parse_bytes(settings.memory_limit, "memory_limit")
    return Blueprint(specification, preference, limit)


def _positions(conj: Any) -> tuple[int, ...]:
    try:
        positions = tuple(conj)
        if not any(isinstance(position, bool) for position in positions):
            return tuple(map(operator.index, positions))
    except TypeError:
        pass
    raise OptionError(f"conj lists the positions of operands, such as (0,), not {conj!r:.80}")


def _refuse_unhashable(settings: _Settings) -> None:
    for option, value in settings._asdict().items():
        try:
            hash(value)
        except TypeError:
            raise OptionError(f"{option} cannot be {value!r:.80}") from None
