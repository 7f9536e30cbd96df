"""`contract` on the CPU against the better of opt_einsum on NumPy and torch.einsum, on cases scaled down.

    python benchmarks/cpu.py benchmarks/cases/wild.json ... --also jax,pytblis

Every library returns a new result in C order, and bfloat16 runs as float32. Each time is the best of its rounds.
With --brief, a rival is left out where it takes over four times the other's time on a tenth of the elements, and the
further libraries run on every fourth case.
"""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import geometric_mean

import harness
import numpy as np

import tensorops as to
from tensorops.cli import peers
from tensorops.cli.cases import Case, make_case
from tensorops.cli.timing import Call, seconds

_RIVALS = "opt_einsum", "torch"
_FAR_BEHIND, _EVERY_BRIEF = 4, 4


def scaled(case: Case, elements: float) -> Case:
    """Extents of 2 cannot shrink, so a case that is still too large loses kept modes of its largest tensor."""
    case = harness.shrunk(case, elements)
    extents, terms = dict(case.extents), [*(tensor.modes for tensor in case.tensors), case.output]
    largest = max(terms, key=lambda term: math.prod(extents[mode] for mode in term))
    for mode in largest:
        if extents[mode] == 2 and len(largest) > 20 and math.prod(extents[m] for m in largest) > 1.5 * elements:
            extents[mode] = 1 if all(mode in term for term in (largest, case.output)) else 2
    dtype = case.tensors[0].dtype.name.replace("bfloat16", "float32")
    return make_case(case.name, case.subscripts, [[extents[m] for m in t] for t in terms[:-1]], dtype, case.path)


def job_of(case: Case) -> peers.Job:
    """The operands repeat one stretch of random numbers, since drawing them all takes longer than the timing."""
    rng, operands = np.random.default_rng(0), []
    for tensor, scale in zip(case.tensors, case.scales()):
        real, imaginary = scale * rng.standard_normal((2, 100_003))
        stretch = (real + 1j * imaginary if tensor.dtype.kind == "c" else real).astype(tensor.dtype)
        operands.append(np.resize(stretch, tensor.shape))
    return peers.job_of(case._replace(arrays=operands), "cpu")


def _pytblis(job: peers.Job) -> Call:
    import pytblis

    path = ["einsum_path", *job.best_path()]
    return lambda: np.array(pytblis.einsum(job.subscripts, *job.operands, optimize=path), order="C", copy=None)


def _copy(job: peers.Job) -> Call:
    """The quickest plain copy that either rival has, into new memory from NumPy."""
    import torch

    source = job.operands[0].ravel()
    return lambda: torch.from_numpy(np.empty_like(source)).copy_(torch.from_numpy(source))


def _sample(result: object) -> np.ndarray:
    flat = np.asarray(result).ravel()
    return flat[:: max(1, flat.size // 5000) | 1].astype(complex)


def let_threads_sleep() -> None:
    """A library's threads spin for a while after its call, and would slow the next library."""
    for _ in range(50):
        start = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start < 0.002:
            return


def best_seconds(calls: Mapping[str, Call], rounds: int, round_seconds: float) -> dict[str, float]:
    """The libraries take turns."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            let_threads_sleep()
            end = time.perf_counter() + round_seconds
            best[name] = min(best[name], seconds(call))
            while time.perf_counter() < end:
                best[name] = min(best[name], seconds(call))
    return best


def measure(case: Case, libraries: Sequence[str], rounds: int) -> dict[str, float]:
    job, known = job_of(case), peers.installed("cpu") | {"pytblis": _pytblis}
    calls: dict[str, Call] = {"tensorops": partial(to.contract, job.subscripts, *job.operands, device="cpu")}
    ours = _sample(calls["tensorops"]())
    tolerance = 50 * np.finfo(job.operands[0].dtype).eps ** 0.75 * np.linalg.norm(ours)
    for name in libraries:
        try:
            call = known[name](job)
            theirs = _sample(call())
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            print(f"  {name} cannot run {case.name}: {str(error)[:60]!r}")
            continue
        assert np.linalg.norm(ours - theirs) <= tolerance, (case.name, name)
        calls[name] = call
    if len(job.operands) == 1:
        calls |= {"copy": _copy(job), "copy in NumPy": job.operands[0].copy}
    times = best_seconds(calls, rounds, 0.02)
    if "copy" in times:
        times["copy"] = min(times["copy"], times.pop("copy in NumPy"))
    return times


def close_rivals(case: Case, rivals: Sequence[str]) -> list[str]:
    times = measure(case, rivals, 1)
    least = min(times.get(rival, math.inf) for rival in rivals)
    return [rival for rival in rivals if times.get(rival, math.inf) <= _FAR_BEHIND * least]


def main() -> None:
    parser = harness.suite_parser(__doc__)
    parser.add_argument("--elements", type=float, default=4e6, help="in each case's largest tensor")
    parser.add_argument("--also", default="", help="further libraries to time, from jax, pytblis and numpy")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="spare the time of libraries that are far behind")
    given = parser.parse_args()
    rivals = [rival for rival in _RIVALS if rival in peers.installed("cpu")]
    others = [name for name in given.also.split(",") if name]
    for suite, cases in harness.suites(given).items():
        rows = {}
        for number, case in enumerate(cases):
            libraries = close_rivals(scaled(case, given.elements / 10), rivals) if given.brief else rivals
            further = [] if given.brief and number % _EVERY_BRIEF else others
            rows[case.name] = times = measure(scaled(case, given.elements), [*libraries, *further], given.rounds)
            harness.append_row(given.out, {"suite": suite, "case": case.name, "seconds": times})
        ratios = {name: min(row.get(r, math.inf) for r in _RIVALS) / row["tensorops"] for name, row in rows.items()}
        slowest = ", ".join(f"{name} {ratios[name]:.2f}x" for name in sorted(ratios, key=ratios.__getitem__)[:3])
        print(f"{suite}: {harness.summary(list(ratios.values()))}, of {len(rows)} ({slowest})", flush=True)
        for other in (*others, "copy"):
            if own := [row[other] / row["tensorops"] for row in rows.values() if other in row]:
                print(f"  against {other}, {len(own)} cases: geomean {geometric_mean(own):.2f}x", flush=True)


if __name__ == "__main__":
    main()
