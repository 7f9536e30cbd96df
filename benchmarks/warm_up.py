"""What `contract` costs a program that has just started, or whose shapes keep changing, beside torch.einsum.

    python benchmarks/warm_up.py benchmarks/cases/wild.json [--every N] [--out rows.jsonl]

The disk cache starts empty. The script times each case's first 10, 100 and 1,000 calls. If the case's longest mode is
long enough, "changing" then times 100 calls that each give that mode another extent. Results are made contiguous.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import harness
import torch

import tensorops as to
from tensorops.cli.cases import Case
from tensorops.cli.peers import tensors_of
from tensorops.cli.timing import seconds

Operands = Sequence[torch.Tensor]
CHANGING_CALLS = 100


def shortened(case: Case, operands: Operands) -> Iterator[Operands]:
    """Contiguous views of the operands, with another extent for the longest mode each time."""
    longest, extent = max(case.extents.items(), key=lambda item: item[1])
    if extent >= 2 * CHANGING_CALLS:
        for new in random.Random(0).sample(range(extent // 2, extent), CHANGING_CALLS):
            shapes = [[new if m == longest else n for m, n in zip(t.modes, t.shape)] for t in case.tensors]
            yield [x.view(-1)[: math.prod(shape)].view(shape) for x, shape in zip(operands, shapes)]


def measure(einsum: Callable[..., Any], case: Case, operands: Operands, device: str) -> dict[str, float]:
    def total(calls: Sequence[Operands]) -> float:
        def run() -> None:
            for arrays in calls:
                einsum(case.subscripts, *arrays).contiguous()

        return seconds(run, device)

    times, elapsed = {}, 0.0
    for done, mark in ((0, 10), (10, 100), (100, 1000)):
        elapsed = times[f"first {mark}"] = elapsed + total([operands] * (mark - done))
    if changing := list(shortened(case, operands)):
        times["changing"] = total(changing)
    return times


def main() -> None:
    given, ratios = harness.suite_parser(__doc__).parse_args(), defaultdict(list)
    print(harness.device_name(given.device))
    tiny = torch.ones(64, 64, device=given.device)
    to.contract("ij,jk->ki", tiny, tiny)  # The start-up of a process is timed by whole_programs.py, not here.
    for case in (case for cases in harness.suites(given).values() for case in cases):
        operands = tensors_of(case, given.device)
        torch.einsum(case.subscripts, *operands)  # This loads cuBLAS's kernels and fills the allocator, for both.
        theirs, ours = (measure(einsum, case, operands, given.device) for einsum in (torch.einsum, to.contract))
        harness.append_row(given.out, {"name": case.name, "torch": theirs, "tensorops": ours})
        for what in ours:
            ratios[what].append(theirs[what] / ours[what])
        print(f"{case.name:40.40}", *(f"  {what} {ratios[what][-1]:5.2f}x" for what in ours), flush=True)
    for what, column in ratios.items():
        print(f"{what:11}{harness.summary(column)}, under 0.9x in {sum(r < 0.9 for r in column)} of {len(column)}")


if __name__ == "__main__":
    with harness.empty_disk_caches():
        main()
