"""The kernel that puts a call's numbers into device memory. They travel as its arguments, which a graph can capture."""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....cuda.device import Device
from ....cuda.kernels import Kernel, load_kernel
from ...base import Launch
from ..common import printing

_COUNT = 32
SOURCE = (
    printing.header("common/hardware")
    + f"struct Arguments {{ char unused[48]; double* target; long long count; double numbers[{_COUNT}]; }};\n"
    """extern "C" __global__ void numbers(const __grid_constant__ Arguments p) {
    await_predecessor();
    if (threadIdx.x < p.count) p.target[threadIdx.x] = p.numbers[threadIdx.x];
}
"""
)


@dataclass(slots=True, eq=False)
class NumbersLaunch(Launch):
    """Its alpha is the numbers' address on the host."""

    kernel: Kernel
    nbytes: int

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        for first in range(0, self.nbytes, 8 * _COUNT):
            numbers = ctypes.string_at(alpha + first, min(8 * _COUNT, self.nbytes - first))
            self.kernel.launch(
                1, 1, _COUNT, struct.pack("48xQq", addresses[0] + first, len(numbers) // 8) + numbers, stream
            )


def numbers_launch(nbytes: int, device: Device) -> Launch:
    return NumbersLaunch(load_kernel(SOURCE, "numbers", 0, device), nbytes)
