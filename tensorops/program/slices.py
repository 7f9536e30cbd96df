"""How a program is cut into slices."""

from typing import NamedTuple

from ..core.layout import Layout


class Sliced(NamedTuple):
    """An operand or the result. It has `slots` in the workspace if its slices must be moved there."""

    term: tuple[int, ...]
    layout: Layout
    slots: tuple[int, ...]
