"""The few functions of cuBLAS that tensorops calls, and a handle for each thread.

They are reached through ctypes, because importing nvmath would add a third of a second to a program's first call.
"""

import ctypes
import threading
from collections import defaultdict
from typing import Any

from .. import caches
from ..core.errors import LibraryError
from .device import Device

DEFAULT_ALGORITHM = -1
# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION. Without it, partial sums may be added in float16.
_FULL_SUMS = 16
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "q": ctypes.c_longlong, "z": ctypes.c_size_t}
# Handles of threads that have ended. Each takes 64 MiB of the GPU, and destroying one would wait for the whole GPU.
_idle: dict[Device, list[int]] = defaultdict(list)


class _Lease:
    """A handle carries its stream and workspace, so a thread has one to itself until the thread ends."""

    def __init__(self, api: "Library", device: Device) -> None:
        self._home = _idle[device]
        try:
            self.handle = self._home.pop()
        except IndexError:
            self.handle = api.new_handle()

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._home.append(self.handle)


class _Leases(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[Device, _Lease] = {}


class Library:
    def __init__(self, path: str) -> None:
        self._library, self._leases = ctypes.CDLL(path), _Leases()
        self.set_stream = self._function("SetStream_v2", "pp")
        self.set_workspace = self._function("SetWorkspace_v2", "ppz")
        self.gemm = self._function("GemmEx", "p ii iii p pii pii p pii ii")
        self.gemm_batched = self._function("GemmBatchedEx", "p ii iii p pii pii p pii i ii")
        self.gemm_strided = self._function("GemmStridedBatchedEx", "p ii iii p piiq piiq p piiq i ii")

    def _function(self, name: str, arguments: str) -> Any:
        function = getattr(self._library, f"cublas{name}")
        function.argtypes = [_C_TYPES[code] for code in arguments.replace(" ", "")]
        return function

    def check(self, status: int) -> None:
        if status:
            name = self._function("GetStatusName", "i")
            name.restype = ctypes.c_char_p
            raise LibraryError("cuBLAS", name(status).decode())

    def version(self) -> list[int]:
        parts = [ctypes.c_int() for _ in range(3)]
        for number, part in enumerate(parts):
            self.check(self._function("GetProperty", "ip")(number, ctypes.byref(part)))
        return [part.value for part in parts]

    def new_handle(self) -> int:
        handle = ctypes.c_void_p()
        self.check(self._function("Create_v2", "p")(ctypes.byref(handle)))
        self.check(self._function("SetMathMode", "pi")(handle, _FULL_SUMS))
        return handle.value or 0

    def thread_handle(self, device: Device) -> int:
        leases = self._leases.by_device
        if device not in leases:
            leases[device] = _Lease(self, device)
        return leases[device].handle

    def handle(self, device: Device, stream: int, workspace: int, workspace_bytes: int) -> int:
        """This thread's, ready for a call. Setting the stream drops the workspace, so that is set second."""
        handle = self.thread_handle(device)
        self.check(self.set_stream(handle, stream) or self.set_workspace(handle, workspace, workspace_bytes))
        return handle


@caches.lasting
def library() -> Library:
    """The copy that a framework has already loaded, if there is one."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return Library(load_nvidia_dynamic_lib("cublas").abs_path)
