"""The memory behind stand-ins, as the function would have it if it ran eagerly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...core import dtypes
from ...core.functions.graph import Graph, View
from ...core.functions.windows import Window


@dataclass
class Meter:
    """It counts the bytes of the function's own arrays."""

    now: int = 0
    peak: int = 0


@dataclass(eq=False)
class Sharing:
    """Arrays that a reshape or the like has linked. Whether they share memory depends on how they lie there."""

    writes: int = 0
    is_certain: bool = True  # the layouts that decided it are known


@dataclass(eq=False)
class Side:
    """Those of the linked arrays that share memory whatever the layouts."""

    sharing: Sharing = field(default_factory=Sharing)
    writes: int = 0  # that it has seen

    @property
    def is_behind(self) -> bool:
        return self.writes != self.sharing.writes


class Storage:
    """A run of elements: those that `value` shows, in C order. A write gives it a new value."""

    def __init__(self, value: View, is_laid_out: bool, meter: Meter | None = None) -> None:
        """It `is_laid_out` if the function's library would keep the elements in that order too."""
        self.value, self.is_laid_out, self._meter = value, is_laid_out, meter or Meter()
        self.twins: list[Storage] = []  # other arguments that are the same array
        self._nbytes = value.window.size * dtypes.ITEMSIZE[value.dtype]
        self._meter.now += self._nbytes
        self._meter.peak = max(self._meter.peak, self._meter.now)

    def __del__(self) -> None:
        self._meter.now -= self._nbytes

    def read(self, graph: Graph, window: Window) -> View:
        source, own = self.value
        if source.op == "patch" and own == source.whole.window and window in source.detail:
            return source.views[1 + source.detail.index(window)]
        return graph.seen(window, self.value)

    def write(self, graph: Graph, window: Window, view: View) -> None:
        if window.covers(self.value.window.size):
            self.value = View(view.source, view.window.permuted(window.slowest_first))
        elif window.size and view != self.read(graph, window):
            self.value = graph.patch(self.value, [(window, view)])
        for twin in self.twins:
            twin.value = self.value


def merges_axes(shape: Sequence[int], new_shape: Sequence[int]) -> bool:
    """Whether a reshape joins two axes, which only some layouts allow without a copy."""
    cuts = {math.prod(new_shape[:axis]) for axis in range(len(new_shape) + 1)}
    return any(math.prod(shape[:axis]) not in cuts for axis in range(len(shape)))
