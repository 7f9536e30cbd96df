"""The source of a pointwise kernel. Nothing here chooses."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....core.formulas import reciprocal
from ....core.functions.pointwise import Instruction, Pointwise, bits_of
from ....core.layout import reach
from ....core.units import ceil_div, round_up
from ..common import printing
from ..common.printing import C_TYPES
from ..common.spec import KernelSpec

NAME = "pointwise"
ANY_SHAPE_THREADS = 256
_FORMS = {
    "add": "apply<ADD>({0}, {1})",
    "subtract": "apply<ADD>({0}, negated({1}, true))",
    "multiply": "multiplied({0}, {1})",
    "divide": "quotient({0}, {1})",
    "negative": "negated({0}, true)",
    "power": "power({0}, {1})",
    "sqrt": "root({0})",
    "exp": "exponential({0})",
    "abs": "magnitude({0})",
    "conj": "conjugated({0}, true)",
    "real": "{0}.re",
    "imag": "{0}.im",
    "complex": "{{{0}, {1}}}",
    "cast": "convert<{type}>({0})",
}
_MOST_UNROLLED_COPIES = 48


class Digit(NamedTuple):
    """One position of the index by which a staged tensor is copied."""

    extent: int
    stride: int  # in memory
    shared_stride: int
    mode: int | None  # None if it counts through the offsets that one point touches


def _evaluate(problem: Pointwise, leaf: Callable[[int, Instruction], str]) -> str:
    """`leaf` prints a load or a number."""
    lines = []
    for n, instruction in enumerate(problem.instructions):
        names, type_name = [f"v{read}" for read in instruction.reads], C_TYPES[instruction.dtype]
        if instruction.op == "dot":
            value = f"apply<MUL>({names[0]}, {names[1]})"
            for a, b in zip(names[2::2], names[3::2]):
                value = f"plus_product({value}, {a}, {b})"
        else:
            value = _FORMS[instruction.op].format(*names, type=type_name) if names else leaf(n, instruction)
        lines.append(f"const {type_name} v{n} = {value};")
    lines += [f"results[{n}] = v{value};" for n, (_, value) in enumerate(problem.stores)]
    return (
        f"using Result = {C_TYPES[problem.output.dtype]};\n"
        f"template <class Point> INLINE void evaluate(const Point& at, Result (&results)[{len(problem.stores)}]) {{\n"
        + "".join(f"    {line}\n" for line in lines)
        + "}\n"
    )


def needs_wide_indices(problem: Pointwise, extents: Sequence[int]) -> bool:
    for tensor, offsets in zip(problem.tensors, problem.offsets):
        low, high = reach(extents, tensor.strides, 1)
        if (high - low) * problem.parts + max(map(abs, offsets)) >= 2**31:
            return True
    return False


def _prelude(problem: Pointwise, is_wide: bool) -> str:
    return printing.prelude(problem, is_wide) + printing.header("pointwise/operations")


class AnyShape(NamedTuple):
    """The config of the kernel that takes its shape as arguments."""

    rank: int

    def workspace_bytes(self, problem: Pointwise) -> int:
        return 0

    def specs(self, problem: Pointwise) -> list[KernelSpec]:
        loads, numbers = (
            {n: own for n, own in enumerate(problem.instructions) if own.op == op} for op in ("load", "number")
        )

        def leaf(n: int, instruction: Instruction) -> str:
            name, listed = ("at", loads) if n in loads else ("number", numbers)
            return f"at.template {name}<{C_TYPES[instruction.dtype]}>({list(listed).index(n)})"

        source = (
            _prelude(problem, is_wide=False)
            + printing.constants("constexpr int", RANK=self.rank, LOADS=len(loads), NUMBERS=len(numbers))
            + printing.constants(THREADS=ANY_SHAPE_THREADS)
            + _evaluate(problem, leaf)
            + printing.header("common/divisor")
            + printing.header("pointwise/any_shape")
        )
        padding, points = self.rank - len(problem.extents), math.prod(problem.extents)
        words = [word for extent in (*problem.extents, *[1] * padding) for word in (extent, *reciprocal(extent))]
        shape = b"".join(bits_of(own.detail, own.dtype) for own in numbers.values())
        shape += bytes(16) + struct.pack(f"{1 + len(words)}I", points, *words)
        for position, offset in (*(own.detail for own in loads.values()), (-1, problem.stores[0][0])):
            shape += struct.pack(f"{1 + self.rank}i", offset, *problem.tensors[position].strides, *[0] * padding)
        tensors = *(problem.sources[own.detail[0]] for own in loads.values()), len(set(problem.sources))
        return [KernelSpec(NAME, source, ceil_div(points, ANY_SHAPE_THREADS), ANY_SHAPE_THREADS, 0, tensors, shape)]


def staged_elements(digits: Sequence[Digit]) -> int:
    return 1 + sum((digit.extent - 1) * digit.shared_stride for digit in digits) if digits else 0


class InBoxes(NamedTuple):
    """The config of the kernel whose shape is compiled in."""

    box: tuple[int, ...]
    threads: int
    blocks: int  # that a multiprocessor should hold at once, which bounds the registers
    staged: tuple[tuple[Digit, ...], ...]  # for each input and then the output, fastest first; empty if it is not

    def workspace_bytes(self, problem: Pointwise) -> int:
        return 0

    def shared_offsets(self, problem: Pointwise) -> tuple[list[int], int]:
        """Give each tensor's offset in shared memory, and the bytes that a block needs."""
        sizes = [round_up(staged_elements(own) * t.itemsize, 16) for own, t in zip(self.staged, problem.tensors)]
        sums = math.prod(self.box) * problem.output.itemsize * bool(problem.summed)
        return [*(sum(sizes[:n]) for n in range(len(problem.inputs))), 0], max(sum(sizes[:-1]), sizes[-1], sums)

    def specs(self, problem: Pointwise) -> list[KernelSpec]:
        printer, (offsets, shared_bytes) = _BoxPrinter(problem, self), self.shared_offsets(problem)
        names, count = [*(f"Input{n}" for n in range(len(problem.inputs))), "Output"], len(set(problem.sources)) + 1

        def leaf(n: int, instruction: Instruction) -> str:
            if instruction.op == "load":
                return f"at.template load<{names[instruction.detail[0]]}>({printer.place(*instruction.detail)})"
            low, high = struct.unpack("2Q", bits_of(instruction.detail, instruction.dtype))
            return f"from_bits<{C_TYPES[instruction.dtype]}>({low:#x}ull, {high:#x}ull)"

        items, jobs = ceil_div(math.prod(self.box), self.threads), problem.boxes(self.box, problem.kept)
        source = (
            _prelude(problem, needs_wide_indices(problem, list(map(round_up, problem.extents, self.box))))
            + printing.constants("constexpr int", TENSORS=count, ITEMS=items, RESULTS=len(problem.stores))
            + printing.constants(
                THREADS=self.threads, BLOCKS=self.blocks, PARTS=problem.parts, SUMS=bool(problem.summed)
            )
            + printing.struct("Grid", printer.grid())
            + "".join(
                printing.struct(name, printer.tensor(n, source, offset))
                for n, (name, source, offset) in enumerate(zip(names, (*problem.sources, count - 1), offsets))
            )
            + f"#define STAGED_INPUTS {', '.join(name for name, own in zip(names[:-1], self.staged) if own)}\n"
            + _evaluate(problem, leaf)
            + printing.header("pointwise/boxes")
        )
        return [KernelSpec(NAME, source, jobs * problem.parts, self.threads, shared_bytes, tuple(range(count)))]


