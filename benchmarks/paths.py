"""The arithmetic of our paths over the best known, and how planning time grows with a chain's length. Needs no GPU.

python benchmarks/paths.py benchmarks/cases/networks.json auto     (or hq)
python benchmarks/paths.py
"""

import random
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import tensorops as to
from tensorops.cli.cases import read_cases
from tensorops.cli.timing import seconds, timed


def networks(file: Path, quality: str) -> None:
    ratios = []
    for case in read_cases(file):
        make = partial(to.plan, case.subscripts, *case.tensors, device="cpu")
        time, plan = timed(partial(make, optimize=quality))
        ratios.append(plan.flops / make(optimize=case.path).flops)
        print(f"{case.name:32} {ratios[-1]:5.2f}x in {time:5.1f} s", flush=True)
    print(f"geomean {geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")


def chains() -> None:
    for count in (1000, 3000, 10000):
        sizes = random.Random(0).choices(range(2, 65), k=count + 1)
        pairs = [(to.TensorDescriptor((n, n + 1), sizes[n : n + 2], "float64"), (n, n + 1)) for n in range(count)]
        make = partial(to.plan, *(part for pair in pairs for part in pair), (0, count), device="cpu")
        print(f"a chain of {count}: {seconds(make):.1f} s", flush=True)


if __name__ == "__main__":
    networks(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else chains()
