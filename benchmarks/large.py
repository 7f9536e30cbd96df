"""Slices, streams and semirings on the GPU, at sizes that need a large card and 40 GiB of host memory. Needs PyTorch.

python benchmarks/large.py
"""

from functools import partial

import numpy as np
import torch

import tensorops as to
from tensorops.cli.timing import steady_seconds
from tensorops.core.units import format_bytes

seconds = partial(steady_seconds, device="cuda")


def semirings() -> None:
    a, b = torch.rand(2, 4096, 4096, device="cuda")
    gemm = seconds(lambda: a @ b)
    for semiring in ("max-plus", "min-plus", "max-product", "log-sum-exp"):
        plan = to.plan("ik,kj->ij", a, b, semiring=semiring)
        ours = seconds(partial(plan, a, b))
        print(f"4096^3 {semiring}: {1e3 * ours:.1f} ms, {gemm / ours:.0%} of float32 gemm's rate")
    for deviation in (10, 100):
        a, b = deviation * torch.randn(2, 4096, 4096, device="cuda")
        print(f"  on normal values of deviation {deviation}: {1e3 * seconds(partial(plan, a, b)):.1f} ms")


def slices() -> None:
    subscripts, operands = (
        "abe,bcf,cde,daf->",
        torch.randn(4, 192, 192, 192, dtype=torch.float64, device="cuda").unbind(),
    )
    whole = to.plan(subscripts, *operands)
    for plan in (whole, to.plan(subscripts, *operands, memory_limit=whole.workspace_size // 10)):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        time_taken, peak = seconds(partial(plan, *operands)), torch.cuda.max_memory_allocated() - before
        print(f"ring: peak {format_bytes(peak)}, {1e3 * time_taken:.1f} ms, result {plan(*operands).item():.12e}")


def streams() -> None:
    pinned, target = torch.ones(2**28, pin_memory=True), torch.empty(2**28, device="cuda")
    rate = pinned.nbytes / seconds(lambda: target.copy_(pinned, non_blocking=True))
    row = np.random.default_rng(0).integers(-2, 3, 2**12).astype("float32")
    b = np.ones((2**12, 8), "float32")
    for kind in ("ordinary", "pinned"):
        a = torch.empty(2**20, 2**12, pin_memory=kind == "pinned").copy_(torch.from_numpy(row)).numpy()
        plan = to.plan("ik,kj->ij", a, b, device="cuda", memory_limit="2GiB")
        ours = a.nbytes / seconds(partial(plan, a, b))
        assert (plan(a, b) == row.sum()).all()
        print(
            f"{format_bytes(a.nbytes)} of {kind} memory through {format_bytes(plan.workspace_size)}: "
            f"{ours / 1e9:.1f} GB/s, {ours / rate:.0%} of a plain pinned copy's {rate / 1e9:.1f} GB/s"
        )


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    semirings()
    slices()
    streams()
