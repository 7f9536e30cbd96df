"""The launch of one of our kernels."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....core import dtypes
from ....cuda import memory
from ....cuda.device import Device
from ....cuda.graphs import Node
from ....cuda.kernels import Kernel, load_kernel
from ...base import DeviceScalar, Launch
from .printing import C_TYPES
from .spec import KernelSpec

_MAX_GRID_ROWS = 65535


def pack_scalars(dtype: str, alpha: Any, beta: Any) -> bytes:
    """As numbers.cuh's Scalars."""
    tags = [s.pointer | list(C_TYPES).index(s.dtype) << 56 if isinstance(s, DeviceScalar) else 0 for s in (alpha, beta)]
    values = [0 if tag else scalar for tag, scalar in zip(tags, (alpha, beta))]
    return struct.pack("2Q", *tags) + np.array(values, dtypes.to_numpy(dtype)).tobytes()


@dataclass(slots=True, eq=False)
class KernelLaunch(Launch):
    """The fields are as in KernelSpec."""

    kernel: Kernel
    blocks: int
    threads: int
    tensors: tuple[int, ...]
    shape: bytes
    scalar_type: str | None = None  # None if it takes no alpha and beta
    is_indirect: bool = False
    table: memory.Allocation | None = None  # it is freed in the default stream's order

    @staticmethod
    def of(spec: KernelSpec, device: Device, scalar_type: str | None, is_indirect: bool = False) -> "KernelLaunch":
        kernel = load_kernel(spec.source, spec.name, spec.shared_bytes, device)
        table = memory.holding(spec.table, device) if spec.table else None
        shape = spec.shape + struct.pack("Q", table.pointer) if table else spec.shape
        return KernelLaunch(kernel, spec.blocks, spec.threads, spec.tensors, shape, scalar_type, is_indirect, table)

    def _arguments(self, scalars: bytes, addresses: Sequence[int]) -> bytes:
        return struct.pack(f"48s{len(self.tensors)}Q", scalars, *map(addresses.__getitem__, self.tensors)) + self.shape

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        scalars = pack_scalars(self.scalar_type, alpha, beta) if self.scalar_type else b""
        if not self.is_indirect:
            self.kernel.launch(self.blocks, 1, self.threads, self._arguments(scalars, (*addresses, workspace)), stream)
            return
        *tables, count = addresses
        for first in range(0, count, _MAX_GRID_ROWS):
            arguments = self._arguments(scalars, [table + 8 * first for table in (*tables, 0)])
            self.kernel.launch(self.blocks, min(count - first, _MAX_GRID_ROWS), self.threads, arguments, stream)

    @property
    def can_join_graph(self) -> bool:
        return not self.is_indirect

    @property
    def holds_scalars(self) -> bool:
        return bool(self.scalar_type)

    def node(self, addresses: Sequence[int], workspace: int, alpha: Any, beta: Any) -> Node:
        scalars = pack_scalars(self.scalar_type, alpha, beta) if self.scalar_type else b""
        return Node(self.kernel, self.blocks, self.threads, self._arguments(scalars, (*addresses, workspace)))
