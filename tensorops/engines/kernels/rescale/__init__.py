"""The kernels that scale dense tensors for `strip_exponent`. engines/passes/ says what they compute."""

import struct
from dataclasses import dataclass

from ....core import exponents
from ....core.exponents import Balancing, Goal, Rescaling
from ....core.formulas import reciprocal
from ....core.problem import Problem
from ....core.units import ceil_div
from ..common import printing
from ..common.spec import WORKSPACE, KernelSpec

_THREADS, _ELEMENTS_PER_THREAD, _MOST_BLOCKS = 256, 16, 1024
_MEASURE = len(Goal)  # rescale.cuh numbers its jobs as the goals, and then this one.
# As in balance.cuh.
_SPANS, _PEAKS, _TERMS, _SCALE = range(4)
_RECORD_BYTES, _RANKS = 20, (8, 56)


def _blocks(elements: int) -> int:
    return min(max(ceil_div(elements, _THREADS * _ELEMENTS_PER_THREAD), 1), _MOST_BLOCKS)


def _prelude(problem: Problem, wide_indices: bool) -> str:
    limits = exponents.RANGES[problem.dtype]
    return (
        printing.prelude(problem, wide_indices)
        + printing.constants("constexpr int", TOP=limits.top, BOTTOM=limits.bottom, SLACK=limits.slack)
        + printing.constants("constexpr int", LARGEST_SHIFT=limits.largest_shift)
        + printing.header("rescale/scaling")
    )


@dataclass(frozen=True)
class Rescale:
    def workspace_bytes(self, problem: Rescaling) -> int:
        """For each block's largest element. A lone block needs no launch before it to find that."""
        blocks = _blocks(problem.extents[0])
        return blocks * problem.output.itemsize * (blocks > 1 and problem.goal is not Goal.LEVEL)

    def specs(self, problem: Rescaling) -> list[KernelSpec]:
        source = (
            _prelude(problem, wide_indices=True)
            + printing.constants("constexpr int", PLAIN_EXPONENT=exponents.PLAIN_EXPONENT)
            + f"constexpr double LOG10_2_HIGH = {exponents.LOG10_2_HIGH!r}, LOG10_2_LOW = {exponents.LOG10_2_LOW!r};\n"
            + f"constexpr double ZERO_OFFSET = {exponents.ZERO_OFFSET!r};\n"
            + printing.header("rescale/rescale")
        )
        count, lengths = len(problem.inherited), (*problem.inherited, 0, 0)[:2]
        tensors = 0, min(1, count), count, count + 1, count + 2, WORKSPACE
        jobs = [_MEASURE] * (self.workspace_bytes(problem) > 0) + [list(Goal).index(problem.goal)]
        elements, shared_bytes = problem.extents[0], _THREADS * problem.output.itemsize
        shapes = (struct.pack("q5i", elements, *lengths, job, problem.is_in_place, problem.headroom) for job in jobs)
        return [KernelSpec("rescale", source, _blocks(elements), _THREADS, shared_bytes, tensors, s) for s in shapes]


def _sharing(problem: Balancing) -> tuple[int, int]:
    """The blocks, and how many of their threads share the elements at one index of the shared modes."""
    blocks = _blocks(max(map(problem.size, problem.inputs)))
    return blocks, max(1, blocks * _THREADS // problem.volume(problem.shared)) if problem.shared else 1


@dataclass(frozen=True)
class Balance:
    def workspace_bytes(self, problem: Balancing) -> int:
        """A record for each block; and if threads share an index, the two peaks at each."""
        blocks, splits = _sharing(problem)
        return blocks * _RECORD_BYTES + 8 * problem.volume(problem.shared) * (splits > 1)

    def specs(self, problem: Balancing) -> list[KernelSpec]:
        (a, b), (blocks, splits) = problem.inputs, _sharing(problem)
        groups, counts = [problem.shared, problem.own(a), problem.own(b)], [problem.size(a), problem.size(b)]
        modes = [mode for group in groups for mode in group]
        rank = next(rank for rank in _RANKS if len(modes) <= rank)
        source = (
            _prelude(problem, max(counts) >= 2**30)
            + printing.constants("constexpr int", RANK=rank)
            + printing.header("rescale/balance")
        )
        axes = b"".join(
            struct.pack("q2I2q", problem.extents[m], *reciprocal(problem.extents[m]), a.strides[m], b.strides[m])
            for m in modes
        )
        given = sum(problem.inherited)
        tensors = 0, 1, 2, 1 + given, 2 + given, 3 + given, 4 + given, WORKSPACE
        jobs = [_SPANS, *[_PEAKS] * (splits > 1), *[_TERMS] * bool(problem.shared), _SCALE]
        # A lone block can wait for itself between the jobs.
        launches = [[job] for job in jobs] if blocks > 1 else [jobs]
        words = *counts, *map(problem.volume, groups), *map(len, groups), *problem.inherited, *problem.are_in_place
        shapes = (
            struct.pack("5q10i", *words, splits, problem.growth, sum(1 << job for job in own)) + axes
            for own in launches
        )
        return [KernelSpec("balance", source, blocks, _THREADS, _RECORD_BYTES, tensors, shape) for shape in shapes]
