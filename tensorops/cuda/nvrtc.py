"""CUDA C++ to machine code, through NVRTC and the disk cache."""

from functools import cache

from .. import store
from ..core.errors import LibraryError
from . import libraries

_OPTIONS = ("--std=c++17", "--minimal")
_SECTION = "kernels"


@cache
def _compiler_identity() -> str:
    """The wheel's version is part of it, because NVRTC itself tells only its major and minor version."""
    from importlib import metadata

    wheels = (d for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12") for d in metadata.distributions(name=name))
    return " ".join([str(libraries.version("nvrtc")), *(wheel.version for wheel in wheels), *_OPTIONS])


def _key(source: str, architecture: int) -> str:
    return f"{_compiler_identity()} sm_{architecture}\n{source}"


def stored_cubin(source: str, architecture: int) -> bytes | None:
    """What an earlier process has compiled. With none on disk, NVRTC is not even loaded."""
    return store.read(_SECTION, _key(source, architecture)) if store.has(_SECTION) else None


def compile_cubin(source: str, architecture: int) -> bytes:
    if (cubin := stored_cubin(source, architecture)) is None:
        cubin = _run_nvrtc(source, architecture)
        store.write(_SECTION, _key(source, architecture), cubin)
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
