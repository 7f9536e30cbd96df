"""Tiled contractions. One kernel template covers every family, by its choice of box and stages:

a long batch of tiny products (a box of the batch, each thread one product in registers), a small
operand on a huge one (the small one resident), a long sum (parts and splits), outer and elementwise
products (no sum), the middle ground (register tiles or matrix units), and fused steps (several stages).
"""

from ....core.problem import Problem
from ....core.target import Target
from ...base import Candidate, multiply_adds
from . import box_search
from .choosing import BoxPlan, Priced
from .values import Structure

COMPILE_SECONDS = 0.5
# Boxes drafted, and drafts worked out in full. Each stage adds to what either costs.
_EFFORT, _FUSED_EFFORT = (10, 6), (7, 4)
_OFFERS_PER_FINALIST = 2


def _bound(structure: Structure) -> float:
    """What a good tiling might reach."""
    problem, target = structure.problem, structure.target
    factor, rate = structure.factor_type(structure.last), target.lanes(problem.dtype)
    if factor:  # Our loads of narrow factors keep up with about a third of what the matrix units can do.
        rate = max(rate, target.matrix_lanes(factor) / (1 if factor == "float64" else 3))
    arithmetic = multiply_adds(problem) / (0.6 * rate * target.clocks_per_second)
    return 3e-6 + max(1.1 * problem.bytes_moved / target.bytes_per_second, arithmetic) + 0.1 * arithmetic


def search(structure: Structure, boxes: int, finalists: int) -> list[list[Priced]]:
    """For each finalist, its variants in depth and splits, best first."""
    drafts = []
    for box in box_search.promising_boxes(structure)[:boxes]:
        plan = BoxPlan(structure, box)
        for threads, stages in plan.stage_sets():
            seconds = [priced.seconds for priced in plan.tilings(threads, stages, padded=False)]
            if seconds:
                drafts.append((min(seconds), plan, threads, stages))
    # Near twins of a better draft give way to other boxes.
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
            "kernels", tiling.name, seconds, tiling, tiling.workspace_bytes(problem), COMPILE_SECONDS
        )
        for variants in search(structure, *(_FUSED_EFFORT if len(structure.stages) > 2 else _EFFORT))
        for seconds, tiling in variants[:_OFFERS_PER_FINALIST]
    }
    return list(offers.values())
