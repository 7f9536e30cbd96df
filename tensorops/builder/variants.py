"""A variant is an operation prepared for particular strides, alignments, devices and kinds of array."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

from .. import dtypes
from ..arrays import HOST, Placed
from ..cuda.device import get_device
from ..errors import ArrayError, DTypeError, OptionError
from ..layout import Layout
from ..planner.building import build
from ..planner.planning import find_paths
from ..planner.request import MANY_CALLS, Options, Request
from ..problem import Scaling
from ..program.binding import Executable
from ..program.steps import Choices, Path
from .placement import gpu_that_wins, home_of, leading_kind, required_device
from .preference import PlanPreference
from .runners import CpuRunner, GpuRunner, Runner
from .specification import Specification

# `contract` thinks again once a variant has run for this long, and then each time its calls have grown by this factor.
_FIRST_REVIEW_SECONDS = 0.05
_REVIEW_GROWTH = 4
_UNSCALED = _, _ONE, _ZERO = Scaling.NONE, 1, 0


def scaling_of(alpha: Any, beta: Any, has_out: bool) -> tuple[Scaling, Any, Any]:
    if alpha is _ONE and beta is _ZERO:  # The defaults; nearly every call.
        return _UNSCALED
    alpha, beta = _number(alpha, "alpha"), _number(beta, "beta")
    if beta == 0:
        return Scaling.NONE if alpha == 1 else Scaling.ALPHA, alpha, beta
    if not has_out:
        raise OptionError("beta scales out, so it needs out")
    return Scaling.BETA, alpha, beta


def _number(value: Any, role: str) -> Any:
    if type(value) in (int, float, complex, bool):
        return value
    if getattr(value, "requires_grad", False):
        raise ArrayError(f"{role} requires a gradient, which tensorops cannot compute")
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if not hasattr(value, "imag") or getattr(value, "shape", ()) != ():
        raise DTypeError(f"{role} must be a number, not {value!r:.80}")
    return value


@dataclass(frozen=True)
class Blueprint:
    specification: Specification
    preference: PlanPreference
    memory_limit: int | None = None


class Workshop:
    """Builds the executables of one blueprint. Variants that differ only in the kind of array share them."""

    def __init__(self, blueprint: Blueprint, choices: Choices | None = None) -> None:
        self.specification, self.preference = blueprint.specification, blueprint.preference
        wishes = blueprint.preference
        self._options = Options(wishes.optimize, wishes.precision, wishes.engine, blueprint.memory_limit)
        self._choices = choices
        self._paths: list[Path] = [choices.path] if choices else []
        self._built: WeakValueDictionary[tuple[Request, int, int], Executable] = WeakValueDictionary()

    def keep(self, choices: Choices) -> None:
        """Make later variants choose as this one did, where they can."""
        self._choices, self._paths = choices, [choices.path]

    def executable(self, request: Request, device: int, calls: int, frugal: bool = False) -> Executable:
        self._paths = self._paths or find_paths(request, self._options.optimize)
        gpu = None if device == HOST else get_device(device)
        options = replace(self._options, calls=calls)
        if frugal:
            return build(request, gpu, options, self._paths, frugal=True)
        key = request, device, calls
        return self._built.get(key) or self._built.setdefault(key, build(request, gpu, options, self._paths, self._choices))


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
        workshop.specification.check_inputs([array.layout for array in inputs])
        if out is not None:
            workshop.specification.check_out(out.layout)
            if not out.writable:
                raise ArrayError(f"out must be a writable array; this {out.kind.name} one is not")
        self._workshop, self._inputs, self._out, self._scaling, self._overlaps = workshop, inputs, out, scaling, overlaps
        self._arrays = [*inputs, out] if out else inputs
        self._home = home_of(self._arrays)
        self._first_horizon, self._calls, self._review_lock = calls, 0, threading.Lock()
        # A user's CUDA graph may hold the kernels of an earlier runner.
        self._runners: list[Runner] = []
        self._prepare(calls)
        self._overlapping: Variant | None = None
        self._hazards = self._overlap_tests() if out and not overlaps else []

    def _overlap_tests(self) -> list[tuple[int, int, int]]:
        """For each input: the open range of out's address minus its own within which the two meet."""
        assert self._out is not None
        low, high = self._out.layout.reach
        reaches = [(n, array.layout.reach) for n, array in enumerate(self._inputs) if array.device == self._out.device]
        return [(position, first - high, last - low) for position, (first, last) in reaches]

    def request_for(self, device: int) -> Request:
        def there(array: Placed) -> Layout:
            return array.layout.compacted() if array.device == HOST and device != HOST else array.layout

        specification = self._workshop.specification
        any_order = specification.any_order and self._out is None
        result = there(self._out) if self._out else specification.output._layout().compacted()
        if self._out is None and leading_kind(self._arrays, self._home).c_order_only:
            result, any_order = Layout.dense(result.shape, result.dtype), False
        return specification.request(list(map(there, self._inputs)), result, any_order, self._scaling, self._overlaps)

    def _prepare(self, calls: int) -> None:
        workshop = self._workshop
        device = required_device(workshop.preference, self._home)
        request = self.request_for(HOST if device is None else device)
        executable = workshop.executable(request, HOST if device is None else device, calls)
        if device is None and (device := gpu_that_wins(executable.program, self._inputs, calls)) != HOST:
            request = self.request_for(device)
            executable = workshop.executable(request, device, calls)
        self._scalar_type = request.scalar_type
        self.runner = (CpuRunner if device == HOST else GpuRunner)(executable, self._inputs, self._out, self._scaling, device)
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

    def run(
        self, owners: list[Any], pointers: list[int], out: Any, alpha: Any, beta: Any, stream: Any, workspace: Any
    ) -> Any:
        for position, low, high in self._hazards:
            if low < pointers[-1] - pointers[position] < high:
                self._overlapping = self._overlapping or Variant(
                    self._workshop, self._inputs, self._out, self._scaling, self._first_horizon, overlaps=True
                )
                return self._overlapping.run(owners, pointers, out, alpha, beta, stream, workspace)
        if self._scaling:
            alpha = dtypes.scalar_for(alpha, self._scalar_type, "alpha")
            beta = dtypes.scalar_for(beta, self._scalar_type, "beta")
        self._calls += 1
        if self._calls >= self._review_at:
            self._review(stream)
        return self.runner.run(owners, pointers, out, alpha, beta, stream, workspace)
