"""What a recipe launches on one GPU, for the arrays of one framework."""

import math
from functools import partial
from typing import Any

from ... import caches
from ...arrays import ArrayAdapter
from ...arrays.torch_adapter import TorchAdapter
from ...core import dtypes
from ...core.problem import Access, Problem
from ...cuda import libraries
from ...cuda.device import Device
from ...cuda.kernels import is_loaded, load_kernel
from ...engines.base import Launch
from ...engines.cublas import Gemm, GemmLaunch
from ...engines.kernels import any_shape, general
from ...engines.kernels.common.launch import KernelLaunch
from ...engines.kernels.common.spec import KernelSpec
from .. import background
from ..ahead import compile_kernel
from ..options import is_deterministic
from .stand_ins import TorchLaunch

# For each kernel's source that was asked for, the job that compiles it.
_asked: dict[tuple[str, Device], background.Job] = {}
# Those of the jobs that a call has needed.
_awaited: set[background.Job] = set()
_USUAL_TYPES = ("bfloat16", "float32", "float64", "complex64", "complex128")


def _worth(key: tuple[str, Device]) -> float:
    """A kernel that no call has needed yet comes after every plan."""
    return math.inf if _asked.get(key) in _awaited else 0.0


class Toolbox:
    def __init__(self, device: Device, adapter: ArrayAdapter) -> None:
        self.target, self._device, self._adapter = device.target, device, adapter
        # The other frameworks would compile kernels of their own, which takes as long as compiling ours.
        self.has_stand_ins = isinstance(adapter, TorchAdapter)
        self._kernels: dict[str, Any] = {}
        self._features: dict[str, bool] = {}
        if self.has_stand_ins and not is_deterministic():
            background.submit(self._ask_for_the_usual)

    def _ask_for(self, spec: KernelSpec) -> background.Job:
        key = spec.source, self._device
        if key not in _asked:
            _asked[key] = background.submit(partial(compile_kernel, spec, self._device), partial(_worth, key))
        return _asked[key]

    def _ask_for_the_usual(self, ask: background.Ask) -> None:
        """Nearly every program soon needs some of these, and until they are there its calls gain little."""
        processors = self.target.processors
        for dtype in _USUAL_TYPES:
            line, arithmetic = Access((1,), dtype), dtypes.arithmetic(dtype)
            self._ask_for(any_shape.transposition(Problem((2,), (line,), line, arithmetic), processors))
            self._ask_for(any_shape.multiplication(Problem((2,), (line, line), line, arithmetic), processors))
            dot = Problem((2,), (line, line), Access((0,), dtype), arithmetic)
            self._ask_for(general.choose(dot, self.target).specs(dot)[0])

    def has(self, feature: str) -> bool:
        if feature not in self._features:
            self._features[feature] = libraries.unmet(feature, self.target) is None
        return self._features[feature]

    def kernel(self, spec: KernelSpec, scalar_type: str | None, may_wait: bool) -> Launch | None:
        """None if it is not compiled and the caller may not wait for that. The background then compiles it."""
        source, device = spec.source, self._device
        if (kernel := self._kernels.get(source)) is None:
            if not is_loaded(source, spec.name, spec.shared_bytes, device):
                if not may_wait:
                    _awaited.add(self._ask_for(spec))
                if not may_wait or not self.has("kernels"):
                    return None
            kernel = self._kernels[source] = load_kernel(source, spec.name, spec.shared_bytes, device)
        return KernelLaunch(kernel, spec.blocks, spec.threads, spec.tensors, spec.shape, scalar_type)

    def gemm(self, gemm: Gemm, input_type: str, output_type: str, scalar_type: str, is_scaled: bool) -> Launch:
        return GemmLaunch(self._device, gemm, input_type, output_type, scalar_type, is_scaled)

    def stand_in(self, problem: Problem) -> Launch:
        return TorchLaunch(problem, self._adapter, self._device.index)


toolbox_for = caches.lasting(Toolbox)


def is_compiling() -> bool:
    """Whether a kernel that a call has needed is still to come."""
    return not all(job.is_done for job in list(_awaited))
