"""A pointwise step as the words that native/loops/pointwise/jobs.h reads."""

import itertools
import math
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ....core import dtypes
from ....core.functions.pointwise import Instruction, Pointwise, bits_of
from ....core.functions.windows import Window
from ....core.problem import Access
from ....core.units import ceil_div, round_up
from ...base import Compiled
from ..compiled.launch import CompiledLaunch
from ..compiled.records import program_bytes
from ..compiled.types import NONE, conversion, widest_vector_bytes
from ..compiled.way import LINE_BYTES
from ..prices import useful_threads

_TYPES = "float32", "complex64", "float64", "complex128"
_MOVES = "load", "store", "number", "cast"
_OPERATIONS = (
    *(*_MOVES, "add up", "add", "subtract", "multiply", "divide", "negative", "dot", "sqrt", "exp", "power", "abs"),
    *("conj", "real", "imag", "modulus", "complex"),
)
_POINTWISE, _HEAD_WORDS = -4, 11
# A register has whole chunks of the widest kind, and one line more, so that each falls on other sets of the cache.
_CHUNK_BYTES = 256
# The registers that are in use at once should stay in a near cache, but each must have enough lanes.
_ALL_REGISTERS_BYTES, _LEAST_REGISTER_BYTES, _MOST_REGISTER_BYTES = 2**16, 2**10, 2**13
# Runs of lanes are made so many times longer than a box's other sides, since each costs a turn of a loop.
_FIRST_RUN = 2
# A shorter run than this is quicker from the table, an element at a time.
_SHORTEST_RUN = 4


def _widest(problem: Pointwise) -> int:
    return max(dtypes.ITEMSIZE[own.dtype] for own in _steps(problem)[0])


def _registers(instructions: Sequence[Instruction], kept: Collection[int]) -> list[int]:
    """A register for each instruction. It is never one that the instruction reads, whose lanes may be narrower."""
    last_read = {read: n for n, own in enumerate(instructions) for read in own.reads}
    registers: list[int] = []
    free: list[int] = []
    fresh = itertools.count()
    for n, instruction in enumerate(instructions):
        registers.append(free.pop() if free else next(fresh))
        free += [registers[read] for read in set(instruction.reads) if last_read[read] == n and read not in kept]
    return registers


