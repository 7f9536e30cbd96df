"""How a stage's arithmetic is shared among the threads of a block."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .... import caches
from ....core.problem import packed
from ....core.units import ceil_div
from ..common.boxes import Box, Digit, volume
from .values import Stage, Structure, Value

# So many of a thread's 255 registers may hold sums.
_SUM_REGISTERS = 72
_UNROLLED_PRODUCTS = 384
# The mode along which the last stage leaves partial results.
PART = -1


class Work(NamedTuple):
    """What a stage costs one warp for one item. An item is the share of a stage that one thread does at a time."""

    instructions: float
    pipe_clocks: float  # for how long the multiprocessor's arithmetic units are busy
    conversions: float
    elements: tuple[float, ...]  # how many each lane reads from each value, and then how many it writes
    registers: int


class Touch(NamedTuple):
    """How a warp accesses one value."""

    value: int
    lanes: tuple[tuple[int, tuple[int, ...]], ...]  # for each mode that varies: each lane's index
    own: tuple[Digit, ...]  # the digits that one thread steps through, which the compiler may join into vectors
    others: tuple[Digit, ...]  # the remaining digits, whose strides limit the vectors' alignment


def _lane_indices(digits: Sequence[Digit], numbers: Sequence[int]) -> tuple[tuple[int, tuple[int, ...]], ...]:
    indices, below, top = [], 1, max(numbers)
    for mode, extent, unit in digits:
        if below <= top and extent > 1:
            indices.append((mode, tuple([number // below % extent * unit for number in numbers])))
        below *= extent
    return tuple(indices)


class LaneStage(NamedTuple):
    """A stage on the ordinary arithmetic units."""

    stage: Stage
    item: tuple[Digit, ...]  # the digits that number the items
    sums: tuple[Digit, ...]  # those of the sums that one thread holds
    inner: tuple[Digit, ...]  # those of a sum's terms that are unrolled
    outer: tuple[Digit, ...]  # those of a sum's terms that stay a loop

    @property
    def reads(self) -> tuple[int, ...]:
        return self.stage.reads

    @property
    def items(self) -> int:
        return count(self.item)

    @property
    def parts(self) -> int:
        return count([digit for digit in self.item if digit.mode in self.stage.summed])

    @property
    def name(self) -> str:
        return f"{count(self.sums)} sums" + f" in {self.parts} parts" * (self.parts > 1)

    @property
    def result_item(self) -> list[Digit]:
        """The item's digits within the result, where a summed mode becomes PART."""
        digits, unit = [], 1
        for digit in self.item:
            digits.append(Digit(PART, digit.extent, unit) if digit.mode in self.stage.summed else digit)
            unit *= digit.extent if digit.mode in self.stage.summed else 1
        return digits

    @property
    def result_order(self) -> list[int]:
        return [digit.mode for digit in (*self.item, *self.sums) if digit.mode not in self.stage.summed]

    def work(self, structure: Structure) -> Work:
        sums, terms, values = count(self.sums), count(self.inner) * count(self.outer), structure.values
        loads = [count([d for d in self.sums if d.mode in values[v].modes]) for v in self.reads]
        products = sums * terms * structure.real_products
        widened = sum(n * terms for n, v in zip(loads, self.reads) if values[v].dtype != structure.problem.dtype)
        overhead = count(self.outer) * (len(self.outer) * 3 - 2) + 4 * len(self.item) + 8
        registers = structure.words * (sums + min(2 * sum(loads), 24))
        pipe = products * 32 / structure.target.lanes(structure.problem.dtype)
        return Work(products + widened + overhead, pipe, 0, (*(n * terms for n in loads), sums), registers)

    def arrangements(self, structure: Structure) -> list["LaneStage"]:
        """Variants of the stage in which neighbouring lanes follow the memory order of one value or another."""
        values = [structure.values[v] for v in (*self.reads, self.stage.result)]
        orders = [[m for value in (first, *values) for m in value.modes] for first in values if first.is_ordered]
        items = [tuple(sorted(self.item, key=lambda digit: order.index(digit.mode))) for order in orders]
        return [self._replace(item=item) for item in dict.fromkeys([*items, self.item])]

    def touches(self, box: Box) -> list[Touch]:
        lanes = range(min(32, self.items))
        reading = _lane_indices(self.item, lanes), self.sums + self.inner, self.item + self.outer
        writing = _lane_indices(self.result_item, lanes), self.sums, tuple(self.result_item)
        return [*(Touch(value, *reading) for value in self.reads), Touch(self.stage.result, *writing)]


