"""TensorDescriptor: a tensor's modes and memory layout, without its data."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import dtypes
from .errors import OptionError, ShapeError, SubscriptError
from .layout import FULL_ALIGNMENT, Layout, axis_order, dense_strides
from .notation import Mode, Term, as_mode, one_for_each_mode, show

_FRESH_ALIGNMENT = 256
_MAX_BYTES = 2**62


def _integers(values: Iterable[int], role: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, one_for_each_mode(values)))
    except TypeError:
        raise ShapeError(f"{role} must be a sequence of integers, not {values!r:.80}") from None


@dataclass(frozen=True, init=False, repr=False)
class TensorDescriptor:
    """A tensor with labelled modes.

    `modes` are strings or integers; one string is a sequence of one-letter modes. Give either
    `order` ("C", the default, or "F") or `strides`, in elements. `alignment` is a promise about
    the first element's address, in bytes; the default is that of a fresh allocation.
    """

    modes: Term
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int
    conjugated: bool
    _dtype: str

    def __init__(
        self,
        modes: Iterable[Mode],
        extents: Iterable[int],
        dtype: Any,
        *,
        order: str | None = None,
        strides: Iterable[int] | None = None,
        alignment: int = _FRESH_ALIGNMENT,
    ) -> None:
        if not isinstance(modes, Iterable):
            raise SubscriptError(f"modes must be a string or a sequence, not {modes!r:.80}")
        modes, extents, name = (
            tuple(map(as_mode, one_for_each_mode(modes))),
            _integers(extents, "extents"),
            dtypes.name_of(dtype),
        )
        if len(modes) != len(extents):
            raise ShapeError(f"{show(modes)!r} names {len(modes)} mode(s) but the extents are {extents}")
        if min(extents, default=0) < 0:
            raise ShapeError(f"extents cannot be negative: {extents}")
        if order not in (None, "C", "F"):
            raise OptionError(f"a descriptor's order is 'C' or 'F', not {order!r}")
        if strides is None:
            strides = dense_strides(extents, axis_order(len(extents), order or "C"))
        elif order is not None:
            raise OptionError("give a descriptor either order or strides, not both")
        strides = _integers(strides, "strides")
        if len(strides) != len(extents):
            raise ShapeError(f"strides {strides} do not match extents {extents}")
        if not isinstance(alignment, int | np.integer) or alignment < 1 or alignment & (alignment - 1):
            raise OptionError(f"alignment must be a power of two, in bytes, not {alignment!r}")
        vars(self).update(
            modes=modes, extents=extents, strides=strides, alignment=int(alignment), conjugated=False, _dtype=name
        )
        low, high = self._layout().reach
        if high - low > _MAX_BYTES:
            raise ShapeError(f"a {name} tensor of extents {extents} spans more than the limit of 2**62 bytes")

    @property
    def dtype(self) -> np.dtype:
        return dtypes.to_numpy(self._dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extents

    def conj(self) -> "TensorDescriptor":
        """The same tensor, conjugated as it is read."""
        other = object.__new__(TensorDescriptor)
        vars(other).update(vars(self), conjugated=not self.conjugated)
        return other

    def _like(self, layout: Layout) -> "TensorDescriptor":
        """The same tensor with an array's strides and alignment, as far as a descriptor can hold them."""
        layout = layout if layout.is_regular else layout.compacted()
        other = TensorDescriptor(
            self.modes, self.extents, self._dtype, strides=layout.strides, alignment=layout.alignment
        )
        return other.conj() if self.conjugated else other

    def _layout(self) -> Layout:
        byte_strides = tuple(stride * dtypes.ITEMSIZE[self._dtype] for stride in self.strides)
        return Layout(self.extents, byte_strides, self._dtype, min(self.alignment, FULL_ALIGNMENT))

    def __repr__(self) -> str:
        letters = all(isinstance(mode, str) and len(mode) == 1 for mode in self.modes)
        return (
            f"TensorDescriptor({show(self.modes) if letters else self.modes!r}, {self.extents}, {self._dtype!r}, "
            f"strides={self.strides}, alignment={self.alignment})" + ".conj()" * self.conjugated
        )
