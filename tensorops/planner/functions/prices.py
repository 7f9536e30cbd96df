"""Rough times, by which statements are rewritten and fused before any engine is asked."""

import math
from typing import NamedTuple

from ...core import dtypes
from ...core.functions.graph import LEAVES, Statement, View
from ...core.target import Target
from ...engines.base import soft_max

# A pointwise step writes out a sum of up to so many terms.
LONGEST_UNROLLED_SUM = 9
# What a pointwise step pays for an operation, in additions.
_WEIGHTS = {"copy": 0, "divide": 4, "sqrt": 4, "abs": 2, "exp": 10, "power": 40}
# A tensor of this size is read from a near cache.
_CACHED_BYTES = 2**15


class Prices(NamedTuple):
    """In seconds. Like the CPU engine's, the CPU's prices are those of four cores on every machine."""

    target: Target
    launch: float
    byte: float  # to or from memory
    lane_byte: float  # for each byte of a pointwise step's addition
    load_byte: float  # for each byte that a pointwise step loads

    @classmethod
    def of(cls, target: Target) -> "Prices":
        if not target.is_gpu:
            return cls(target, 1e-6, 3e-11, 4e-12, 1e-11)
        clock = 1 / target.clocks_per_second
        return cls(target, 3e-6, 1 / target.bytes_per_second, clock / 512, clock / 96)

    def _multiply_add(self, dtype: str) -> float:
        reals = 4 if dtypes.is_complex(dtype) else 1
        if not self.target.is_gpu:
            return reals * 2e-12 * max(4, dtypes.part_size(dtype))
        return reals / (0.7 * self.target.matrix_lanes(dtype) * self.target.clocks_per_second)

    def seconds(self, statement: Statement) -> float:
        """For a statement that runs by itself. Scaling is free, since a neighbour always takes it in."""
        is_scaling = statement.op == "sum" and len(statement.views) == 1
        if statement.op in (*LEAVES, "copy") or statement.is_constant or is_scaling:
            return 0.0
        memory = self.byte * (statement.nbytes + sum(map(footprint_bytes, statement.views)))
        if statement.op == "patch":
            return sum(self.launch + 2 * self.byte * footprint_bytes(view) for view in statement.views[1:])
        if not statement.is_contraction:
            return self.launch + memory
        return self.launch + soft_max(memory, math.prod(statement.extents) * self._multiply_add(statement.dtype))

    def evaluation(self, statement: Statement) -> float:
        """For one element of a statement within a pointwise step, without its loads."""
        terms = math.prod(statement.extents) // statement.size
        is_product = statement.op == "product"
        additions = _WEIGHTS.get(statement.op, terms if is_product else len(statement.views))
        reals = 2 if is_product and dtypes.is_complex(statement.dtype) else 1
        return additions * reals * max(4, dtypes.ITEMSIZE[statement.dtype]) * self.lane_byte

    def traffic(self, nbytes: int) -> float:
        return nbytes * self.byte if nbytes > _CACHED_BYTES else 0.0


def footprint_bytes(view: View) -> int:
    return min(view.window.footprint, view.source.size) * dtypes.ITEMSIZE[view.dtype]
