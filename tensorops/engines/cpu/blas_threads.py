"""A launch that may wake the threads of NumPy's BLAS."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...thread_limits import blas_within_limit
from ..base import Launch

# With more multiply-adds than this, a product wakes BLAS's threads.
MOST_WORK_ON_ONE_THREAD = 2**18


@dataclass(slots=True, eq=False)
class WithinThreadLimit(Launch):
    launch: Launch

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        with blas_within_limit():
            self.launch.start(addresses, workspace, stream, alpha, beta)
