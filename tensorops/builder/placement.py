"""Which device runs a call, and what kind of array it returns."""

from collections.abc import Sequence

from ..arrays import DEVICE_ARRAY, HOST, NUMPY, ArrayAdapter, ArrayInfo
from ..core import dtypes
from ..core.descriptor import TensorDescriptor
from ..core.errors import ArrayError, DeviceError, LibraryError
from ..core.options import Options
from ..core.process_limits import usable_cores
from ..core.target import Target
from ..cuda import libraries
from ..cuda.device import current_index, device_count, get_device, gpu_index, is_started
from ..engines.base import matrix_type, multiply_adds
from ..engines.cpu.prices import seconds_on_cores
from ..program.steps import Program, Task
from .options import wanted_device

# Copies from pageable memory, a call with transfers, and starting CUDA.
_TRANSFER_BYTES_PER_SECOND = 8e9
_ROUND_TRIP_SECONDS = 5e-4
_START_SECONDS = 2.0
# A GPU is taken to reach this share of its peak, and must then win by this factor.
_SHARE_OF_PEAK, _MARGIN = 0.6, 1.5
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


def _seconds_on_cpu(task: Task, cores: int) -> float:
    seconds = task.candidate.seconds
    is_on_one_thread = task.candidate.name == "loops"  # These are NumPy's own.
    return task.runs * (seconds if is_on_one_thread else seconds_on_cores(seconds, cores))


def _seconds_on_gpu(task: Task, card: Target) -> float:
    """A rough time for the same work, from the card's rate in the task's type and from its bandwidth."""
    problem = task.problem
    lanes = card.matrix_lanes(matrix_type(problem)) if problem.is_sum_product else card.lanes(problem.dtype) / 2
    arithmetic = multiply_adds(problem) / (_SHARE_OF_PEAK * lanes * card.clocks_per_second)
    return task.runs * max(arithmetic, problem.bytes_moved / card.bytes_per_second)


def gpu_that_wins(on_cpu: Program, arrays: Sequence[ArrayInfo], calls: int) -> int:
    """The GPU, if it beats the CPU with transfers included; else HOST. Small problems never ask the driver."""
    nbytes, cores = sum(own.nbytes for own in (*(a.layout for a in arrays), *on_cpu.results)), usable_cores()
    cpu_seconds = sum(_seconds_on_cpu(task, cores) for task in on_cpu.tasks)
    transfer_seconds = _ROUND_TRIP_SECONDS + nbytes / _TRANSFER_BYTES_PER_SECOND
    # The GPU's own work must take less than this. Once the card has been asked about, starting CUDA is paid for.
    allowed_seconds = cpu_seconds / _MARGIN - transfer_seconds
    if _MARGIN * allowed_seconds * calls <= (0 if is_started() else _START_SECONDS):
        return HOST
    if any(dtypes.part_size(t.dtype) > 8 for task in on_cpu.tasks for t in task.problem.tensors):
        return HOST
    gpu = willing_gpu()
    if gpu == HOST or sum(_seconds_on_gpu(task, get_device(gpu).target) for task in on_cpu.tasks) >= allowed_seconds:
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
