"""contract and plan: einsum's notation in front of the builder."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..arrays import aliases_of, outline
from ..arrays.torch_adapter import TracedTensorError
from ..arrays.torch_private import is_dynamo_reading, is_watched, wants_gradient
from ..builder.definition import PlanDefinition, definition_of
from ..builder.options import checked, checked_once, positions_of
from ..builder.placement import described
from ..calls.cache import cached
from ..calls.dispatcher import FEWEST_TO_SHARE, dispatcher_for
from ..core import notation
from ..core.descriptor import TensorDescriptor
from ..core.errors import OptionError
from ..core.groups import Axes
from ..core.layout import axis_order, dense_strides
from ..core.notation import Subscripts
from ..core.options import Options
from ..core.semirings import ORDINARY
from ..planner import paths
from . import blocks, indexed, views
from .constants import PlanWithConstants
from .grouped import contract_grouped, grouping_of, split_all
from .grouped_plans import GroupedPlan
from .indexed import has_indices
from .plans import Plan, make_plan
from .quick_functions import quick_function
from .tracing import TRACES, is_zero, through_torch, trace_of

_SAFE, _C, _AUTO, _FULL, _NOTHING = "safe", "C", "auto", "full", ()
_NEUTRAL_OPTIONS = {
    **dict.fromkeys(("dtype", "memory_limit", "device", "engine", "sizes", "indices", "stream")),
    **{"casting": _SAFE, "order": _C, "optimize": _AUTO, "precision": _FULL, "semiring": ORDINARY},
    **{"tune": False, "strip_exponent": False, "conj": _NOTHING},
}


@quick_function(None, **{name: (value,) for name, value in _NEUTRAL_OPTIONS.items()})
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
    strip_exponent: bool = False,
    sizes: Mapping[Any, int] | None = None,
    indices: Mapping[str, Any] | None = None,
    stream: Any = None,
) -> Any:
    """Return alpha * einsum(subscripts, *operands) + beta * out, as a fresh array of the operands' kind or in `out`.

    Takes both of numpy.einsum's forms. Plans are cached, so it is safe in a loop. The options are
    described in docs/reference.md.
    """
    if type(subscripts) is not str:
        subscripts, operands = notation.split_arguments(subscripts, operands)
    # Tests of identity are the quickest, and call no method of whatever was passed.
    is_default = (
        not is_dynamo_reading()
        and (stream is None and dtype is None and casting is _SAFE)
        and (order is _C and optimize is _AUTO and memory_limit is None and precision is _FULL and device is None)
        and (engine is None and tune is False and conj is _NOTHING and semiring is ORDINARY and sizes is None)
        and (strip_exponent is False and indices is None)
    )
    call_key = subscripts if is_default else None
    notation.check_operand_count(len(operands))
    is_sparse, is_indexed = blocks.has_blocks(operands, out), has_indices(subscripts, indices)
    if not is_indexed and (sizes is not None or (isinstance(subscripts, str) and "(" in subscripts)):
        blocks.refuse_groups(is_sparse)
        grouping = grouping_of(subscripts, operands, sizes)
        if grouping is not None:
            return contract_grouped(
                contract,
                grouping,
                operands,
                out,
                order,
                alpha=alpha,
                beta=beta,
                dtype=dtype,
                casting=casting,
                optimize=optimize,
                memory_limit=memory_limit,
                precision=precision,
                device=device,
                engine=engine,
                tune=tune,
                conj=conj,
                semiring=semiring,
                strip_exponent=strip_exponent,
                stream=stream,
            )
    if type(optimize) is not str:
        optimize = paths.frozen(optimize)
    if type(conj) is not tuple or conj:
        conj = positions_of(conj, "conj", len(operands))
    options = dtype, casting, order, optimize, memory_limit, precision, device, engine, conj, tune, semiring
    given = options if strip_exponent is False else (*options, False, strip_exponent)
    if is_indexed:
        return indexed.contract(subscripts, operands, indices, sizes, given, out, alpha, beta, stream)
    if is_sparse:
        return blocks.contract(subscripts, operands, given, out, alpha, beta, stream)
    return contract_behind(call_key, subscripts, operands, given, out, alpha, beta, stream)


def contract_behind(
    call_key: Any,
    subscripts: Subscripts,
    operands: Sequence[Any],
    options: tuple[Any, ...],
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    stream: Any = None,
) -> Any:
    """`contract`, for a function that has tried the compiled path under `call_key`, if that is not None."""
    if TRACES and (trace := trace_of(operands, out, alpha, beta)):
        return trace.own_call(
            "contract", out, subscripts, operands, checked_once(options, len(operands)), out, alpha, beta, stream
        )
    if not is_watched() and not wants_gradient(operands):
        try:
            return _call(subscripts, operands, out, alpha, beta, options, stream, call_key)
        except TracedTensorError:
            pass
    form = (subscripts, options, (), ()) if out is None and stream is None and is_zero(beta) else None
    return through_torch(
        form, operands, alpha, _call, subscripts, operands, out, alpha, beta, options, stream, call_key=call_key
    )


def _call(
    subscripts: Subscripts,
    operands: Sequence[Any],
    out: Any,
    alpha: Any,
    beta: Any,
    given: tuple[Any, ...],
    stream: Any,
    call_key: Any = None,
) -> Any:
    dispatcher = dispatcher_for(subscripts, checked_once(given, len(operands)))
    return dispatcher.call(operands, out, alpha, beta, stream, None, call_key)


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
    strip_exponent: bool = False,
    sizes: Mapping[Any, int] | None = None,
    indices: Mapping[str, Any] | None = None,
    constants: Iterable[int] = (),
    **keywords: Any,
) -> Plan:
    """Plan and compile what `contract` would compute. The operands and `out` are arrays or TensorDescriptors.

    With a function in place of the subscripts, plan all that it computes from arguments like these and `keywords`.
    """
    options = Options(dtype, casting, order, optimize, memory_limit, precision, device, engine, conj, tune, semiring)
    if callable(subscripts):
        from .functions.plans import plan_function

        options = options._replace(strip_exponent=strip_exponent)
        return plan_function(subscripts, operands, keywords, options, constants, out=out, sizes=sizes, indices=indices)
    if keywords:
        raise TypeError(f"plan() got an unexpected keyword argument {next(iter(keywords))!r}")
    subscripts, operands = notation.split_arguments(subscripts, operands)
    notation.check_operand_count(len(operands))
    options = checked(options._replace(strip_exponent=strip_exponent), len(operands))
    positions = positions_of(constants, "constants", len(operands))
    if has_indices(subscripts, indices):
        from .indexed.plans import IndexedPlan

        if positions:
            raise OptionError("constants cannot be combined with indices; pass those operands to each call")
        return IndexedPlan(subscripts, operands, out, options, indices, sizes)
    if blocks.has_blocks(operands, out):
        blocks.refuse_groups(sizes is not None or (isinstance(subscripts, str) and "(" in subscripts))
        return blocks.module("plans").plan(subscripts, operands, out, options, positions)
    grouping = grouping_of(subscripts, operands, sizes)
    if grouping is None:
        return _plan(subscripts, operands, out, options, positions)
    output = grouping.output
    modes = tuple(axes.modes for axes in grouping.inputs), output.modes
    view = None if out is None else views.split(out, output, "out")
    merging = output if max(output.counts, default=0) > 1 else None
    if merging and order == "any":
        options = options._replace(order="C")
    plain = _plan(modes, split_all(operands, grouping.inputs), view, options, positions, merging)
    return GroupedPlan(plain, grouping, positions)


def _in_fortran_order(definition: PlanDefinition, axes: Axes) -> PlanDefinition:
    """With a result that is in Fortran's order once its modes are merged."""
    strides = views.split_strides(axes, dense_strides(axes.shape, axis_order(len(axes.shape), "F")))
    output = TensorDescriptor(axes.modes, axes.extents, definition.specification.output._dtype, strides=strides)
    return replace(definition, specification=replace(definition.specification, output=output))


def _plan(
    subscripts: Subscripts,
    operands: Sequence[Any],
    out: Any,
    options: Options,
    positions: Sequence[int],
    merging: Axes | None = None,
) -> Plan:
    given = operands if out is None else (*operands, out)
    # A descriptor stands for an array at an address of its own.
    found = [(-1 - n, t) if isinstance(t, TensorDescriptor) else outline(t) for n, t in enumerate(given)]
    pointers, tensors = [pointer for pointer, _ in found], [tensor for _, tensor in found]
    definition = definition_of(subscripts, options, tensors, out is not None)
    if merging and out is None and options.order == "F":
        definition = _in_fortran_order(definition, merging)
    placed = described(tensors, definition.options)
    example_out = None if out is None else placed[-1]._replace(writable=True)
    inputs = tuple(placed[: len(operands)])
    if positions:
        for position in positions:
            if isinstance(operands[position], TensorDescriptor):
                raise OptionError(f"operand {position} is a constant, so it must be an array and not a descriptor")
        return PlanWithConstants(
            definition, inputs, example_out, {position: operands[position] for position in positions}
        )
    return cached(
        make_plan, definition, inputs, example_out, aliases_of(pointers, inputs) * (len(inputs) >= FEWEST_TO_SHARE)
    )
