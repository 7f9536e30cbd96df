"""The arithmetic of our paths over the best known, and how planning time grows with a chain's length. Needs no GPU.

python benchmarks/paths.py networks.json auto     (or hq)
python benchmarks/paths.py
"""

import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from workloads import read_cases

import tensorops as to


def timed_plan(*arguments: Any, **options: Any) -> tuple[to.Plan, float]:
    start = time.perf_counter()
    return to.plan(*arguments, **options), time.perf_counter() - start


def networks(path: Path, quality: str) -> None:
    ratios = []
    for case in read_cases(path):
        terms = case["expr"].split("->")[0].split(",")
        tensors = [to.TensorDescriptor(term, shape, case["dtype"]) for term, shape in zip(terms, case["shapes"])]
        plan, seconds = timed_plan(case["expr"], *tensors, optimize=quality)
        ratios.append(plan.flops / to.plan(case["expr"], *tensors, optimize=case["path"]).flops)
        print(f"{case['name']:32} {ratios[-1]:5.2f}x in {seconds:5.1f} s", flush=True)
    print(f"geomean {statistics.geometric_mean(ratios):.2f}x")


def chains() -> None:
    for count in (1000, 3000, 10000):
        sizes = random.Random(0).choices(range(2, 65), k=count + 1)
        pairs = [(to.TensorDescriptor((n, n + 1), sizes[n : n + 2], "float64"), (n, n + 1)) for n in range(count)]
        print(
            f"a chain of {count}: {timed_plan(*(part for pair in pairs for part in pair), (0, count))[1]:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    networks(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else chains()
