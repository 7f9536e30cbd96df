"""The ways to start a batch on the GPU, given its members' addresses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.errors import OptionError
from ...core.layout import Layout
from ...cuda import lifetimes, memory, streams
from ...engines.base import Launch
from ...runtime.linking import Executable

# Gives the address of so many bytes, which last until the batch has run.
Scratch = Callable[[int], int]


@dataclass(frozen=True, eq=False)
class BatchLaunch:
    results: Sequence[Layout]
    scalar_type: str

    def start(self, pointers: np.ndarray, scratch: Scratch, stream: int, alpha: Any, beta: Any) -> None:
        """`pointers` has a column for each member, and a row for each operand and then the result."""
        raise NotImplementedError


def _upload_table(table: np.ndarray, scratch: Scratch, stream: int) -> int:
    if streams.is_capturing(stream):
        raise OptionError("a CUDA graph cannot capture a batch's table of addresses; pass streams=1")
    address = scratch(table.nbytes)
    memory.upload(address, table.ctypes.data, table.nbytes, stream)
    return address


@dataclass(frozen=True, eq=False)
class ThroughTables(BatchLaunch):
    """Each record is launched once, on tables of every member's addresses. Every member has an arena of its own."""

    executable: Executable

    def start(self, pointers: np.ndarray, scratch: Scratch, stream: int, alpha: Any, beta: Any) -> None:
        records, arena_bytes, count = self.executable.records, self.executable.program.arena_bytes, pointers.shape[1]
        places = list(dict.fromkeys(place for record in records for place in record.places))
        size = arena_bytes * (count - 1) + self.executable.workspace_bytes
        arenas = scratch(size) if size else 0
        bases = [*pointers, arenas + arena_bytes * np.arange(count)]
        first = _upload_table(np.stack([bases[base] + offset for base, offset in places]), scratch, stream)
        for record in records:
            tables = [first + 8 * count * places.index(place) for place in record.places]
            record.launch.start(
                [*tables, count], arenas + arena_bytes * count, stream, *record.scalars or (alpha, beta)
            )


@dataclass(frozen=True, eq=False)
class Grouped(BatchLaunch):
    """Matrix products of different sizes in one launch. It holds their sizes, and a call brings only the addresses."""

    launch: Launch

    def start(self, pointers: np.ndarray, scratch: Scratch, stream: int, alpha: Any, beta: Any) -> None:
        first = _upload_table(np.ascontiguousarray(pointers), scratch, stream)
        a, b, c = (first + row * pointers[0].nbytes for row in range(3))
        self.launch.start([b, a, c], 0, stream, alpha, beta)
        if not streams.is_permanent(stream):
            lifetimes.hold(self.launch, stream)


@dataclass(frozen=True, eq=False)
class OverStreams(BatchLaunch):
    """One member at a time, dealt over streams that start after the caller's and that it then waits for."""

    executables: Sequence[Executable]
    stream_count: int
    device: int

    def start(self, pointers: np.ndarray, scratch: Scratch, stream: int, alpha: Any, beta: Any) -> None:
        count, size = min(self.stream_count, len(self.executables)), max(e.workspace_bytes for e in self.executables)
        sides = [streams.side_stream(self.device, number) for number in range(count)]
        workspaces = [scratch(size) if size else 0 for _ in sides]
        lifetimes.hold_if_captured(self.executables, stream)
        streams.wait_for(stream, *sides)
        try:
            for n, (executable, addresses) in enumerate(zip(self.executables, pointers.T.tolist())):
                executable.run(addresses, workspaces[n % count], sides[n % count], alpha, beta)
        finally:
            for side in sides:
                streams.wait_for(side, stream)
