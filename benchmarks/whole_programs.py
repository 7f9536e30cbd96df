"""Whole programs with einsum swapped. Each contestant runs in a new process, with empty disk caches.

    python benchmarks/whole_programs.py [--who torch,tensorops] [--only ccsd,fno] [--out rows.jsonl]

start-up  importing the library, and its first forward and backward call
start     a program's first passes, with all planning and compiling; PyTorch needs a second or two for them
stall     the longest of those passes
steady    the median pass, after --settle more seconds

Before a program is timed it runs one pass on torch.einsum. That loads the kernels of its other operations, and gives
the values to check against. The contestants torch_compile and tensorops_compile run the model blocks only. Each block
then has a process: they start side by side, on a busy host, and their steady passes are timed one at a time.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from subprocess import PIPE, CalledProcessError, Popen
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
    print("started", flush=True)
    sys.stdin.readline()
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
    """The work of a contestant's own process. After each program's start it waits for a line, and then prints a row."""
    einsum = start_up.einsum_of(given.child.removesuffix("_compile"))
    tiny = torch.ones(2, 2, device=given.device, requires_grad=True)
    einsum("ij,jk", tiny, tiny).sum().backward()  # The start-up has a row of its own.
    for name in given.only.split(","):
        count = SMALL_PASSES if given.small else (SCIENCE | MODELS)[name]
        print(json.dumps(measure(name, count, einsum, given)), flush=True)
    sys.stdin.read()  # An exit would disturb the process that is timed next.


def rows_of(who: str, given: argparse.Namespace) -> Iterator[Row]:
    known = MODELS if "compile" in who else SCIENCE | MODELS
    names = [name for name in known if not given.only or name in given.only.split(",")]
    # The programs of one turn start together.
    shares, turns = ([[name] for name in names], 1) if "compile" in who else ([names], len(names))
    with harness.empty_disk_caches(), ExitStack() as stack:
        commands = [[sys.executable, *sys.argv, "--child", who, "--only", ",".join(share)] for share in shares]
        processes = [stack.enter_context(Popen(own, stdin=PIPE, stdout=PIPE, text=True)) for own in commands]
        for _ in range(turns):
            for process in processes:
                _next_line(process)
            for process in processes:
                print(file=process.stdin, flush=True)
                yield json.loads(_next_line(process))


def _next_line(process: Popen[str]) -> str:
    if not (line := process.stdout.readline()):
        raise CalledProcessError(process.wait(), process.args)
    return line


def report(who: str, baseline: dict[str, Row], given: argparse.Namespace) -> bool:
    """Run one contestant and print its rows. Tells whether its results are right."""
    with harness.empty_disk_caches():
        first = start_up.in_new_process(who.removesuffix("_compile"), given.device)
    harness.append_row(given.out, {"who": who, "name": "start-up", "start": first})
    print(f"{who:18}{'start-up':12}{first:8.2f} s", flush=True)
    ratios, is_right = [], True
    for row in rows_of(who, given):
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
    return is_right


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
