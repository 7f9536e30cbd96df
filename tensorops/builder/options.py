"""The options of `contract` and `plan`, and the definition that they make with subscripts and arrays."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ..arrays import ArrayInfo
from ..core import notation
from ..core.descriptor import TensorDescriptor
from ..core.errors import OptionError
from ..core.notation import Subscripts
from ..core.semirings import ORDINARY
from ..core.units import parse_bytes
from .compiler import PlanDefinition
from .preference import PlanPreference, check_choice
from .specification import Specification, arithmetic_type


class Settings(NamedTuple):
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


def definition_of(
    subscripts: Subscripts, settings: Settings, tensors: Sequence[TensorDescriptor | ArrayInfo], has_out: bool
) -> PlanDefinition:
    check_choice("order", settings.order, ("C", "F", "any"))
    layouts = [tensor.layout if isinstance(tensor, ArrayInfo) else tensor._layout() for tensor in tensors]
    out = layouts.pop() if has_out else None
    shapes = [layout.shape for layout in layouts]
    terms, output = notation.parse(subscripts, shapes)
    extents = notation.extents_of(terms, shapes)
    dtype = arithmetic_type(
        [layout.dtype for layout in layouts], out.dtype if out else None, settings.dtype, settings.casting
    )

    conjugated = set(positions_of(settings.conj, "conj", len(terms)))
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
    return PlanDefinition(specification, preference, limit)


def positions_of(given: Any, option: str, count: int) -> tuple[int, ...]:
    try:
        positions = tuple(None if isinstance(position, bool) else operator.index(position) for position in given)
    except TypeError:
        positions = (None,)
    if None in positions:
        raise OptionError(f"{option} lists the positions of operands, such as (0,), not {given!r:.80}")
    if not set(positions) <= set(range(count)):
        raise OptionError(f"{option}={positions!r:.80} must list positions among the {count} operand(s), from 0")
    return cast(tuple[int, ...], positions)
