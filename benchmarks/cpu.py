"""The CPU engine against numpy.einsum(optimize=True) and opt_einsum, on files of cases scaled down.

python benchmarks/cpu.py tccg.json hptt.json

Everyone must return a C-contiguous result. A time is the best of three calls.
"""

import math
import statistics
import sys
import timeit
from pathlib import Path

import numpy as np
import opt_einsum
from workloads import Case, read_cases

import tensorops as to

ELEMENTS = 4e6  # in the largest tensor


def speed_up(case: Case) -> float:
    subscripts = case["expr"]
    inputs, output = subscripts.split("->")
    extents = {mode: n for term, shape in zip(inputs.split(","), case["shapes"]) for mode, n in zip(term, shape)}
    scale = min((ELEMENTS / math.prod(map(extents.get, t))) ** (1 / len(t)) for t in (*inputs.split(","), output) if t)
    shapes = [[max(2, round(n * min(scale, 1))) for n in shape] for shape in case["shapes"]]
    operands = [np.random.default_rng(0).random(shape, case["dtype"]) for shape in shapes]
    calls = (
        lambda: to.contract(subscripts, *operands, device="cpu"),
        lambda: np.ascontiguousarray(np.einsum(subscripts, *operands, optimize=True)),
        lambda: np.ascontiguousarray(opt_einsum.contract(subscripts, *operands)),
    )
    np.testing.assert_allclose(calls[0](), calls[1](), rtol=1e-3)
    ours, *theirs = (min(timeit.repeat(call, number=1, repeat=3)) for call in calls)
    return min(theirs) / ours


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        ratios = [speed_up(case) for case in read_cases(path)]
        print(f"{path.stem}: {statistics.geometric_mean(ratios):.2f}x in geomean, {min(ratios):.2f}x at worst")
    a = np.ones((4, 4))
    for contract in (to.contract, opt_einsum.contract):
        best = min(timeit.repeat(lambda contract=contract: contract("ik,kj->ij", a, a), number=1000, repeat=7))
        print(f"a tiny call of {contract.__module__}.contract: {1e3 * best:.1f} us")
