"""The text of an indexed kernel: how its tensors are addressed, and its unrolled terms."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from .... import caches
from ....core import dtypes
from ....core.indexed.nest import Unrolling
from ....core.problem import Access, Problem
from ....core.units import ceil_div
from ..common.printing import C_TYPES, constants, digit, header, prelude, struct
from .config import MOST_LOADED_WORDS, MOST_SUM_WORDS, PART_ELEMENTS, THREADS, Config, Side

# A statement nests a bracket for each of its terms.
_MOST_TERMS_IN_A_BLOCK = 96

# A term's factors: for each input, the name of the value that it is read into.
Factors = tuple[str, ...]


def _sum_of(terms: Sequence[Factors], start: str | None) -> str:
    """Write the sum of products, plus `start`. The input with the fewest values is taken out of the terms first."""
    if len(terms[0]) == 1:
        for (factor,) in terms:
            start = f"{factor}(u, n)" if start is None else f"add({factor}(u, n), {start})"
        return str(start)
    place = min(range(len(terms[0])), key=lambda place: len({term[place] for term in terms}))
    groups = defaultdict(list)
    for term in terms:
        groups[term[place]].append(term[:place] + term[place + 1 :])
    for factor, rests in groups.items():
        product = f"{factor}(u, n), {_sum_of(rests, None)}"
        start = f"mul({product})" if start is None else f"mad({product}, {start})"
    return str(start)


class _Printer:
    def __init__(self, config: Config) -> None:
        self._config, self._nest = config, config.nest
        self._sides = (*config.inputs, *config.indices, config.output)
        self._arguments = {stride: f"arguments.strides[{n}]" for n, stride in enumerate(config.free_strides)}
        self._unrolling = Unrolling(config.nest.unrolled, config.extents, dict(config.output.strides), config.known)
        self._words = ceil_div(dtypes.ITEMSIZE[config.dtype], 4)
        self._elements = config.share.repeats * config.share.width
        self._fetches: dict[str, tuple[int, str]] = {}  # for each value: its input, and the call that reads it

    def _stride(self, number: int, mode: int) -> str:
        return self._arguments.get((number, mode)) or str(dict(self._sides[number].strides)[mode])

    def _varies_with(self, side: Side, modes: Iterable[int | None]) -> bool:
        picking = dict(self._config.gathers)
        return not set(modes).isdisjoint(own for mode, _ in side.strides for own in picking.get(mode, (mode,)))

    def _side(self, name: str, number: int) -> str:
        side = self._sides[number]
        modes = [mode for mode, _ in side.strides if mode not in self._unrolling.modes]
        offset = " + ".join(f"(Index)at.modes[{mode}] * {self._stride(number, mode)}" for mode in modes) or "0"
        has_lane = self._varies_with(side, [self._nest.lane])
        lines = [
            f"using Type = {C_TYPES[side.dtype]};",
            constants("static constexpr unsigned", TENSOR=number, BUNDLE=side.bundle),
            constants("static constexpr bool", HAS_LANE=has_lane, IS_CONJUGATED=side.conj),
            f"static INLINE Index offset(const Arguments& arguments, const At& at) {{ return {offset}; }}",
        ]
        return struct(name, lines)

    def _digits(self, number: str, modes: Sequence[int]) -> list[str]:
        places = self._config.digits
        lines = [f"at.modes[{mode}] = arguments.digits[{places.index(mode)}].take({number});" for mode in modes[:0:-1]]
        return lines + [f"at.modes[{mode}] = {number};" for mode in modes[:1]]

    def _lookups(self, are_on_lanes: bool) -> list[str]:
        return [
            f"at.modes[{picked}] = arguments.positions(Index{n}::TENSOR)[Index{n}::offset(arguments, at)];"
            for n, (picked, modes) in enumerate(self._config.gathers)
            if (self._nest.lane in modes) == are_on_lanes
        ]

    def places(self) -> str:
        """Print the tensors, and the functions that give the modes their values."""
        config, nest, unrolling = self._config, self._nest, self._unrolling
        names = [f"Input{n}" for n in range(len(config.inputs))] + [f"Index{n}" for n in range(len(config.indices))]
        text = "".join(self._side(name, number) for number, name in enumerate([*names, "Output"]))
        entry = self._digits("outer", nest.ordered) + self._digits("inner", nest.inner) + self._lookups(False)
        for name, parameters, lines in (
            ("row", "unsigned row", self._digits("row", nest.rows)),
            ("segment", "unsigned segment", self._digits("segment", nest.key)),
            ("entry", "unsigned outer, unsigned inner", entry),
            ("lane", "unsigned lane", ["at.modes[LANE] = lane;", *self._lookups(True)]),
        ):
            body = "".join(f"    {line}\n" for line in lines)
            text += f"INLINE void place_{name}(const Arguments& arguments, At& at, {parameters}) {{\n{body}}}\n"
        steps = [
            f"(Index)({digit('slot', unrolling.slot_extents[::-1], place)}) * {self._stride(len(names), mode)}"
            for place, mode in enumerate(unrolling.slot_modes[::-1])
        ]
        offset = " + ".join(steps) or "0"
        text += f"INLINE Index slot_offset(const Arguments& arguments, unsigned slot) {{ return {offset}; }}\n"
        return text + f"INLINE void stage_inputs(const Arguments& arguments) {{\n{''.join(self._staging())}}}\n"

    def _staging(self) -> Iterator[str]:
        for number, side in enumerate(self._config.inputs):
            if side.staged_at is not None:
                modes = [mode for mode in self._unrolling.modes[::-1] if mode in dict(side.strides)]
                extents = [self._config.extents[mode] for mode in modes]
                steps = [f"(Index)({digit('i', extents, n)}) * {self._stride(number, m)}" for n, m in enumerate(modes)]
                yield f"    for (unsigned i = threadIdx.x; i < {math.prod(extents)}; i += THREADS)\n"
                yield f"        stage<Input{number}>(arguments, {side.staged_at} + i, {' + '.join(steps)});\n"
        yield "    __syncthreads();\n" * bool(self._config.staged_elements)

    def _factor(self, number: int, term: Sequence[int]) -> str:
        strides = dict(self._sides[number].strides)
        own = [(mode, value) for mode, value in zip(self._unrolling.modes, term) if mode in strides]
        name = f"in{number}" + "".join(f"_{value}" for _, value in own)
        if (place := self._sides[number].staged_at) is not None:
            extents = [self._config.extents[mode] for mode, _ in own]
            place += sum(value * math.prod(extents[n + 1 :]) for n, (_, value) in enumerate(own))
            self._fetches[name] = number, f"fetch_staged<{place}>(batch)"
        elif name not in self._fetches:
            place = sum(value * (strides[mode] or 0) for mode, value in own)
            more = " + ".join(f"{value} * {self._stride(number, mode)}" for mode, value in own if strides[mode] is None)
            self._fetches[name] = number, f"fetch<Input{number}, {place}>(arguments, batch{f', {more}' * bool(more)})"
        return name

    def _loaded_words(self, number: int) -> int:
        """Count a value's registers, if a block reads it first. What all entries share is read at its use."""
        side, nest = self._sides[number], self._nest
        if self._varies_with(side, [nest.lane]):
            return self._words * self._elements * self._config.share.batch
        return self._words * self._config.share.batch * self._varies_with(side, nest.walked)

    def _blocks(self, terms: list[tuple[int, Factors]]) -> Iterator[list[tuple[int, Factors]]]:
        """Cut a pass into blocks whose values fit the registers, along the input that has the most."""
        words = [self._loaded_words(number) for number in range(len(self._config.inputs))]
        largest = max(range(len(words)), key=lambda n: words[n] * len({factors[n] for _, factors in terms}))
        block: list[tuple[int, Factors]] = []
        loaded: dict[str, int] = {}
        for slot, factors in sorted(terms, key=lambda term: list(map(int, term[1][largest].split("_")[1:]))):
            loaded.update(zip(factors, words))
            if block and (sum(loaded.values()) > MOST_LOADED_WORDS or len(block) == _MOST_TERMS_IN_A_BLOCK):
                yield block
                block, loaded = [], dict(zip(factors, words))
            block.append((slot, factors))
        yield block

    def _block(self, terms: Sequence[tuple[int, Factors]]) -> list[str]:
        by_slot = defaultdict(list)
        for slot, factors in terms:
            by_slot[slot].append(factors)
        unread = dict.fromkeys(name for _, factors in terms for name in factors)

        def read(names: Iterable[str]) -> list[str]:
            return [f"const auto {name} = {self._fetches[name][1]};" for name in names if unread.pop(name, 0) is None]

        lines = read([name for name in unread if self._loaded_words(self._fetches[name][0])])
        for slot, own in by_slot.items():
            lines += read(name for factors in own for name in factors)
            total = _sum_of(own, "sum")
            lines.append(f"add_terms<{slot}>(sums, batch, [&](unsigned u, unsigned n, Sum sum) {{ return {total}; }});")
        return ["{", *(f"    {line}" for line in lines), "}"]

    def passes(self) -> str:
        """Print the passes over the entries, each for as many slots as a thread can hold."""
        config, slots = self._config, self._unrolling.slots
        sum_words = self._words * (1 if config.sums_lanes else self._elements)
        count = ceil_div(len(slots), max(1, MOST_SUM_WORDS // sum_words))
        text, inputs = "", range(len(config.inputs))
        for number in range(count):
            first, end = len(slots) * number // count, len(slots) * (number + 1) // count
            terms = [
                (slot, tuple([self._factor(n, term) for n in inputs]))
                for slot, own in enumerate(slots[first:end])
                for term in own
            ]
            lines = [
                constants("static constexpr unsigned", FIRST_SLOT=first, SLOTS=end - first),
                "static INLINE void add_all(const Arguments& arguments, const Batch& batch, Sums<SLOTS>& sums) {",
                *(f"    {line}" for block in self._blocks(terms) for line in self._block(block)),
                "}",
            ]
            text += struct(f"Pass{number}", lines)
        return text + f"#define ALL_PASSES {', '.join(f'Pass{number}' for number in range(count))}\n"

    def constants(self) -> str:
        config, nest, share = self._config, self._nest, self._config.share
        order, spare_mode = len(config.inputs) + len(config.indices), len(config.extents)
        return (
            constants(THREADS=THREADS, RESIDENT=share.resident, PART_ELEMENTS=PART_ELEMENTS)
            + constants(LANES=share.lanes, WIDTH=share.width, REPEATS=share.repeats, BATCH=share.batch)
            + constants(ORDER=order, TENSORS=order + 3 * config.has_order + 2, MODES=spare_mode + 1)
            + constants(DIGITS=len(config.digits) + 1, STRIDES=len(self._arguments) + 1)
            + constants(LANE=spare_mode if nest.lane is None else nest.lane)
            + constants(SLOTS=math.prod(self._unrolling.slot_extents))
            + constants("constexpr bool", KEEPS=nest.keeps, SUMS_LANES=config.sums_lanes, SCATTERS=bool(nest.key))
            + constants("constexpr bool", HAS_ORDER=bool(nest.key or nest.ordered), HAS_INNER=bool(nest.inner))
            + constants("constexpr bool", HAS_ROWS=bool(nest.rows))
            + f"constexpr Scaling SCALING = (Scaling){int(config.scaling)};\n#define ADDS_PARTS {int(not nest.keeps)}\n"
        )


@caches.bounded(256)
def source_of(config: Config) -> str:
    printer, element = _Printer(config), Access((), config.dtype)
    start = prelude(Problem((), (element, element), element, config.dtype), config.has_wide_indices)
    start += printer.constants() + header("common/divisor") + header("indexed/values")
    return start + printer.places() + printer.passes() + header("indexed/walking")
