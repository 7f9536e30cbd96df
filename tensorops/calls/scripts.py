"""An executable as the words that native/entries.c and native/launches.c read."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from .. import native
from ..arrays import HOST, NUMPY, ArrayAdapter
from ..core import dtypes
from ..core.formulas import Worksheet, pack
from ..core.layout import Layout
from ..core.units import ceil_div
from ..cuda import cublas
from ..cuda.device import check, driver, get_device
from ..engines.cpu.compiled.launch import CompiledLaunch
from ..engines.cublas import COMPUTE_CODES, OPERATIONS, TYPE_CODES, GemmLaunch
from ..engines.kernels.common.launch import KernelLaunch
from ..program.launches import WORKSPACE, LaunchRecord
from ..runtime.linking import Executable
from .on_host import as_host_call

KERNEL, GEMM, LOOPS, IN_PYTHON = range(4)
# Up to here, launching kernels one by one from C is quicker than launching their graph from Python.
_MOST_SINGLE_LAUNCHES = 6
# These are the limits of the C code.
_MOST_PLACES, _MOST_RESULTS, _MOST_PARAMETER_BYTES, _SCALARS_BYTES = 64, 64, 4096 - 48, 32
_DRIVER_FUNCTIONS = b"cuCtxGetCurrent", b"cuStreamIsCapturing", b"cuLaunchKernelEx"
_DRIVER_VERSION, _LEGACY_STREAM = 12000, 1
_BYTES = Layout.dense((1,), "uint8")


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


@cache
def _introduce_loops() -> None:
    native.call_path.know_loops(native.cpu_loops.address())


def type_code(dtype: str) -> int:
    """Number a type as native/scalars.c does. It is 0 if the C code cannot write scalars of that type."""
    kind = dtypes.KIND[dtype].replace("u", "i")
    is_written = kind == "i" or (kind in "fc" and dtypes.part_size(dtype) in (4, 8))
    return ord(kind) + 256 * dtypes.ITEMSIZE[dtype] if is_written else 0


def _start(record: LaunchRecord, scalar_type: str | None, bases: list[int], stream: int, alpha: Any, beta: Any) -> None:
    if scalar_type:
        alpha, beta = dtypes.scalar_for(alpha, scalar_type, "alpha"), dtypes.scalar_for(beta, scalar_type, "beta")
    record.start(bases, stream, alpha, beta)


class Script:
    """Its numbers may be formulas. `scalar_type` is that of the call's alpha and beta, if it has any."""

    def __init__(self, address_count: int, scalar_type: str | None = None) -> None:
        self.text, self.patches = bytearray(), list[int]()
        self.functions: list[Callable[..., Any] | None] = []
        self.calls_python = False
        self._base_count, self._scalar_type = address_count + 1, scalar_type

    def add(self, words: Sequence[int] | bytes) -> None:
        packed = words if isinstance(words, bytes) else pack(f"{len(words)}q", words)
        for offset, width, register in getattr(packed, "patches", ()):
            self.patches += len(self.text) + offset, width, register
        self.text += packed + bytes(-len(packed) % 8)

    def add_record(
        self,
        kind: int,
        function: Any,
        places: Sequence[Any],
        details: Sequence[int],
        tail: bytes = b"",
        scalars: int | bytes = b"",
    ) -> None:
        """`scalars` are the launch's own, or else the code of the type in which it takes the call's."""
        code, own = (0, scalars) if isinstance(scalars, bytes) else (scalars, b"")
        words = [word for base, offset in places for word in (base % self._base_count, offset)]
        count = 5 + _SCALARS_BYTES // 8 + len(words) + len(details) + ceil_div(len(tail), 8)
        self.add([kind, count, len(self.functions), len(places), code])
        self.add(own.ljust(_SCALARS_BYTES, b"\0"))
        self.add([*words, *details])
        self.add(tail)
        self.functions.append(function)

    def _scalars(self, record: LaunchRecord, dtype: str | None, takes_them: bool = True) -> int | bytes:
        if dtype is None:
            return b""
        if takes_them and self._scalar_type and not record.scalars:
            return type_code(dtype)
        return np.array((record.scalars if takes_them else None) or (1, 0)).astype(dtypes.to_numpy(dtype)).tobytes()

    def add_launch(self, record: LaunchRecord, wrap: Callable[[Any], Any] = lambda function: function) -> None:
        """Each function that the launch calls back is given to `wrap` first."""
        launch, places = record.launch, (*record.places, (WORKSPACE, record.scratch_offset))
        if type(launch) is KernelLaunch and _starts_from_c(launch):
            kernel, scalars = launch.kernel, self._scalars(record, launch.scalar_type)
            grid = launch.blocks, launch.threads, kernel.shared_bytes, kernel.overlaps_predecessor
            details = [int(kernel.function), *grid, len(launch.shape)]
            self.add_record(KERNEL, None, [places[n] for n in launch.tensors], details, launch.shape, scalars)
        elif type(launch) is GemmLaunch and not launch.is_indirect:
            _introduce_cublas()
            (m, n, k, a, b, ldc, _), count, strides, compute, workspace_bytes = launch.gemm
            details = [OPERATIONS[a.operation], OPERATIONS[b.operation], m, n, k]
            details += TYPE_CODES[launch.input_type], TYPE_CODES[launch.output_type], a.leading, b.leading, ldc, count
            details += COMPUTE_CODES[compute], *strides, dtypes.ITEMSIZE[launch.scalar_type], workspace_bytes
            handle = partial(cublas.library().thread_handle, launch.device)
            scalars = self._scalars(record, launch.scalar_type, launch.is_scaled)
            self.add_record(GEMM, handle, (places[a.position], places[b.position], *places[2:]), details, b"", scalars)
        elif type(launch) is CompiledLaunch:
            _introduce_loops()
            details = [launch.vector_bytes, launch.most_threads > 1, launch.is_brief, launch.neutral_address]
            scalars = self._scalars(record, launch.scalar_types and launch.scalar_types[1].name)
            self.add_record(LOOPS, wrap(launch.team), places, details, launch.program, scalars)
        else:
            self.calls_python = True
            self.add_record(IN_PYTHON, wrap(partial(_start, record, self._scalar_type)), (), ())


