"""The optional extension in C. Without it every call takes the Python dispatcher."""

from importlib import import_module
from typing import Any

call_path: Any
try:
    call_path = import_module("._call_path", __name__)
except ImportError:
    call_path = None
