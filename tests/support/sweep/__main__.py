"""From tests/: python -m support.sweep --count 100000 --seed 0

A problem depends only on the seed and its number, so processes share a run through --start and --count.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter

from .checking import check
from .drawing import draw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--count", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--start", type=int, default=0, help="the number of the first problem")
arguments = parser.parse_args()

outcomes, began = Counter(), time.perf_counter()
with tempfile.TemporaryDirectory() as folder:
    os.environ.update(TENSOROPS_CACHE_DIR=folder, TENSOROPS_DEVICE="cpu")
    for number in range(arguments.start, arguments.start + arguments.count):
        problem = draw(arguments.seed, number)
        try:
            outcomes[check(problem)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(f"--seed {arguments.seed} --start {number}: {problem}\n  {error!r:.400}", flush=True)
print(f"{dict(outcomes)} in {time.perf_counter() - began:.0f} s")
sys.exit(bool(outcomes["failed"]))
