"""The ways to start a batch on the GPU, given its members' addresses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.errors import OptionError
from ...core.layout import Layout
from ...cuda import memory, streams
from ...runtime.linking import Executable
from ..binding import Binding

# (addresses, with a row for each operand and then the result; a maker of scratch memory; stream; alpha; beta)
Launcher = Callable[[np.ndarray, Callable[[int], int], int, Any, Any], None]


@dataclass(frozen=True)
class BatchLaunch:
    run: Launcher
    results: Sequence[Layout]
    scalar_type: str
    is_shared: bool = True  # by all members, rather than one for each


def upload_table(table: np.ndarray, scratch: Callable[[int], int], stream: int) -> int:
    if streams.is_capturing(stream):
        raise OptionError("a CUDA graph cannot capture a batch's table of addresses; pass streams=1")
    address = scratch(table.nbytes)
    memory.upload(address, table.ctypes.data, table.nbytes, stream)
    return address


def through_tables(executable: Executable) -> Launcher:
    """Each task is launched once, on tables of every member's addresses. Every member has an arena of its own."""
    arena_bytes = executable.program.arena_bytes
    places = list(dict.fromkeys(place for call in executable.calls for place in call.places))

    def run(pointers: np.ndarray, scratch: Callable[[int], int], stream: int, alpha: Any, beta: Any) -> None:
        count = pointers.shape[1]
        size = arena_bytes * (count - 1) + executable.workspace_bytes
        arenas = scratch(size) if size else 0
        bases = [*pointers, arenas + arena_bytes * np.arange(count)]
        first = upload_table(np.stack([bases[base] + offset for base, offset in places]), scratch, stream)
        for code, own, _ in executable.calls:
            tables = [first + 8 * count * places.index(place) for place in own]
            code.run([*tables, count], arenas + arena_bytes * count, stream, alpha, beta)

    return run


def over_streams(bindings: Sequence[Binding], count: int, device: int) -> BatchLaunch:
    """One member at a time, dealt over streams that start after the caller's and that it then waits for."""
    executables = [binding.runner.executable for binding in bindings]
    count, size = min(count, len(bindings)), max(executable.workspace_bytes for executable in executables)

    def run(pointers: np.ndarray, scratch: Callable[[int], int], stream: int, alpha: Any, beta: Any) -> None:
        sides = [streams.side_stream(device, number) for number in range(count)]
        workspaces = [scratch(size) if size else 0 for _ in sides]
        streams.wait_for(stream, *sides)
        try:
            for n, (executable, addresses) in enumerate(zip(executables, pointers.T.tolist())):
                executable.run(addresses, workspaces[n % count], sides[n % count], alpha, beta)
        finally:
            for side in sides:
                streams.wait_for(side, stream)

    return BatchLaunch(
        run, [executable.program.result for executable in executables], bindings[0].request.scalar_type, False
    )
