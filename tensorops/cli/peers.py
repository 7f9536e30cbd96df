"""One contraction in several libraries: their operands, their calls, and the check of their results."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import opt_einsum

from ..arrays import to_device, to_host
from ..core import dtypes
from ..core.target import CPU
from ..cuda.device import get_gpu
from .cases import Case
from .timing import Call, steady_seconds, timed

_LAUNCH_SECONDS = 4e-6


class Job(NamedTuple):
    """A contraction as every library can take it."""

    subscripts: str  # with one letter for each mode
    operands: Sequence[Any]  # already on the device
    device: str
    path: Any = None  # None leaves the path to each library

    def best_path(self) -> Any:
        """The job's path, or else a good one, for a library that finds none by itself."""
        shapes = (tuple(x.shape) for x in self.operands)
        return self.path or opt_einsum.contract_path(self.subscripts, *shapes, shapes=True, optimize="auto-hq")[0]

    def expression(self) -> Callable[..., Any]:
        """opt_einsum's loop over the path. It takes more modes than a framework's own einsum has letters."""
        shapes = (tuple(x.shape) for x in self.operands)
        return opt_einsum.contract_expression(self.subscripts, *shapes, optimize=self.best_path())


# Does all of a library's set-up for a job, and gives a call that returns the result in C order.
Prepare = Callable[[Job], Call]


class Outcome(NamedTuple):
    """Each field is keyed by the library's name."""

    seconds: dict[str, float]
    first_seconds: dict[str, float]  # of the set-up and the first call
    errors: dict[str, float]  # relative, in the 2-norm
    failed: dict[str, str]  # why a library has no time


def _holds_tensors(device: str) -> bool:
    """Whether operands on this device are PyTorch's. A GPU without PyTorch holds DeviceArrays."""
    return device != "cpu" and bool(find_spec("torch")) and __import__("torch").cuda.is_available()


def _as_tensor(array: Any, device: str) -> Any:
    import torch

    if isinstance(array, torch.Tensor):
        return array
    name = array.dtype.name
    # PyTorch does not know NumPy's bfloat16.
    return torch.from_numpy(to_host(array).astype("float32" if name == "bfloat16" else name)).to(
        device, getattr(torch, name)
    )


def tensors_of(case: Case, device: str) -> list[Any]:
    """The case's operands as PyTorch tensors. Random floats are drawn on the device, which is much quicker."""
    import torch

    if case.arrays is not None or any(dtypes.KIND[tensor.dtype.name] not in "fc" for tensor in case.tensors):
        return [_as_tensor(x, device) for x in case.operands()]
    draw = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    # They are drawn flat because PyTorch's kernels take at most 25 axes.
    return [
        draw(math.prod(tensor.shape), dtype=getattr(torch, tensor.dtype.name)).mul_(scale).reshape(tensor.shape)
        for tensor, scale in zip(case.tensors, case.scales())
    ]


def job_of(case: Case, device: str, path: Any = None) -> Job:
    letters: dict[Any, str] = {}
    *terms, output = (
        "".join(letters.setdefault(mode, opt_einsum.get_symbol(len(letters))) for mode in term)
        for term in (*(tensor.modes for tensor in case.tensors), case.output)
    )
    operands: Sequence[Any]
    if _holds_tensors(device):
        operands = tensors_of(case, device)
    else:
        operands = case.operands() if device == "cpu" else [to_device(x, device) for x in case.operands()]
    return Job(",".join(terms) + "->" + output, operands, device, path)


def _in_c_order(job: Job) -> Callable[[Any], np.ndarray]:
    """A permutation is copied, because NumPy would give a view and the clock would measure nothing."""
    return partial(np.array, order="C", copy=len(job.operands) == 1 or None)


def _numpy(job: Job) -> Call:
    finish, path = _in_c_order(job), ["einsum_path", *job.best_path()]
    return lambda: finish(np.einsum(job.subscripts, *job.operands, optimize=path))


def _opt_einsum(job: Job) -> Call:
    finish, expression = _in_c_order(job), job.expression()
    return lambda: finish(expression(*job.operands))


