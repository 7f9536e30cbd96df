"""The steps of a contraction and the modes that each keeps, and paths in their two forms.

A path lists positions among the values that are left, as opt_einsum's does. A tree numbers the operands,
and then each step's result, once and for all.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ...program.steps import Path

Modes = frozenset[int]


class StepTree:
    """It grows a step at a time. A step keeps the modes that the output, or a value that is still to be used, has."""

    def __init__(self, terms: Iterable[Collection[int]], output: Collection[int], extents: Sequence[int] = ()) -> None:
        # Each value's modes. An operand's stand as they were given, and a step's in the order of its inputs'.
        self.terms = [tuple(term) for term in terms]
        self.operand_count, self._extents = len(self.terms), extents
        self.steps: dict[int, tuple[int, ...]] = {}  # for each step's result, the values that it reads
        self._uses = Counter(mode for term in (*self.terms, output) for mode in term)

    def kept(self, *values: int) -> tuple[int, ...]:
        """The modes that a step on these values would keep."""
        inside = Counter(mode for value in values for mode in self.terms[value])
        return tuple(mode for mode, count in inside.items() if self._uses[mode] > count)

    def join(self, *values: int) -> int:
        """Add a step on these values, and give its result's number."""
        self.steps[len(self.terms)] = values
        self.terms.append(self.kept(*values))
        self._uses.subtract(mode for value in values for mode in self.terms[value])
        self._uses.update(self.terms[-1])
        return len(self.terms) - 1

    def follow(self, path: Sequence[Sequence[int]]) -> "StepTree":
        for values in by_number(path, self.operand_count):
            self.join(*values)
        return self

    @property
    def path(self) -> Path:
        return by_position(list(self.steps.values()), self.operand_count)

    @property
    def unused(self) -> list[int]:
        """The values that no step has read yet."""
        used = {value for values in self.steps.values() for value in values}
        return [value for value in range(len(self.terms)) if value not in used]

    def volume(self, modes: Iterable[int]) -> int:
        return math.prod([self._extents[mode] for mode in set(modes)])

    def size(self, value: int) -> int:
        return self.volume(self.terms[value])

    def work(self, step: int) -> int:
        """Its multiply-adds."""
        return self.volume(mode for value in self.steps[step] for mode in self.terms[value])


def by_number(path: Sequence[Sequence[int]], count: int) -> list[tuple[int, ...]]:
    live, steps = list(range(count)), []
    for number, step in enumerate(path, count):
        steps.append(tuple([live.pop(position) for position in sorted(step, reverse=True)][::-1]))
        live.append(number)
    return steps


def by_position(steps: Sequence[tuple[int, ...]], count: int) -> Path:
    """The inverse of `by_number`."""
    live, path = list(range(count)), []
    for number, step in enumerate(steps, count):
        path.append(tuple(sorted(map(live.index, step))))
        del live[path[-1][1]], live[path[-1][0]]
        live.append(number)
    return tuple(path)


def subpath(steps: Mapping[int, tuple[int, ...]], leaves: Sequence[int], taken: Sequence[int]) -> Path:
    """A path over these nodes of a numbered tree, which takes these of its steps in this order."""
    new = {old: n for n, old in enumerate([*leaves, *taken])}
    return by_position([(new[a], new[b]) for a, b in map(steps.__getitem__, taken)], len(leaves))
