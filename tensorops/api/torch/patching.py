"""Putting our engines under PyTorch's own einsum and tensordot, for code that the user did not write.

The patch registers kernels for the two operators. So it reaches every caller, and no function of PyTorch's changes.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch

from ...arrays.torch_private import internals, is_recorded
from ...core.version import __version__
from ..autograd.labelled import PLAIN
from . import equations
from .choosing import contract_or_hand_back
from .symbolic import flattened, path_for

# In inference mode a call skips the first two.
_DISPATCH_KEYS = "AutogradCPU", "AutogradCUDA", "CPU", "CUDA"
# A compiled program may hold our operator, so PyTorch's disk cache must not give it to an unpatched process.
_CACHE_TAG = f"+tensorops-{__version__}"

_private = internals()
_pytorchs_einsum = _private.decomposed(torch.ops.aten.einsum.default)
_pytorchs_tensordot = _private.decomposed(torch.ops.aten.tensordot.default)
# The blocks of several threads or tasks end in any order.
_open_blocks: set[ExitStack] = set()
_undoing, _lock = ExitStack(), threading.Lock()
# Another thread may be inside a kernel when the patch ends, so the latest ones stay alive.
_recent_kernels: deque[Any] = deque(maxlen=256)
_patched_checkpoints: WeakSet[Any] = WeakSet()


class _Lowering(threading.local):
    is_under_way = False  # so the einsums that come now are its own steps


_lowering = _Lowering()


def _in_order(count: int) -> list[tuple[int, ...]]:
    return [(0, 1)] * (count - 1)


def _contract_path(equation: str, *operands: Any, optimize: Any) -> tuple[list[tuple[int, ...]], None]:
    """PyTorch asks opt_einsum for a path before the operator is reached, which takes longer than most calls.

    Where our kernel comes next, any path will do. The kernel finds the real one if it hands the call back.
    """
    is_plain = PLAIN.issuperset(map(type, operands)) and (operands[0].is_cuda or operands[0].is_cpu)
    is_next = is_plain and not is_recorded() and not _private.is_transforming()
    return _in_order(len(operands)) if is_next else path_for(equation, operands), None


def _by_pytorch(equation: str, operands: Sequence[torch.Tensor], path: list[int] | None) -> torch.Tensor:
    if path and path == flattened(_in_order(len(operands))) and torch.backends.opt_einsum.enabled:
        path = flattened(path_for(equation, operands))
    return _pytorchs_einsum(equation, operands, path=path)


def _run(equation: str, operands: tuple[torch.Tensor, ...], by_pytorch: Callable[..., Any], *arguments: Any) -> Any:
    if not PLAIN.issuperset(map(type, operands)) and _may_lower(operands):
        from .compiling import lowered

        _lowering.is_under_way = True
        try:
            return lowered(equation, *operands)
        finally:
            _lowering.is_under_way = False
    if _private.may_recompute():
        _patch_second_run()
    return contract_or_hand_back(equation, operands, False, by_pytorch, *arguments)


def _may_lower(operands: Sequence[torch.Tensor]) -> bool:
    """Whether these are torch.compile's stand-ins for plain tensors."""
    is_compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting() and not _lowering.is_under_way
    is_tagged = _CACHE_TAG in torch.compiler.config.cache_key_tag
    return is_compiling and is_tagged and all(type(x).__name__ in ("FakeTensor", "FunctionalTensor") for x in operands)


def _einsum(equation: str, operands: list[torch.Tensor], path: list[int] | None = None) -> torch.Tensor:
    if not operands:
        return _pytorchs_einsum(equation, operands, path=path)
    return _run(equation, tuple(operands), _by_pytorch, equation, operands, path)


def _tensordot(a: torch.Tensor, b: torch.Tensor, first_axes: list[int], second_axes: list[int]) -> torch.Tensor:
    equation = equations.of_tensordot((a.ndim, b.ndim), tuple(first_axes), tuple(second_axes))
    if equation is None:
        return _pytorchs_tensordot(a, b, first_axes, second_axes)
    return _run(equation, (a, b), _pytorchs_tensordot, a, b, first_axes, second_axes)


@contextmanager
def _patched() -> Iterator[None]:
    with patch():
        yield


def _patch_second_run() -> None:
    """A checkpoint's second run must reach us as its first did, even if the patch has ended by then."""
    checkpoint = _private.checkpoint()
    if checkpoint and not checkpoint.is_second_run and checkpoint.frame not in _patched_checkpoints:
        _patched_checkpoints.add(checkpoint.frame)
        checkpoint.wrap_second_run(_patched())


def _remove_tag() -> None:
    torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_CACHE_TAG, "")


def _install(undoing: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undoing.callback(_private.remove_kernels, library)
    for name, kernel in ("einsum", _einsum), ("tensordot", _tensordot):
        for key in _DISPATCH_KEYS:
            library.impl(name, kernel, key)
            if hasattr(torch.library, "get_kernel"):  # From PyTorch 2.9.
                _recent_kernels.append(torch.library.get_kernel(f"aten::{name}", key))
    torch.backends.opt_einsum.get_opt_einsum = lambda: SimpleNamespace(contract_path=_contract_path)
    undoing.callback(delattr, torch.backends.opt_einsum, "get_opt_einsum")
    torch.compiler.config.cache_key_tag += _CACHE_TAG
    undoing.callback(_remove_tag)


def patch() -> ExitStack:
    """From now on PyTorch's einsum and tensordot run on us. In a `with` statement, until the last such block ends."""
    block = ExitStack()
    with _lock:
        if not _open_blocks:
            with ExitStack() as undoing:
                _install(undoing)
                _undoing.push(undoing.pop_all())
        _open_blocks.add(block)
    block.callback(_end, block)
    return block


def _end(block: ExitStack) -> None:
    with _lock:
        _open_blocks.remove(block)
        if not _open_blocks:
            _undoing.close()


for _function in (_einsum, _tensordot, _contract_path):
    _private.keep_uncompiled(_function)
