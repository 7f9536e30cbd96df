"""From fused statements, and the places of their tensors in memory, to a pointwise problem."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...core import dtypes
from ...core.functions.graph import Statement
from ...core.functions.pointwise import Instruction, Pointwise
from ...core.functions.windows import Window
from ...core.problem import Access, normalised
from ...program.steps import Buffer
from .fusing import Fused, places_in, reads_at


class Stored(NamedTuple):
    """Elements in memory. The window gives their offsets from the buffer's address."""

    buffer: Buffer
    window: Window
    dtype: str


Loads = Mapping[tuple[Statement, Window], Stored]


class _Writer:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.walks: dict[tuple[Buffer, tuple[int, ...], str], int] = {}
        self._known: dict[tuple[Instruction, str], int] = {}

    def add(self, op: str, dtype: str, *reads: int, detail: object = None) -> int:
        instruction = Instruction(op, dtype, reads, detail)
        number = self._known.setdefault((instruction, repr(detail) if op == "number" else ""), len(self.instructions))
        if number == len(self.instructions):
            self.instructions.append(instruction)
        return number

    def cast(self, value: int, dtype: str) -> int:
        return value if self.instructions[value].dtype == dtype else self.add("cast", dtype, value)

    def load(self, stored: Stored) -> int:
        walk = self.walks.setdefault((stored.buffer, stored.window.strides, stored.dtype), len(self.walks))
        return self.add("load", stored.dtype, detail=(walk, stored.window.offset))

    def sum(self, coefficients: Sequence[complex], values: Sequence[int], dtype: str) -> int:
        total = None
        for coefficient, value in zip(coefficients, values):
            value = self.cast(value, dtype)
            if coefficient not in (1, -1):
                value = self.add("multiply", dtype, value, self.add("number", dtype, detail=coefficient))
            if total is None:
                total = self.add("negative", dtype, value) if coefficient == -1 else value
            else:
                total = self.add("subtract" if coefficient == -1 else "add", dtype, total, value)
        assert total is not None
        return total

    def compute(self, statement: Statement, values: Sequence[Sequence[int]]) -> int:
        """`values` has each view's, one for each term. A sum or a product of 16-bit floats is left in float32."""
        op, dtype, firsts = statement.op, dtypes.arithmetic(statement.dtype), [own[0] for own in values]
        if op == "number":
            return self.add(op, dtype, detail=statement.detail)
        if op == "copy":
            return firsts[0]
        if op == "cast":
            return self.cast(firsts[0], statement.dtype)
        if op == "sum":
            return self.sum(statement.detail, firsts, dtype)
        if op != "product":
            return self.add(op, dtype, *firsts)
        if len(values) == 1:
            return self.sum([1] * len(values[0]), values[0], dtype)
        factors = [self.cast(value, dtype) for pair in zip(*values) for value in pair]
        return self.add("multiply" if len(factors) == 2 else "dot", dtype, *factors)


def problem_of(fused: Fused, loads: Loads, output: Stored) -> tuple[Pointwise, list[Buffer]]:
    """Give the problem and the buffers that it reads. The output's window is over `fused.loops`."""
    writer, values = _Writer(), dict[tuple[Statement, Window], int]()
    places = places_in(fused.loops, fused.unrolled)
    # Depth first, so that few values wait at once.
    waiting = [(fused.root, place) for place in reversed(places)]
    while waiting:
        statement, place = wanted = waiting[-1]
        if wanted in values:
            waiting.pop()
        elif statement not in fused.inside:
            values[wanted] = writer.load(loads[wanted])
        else:
            reads = [
                [(view.source, own) for own in found]
                for view, found in zip(statement.views, reads_at(statement, place) or ())
            ]
            if missing := [read for own in reads for read in own if read not in values]:
                waiting += missing[::-1]
                continue
            value = writer.compute(statement, [[values[read] for read in own] for own in reads])
            values[wanted] = value if statement is fused.root else writer.cast(value, statement.dtype)
    written = places_in(output.window, fused.unrolled)
    is_summed = output.window.footprint < output.window.size
    results = [values[fused.root, place] for place in places]
    stores = [
        (own.offset, value if is_summed else writer.cast(value, output.dtype)) for own, value in zip(written, results)
    ]

    inputs = [Access(strides, dtype) for _, strides, dtype in writer.walks]
    dtype = dtypes.arithmetic(fused.root.dtype)
    grid = normalised(places[0].shape, inputs, Access(written[0].strides, output.dtype), dtype)
    buffers = list(dict.fromkeys(buffer for buffer, _, _ in writer.walks))
    return Pointwise(
        *(grid.extents, grid.inputs, grid.output, dtype),
        sources=tuple(buffers.index(buffer) for buffer, _, _ in writer.walks),
        instructions=tuple(writer.instructions),
        stores=tuple(stores),
        spelling=repr([own.detail for own in writer.instructions if own.op == "number"]),
    ), buffers
