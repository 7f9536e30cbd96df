"""Every private name of PyTorch that tensorops uses, each with what to do in a release that lacks it.

torch.compile reads the functions at the top, and they must answer it before they reach a private name.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, reduce
from typing import Any, NamedTuple

from ..core.errors import ArrayError, UnsupportedError


def loaded_torch() -> Any:
    """None unless the program has imported PyTorch."""
    return sys.modules.get("torch")


def _imported_torch() -> Any:
    import torch

    return torch


# torch.compile reads the second function in place of the first. It would walk through sys.modules, and fail if
# another thread imported something just then.
loaded_torch._torchdynamo_inline = _imported_torch  # type: ignore[attr-defined]


def is_compiler_loaded() -> bool:
    """Until it is, nothing can be compiling. Loading it takes seconds."""
    return "torch._dynamo" in sys.modules


def is_dynamo_reading() -> bool:
    torch = loaded_torch()
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_recorded() -> bool:
    """Whether PyTorch wants to see every operation: to compile, export, trace or count it."""
    return bool(loaded_torch().compiler.is_compiling() or internals().dispatch_modes() or internals().is_tracing())


def is_watched() -> bool:
    """Whether PyTorch must see the call, whatever its tensors. Ordinary gradients show in the tensors themselves."""
    return loaded_torch() is not None and (
        is_recorded() or internals().is_autocasting() or internals().is_transforming()
    )


def wants_gradient(values: Iterable[Any]) -> bool:
    torch = loaded_torch()
    if torch is not None and torch.is_grad_enabled():
        for value in values:
            if isinstance(value, torch.Tensor) and value.requires_grad:
                return True
    return False


def refuse_recording() -> None:
    """A trace would leave out a call that PyTorch cannot see, and give garbage when it is run."""
    if internals().is_tracing() or internals().is_making_fx():
        raise ArrayError("PyTorch can trace only a contraction of tensors with no out=, stream=, workspace= or batch")


def _find(root: Any, path: str) -> Any:
    return reduce(lambda parent, name: getattr(parent, name, None), path.split("."), root)


def _assume_so(*arguments: Any) -> bool:
    """Believing that PyTorch is watching only makes a call slower."""
    return True


def _assume_not(*arguments: Any) -> bool:
    """For questions that only choose the words of an error, or what a profiler shows."""
    return False


class Checkpoint(NamedTuple):
    """One of the two runs of a checkpointed function."""

    frame: Any  # the same in both runs
    is_second_run: bool
    saved_count: int  # of the tensors that this run has saved so far

    def wrap_second_run(self, decorator: Callable[[Any], Any]) -> None:
        self.frame.recompute_fn = decorator(self.frame.recompute_fn)


class Internals:
    def __init__(self, torch: Any) -> None:
        self._torch, self._forward_mode = torch, torch.autograd.forward_ad
        self.bindings = torch._VF  # the C++ functions behind torch.functional
        self._numbers: dict[Any, int] = {}  # for the types that autocast has had

        def find(path: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
            return _find(torch._C, path) or otherwise

        self.dispatch_modes = find("_len_torch_dispatch_stack", _assume_so)
        self.is_tracing = find("_is_tracing", torch.jit.is_tracing)
        self.is_autocasting = find("_is_any_autocast_enabled", _assume_so)
        self.is_transforming = find("_are_functorch_transforms_active", _assume_so)
        self.is_transformed = find("_functorch.is_functorch_wrapped_tensor", _assume_so)
        self.is_vectorised = find("_functorch.is_legacy_batchedtensor", _assume_not)
        self._saving_hooks = find("_autograd._top_saved_tensors_default_hooks", self._probe_saving_hooks)
        self._precision_of = _find(torch._C, "_get_fp32_precision_getter")
        self._will_run = find("_will_engine_execute_node", _assume_so)
        # Inside it no TorchFunctionMode, such as a default device, adds microseconds to each look at a tensor.
        self.without_function_modes = find("DisableTorchFunction", nullcontext)
        self.has_function_modes = find("_is_torch_function_mode_enabled", _assume_not)
        self.is_profiling = find("_autograd._profiler_enabled", _assume_not)
        # Before PyTorch 2.13, torch.compiler.is_compiling is false while a captured graph is traced further.
        self.compilation = _find(torch, "_guards.CompileContext.try_get") or torch.compiler.is_compiling
        self.is_all_zeros = find("TensorBase._is_zerotensor", _assume_not)
        self.is_deterministic = find("_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
        self.is_forward_mode_enabled = find("_is_fwd_grad_enabled", _assume_so)
        self.mark_written: Callable[[Iterable[Any]], None] = find(
            "_increment_version", torch.autograd.graph.increment_version
        )
        # The private one is forty times quicker.
        self.current_stream: Callable[[int], int] = find(
            "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
        )
        # These take a shape, strides and a type. The private ones take half as long.
        self.empty_on_host = find(
            "_dynamo.guards._empty_strided_cpu",
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
        )
        self.empty_on_gpu = find(
            "_dynamo.guards._empty_strided_cuda",
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
        )

    def is_awaited(self, node: Any) -> bool:
        """Whether the backward pass that is under way will use a gradient that it passes to this node."""
        try:
            return self._will_run(node)
        except RuntimeError:  # It is a leaf whose gradient torch.autograd.grad returns, or no pass is under way.
            return True

    def may_recompute(self) -> bool:
        """Whether hooks take what is saved for the backward pass, as in both runs of a checkpointed function."""
        return bool(self._saving_hooks(False))

    def _probe_saving_hooks(self, ignores_tracing: bool) -> bool:
        try:
            with self._torch.autograd.graph.disable_saved_tensors_hooks("PyTorch refuses this while there are hooks"):
                return False
        except RuntimeError:
            return True

    def allows_tf32(self) -> bool:
        """In a GPU's products of single precision. PyTorch has two sets of switches, and the newer reflects both."""
        if self._precision_of is None:
            return self._torch.backends.cuda.matmul.allow_tf32
        return self._precision_of("cuda", "matmul") == "tf32"

    def has_only_device_modes(self) -> bool:
        """Whether all that intercepts PyTorch's functions is a default device, which means nothing to einsum."""
        modes = _find(self._torch.overrides, "_get_current_function_mode_stack")
        return modes is not None and all(type(mode).__name__ == "DeviceContext" for mode in modes())

    def script_as(self, function: Callable[..., Any], operator: str) -> None:
        """Have TorchScript take a call of `function` for one of PyTorch's operators."""
        if register := _find(self._torch.jit, "_builtins._register_builtin"):
            register(function, operator)

    def keep_uncompiled(self, function: Callable[..., Any]) -> None:
        """Below a frame that it has given up, torch.compile would compile this function anew for each equation."""
        frames = _find(self._torch._C, "_dynamo.eval_frame")
        if set_strategy := _find(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            set_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))

    def decomposed(self, operator: Any) -> Callable[..., Any]:
        """PyTorch's own kernel for an operator, whatever is registered over it."""
        return partial(operator._op_dk, self._torch.DispatchKey.CompositeImplicitAutograd)

    def remove_kernels(self, library: Any) -> None:
        library._destroy()

    def forget_kernels(self, operator: Any) -> None:
        """torch.compile remembers which kernel an operator has. For one that is gone it would drop the gradients."""
        operator._dispatch_cache.clear()

    def checkpoint(self) -> Checkpoint | None:
        """The run of `torch.utils.checkpoint` that takes what is saved now. None under any other hooks."""
        hooks, kind = self._saving_hooks(False), _find(self._torch, "utils.checkpoint._CheckpointFrame")
        try:
            pack = inspect.unwrap(hooks[0])
            held = dict(zip(pack.__code__.co_freevars, (cell.cell_contents for cell in pack.__closure__)))
            frame = held["frame"] if "frame" in held else held["target_frame_ref"]()
            saved = len(frame.weak_holders) if "frame" in held else frame.recomp_counter[held["gid"]]
            is_known = type(frame) is kind and callable(frame.recompute_fn)
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
        return Checkpoint(frame, "frame" not in held, saved) if is_known else None

    def autocast_state(self) -> int:
        """A number that tells the settings of autocast apart."""
        torch, state = self._torch, 0
        for kind in ("cuda", "cpu"):
            state = state << 8 | (
                torch.is_autocast_enabled(kind)
                and self._numbers.setdefault(torch.get_autocast_dtype(kind), len(self._numbers) + 1)
            )
        return state

    def is_making_fx(self) -> bool:
        mode_of, key = (_find(self._torch._C, path) for path in ("_get_dispatch_mode", "_TorchDispatchModeKey.PROXY"))
        return bool(self.dispatch_modes() if mode_of is None or key is None else mode_of(key))

    def is_lowering(self) -> bool:
        """Whether an exported program is being decomposed. Only then does torch.export functionalise it."""
        mode_of = _find(self._torch._C, "_get_dispatch_mode")
        key = _find(self._torch._C, "_TorchDispatchModeKey.FUNCTIONAL")
        return self._torch.compiler.is_exporting() and (mode_of is None or key is None or bool(mode_of(key)))

    def may_have_tangents(self) -> bool:
        """Whether forward-mode differentiation is under way."""
        return getattr(self._forward_mode, "_current_level", 0) >= 0

    def forward_mode_enabled(self) -> AbstractContextManager[Any]:
        if not hasattr(self._forward_mode, "_set_fwd_grad_enabled"):
            raise UnsupportedError(f"torch.func's forward mode cannot be followed in PyTorch {self._torch.__version__}")
        return self._forward_mode._set_fwd_grad_enabled(True)


@cache
def internals() -> Internals:
    return Internals(sys.modules["torch"])
