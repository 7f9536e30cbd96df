"""Which of NVIDIA's libraries are installed, and whether they serve a GPU."""

from dataclasses import replace
from functools import cache

from ..core import needs
from ..core.target import Library, Target
from . import cublas

NAMES = {library: needs.LIBRARY_NAMES[library] for library in ("nvrtc", "cublas", "cutensor")}


def _nvrtc() -> Library:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return Library("nvrtc", (major, minor), major, tuple(nvrtc.nvrtcGetSupportedArchs()[1]))


def _cublas() -> Library:
    parts = tuple(cublas.library().version())
    return Library("cublas", parts, parts[0])


def _cutensor() -> Library:
    from nvmath.bindings import cutensor

    number = cutensor.get_version()
    return Library(
        "cutensor", (number // 10000, number // 100 % 100, number % 100), cutensor.get_cudart_version() // 1000
    )


@cache
def found(library: str) -> Library:
    """Loads the library, which can take half a second."""
    try:
        return {"nvrtc": _nvrtc, "cublas": _cublas, "cutensor": _cutensor}[library]()
    except (ImportError, RuntimeError, OSError):
        return Library(library)


def version(library: str) -> str | None:
    return needs.show(found(library).version) or None


def unmet(feature: str, target: Target) -> str | None:
    """`needs.unmet`, having loaded the feature's library. Each GPU engine's name is a feature."""
    library = needs.NEEDS[feature].library
    reason = needs.unmet(feature, target)
    if reason or library not in NAMES:
        return reason
    return needs.unmet(feature, replace(target, libraries=(found(library),)))
