"""The optional extension in C. Without it every call takes the Python dispatcher, and NumPy does the CPU's work."""

from importlib import import_module
from typing import Any


def _built(name: str) -> Any:
    try:
        return import_module(name, __name__)
    except ImportError:
        return None


call_path, cpu_loops = _built("._call_path"), _built("._cpu_loops")
