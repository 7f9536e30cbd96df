"""A variant is an operation prepared for particular strides, alignments, devices and kinds of array."""

import math
import threading
from collections.abc import Sequence
from typing import Any

from ..arrays import HOST, Key, Placed, describe
from ..arrays.kind import Recogniser
from ..planner.request import MANY_CALLS, Request, scalar_type
from ..problem import Scaling
from .placement import gpu_that_wins, home_of, required_device
from .runners import CpuRunner, GpuRunner, Runner
from .scalars import Lent, fetched, for_engine, lies_within, scaling_of
from .workshop import Workshop

# `contract` thinks again once a variant has run for this long, and then each time its calls have grown by this factor.
_FIRST_REVIEW_SECONDS = 0.05
_REVIEW_GROWTH = 4


class Variant:
    def __init__(
        self,
        workshop: Workshop,
        inputs: Sequence[Placed],
        out: Placed | None,
        scaling: Scaling = Scaling.NONE,
        calls: int = MANY_CALLS,
        overlaps: bool = False,
    ) -> None:
        workshop.check(inputs, out)
        self._workshop, self.inputs, self.out, self._scaling, self._overlaps = workshop, inputs, out, scaling, overlaps
        self._arrays = [*inputs, out] if out else inputs
        self._home = home_of(self._arrays)
        self._first_horizon = MANY_CALLS if workshop.preference.tune else calls
        self._calls, self._review_lock = 0, threading.Lock()
        self._recognisers: list[Recogniser | None] = []
        self._has_device_scalars = scaling == Scaling.DEVICE
        self._siblings: dict[tuple[Scaling, bool], Variant] = {}
        # A user's CUDA graph may hold the kernels of an earlier runner.
        self._runners: list[Runner] = []
        specification = workshop.specification
        self._scalar_type = scalar_type(specification.dtype, specification.output._dtype)
        self._hazards = self._overlap_tests() if out and not overlaps else []
        # Only a call that is sure to run on the GPU can leave its scalars there.
        is_on_gpu = HOST not in (self._home, required_device(workshop.preference, self._home))
        self._fetches_scalars = self._has_device_scalars and not is_on_gpu
        if not self._fetches_scalars:
            self._prepare(self._first_horizon)

    @staticmethod
    def for_arrays(
        workshop: Workshop, arrays: Sequence[Placed], has_out: bool, scaling: Scaling, calls: int = MANY_CALLS
    ) -> "Variant":
        return Variant(workshop, arrays[: len(arrays) - has_out], arrays[-1] if has_out else None, scaling, calls)

    @staticmethod
    def for_keys(workshop: Workshop, keys: Sequence[Key], has_out: bool, scaling: Scaling) -> "Variant":
        return Variant.for_arrays(workshop, [describe(key) for key in keys], has_out, scaling)

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser | None:
        if not self._recognisers:
            self._recognisers.append(self._arrays[0].kind.recogniser(arrays))
        return self._recognisers[0]

    def _sibling(self, scaling: Scaling, overlaps: bool) -> "Variant":
        if (scaling, overlaps) not in self._siblings:
            sibling = Variant(self._workshop, self.inputs, self.out, scaling, self._first_horizon, overlaps)
            self._siblings[scaling, overlaps] = sibling
        return self._siblings[scaling, overlaps]

    def _overlap_tests(self) -> list[tuple[int, int, int]]:
        """For each input: the open range of out's address minus its own within which the two meet."""
        assert self.out is not None
        low, high = self.out.layout.reach
        reaches = [(n, array.layout.reach) for n, array in enumerate(self.inputs) if array.device == self.out.device]
        return [(position, first - high, last - low) for position, (first, last) in reaches]

    def request_for(self, device: int) -> Request:
        return self._workshop.request(self.inputs, self.out, device, self._scaling, self._overlaps)

    def _prepare(self, calls: int) -> None:
        workshop = self._workshop
        device = required_device(workshop.preference, self._home)
        if device is None:
            on_cpu = workshop.executable(self.request_for(HOST), HOST, calls, may_tune=False)
            device = gpu_that_wins(on_cpu.program, self.inputs, calls)
        self.request = request = self.request_for(device)
        executable = workshop.executable(request, device, calls)
        self.runner = (CpuRunner if device == HOST else GpuRunner)(
            executable, self.inputs, self.out, self._scaling, device
        )
        self._runners.append(self.runner)
        patience = math.ceil(_FIRST_REVIEW_SECONDS / max(executable.program.seconds, 1e-6))
        self._review_at = math.inf if calls >= MANY_CALLS else max(calls * _REVIEW_GROWTH, patience)

    def _review(self, stream: Any) -> None:
        """Plan again, expecting as many calls to come as there have been, so that compiling may now repay itself."""
        if self._review_lock.acquire(blocking=False):
            try:
                if not self.runner.is_capturing(stream):
                    self._prepare(self._calls)
            finally:
                self._review_lock.release()

    def _writes_over(self, out_pointer: int, *scalars: Any) -> bool:
        low, high = self.out.layout.reach if self.out else (0, 0)
        return high > low and any(lies_within(scalar, out_pointer + low, out_pointer + high) for scalar in scalars)

    def checked_scalars(self, alpha: Any, beta: Any) -> tuple[Any, Any]:
        """As the engines take them."""
        return for_engine(alpha, self._scalar_type, "alpha"), for_engine(beta, self._scalar_type, "beta")

    def run(
        self,
        owners: Sequence[Any],
        pointers: list[int],
        out: Any,
        alpha: Any,
        beta: Any,
        stream: Any,
        workspace: Lent | None,
    ) -> Any:
        for position, low, high in self._hazards:
            if low < pointers[-1] - pointers[position] < high:
                return self._sibling(self._scaling, True).run(owners, pointers, out, alpha, beta, stream, workspace)
        if self._has_device_scalars and (self._fetches_scalars or self._writes_over(pointers[-1], alpha, beta)):
            scaling, alpha, beta = scaling_of(fetched(alpha), fetched(beta), out is not None)
            return self._sibling(scaling, self._overlaps).run(owners, pointers, out, alpha, beta, stream, workspace)
        self._calls += 1
        if self._calls >= self._review_at:
            self._review(stream)
        if not self._scaling:
            return self.runner.run(owners, pointers, out, alpha, beta, stream, workspace)
        lent = [scalar for scalar in (alpha, beta) if isinstance(scalar, Lent)]
        if lent:
            home_of([*self._arrays, *(scalar.placed for scalar in lent)])
        return self.runner.run(owners, pointers, out, *self.checked_scalars(alpha, beta), stream, workspace, lent)
