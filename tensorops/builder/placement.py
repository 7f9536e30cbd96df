"""Which device runs a call, and what kind of array it returns."""

from collections.abc import Sequence

from ..arrays import DEVICE_ARRAY, HOST, NUMPY, ArrayAdapter, ArrayInfo
from ..core import dtypes
from ..core.descriptor import TensorDescriptor
from ..core.errors import ArrayError, DeviceError, LibraryError
from ..core.options import Options
from ..cuda import libraries
from ..cuda.device import current_index, device_count, get_device, gpu_index, is_started
from ..program.steps import Program
from .options import wanted_device

# Copies from pageable memory, a modest GPU's arithmetic, a call with transfers, and starting CUDA.
_TRANSFER_BYTES_PER_SECOND = 8e9
_GPU_FLOPS_PER_SECOND = 5e12
_ROUND_TRIP_SECONDS = 5e-4
_START_SECONDS = 2.0
_ENOUGH_TO_STREAM_BYTES = 2**30


def home_of(arrays: Sequence[ArrayInfo]) -> int:
    """The GPU that holds any of the arrays, else the host."""
    gpus = sorted({array.device for array in arrays} - {HOST})
    if len(gpus) > 1:
        raise ArrayError(f"the arrays are on both cuda:{gpus[0]} and cuda:{gpus[1]}; move them to one GPU")
    return gpus[0] if gpus else HOST


def leading_adapter(arrays: Sequence[ArrayInfo], device: int) -> ArrayAdapter:
    adapters = [array.adapter for array in arrays if array.device == device]
    return max(adapters, key=lambda adapter: adapter.rank, default=NUMPY if device == HOST else DEVICE_ARRAY)


def required_device(options: Options, home: int) -> int | None:
    """Where the call must run; None leaves host operands to the cost model."""
    device = wanted_device(options)
    if device == "cpu":
        return HOST
    if ":" in device and home not in (HOST, gpu_index(device)):
        raise ArrayError(f"the arrays are on cuda:{home} but device is {device!r}")
    if home != HOST:
        return home
    return gpu_index(device) if device != "auto" else None


def gpu_that_wins(on_cpu: Program, arrays: Sequence[ArrayInfo], calls: int) -> int:
    """The GPU, if it beats the CPU with transfers included; else HOST. Small problems never ask the driver."""
    nbytes = sum(array.layout.nbytes for array in arrays) + on_cpu.result.nbytes
    gain = on_cpu.seconds - 1.5 * (
        _ROUND_TRIP_SECONDS + nbytes / _TRANSFER_BYTES_PER_SECOND + on_cpu.flops / _GPU_FLOPS_PER_SECOND
    )
    if gain * calls <= (0 if is_started() else _START_SECONDS):
        return HOST
    if any(dtypes.part_size(t.dtype) > 8 for task in on_cpu.tasks for t in task.problem.tensors):
        return HOST
    gpu = willing_gpu()
    if gpu == HOST:
        return HOST
    try:
        free_bytes = get_device(gpu).free_bytes()
    except LibraryError:  # Earlier work has left the context in a failed state.
        return HOST
    return gpu if min(3 * (nbytes + on_cpu.arena_bytes), _ENOUGH_TO_STREAM_BYTES) < free_bytes else HOST


def can_take_host_arrays(index: int) -> bool:
    """Whether this GPU can run any problem on host arrays. Work that nobody sent to a GPU must not fail there."""
    try:
        target = get_device(index).target
    except (DeviceError, LibraryError):  # It may be full, or be another process's alone.
        return False
    return not any(libraries.unmet(feature, target) for feature in ("own memory", "kernels"))


def willing_gpu() -> int:
    """The current GPU if it can take host arrays, else HOST."""
    return current_index() if device_count() and can_take_host_arrays(current_index()) else HOST


def described(tensors: Sequence[TensorDescriptor | ArrayInfo], options: Options) -> list[ArrayInfo]:
    """Descriptors stand for arrays beside the real ones; with none of those, for arrays on a GPU if one serves."""
    real = [tensor for tensor in tensors if isinstance(tensor, ArrayInfo)]
    device = home_of(real)
    if not real:
        required = required_device(options, HOST)
        device = required if required is not None else willing_gpu()
    adapter = leading_adapter(real, device)
    return [
        tensor if isinstance(tensor, ArrayInfo) else ArrayInfo(adapter, tensor._layout(), device) for tensor in tensors
    ]
