"""The normalised problem that every engine is asked about."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from . import dtypes
from .layout import FULL_ALIGNMENT
from .lazy import cached_property


class Scaling(IntEnum):
    """What a step does with its sum."""

    __hash__ = int.__hash__  # An enum's own hash runs in Python, and this one is taken at every call.

    NONE = 0  # out = sum
    ALPHA = 1  # out = alpha * sum; out is not read
    BETA = 2  # out = alpha * sum + beta * out
    DEVICE = 3  # the same, with either scalar in device memory; out is read unless beta proves to be zero

    @property
    def reads_out(self) -> bool:
        return self >= Scaling.BETA


class Access(NamedTuple):
    """How a problem walks one tensor. A stride counts elements, and is 0 where the tensor lacks the mode."""

    strides: tuple[int, ...]
    dtype: str
    alignment: int = FULL_ALIGNMENT
    conj: bool = False
    negated: bool = False  # only in a plain copy

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZE[self.dtype]

    @property
    def modes(self) -> list[int]:
        """The tensor's modes, fastest first."""
        return sorted((m for m, stride in enumerate(self.strides) if stride), key=lambda m: abs(self.strides[m]))


@dataclass(frozen=True)
class Problem:
    """output = reduce, over the modes that it lacks, of the combined inputs, in arithmetic of type `dtype`.

    A fused problem lists `stages`. Each names one or two values, which are the inputs and then the
    results of earlier stages; those results are held as type `held`.
    """

    extents: tuple[int, ...]
    inputs: tuple[Access, ...]
    output: Access
    dtype: str
    scaling: Scaling = Scaling.NONE
    precision: str = "full"
    reduce: str = "add"
    combine: str = "mul"
    stages: tuple[tuple[int, ...], ...] = ()
    held: str = ""
    indirect: bool = False  # run many times over, on addresses from tables

    @property
    def tensors(self) -> tuple[Access, ...]:
        return (*self.inputs, self.output)

    @cached_property
    def kept(self) -> list[int]:
        return [m for m, stride in enumerate(self.output.strides) if stride]

    @cached_property
    def summed(self) -> list[int]:
        return [m for m, stride in enumerate(self.output.strides) if not stride]

    @property
    def is_copy(self) -> bool:
        return len(self.inputs) == 1 and not self.summed

    @property
    def is_plain_copy(self) -> bool:
        """Whether the step only moves elements, and changes none."""
        if not self.is_copy or self.scaling:
            return False
        source = self.inputs[0]
        return source.dtype == self.output.dtype and not (source.conj or source.negated)

    @property
    def is_sum_product(self) -> bool:
        return self.reduce == "add" and self.combine == "mul"

    def volume(self, modes: Sequence[int]) -> int:
        return math.prod([self.extents[m] for m in modes])

    def size(self, tensor: Access) -> int:
        return math.prod([extent for extent, stride in zip(self.extents, tensor.strides) if stride])

    @cached_property
    def bytes_moved(self) -> int:
        """With every tensor read or written once."""
        tensors = self.tensors + (self.output,) * self.scaling.reads_out
        return sum(self.size(tensor) * tensor.itemsize for tensor in tensors)

    @cached_property
    def stage_modes(self) -> list[tuple[tuple[int, ...], frozenset[int], frozenset[int]]]:
        """For each stage: the values that it reads, all its modes, and the modes of its result."""
        values = [frozenset(tensor.modes) for tensor in self.inputs]
        waiting = set(range(len(values)))
        stages = self.stages or (tuple(range(len(values))),)
        described = []
        for reads in stages:
            waiting -= set(reads)
            modes = frozenset().union(*(values[v] for v in reads))
            result = modes & frozenset(self.kept).union(*(values[v] for v in waiting))
            if reads is stages[-1]:
                modes, result = modes.union(self.kept), frozenset(self.kept)
            described.append((reads, modes if self.stages else frozenset(range(len(self.extents))), result))
            waiting.add(len(values))
            values.append(result)
        return described

    @cached_property
    def flops(self) -> int:
        """Two for each multiply-add, one for each lone multiplication or addition."""
        return sum(
            self.volume(list(modes)) * (len(reads) - 1 + (modes != result)) for reads, modes, result in self.stage_modes
        )

    @cached_property
    def groups(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """Sort a product's modes: those in all three tensors, in only the first input, only the second, and summed."""
        a, b = (tensor.strides for tensor in self.inputs)
        return (
            [m for m in self.kept if bool(a[m]) == bool(b[m])],
            [m for m in self.kept if a[m] and not b[m]],
            [m for m in self.kept if b[m] and not a[m]],
            self.summed,
        )


def normalised(extents: Sequence[int], inputs: Sequence[Access], output: Access, dtype: str, **fields: Any) -> Problem:
    """Drop modes of extent 1, order the rest by stride, and merge those that are neighbours in every tensor."""
    tensors = (*inputs, output)
    columns = [(column, extent) for column, extent in zip(zip(*(t.strides for t in tensors)), extents) if extent != 1]
    columns.sort(key=lambda mode: (not mode[0][-1], abs(mode[0][-1]), [abs(stride) for stride in mode[0]]))
    merged: list[list[Any]] = []
    continued_by: dict[tuple[int, ...], list[Any]] = {}
    for column, extent in columns:
        mode = continued_by.pop(column, None)
        if mode is None:
            merged.append(mode := [column, 1])
        mode[1] *= extent
        continued_by[tuple([stride * extent for stride in column])] = mode
    accesses = [
        t._replace(strides=tuple([column[n] for column, _ in merged]), conj=t.conj and dtypes.is_complex(t.dtype))
        for n, t in enumerate(tensors)
    ]
    return Problem(tuple([extent for _, extent in merged]), tuple(accesses[:-1]), accesses[-1], dtype, **fields)


def packed(extents: Mapping[int, int] | Sequence[int], fastest_first: Sequence[int]) -> dict[int, int]:
    """The strides of a tensor with no gaps."""
    strides, step = {}, 1
    for mode in fastest_first:
        strides[mode] = step
        step *= extents[mode]
    return strides
