"""Handing a call to `autograd` when PyTorch must see it. torch.compile traces this code, so it stays plain."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..program.steps import Path
from .settings import Settings
from .workshop import Blueprint


def is_watched() -> bool:
    """Whether torch.compile or autocast is at work. Gradients and vmap show in the tensors themselves."""
    torch = sys.modules.get("torch")
    return torch is not None and (torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled())


def through_torch(
    form: tuple[Any, ...] | None, operands: Sequence[Any], alpha: Any, plainly: Callable[..., Any], *arguments: Any
) -> Any:
    """`form` leads the arguments of autograd.contract, or is None for a call that only `plainly` can make."""
    from .. import autograd

    torch = sys.modules["torch"]
    if form is not None and any(isinstance(operand, torch.Tensor) for operand in (*operands, alpha)):
        return autograd.contract(*form, alpha, *operands)
    return autograd.outside_the_graph(plainly, *arguments)


def is_zero(beta: Any) -> bool:
    return isinstance(beta, int | float) and beta == 0


def form_of(blueprint: Blueprint, path: Path) -> tuple[Any, ...] | None:
    """A plan as the leading arguments of autograd.contract, if it is a contraction that they can express."""
    specification, wishes = blueprint.specification, blueprint.preference
    inputs, output = specification.inputs, specification.output
    if (specification.reduce, specification.combine) != ("add", "mul"):
        return None
    is_fortran = len(output.modes) > 1 and output._layout().fastest_first == list(range(len(output.modes)))
    settings = Settings(
        dtype=specification.dtype,
        casting=specification.casting,
        order="any" if specification.any_order else "F" if is_fortran else "C",
        optimize=path,
        memory_limit=blueprint.memory_limit,
        conj=tuple(n for n, tensor in enumerate(inputs) if tensor.conjugated),
        semiring=specification.semiring,
        **{name: getattr(wishes, name) for name in ("precision", "device", "engine", "tune")},
    )
    subscripts = tuple(tensor.modes for tensor in inputs), output.modes
    return subscripts, tuple(settings), tuple((tensor.extents, tensor._dtype) for tensor in (*inputs, output))
