"""Time many candidates of every engine on the GPU, as data for fit_costs.py. Needs PyTorch.

    python benchmarks/measure_costs.py timings.pickle --seconds 200 [--families warpgroup]

The problems are random and seeded, so that no benchmark's cases shape the model. Other processes plan and compile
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
from typing import Any

import harness
from workloads import random_cases

from tensorops.builder.definition import definition_of
from tensorops.cli.cases import Case
from tensorops.core import dtypes
from tensorops.core.options import Options
from tensorops.core.problem import Problem, Scaling
from tensorops.core.target import Target
from tensorops.cuda.device import get_device
from tensorops.cuda.nvrtc import compile_cubin
from tensorops.engines import ENGINES, kernels
from tensorops.engines.base import Candidate, Declined
from tensorops.engines.kernels import permute, tile, warpgroup
from tensorops.planner import paths
from tensorops.planner.planning import Planning, find_paths

POOL_BYTES = 2**32
SLOWEST_SECONDS = {"kernels": 3e-3, "cublas": 3e-2, "cutensor": 3e-2}
Offers = dict[Problem, list[Candidate]]


FAMILIES = ("permute", "tile", "warpgroup")


def configs(family: str, problem: Problem, target: Target) -> list[Any]:
    """Quickest first, by the model, and more than the planner is offered."""
    if family == "warpgroup":
        product = warpgroup.product_of(problem, target)
        return [config for _, config in warpgroup.search(problem, product, target)] if product else []
    module = permute if problem.is_copy else tile
    offers = sorted(module.propose(problem, target, True), key=lambda offer: offer.seconds)
    if not offers or (family == "permute") != problem.is_copy:
        return []
    if problem.is_copy:
        boxes = permute.ranked_boxes(problem, target)
        wider = [config for box in boxes for config in permute.configs(problem, box, target, (128, 256, 512))]
    else:
        wider = [p.tiling for variants in tile.search(tile.Structure(problem, target), 20, 16) for p in variants]
    return [offer.config for offer in offers] + wider


def generated(family: str, problem: Problem, target: Target, rng: random.Random) -> list[Candidate]:
    """The model's favourite, and some that it would pass over: mostly those that it thinks well of."""
    found = configs(family, problem, target)
    picked = [found[int(len(found) ** share) - 1] for share in (0, *(rng.random() for _ in range(4))) if found]
    return list({config.name: Candidate("kernels", config.name, 0, config) for config in picked}.values())


def prepare(job: tuple[Case, Target, list[str]]) -> tuple[str, Offers]:
    case, target, families = job
    rng, tensors = random.Random(case.name), case.tensors
    specification = definition_of(case.subscripts, Options(), tensors, False).specification
    request = specification.request(
        [t._layout() for t in tensors], specification.output._layout(), False, Scaling.NONE, False
    )
    planning = Planning(request, target, Options(), {}, find_paths(request, paths.frozen(case.path or "auto"))[0])
    router, offers = planning.router, defaultdict[Problem, list[Candidate]](list)
    for node in planning.steps:
        routes = router.routes([child.tensor for child in node.children], node.tensor)
        staged = sorted((route for route in routes if route.form != "direct"), key=lambda r: router.cost(r.tasks))
        for route in [route for route in routes if route.form == "direct"] + staged[:3]:
            task = route.tasks[route.main]
            offer = task.candidate
            if offer.config and not offer.is_fallback and offer.seconds < SLOWEST_SECONDS[offer.engine]:
                offers[task.problem].append(offer)
    if families:
        chosen = planning.program(planning.choose().chosen).tasks
        problem = max(chosen, key=lambda task: task.candidate.seconds).problem
        if len(planning.steps) == 1:
            problem = router.problem([child.tensor for child in node.children], node.tensor)
        ours = [candidate for family in families for candidate in generated(family, problem, target, rng)]
        for source in {spec.source for candidate in ours for spec in kernels.specs(problem, candidate.config)}:
            compile_cubin(source, target.architecture)
        offers[problem] += ours
    # The general kernel is timed beside the tiled ones, which are its rivals.
    return case.name, {
        problem: [offer for offer in found if "tile" in families or not offer.name.startswith("general")]
        for problem, found in offers.items()
    }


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
        compiled = ENGINES[candidate.engine].compile(problem, candidate.config, self.device, None)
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
    parser.add_argument("--seconds", type=float, default=200, help="stop after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=FAMILIES, help="ours, beside the libraries")
    arguments = parser.parse_args()
    deadline, target = time.monotonic() + arguments.seconds, get_device(0).target
    jobs = [(case, target, arguments.families) for case in itertools.islice(random_cases(arguments.seed), 2000)]
    rows = []
    with multiprocessing.get_context("spawn").Pool(max(1, (os.cpu_count() or 1) - 1)) as pool:
        prepared, timer = pool.imap_unordered(prepare, jobs), CandidateTimer()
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
