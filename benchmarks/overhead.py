"""What a call, a plan and the start of a process cost the host, on the GPU. Needs PyTorch and cuTENSOR.

python benchmarks/overhead.py
"""

import itertools
import time
from functools import partial

import harness
import numpy as np
import start_up
import torch
import vendors
from cuda.bindings import driver

import tensorops as to
from tensorops.builder import background
from tensorops.cli.peers import Job
from tensorops.cli.timing import Call, by_turns, seconds
from tensorops.cuda.device import get_device
from tensorops.cuda.kernels import load_kernel

ROUNDS = 15
MOST_EXTRA_MICROSECONDS, MOST_START_UP_SECONDS = 3.5, 0.5
MOST_SCALING_MICROSECONDS = 2


def bare_launch() -> Call:
    """The driver's launch of an empty kernel, called from Python with all its arguments ready."""
    kernel = load_kernel('extern "C" __global__ void nothing() {}', "nothing", 0, get_device(0))
    launch = partial(driver.cuLaunchKernel, kernel.function, 1, 1, 1, 32, 1, 1, 0, driver.CUstream(0), 0, 0)
    assert launch() == (driver.CUresult.CUDA_SUCCESS,)
    return launch


def tiny_calls(subscripts: str, *shapes: tuple[int, ...]) -> None:
    operands = [torch.randn(shape, device="cuda") for shape in shapes]
    out = to.contract(subscripts, *operands)
    plan = to.plan(subscripts, *operands, out=out)
    calls = {
        "plan, out=": partial(plan, *operands, out=out),
        "contract": partial(to.contract, subscripts, *operands),
        "contract, out=": partial(to.contract, subscripts, *operands, out=out),
        "contract, scaled": partial(to.contract, subscripts, *operands, out=out, alpha=0.5, beta=1),
        "torch": lambda: torch.einsum(subscripts, *operands).contiguous(),
        "bare launch": bare_launch(),
    }
    if len(operands) < 3:
        calls["raw cuTENSOR"] = vendors.cutensor(Job(subscripts, operands, "cuda"))
    for _ in range(3):  # The figure is for a program under way, whose calls have reached their last tier.
        for call in calls.values():
            seconds(call, "cuda", 5000 if call is not calls["torch"] else 10)
        while background.is_busy():
            time.sleep(0.01)
    times = {name: 1e6 * taken for name, taken in by_turns(calls, "cuda", ROUNDS).items()}
    print(f"{subscripts}, us a call:", "; ".join(f"{name} {taken:.1f}" for name, taken in times.items()))
    extra = times["contract"] - times["bare launch"]
    print(f"  contract, with its result's allocation: a bare launch {extra:+.1f} us; target +{MOST_EXTRA_MICROSECONDS}")
    extra = times["contract, scaled"] - times["contract"]
    print(f"  with out, alpha and beta: a plain call {extra:+.1f} us; target +{MOST_SCALING_MICROSECONDS}")


def permutation_plans() -> None:
    shapes = [(300, 7, 501), (64, 224, 224, 3), (20, 21, 22, 23, 24), (2,) * 22, (5001, 4003)]
    arrays = [torch.empty(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    plans = [partial(to.plan, a, range(a.ndim), np.random.default_rng(3).permutation(a.ndim)) for a in arrays]
    for state in ("cold", "compiled before"):
        to.cache_clear()
        print(f"permutation plans, {state}, ms:", *(f"{1e3 * seconds(plan, 'cuda'):.1f}" for plan in plans))


def changing_shapes() -> None:
    pairs = [
        (torch.ones(i, 2, k, device="cuda"), torch.ones(k, j, device="cuda"))
        for i, j, k in itertools.product(range(5, 45, 4), repeat=3)
    ]

    def sweep(engine: str | None) -> list[torch.Tensor]:
        return [to.contract("isk,kj->jsi", *pair, engine=engine) for pair in pairs]

    for engine in (None, "cutensor"):
        print(f"{len(pairs)} different shapes, engine={engine}: {seconds(partial(sweep, engine), 'cuda'):.2f} s")


if __name__ == "__main__":
    harness.new_parser(__doc__).parse_args()
    print(harness.device_name("cuda"))
    with harness.empty_disk_caches():
        first = start_up.in_new_process("tensorops", "cuda")
    print(f"start-up (the import, and a first forward and backward): {first:.2f} s; target {MOST_START_UP_SECONDS}")
    with harness.empty_disk_caches():
        tiny_calls("whcn->cwhn", (2, 3, 2, 2))
        tiny_calls("ik,kj->ij", (8, 8), (8, 8))
        tiny_calls("ab,bc,cd,de,ef->af", *[(8, 8)] * 5)
        permutation_plans()
        changing_shapes()
