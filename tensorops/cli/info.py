"""What is installed, and what is missing."""

import platform
from importlib import metadata

from .. import store
from ..core.units import format_bytes
from ..core.version import __version__
from ..cuda import libraries
from ..cuda.device import get_device, survey

_FRAMEWORKS = ("numpy", "opt_einsum", "torch", "cupy-cuda13x", "cupy-cuda12x", "jax")


def info() -> list[str]:
    installed = [f"{name} {found.version}" for name in _FRAMEWORKS for found in metadata.distributions(name=name)]
    lines = [f"tensorops {__version__} on Python {platform.python_version()}", ", ".join(installed)]
    count, reason = survey()
    if not count:
        lines.append(f"no GPU: {reason}. Everything runs on the CPU.")
    for gpu in map(get_device, range(count)):
        lines.append(
            f"cuda:{gpu.index}: {gpu.target.name}, sm_{gpu.target.architecture}, {format_bytes(gpu.total_bytes)}"
        )
    for library, name in libraries.NAMES.items():
        version = libraries.version(library)
        lines.append(f"{name} {version}" if version else libraries.missing(library))
    return [*lines, f"cache: {store.directory()}"]
