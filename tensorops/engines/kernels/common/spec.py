"""A kernel's source, with the grid and the arguments of one launch."""

from typing import NamedTuple

# In `KernelSpec.tensors`. The inputs count from 0.
OUTPUT, WORKSPACE = -2, -1


class KernelSpec(NamedTuple):
    """The kernel takes one struct: 48 bytes for alpha and beta, the addresses of `tensors`, and `shape`."""

    name: str
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    tensors: tuple[int, ...]
    shape: bytes = b""
    table: bytes = b""  # it is copied to the device once, and its address follows `shape`