def box_of(problem: Pointwise) -> tuple[int, ...]:
    count = 1 + max(_registers(problem.instructions, {value for _, value in problem.stores}))
    register_bytes = min(max(_ALL_REGISTERS_BYTES // count, _LEAST_REGISTER_BYTES), _MOST_REGISTER_BYTES)
    return problem.box(1 << (register_bytes // _widest(problem)).bit_length() - 1, _FIRST_RUN)


def _casts(source: str, target: str) -> list[Instruction] | None:
    """One or two of the loops' own steps that make a cast, without their reads. None if there are none."""
    if dtypes.is_complex(source) and not dtypes.is_complex(target):
        real = _TYPES[_TYPES.index(source) - 1]
        rest = [] if real == target else _casts(real, target) if target != "bool" else None
        return None if rest is None else [Instruction("real", real), *rest]
    is_exact = [between for between in ("float32", "float64") if dtypes.can_cast(source, between)]
    for route in ([target], *([between, target] for between in (*is_exact, "complex128"))):
        pairs = list(zip([source, *route], route))
        if all(conversion(*pair) not in (None, NONE) for pair in pairs):
            return [Instruction("cast", dtype, detail=conversion(own, dtype)) for own, dtype in pairs]
    return None


def in_steps(problem: Pointwise) -> tuple[list[Instruction], list[int]] | None:
    """Give the instructions in the loops' own terms, and those that are stored. None if the loops lack one."""
    steps: list[Instruction] = []
    numbers: list[int] = []
    for op, dtype, reads, detail in problem.instructions:
        reads = tuple(numbers[read] for read in reads)
        source = steps[reads[0]].dtype if reads else dtype
        own = [Instruction("modulus" if op == "abs" and source != dtype else op, dtype, detail=detail)]
        if (op not in _MOVES and dtype not in _TYPES) or not (found := _casts(source, dtype) if op == "cast" else own):
            return None
        for step in found:
            steps.append(step._replace(reads=reads))
            reads = (len(steps) - 1,)
        numbers.append(len(steps) - 1)
    return steps, [numbers[value] for _, value in problem.stores]


def _steps(problem: Pointwise) -> tuple[list[Instruction], list[int]]:
    found = in_steps(problem)
    assert found is not None
    return found


def _words(op: str, dtype: str, operands: Sequence[int]) -> list[int]:
    kind = dtypes.ITEMSIZE[dtype] if op in _MOVES else _TYPES.index(dtype)
    return [_OPERATIONS.index(op), kind, len(operands), *operands]


def _instruction_words(problem: Pointwise, box: Sequence[int]) -> tuple[list[int], int]:
    """Give the words, and the number of registers."""
    steps, results = _steps(problem)
    registers, words, operands = _registers(steps, set(results)), list[int](), list[int]()
    for register, (op, dtype, reads, detail) in zip(registers, steps):
        own = [operands[read] for read in reads]
        is_uniform = op != "cast" and all(operand & 1 for operand in own)
        if op == "load":
            is_uniform = not any(stride and side > 1 for stride, side in zip(problem.inputs[detail[0]].strides, box))
            own = [detail[0], detail[1] * dtypes.ITEMSIZE[dtype]]
        elif op == "number":
            own = list(struct.unpack("2q", bits_of(detail, dtype)))
        elif op == "cast":
            own += dtypes.ITEMSIZE[steps[reads[0]].dtype], detail
        elif op in ("dot", "multiply"):  # A uniform factor comes second.
            own = [operand for pair in zip(own[::2], own[1::2]) for operand in sorted(pair, key=lambda x: x & 1)]
        operands.append(2 * register + is_uniform)
        words += _words(op, dtype, [operands[-1], *own])
    for (offset, _), value in zip(problem.stores, results):
        place = len(problem.inputs), offset * problem.output.itemsize
        words += _words("add up" if problem.summed else "store", steps[value].dtype, [operands[value], *place])
    return words, 1 + max(registers)


def _runs(tensor: Access, sides: Sequence[int], order: Sequence[int]) -> tuple[int, int, list[int]]:
    """The length and the stride of a box's runs in a tensor, and their offsets in bytes."""
    shape, strides, _ = Window.of(sides, tensor.strides).permuted(order[::-1]).merged()
    length, stride = (shape[-1], strides[-1]) if shape and shape[-1] >= _SHORTEST_RUN else (1, 0)
    offsets = np.zeros(1, np.int64)
    for extent, step in list(zip(shape, strides))[: len(shape) - (length > 1)]:
        offsets = np.add.outer(offsets, step * tensor.itemsize * np.arange(extent)).ravel()
    return length, stride, offsets.tolist()


class InBoxes(NamedTuple):
    """The config of a pointwise step on the compiled loops."""

    box: tuple[int, ...]
    nanoseconds: float

    def compile(self, problem: Pointwise) -> Compiled:
        box, extents, tensors = self.box, problem.extents, problem.tensors
        instructions, register_count = _instruction_words(problem, box)
        ragged = [mode for mode, side in enumerate(box) if extents[mode] % side]
        lists = [
            word
            for m, side in enumerate(box)
            for word in (ceil_div(extents[m], side), (m in ragged) and 1 << ragged.index(m))
        ]
        for tensor, base in zip(tensors, (*problem.sources, len(set(problem.sources)))):
            lists += base, *(stride * side * tensor.itemsize for stride, side in zip(tensor.strides, box))
        start = _HEAD_WORDS + len(lists) + 2 ** len(ragged) * (1 + 4 * len(tensors))
        tables: list[int] = []
        for shape in range(2 ** len(ragged)):
            sides = [
                extents[m] % side if m in ragged and shape >> ragged.index(m) & 1 else side
                for m, side in enumerate(box)
            ]
            lists.append(math.prod(sides))
            for tensor in tensors:
                length, stride, offsets = _runs(tensor, sides, problem.lane_order)
                lists += length, stride, len(offsets), start + len(instructions) + len(tables)
                tables += offsets
        register_bytes = round_up(math.prod(box) * _widest(problem), _CHUNK_BYTES) + LINE_BYTES
        kept_boxes, summed_boxes = problem.boxes(box, problem.kept), problem.boxes(box, problem.summed)
        head = [len(box), len(problem.kept), len(tensors), register_count, register_bytes, kept_boxes, summed_boxes]
        head += problem.parts, problem.nbytes[-1], start, len(instructions)
        scratch_bytes = register_count * (register_bytes + 8) + 8 * len(tensors)
        program = program_bytes([], scratch_bytes, _POINTWISE, kept_boxes * problem.parts)
        program += np.array([*head, *lists, *instructions, *tables], np.int64).tobytes()
        threads, is_brief = useful_threads(self.nanoseconds), self.nanoseconds < 2000
        return Compiled((CompiledLaunch(program, widest_vector_bytes(), threads, scratch_bytes, 0, None, is_brief),))
