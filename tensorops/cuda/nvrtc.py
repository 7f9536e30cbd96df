"""CUDA C++ to machine code, through NVRTC and the disk cache."""

import sys
from functools import cache

from .. import store
from ..core.errors import LibraryError
from . import libraries

_OPTIONS = ("--std=c++17", "--minimal")


@cache
def _compiler_identity() -> str:
    """The wheel's version is part of it, because NVRTC itself tells only its major and minor version."""
    from importlib import metadata

    wheels = (d for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12") for d in metadata.distributions(name=name))
    return " ".join([str(libraries.version("nvrtc")), *(wheel.version for wheel in wheels), *_OPTIONS])


def _key(identity: str, source: str, architecture: int) -> str:
    return f"{identity} sm_{architecture}\n{source}"


def stored_cubin(source: str, architecture: int) -> bytes | None:
    """What this environment's latest compiler has made. Loading NVRTC to ask would stop every thread for a while."""
    identity = store.read("compilers", sys.prefix)
    return identity and store.read("kernels", _key(identity.decode(), source, architecture))


def compile_cubin(source: str, architecture: int) -> bytes:
    key = _key(_compiler_identity(), source, architecture)
    if (cubin := store.read("kernels", key)) is None:
        cubin = _run_nvrtc(source, architecture)
        store.write("kernels", key, cubin)
        store.write("compilers", sys.prefix, _compiler_identity().encode())
    return cubin


def _run_nvrtc(source: str, architecture: int) -> bytes:
    from cuda.bindings import nvrtc

    # The suffix admits Hopper's own instructions, which no later card has.
    card = f"sm_{architecture}" + "a" * (architecture == 90)
    options = [option.encode() for option in (f"--gpu-architecture={card}", *_OPTIONS)]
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
