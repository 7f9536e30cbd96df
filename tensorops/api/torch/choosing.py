"""Who runs a call of the drop-in or of the patch: we, or PyTorch and why."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ... import caches
from ...arrays.torch_private import internals, is_recorded, wants_gradient
from ...calls import notes
from ...calls.compiled import run_known
from ...calls.first_calls.by_pytorch import CUBLAS_TILE
from ...core.errors import ArrayError, OutOfMemoryError, ShapeError
from ...core.options import Options
from ...core.units import round_up
from ..autograd.labelled import PLAIN
from ..contraction import contract_behind
from ..profile.observing import is_wanted, observe
from . import equations

# By whether TF32 is allowed. The device is named so that TENSOROPS_DEVICE does not move a model's work.
OPTIONS = {
    (kind, is_allowed): tuple(Options(precision="tf32" if is_allowed and kind == "cuda" else "full", device=kind))
    for kind in ("cpu", "cuda")
    for is_allowed in (False, True)
}
# Our derivatives are written in Python and PyTorch's in C++. Two operands repay that from so many elements, on the
# CPU and on a GPU. For more operands, PyTorch's search for a path takes longer still. On a GPU the limit is for
# tensordot alone: einsum records so many views that it costs the host more than we do.
_FEWEST_WITH_GRADIENTS = 2**15, 2**21
# A GPU does so many multiply-adds in less time than our derivatives cost the host.
_MOST_IN_A_SHORT_PRODUCT = 2**30
# PyTorch's BLAS is ahead of the CPU's loops on matrices with such sides, once its call is repaid.
_LEAST_BLAS_SIDE, _LEAST_BLAS_WORK = 64, 2**22
# Products of fewer elements are quicker with us, on the CPU and on a GPU.
_FEWEST_IN_A_PRODUCT = 2**15, 2**21
SMALL, ONE_PRODUCT = "it is small and needs gradients", "it is one product that needs no copy"
# For each checkpoint, the calls that ran on us in its first run.
_first_runs: WeakKeyDictionary[Any, set[Any]] = WeakKeyDictionary()
_private = internals()


def _needs_gradient(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.requires_grad or b.requires_grad) and torch.is_grad_enabled() and not _private.is_tracing()


def is_small_with_gradients(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_plain = type(a) in PLAIN and type(b) in PLAIN
    return is_plain and _needs_gradient(a, b) and a.numel() + b.numel() < _FEWEST_WITH_GRADIENTS[a.is_cuda]


@caches.bounded(4096)
def _is_product_for_pytorch(equation: str, is_cuda: bool, is_complex: bool, *shapes: tuple[int, ...]) -> bool:
    if not (found := equations.as_one_product(equation, *shapes)):
        return False
    batch, *sides = found
    if not is_cuda:
        return min(sides) >= _LEAST_BLAS_SIDE and math.prod(found) >= _LEAST_BLAS_WORK
    # A later gradient may be what `misleads_bmm` describes, so the operands' strides cannot rule that out.
    if is_complex and batch > 1:
        return False
    return sides[-1] == 1 or batch * math.prod(map(round_up, sides, CUBLAS_TILE)) < _MOST_IN_A_SHORT_PRODUCT


def why_pytorch_is_quicker(equation: str, operands: Sequence[Any]) -> str:
    """Empty if it is not. The answer depends on no earlier call."""
    is_one_operation = equations.is_one_operation(equation)
    if len(operands) != 2 or type(operands[0]) not in PLAIN or type(operands[1]) not in PLAIN:
        return equations.ONE_OPERATION if is_one_operation else ""
    a, b = operands
    has_derivatives, is_cuda = _needs_gradient(a, b), a.is_cuda
    # For each derivative of an outer product, PyTorch writes all the terms and then sums them.
    if is_one_operation and not (has_derivatives and a.is_cpu and equations.is_outer_product(equation)):
        return equations.ONE_OPERATION
    if is_cuda and not has_derivatives:
        return ""
    elements = a.numel() + b.numel()
    if has_derivatives and not is_cuda and elements < _FEWEST_WITH_GRADIENTS[is_cuda]:
        return SMALL
    if elements < _FEWEST_IN_A_PRODUCT[is_cuda] or a.is_nested or b.is_nested or _private.is_tracing():
        return ""
    return ONE_PRODUCT if _is_product_for_pytorch(equation, is_cuda, a.is_complex(), a.shape, b.shape) else ""


def contract_or_hand_back(
    equation: str,
    operands: Sequence[Any],
    why_quicker: str,
    is_overridden: bool,
    by_pytorch: Callable[..., Any],
    *arguments: Any,
) -> torch.Tensor:
    """`why_quicker` is the answer of `why_pytorch_is_quicker`, and `by_pytorch` takes the `arguments`.

    `is_overridden` tells that a subclass or a mode has a rule of its own.
    """
    outcome: torch.Tensor | str = why_quicker
    is_saved_by_hooks = _private.may_recompute()
    is_usual = not (outcome or is_saved_by_hooks or is_overridden)
    if is_usual and (result := run_known((equation, _private.allows_tf32(), "torch"), operands)) is not None:
        return result
    if is_wanted():
        again = partial(contract_or_hand_back, equation, operands, why_quicker, is_overridden, by_pytorch, *arguments)
        return observe(equation, operands, again)
    if not outcome and is_saved_by_hooks:
        outcome = _in_checkpoint(equation, operands, is_overridden)
    elif not outcome:
        outcome = _onlooker(is_overridden) or _contracted(equation, operands)
    if not isinstance(outcome, str):
        return outcome
    notes.handed_back("torch", outcome)
    return by_pytorch(*arguments)


def _onlooker(is_overridden: bool) -> str:
    """Who must see PyTorch's own operators. Empty if nobody must."""
    if is_overridden:
        return "a subclass or a mode has __torch_function__"
    if _private.is_transforming():
        return "torch.func transforms it"
    return "PyTorch traces or counts its operators" if is_recorded() else ""


