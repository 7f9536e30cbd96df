"""Time many candidates of every engine on the GPU, as data for fit_costs.py. Needs PyTorch.

    python benchmarks/measure_costs.py timings.pickle --seconds 200 [cases.json ...]

Problems come from the files, mixed with seeded random ones. Other processes plan and compile
while this one times. Candidates for one problem must agree with each other.
"""

import itertools
import lzma
import multiprocessing
import os
import pickle
import random
import time
from collections import defaultdict
from pathlib import Path

import harness
from workloads import random_cases

from tensorops.builder.definition import definition_of
from tensorops.cli.cases import Case, read_cases
from tensorops.core import dtypes
from tensorops.core.options import Options
from tensorops.core.problem import Problem, Scaling
from tensorops.core.target import Target
from tensorops.cuda.device import get_device
from tensorops.cuda.nvrtc import compile_cubin
from tensorops.engines import ENGINES, kernels
from tensorops.engines.base import Candidate, Declined
from tensorops.engines.kernels import permute, tile
from tensorops.planner.planning import Planning, find_paths

POOL_BYTES = 2**32
SLOWEST_SECONDS = {"kernels": 3e-3, "cublas": 3e-2, "cutensor": 3e-2}
Offers = dict[Problem, list[Candidate]]


def generated(problem: Problem, target: Target, rng: random.Random) -> list[Candidate]:
    """The model's favourites, and some that it would pass over."""
    offers = sorted(
        (c for c in kernels.propose(problem, target, True) if c.name[:7] != "general"), key=lambda c: c.seconds
    )
    if problem.is_copy:
        wider = [
            r
            for box in permute.ranked_boxes(problem, target)
            for r in permute.recipes(problem, box, target, (128, 256, 512))
        ]
    else:
        wider = [p.tiling for variants in tile.search(tile.Structure(problem, target), 20, 16) for p in variants]
    others = [
        Candidate("kernels", r.name, 0, r) for r in rng.sample(wider, min(len(wider), 8 if problem.is_copy else 4))
    ]
    return list({c.name: c for c in (*offers[:2], *rng.sample(offers[2:], min(2, len(offers[2:]))), *others)}.values())


def prepare(job: tuple[Case, Target, bool]) -> tuple[str, Offers]:
    case, target, libraries_only = job
    rng, tensors = random.Random(case.name), case.tensors
    specification = definition_of(case.subscripts, Options(), tensors, False).specification
    request = specification.request(
        [t._layout() for t in tensors], specification.output._layout(), False, Scaling.NONE, False
    )
    planning = Planning(request, target, Options(), {}, find_paths(request, "auto")[0])
    offers: Offers = defaultdict(list)
    for node in planning.steps:
        routes = planning.router.routes([child.tensor for child in node.children], node.tensor)
        staged = sorted((r for r in routes if r.form != "direct"), key=lambda r: planning.router.cost(r.tasks))
        for route in [r for r in routes if r.form == "direct"] + staged[: 3 if libraries_only else 1]:
            task = route.tasks[route.main]
            if (
                task.candidate.recipe
                and "workspace" not in task.candidate.name
                and task.candidate.seconds < SLOWEST_SECONDS[task.candidate.engine]
            ):
                offers[task.problem].append(task.candidate)
    if libraries_only:
        return case.name, {problem: [c for c in found if c.engine != "kernels"] for problem, found in offers.items()}
    program = planning.program(planning.choose().chosen)
    direct = [
        r.tasks[0] for n in planning.steps for r in planning.router.routes([c.tensor for c in n.children], n.tensor)
    ]
    bounds = {
        t.problem: t.candidate.seconds for t in direct if t.candidate.name == "tile" and t.candidate.seconds < 1e-3
    }
    chosen = [t.problem for t in program.tasks if t.problem.stages or len(program.tasks) == 1]
    for problem in dict.fromkeys([*chosen[:2], *sorted(bounds, key=lambda p: -bounds[p])[:1]]):
        if problem.is_copy or problem.stages or problem in bounds:
            offers[problem] += generated(problem, target, rng)
    for problem, candidates in offers.items():
        for candidate in candidates:
            for launch in kernels.specs(problem, candidate.recipe) if candidate.engine == "kernels" else ():
                compile_cubin(launch.source, target.architecture)
    return case.name, dict(offers)


