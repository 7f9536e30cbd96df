"""Putting our engines under PyTorch's own einsum and tensordot, for code that the user did not write.

The patch registers kernels for the two operators. So it reaches every caller, and no public function changes.
Calls from Python take a short cut to the same kernels.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch.compiler import is_dynamo_compiling

from ...arrays.torch_private import internals, is_recorded
from ...calls import notes
from ...core.version import __version__
from ..autograd.labelled import PLAIN
from . import equations
from .choosing import SMALL, contract_or_hand_back, is_small_with_gradients, why_pytorch_is_quicker
from .symbolic import flattened, path_for

# In inference mode a call skips the first two.
_DISPATCH_KEYS = "AutogradCPU", "AutogradCUDA", "CPU", "CUDA"
# A compiled program may hold our operator, so PyTorch's disk cache must not give it to an unpatched process.
_CACHE_TAG = f"+tensorops-{__version__}"

_private = internals()
_pytorchs_einsum = _private.decomposed(torch.ops.aten.einsum.default)
_pytorchs_tensordot = _private.decomposed(torch.ops.aten.tensordot.default)
_BINDINGS = {name: getattr(_private.bindings, name) for name in ("einsum", "tensordot")}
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


def _run(
    equation: str, operands: tuple[torch.Tensor, ...], why_quicker: str, by_pytorch: Callable[..., Any], *arguments: Any
) -> Any:
    if not PLAIN.issuperset(map(type, operands)) and _may_lower(operands):
        from .compiling import lowered

        _lowering.is_under_way = True
        try:
            return lowered(equation, *operands)
        finally:
            _lowering.is_under_way = False
    if _private.may_recompute():
        _patch_second_run()
    return contract_or_hand_back(equation, operands, why_quicker, False, by_pytorch, *arguments)


def _may_lower(operands: Sequence[torch.Tensor]) -> bool:
    """Whether these are torch.compile's stand-ins for plain tensors."""
    is_compiling = bool(_private.compilation()) and not torch.compiler.is_exporting() and not _lowering.is_under_way
    is_tagged = _CACHE_TAG in torch.compiler.config.cache_key_tag
    return is_compiling and is_tagged and all(type(x).__name__ in ("FakeTensor", "FunctionalTensor") for x in operands)


def _einsum_kernel(equation: str, operands: Sequence[torch.Tensor], path: list[int] | None = None) -> torch.Tensor:
    if not operands:
        return _pytorchs_einsum(equation, operands, path=path)
    why = why_pytorch_is_quicker(equation, operands)
    return _run(equation, tuple(operands), why, _by_pytorch, equation, operands, path)


def _tensordot_kernel(a: torch.Tensor, b: torch.Tensor, first_axes: Any, second_axes: Any) -> torch.Tensor:
    equation = equations.of_tensordot((a.ndim, b.ndim), tuple(first_axes), tuple(second_axes))
    if equation is None:
        return _pytorchs_tensordot(a, b, first_axes, second_axes)
    why = SMALL if is_small_with_gradients(a, b) else why_pytorch_is_quicker(equation, (a, b))
    return _run(equation, (a, b), why, _pytorchs_tensordot, a, b, first_axes, second_axes)


def _may_skip_dispatcher(operands: Any) -> bool:
    """Whether it would do nothing before our kernel. A trip through it takes as long as a small einsum."""
    is_plain = type(operands) is tuple and PLAIN.issuperset(map(type, operands))
    return is_plain and not (is_dynamo_compiling() or _private.is_autocasting() or _private.is_tracing())


def _einsum_binding(equation: Any, operands: Any, *arguments: Any, **options: Any) -> torch.Tensor:
    """Stands for the C++ function that torch.einsum calls."""
    if arguments or type(equation) is not str or not _may_skip_dispatcher(operands):
        return _BINDINGS["einsum"](equation, operands, *arguments, **options)
    if options or not operands:
        return _einsum_kernel(equation, operands, **options)
    if (why := why_pytorch_is_quicker(equation, operands)) and not notes.profiles:
        return _pytorchs_einsum(equation, operands)
    return _run(equation, operands, why, _pytorchs_einsum, equation, operands)


def _tensordot_binding(a: Any, b: Any, first_axes: Any, second_axes: Any, **options: Any) -> torch.Tensor:
    are_listed = type(first_axes) in (list, tuple) and type(second_axes) in (list, tuple)
    if options or not (
        are_listed and {int}.issuperset(map(type, (*first_axes, *second_axes))) and _may_skip_dispatcher((a, b))
    ):
        return _BINDINGS["tensordot"](a, b, first_axes, second_axes, **options)
    if not notes.profiles and is_small_with_gradients(a, b):
        return _pytorchs_tensordot(a, b, first_axes, second_axes)
    return _tensordot_kernel(a, b, first_axes, second_axes)


_REPLACEMENTS: dict[str, Any] = {
    "einsum": (_einsum_kernel, _einsum_binding),
    "tensordot": (_tensordot_kernel, _tensordot_binding),
}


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


def _forget_kernels() -> None:
    for name in _REPLACEMENTS:
        _private.forget_kernels(getattr(torch.ops.aten, name).default)


def _install(undoing: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undoing.callback(_forget_kernels)
    undoing.callback(_private.remove_kernels, library)
    for name, (kernel, binding) in _REPLACEMENTS.items():
        setattr(_private.bindings, name, binding)
        undoing.callback(delattr, _private.bindings, name)
        for key in _DISPATCH_KEYS:
            library.impl(name, kernel, key)
            if hasattr(torch.library, "get_kernel"):  # From PyTorch 2.9.
                _recent_kernels.append(torch.library.get_kernel(f"aten::{name}", key))
    _forget_kernels()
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


_private.keep_uncompiled(_contract_path)
for _name, (_kernel, _binding) in _REPLACEMENTS.items():
    _private.keep_uncompiled(_kernel)
    _private.keep_uncompiled(_binding)
    _private.script_as(_binding, f"aten::{_name}")
