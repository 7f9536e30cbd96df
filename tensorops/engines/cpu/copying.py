"""Permutations on the CPU, in blocks that stay in cache, shared among threads."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core import dtypes
from ...core.problem import Problem, Scaling
from ...core.semirings import recast_zero
from ...core.target import Target
from ...core.units import ceil_div
from ...thread_limits import allowed_threads
from ...threads import Team
from ..base import Candidate, Launch
from .prices import PRICED_THREADS
from .views import viewer

# Set on a two-core EPYC, on the HPTT permutations.
_BLOCK_ELEMENTS = 2**16
_READ_RUN, _WRITE_RUN = 64, 256
_BYTES_PER_THREAD = 2**21
_MAX_THREADS = 16
# NumPy's inner loop follows the output; it is quicker to step over a mode this short ourselves.
_SHORT_LOOP = 4


class Blocks(NamedTuple):
    box: tuple[int, ...]
    threads: int


def _box(problem: Problem, elements: int = _BLOCK_ELEMENTS) -> tuple[int, ...]:
    extents = problem.extents
    if problem.volume(problem.kept) <= elements:
        return extents
    box = [1] * len(extents)
    skipped = [0] if extents[0] <= _SHORT_LOOP else []

    def grow(modes: list[int], wanted: int) -> None:
        run = 1
        for mode in modes:
            room = elements * box[mode] // math.prod(box)
            if mode not in skipped:
                size = max(box[mode], min(ceil_div(wanted, run), room, extents[mode]))
                box[mode] = ceil_div(extents[mode], max(1, extents[mode] // size))
            run *= box[mode]

    grow(problem.kept, _WRITE_RUN)
    grow(problem.inputs[0].modes, _READ_RUN)
    grow(problem.kept, elements)
    return tuple(box)


def propose(problem: Problem, target: Target) -> Candidate:
    wanted = max(1, problem.bytes_moved // _BYTES_PER_THREAD)
    threads = min(target.processors, _MAX_THREADS, wanted)
    in_order = not problem.kept or (problem.inputs[0].strides[0] == 1 and problem.extents[0] >= 16)
    per_element = (0.1e-9 if in_order else 0.8e-9) + 0.5e-9 * (problem.scaling != Scaling.NONE)
    work = problem.bytes_moved / target.bytes_per_second + problem.volume(problem.kept) * per_element
    return Candidate("cpu", "copy", 4e-6 + work / min(PRICED_THREADS, wanted) ** 0.5, Blocks(_box(problem), threads))


@dataclass(slots=True, eq=False)
class CopyLaunch(Launch):
    problem: Problem
    blocks: Blocks
    viewers: list[Callable[[int], np.ndarray]]  # of the source and the target, with the target's slowest mode first

    def _copy(self, values: Any, target: np.ndarray, alpha: Any, beta: Any) -> None:
        problem, source, dtype = self.problem, self.problem.inputs[0], dtypes.to_numpy(self.problem.dtype)
        if source.conj:
            values = np.conjugate(values)
        if source.negated:
            values = np.negative(values)
        if problem.scaling != Scaling.NONE:
            values = np.multiply(values, dtype.type(alpha), dtype=dtype)
        if problem.scaling == Scaling.BETA:
            values = values + np.multiply(target, dtype.type(beta), dtype=dtype)
        target[...] = values.real if values.dtype.kind == "c" and target.dtype.kind not in "cb" else values
        if zeros := recast_zero(problem.reduce, problem.combine, source.dtype, problem.output.dtype):
            target[values == zeros[0]] = zeros[1]

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        problem, (box, threads) = self.problem, self.blocks
        values, target = self.viewers[0](addresses[0]), self.viewers[1](addresses[1])
        if box == problem.extents:
            self._copy(values, target, alpha, beta)
            return
        cuts = [[slice(i, i + box[m]) for i in range(0, problem.extents[m], box[m])] for m in problem.kept[::-1]]
        blocks = list(itertools.product(*cuts))
        share = ceil_div(len(blocks), threads)

        def copy_share(first: int) -> None:
            with np.errstate(all="ignore"):
                for block in blocks[first : first + share]:
                    self._copy(values[block], target[block], alpha, beta)

        with Team(min(threads, allowed_threads())) as team:
            team.map(copy_share, range(0, len(blocks), share))


def prepare(problem: Problem, config: Blocks, room: int) -> Launch:
    source = problem.inputs[0]
    is_recast = recast_zero(problem.reduce, problem.combine, source.dtype, problem.output.dtype)
    if (problem.scaling or source.conj or source.negated or is_recast) and room < _BLOCK_ELEMENTS * config.threads:
        config = Blocks(_box(problem, min(room, _BLOCK_ELEMENTS)), 1)
    return CopyLaunch(problem, config, [viewer(problem, tensor, problem.kept[::-1]) for tensor in problem.tensors])
