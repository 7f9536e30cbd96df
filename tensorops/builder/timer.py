"""Scratch operands on which programs are timed and compared. The user's arrays are never touched."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import DEVICE_ARRAY, HOST, NUMPY, transfer
from ..arrays.adapter import host_viewer
from ..core import dtypes
from ..core.errors import OutOfMemoryError
from ..core.layout import FULL_ALIGNMENT, Layout
from ..core.problem import Scaling
from ..cuda import memory
from ..cuda.device import Device, get_device
from ..cuda.streams import Stream
from ..planner.request import Request
from ..runtime.linking import Executable

# Operands repeat a random pattern. Its length is a prime, so that it lines up with no axis and hides no wrong index.
_PATTERN_LENGTH = 65_521
_ROUND_SECONDS = 1.5e-3
_MAX_CALLS_IN_A_ROUND = 50
_HOPELESS = 1.5


def scratch_bytes(request: Request, compares: bool) -> int:
    """What a timer holds, beside the programs' workspace."""
    spans = [high - low for low, high in (layout.reach for layout in (*request.inputs, request.result))]
    # To compare, it holds two results and their difference. On the host a pattern is repeated in a copy.
    return sum(spans) + compares * max(4 * request.result.nbytes, *spans[:-1])


class ProgramTimer:
    """Times the programs for one request, and compares their results. Use it with the device current."""

    def __init__(self, request: Request, result: Layout, device: Device | None, precision: str) -> None:
        self.result_layout, self._stream = result, Stream(f"cuda:{device.index}") if device else None
        self._place = (DEVICE_ARRAY, device.index) if device else (NUMPY, HOST)
        self._handle = self._stream.handle if self._stream else 0
        self._held: list[Any] = []
        self._workspace: tuple[Any, int, int] = None, 0, 0
        self._scalars = (1, 0) if request.scaling == Scaling.NONE else (1, int(request.scaling.reads_out))
        uses = Counter(mode for term in request.terms for mode in set(term) if mode not in request.output)
        self._pointers = [self._allocate(layout) for layout in (*request.inputs, result)]
        for term, layout, pointer in zip(request.terms, request.inputs, self._pointers):
            # This scale gives every sum a variance of one, so that nothing overflows.
            scale = math.prod(max(request.extents[mode], 1) ** (-0.5 / uses[mode]) for mode in set(term) if uses[mode])
            self._fill(pointer, layout, max(scale, 1e-3), is_signed=not request.guards_signs)
        is_rough = precision != "full" or {request.dtype, result.dtype} & set(dtypes.HALVES)
        narrowest = min(dtypes.part_size(request.dtype), dtypes.part_size(result.dtype))
        self._tolerance = 3e-2 if is_rough else 3e-4 if narrowest == 4 else 1e-10

    def _allocate(self, layout: Layout) -> int:
        """Give an address with exactly the layout's alignment, since a better one could flatter a program."""
        low, high = layout.reach
        owner, base = self._place[0].scratch_maker(high - low + 2 * FULL_ALIGNMENT, self._place[1])(self._handle)
        self._held.append(owner)
        return base - low + (layout.alignment + low) % FULL_ALIGNMENT

    def _fill(self, pointer: int, layout: Layout, scale: float, is_signed: bool = True) -> None:
        low, high = layout.reach
        count = min(_PATTERN_LENGTH, (high - low) // layout.itemsize + 1)
        real, imaginary = np.random.default_rng(self._pointers.index(pointer)).standard_normal((2, count), np.float32)
        real = real if is_signed else abs(real)
        kind, dtype = dtypes.KIND[layout.dtype], dtypes.to_numpy(layout.dtype)
        values = (
            (real + 1j * imaginary) * scale if kind == "c" else real * scale if kind == "f" else abs(real) * 1.5 // 1
        )
        pattern = values.astype(dtype.newbyteorder() if layout.swapped else dtype).view(np.uint8)
        if self._stream:
            memory.fill(pointer + low, high - low, pattern.ctypes.data, pattern.nbytes, self._handle)
        else:
            host_viewer(Layout.dense((high - low,), "uint8"))(pointer + low)[...] = np.resize(pattern, high - low)

    def _grow_workspace(self, nbytes: int) -> None:
        if nbytes > self._workspace[2]:
            self._workspace = *self._place[0].scratch_maker(nbytes, self._place[1])(self._handle), nbytes

    def has_room_for(self, executable: Executable) -> bool:
        try:
            self._grow_workspace(executable.workspace_bytes)
        except OutOfMemoryError:
            return False
        return True

    def close(self) -> None:
        self._held, self._workspace = [], (None, 0, 0)
        if self._stream:
            self._stream.synchronize()
            memory.release_unused(get_device(self._place[1]))

    @np.errstate(all="ignore")
    def _run(self, executable: Executable, count: int) -> float:
        self._grow_workspace(executable.workspace_bytes)
        start = time.perf_counter()
        for _ in range(count):
            executable.run(self._pointers, self._workspace[1], self._handle, *self._scalars)
        if self._stream:
            self._stream.synchronize()
        return (time.perf_counter() - start) / count

    def seconds(self, executable: Executable, to_beat: float = math.inf) -> float:
        """Time a call by the host's clock, as a caller would. A program far behind `to_beat` gets only one round."""
        self._run(executable, 1)
        once = self._run(executable, 1)
        count = min(_MAX_CALLS_IN_A_ROUND, math.ceil(_ROUND_SECONDS / once))
        first = self._run(executable, count)
        return first if first > 1.15 * to_beat else min(first, *(self._run(executable, count) for _ in range(2)))

    def race(self, executables: Sequence[Executable], rounds: int, round_seconds: float) -> list[float]:
        """Each one's best time. They take turns, so that whatever disturbs the machine for a while slows them all."""
        for executable in executables:  # Kernels are loaded on first use.
            self._run(executable, 1)
        best = [self._run(executable, 1) for executable in executables]
        count = min(_MAX_CALLS_IN_A_ROUND, math.ceil(round_seconds / min(best)))
        for turn in range(rounds):
            for n, executable in enumerate(executables):
                if best[n] < _HOPELESS * min(best) or (not turn and best[n] < round_seconds):
                    best[n] = min(best[n], self._run(executable, count))
        return best

    def result(self, executable: Executable) -> np.ndarray:
        """Run the program once. The result is refilled first, so that no earlier program's values remain in it."""
        self._fill(self._pointers[-1], self.result_layout, 1.0)
        self._run(executable, 1)
        pointer = self._pointers[-1]
        if self._stream:
            _mirror, pointer = transfer.download_span(pointer, self.result_layout, self._handle)
        dtype = dtypes.to_numpy(dtypes.arithmetic(self.result_layout.dtype))
        return host_viewer(self.result_layout)(pointer).astype(dtype).ravel("K")

    @np.errstate(all="ignore")
    def agree(self, result: np.ndarray, reference: np.ndarray) -> bool:
        if result.dtype.kind in "biu":
            return np.array_equal(result, reference)
        error = np.linalg.norm(result - reference)
        if np.isfinite(error):
            return bool(error <= self._tolerance * np.linalg.norm(reference))
        return np.allclose(result, reference, self._tolerance, 0, equal_nan=True)
