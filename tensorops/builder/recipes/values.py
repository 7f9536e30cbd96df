"""The tensors of a form, and the numbers that one call gives them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from ... import caches
from ...core import dtypes
from ...core.formulas import value_of
from ...core.problem import Access, Problem, Scaling
from ...core.units import round_up
from ...program.launches import Place

# Modes that lie one after another in memory, fastest first, and so act as one.
Run = tuple[int, ...]
# A dense tensor's modes in groups, fastest first. Each group's volume is rounded up to a multiple of its number.
Groups = tuple[tuple[Run, int], ...]


class Value(NamedTuple):
    """A tensor of a form. Values are numbered: the operands, the result, and then the temporaries."""

    number: int
    modes: tuple[int, ...]  # fastest first
    dtype: str
    gaps: frozenset[int] = frozenset()  # the modes that do not begin where the faster ones end
    is_orderly: bool = True
    conj: bool = False
    alignment: int = 16

    @property
    def unit(self) -> int | None:
        """The mode of stride 1."""
        return self.modes[0] if self.modes and self.modes[0] not in self.gaps else None


@caches.bounded(1024)
def _neighbours(modes: Sequence[int], gaps: frozenset[int]) -> frozenset[tuple[int, int]]:
    return frozenset([pair for pair in itertools.pairwise(modes) if pair[1] not in gaps])


def runs_of(modes: Sequence[int], values: Sequence[Value]) -> list[Run]:
    """The longest runs that these modes make in all the values. With no values they are one run, in this order."""
    if not values:
        return [tuple(modes)] if modes else []
    if len(modes) < 2:
        return [(mode,) for mode in modes]
    joined, runs = frozenset.intersection(*[_neighbours(v.modes, v.gaps) for v in values]), list[Run]()
    for mode in values[0].modes:
        if mode in modes:
            if runs and (runs[-1][-1], mode) in joined:
                runs[-1] += (mode,)
            else:
                runs.append((mode,))
    return runs


class CallNumbers(NamedTuple):
    """The numbers of one call."""

    extents: Sequence[int]
    strides: Sequence[dict[int, int]]  # for each value, by mode
    places: Sequence[Place] = ()  # for each value
    scratch_offset: int = 0

    def plain(self) -> "CallNumbers":
        """Give the extents and strides as integers, with no guard."""
        strides = [{mode: value_of(stride) for mode, stride in own.items()} for own in self.strides]
        return CallNumbers(list(map(value_of, self.extents)), strides)

    def volume(self, modes: Sequence[int]) -> int:
        return self.extents[modes[0]] if len(modes) == 1 else math.prod([self.extents[mode] for mode in modes])


def packed_strides(groups: Groups, extents: Sequence[int]) -> tuple[dict[int, int], int]:
    """Give a dense tensor's strides, and the number of its elements."""
    strides, step = {}, 1
    for modes, multiple in groups:
        unit = step * multiple
        for mode in modes:
            strides[mode] = step
            step *= extents[mode]
        step = step if multiple == 1 else round_up(step, unit)
    return strides, step


class Temporary(NamedTuple):
    groups: Groups
    itemsize: int
    slot: int  # temporaries that never live at once share one; a result whose order is free has -1


def in_slots(
    steps: Iterable[Sequence[Value]], made: dict[int, Groups], extents: Sequence[int], result: Value
) -> list[Temporary]:
    """Each step lists its values, the output last. A new value takes the free slot that is closest to its size."""
    steps = list(steps)
    last_use = {value.number: n for n, values in enumerate(steps) for value in values}
    held: list[tuple[int, int]] = []  # for each slot: its bytes, and the step after which it is free
    temporaries = []
    for n, (*_, output) in enumerate(steps):
        if output.number in made:
            groups, itemsize = made[output.number], dtypes.ITEMSIZE[output.dtype]
            nbytes, slot = packed_strides(groups, extents)[1] * itemsize, -1
            if output.number != result.number:
                free = [slot for slot, (_, until) in enumerate(held) if until < n]
                slot = min(free, key=lambda slot: abs(held[slot][0] - nbytes), default=len(held))
                held[slot : slot + 1] = [(max(nbytes, held[slot][0] if free else 0), last_use[output.number])]
            temporaries.append(Temporary(groups, itemsize, slot))
    return temporaries


class RunStep(NamedTuple):
    """A step on its values as they lie, with its modes merged into runs."""

    inputs: tuple[Value, ...]
    output: Value
    dtype: str
    scaling: Scaling
    runs: Sequence[Run]  # the output's in its order, and then the summed ones

    @classmethod
    def of(cls, inputs: Sequence[Value], output: Value, dtype: str, scaling: Scaling) -> Self:
        values, by_owners = (output, *inputs), dict[tuple[bool, ...], list[int]]()
        modes = list(dict.fromkeys([mode for value in values for mode in value.modes]))
        for mode in modes:
            by_owners.setdefault(tuple([mode in value.modes for value in values]), []).append(mode)
        runs = [run for has, own in by_owners.items() for run in runs_of(own, list(itertools.compress(values, has)))]
        return cls(tuple(inputs), output, dtype, scaling, sorted(runs, key=lambda run: modes.index(run[0])))

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.inputs, self.output

    def problem(self, numbers: CallNumbers) -> Problem:
        *inputs, output = [
            Access(tuple([numbers.strides[v.number].get(run[0], 0) for run in self.runs]), v.dtype, v.alignment, v.conj)
            for v in self.values
        ]
        return Problem(tuple(map(numbers.volume, self.runs)), tuple(inputs), output, self.dtype, self.scaling)
