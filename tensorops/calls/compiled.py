"""The compiled call path. A binding publishes an entry, and later calls like that one go from C to the launches.

A front stands for all of a call's arguments but its arrays. A table maps a front and a signature to an entry.
"""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from .. import native
from ..arrays.torch_private import internals
from ..builder.recipes.small import MOST_ELEMENTS
from ..core import dtypes
from ..cuda import cublas
from ..cuda.device import check, driver
from ..engines.base import unit_scalars
from ..engines.cublas import COMPUTE_CODES, OPERATIONS, TYPE_CODES, GemmLaunch
from ..engines.kernels.common.launch import KernelLaunch
from ..program.launches import WORKSPACE, LaunchRecord
from ..runtime.linking import Executable

Table = dict[Any, Any]
# For the calls whose bindings lie in the plan cache.
SHARED: Table = {}
NEVER = 2**62
# Up to here, launching kernels one by one from C is quicker than launching their graph from Python.
_MOST_SINGLE_LAUNCHES = 6
_MOST_KERNEL_TENSORS, _MOST_SIGNATURES = 64, 16
_DRIVER_FUNCTIONS = b"cuCtxGetCurrent", b"cuStreamIsCapturing", b"cuLaunchKernelEx"
_DRIVER_VERSION, _LEGACY_STREAM = 12000, 1


def run_known(
    front: Any, operands: Sequence[Any], out: Any = None, ignores_autocast: bool = False, table: Table = SHARED
) -> Any:
    """The result, or None if the call must take the dispatcher."""
    torch = sys.modules.get("torch")
    if (torch is not None and torch.compiler.is_dynamo_compiling()) or native.call_path is None:
        return None
    return native.call_path.run(front, operands, out, ignores_autocast, table)


@cache
def _introduce(framework: str) -> None:
    module, call_path = sys.modules[framework], native.call_path
    if framework == "numpy":
        call_path.know_numpy(np.ndarray, MOST_ELEMENTS)
    elif framework == "cupy":
        call_path.know_cupy(module.ndarray)
    else:
        private, exchange = internals(), getattr(module.Tensor, "__dlpack_c_exchange_api__", None)
        watchers = private.dispatch_modes, private.is_tracing, private.is_transforming, private.may_have_tangents
        settings = private.is_deterministic, module.is_grad_enabled, private.is_autocasting
        call_path.know_torch(module.Tensor, module.nn.Parameter, exchange, *settings, watchers)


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


def _described(record: LaunchRecord) -> tuple[str, tuple[Any, ...], tuple[Any, ...]]:
    """As native/launches.c reads it."""
    launch, places = record.launch, (*record.places, (WORKSPACE, record.scratch_offset))
    if type(launch) is KernelLaunch and launch.can_join_graph and len(launch.tensors) <= _MOST_KERNEL_TENSORS:
        kernel = launch.kernel
        grid = launch.blocks, launch.threads, kernel.shared_bytes, kernel.overlaps_predecessor
        return "kernel", tuple([places[n] for n in launch.tensors]), (int(kernel.function), *grid, launch.shape)
    if type(launch) is GemmLaunch and not launch.is_scaled and not launch.is_indirect:
        _introduce_cublas()
        (m, n, k, a, b, ldc, _), count, strides, compute, workspace_bytes = launch.gemm
        one = unit_scalars(launch.scalar_type)[1]
        details = (
            *(partial(cublas.library().thread_handle, launch.device), OPERATIONS[a.operation], OPERATIONS[b.operation]),
            *(m, n, k, TYPE_CODES[launch.input_type], TYPE_CODES[launch.output_type], a.leading, b.leading, ldc),
            *(count, COMPUTE_CODES[compute], strides, one, one + dtypes.ITEMSIZE[launch.scalar_type], workspace_bytes),
        )
        return "gemm", (places[a.position], places[b.position], places[2], places[3]), details
    return "in Python", (), (partial(_start, record),)


def launch_entry(executable: Executable, surroundings: Sequence[Any], hazards: Sequence[tuple[int, int, int]]) -> Any:
    """`surroundings` are what a runner gives for the purpose."""
    _introduce_driver()
    records = executable.records if len(executable.records) <= _MOST_SINGLE_LAUNCHES else executable.schedule
    return native.call_path.launch_entry(*surroundings, tuple(hazards), tuple(map(_described, records)), executable)


class Published:
    """What counts its calls, and may have an entry in the compiled path."""

    # These defaults stand until a call changes them, which keeps a new binding cheap.
    python_calls = forgotten_calls = _withdrawn_calls = 0
    is_retired = False
    _entry: Any = None
    _places: tuple[tuple[Table, Any], ...] = ()

    @property
    def compiled_calls(self) -> int:
        entry = self._entry
        return self._withdrawn_calls + (entry.calls if entry else 0)

    @property
    def calls(self) -> int:
        return self.python_calls + self.compiled_calls

    def _new_entry(self) -> Any:
        """None if the compiled path cannot take these calls."""
        raise NotImplementedError

    def publish(self, table: Table, front: Any, operands: Sequence[Any], out: Any) -> None:
        if native.call_path is None or self.is_retired or len(self._places) >= _MOST_SIGNATURES:
            return
        if (entry := self._entry or self._new_entry()) is None:
            return
        for framework in ("numpy", "torch", "cupy"):
            if sys.modules.get(framework):
                _introduce(framework)
        self._entry = entry
        key = native.call_path.key(front, tuple(operands), out, True)
        if key is not None and table.get(key) is not entry:
            self._places += ((table, key),)
            table[key] = entry

    def withdraw(self) -> None:
        entry, places, self._entry, self._places = self._entry, self._places, None, ()
        if entry:
            entry.limit = 0  # Another thread may be publishing it just now.
            self._withdrawn_calls += entry.calls
        for table, key in places:
            table.pop(key, None)

    def retire(self) -> None:
        """Its cache has dropped it."""
        self.is_retired = True
        self.withdraw()
