"""What is installed, and what is missing."""

import platform
import sys

from .. import native, store
from ..core import needs
from ..core.errors import LibraryError
from ..core.process_limits import free_host_bytes, usable_cores
from ..core.target import Target
from ..core.units import format_bytes
from ..core.version import __version__
from ..cuda import libraries
from ..cuda.device import driver_only, get_device, survey
from ..engines.cpu.compiled.types import widest_vector_bytes

_FRAMEWORKS = ("numpy", "opt_einsum", "torch", "cupy-cuda13x", "cupy-cuda12x", "jax")


def _why_not_built() -> str:
    if native.IS_FREE_THREADED:
        return "the extensions need a Python with the GIL"
    if sys.platform == "win32":
        return "the extensions do not build on Windows, but they do in WSL"
    return "install a C compiler, and tensorops again"


def _extensions() -> list[str]:
    path = "in use" if native.call_path else f"not built, so small calls are slower; {_why_not_built()}"
    loops = f"not built, so NumPy does the CPU's work; {_why_not_built()}"
    loops = f"in use, on {8 * widest_vector_bytes()}-bit vectors" if native.cpu_loops else loops
    return [f"compiled call path: {path}", f"compiled CPU loops: {loops}"]


def _lacks(target: Target) -> list[str]:
    return list(dict.fromkeys(filter(None, (libraries.unmet(feature, target) for feature in needs.NEEDS))))


def _gpu(index: int, known: list[str]) -> list[str]:
    """The card, and what it lacks besides what is `known` of the whole machine."""
    try:
        gpu = get_device(index)
    except LibraryError as error:
        return [f"cuda:{index} cannot be used: {error}"]
    card = f"cuda:{index}: {gpu.target.name}, sm_{gpu.target.architecture}, {format_bytes(gpu.total_bytes)}"
    return [card, *(f"  {reason}" for reason in _lacks(gpu.target) if reason not in known)]


def info() -> list[str]:
    from importlib import metadata

    installed = [f"{name} {found.version}" for name in _FRAMEWORKS for found in metadata.distributions(name=name)]
    lines = [f"tensorops {__version__} on Python {platform.python_version()}", ", ".join(installed)]
    lines.append(f"CPU: {usable_cores()} core(s) and {format_bytes(free_host_bytes())} of free memory may be used")
    lines += _extensions()
    (count, reason), machine = survey(), driver_only()
    if machine.driver:
        lines.append(f"driver for CUDA {needs.show(machine.driver)}")
    if not count:
        lines.append(f"no GPU: {reason}. Everything runs on the CPU.")
    lacking = _lacks(machine)
    for index in range(count):
        lines += _gpu(index, lacking)
    lines += [f"{name} {version}" for key, name in libraries.NAMES.items() if (version := libraries.version(key))]
    cache = store.directory() or "none, since there is no home directory; set TENSOROPS_CACHE_DIR"
    return [*lines, *(lack for lack in lacking if lack != reason), f"cache: {cache}"]
