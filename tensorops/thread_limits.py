"""How many threads a call on the CPU may use. It follows the settings that the program has made for its libraries."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from .core.process_limits import usable_cores

_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

# A call on PyTorch's tensors gets the threads that PyTorch's own operators get, whatever holds for NumPy.
_is_on_tensors = ContextVar("is_on_tensors", default=False)
is_on_tensors = _is_on_tensors.get


def for_tensors(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function as a part of a call on tensors."""
    before = _is_on_tensors.set(True)
    try:
        return function(*arguments)
    finally:
        _is_on_tensors.reset(before)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    """The most that any BLAS has, since some packages bring one of their own that never has more than one."""
    return max([library.num_threads or sys.maxsize for library in _blas().lib_controllers], default=sys.maxsize)


def _numpy_threads() -> int:
    settings = [os.environ.get(name, "").partition(",")[0].strip() for name in _VARIABLES]
    limit = min([int(text) for text in settings if text.isdecimal() and int(text)], default=sys.maxsize)
    return limit if limit == 1 else min(limit, _blas_threads())  # Finding the BLAS takes 10 to 20 ms.


def allowed_threads() -> int:
    torch = sys.modules.get("torch")
    limit = torch.get_num_threads() if torch else sys.maxsize  # A DataLoader limits its workers through PyTorch alone.
    if limit > 1:
        limit = min(limit, usable_cores())
    return limit if limit == 1 or is_on_tensors() else min(limit, _numpy_threads())


@contextmanager
def blas_within_limit() -> Iterator[None]:
    """NumPy's BLAS knows nothing of PyTorch's setting, so it is told for the length of a product."""
    threads = allowed_threads()
    if threads < min(_blas_threads(), usable_cores()):
        with _blas().limit(limits=threads):
            yield
    else:
        yield
