"""The CPU's check that no operand of a max-product is negative. A GPU has GUARDED_PRODUCT in its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.layout import Layout
from ...core.notation import Mode
from ...core.semirings import negative_operand
from ..base import Launch
from ..cpu.blocks import block_shape, blocks

# A block may be copied, and that must not show against a limit on memory.
_BLOCK_ELEMENTS = 2**14


class Operand(NamedTuple):
    position: int  # as the user counts
    modes: tuple[Mode, ...]
    layout: Layout


@dataclass(slots=True, eq=False)
class SignCheck(Launch):
    """It runs before all else, so a refused call has written nothing. A dataset stands for its own address."""

    operands: Sequence[Operand]
    dtype: str

    def start(self, addresses: Sequence[Any], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        for operand, source in zip(self.operands, addresses):
            if self._has_negative(operand, source):
                raise negative_operand(operand.position)

    def _has_negative(self, operand: Operand, source: Any) -> bool:
        layout, modes = operand.layout, operand.modes
        values = host_viewer(layout)(source) if isinstance(source, int) else source
        is_as_it_lies = dtypes.can_cast(layout.dtype, self.dtype) and not layout.negated
        # Nearly every call ends here. NumPy has no quick minimum of 16-bit floats.
        if isinstance(source, int) and is_as_it_lies and layout.dtype not in dtypes.HALVES and values.min() >= 0:
            return False
        # A mode is cut alike on all its axes, so each block has its own part of a diagonal.
        slowest_first = list(dict.fromkeys(modes[axis] for axis in layout.fastest_first))[::-1]
        extents = [layout.shape[modes.index(mode)] for mode in slowest_first]
        side = round(_BLOCK_ELEMENTS ** (1 / max(map(modes.count, modes), default=1)))
        axes = [slowest_first.index(mode) for mode in modes]
        for block in blocks(extents, block_shape((), extents, side, 1)):
            part = _diagonal(np.asarray(values[tuple(block[axis] for axis in axes)]), axes)
            part = (-part if layout.negated else part).real
            if (part.astype(dtypes.to_numpy(self.dtype), copy=False) < 0).any():
                return True
        return False


def _diagonal(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Axes with the same number become one."""
    extents = dict(zip(axes, array.shape))
    strides = [sum(stride for axis, stride in zip(axes, array.strides) if axis == own) for own in extents]
    return np.lib.stride_tricks.as_strided(array, list(extents.values()), strides)
