"""The search for tiles, orders and loaders."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....core import dtypes
from ....core.problem import Problem
from ....core.target import Target
from ....core.units import ceil_div, round_up
from ...costs import predict
from . import moves
from .layout import MOST_SLOTS, SPARING_BYTES, TileLayout
from .moves import Indices, Loader, Move
from .pricing import terms_of
from .product import Method, Order, Product, Side, ordered, orders, pairs_pieces, volume
from .source import Config

# The most real columns that a warpgroup's registers hold, for 64 rows.
MOST_COLUMNS = {Method.AS_HALVES: 256, Method.AS_PIECES: 128, Method.AS_DOUBLES: 128}
# Real terms in a step, the usual number first.
_DEPTHS = {Method.AS_HALVES: (64, 32, 16), Method.AS_PIECES: (32, 16), Method.AS_DOUBLES: (16, 24, 32, 8)}
_RESERVED_SHARED_BYTES = 1024
_ENOUGH_SLOTS = 3
_LEAST_STEPS_IN_A_SPLIT = 4
_ARRANGEMENTS_SEARCHED = 3


class Arrangement(NamedTuple):
    product: Product
    batch: Order
    rows: Order
    columns: Order
    terms: Order
    onward: Order  # the columns of a second product, if there is one


class Shape(NamedTuple):
    groups: int
    row_blocks: int
    columns: int  # in elements
    terms: int
    onward: int


class Priced(NamedTuple):
    seconds: float
    config: Config


def _arrangements(problem: Problem, product: Product) -> Iterator[Arrangement]:
    output, onward = problem.output, product.onward
    for sides in [product.sides] if onward else (product.sides, product.sides[::-1]):
        left, right = (problem.inputs[side.inputs[0]] for side in sides)
        # The other tensor with the column modes: the second product's operand if there is one, else the result.
        taker = problem.inputs[onward.inputs[0]] if onward else output
        batch = ordered(problem, product.batch, max([left, right, taker, output], key=problem.size))
        for indices in itertools.product(
            orders(problem, sides[0].modes, left, output),
            orders(problem, sides[1].modes, right, taker),
            orders(problem, product.summed, left, right),
            orders(problem, onward.modes, taker, output) if onward else [()],
        ):
            yield Arrangement(product._replace(sides=sides), batch, *indices)


def _widths(columns: int, most: int, units: Sequence[int]) -> list[int]:
    """The widths of tiles that share out the columns evenly."""
    even = (ceil_div(columns, ceil_div(columns, cap)) for cap in (most, most // 2))
    return list(dict.fromkeys(round_up(width, unit) for width in even for unit in units))


def _shapes(problem: Problem, arrangement: Arrangement) -> Iterator[Shape]:
    """The shapes of tile to try, the usual one first."""
    method, parts = arrangement.product.method, 1 + dtypes.is_complex(problem.dtype)
    rows = volume(arrangement.rows)
    columns, terms, onward = (volume(order) * parts for order in arrangement[3:])
    usual = _DEPTHS[method][0]
    snug = min(_DEPTHS[method], key=lambda depth: ceil_div(terms, depth) * (depth + usual / 8))
    # Lines of 16-bit numbers fill the widest swizzle at multiples of 64.
    units = (8,) if method == Method.AS_DOUBLES else (16, 64) if arrangement.onward else (16, 8, 64)
    for groups, row_blocks in ((2, 1), (2, 2), (1, 1), (1, 2)):
        most = MOST_COLUMNS[method] // row_blocks
        pairs = [(width, 0) for width in _widths(columns, most, units)]
        if arrangement.onward:  # The first product is never cut, and its sums leave the second fewer registers.
            seconds = dict.fromkeys(_widths(onward, most, units) + _widths(onward, most // 2, units))
            pairs = list(itertools.product(dict.fromkeys(round_up(columns, unit) for unit in units), seconds))
        for (width, second), depth in itertools.product(pairs, dict.fromkeys((snug, usual))):
            if max(width, second) <= most and (groups * row_blocks == 1 or rows > 32 * groups * row_blocks):
                yield Shape(groups, row_blocks, width // parts, depth // parts, second // parts)


def _layouts(problem: Problem, arrangement: Arrangement, shape: Shape) -> Iterator[TileLayout]:
    product, batch, rows, columns, terms, onward = arrangement

    def loads(side: Side, own: Order, summed: Order, size: int) -> list[Move]:
        indices = Indices(batch, own, summed)
        return moves.loads(problem, product.method, side.inputs, indices, size, shape.terms, own is rows)

    lefts = loads(product.sides[0], rows, terms, 64 * shape.groups * shape.row_blocks)
    rights = loads(product.sides[1], columns, terms, shape.columns)
    if pairs_pieces(problem, product):
        rights = list(map(moves.unswizzled, rights))
    onwards: Sequence[Move | None] = loads(product.onward, onward, columns, shape.onward) if product.onward else [None]
    written = Indices(batch, rows, onward or columns)
    result = moves.store(problem, product.factors, written, shape.onward or shape.columns)
    for left, right, last in itertools.product(lefts, rights, onwards):
        layout = TileLayout(problem, product, shape.groups, shape.row_blocks, left, right, result, last)
        if layout.registers:
            yield layout


def _slots(layout: TileLayout, target: Target) -> int:
    def fitting(shared_bytes: int) -> int:
        room = min(shared_bytes, target.shared_bytes) // layout.blocks_per_processor - _RESERVED_SHARED_BYTES
        return min(MOST_SLOTS, (room - layout.shared_bytes(0)) // layout.slot_bytes)

    is_in_bulk = {move.way for move in layout.loads} <= {Loader.PACKED, Loader.MAPPED}
    sparing = (slots for slots in map(fitting, () if is_in_bulk else SPARING_BYTES) if slots >= _ENOUGH_SLOTS)
    return next(sparing, fitting(target.shared_bytes))


def _priced(layout: TileLayout, target: Target, variant: int) -> list[Priced]:
    slots = _slots(layout, target)
    blocks, steps = target.processors * layout.blocks_per_processor, layout.counts[3]
    if slots < 2 or layout.tiles * steps >= 2**30:
        return []
    # Splits fill the last round of blocks. None may be left without a step.
    wanted = (min(rounds * blocks // layout.tiles, steps // _LEAST_STEPS_IN_A_SPLIT) for rounds in (1, 2, 4))
    splits = dict.fromkeys([1, *(ceil_div(steps, ceil_div(steps, n)) for n in wanted if n > 1 and not layout.onward)])
    configs = (Config(layout, slots, count, min(blocks, layout.tiles * count), variant) for count in splits)
    return [Priced(predict("warpgroup", terms_of(config, target)), config) for config in configs]


def search(problem: Problem, product: Product, target: Target) -> list[Priced]:
    """Every config for the most promising arrangements, quickest first."""

    def priced(variant: int, arrangement: Arrangement, shape: Shape) -> list[Priced]:
        return [entry for layout in _layouts(problem, arrangement, shape) for entry in _priced(layout, target, variant)]

    def rough_seconds(numbered: tuple[int, Arrangement]) -> float:
        fitting = filter(None, (priced(*numbered, shape) for shape in _shapes(problem, numbered[1])))
        return min((entry.seconds for entry in next(fitting, [])), default=float("inf"))

    best = sorted(enumerate(_arrangements(problem, product)), key=rough_seconds)[:_ARRANGEMENTS_SEARCHED]
    found = (entry for n, one in best for shape in _shapes(problem, one) for entry in priced(n, one, shape))
    return sorted(found, key=lambda entry: entry.seconds)
