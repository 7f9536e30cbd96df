"""Index: positions that are checked and sorted once. torch.compile traces this code, so it stays plain."""

import operator
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from ...arrays import to_host
from ...arrays.torch_private import internals, is_dynamo_reading, is_recorded
from ...core.errors import OptionError

if TYPE_CHECKING:
    from ...arrays.indexed.positions import Positions

# A tensor with this attribute stands for those Positions in a program that PyTorch records.
POSITIONS_ATTRIBUTE = "_tensorops_positions"


def has_no_values(array: Any) -> bool:
    """Whether a framework is following the array, so that we may not read it here."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return is_recorded() or internals().is_transforming()
    return jax is not None and isinstance(array, jax.core.Tracer)


def as_tensor(positions: "Positions", library: Any = None) -> Any:
    """Give a tensor that has the positions' values, and from which an operator finds all that was made of them."""
    torch, (array,) = sys.modules["torch"], positions.table(library or positions.home).arrays
    with torch.inference_mode(False):
        tensor = array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
    setattr(tensor, POSITIONS_ATTRIBUTE, positions)
    return tensor


class Index:
    """Positions along an axis of extent `size`. It checks and copies them once, and never changes."""

    def __init__(self, positions: Any, size: int) -> None:
        self._size = size if is_dynamo_reading() else _checked_size(size)
        self._positions: Positions | None = None
        self._tensor: Any = None  # what a compiled program takes in its place
        self._array: Any = None  # a tracer's positions, which are prepared where they are used
        if is_dynamo_reading() or has_no_values(positions):
            self._array = positions.clone() if hasattr(positions, "clone") else positions
        else:
            self._prepare(positions, "an Index")

    def _prepare(self, array: Any, subject: str) -> None:
        from ...arrays.indexed.positions import Positions

        torch = sys.modules.get("torch")
        # Autograd cannot save a tensor that was made in inference mode.
        with torch.inference_mode(False) if torch else nullcontext():
            self._positions = Positions(array, self._size, subject, is_reused=True)
        if torch and not is_recorded() and not internals().is_transforming():
            self._tensor = as_tensor(self._positions)

    @property
    def size(self) -> int:
        """The extent of the axis."""
        return self._size

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the positions."""
        return tuple(self._array.shape) if self._positions is None else self._positions.shape

    def to_numpy(self) -> np.ndarray:
        """Copy the positions to the host."""
        return to_host(self._array) if self._positions is None else self._positions.to_numpy().copy()

    def __reduce__(self) -> Any:
        return Index, (self.to_numpy(), self._size)

    def __copy__(self) -> "Index":
        return self

    def __deepcopy__(self, memo: Any) -> "Index":
        return self

    def __repr__(self) -> str:
        return f"<Index of shape {self.shape} into {self._size}>"


def unprepared(array: Any, size: int) -> Index:
    """Make an Index that only states its size, which may be a tracer's symbol."""
    index = object.__new__(Index)
    index._size, index._array, index._positions, index._tensor = size, array, None, None
    return index


def checked_index(array: Any, size: int, subject: str) -> Index:
    """Make an Index whose errors have its name."""
    index = unprepared(None, size)
    index._prepare(array, subject)
    return index


def _checked_size(size: Any) -> int:
    if "torch" in sys.modules and isinstance(size, sys.modules["torch"].SymInt):
        return size
    try:
        extent = operator.index(size)
    except TypeError:
        extent = -1
    if isinstance(size, bool) or extent < 0:
        raise OptionError(f"the size of an Index is the extent of its axis, an integer from 0 up, not {size!r:.80}")
    return extent
