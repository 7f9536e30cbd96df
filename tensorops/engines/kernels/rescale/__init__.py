"""The kernel that keeps a dense tensor near 1. engines/passes/rescaling.py says what it computes."""

import struct
from dataclasses import dataclass

from ....core import exponents
from ....core.exponents import Goal, Rescaling
from ....core.units import ceil_div
from ..common import printing
from ..common.spec import WORKSPACE, KernelSpec

_THREADS, _ELEMENTS_PER_THREAD, _MOST_BLOCKS = 256, 16, 1024
_MEASURE = len(Goal)  # The kernel numbers its jobs as the goals, and then this one.


def _blocks(problem: Rescaling) -> int:
    return min(max(ceil_div(problem.extents[0], _THREADS * _ELEMENTS_PER_THREAD), 1), _MOST_BLOCKS)


@dataclass(frozen=True)
class Rescale:
    def workspace_bytes(self, problem: Rescaling) -> int:
        """For each block's largest element. A lone block needs no launch before it to find that."""
        blocks = _blocks(problem)
        return blocks * problem.output.itemsize * (blocks > 1 and problem.goal is not Goal.LEVEL)

    def specs(self, problem: Rescaling) -> list[KernelSpec]:
        source = (
            printing.prelude(problem, wide_indices=True)
            + printing.constants("constexpr int", SLACK=problem.slack, LARGEST_SHIFT=problem.largest_shift)
            + printing.constants("constexpr int", PLAIN_EXPONENT=exponents.PLAIN_EXPONENT)
            + f"constexpr double LOG10_2_HIGH = {exponents.LOG10_2_HIGH!r}, LOG10_2_LOW = {exponents.LOG10_2_LOW!r};\n"
            + printing.header("rescale/rescale")
        )
        count, lengths = len(problem.inherited), (*problem.inherited, 0, 0)[:2]
        tensors = 0, min(1, count), count, count + 1, count + 2, WORKSPACE
        jobs = [_MEASURE] * (self.workspace_bytes(problem) > 0) + [list(Goal).index(problem.goal)]
        shapes = (struct.pack("q4i", problem.extents[0], *lengths, job, problem.is_in_place) for job in jobs)
        shared_bytes = _THREADS * problem.output.itemsize
        return [KernelSpec("rescale", source, _blocks(problem), _THREADS, shared_bytes, tensors, s) for s in shapes]
