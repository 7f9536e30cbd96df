"""Fit the cost model's weights to the timings of measure_costs.py, and write tensorops/engines/costs/weights.py.

    python benchmarks/fit_costs.py timings.pickle [more.pickle ...]

Needs SciPy and no GPU. Each family is fitted by robust least squares on the logarithm of the time, with
extra weight on the differences between good candidates for one problem, since those decide the choice.
The report is for a fifth of the cases, held out of a first fit; the weights written use them all.
A term that no timing has keeps its weight.
"""

import lzma
import pickle
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
from scipy.optimize import least_squares

from tensorops.core.problem import Problem
from tensorops.core.target import Target
from tensorops.engines import costs
from tensorops.engines.base import Candidate, matrix_type, multiply_adds
from tensorops.engines.costs import libraries, weights
from tensorops.engines.kernels import general, permute, tile, warpgroup
from tensorops.engines.kernels.warpgroup import pricing

RANKING_WEIGHT = 2.0
# The libraries are harder to predict than our kernels, and the planner would pick out each lucky estimate.
LIBRARY_OPTIMISM = 2.0
# Few timings leave many weights open, and those then stay near what earlier timings gave.
PULL_TO_PRESENT = 0.3


class Row(NamedTuple):
    case: str
    problem: int
    family: str
    terms: costs.Terms
    seconds: float
    efficiency: float


def family_and_terms(problem: Problem, candidate: Candidate, target: Target) -> tuple[str, costs.Terms]:
    config = candidate.config
    if candidate.engine == "cublas":
        return "cublas", libraries.cublas_terms(problem, config.product, target)
    if candidate.engine == "cutensor":
        return "cutensor", libraries.cutensor_terms(problem, target)
    if isinstance(config, general.General):
        return "general", general.terms_of(problem, config, target)
    if isinstance(config, permute.Permutation):
        return "permute", permute.terms_of(problem, config, target)
    if isinstance(config, warpgroup.source.Config):
        return "warpgroup", pricing.terms_of(config, target)
    return "tile", tile.BoxPlan(tile.Structure(problem, target), config.box).terms_of(config)


def floor(problem: Problem, target: Target) -> float:
    arithmetic = multiply_adds(problem) / target.matrix_lanes(matrix_type(problem)) / target.clocks_per_second
    return max(problem.bytes_moved / target.bytes_per_second, arithmetic, 3e-6)


def read_rows(paths: list[Path]) -> list[Row]:
    rows, numbers = {}, {}
    for path in paths:
        target, timings = pickle.loads(lzma.decompress(path.read_bytes()))
        for case, problem, candidate, seconds in timings:
            key = numbers.setdefault((problem, target), len(numbers)), candidate.engine, candidate.name
            if key not in rows or seconds < rows[key].seconds:
                rows[key] = Row(
                    case,
                    key[0],
                    *family_and_terms(problem, candidate, target),
                    seconds,
                    floor(problem, target) / seconds,
                )
    return list(rows.values())


def fit(rows: list[Row]) -> dict[str, float]:
    names = sorted({name for row in rows for name, value in row.terms.items() if value})
    values = np.array([[row.terms.get(name, 0.0) for name in names] for row in rows])
    resources = [name.split(".")[0] for name in names]
    overlapping = np.array([[r == resource for resource in set(resources) - {"serial"}] for r in resources], float)
    serial = np.array([resource == "serial" for resource in resources], float)
    measured = np.log([row.seconds for row in rows])
    problems = np.unique([row.problem for row in rows], return_inverse=True)[1]
    best = np.full(problems.max() + 1, np.inf)
    np.minimum.at(best, problems, measured)
    importance = np.exp(best[problems] - measured)

    # A hopeless candidate only needs to be seen as such.
    stakes = np.clip([3 * row.efficiency for row in rows], 0.3, 2)

    optimism = LIBRARY_OPTIMISM if rows[0].family in ("cublas", "cutensor") else 1

    present = np.log([weights.WEIGHTS.get(rows[0].family, {}).get(name, 1.0) for name in names])

    def residuals(logs: np.ndarray) -> np.ndarray:
        weighted = values * np.exp(logs)
        seconds = weighted @ serial + np.linalg.norm(weighted @ overlapping, costs.SHARPNESS, axis=1)
        errors = np.log(seconds) - measured
        means = np.bincount(problems, errors * importance) / np.bincount(problems, importance)
        return np.concatenate(
            [
                errors * stakes * np.where(errors < 0, optimism, 1),
                RANKING_WEIGHT * (errors - means[problems]) * importance,
                PULL_TO_PRESENT * (logs - present),
            ]
        )

    found = least_squares(residuals, present, loss="soft_l1", f_scale=0.1, max_nfev=40).x
    return {name: float(f"{weight:.3g}") for name, weight in zip(names, np.exp(found))}


def fit_families(rows: list[Row]) -> dict[str, dict[str, float]]:
    return {
        family: fit([row for row in rows if row.family == family]) for family in sorted({row.family for row in rows})
    }


def report(rows: list[Row], fitted: dict[str, dict[str, float]]) -> None:
    def predicted(row: Row) -> float:
        return costs.combine(row.terms, fitted[row.family])

    for family in [*fitted, "all"]:
        own = [row for row in rows if family in (row.family, "all")]
        errors = np.abs(np.log([predicted(row) / row.seconds for row in own]))
        rivals = defaultdict(list)
        for row in own:
            rivals[row.problem].append(row)
        losses = [
            min(rs, key=predicted).seconds / min(r.seconds for r in rs) for rs in rivals.values() if len(rs) > 1
        ] or [1]
        print(
            f"{family:9} {len(own):5} timings, median error {np.expm1(np.median(errors)):4.0%}; the choice takes "
            f"{np.exp(np.mean(np.log(losses))):.3f}x the best one's time in geomean, {max(losses):.2f}x at worst"
        )


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("timings", type=Path, nargs="+")
    rows = read_rows(parser.parse_args().timings)
    held_out = {row.case for row in rows if zlib.crc32(row.case.encode()) % 5 == 0}
    report(
        [row for row in rows if row.case in held_out], fit_families([row for row in rows if row.case not in held_out])
    )
    lines = ['"""Weights of the cost model\'s terms, written by benchmarks/fit_costs.py."""', "", "WEIGHTS = {"]
    fitted = fit_families(rows)
    for family in sorted({*weights.WEIGHTS, *fitted}):
        merged = sorted((weights.WEIGHTS.get(family, {}) | fitted.get(family, {})).items())
        lines += [f'    "{family}": {{', *(f'        "{name}": {weight},' for name, weight in merged), "    },"]
    Path(weights.__file__).write_text("\n".join([*lines, "}", ""]))


if __name__ == "__main__":
    main()
