"""Whole functions, side by side. Each contestant has a process for each function, with empty disk caches.

    python benchmarks/functions.py [--who torch,einsum,tensorops] [--only ccsd] [--device cpu --scale 0.35]

torch, numpy   the function as it is written; NumPy's einsum is opt_einsum's
torch_compile  the same under torch.compile
jax            under jax.jit, at full precision
einsum         with only its einsum swapped for ours, after it has settled
tensorops      tensorops.plan of the function

"ready" is the time until the first result, with all tracing and compiling. Results are checked against the first's.
"""

import argparse
import inspect
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

import harness
import numpy as np
from programs import functions

import tensorops
from tensorops.arrays import to_host

NAMES = [name for name, value in vars(functions).items() if inspect.isfunction(value)]
PEERS = ("torch", "numpy", "torch_compile", "jax")
SETTLE_SECONDS, SMALL_SCALE = 4, 0.15


def with_einsum(library: Any, einsum: Callable[..., Any]) -> Any:
    return SimpleNamespace(einsum=einsum, stack=library.stack, zeros_like=library.zeros_like)


def library_of(who: str, device: str) -> tuple[Any, Callable[..., Any], Callable[..., Any]]:
    """Give the array library, how to put a NumPy array into it, and how to wait for results."""
    if who == "jax":
        os.environ["JAX_PLATFORMS"] = device
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        return jax.numpy, jax.numpy.asarray, jax.block_until_ready
    if device == "cpu" and not who.startswith("torch"):
        import opt_einsum

        einsum = tensorops.einsum if who == "einsum" else opt_einsum.contract
        return np if who == "tensorops" else with_einsum(np, einsum), np.asarray, id
    import torch

    import tensorops.torch as ours

    wait = (lambda _: torch.cuda.synchronize()) if device == "cuda" else id
    return with_einsum(torch, ours.einsum) if who == "einsum" else torch, lambda x: torch.from_numpy(x).to(device), wait


def contest(who: str, name: str, given: argparse.Namespace) -> tuple[float, float, list[np.ndarray]]:
    """Give the seconds until the first result and of a later call, and samples of the results."""
    (xp, put, wait), rng = library_of(who, given.device), np.random.default_rng(0)

    def randn(*shape: int, dtype: str = "float64", like: Any = None) -> Any:
        values = rng.standard_normal(shape, "float32") if like is None else like
        imaginary = 1j * rng.standard_normal(shape, "float32") if "complex" in dtype else 0
        return put((values + imaginary).astype(dtype))

    def seconds() -> float:
        start = time.perf_counter()
        wait(call(*arguments))
        return time.perf_counter() - start

    function, arguments = getattr(functions, name)(randn, SMALL_SCALE if given.small else given.scale)
    call, start = partial(function, xp), time.perf_counter()
    if who == "tensorops":
        call = tensorops.plan(call, *arguments, device=given.device)
    elif who in ("jax", "torch_compile"):
        call = sys.modules["jax"].jit(call) if who == "jax" else xp.compile(call)
    seconds()
    ready = time.perf_counter() - start
    while time.perf_counter() - start - ready < SETTLE_SECONDS * (who == "einsum" and not given.small):
        seconds()
    steady = statistics.median(seconds() for _ in range(15))
    return ready, steady, [to_host(result.reshape(-1)[::101]) for result in call(*arguments)]


def main() -> int:
    """The status is 1 if a contestant gives a wrong result."""
    parser = harness.new_parser(__doc__)
    parser.add_argument("--who", default="torch,jax,einsum,tensorops")
    parser.add_argument("--only", default=",".join(NAMES), help="the functions to run, with commas between them")
    parser.add_argument("--scale", type=float, default=1, help="a factor for the extents")
    harness.add_run_options(parser)
    given, is_right, rows = parser.parse_args(), True, []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in given.only.split(","):
            times, expected = {}, []
            for who in given.who.split(","):
                with harness.empty_disk_caches():
                    ready, times[who], samples = pool.submit(contest, who, name, given).result()
                expected = expected or samples
                limits = (np.finfo(want.dtype).resolution ** 0.6 * np.linalg.norm(want) for want in expected)
                right = all(np.linalg.norm(got - want) <= limit for got, want, limit in zip(samples, expected, limits))
                harness.append_row(
                    given.out, {"name": name, "who": who, "ready": ready, "seconds": times[who], "right": right}
                )
                print(
                    f"{name:12}{who:15}{1e3 * times[who]:9.2f} ms, ready in {ready:5.1f} s" + " WRONG" * (not right),
                    flush=True,
                )
                is_right &= right
            rows.append(times)
    for title, rivals in (("the best peer", PEERS), ("our einsum", ["einsum"])):
        if "tensorops" in rows[0] and set(rivals) & set(rows[0]):
            ratios = [min(row[who] for who in rivals if who in row) / row["tensorops"] for row in rows]
            print(f"over {title}: {harness.summary(ratios)}")
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
