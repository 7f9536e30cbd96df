"""How a program is cut into slices."""

from typing import NamedTuple

from ..core.layout import Layout


class Sliced(NamedTuple):
    """An operand or the result of a sliced program."""

    term: tuple[int, ...]
    layout: Layout
    slots: tuple[int, ...]  # the places in the workspace that its slices are moved to; empty if they stay
