"""contract and plan: einsum's notation in front of the builder."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from . import notation
from .arrays import Key, Placed, aliases_of, describe, read_all, read_one
from .builder.cache import cached
from .builder.constants import PlanWithConstants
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
from .planner.request import Aliases
from .problem import Scaling
from .semirings import ORDINARY
from .units import parse_bytes

# Operands, for two steps to be the same.
_FEWEST_TO_SHARE = 4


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
    semiring: str = ORDINARY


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
    semiring: str = ORDINARY,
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
        conj = _positions(conj, "conj", len(operands))
    settings = dtype, casting, order, optimize, memory_limit, precision, device, engine, conj, tune, semiring
    default_device = os.environ.get(DEVICE_VARIABLE)
    may_share = len(operands) >= _FEWEST_TO_SHARE and len(set(pointers)) < len(pointers)
    aliases = aliases_of(pointers, keys[: len(operands)]) if may_share else ()
    try:
        variant = cached(_variant, subscripts, settings, default_device, keys, has_out, scaling, aliases)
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
    semiring: str = ORDINARY,
    constants: Iterable[int] = (),
) -> Plan:
    """Plan and compile what `contract` would compute. The operands and `out` are arrays or TensorDescriptors."""
    subscripts, operands = notation.split_arguments(subscripts, operands)
    given = operands if out is None else (*operands, out)
    # A descriptor stands for an array at an address of its own.
    found = [(-1 - n, t) if isinstance(t, TensorDescriptor) else read_one(t)[1:] for n, t in enumerate(given)]
    pointers, tensors = [pointer for pointer, _ in found], [tensor for _, tensor in found]
    settings = _Settings(dtype, casting, order, optimize, memory_limit, precision, device, engine, conj, tune, semiring)
    blueprint = _blueprint(subscripts, settings, tensors, out is not None)
    placed = described(tensors, blueprint.preference)
    example_out = None if out is None else placed[-1]._replace(writable=True)
    inputs = tuple(placed[: len(operands)])
    if positions := _positions(constants, "constants", len(operands)):
        for position in positions:
            if isinstance(operands[position], TensorDescriptor):
                raise OptionError(f"operand {position} is a constant, so it must be an array and not a descriptor")
        return PlanWithConstants(
            blueprint, inputs, example_out, {position: operands[position] for position in positions}
        )
    return cached(
        make_plan, blueprint, inputs, example_out, aliases_of(pointers, inputs) * (len(inputs) >= _FEWEST_TO_SHARE)
    )


def _variant(
    subscripts: Subscripts,
    settings: tuple[Any, ...],
    default_device: str | None,  # only a part of the cache's key
    keys: tuple[Key, ...],
    has_out: bool,
    scaling: Scaling,
    aliases: Aliases = (),
) -> Variant:
    arrays = [describe(key) for key in keys]
    workshop = Workshop(_blueprint(subscripts, _Settings(*settings), arrays, has_out))
    return Variant.for_arrays(workshop, arrays, has_out, scaling, calls=1, aliases=aliases)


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

    conjugated = set(_positions(settings.conj, "conj", len(terms)))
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
    specification = Specification(
        tuple(inputs), result, dtype, settings.casting, any_order=any_order, semiring=settings.semiring
    )
    preference = PlanPreference(
        optimize=settings.optimize,
        precision=settings.precision,
        device=settings.device,
        engine=settings.engine,
        tune=settings.tune,
    )
    limit = None if settings.memory_limit is None else parse_bytes(settings.memory_limit, "memory_limit")
    return Blueprint(specification, preference, limit)


def _positions(given: Any, option: str, count: int) -> tuple[int, ...]:
    try:
        positions = tuple(None if isinstance(position, bool) else operator.index(position) for position in given)
    except TypeError:
        positions = (None,)
    if None in positions:
        raise OptionError(f"{option} lists the positions of operands, such as (0,), not {given!r:.80}")
    if not set(positions) <= set(range(count)):
        raise OptionError(f"{option}={positions!r:.80} must list positions among the {count} operand(s), from 0")
    return cast(tuple[int, ...], positions)


def _refuse_unhashable(settings: _Settings) -> None:
    for option, value in settings._asdict().items():
        try:
            hash(value)
        except TypeError:
            raise OptionError(f"{option} cannot be {value!r:.80}") from None