class _BoxPrinter:
    def __init__(self, problem: Pointwise, config: InBoxes) -> None:
        self._problem, self._box, self._staged, self._threads = problem, config.box, config.staged, config.threads
        self._counts = list(map(ceil_div, problem.extents, config.box))
        self._walks = {"job": problem.kept, "round": problem.summed}

    def place(self, position: int, offset: int) -> int:
        """Where a point finds one of its offsets."""
        if not self._staged[position]:
            return offset
        rest, place = offset - self._problem.offsets[position][0], 0
        for digit in reversed([own for own in self._staged[position] if own.mode is None]):
            index, rest = divmod(rest, digit.stride)
            place += index * digit.shared_stride
        return place

    def _is_inside(self, sides: Sequence[int], modes: Sequence[int | None]) -> str:
        tests = []
        for name, walked in self._walks.items():
            for n, mode in enumerate(walked):
                if mode in modes and (last := self._problem.extents[mode] % self._box[mode]):
                    box = printing.digit(name, [self._counts[own] for own in walked], n)
                    index = printing.digit("i", sides, modes.index(mode))
                    tests.append(f"({box} < {self._counts[mode] - 1} | {index} < {last})")
        answer = " & ".join(tests) or "true"
        return f"static INLINE bool is_inside(unsigned job, unsigned round, unsigned i) {{ return {answer}; }}"

    def grid(self) -> list[str]:
        problem, order = self._problem, self._problem.lane_order
        jobs, rounds = (problem.boxes(self._box, modes) for modes in self._walks.values())
        return [
            printing.constants("static constexpr unsigned", JOBS=jobs, ROUNDS=rounds, POINTS=math.prod(self._box)),
            self._is_inside([self._box[mode] for mode in order], order),
        ]

    def tensor(self, position: int, source: int, shared_offset: int) -> list[str]:
        problem, box, digits = self._problem, self._box, self._staged[position]
        tensor, count = problem.tensors[position], math.prod(own.extent for own in digits) * bool(digits)
        boxes = (
            printing.offset(name, [(self._counts[m], box[m] * tensor.strides[m]) for m in modes], "Index")
            for name, modes in self._walks.items()
        )
        corner = f"{' + '.join(boxes)} + {problem.offsets[position][0] * bool(digits)}"
        in_shared = {own.mode: own.shared_stride for own in digits}
        strides = [in_shared.get(mode, 0) for mode in range(len(box))] if digits else tensor.strides
        lines = [
            f"using Type = {C_TYPES[tensor.dtype]};",
            printing.constants("static constexpr unsigned", SOURCE=source, STAGED=count, SHARED_OFFSET=shared_offset),
            f"static INLINE Index box(unsigned job, unsigned round) {{ return {corner}; }}",
            printing.offset_function("point", [(box[mode], strides[mode]) for mode in problem.lane_order], "Index"),
        ]
        if position == len(problem.inputs) and problem.summed:
            return lines + self._sums()
        if position == len(problem.inputs):
            places = "".join(
                f"n == {n} ? {self.place(position, offset)} : " for n, (offset, _) in enumerate(problem.stores)
            )
            lines.append(f"static INLINE Index result(int n) {{ return {places}0; }}")
        return lines + (self._copying(digits, count) if digits else [])

    def _copying(self, digits: Sequence[Digit], count: int) -> list[str]:
        return [
            printing.constants(
                "static constexpr int", UNROLLED=min(ceil_div(count, self._threads), _MOST_UNROLLED_COPIES)
            ),
            printing.offset_function("in_memory", [(own.extent, own.stride) for own in digits], "Index"),
            printing.offset_function("in_shared", [(own.extent, own.shared_stride) for own in digits]),
            self._is_inside([own.extent for own in digits], [own.mode for own in digits]),
        ]

    def _sums(self) -> list[str]:
        """In shared memory the kept modes are fastest, and the modes are in the problem's order."""
        problem, box = self._problem, self._box
        sides = [box[mode] for mode in problem.kept]
        return [
            printing.constants(
                "static constexpr Index", KEPT=math.prod(sides), PART_STRIDE=problem.size(problem.output)
            ),
            printing.offset_function("among_sums", [(box[mode], math.prod(box[:mode])) for mode in problem.lane_order]),
            printing.offset_function("in_memory", [(box[m], problem.output.strides[m]) for m in problem.kept], "Index"),
            self._is_inside(sides, problem.kept),
        ]
