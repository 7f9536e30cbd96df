"""CUDA C++ to a launchable kernel, through NVRTC and the disk cache."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib import metadata
from typing import Any

from .. import caches, store
from ..core.errors import LibraryError
from . import libraries
from .device import Device, check, driver
from .streams import retire

_OPTIONS = ("--std=c++17", "--minimal")
_MAX_PARAMETER_BYTES = 4096


@cache
def _compiler_identity() -> str:
    """NVRTC tells only its major and minor version; its wheel tells the rest."""
    wheels = (d for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12") for d in metadata.distributions(name=name))
    return " ".join([str(libraries.version("nvrtc")), *(wheel.version for wheel in wheels), *_OPTIONS])


def compile_cubin(source: str, architecture: int) -> bytes:
    key = f"{_compiler_identity()} sm_{architecture}\n{source}"
    cubin = store.read("kernels", key)
    if cubin is None:
        cubin = _run_nvrtc(source, architecture)
        store.write("kernels", key, cubin)
    return cubin


def _run_nvrtc(source: str, architecture: int) -> bytes:
    from cuda.bindings import nvrtc

    options = [option.encode() for option in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"tensorops.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise LibraryError("NVRTC", status.name, log.decode(errors="replace").rstrip("\0"))
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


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

    def __init__(self, source: str, name: str, shared_bytes: int, device: Device) -> None:
        api, cubin = driver(), compile_cubin(source, device.target.architecture)
        with device.current():
            module = check(api.cuModuleLoadData(cubin))
            weakref.finalize(self, retire, device, api.cuModuleUnload, module).atexit = False
            self.function, self.shared_bytes = check(api.cuModuleGetFunction(module, name.encode())), shared_bytes
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(api.cuFuncSetAttribute(self.function, limit, shared_bytes))
        self.overlaps_predecessor = device.target.architecture >= 90

    def launcher(self, blocks: int, threads: int, layout: struct.Struct) -> Callable[..., None]:
        """A function of a stream, the struct's fields, and the number of rows in the grid."""
        fill, start, function = layout.pack_into, driver().cuLaunchKernelEx, self.function
        configure = partial(_configuration, blocks, threads, self.shared_bytes, self.overlaps_predecessor)
        configuration = lru_cache(maxsize=16)(configure)

        def launch(stream: int, fields: Sequence[Any], rows: int = 1, _loaded: Kernel = self) -> None:
            block, addresses = _parameters.slot
            fill(block, 0, *fields)
            reply = start(configuration(rows, stream), function, addresses, 0)
            if reply[0]:
                check(reply)

        return launch

    def fixed_launcher(self, blocks: int, threads: int, arguments: bytes) -> Callable[[int], None]:
        """A function of a stream alone, which has nothing left to pack."""
        start, function = driver().cuLaunchKernelEx, self.function
        configure = partial(_configuration, blocks, threads, self.shared_bytes, self.overlaps_predecessor, 1)
        configuration, block = (
            lru_cache(maxsize=16)(configure),
            ctypes.create_string_buffer(arguments, _MAX_PARAMETER_BYTES),
        )
        table = ctypes.c_void_p(ctypes.addressof(block))
        addresses = ctypes.addressof(table)

        def launch(stream: int, _alive: object = (self, block, table)) -> None:
            reply = start(configuration(stream), function, addresses, 0)
            if reply[0]:
                check(reply)

        return launch


def _configuration(blocks: int, threads: int, shared_bytes: int, overlaps: bool, rows: int, stream: int) -> Any:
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


@caches.bounded(256)
def load_kernel(source: str, name: str, shared_bytes: int, device: Device) -> Kernel:
    return Kernel(source, name, shared_bytes, device)