class CandidateTimer:
    """Times single candidates with events, since the cost model describes the GPU's time and not the host's."""

    def __init__(self) -> None:
        import torch

        self.torch, self.device = torch, get_device(0)
        self.out, self.first, self.workspace = (
            torch.zeros(POOL_BYTES, dtype=torch.uint8, device="cuda") for _ in range(3)
        )
        self.pools = {
            name: torch.randn(POOL_BYTES // dtypes.ITEMSIZE[name], dtype=getattr(torch, name), device="cuda").mul_(0.3)
            for name in ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
        }

    def seconds(self, problem: Problem, candidate: Candidate, is_first: bool) -> float | None:
        torch, pointers, offset = self.torch, [], 0
        for tensor in problem.inputs:
            pointers.append(self.pools[tensor.dtype].data_ptr() + offset)
            offset += int(problem.size(tensor) * tensor.itemsize * 1.5) // 4096 * 4096 + 4096
        nbytes = problem.size(problem.output) * problem.output.itemsize
        compiled = ENGINES[candidate.engine].compile(problem, candidate.recipe, self.device, None)
        if isinstance(compiled, Declined) or max(offset, 2 * nbytes) > POOL_BYTES:
            return None

        def timed(count: int) -> float:
            start, end = torch.cuda.Event(True), torch.cuda.Event(True)
            # The launches queue up behind this sleep, so the host's pace does not count.
            torch.cuda._sleep(300_000 + 40_000 * count)
            start.record()
            for _ in range(count):
                for launch in compiled.launches:
                    launch.start([*pointers, self.out.data_ptr()], self.workspace.data_ptr(), 0, 1, 0)
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3 / count

        self.out[:nbytes].zero_()
        timed(1)  # Kernels are loaded on first use.
        seconds = timed(1)
        result, first = (x[:nbytes].view(getattr(torch, problem.output.dtype)) for x in (self.out, self.first))
        if is_first:
            first.copy_(result)
        elif not (error := ((result - first).abs().max() / first.abs().max()).item()) < 0.03 ** min(
            2, dtypes.part_size(problem.held or problem.output.dtype) // 2
        ):
            print(f"DISAGREES by {error:.1e}: {candidate.engine} {candidate.name}: {problem}", flush=True)
        count = min(8, int(1e-3 / seconds) + 1)
        return min(timed(count), timed(count)) if seconds < 2e-3 else seconds


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("cases", type=Path, nargs="*")
    parser.add_argument("--seconds", type=float, default=200, help="stop after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--libraries-only", action="store_true", help="skip our kernels, which take long to compile")
    arguments = parser.parse_intermixed_args()
    deadline, target = time.monotonic() + arguments.seconds, get_device(0).target
    listed = [case for path in arguments.cases for case in read_cases(path)]
    cases = [*listed, *itertools.islice(random_cases(arguments.seed), max(len(listed) // 2, 100))]
    random.Random(arguments.seed).shuffle(cases)
    cases += itertools.islice(random_cases(arguments.seed + 1000), 2000)
    rows = []
    with multiprocessing.get_context("spawn").Pool(max(1, (os.cpu_count() or 1) - 1)) as pool:
        prepared, timer = (
            pool.imap_unordered(prepare, [(case, target, arguments.libraries_only) for case in cases]),
            CandidateTimer(),
        )
        try:
            for name, offers in prepared:
                for problem, candidates in offers.items():
                    count = len(rows)
                    for candidate in candidates:
                        if seconds := timer.seconds(problem, candidate, len(rows) == count):
                            rows.append((name, problem, candidate, seconds))
                if time.monotonic() > deadline:
                    break
        finally:
            arguments.timings.write_bytes(lzma.compress(pickle.dumps((target, rows)), preset=1))
            print(f"{len(rows)} timings of {len({row[0] for row in rows})} cases on {target}")


if __name__ == "__main__":
    main()
