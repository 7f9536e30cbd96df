"""Adding up many partial results as a tree, because a running total loses digits in proportion to its length."""

from collections.abc import Callable
from functools import reduce
from typing import Generic, TypeVar

# No subtotal takes more values than this, which costs at most a few units in the last place.
FAN_IN = 32
_Value = TypeVar("_Value")


def most_held(count: int) -> int:
    """How many subtotals a cascade of `count` values holds at once, besides the value that is arriving."""
    levels = 1
    while FAN_IN**levels < count:
        levels += 1
    return levels


class Cascade(Generic[_Value]):
    """`add` takes an earlier and a later value, and may overwrite the earlier one with their sum."""

    def __init__(self, add: Callable[[_Value, _Value], _Value]) -> None:
        self._add, self._count = add, 0
        self.subtotals: list[_Value] = []  # one for each digit of the count that is not 0, the highest first

    def push(self, value: _Value) -> None:
        digits, self._count = self._count, self._count + 1
        while digits % FAN_IN == FAN_IN - 1:
            value, digits = self._add(self.subtotals.pop(), value), digits // FAN_IN
        self.subtotals.append(self._add(self.subtotals.pop(), value) if digits % FAN_IN else value)

    def total(self) -> _Value:
        return reduce(lambda later, earlier: self._add(earlier, later), reversed(self.subtotals))
