"""One kernel launch, as plain data."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

# In `Launch.tensors`. The inputs count from 0.
OUTPUT, WORKSPACE = -2, -1


class Launch(NamedTuple):
    """The kernel takes one struct: 48 bytes for alpha and beta, the addresses of `tensors`, and `shape`."""

    name: str
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    tensors: tuple[int, ...]
    shape: bytes = b""

    @property
    def argument_format(self) -> str:
        return f"48s{len(self.tensors)}Q{len(self.shape)}s"

    @property
    def pick(self) -> Callable[[Sequence[int]], tuple[int, ...]]:
        return itemgetter(*self.tensors)
