"""What a recipe launches on one GPU, for the arrays of one framework."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from ...arrays import ArrayAdapter
from ...arrays.torch_adapter import TorchAdapter
from ...core.problem import Problem
from ...cuda import libraries
from ...cuda.device import Device
from ...cuda.kernels import is_loaded, load_kernel
from ...engines.base import Launch
from ...engines.cublas import Gemm, GemmLaunch
from ...engines.kernels.common.launch import KernelLaunch
from ...engines.kernels.common.spec import KernelSpec
from .. import background
from ..ahead import compile_kernel
from .stand_ins import TorchLaunch

# For each kernel's source that was asked for, the job that compiles it.
_asked: dict[tuple[str, Device], background.Job] = {}


class Toolbox:
    def __init__(self, device: Device, adapter: ArrayAdapter) -> None:
        self.target, self._device, self._adapter = device.target, device, adapter
        # The other frameworks would compile kernels of their own, which takes as long as compiling ours.
        self.has_stand_ins = isinstance(adapter, TorchAdapter)
        self._kernels: dict[str, Any] = {}

    def has(self, feature: str) -> bool:
        return libraries.unmet(feature, self.target) is None

    def obtain(self, specs: Sequence[KernelSpec]) -> bool:
        """Whether these kernels are loaded. Those that are not are compiled in the background."""
        are_ready = True
        for spec in specs:
            if spec.source not in self._kernels and not is_loaded(spec.source, spec.shared_bytes, self._device):
                are_ready = False
                if (spec.source, self._device) not in _asked:
                    _asked[spec.source, self._device] = background.submit(partial(compile_kernel, spec, self._device))
        return are_ready

    def kernel(self, spec: KernelSpec, scalar_type: str | None) -> Launch:
        """It is compiled now, if it must be."""
        if (kernel := self._kernels.get(spec.source)) is None:
            kernel = self._kernels[spec.source] = load_kernel(spec.source, spec.name, spec.shared_bytes, self._device)
        return KernelLaunch(kernel, spec.blocks, spec.threads, spec.tensors, spec.shape, scalar_type)

    def gemm(self, gemm: Gemm, input_type: str, output_type: str, scalar_type: str, is_scaled: bool) -> Launch:
        return GemmLaunch(self._device, gemm, input_type, output_type, scalar_type, is_scaled)

    def stand_in(self, problem: Problem) -> Launch:
        return TorchLaunch(problem, self._adapter, self._device.index)


toolbox_for = cache(Toolbox)


def is_compiling() -> bool:
    return not all(job.is_done for job in list(_asked.values()))
