"""Loading a compiled kernel, and launching it."""

import ctypes
import hashlib
import threading
from typing import Any

from .. import caches
from .device import Device, check, driver
from .nvrtc import compile_cubin

_MAX_PARAMETER_BYTES = 4096


class _Parameters(threading.local):
    """One struct argument, refilled in place: the driver copies it during the launch."""

    def __init__(self) -> None:
        block = ctypes.create_string_buffer(_MAX_PARAMETER_BYTES)
        self._addresses = ctypes.c_void_p(ctypes.addressof(block))
        self.slot = block, ctypes.addressof(self._addresses)


_parameters = _Parameters()


def parameters_at(arguments: bytes) -> int:
    """What the driver takes for a kernel's parameters. Valid until this thread's next launch."""
    block, addresses = _parameters.slot
    block.raw = arguments
    return addresses


class Kernel:
    """A loaded kernel that takes one struct."""

    def __init__(self, cubin: bytes, name: str, shared_bytes: int, device: Device) -> None:
        api = driver()
        with device.current():
            module = check(api.cuModuleLoadData(cubin))
            self.function, self.shared_bytes = check(api.cuModuleGetFunction(module, name.encode())), shared_bytes
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(api.cuFuncSetAttribute(self.function, limit, shared_bytes))
        self.overlaps_predecessor = device.target.architecture >= 90

    def launch(self, blocks: int, rows: int, threads: int, arguments: bytes, stream: int) -> None:
        configuration = _configuration(blocks, rows, threads, self.shared_bytes, self.overlaps_predecessor, stream)
        check(driver().cuLaunchKernelEx(configuration, self.function, parameters_at(arguments), 0))


@caches.bounded(1024)
def _configuration(blocks: int, rows: int, threads: int, shared_bytes: int, overlaps: bool, stream: int) -> Any:
    api = driver()
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, rows, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    if overlaps:  # See await_predecessor in hardware.cuh. It hides 1-2 microseconds on an H200.
        attribute = api.CUlaunchAttribute()
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


# Kernels stay loaded. Unloading one waits for the whole GPU, which spoils a graph that any thread is capturing.
_loaded: dict[tuple[bytes, str, int, Device], Kernel] = {}


def _key(source: str, name: str, shared_bytes: int, device: Device) -> tuple[bytes, str, int, Device]:
    return hashlib.sha256(source.encode()).digest(), name, shared_bytes, device


def is_loaded(source: str, name: str, shared_bytes: int, device: Device) -> bool:
    return _key(source, name, shared_bytes, device) in _loaded


def load_kernel(source: str, name: str, shared_bytes: int, device: Device, cubin: bytes | None = None) -> Kernel:
    """It is compiled now, unless it is loaded or its `cubin` is given."""
    key = _key(source, name, shared_bytes, device)
    if key not in _loaded:
        _loaded[key] = Kernel(cubin or compile_cubin(source, device.target.architecture), name, shared_bytes, device)
    return _loaded[key]
