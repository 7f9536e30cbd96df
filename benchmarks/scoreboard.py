"""Files of cases in several libraries, side by side. Needs PyTorch, and on a GPU CuPy for the reference.

    python benchmarks/scoreboard.py benchmarks/cases/apps.json --who torch,cutensor,tensorops --out rows.jsonl

Every library gets the same operands on the device and returns a result in C order. Planning and compiling are not
timed. A result that strays from a float64 reference does not count. All libraries follow a case's path if it has one.
"""

import math
import sys
from functools import cache, partial
from statistics import geometric_mean
from typing import Any

import harness
import opt_einsum
import torch
import vendors

import tensorops as to
from tensorops.cli import peers
from tensorops.cli.cases import Case
from tensorops.cli.timing import Call, steady_seconds

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "complex64": 1e-4}
DOUBLE_TOLERANCE = 1e-11
# The floor assumes an H100 or H200 SXM: the data sheet's rate, and for 16-bit types the best large product measured.
FLOPS_PER_SECOND, HALF_FLOPS_PER_SECOND = 67e12, 800e12


def planned(job: peers.Job, tune: bool = False) -> Call:
    plan = to.plan(job.subscripts, *job.operands, optimize=job.path or "auto", device=job.device, tune=tune)
    return partial(plan, *job.operands)


OURS = {"tensorops": planned, "tensorops_tuned": partial(planned, tune=True)}


@cache
def copy_bytes_per_second() -> float:
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2 * source.nbytes / steady_seconds(lambda: target.copy_(source), "cuda")


def least_flops(job: peers.Job) -> float:
    """Along the best path. A mode that only one operand has is summed as it is read, and costs no multiplication."""
    inputs, output = job.subscripts.split("->")
    terms = inputs.split(",")
    if len(terms) == 1:
        return 0
    kept = [
        {mode: n for mode, n in zip(term, x.shape) if sum(mode in other for other in (*terms, output)) > 1}
        for term, x in zip(terms, job.operands)
    ]
    subscripts, shapes = ",".join(map("".join, kept)) + "->" + output, (tuple(own.values()) for own in kept)
    return float(opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=job.path or "auto-hq")[1].opt_cost)


def floor_seconds(case: Case, job: peers.Job) -> float:
    dtype = case.tensors[0].dtype
    if job.device == "cpu":
        ceilings = peers.Ceilings.nominal("cpu", dtype.name)
    else:
        ceilings = peers.Ceilings(
            copy_bytes_per_second(), HALF_FLOPS_PER_SECOND if dtype.itemsize == 2 else FLOPS_PER_SECOND
        )
    return ceilings.floor_seconds(case, dtype, least_flops(job))


def reference(job: peers.Job) -> Any:
    """The result in double precision. A GPU uses CuPy, because PyTorch's kernels take at most 25 axes."""
    wide = [peers.widened(x, job.device).reshape(x.shape) for x in job.operands]
    return peers.installed(job.device)["opt_einsum" if job.device == "cpu" else "cupy"](job._replace(operands=wide))()


def measure(case: Case, device: str, libraries: dict[str, peers.Prepare]) -> dict[str, Any]:
    job, tolerance = peers.job_of(case, device, case.path), TOLERANCES.get(case.tensors[0].dtype.name, DOUBLE_TOLERANCE)
    outcome = peers.compare(job, libraries, reference(job), tolerance)
    return {"name": case.name, "floor_seconds": floor_seconds(case, job), **outcome._asdict()}


def release_gpu_memory() -> None:
    """PyTorch and CuPy each keep what they have freed, which would starve the other."""
    sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def summarise(suite: str, rows: list[dict[str, Any]], names: list[str]) -> None:
    for name in names:
        ran = [row for row in rows if name in row["seconds"]]
        best = [min((s for who, s in row["seconds"].items() if who not in OURS), default=math.nan) for row in ran]
        text = f"{suite:10}{name:17}ran {len(ran)} of {len(rows)}"
        if ratios := [peer / row["seconds"][name] for peer, row in zip(best, ran) if not math.isnan(peer)]:
            text += f"; the best peer's time over its own: {harness.summary(ratios)}"
        if ran:
            text += f"; {geometric_mean(row['floor_seconds'] / row['seconds'][name] for row in ran):.0%} of the floor"
        print(text, flush=True)


def main() -> int:
    """The status is 1 if tensorops fails a case."""
    parser = harness.suite_parser(__doc__)
    names = "torch, jax, tensorops, tensorops_tuned; cupy, cutensor, cuquantum on a GPU; numpy, opt_einsum on a CPU"
    parser.add_argument("--who", default="torch,tensorops", help=f"with commas between them: {names}")
    given = parser.parse_args()
    known, who = peers.installed(given.device) | OURS, given.who.split(",")
    if given.device != "cpu":
        if "cupy" not in known:
            parser.error("the reference on a GPU needs CuPy")
        known |= {"cutensor": vendors.cutensor, "cuquantum": vendors.cuquantum}
    if unknown := set(who) - known.keys():
        parser.error(f"--who takes {', '.join(known)} here, not {', '.join(sorted(unknown))}")
    print(harness.device_name(given.device))
    has_failed = False
    for suite, cases in harness.suites(given).items():
        rows = []
        for case in cases:
            rows.append({"suite": suite, **measure(case, given.device, {name: known[name] for name in who})})
            harness.append_row(given.out, rows[-1])
            for name, why in rows[-1]["failed"].items():
                print(f"{case.name}: {name} failed: {why}")
                has_failed |= name in OURS
            if given.device != "cpu":
                release_gpu_memory()
        summarise(suite, rows, who)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
