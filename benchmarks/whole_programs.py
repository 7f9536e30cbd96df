"""Whole programs with einsum swapped. Each contestant runs in a new process, with empty disk caches.

    python benchmarks/whole_programs.py [--who torch,tensorops] [--only ccsd,fno] [--out rows.jsonl]

start-up  importing the library, and its first forward and backward call
start     a program's first passes, with all planning and compiling; PyTorch needs a second or two for them
stall     the longest of those passes
steady    the median pass, after --settle more seconds

Before a program is timed it runs one pass on torch.einsum. That loads the kernels of its other operations, and gives
the values to check against. The contestants torch_compile and tensorops_compile run the model blocks only.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import start_up
import torch
from programs import Einsum, models, science

from tensorops.cli.timing import seconds

# The number of passes that make each program's start.
SCIENCE = {"ccsd": 40, "circuit": 3, "ctmrg": 20, "dmrg": 1}
MODELS = {"evoformer": 150, "ssd": 150, "fno": 150, "equivariant": 150, "attention": 150}
SMALL_PASSES = 3
UNDER_AUTOCAST = ("evoformer", "ssd", "attention")
CONTESTANTS = ("torch", "tensorops", "torch_compile", "tensorops_compile")
GIVE_UP_SECONDS, STEADY_SECONDS = 30, 3
# Takes the einsum and the pass's number, and gives the pass's results.
Pass = Callable[[Einsum, int], list[torch.Tensor]]
Row = dict[str, Any]


def passes_of(name: str, given: argparse.Namespace) -> tuple[Pass, Pass]:
    """The program as it is, and as the contestant runs it. Both share their arrays."""
    torch.manual_seed(0)
    if name in SCIENCE:
        run = getattr(science, name)(partial(torch.randn, dtype=torch.float64, device=given.device), given.small)
        return (lambda einsum, number: run(einsum),) * 2
    with torch.device(given.device):
        weights, inputs, forward = getattr(models, name)(given.small)

    def train(block: Callable[..., torch.Tensor], einsum: Einsum, number: int) -> list[torch.Tensor]:
        with torch.autocast(given.device, torch.bfloat16, enabled=name in UNDER_AUTOCAST):
            loss = block(einsum, *inputs(number)).float().square().mean()
        return [loss.detach(), *torch.autograd.grad(loss, weights)]

    return partial(train, forward), partial(train, torch.compile(forward) if "compile" in given.child else forward)


def measure(name: str, count: int, einsum: Einsum, given: argparse.Namespace) -> Row:
    plain, contested = passes_of(name, given)
    expected, on_gpu, done = plain(torch.einsum, 0), given.device == "cuda", 0

    def advance(passes: float, limit_seconds: float) -> list[float]:
        nonlocal done
        times, elapsed = [], 0.0
        while len(times) < passes and elapsed < limit_seconds:
            times.append(seconds(partial(contested, einsum, done), given.device))
            done, elapsed = done + 1, elapsed + times[-1]
        return times

    start = advance(count, GIVE_UP_SECONDS)
    advance(math.inf, given.settle * given.child.startswith("tensorops"))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() if on_gpu else 0
    row = {"name": name, "start": sum(start) * count / len(start), "gave_up": len(start) < count, "stall": max(start)}
    row["steady"] = statistics.median(advance(max(2, count // 2), STEADY_SECONDS))
    row["peak_mib"] = (torch.cuda.max_memory_allocated() - held) / 2**20 if on_gpu else 0
    tolerance = 5e-2 if name in UNDER_AUTOCAST else 1e-8 if expected[0].dtype == torch.float64 else 1e-3
    pairs = zip(contested(einsum, 0), expected, strict=True)
    return row | {"right": all((got - want).norm() < tolerance * want.norm() for got, want in pairs)}


def contest(given: argparse.Namespace) -> None:
    """The work of a contestant's own process, which prints a JSON row for each program."""
    einsum = start_up.einsum_of(given.child.removesuffix("_compile"))
    tiny = torch.ones(2, 2, device=given.device, requires_grad=True)
    einsum("ij,jk", tiny, tiny).sum().backward()  # The start-up has a row of its own.
    for name, count in (MODELS if "compile" in given.child else SCIENCE | MODELS).items():
        if not given.only or name in given.only.split(","):
            print(json.dumps(measure(name, SMALL_PASSES if given.small else count, einsum, given)), flush=True)


def report(who: str, baseline: dict[str, Row], given: argparse.Namespace) -> bool:
    """Run one contestant and print its rows. Tells whether it finished with right results."""
    with harness.empty_disk_caches():
        first = start_up.in_new_process(who.removesuffix("_compile"), given.device)
    harness.append_row(given.out, {"who": who, "name": "start-up", "start": first})
    print(f"{who:18}{'start-up':12}{first:8.2f} s", flush=True)
    command, ratios, is_right = [sys.executable, *sys.argv, "--child", who], [], True
    with harness.empty_disk_caches(), subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for row in map(json.loads, process.stdout):
            harness.append_row(given.out, {"who": who, **row})
            base = baseline.setdefault(row["name"], row)
            ratios.append((base["start"] / row["start"], base["steady"] / row["steady"]))
            is_right &= row["right"]
            print(
                f"{who:18}{row['name']:12}{row['start']:8.2f} s {ratios[-1][0]:5.2f}x  stall {row['stall']:6.2f} s",
                f" steady {1e3 * row['steady']:8.2f} ms {ratios[-1][1]:5.2f}x  peak {row['peak_mib']:5.0f} MiB",
                " start extrapolated" * row["gave_up"] + " WRONG" * (not row["right"]),
                flush=True,
            )
    for label, column in zip(("start", "steady"), zip(*ratios)):
        print(f"{who:18}{label:12}{harness.summary(column)}", flush=True)
    return is_right and process.returncode == 0


def main() -> int:
    """The status is 1 if a contestant fails or gives a wrong result."""
    parser = harness.new_parser(__doc__)
    parser.add_argument("--who", default="torch,tensorops", help="ratios are the first one's time over each one's")
    parser.add_argument("--only", default="", help="the programs to run, with commas between them")
    parser.add_argument("--settle", type=float, default=4, help="seconds between the start and the steady passes")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    harness.add_run_options(parser)
    given = parser.parse_args()
    for option, known in (("who", CONTESTANTS), ("only", SCIENCE | MODELS)):
        if unknown := set(getattr(given, option).split(",")) - {"", *known}:
            parser.error(f"--{option} takes {', '.join(known)}, not {', '.join(sorted(unknown))}")
    if given.child:
        contest(given)
        return 0
    baseline: dict[str, Row] = {}
    verdicts = [report(who, baseline, given) for who in given.who.split(",")]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