def _starts_from_c(launch: KernelLaunch) -> bool:
    count = len(launch.tensors)
    return launch.can_join_graph and count <= _MOST_PLACES and 8 * count + len(launch.shape) <= _MOST_PARAMETER_BYTES


def launch_entry(
    executable: Executable,
    adapter: ArrayAdapter,
    device: int,
    operand_count: int,
    has_out: bool = False,
    scalar_type: str | None = None,
    sheet: Worksheet | None = None,
    most_repeats: int = 0,
    current_stream: Callable[[int], int] | None = None,
) -> Any:
    """Make the entry for one framework's arrays, on the host or on its current stream. None if there can be none.

    With a `sheet`, the executable's numbers are its formulas, and the entry takes all extents that pass its guards.
    """
    results, code = executable.program.results, type_code(scalar_type) if scalar_type else 0
    if len(results) > _MOST_RESULTS or (scalar_type and not code):
        return None
    script, fresh = Script(operand_count + len(results), scalar_type), () if has_out else results
    axes = [number for result in fresh for number in (len(result.shape), *result.shape, *result.strides)]
    script.add([operand_count, executable.workspace_bytes, code, len(axes), *axes])
    for record in executable.records if len(executable.records) <= _MOST_SINGLE_LAUNCHES else executable.schedule:
        script.add_launch(record, *[partial(as_host_call, adapter)] * (device == HOST))
    if sheet and (script.calls_python or not sheet.fits_words):
        return None
    if device != HOST:
        _introduce_driver()
    return native.call_path.launch_entry(
        device,
        0 if device == HOST else get_device(device).context_address,
        current_stream or adapter.current_stream,
        (NUMPY if device == HOST else adapter).allocator(_BYTES, device),
        tuple([adapter.allocator(result, device) for result in fresh]),
        None if adapter is NUMPY else adapter.note_written,
        tuple(script.functions),
        bytes(script.text),
        *(sheet.as_words() if sheet else (b"", b"")),
        struct.pack(f"{len(script.patches)}q", *script.patches),
        most_repeats,
        executable,  # The entry keeps its launches alive, and a profile asks what they are.
    )
