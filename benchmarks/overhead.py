"""What a call and a plan cost the host, on the GPU. Needs PyTorch and cuTENSOR.

python benchmarks/overhead.py
"""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from nvmath.bindings import cutensor as ct

import tensorops as to


def seconds(call: Callable[[], Any], count: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def raw_cutensor(subscripts: str, tensors: list[torch.Tensor]) -> Callable[[], Any]:
    handle, identity, scalars = ct.create(), ct.Operator.OP_IDENTITY, np.array([1, 0], "float32")
    *inputs, out = (
        (ct.create_tensor_descriptor(handle, t.ndim, t.shape, t.stride(), 0, 256), list(map(ord, term)), identity)
        for t, term in zip(tensors, subscripts.replace("->", ",").split(","))
    )
    describe, addend = (ct.create_permutation, ()) if len(inputs) == 1 else (ct.create_contraction, out)
    operation = describe(handle, *itertools.chain(*inputs), *addend, *out[:2], ct.ComputeDesc.COMPUTE_32F())
    plan = ct.create_plan(handle, operation, ct.create_plan_preference(handle, ct.Algo.DEFAULT, ct.JitMode.NONE), 0)
    one, (*a, c) = scalars.ctypes.data, [t.data_ptr() for t in tensors]
    if len(inputs) == 1:
        return lambda _keep=scalars: ct.permute(handle, plan, one, *a, c, 0)
    return lambda _keep=scalars: ct.contract(handle, plan, one, *a, one + 4, c, c, 0, 0, 0)


def tiny_calls(subscripts: str, *shapes: tuple[int, ...]) -> None:
    operands = [torch.randn(shape, device="cuda") for shape in shapes]
    out = to.contract(subscripts, *operands)
    plan = to.plan(subscripts, *operands, out=out)
    calls = {
        "plan, out=": lambda: plan(*operands, out=out),
        "contract": lambda: to.contract(subscripts, *operands),
        "torch": lambda: torch.einsum(subscripts, *operands).contiguous(),
    }
    if len(operands) < 3:
        calls["raw cuTENSOR"] = raw_cutensor(subscripts, [*operands, out])
    # By turns, so that a busy host slows all alike.
    rounds = [[seconds(call, 200) for call in calls.values()] for _ in range(15)]
    medians = (f"{name} {1e6 * statistics.median(times):.1f}" for name, times in zip(calls, zip(*rounds)))
    print(f"{subscripts}, us a call:", "; ".join(medians))


def permutation_plans() -> None:
    shapes = [(300, 7, 501), (64, 224, 224, 3), (20, 21, 22, 23, 24), (2,) * 22, (5001, 4003)]
    arrays = [torch.empty(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    for state in ("cold", "from the disk cache"):
        to.cache_clear()
        times = [
            seconds(lambda a=a: to.plan(a, range(a.ndim), np.random.default_rng(3).permutation(a.ndim))) for a in arrays
        ]
        print(f"permutation plans, {state}, ms:", *(f"{1e3 * t:.1f}" for t in times))


def changing_shapes() -> None:
    pairs = [
        (torch.ones(i, 2, k, device="cuda"), torch.ones(k, j, device="cuda"))
        for i, j, k in itertools.product(range(5, 45, 4), repeat=3)
    ]
    for engine in (None, "cutensor"):
        total = seconds(lambda engine=engine: [to.contract("isk,kj->jsi", *pair, engine=engine) for pair in pairs])
        print(f"{len(pairs)} different shapes, engine={engine}: {total:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TENSOROPS_CACHE_DIR"]:
        print(torch.cuda.get_device_name())
        tiny_calls("whcn->cwhn", (2, 3, 2, 2))
        tiny_calls("ik,kj->ij", (8, 8), (8, 8))
        tiny_calls("ab,bc,cd,de,ef->af", *[(8, 8)] * 5)
        permutation_plans()
        changing_shapes()
