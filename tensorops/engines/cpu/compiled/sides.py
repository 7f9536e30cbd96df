"""A problem as the loops see it: always three tensors, a, b and out, with a the one that is read in vectors."""

import math
from collections.abc import Collection, Sequence

from ....core import dtypes
from ....core.problem import Access, Problem
from . import types

A, B, OUT = 0, 1, 2
# A larger tensor is taken to come from beyond the second-level cache.
CACHED_BYTES = 2**19


class Sides:
    """Where there is one input, b is a constant that changes nothing. `far` overrides which tensors are not cached."""

    def __init__(self, problem: Problem, vector_bytes: int, is_swapped: bool, far: Sequence[bool] = ()) -> None:
        self.problem, self.extents = problem, problem.extents
        self.vector_bytes, self.is_swapped, self.has_b = vector_bytes, is_swapped, len(problem.inputs) == 2
        self.lane_type = lane_type = types.lane_type(problem)
        self.itemsize = dtypes.ITEMSIZE[lane_type]
        self.lanes = max(1, vector_bytes // self.itemsize)
        self.tensors = tensors = self.arranged(problem.tensors, Access((0,) * len(problem.extents), lane_type))
        self.modes = [tensor.modes for tensor in tensors]
        self.sizes = [problem.volume(modes) for modes in self.modes]
        self.nbytes = [size * tensor.itemsize for size, tensor in zip(self.sizes, tensors)]
        self.far = self.arranged(far, False) if far else [nbytes > CACHED_BYTES for nbytes in self.nbytes]
        self.largest_first = sorted((A, B, OUT), key=lambda t: (not self.far[t], -self.nbytes[t]))
        # Each tensor's first modes, as far as they lie without gaps.
        self.dense = [self._dense(t) for t in (A, B, OUT)]
        a, b = tensors[A].strides, tensors[B].strides
        # The kept modes are the batch, which both inputs have; the rows, a's alone; and the columns, which a lacks.
        self.summed = problem.summed
        self.shared = [mode for mode in self.summed if a[mode] and (b[mode] or not self.has_b)]
        self.batch = [mode for mode in problem.kept if a[mode] and b[mode]]
        self.rows = [mode for mode in problem.kept if a[mode] and not b[mode]]
        self.columns = [mode for mode in problem.kept if not a[mode]]
        is_plain = problem.is_plain_copy
        self.converts = [not is_plain and types.conversion(t.dtype, lane_type) != types.NONE for t in tensors]
        self.must_stage = [
            self.converts[A],
            self.converts[B] and self.has_b,
            self.converts[OUT] or bool(problem.scaling),
        ]

    def arranged(self, values: Sequence, absent: object) -> list:
        """From the order of the problem's tensors to that of a, b and out."""
        if len(values) == 2:
            return [values[0], absent, values[1]]
        return [values[1], values[0], values[2]] if self.is_swapped else list(values)

    def _dense(self, t: int) -> list[int]:
        dense, end = [], 1
        for mode in self.modes[t]:
            if self.tensors[t].strides[mode] != end:
                break
            dense.append(mode)
            end *= self.extents[mode]
        return dense

    def run_within(self, group: Collection[int], tensors: Sequence[int]) -> list[int]:
        """The modes of the group with which all these tensors begin, in one order and without gaps."""
        run = []
        for first, *others in zip(*(self.dense[t] for t in tensors)):
            if first not in group or any(other != first for other in others):
                break
            run.append(first)
        return run

    def ordered(self, group: Collection[int], tensors: Sequence[int]) -> list[int]:
        """The group's modes as the first of these tensors orders them, then the rest as the next one does."""
        every = [mode for t in tensors for mode in self.modes[t]] + list(group)
        return [mode for mode in dict.fromkeys(every) if mode in group]

    def run_length(self, modes: Sequence[int], box: Sequence[int]) -> int:
        """The elements of a box that lie together, in a tensor that begins with these modes."""
        length = 1
        for mode in modes:
            length *= box[mode]
            if box[mode] < self.extents[mode]:
                break
        return length


def volume(box: Sequence[int], modes: Sequence[int]) -> int:
    return math.prod([box[mode] for mode in modes])
