"""Putting our einsum in the place of PyTorch's, for code that the user did not write."""

import threading
from contextlib import ExitStack
from typing import Any

import torch
from opt_einsum.backends import dispatch

from ...arrays.torch_private import internals
from . import einsum

_OPT_EINSUM_KEY = "tensordot", "torch"
# The blocks of several threads or tasks end in any order.
_open_blocks: set[ExitStack] = set()
_undoing, _lock = ExitStack(), threading.Lock()


def _tensordot(x: torch.Tensor, y: torch.Tensor, axes: Any = 2) -> torch.Tensor:
    """opt_einsum sends most of its steps to tensordot, and always names their axes."""
    is_checkpointed = not torch.compiler.is_dynamo_compiling() and internals().may_recompute()
    if is_checkpointed or isinstance(axes, int) or x.ndim + y.ndim > 52 or not axes[0]:
        return torch.tensordot(x, y, axes)
    partners = dict(zip(axes[1], axes[0]))
    first, second = list(range(x.ndim)), [partners.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    return einsum(x, first, y, second, [mode for mode in first + second if mode not in axes[0]])


def patch() -> ExitStack:
    """From now on `torch.einsum` is ours. In a `with` statement it is so until the last such block ends."""
    block, functions = ExitStack(), dispatch._cached_funcs
    with _lock:
        if not _open_blocks:
            _undoing.callback(internals().refresh_compiler_rules)
            _undoing.callback(setattr, torch, "einsum", torch.einsum)
            _undoing.callback(functions.__setitem__, _OPT_EINSUM_KEY, dispatch.get_func(*_OPT_EINSUM_KEY))
        internals().script_as(einsum, "aten::einsum")
        torch.einsum, functions[_OPT_EINSUM_KEY] = einsum, _tensordot
        _open_blocks.add(block)
    block.callback(_end, block)
    return block


def _end(block: ExitStack) -> None:
    with _lock:
        _open_blocks.remove(block)
        if not _open_blocks:
            _undoing.close()
