"""python -m tensorops"""

import argparse
import platform
from collections.abc import Sequence
from importlib import metadata

from . import store
from .cuda import libraries
from .cuda.device import get_device, survey
from .units import format_bytes
from .version import __version__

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
        if library == "cublas" and not count:
            lines.append(f"{name} cannot be loaded without a GPU")
        else:
            version = libraries.version(library)
            lines.append(f"{name} {version}" if version else libraries.missing(library))
    return [*lines, f"cache: {store.directory()}"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tensorops", description="A fast einsum for GPUs and the CPU.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the GPUs and libraries found, and what is missing")
    parser.parse_args(arguments)
    print("\n".join(info()))
    return 0
