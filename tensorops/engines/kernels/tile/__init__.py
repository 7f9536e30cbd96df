"""Tiled contractions. One kernel template covers all of these, through its choice of box and stages.

- In a long batch of tiny products, a box covers part of the batch and each thread does one product in registers.
- A small operand that meets a huge one stays resident in shared memory.
- A long sum is cut into parts within a block, and into splits across blocks.
- Outer and elementwise products are stages with no sum.
- Products of middling size use register tiles or the matrix units.
- Fused steps are several stages of one kernel.
"""

from ....core.problem import Problem
from ....core.target import Target
from ...base import Candidate, multiply_adds
from . import box_search
from .choosing import BoxPlan, Priced
from .values import Structure

COMPILE_SECONDS = 0.5
# How many boxes are drafted, and how many drafts are finished. Fused steps get fewer, since each stage costs time.
_EFFORT, _FUSED_EFFORT = (10, 6), (7, 4)
_OFFERS_PER_FINALIST = 2


def _bound(structure: Structure) -> float:
    """The seconds that a good tiling might take. The planner uses this to decide whether a search is worth its time."""
    problem, target = structure.problem, structure.target
    factor, rate = structure.factor_type(structure.last), target.lanes(problem.dtype)
    if factor:  # Our loads of narrow factors keep up with about a third of that rate.
        rate = max(rate, structure.matrix_lanes(factor) / (1 if factor == "float64" else 3))
    arithmetic = multiply_adds(problem) / (0.6 * rate * target.clocks_per_second)
    return 3e-6 + max(1.1 * problem.bytes_moved / target.bytes_per_second, arithmetic) + 0.1 * arithmetic


def search(structure: Structure, boxes: int, finalists: int) -> list[list[Priced]]:
    """Draft tilings without padding, and finish the best. Gives each finalist's variants, quickest first."""
    drafts = []
    for box in box_search.promising_boxes(structure)[:boxes]:
        plan = BoxPlan(structure, box)
        for threads, stages in plan.stage_sets():
            seconds = [priced.seconds for priced in plan.tilings(threads, stages, padded=False)]
            if seconds:
                drafts.append((min(seconds), plan, threads, stages))
    # Add 5% to a draft's time for each better draft of the same box, so that the finalists cover several boxes.
    drafts.sort(key=lambda draft: draft[0])
    twins = [sum(earlier[1] is draft[1] for earlier in drafts[:n]) for n, draft in enumerate(drafts)]
    chosen = sorted(zip(drafts, twins), key=lambda pair: pair[0][0] * 1.05 ** pair[1])[:finalists]
    found = [plan.tilings(threads, stages, padded=True) for (_, plan, threads, stages), _ in chosen]
    return [sorted(variants, key=lambda priced: priced.seconds) for variants in found]


def propose(problem: Problem, target: Target, searches: bool) -> list[Candidate]:
    structure = Structure(problem, target)
    if (
        not structure.is_tileable
        or structure.footprint(box_search.least_box(structure), 1) > structure.max_shared_bytes
    ):
        return []
    if not searches:
        return [Candidate("kernels", "tile", _bound(structure), None, setup_seconds=COMPILE_SECONDS)]
    offers = {
        tiling.name: Candidate(
            "kernels",
            tiling.name,
            seconds,
            tiling,
            tiling.workspace_bytes(problem),
            COMPILE_SECONDS,
            likeness=(tiling.box, tiling.is_persistent),
        )
        for variants in search(structure, *(_FUSED_EFFORT if len(structure.stages) > 2 else _EFFORT))
        for seconds, tiling in variants[:_OFFERS_PER_FINALIST]
    }
    return list(offers.values())
