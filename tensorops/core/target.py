"""What planning knows about the processor that will run the plan."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from . import dtypes
from .cards import rates_of
from .process_limits import usable_cores

Version = tuple[int, ...]


class Library(NamedTuple):
    """One of NVIDIA's libraries, as it was found."""

    name: str
    version: Version = ()  # empty if it is not installed
    cuda: int = 0  # the major version of CUDA that it was built for
    architectures: tuple[int, ...] = ()  # the cards that it knows, if it tells


@dataclass(frozen=True)
class Target:
    name: str  # with the architecture, it gives a card's rates in core/cards.py
    architecture: int  # 90 for sm_90; 0 for the CPU
    processors: int
    clock_hz: float
    bytes_per_second: float  # of a large copy, counting reads and writes
    cache_bytes: int
    shared_bytes: int = 0  # of one multiprocessor
    # core/needs.py decides from these which features the target has.
    driver: Version = ()  # the CUDA version that the driver supports; empty if unknown
    has_memory_pools: bool = True
    libraries: tuple[Library, ...] = ()  # only those that have been looked for, since loading one is slow
    vector_bytes: int = 0  # of a CPU; 0 stands for the widest that this one has

    @property
    def is_gpu(self) -> bool:
        return self.architecture > 0

    def lanes(self, dtype: str) -> float:
        """Real multiply-adds that one processor does in a clock, without matrix units."""
        wide = dtypes.part_size(dtype) >= 8
        if not self.is_gpu:
            return 8 if wide else 16
        if dtypes.KIND[dtype] in "biu":
            return 16 if wide else 64
        rates = rates_of(self.name, self.architecture)
        return rates.double if wide else rates.single

    def matrix_lanes(self, dtype: str) -> float:
        """The same on matrix units, where the processor has them for this type. `dtype` may also be "tf32"."""
        plain = self.lanes("float32" if dtype == "tf32" else dtype)
        if not self.is_gpu:
            return plain
        rates = rates_of(self.name, self.architecture)
        if dtype in ("float64", "complex128"):
            return rates.double_matrix or plain
        half, tf32 = rates.half_matrix, rates.half_matrix / 2 if self.architecture >= 80 else 0
        return {"float16": half, "bfloat16": half, "tf32": tf32, "int8": half * 2}.get(dtype) or plain

    def floor_seconds(self, nbytes: int, flops: float, dtype: str) -> float:
        """The longer of moving the bytes once and doing the arithmetic. A multiply-add counts as two flops."""
        terms = flops / 2 * (4 if dtypes.is_complex(dtype) else 1)
        return max(nbytes / self.bytes_per_second, terms / self.matrix_lanes(dtype) / self.clocks_per_second)

    def share(self, sharers: int) -> "Target":
        """The part of this processor that each of so many jobs has when all run at once."""
        processors = max(1, self.processors // max(1, sharers))
        part = processors / self.processors
        return replace(
            self,
            processors=processors,
            bytes_per_second=self.bytes_per_second * part,
            cache_bytes=int(self.cache_bytes * part),
        )

    @property
    def clocks_per_second(self) -> float:
        """The clocks of all processors count together."""
        return self.processors * self.clock_hz


CPU = Target("CPU", 0, usable_cores(), 2.5e9, 12e9, 2**20)
