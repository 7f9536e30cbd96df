"""Timing a plan, and the same contraction in the other libraries that are installed."""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import opt_einsum

from ..api.plans import Plan
from ..arrays import to_device, to_host
from ..core import dtypes
from ..core.target import CPU
from ..cuda.device import driver, get_gpu
from .cases import Case

_ROUND_SECONDS, _LAUNCH_SECONDS = 0.02, 4e-6
# Of the subscripts, the operands, the path and the device: a call that gives a result in C order.
Prepare = Callable[[str, Sequence[np.ndarray], Any, str], Callable[[], Any]]


def _seconds(call: Callable[[], Any], device: str) -> float:
    """The median of three rounds of calls back to back, after one that may compile."""

    def round_of(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        getattr(result, "block_until_ready", int)()
        if device != "cpu":
            with get_gpu(device).current():
                driver().cuCtxSynchronize()
        return (time.perf_counter() - start) / count

    round_of(2)
    count = math.ceil(_ROUND_SECONDS / round_of(1))
    return statistics.median(round_of(count) for _ in range(3))


def time_plan(plan: Plan, operands: Sequence[np.ndarray]) -> tuple[float, np.ndarray]:
    """With the operands already on its device, as PyTorch's if the peers' will be. Also gives the result."""
    arrays: Sequence[Any] = operands
    if plan.device != "cpu":
        arrays = (
            _tensors(operands, plan.device)
            if _has_torch(plan.device)
            else [to_device(x, plan.device) for x in operands]
        )
    return _seconds(lambda: plan(*arrays), plan.device), to_host(plan(*arrays))


def _has_torch(device: str) -> bool:
    return bool(find_spec("torch")) and (device == "cpu" or __import__("torch").cuda.is_available())


def _tensors(operands: Sequence[np.ndarray], device: str) -> list[Any]:
    import torch

    # PyTorch does not know NumPy's bfloat16.
    plain = (to_host(x).astype("float32" if x.dtype.name == "bfloat16" else x.dtype.name) for x in operands)
    return [torch.from_numpy(x).to(device, getattr(torch, like.dtype.name)) for x, like in zip(plain, operands)]


def _expression(subscripts: str, operands: Sequence[Any], path: Any) -> Callable[..., Any]:
    return opt_einsum.contract_expression(subscripts, *(x.shape for x in operands), optimize=path)


def _numpy(subscripts: str, operands: Sequence[np.ndarray], path: Any, device: str) -> Callable[[], Any]:
    # For a permutation NumPy gives a view, and timing that would measure nothing.
    finish: Any = np.array if len(operands) == 1 else np.asarray
    return lambda: finish(np.einsum(subscripts, *operands, optimize=["einsum_path", *path]), order="C")


def _opt_einsum(subscripts: str, operands: Sequence[np.ndarray], path: Any, device: str) -> Callable[[], Any]:
    expression, finish = _expression(subscripts, operands, path), np.array if len(operands) == 1 else np.asarray
    return lambda: finish(expression(*operands), order="C")


def _torch(subscripts: str, operands: Sequence[np.ndarray], path: Any, device: str) -> Callable[[], Any]:
    import torch

    tensors = _tensors(operands, device)
    if len(operands) > 2:
        expression = _expression(subscripts, operands, path)
        return lambda: expression(*tensors).contiguous()
    return lambda: torch.einsum(subscripts, *tensors).contiguous()


def _cupy(subscripts: str, operands: Sequence[np.ndarray], path: Any, device: str) -> Callable[[], Any]:
    import cupy

    cupy.cuda.Device(get_gpu(device).index).use()
    arrays, expression = [cupy.asarray(to_host(x)) for x in operands], _expression(subscripts, operands, path)
    return lambda: cupy.asarray(expression(*arrays), order="C")


def _jax(subscripts: str, operands: Sequence[np.ndarray], path: Any, device: str) -> Callable[[], Any]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    place = jax.devices("cpu")[0] if device == "cpu" else jax.devices("cuda")[get_gpu(device).index]
    arrays = [jax.device_put(to_host(x), place) for x in operands]
    compiled = jax.jit(lambda *xs: jax.numpy.einsum(subscripts, *xs, optimize=path, precision="highest"))
    return lambda: compiled(*arrays)


_ON_CPU: dict[str, Prepare] = {"numpy": _numpy, "opt_einsum": _opt_einsum, "torch": _torch, "jax": _jax}
_ON_GPU: dict[str, Prepare] = {"torch": _torch, "cupy": _cupy, "jax": _jax}


def compare(plan: Plan, case: Case) -> tuple[dict[str, float], dict[str, str]]:
    """Each library's time along the plan's path, or why it has none."""
    operands, letters = case.operands(), dict[Any, str]()
    *terms, output = (
        "".join(letters.setdefault(mode, opt_einsum.get_symbol(len(letters))) for mode in term)
        for term in (*(tensor.modes for tensor in case.tensors), case.output)
    )
    ours, result = time_plan(plan, operands)
    expected, seconds, failed = (
        result.astype(np.result_type(dtypes.arithmetic(result.dtype.name), "f4")),
        {"tensorops": ours},
        {},
    )
    for name, prepare in (_ON_CPU if plan.device == "cpu" else _ON_GPU).items():
        if find_spec(name):
            try:
                call = prepare(",".join(terms) + "->" + output, operands, plan.path, plan.device)
                if np.linalg.norm(to_host(call()).astype(expected.dtype) - expected) > 0.05 * np.linalg.norm(expected):
                    failed[name] = "its result differs from ours; try verify"
                else:
                    seconds[name] = _seconds(call, plan.device)
            except Exception as error:  # Each has limits of its own, and its own errors for them.
                failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
    return seconds, failed


def floor_seconds(plan: Plan, case: Case) -> float:
    """The longest of: each tensor moved once, the arithmetic at the peak rate, and one launch. Nominal for a CPU."""
    target, dtype = CPU if plan.device == "cpu" else get_gpu(plan.device).target, plan.dtype.name
    nbytes = sum(tensor._layout().nbytes for tensor in case.tensors) + math.prod(plan.shape) * plan.dtype.itemsize
    multiply_adds = plan.flops / 2 * (4 if dtypes.is_complex(dtype) else 1)
    arithmetic = multiply_adds / target.matrix_lanes(dtype) / target.clocks_per_second
    return max(nbytes / target.bytes_per_second, arithmetic, _LAUNCH_SECONDS * target.is_gpu)
