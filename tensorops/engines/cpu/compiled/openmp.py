"""PyTorch's OpenMP threads, on which the loops run a call on tensors.

They spin for milliseconds after each of PyTorch's operators, so threads of our own would find the cores taken.
"""

import ctypes
import os
import sys
from functools import cache, partial

from ....thread_limits import is_on_tensors

_PAUSE_SOFTLY = 1
_IMPORTING_PROCESS = os.getpid()


@cache
def _address() -> int:
    # A search in PyTorch's extension goes on into the libraries that it is linked to.
    runtime = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    if not (hasattr(runtime, "GOMP_parallel") and hasattr(runtime, "omp_pause_resource_all")):
        return 0
    # A forked child would wait for good for threads that it lacks, so they end first.
    os.register_at_fork(before=partial(runtime.omp_pause_resource_all, _PAUSE_SOFTLY))
    return ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value or 0


def parallel_address(allowed_threads: int) -> int:
    """The function that starts a parallel region. Zero if this call is to have our own threads."""
    # PyTorch may have started its threads before a fork. And a region waits for all, even if they outnumber the cores.
    is_safe = is_on_tensors() and os.getpid() == _IMPORTING_PROCESS
    return _address() if is_safe and sys.modules["torch"].get_num_threads() <= allowed_threads else 0
