"""An executable as the words that native/entries.c and native/launches.c read."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from .. import native
from ..arrays import ArrayAdapter
from ..core import dtypes
from ..core.formulas import Worksheet, pack
from ..core.units import ceil_div
from ..cuda import cublas
from ..cuda.device import check, driver, get_device
from ..engines.base import unit_scalars
from ..engines.cublas import COMPUTE_CODES, OPERATIONS, TYPE_CODES, GemmLaunch
from ..engines.kernels.common.launch import KernelLaunch
from ..program.launches import WORKSPACE, LaunchRecord
from ..runtime.linking import Executable

KERNEL, GEMM, IN_PYTHON = range(3)
# Up to here, launching kernels one by one from C is quicker than launching their graph from Python.
_MOST_SINGLE_LAUNCHES = 6
_MOST_KERNEL_TENSORS = 64
_DRIVER_FUNCTIONS = b"cuCtxGetCurrent", b"cuStreamIsCapturing", b"cuLaunchKernelEx"
_DRIVER_VERSION, _LEGACY_STREAM = 12000, 1
# The position of an operand, and the open range of out's address minus its own within which the two meet.
Hazard = tuple[int, int, int]


@cache
def _introduce_driver() -> None:
    api = driver()
    addresses = (check(api.cuGetProcAddress(name, _DRIVER_VERSION, _LEGACY_STREAM)[:2]) for name in _DRIVER_FUNCTIONS)
    native.call_path.know_driver(tuple(map(int, addresses)), lambda status: check((api.CUresult(status),)))


@cache
def _introduce_cublas() -> None:
    api = cublas.library()
    functions = api.set_stream, api.set_workspace, api.gemm, api.gemm_strided
    native.call_path.know_cublas(tuple(ctypes.cast(f, ctypes.c_void_p).value for f in functions), api.check)


def _start(record: LaunchRecord, bases: list[int], stream: int) -> None:
    record.launch.start(*record.addresses(bases), stream, 1, 0)


class Script:
    """Its numbers may be formulas."""

    def __init__(self, operand_count: int) -> None:
        self.text, self.patches = bytearray(), list[int]()
        self.functions: list[Callable[..., Any]] = []
        self._base_count = operand_count + 2

    def add(self, words: Sequence[int] | bytes) -> None:
        packed = words if isinstance(words, bytes) else pack(f"{len(words)}q", words)
        for offset, width, register in getattr(packed, "patches", ()):
            self.patches += len(self.text) + offset, width, register
        self.text += packed + bytes(-len(packed) % 8)

    def add_record(
        self, kind: int, function: Any, places: Sequence[Any], details: Sequence[int], shape: bytes = b""
    ) -> None:
        words = [word for base, offset in places for word in (base % self._base_count, offset)]
        count = 4 + len(words) + len(details) + ceil_div(len(shape), 8)
        self.add([kind, count, len(self.functions), len(places), *words, *details])
        self.add(shape)
        self.functions.append(function)

    def add_launch(self, record: LaunchRecord) -> None:
        launch, places = record.launch, (*record.places, (WORKSPACE, record.scratch_offset))
        if type(launch) is KernelLaunch and launch.can_join_graph and len(launch.tensors) <= _MOST_KERNEL_TENSORS:
            kernel = launch.kernel
            grid = launch.blocks, launch.threads, kernel.shared_bytes, kernel.overlaps_predecessor
            details = [int(kernel.function), *grid, len(launch.shape)]
            self.add_record(KERNEL, None, [places[n] for n in launch.tensors], details, launch.shape)
        elif type(launch) is GemmLaunch and not launch.is_scaled and not launch.is_indirect:
            _introduce_cublas()
            (m, n, k, a, b, ldc, _), count, strides, compute, workspace_bytes = launch.gemm
            one = unit_scalars(launch.scalar_type)[1]
            details = [OPERATIONS[a.operation], OPERATIONS[b.operation], m, n, k]
            details += TYPE_CODES[launch.input_type], TYPE_CODES[launch.output_type], a.leading, b.leading, ldc, count
            details += COMPUTE_CODES[compute], *strides, one, one + dtypes.ITEMSIZE[launch.scalar_type], workspace_bytes
            handle = partial(cublas.library().thread_handle, launch.device)
            self.add_record(GEMM, handle, (places[a.position], places[b.position], *places[2:]), details)
        else:
            self.add_record(IN_PYTHON, partial(_start, record), (), ())


def launch_entry(
    executable: Executable,
    adapter: ArrayAdapter,
    device: int,
    operand_count: int,
    hazards: Sequence[Hazard] | None,
    sheet: Worksheet | None = None,
    most_repeats: int = 0,
) -> Any:
    """For one framework's arrays on its current stream. Only a call with `out` has `hazards`.

    With a `sheet`, the executable's numbers are its formulas, and the entry takes all extents that pass its guards.
    """
    _introduce_driver()
    script, result = Script(operand_count), executable.program.result
    axes = [*result.shape, *result.strides] if hazards is None else []
    script.add([operand_count, executable.workspace_bytes, len(axes) // 2, len(hazards or ()), *axes])
    script.add([word for hazard in hazards or () for word in hazard])
    for record in executable.records if len(executable.records) <= _MOST_SINGLE_LAUNCHES else executable.schedule:
        script.add_launch(record)
    return native.call_path.launch_entry(
        *(device, get_device(device).context_address, adapter.current_stream, adapter.allocator("uint8")),
        *(adapter.allocator(result.dtype) if hazards is None else None, adapter.note_written),
        *(tuple(script.functions), bytes(script.text), *(sheet.as_words() if sheet else (b"", b""))),
        *(struct.pack(f"{len(script.patches)}q", *script.patches), most_repeats, None if sheet else executable),
    )
