"""Handing a call to `autograd` when PyTorch must see it. torch.compile traces this code, so it stays plain."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..builder.definition import PlanDefinition
from ..program.steps import Path


def through_torch(
    form: tuple[Any, ...] | None, operands: Sequence[Any], alpha: Any, plainly: Callable[..., Any], *arguments: Any
) -> Any:
    """`form` has the leading arguments of autograd.contract, or is None if only `plainly` will do."""
    from . import autograd

    torch = sys.modules["torch"]
    if form is not None and any(isinstance(operand, torch.Tensor) for operand in (*operands, alpha)):
        return autograd.contract(*form, alpha, *operands)
    return autograd.outside_the_graph(plainly, *arguments)


def is_zero(beta: Any) -> bool:
    return isinstance(beta, int | float) and beta == 0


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