def _torch(job: Job) -> Call:
    import torch

    tensors = [_as_tensor(x, job.device) for x in job.operands]
    einsum = job.expression() if job.path and len(tensors) > 2 else partial(torch.einsum, job.subscripts)
    return lambda: einsum(*tensors).contiguous()


def _cupy(job: Job) -> Call:
    import cupy

    cupy.cuda.Device(get_gpu(job.device).index).use()
    arrays = [cupy.from_dlpack(x) for x in job.operands]
    path = len(arrays) > 2 and ["einsum_path", *job.best_path()]
    einsum = job.expression() if job.path else partial(cupy.einsum, job.subscripts, optimize=path)
    return lambda: cupy.asarray(einsum(*arrays), order="C")


def _jax(job: Job) -> Call:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    if job.device == "cpu":
        arrays = [jax.device_put(to_host(x), jax.devices("cpu")[0]) for x in job.operands]
    else:
        arrays = [jax.dlpack.from_dlpack(x) for x in job.operands]
    compiled = jax.jit(partial(jax.numpy.einsum, job.subscripts, optimize=job.path or "auto", precision="highest"))
    return lambda: compiled(*arrays)


def installed(device: str) -> dict[str, Prepare]:
    """The libraries that are installed and that run on this kind of device."""
    on_cpu: dict[str, Prepare] = {"numpy": _numpy, "opt_einsum": _opt_einsum, "torch": _torch, "jax": _jax}
    on_gpu: dict[str, Prepare] = {"torch": _torch, "cupy": _cupy, "jax": _jax}
    return {name: prepare for name, prepare in (on_cpu if device == "cpu" else on_gpu).items() if find_spec(name)}


def widened(array: Any, device: str) -> Any:
    """Any library's array, flat and in double precision. It stays on a GPU if PyTorch is there to hold it."""
    if _holds_tensors(device):
        import torch

        tensor = torch.from_dlpack(array).reshape(-1)
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    values = to_host(array).ravel()
    return values.astype(complex if values.dtype.kind == "c" else float)


def _norm(values: Any) -> float:
    return math.sqrt((abs(values) ** 2).sum())


def compare(job: Job, libraries: Mapping[str, Prepare], expected: Any, tolerance: float) -> Outcome:
    """Time each library whose result lies within `tolerance` of `expected`."""
    outcome, expected = Outcome({}, {}, {}, {}), widened(expected, job.device)
    size = _norm(expected)

    def measure(name: str) -> None:
        set_up, call = timed(partial(libraries[name], job), job.device)
        first, result = timed(call, job.device)
        outcome.first_seconds[name] = set_up + first
        error = outcome.errors[name] = _norm(widened(result, job.device) - expected) / (size or 1)
        if error <= tolerance or not math.isfinite(size):  # Operands from files may hold NaNs.
            outcome.seconds[name] = steady_seconds(call, job.device)
        else:
            outcome.failed[name] = f"its result differs by {error:.1e}; try verify"

    for name in libraries:
        try:
            measure(name)
        except Exception as error:  # Each library has limits of its own, and its own exceptions for them.
            outcome.failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
    return outcome


class Ceilings(NamedTuple):
    """The most that a device can do."""

    bytes_per_second: float
    flops_per_second: float
    launch_seconds: float = _LAUNCH_SECONDS

    @staticmethod
    def nominal(device: str, dtype: str) -> "Ceilings":
        target = CPU if device == "cpu" else get_gpu(device).target
        flops_per_second = 2 * target.matrix_lanes(dtype) * target.clocks_per_second
        return Ceilings(target.bytes_per_second, flops_per_second, _LAUNCH_SECONDS * target.is_gpu)

    def floor_seconds(self, case: Case, dtype: np.dtype, flops: float) -> float:
        """The longest of: moving each tensor once, the arithmetic, and one launch. `dtype` is the result's."""
        result_bytes = math.prod(case.extents[mode] for mode in case.output) * dtype.itemsize
        nbytes = sum(tensor._layout().nbytes for tensor in case.tensors) + result_bytes
        real_flops = flops * (4 if dtypes.is_complex(dtype.name) else 1)
        return max(nbytes / self.bytes_per_second, real_flops / self.flops_per_second, self.launch_seconds)
