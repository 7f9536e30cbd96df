"""Forward plus backward on the GPU, against torch.einsum.

python benchmarks/gradients.py cases/apps.json machine_learning protein_structure equivariant_networks
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorops as to


def measure(
    function: Callable[..., Any], operands: Sequence[torch.Tensor], gradient: torch.Tensor
) -> tuple[float, Any]:
    """Seconds, and the gradients. Results and gradients are contiguous, as the next layer and an optimiser need."""

    def round_of(count: int) -> tuple[float, Any]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            found = [g.contiguous() for g in torch.autograd.grad(function(*operands).contiguous(), operands, gradient)]
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count, found

    found = round_of(2)[1]
    count = 2 + int(0.02 / round_of(2)[0])
    return statistics.median(round_of(count)[0] for _ in range(3)), found


def compare(case: dict[str, Any]) -> dict[str, float]:
    dtype, subscripts = getattr(torch, case["dtype"]), case["expr"]
    operands = [(torch.randn(shape, dtype=dtype, device="cuda") / 4).requires_grad_() for shape in case["shapes"]]
    plan = to.plan(subscripts, *operands)
    gradient = torch.randn(plan.shape, dtype=dtype, device="cuda")
    theirs, expected = measure(partial(torch.einsum, subscripts), operands, gradient)
    ratios = {}
    for name, function in (("plan", plan), ("contract", partial(to.contract, subscripts))):
        ours, found = measure(function, operands, gradient)
        for got, want in zip(found, expected):
            assert (got - want).abs().max() <= (0.03 if dtype.itemsize == 2 else 1e-3) * want.abs().max(), case["name"]
        ratios[name] = theirs / ours
    print(f"{case['name']:40} torch {1e6 * theirs:8.0f} us", *(f"{name} {r:5.2f}x" for name, r in ratios.items()))
    return ratios


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    rows = [compare(case) for case in json.loads(Path(sys.argv[1]).read_bytes()) if case["field"] in sys.argv[2:]]
    print("geomean:", *(f"{name} {statistics.geometric_mean(row[name] for row in rows):.2f}x" for name in rows[0]))
