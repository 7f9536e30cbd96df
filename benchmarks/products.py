"""blas.gemm and blas.gemm_batched against torch.matmul, on the GPU.

python benchmarks/products.py
"""

import random

import torch

from tensorops import blas
from tensorops.cli.timing import Call, by_turns


def compare(name: str, theirs: Call, ours: Call) -> None:
    for expected, got in zip(theirs(), ours(), strict=True):
        assert (got - expected).double().norm() <= 1e-2 * expected.double().norm(), name
    their_us, our_us = (1e6 * time for time in by_turns({"torch": theirs, "ours": ours}, "cuda", 7).values())
    print(f"{name}: torch {their_us:.0f} us, ours {our_us:.0f} us, {their_us / our_us:.2f}x")


def batch(name: str, sizes: list[list[int]]) -> None:
    a_list = [torch.randn(m, k, device="cuda") for m, _, k in sizes]
    b_list = [torch.randn(k, n, device="cuda") for _, n, k in sizes]
    compare(name, lambda: list(map(torch.matmul, a_list, b_list)), lambda: blas.gemm_batched(a_list, b_list))


def large(dtype: torch.dtype) -> None:
    a, b = torch.randn(2, 4096, 4096, dtype=dtype, device="cuda")
    compare(f"4096^3 in {dtype}", lambda: [a @ b], lambda: [blas.gemm(a, b)])


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    rng = random.Random(0)
    batch("1,000 of 32^3", [[32] * 3] * 1000)
    batch("1,000 of sizes 8 to 64", [[rng.randint(8, 64) for _ in "mnk"] for _ in range(1000)])
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        large(dtype)
