"""Which of NVIDIA's libraries are installed."""

from functools import cache

from . import cublas
from .device import INSTALL_HINT

NAMES = {"nvrtc": "NVRTC", "cublas": "cuBLAS", "cutensor": "cuTENSOR"}


@cache
def version(library: str) -> str | None:
    """Loads the library, which can take half a second."""
    try:
        if library == "nvrtc":
            from cuda.bindings import nvrtc

            parts = nvrtc.nvrtcVersion()[1:]
        elif library == "cublas":
            parts = cublas.library().version()
        else:
            from nvmath.bindings import cutensor

            number = cutensor.get_version()
            parts = [number // 10000, number // 100 % 100, number % 100]
    except (ImportError, RuntimeError):
        return None
    return ".".join(map(str, parts))


def missing(library: str) -> str:
    return f"{NAMES[library]} was not found; {INSTALL_HINT}"