def _contracted(equation: str, operands: Sequence[Any], may_hand_back: bool = True) -> torch.Tensor | str:
    """The result, or the reason why PyTorch must take the call."""
    if reason := equations.unfit(operands):
        return reason
    subscripts = equations.read(equation, tuple([operand.ndim for operand in operands]))
    if isinstance(subscripts, str):
        return subscripts
    if not all(map(torch.numel, operands)):
        return "an operand is empty"
    allows_tf32 = _private.allows_tf32()
    call_key = equation, allows_tf32, "torch"
    if _private.may_recompute() and (result := run_known(call_key, operands)) is not None:
        return result
    try:
        return contract_behind(call_key, subscripts, operands, OPTIONS[operands[0].device.type, allows_tf32])
    except (ArrayError, OutOfMemoryError, ShapeError) as error:
        if not may_hand_back:
            raise
        return str(error)


def _in_checkpoint(equation: str, operands: Sequence[Any], is_overridden: bool) -> torch.Tensor | str:
    """A checkpoint pairs the tensors that its two runs save by position, and we save others than PyTorch does.

    So each call of the second run goes where it went in the first, whatever patch or mode has begun or ended since.
    """
    if (checkpoint := _private.checkpoint()) is None:
        return "hooks take the saved tensors, and may count on PyTorch's"
    call = checkpoint.saved_count, equation, wants_gradient(operands)
    if checkpoint.is_second_run:
        was_ours = call in _first_runs.get(checkpoint.frame, ())
        return _contracted(equation, operands, False) if was_ours else "PyTorch had it in the checkpoint's first run"
    outcome = _onlooker(is_overridden) or _contracted(equation, operands)
    if not isinstance(outcome, str):
        _first_runs.setdefault(checkpoint.frame, set()).add(call)
    return outcome
