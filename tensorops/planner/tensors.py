"""Tensors as the planner sees them: a buffer, and a stride for each mode."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core import dtypes
from ..core.layout import FULL_ALIGNMENT, Layout
from ..core.problem import Access, packed
from ..program.steps import Buffer


class Tensor(NamedTuple):
    buffer: Buffer
    term: tuple[int, ...]  # as a step's subscripts show it
    strides: dict[int, int]
    dtype: str
    alignment: int = FULL_ALIGNMENT
    conj: bool = False
    negated: bool = False

    @property
    def modes(self) -> list[int]:
        """Fastest first."""
        return sorted(self.strides, key=lambda mode: abs(self.strides[mode]))

    def size(self, extents: Sequence[int]) -> int:
        return math.prod([extents[mode] for mode in self.strides])

    def access(self, modes: Sequence[int]) -> Access:
        strides = tuple([self.strides.get(mode, 0) for mode in modes])
        return Access(strides, self.dtype, self.alignment, self.conj, self.negated)


def laid_over(buffer: Buffer, term: tuple[int, ...], layout: Layout) -> Tensor:
    """A diagonal becomes the sum of its axes' strides. Modes that only broadcast are left out."""
    strides: dict[int, int] = {}
    for mode, extent, stride in zip(term, layout.shape, layout.strides):
        if extent > 1:
            strides[mode] = strides.get(mode, 0) + stride
    strides = {mode: stride for mode, stride in strides.items() if stride}
    return Tensor(buffer, term, strides, layout.dtype, layout.alignment, layout.conj, layout.negated)


def restore_broadcast_sums(
    inputs: Sequence[Tensor], terms: Sequence[Sequence[int]], output: Sequence[int], extents: Sequence[int]
) -> None:
    """A summed mode counts even if every operand only broadcasts along it, so one of them gets it back."""
    present = {mode for tensor in inputs for mode in tensor.strides}.union(output)
    for tensor, term in zip(inputs, terms):
        lost = [mode for mode in term if mode not in present and extents[mode] > 1]
        tensor.strides.update(dict.fromkeys(lost, 0))
        present.update(lost)


def temporary(extents: Sequence[int], fastest_first: Sequence[int], dtype: str) -> Tensor:
    nbytes = math.prod([extents[mode] for mode in fastest_first]) * dtypes.ITEMSIZE[dtype]
    return Tensor(Buffer(nbytes=nbytes), tuple(fastest_first)[::-1], packed(extents, fastest_first), dtype)
