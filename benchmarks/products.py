"""blas.gemm and blas.gemm_batched against torch.matmul on the GPU, and a plan on data that pieces cannot hold.

python benchmarks/products.py
"""

import math
import random

import torch

from tensorops import blas, plan
from tensorops.cli.timing import Call, by_turns


def compare(name: str, theirs: Call, ours: Call) -> None:
    for expected, got in zip(theirs(), ours(), strict=True):
        is_finite = expected.isfinite()
        assert torch.equal(got.isfinite(), is_finite), name
        got, expected = (x[is_finite].to(torch.complex128) for x in (got, expected))
        assert (got - expected).norm() <= 1e-2 * expected.norm(), name
    their_us, our_us = (1e6 * time for time in by_turns({"torch": theirs, "ours": ours}, "cuda", 7).values())
    print(f"{name}: torch {their_us:.0f} us, ours {our_us:.0f} us, {their_us / our_us:.2f}x")


def batch(name: str, sizes: list[list[int]]) -> None:
    a_list = [torch.randn(m, k, device="cuda") for m, _, k in sizes]
    b_list = [torch.randn(k, n, device="cuda") for _, n, k in sizes]
    compare(name, lambda: list(map(torch.matmul, a_list, b_list)), lambda: blas.gemm_batched(a_list, b_list))


def large(dtype: torch.dtype) -> None:
    a, b = torch.randn(2, 4096, 4096, dtype=dtype, device="cuda")
    compare(f"4096^3 in {dtype}", lambda: [a @ b], lambda: [blas.gemm(a, b)])


def hard_data(dtype: torch.dtype) -> None:
    """Sums that are not finite as pieces are taken again. The target is at most twice cuBLAS's time, so 0.5x."""
    a, b = torch.randn(2, 2048, 2048, dtype=dtype, device="cuda")
    nan_row, masked = a.clone(), a.clone()
    nan_row[5], masked[:, 5] = math.nan, -math.inf
    scattered = torch.where(torch.rand(b.shape, device="cuda") < 1e-4, math.inf, b)
    operands = {
        "ordinary data": (a, b),
        "one row of NaN": (nan_row, b),
        "-inf in each row": (masked, b),
        "scattered infinities on the right": (a, scattered),
        "all NaN": (a * math.nan, b),
        "values near 1e25": (a * 1e25, b),
        "values near 1e15 on both sides": (a * 1e15, b * 1e15),
    }
    product = plan("ik,kj->ij", a, b)
    for name, (x, y) in operands.items():
        compare(f"2048^3 in {dtype}, {name}", lambda x=x, y=y: [x @ y], lambda x=x, y=y: [product(x, y)])


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    rng = random.Random(0)
    batch("1,000 of 32^3", [[32] * 3] * 1000)
    batch("1,000 of sizes 8 to 64", [[rng.randint(8, 64) for _ in "mnk"] for _ in range(1000)])
    batch("74 of sizes 16 to 400", [[rng.randint(16, 400) for _ in "mnk"] for _ in range(74)])
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        large(dtype)
    for dtype in (torch.float32, torch.complex64):
        hard_data(dtype)
