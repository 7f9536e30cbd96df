"""Running an executable from inside an XLA program, on XLA's buffers and stream."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ...arrays import HOST
from ...arrays.exchange import locate
from ...core.units import round_up
from ...cuda.device import get_device
from ...program.arena import ARENA_ALIGNMENT
from ...runtime.linking import Executable
from ..profile.observing import is_wanted, observe_callback


class Callback:
    """XLA's executable holds this, and so all that the launches need.

    The program names no plan and no address. So one from JAX's disk cache calls the plan that this process made.
    """

    def __init__(
        self, subscripts: str, executables: Mapping[int, Executable], shape: tuple[int, ...], dtype: str
    ) -> None:
        self._subscripts, self._executables = subscripts, executables
        self._results = [jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))]
        if nbytes := max(executable.workspace_bytes for executable in executables.values()):
            # A second result, which nothing reads, is the workspace. XLA does not promise the arena's alignment.
            self._results.append(jax.ShapeDtypeStruct((nbytes + ARENA_ALIGNMENT,), np.uint8))
        # Only our own kernels go into XLA's command buffers. A library may allocate on a thread's first call,
        # which a recording forbids.
        self.can_be_recorded = all(r.launch.can_join_graph for e in executables.values() for r in e.records)

    def __call__(self, *operands: Any) -> Any:
        """Under a trace."""
        return buffer_callback(self._run, self._results, command_buffer_compatible=self.can_be_recorded)(*operands)[0]

    def _run(self, context: Any, results: Sequence[Any], *operands: Any) -> None:
        device, destination = locate(results[0])
        pointers = [*(locate(operand)[1] for operand in operands), destination]
        workspace = round_up(locate(results[1])[1], ARENA_ALIGNMENT) if len(results) > 1 else 0
        stream = 0 if device == HOST else context.stream
        start = partial(self._start, device, pointers, workspace, stream)
        if is_wanted():
            observe_callback(self._subscripts, self._executables[device], device, stream, start)
        else:
            start()

    def _start(self, device: int, pointers: Sequence[int], workspace: int, stream: int) -> None:
        executable = self._executables[device]
        if device == HOST:
            with np.errstate(all="ignore"):
                executable.run(pointers, workspace, 0, 1, 0)
        else:
            with get_device(device).current():
                executable.run(pointers, workspace, stream, 1, 0)
