"""A tree of cotengra's as `optimize`: its path, and its slices if it has any."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...core.errors import OptionError
from ...program.steps import Path

# Each intermediate is rounded up to 256 bytes, so a tiny tree's own peak is no fair measure.
_LEAST_LIMIT_BYTES = 2**16


@dataclass(frozen=True)
class SlicedPath:
    """A sliced mode is named by a place where it lies, since the tree's labels need not be the call's."""

    path: Path
    places: tuple[tuple[int, int, int], ...]  # an operand's position, its axis, and that axis's extent
    peak: int  # the most elements that one slice holds at once

    def memory_limit(self, itemsize: int) -> int:
        return max(2 * self.peak * itemsize, _LEAST_LIMIT_BYTES)

    def check(self, shapes: Sequence[Sequence[int]]) -> None:
        for position, axis, extent in self.places:
            if position >= len(shapes) or tuple(shapes[position][axis : axis + 1]) != (extent,):
                raise OptionError(
                    f"the tree slices axis {axis} of operand {position}, of extent {extent}, which these operands lack"
                )

    def modes(self, terms: Sequence[Sequence[int]]) -> frozenset[int]:
        return frozenset(terms[position][axis] for position, axis, _ in self.places)


def from_tree(tree: Any) -> Any:
    """A plain path if nothing is sliced."""
    if hasattr(tree, "is_complete") and not tree.is_complete():
        raise OptionError("the tree is incomplete: it does not join all its operands")
    path, sliced = tuple(map(tuple, tree.get_path())), getattr(tree, "sliced_inds", {})
    if not sliced:
        return path
    for label, how in sliced.items():
        if how.project is not None:
            raise OptionError(f"the tree projects mode {label!r} onto one value; index the operands instead")
    places = {label: (n, axis) for n, term in enumerate(tree.inputs) for axis, label in enumerate(term)}
    return SlicedPath(path, tuple((*places[label], tree.size_dict[label]) for label in sliced), int(tree.peak_size()))
