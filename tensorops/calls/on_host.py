"""The settings under which work on the CPU runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..arrays import ArrayAdapter
from ..arrays.torch_adapter import TorchAdapter
from ..thread_limits import for_tensors


@np.errstate(all="ignore")  # As in numpy.einsum.
def quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def as_host_call(adapter: ArrayAdapter, function: Callable[..., Any]) -> Callable[..., Any]:
    """Make the function run with no floating-point warnings, and with the threads that these arrays get."""
    if isinstance(adapter, TorchAdapter):
        return partial(for_tensors, quietly, function)
    return partial(quietly, function)