class MatrixStage(NamedTuple):
    """A stage on the matrix units. Each group of modes acts as one index, with its fastest mode first."""

    stage: Stage
    reads: tuple[int, ...]  # the value with the rows, then the one with the columns
    factor: str
    rows: tuple[Digit, ...]
    columns: tuple[Digit, ...]
    terms: tuple[Digit, ...]
    batch: tuple[Digit, ...]
    row_tiles: int = 1
    column_tiles: int = 1
    parts: int = 1

    @property
    def lane_terms(self) -> int:
        return {"float64": 1, "tf32": 2, "int8": 8}.get(self.factor, 4)

    @property
    def warp_grid(self) -> tuple[int, int, int, int]:
        rows, columns = (
            ceil_div(count(self.rows), 16 * self.row_tiles),
            ceil_div(count(self.columns), 8 * self.column_tiles),
        )
        return rows, columns, self.parts, count(self.batch)

    @property
    def items(self) -> int:
        return 32 * math.prod(self.warp_grid)

    @property
    def steps(self) -> int:
        return ceil_div(count(self.terms), 4 * self.lane_terms * self.parts)

    @property
    def name(self) -> str:
        shape = f"{16 * self.row_tiles}x{8 * self.column_tiles} {self.factor} matrices"
        return shape + f" in {self.parts} parts" * (self.parts > 1)

    @property
    def result_order(self) -> list[int]:
        return [digit.mode for digit in (*self.columns, *self.rows, *self.batch)]

    def work(self, structure: Structure) -> Work:
        tiles, width, planes = self.row_tiles * self.column_tiles, self.lane_terms, 1 + (structure.real_products > 1)
        loads = [2 * self.row_tiles * width * self.steps, self.column_tiles * width * self.steps]
        products = tiles * self.steps * structure.real_products
        is_converted = [structure.values[v].itemsize != planes * 8 and width == 1 for v in self.reads]
        conversions: float = planes * sum(n for n, converted in zip(loads, is_converted) if converted)
        conversions += planes * 4 * tiles * any(is_converted) / 2
        addressing: float = (
            (2 * self.row_tiles + self.column_tiles) * 2 * (len(self.rows) + len(self.columns)) + 6 * tiles + 20
        )
        addressing += self.steps * 3 * (len(self.terms) - 1) + sum(loads) * (width > 1) / 2
        factor_words = 2 if width == 1 else 1
        registers = (
            planes * (factor_words * 4 * tiles + 4 * self.row_tiles + 2 * self.column_tiles) + 3 * self.row_tiles
        )
        pipe = products * 16 * 8 * 4 * width / structure.matrix_lanes(self.factor)
        return Work(2 * products + conversions + addressing, pipe, conversions, (*loads, 4 * tiles), registers)

    def arrangements(self, structure: Structure) -> list["MatrixStage"]:
        """Variants of the stage that take the terms in the memory order of one operand or the other."""
        orders = [structure.values[value].modes for value in self.reads]
        terms = [tuple(sorted(self.terms, key=lambda digit: order.index(digit.mode))) for order in orders]
        return [self._replace(terms=order) for order in dict.fromkeys(terms)]

    def touches(self, box: Box) -> list[Touch]:
        def spread(digits: Sequence[Digit], numbers: Sequence[int]) -> tuple[tuple[int, tuple[int, ...]], ...]:
            return _lane_indices(digits, [min(number, count(digits) - 1) for number in numbers])

        def split_first(digits: tuple[Digit, ...], width: int) -> tuple[tuple[Digit, ...], tuple[Digit, ...]]:
            if not digits or digits[0].extent % width:
                return (), digits
            return (Digit(digits[0].mode, width, 1),), (Digit(digits[0].mode, 2, width), *digits[1:])

        groups, quarters = [lane // 4 for lane in range(32)], [lane % 4 for lane in range(32)]
        terms = spread(self.terms, [quarter * self.lane_terms for quarter in quarters])
        own, rest = split_first(self.terms, self.lane_terms)
        pair, columns = split_first(self.columns, 2)
        results = spread(self.rows, groups) + spread(self.columns, [2 * quarter for quarter in quarters])
        return [
            Touch(self.reads[0], spread(self.rows, groups) + terms, own, rest + self.rows + self.batch),
            Touch(self.reads[1], spread(self.columns, groups) + terms, own, rest + self.columns + self.batch),
            Touch(self.stage.result, results, pair, columns + self.rows + self.batch),
        ]


Mapped = LaneStage | MatrixStage


def count(digits: Sequence[Digit]) -> int:
    return math.prod([digit.extent for digit in digits])


@caches.bounded(4096)
def largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, limit)), 0, -1) if number % divisor == 0)


def _fastest(value: Value, box: Box) -> int | None:
    return next((mode for mode in value.modes if box[mode] > 1), None) if value.is_ordered else None


