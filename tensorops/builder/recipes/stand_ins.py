"""PyTorch's own copies, sums and elementwise products, which stand in for our kernels until those are compiled."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ...arrays import ArrayAdapter
from ...core.layout import reach
from ...core.problem import Access, Problem
from ...engines.base import Launch


def compute(problem: Problem, inputs: Sequence[Any], out: Any) -> None:
    """The tensors have an axis for each mode, slowest first, so the summed ones lead. `out` lacks those."""
    torch = sys.modules["torch"]
    values = [value.conj() if access.conj else value for value, access in zip(inputs, problem.inputs)]
    dtype = getattr(torch, problem.dtype)
    if problem.summed:
        out.copy_(values[0].sum(tuple(range(len(problem.summed))), dtype=dtype))
    elif len(values) == 1:
        out.copy_(values[0] if out.is_complex() or not values[0].is_complex() else values[0].real)
    else:
        # On 16-bit types PyTorch rounds the product before it widens it.
        is_direct = values[0].dtype == values[1].dtype == out.dtype
        if is_direct:
            torch.mul(*values, out=out)
        else:
            out.copy_(values[0].to(dtype) * values[1].to(dtype))


@dataclass(slots=True, eq=False)
class TorchLaunch(Launch):
    """An unscaled problem that either sums one input or sums nothing."""

    problem: Problem
    adapter: ArrayAdapter
    device: int

    def _view(self, tensor: Access, address: int, modes: Sequence[int]) -> Any:
        shape, strides = [self.problem.extents[m] for m in modes], [tensor.strides[m] for m in modes]
        torch, nbytes = sys.modules["torch"], reach(shape, strides, 1)[1] * tensor.itemsize
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{self.device}")
        return raw.view(getattr(torch, tensor.dtype)).as_strided(shape, strides)

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        problem, is_current = self.problem, stream == self.adapter.current_stream(self.device)
        kept = problem.kept[::-1]
        inputs = [self._view(t, address, problem.summed[::-1] + kept) for t, address in zip(problem.inputs, addresses)]
        with nullcontext() if is_current else self.adapter.allocating_on(stream, self.device):
            compute(problem, inputs, self._view(problem.output, addresses[-1], kept))
