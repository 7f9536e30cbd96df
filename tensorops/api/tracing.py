"""Handing a call to PyTorch or JAX when it must see it. torch.compile traces this code, so it stays plain."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ..arrays.torch_private import is_dynamo_reading, loaded_torch, refuse_recording
from ..builder.definition import PlanDefinition
from ..program.steps import Path

# For each thread that is planning a function: the trace that takes the calls on its stand-ins.
TRACES: dict[int, Any] = {}


def through_torch(
    form: tuple[Any, ...] | None,
    operands: Sequence[Any],
    alpha: Any,
    plainly: Callable[..., Any],
    *arguments: Any,
    call_key: Any = None,
) -> Any:
    """`form` has the leading arguments of autograd.contract, or is None if only `plainly` will do."""
    if not is_dynamo_reading() and _has_jax_tracer((*operands, alpha)):
        if form is None:
            return plainly(*arguments)  # Reading the tracer raises the error that says what it cannot take.
        from .jax.traced import contract

        return contract(*form, alpha, *operands)
    torch = loaded_torch()
    has_tensors = any(isinstance(operand, torch.Tensor) for operand in (*operands, alpha))
    if is_dynamo_reading():
        from .autograd import for_dynamo

        if form is not None and has_tensors:
            return for_dynamo.contract(*form, alpha, *operands)
        return for_dynamo.outside_the_graph(plainly, *arguments)
    if form is not None and has_tensors:
        return _eager_contract()(*form, alpha, *operands, call_key=call_key)
    if has_tensors:
        refuse_recording()
    return plainly(*arguments)


def trace_of(*values: Any) -> Any:
    """The trace of the function that is being planned, if it must see a call on these values."""
    trace = TRACES.get(threading.get_ident())
    return trace if trace is not None and trace.must_see(values) else None


def _has_jax_tracer(values: Sequence[Any]) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(value, jax.core.Tracer) for value in values)


@cache
def _eager_contract() -> Callable[..., Any]:
    from .autograd import contract

    return contract


def is_zero(beta: Any) -> bool:
    return isinstance(beta, (int, float)) and beta == 0


def form_of(definition: PlanDefinition, path: Path) -> tuple[Any, ...] | None:
    """A plan as `through_torch` takes it, if it is a contraction."""
    specification = definition.specification
    inputs, output = specification.inputs, specification.output
    if (specification.reduce, specification.combine) != ("add", "mul"):
        return None
    # The result is computed in C order of its modes as they lie in memory, and then viewed.
    axes = tuple(range(len(output.modes)) if specification.any_order else output._layout().fastest_first[::-1])
    options = definition.options._replace(
        dtype=specification.dtype,
        casting=specification.casting,
        order="any" if specification.any_order else "C",
        optimize=path,
        conj=tuple(n for n, tensor in enumerate(inputs) if tensor.conjugated),
        semiring=specification.semiring,
    )
    restoring = () if list(axes) == sorted(axes) else tuple(map(axes.index, range(len(axes))))
    subscripts = tuple(tensor.modes for tensor in inputs), tuple(output.modes[axis] for axis in axes)
    return (
        subscripts,
        tuple(options),
        tuple((tensor.extents, tensor._dtype) for tensor in (*inputs, output)),
        restoring,
    )
