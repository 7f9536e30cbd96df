"""The optional extensions in C. Without them every call takes the Python dispatcher, and NumPy does the CPU's work."""

import sys
from importlib import import_module
from typing import Any

# The extensions use the stable ABI, which a free-threaded Python lacks. It would load them all the same, and crash.
IS_FREE_THREADED = "t" in getattr(sys, "abiflags", "")


def _built(name: str) -> Any:
    try:
        return None if IS_FREE_THREADED else import_module(name, __name__)
    except ImportError:
        return None


call_path, cpu_loops = _built("._call_path"), _built("._cpu_loops")
