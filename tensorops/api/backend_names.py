"""What cotengra and quimb look up on a backend besides its contractions. None of it is public.

A backend that is named to them gets these calls on the user's arrays, whose own library then answers.
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import DeviceArray
from ..core.errors import ArrayError


def array(values: Any) -> Any:
    """Asked for to convert an operand to the backend's kind of array. Every kind is ours already."""
    return values if hasattr(values, "shape") else np.asarray(values)


def _of_own_library(name: str) -> Callable[..., Any]:
    def function(values: Any, *arguments: Any, **options: Any) -> Any:
        autoray = importlib.import_module("autoray")  # cotengra depends on it.
        first = values[0] if isinstance(values, list | tuple) and values else values
        if isinstance(first, DeviceArray):
            raise ArrayError(f"a DeviceArray has no {name}; pass NumPy, CuPy, PyTorch or JAX arrays")
        return autoray.do(name, values, *arguments, like=first if hasattr(first, "shape") else "numpy", **options)

    function.__name__ = function.__qualname__ = name
    return function


# For strip_exponent.
abs, log10, max = map(_of_own_library, ("abs", "log10", "max"))
# For slices of the result, and for cotengra's own einsum and tensordot.
reshape, stack, sum = map(_of_own_library, ("reshape", "stack", "sum"))