def _register_tiles(structure: Structure, stage: Stage, box: Box) -> Iterator[dict[int, int]]:
    """Yield ever larger tiles of sums for one thread, growing the mode that saves the most reads of shared memory."""
    values = [structure.values[v] for v in (*stage.reads, stage.result)]
    weights = [volume(box, stage.summed)] * len(stage.reads) + [1]
    fastest = [_fastest(value, box) for value in values]
    # Slow modes come first and so win ties, because the lanes need the fast ones to read neighbouring addresses.
    place = packed(box, max(values, key=lambda value: volume(box, value.modes)).modes)
    held = {m: 1 for m in sorted(stage.modes - stage.summed, key=lambda m: -place.get(m, 2**30)) if box[m] > 1}
    sizes = [1] * len(values)

    def reads_per_sum(mode: int, factor: int) -> float:
        total = 0.0
        for value, weight, first, size in zip(values, weights, fastest, sizes):
            run = 1 if first is None else held.get(first, box[first]) * (factor if first == mode else 1)
            width = math.gcd(run * value.itemsize, 16)
            total += (
                weight * size * (factor if mode in value.modes else 1) * max(1, 0.18 * width) * value.itemsize / width
            )
        return total / (sizes[-1] * factor)

    while True:
        yield dict(held)
        room, before = _SUM_REGISTERS // (structure.words * sizes[-1]), reads_per_sum(PART, 1)
        moves = [(m, f) for m in held for f in (2, 3, 5, 7, 11, 13) if f <= room and box[m] // held[m] % f == 0]
        if not moves:
            return
        mode, factor = min(moves, key=lambda move: math.log(reads_per_sum(*move) / before) / math.log(move[1]))
        held[mode] *= factor
        sizes = [size * factor if mode in value.modes else size for size, value in zip(sizes, values)]


def lane_stages(structure: Structure, stage: Stage, box: Box) -> Iterator[LaneStage]:
    values = sorted((structure.values[v] for v in (*stage.reads, stage.result)), key=lambda v: -volume(box, v.modes))
    widest = {_fastest(value, box): 16 // value.itemsize for value in values[::-1]}
    order = [m for m in dict.fromkeys(m for value in values for m in value.modes) if box[m] > 1]
    summed = [mode for mode in order if mode in stage.summed]

    def mapped(own: dict[int, int]) -> LaneStage:
        """`own` is how much of each mode one thread takes: a vector, repeated past the other lanes' vectors."""
        item, vectors, repeats = [], [], []
        for mode in order:
            vector, lanes = math.gcd(own[mode], widest.get(mode, 1)), box[mode] // own[mode]
            item.append(Digit(mode, lanes, vector))
            vectors.append(Digit(mode, vector, 1))
            repeats.append(Digit(mode, own[mode] // vector, vector * lanes))
        digits = [digit for digit in (*vectors, *repeats) if digit.extent > 1]
        sums = tuple(digit for digit in digits if digit.mode not in stage.summed)
        inner, outer, room = [], [], max(4, min(32, _UNROLLED_PRODUCTS // (count(sums) * structure.real_products)))
        for mode, extent, unit in (digit for digit in digits if digit.mode in stage.summed):
            unrolled = largest_divisor(extent, room)
            inner.append(Digit(mode, unrolled, unit))
            outer.append(Digit(mode, extent // unrolled, unit * unrolled))
            room //= unrolled
        item_digits, inner_digits, outer_digits = (tuple(d for d in ds if d.extent > 1) for ds in (item, inner, outer))
        return LaneStage(stage, item_digits, sums, inner_digits, outer_digits)

    for held in _register_tiles(structure, stage, box):
        items = math.prod([box[mode] // size for mode, size in held.items()])
        if items > 32 * 1024:
            continue
        shares = [{mode: box[mode] for mode in summed}]
        for threads in (128, 256) if stage is structure.last else ():
            share, room = dict(shares[0]), threads // items
            for mode in summed:
                lanes = largest_divisor(box[mode] // math.gcd(box[mode], widest.get(mode, 1)), room)
                share[mode] //= lanes
                room //= lanes
            shares += [share] if share not in shares else []
        yield from (mapped(held | share) for share in shares)


def matrix_stages(structure: Structure, stage: Stage, box: Box) -> Iterator[MatrixStage]:
    factor = structure.factor_type(stage)
    if factor is None or volume(box, stage.summed) < 3:
        return
    for reads in (stage.reads, stage.reads[::-1]):
        a, b = (structure.values[value].modes for value in reads)
        batch = [mode for mode in stage.modes - stage.summed if (mode in a) == (mode in b)]
        groups = [m for m in a if m not in b], [m for m in b if m not in a], [m for m in a if m in stage.summed], batch
        rows, columns, terms, stack = (tuple(Digit(m, box[m], 1) for m in group if box[m] > 1) for group in groups)
        if count(rows) < 6 or count(columns) < 3:
            continue
        for row_tiles in range(1, min(4, ceil_div(count(rows), 16)) + 1):
            for column_tiles in range(1, min(6, ceil_div(count(columns), 8)) + 1):
                words = (2 if factor == "float64" else 1) * (2 if structure.real_products > 1 else 1)
                if row_tiles * column_tiles * 4 * words > _SUM_REGISTERS:
                    break
                whole = MatrixStage(stage, reads, factor, rows, columns, terms, stack, row_tiles, column_tiles)
                yield whole
                for threads in (128, 256) if stage is structure.last else ():
                    if (parts := min(threads // whole.items, whole.steps)) > 1:
                        yield whole._replace(parts=parts)
