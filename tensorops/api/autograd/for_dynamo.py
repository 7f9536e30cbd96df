"""What torch.compile must be told. Importing this loads its compiler, which takes seconds, so eager calls do not."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ...arrays.torch_private import refuse_recording
from ...core import notation
from . import contract as _contract
from . import (
    function,
    operator,  # noqa: F401  # It must not be defined in the middle of a trace.
)
from .steps import OperatorStep

contract = torch.compiler.allow_in_graph(_contract)


@torch.compiler.allow_in_graph
def gradients(text: str, looks: Any, gradient: torch.Tensor | None, *saved: torch.Tensor | None) -> Any:
    ctx = SimpleNamespace(step=OperatorStep.parse(text), looks=looks, saved_tensors=saved, where="")
    return function.gradients(ctx, gradient, looks)


@torch.compiler.assume_constant_result
def terms_of(subscripts: notation.Subscripts, ranks: tuple[int, ...]) -> tuple[notation.Term, ...]:
    """torch.compile cannot trace the parser's regular expressions."""
    return notation.parse(subscripts, [(1,) * rank for rank in ranks])[0]


@torch.compiler.assume_constant_result
def as_numpy_reads(subscripts: str, ranks: tuple[int, ...]) -> str:
    return notation.as_numpy_reads(subscripts, ranks)


@torch.compiler.disable
def outside_the_graph(call: Callable[..., Any], *arguments: Any) -> Any:
    refuse_recording()
    return call(*arguments)
