"""Small calls on one CPU thread, as our time over NumPy's, each beside its target. The DMRG needs quimb.

    python benchmarks/small_calls.py [--only tensordot,einsum,gemm_batched,dmrg] [--small]

The disk cache starts empty, and every result is checked against NumPy's.
"""

import gc
import itertools
import os
import random
import statistics
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

# The BLAS libraries read these as they load.
os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")}, TENSOROPS_DEVICE="cpu")

import harness
import numpy as np

import tensorops as to
from tensorops.cli.timing import Call, by_turns, seconds

ROUNDS = 9


class Figure(NamedTuple):
    name: str
    numpy_seconds: float
    our_seconds: float
    target: float


def sample(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape)


def assert_same(ours: Any, theirs: Any) -> None:
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-9, strict=True)


def warm(theirs: Call, ours: Call, calls_in_each: int = 1) -> list[float]:
    assert_same(ours(), theirs())
    return [time / calls_in_each for time in by_turns({"numpy": theirs, "ours": ours}, rounds=ROUNDS).values()]


def tensordot(small: bool) -> Iterator[Figure]:
    """Neighbouring sites of a matrix product state, whose bonds differ at every call."""
    bonds = random.Random(0).sample(list(itertools.product(range(2, 18), repeat=3)), 30 if small else 3000)
    pairs = [(sample(left, 2, shared), sample(shared, 3, right)) for left, shared, right in bonds]

    def sweep(library: Any) -> list[np.ndarray]:
        return [library.tensordot(a, b, ((2,), (0,))) for a, b in pairs]

    def first_time(library: Any) -> float:
        to.cache_clear()
        return seconds(partial(sweep, library)) / len(pairs)

    to.tensordot(sample(2), sample(2), 1)  # What a process loads once is no part of a new shape's cost.
    firsts = [(first_time(np), first_time(to)) for _ in range(3)]
    name = f"tensordot over {len(pairs):,} shapes"
    yield Figure(f"{name}, the first time", *map(statistics.median, zip(*firsts)), 3)
    yield Figure(f"{name}, after that", *warm(partial(sweep, np), partial(sweep, to), len(pairs)), 1)


def einsum(small: bool) -> Iterator[Figure]:
    a, x = sample(4, 4), sample(4)
    yield Figure(
        'einsum("st,s->t") on 4x4', *warm(lambda: np.einsum("st,s->t", a, x), lambda: to.einsum("st,s->t", a, x)), 2
    )


def gemm_batched(small: bool) -> Iterator[Figure]:
    rng = random.Random(0)
    sizes = [[rng.randint(2, 24) for _ in "mnk"] for _ in range(10 if small else 1000)]
    a_list, b_list = [sample(m, k) for m, _, k in sizes], [sample(k, n) for _, n, k in sizes]
    times = warm(lambda: [a @ b for a, b in zip(a_list, b_list)], lambda: to.blas.gemm_batched(a_list, b_list))
    yield Figure(f"gemm_batched of {len(sizes):,} sizes, against a loop of @", *times, 3)


def dmrg(small: bool) -> Iterator[Figure]:
    """Four sweeps of a Heisenberg chain. Our caches are emptied before each run, as in a program's only run."""
    if not find_spec("quimb"):
        print("The DMRG is left out, since quimb is not installed.")
        return
    import quimb.tensor as qtn

    sites, bonds = (6, [4]) if small else (48, [8, 16, 24, 36])

    def run(backend: str | None) -> tuple[float, float]:
        start = qtn.MPS_rand_state(sites, bonds[0], seed=1)
        solver = qtn.DMRG2(qtn.MPO_ham_heis(sites), bond_dims=bonds, cutoffs=1e-12, p0=start)
        to.cache_clear()
        gc.collect()  # A full collection is due every second run, and would always fall on the same library.
        with qtn.contract_backend(backend):
            return seconds(partial(solver.solve, tol=0, max_sweeps=len(bonds))), solver.energy

    expected = run(None)[1]  # This run also fills quimb's own caches, for both.
    runs = [[run(backend) for backend in (None, "tensorops")] for _ in range(1 if small else 9)]
    np.testing.assert_allclose([ours[1] for _, ours in runs], expected, rtol=1e-6)
    times = (statistics.median(time for time, _ in column) for column in zip(*runs))
    yield Figure(f"quimb's DMRG on {sites} sites, bonds up to {bonds[-1]}", *times, 1.1)


def main() -> None:
    parts = {part.__name__: part for part in (tensordot, einsum, gemm_batched, dmrg)}
    parser = harness.new_parser(__doc__)
    parser.add_argument("--only", default=",".join(parts), help="the parts to run, with commas between them")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that the script works")
    given = parser.parse_args()
    if unknown := set(given.only.split(",")) - parts.keys():
        parser.error(f"--only takes {', '.join(parts)}, not {', '.join(sorted(unknown))}")
    print(f"{'':50}{'NumPy, us':>12}{'ours, us':>12}{'ratio':>8}{'target':>8}")
    with harness.empty_disk_caches():
        for name, theirs, ours, target in (f for part in given.only.split(",") for f in parts[part](given.small)):
            row = f"{name:50}{1e6 * theirs:12,.1f}{1e6 * ours:12,.1f}{ours / theirs:8.2f}{target:8}"
            print(row, "met" if ours <= target * theirs else "missed", flush=True)


if __name__ == "__main__":
    main()
