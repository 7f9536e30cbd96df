"""Index: positions that are checked and sorted once. torch.compile traces this code, so it stays plain."""

import operator
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from ...arrays import HOST, to_host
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
    from ...arrays.indexed.libraries import ON_HOST, WithTorch

    library = library or positions.home
    if isinstance(library, WithTorch):
        tensor = positions.table(library).arrays[0].detach()
    else:
        tensor = sys.modules["torch"].from_numpy(positions.table(ON_HOST).arrays[0])
    setattr(tensor, POSITIONS_ATTRIBUTE, positions)
    return tensor


class Index:
    """Positions along an axis of extent `size`. It checks and copies them once, and never changes."""

    _size: int
    _shape: tuple[int, ...]
    _positions: "Positions | None"
    _tensor: Any  # what a compiled program takes in its place
    _array: Any  # a tracer's positions, which are prepared where they are used

    def __init__(self, positions: Any, size: int) -> None:
        if is_dynamo_reading() or has_no_values(positions):
            self._hold(positions.clone() if hasattr(positions, "clone") else positions, size)
        else:
            self._prepare(positions, size, "an Index")

    def _hold(self, array: Any, size: int) -> None:
        """Only state the size, which may be a tracer's symbol."""
        self._size, self._shape, self._positions, self._tensor, self._array = (
            size,
            tuple(array.shape),
            None,
            None,
            array,
        )

    def _prepare(self, array: Any, size: int, subject: str) -> None:
        from ...arrays.indexed.positions import Positions

        torch, self._size = sys.modules.get("torch"), _checked_size(size)
        # Autograd cannot save a tensor that was made in inference mode.
        with torch.inference_mode(False) if torch and torch.is_inference_mode_enabled() else nullcontext():
            self._positions = Positions(array, self._size, subject, is_reused=True)
            is_eager = torch and not is_recorded() and not internals().is_transforming()
            is_at_hand = self._positions.home.device == HOST or (torch and isinstance(array, torch.Tensor))
            self._tensor = as_tensor(self._positions) if is_eager and is_at_hand else None
        self._shape, self._array = self._positions.shape, None

    @property
    def size(self) -> int:
        """The extent of the axis."""
        return self._size

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the positions."""
        return self._shape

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
    index = object.__new__(Index)
    index._hold(array, size)
    return index


def checked_index(array: Any, size: int, subject: str) -> Index:
    """Make an Index whose errors have its name."""
    index = object.__new__(Index)
    index._prepare(array, size, subject)
    return index


def _checked_size(size: Any) -> int:
    try:
        extent = operator.index(size)
    except TypeError:
        extent = -1
    if isinstance(size, bool) or extent < 0:
        raise OptionError(f"the size of an Index is the extent of its axis, an integer from 0 up, not {size!r:.80}")
    return extent
