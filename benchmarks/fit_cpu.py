"""Time every way to run seeded random steps on one thread, and fit the weights in engines/cpu/prices.py.

    OMP_NUM_THREADS=1 python benchmarks/fit_cpu.py --seconds 120

The steps take AVX2 and AVX-512 by turns, where the machine has both. It prints the weights, and how well they
do on a third of the steps, which the fit has not seen.
"""

import math
import time
from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

import harness
import numpy as np

from tensorops import native
from tensorops.core import dtypes
from tensorops.core.problem import Access, Problem, normalised, packed
from tensorops.core.target import CPU, Target
from tensorops.engines import cpu
from tensorops.engines.cpu import arithmetic, compiled, prices
from tensorops.engines.cpu.compiled.sides import Sides
from tensorops.engines.cpu.compiled.terms import terms_of

_TYPES = ["float32"] * 4 + ["float64"] * 3 + ["complex64", "complex128"]
# Which of the inputs and the result have a mode: a product's batch, rows, columns and sum; a copy's; a lone sum's.
_ROLES = [["111", "101", "011", "110"]] * 3 + [["101", "011", "110"]] * 4 + [["11"], ["11", "11", "10"]]
_VECTOR_BYTES = native.cpu_loops.contents()[0][1:] or [16]
_FEWEST_ELEMENTS, _MOST_ELEMENTS, _MOST_TERMS = 2**14, 2**22, 2**30


class Timing(NamedTuple):
    name: str
    terms: prices.Terms
    nanoseconds: float


def random_problem(rng: np.random.Generator) -> Problem:
    kinds, dtype, count = _ROLES[rng.integers(len(_ROLES))], str(rng.choice(_TYPES)), rng.integers(2, 7)
    fewest = _FEWEST_ELEMENTS * 2 ** rng.uniform(0, 6)
    # Chance alone seldom gives a product whose arithmetic outweighs its memory.
    is_heavy = len(kinds[0]) == 3 and rng.random() < 0.15
    while True:
        roles = sorted(rng.choice(kinds, count))
        extents = [round(2 ** (1 + rng.uniform(0, 1) ** 2 * rng.choice([7, 11, 19]))) for _ in roles]
        if is_heavy:
            roles = ["101", "011", "110", *roles[3:]]
            extents = [round(2 ** (rng.uniform(4.5, 11) / roles.count(role))) for role in roles]
        terms = [[mode for mode, role in enumerate(roles) if role[t] == "1"] for t in range(len(kinds[0]))]
        largest = max(math.prod([extents[mode] for mode in term]) for term in terms)
        if fewest <= largest <= _MOST_ELEMENTS and math.prod(extents) <= _MOST_TERMS and all(terms[:-1]):
            break
    strides = [packed(extents, rng.permutation(term).tolist()) for term in terms]
    *inputs, output = (Access(tuple(own.get(mode, 0) for mode in range(count)), dtype) for own in strides)
    return normalised(extents, inputs, output, dtype)


def timings(problem: Problem, target: Target, addresses: list[int]) -> list[Timing]:
    """The time is the thread's own, so other processes disturb it little."""
    found = []
    for offer in cpu.propose(problem, target, True):
        if offer.tuning_only:
            continue
        if isinstance(offer.config, compiled.Passes):
            way = offer.config.first
            terms = terms_of(Sides(problem, way.vector_bytes, way.is_swapped), way)
        elif offer.name == "matmul" and target.vector_bytes == _VECTOR_BYTES[-1]:  # BLAS takes the widest.
            terms = arithmetic.blas_terms(problem, offer.config, target)
        else:
            continue
        launch, times = cpu.compile(problem, offer.config, None, None).launches[0], [math.inf]
        while len(times) < 3 + 2 * (min(times) < 3e6):
            start = time.thread_time_ns()
            launch.start(addresses[: len(problem.tensors)], addresses[-1], 0, 1, 0)
            times.append(time.thread_time_ns() - start)
        found.append(Timing(offer.name, terms, min(times)))
    return found


def measure(seconds: float, seed: int) -> dict[Problem, list[Timing]]:
    rng, end, found = np.random.default_rng(seed), time.monotonic() + seconds, {}
    arrays = [np.ones(_MOST_ELEMENTS * dtypes.ITEMSIZE["complex128"], "uint8") for _ in range(4)]
    for array in arrays:
        array[:] = 0  # Any other bits would be subnormal in one of the types.
    while time.monotonic() < end or len(found) < 3:
        problem, target = random_problem(rng), replace(CPU, vector_bytes=_VECTOR_BYTES[len(found) % len(_VECTOR_BYTES)])
        found[problem] = timings(problem, target, [array.ctypes.data for array in arrays])
    return found


def fit(steps: list[list[Timing]]) -> prices.Terms:
    """Least squares on logarithms, which keeps weights positive. Differences between a step's ways count most."""
    rows = [timing for step in steps for timing in step]
    counts = np.array([[row.terms.get(name, 0) / row.nanoseconds for name in prices.WEIGHTS] for row in rows])
    owners = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    sizes = np.bincount(owners)
    start = np.log(list(prices.WEIGHTS.values()))
    logs, pull = start.copy(), 0.05 * np.eye(len(start))
    for _ in range(40):
        shares = counts * np.exp(logs)
        both = np.column_stack([shares / shares.sum(1, keepdims=True), np.log(shares.sum(1))])
        both -= 0.6 * (np.add.reduceat(both, np.cumsum(sizes) - sizes) / sizes[:, None])[owners]
        slopes, errors = both[:, :-1], both[:, -1]
        logs -= np.linalg.solve(slopes.T @ slopes + pull + np.eye(len(logs)), slopes.T @ errors + pull @ (logs - start))
    return {name: float(f"{math.exp(log):.3g}") for name, log in zip(prices.WEIGHTS, logs)}


def report(steps: list[list[Timing]]) -> str:
    """For the weights that are in force."""
    errors = [abs(math.log(prices.nanoseconds_of(row.terms) / row.nanoseconds)) for step in steps for row in step]
    losses = [
        min(step, key=lambda row: prices.nanoseconds_of(row.terms)).nanoseconds / min(row.nanoseconds for row in step)
        for step in steps
    ]
    return (
        f"{len(steps)} steps: the median estimate is off by {math.exp(np.median(errors)):.2f}x, "
        f"and the chosen way takes {geometric_mean(losses):.2f}x the quickest one's time in geomean"
    )


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    steps = list(measure(given.seconds, given.seed).values())
    print("before:", report(steps[::3]))
    prices.WEIGHTS.update(fit(steps[1::3] + steps[2::3]))
    print("after:", report(steps[::3]))
    print("WEIGHTS: Terms =", prices.WEIGHTS)


if __name__ == "__main__":
    main()
