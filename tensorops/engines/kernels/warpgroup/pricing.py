"""The terms of the cost model for a config."""

import math
from collections import defaultdict
from typing import NamedTuple

from .... import caches
from ....core import dtypes
from ....core.problem import Access
from ....core.target import Target
from ....core.units import ceil_div
from ...costs import Terms
from .layout import SPARING_BYTES
from .moves import LINE_BYTES, Loader, Move
from .product import SECTOR_BYTES, Method, Order, steps
from .source import BAND, Config

_CACHE_BYTES_PER_CLOCK, _MEMORY_LATENCY_CLOCKS = 48, 1000


def rate_of(method: Method, target: Target) -> float:
    """Real multiply-adds that one processor's matrix units do in a clock."""
    return target.matrix_lanes("float64" if method == Method.AS_DOUBLES else "bfloat16")


class Traffic(NamedTuple):
    """The accesses to memory that moving one tile takes."""

    requests: float  # that warps make
    lines: float  # the cache lines that the requests touch
    sectors: float  # in bytes
    shortness: float  # a measure of how short its runs in memory are
    wasted: float  # the bytes of its sectors that other tiles use


def _stretch(tensor: Access, *parts: tuple[Order, int]) -> tuple[int, int]:
    """The bytes that so many values of each index cover, and how many of those bytes lie side by side."""
    covered = []
    for order, count in parts:
        for extent, stride in steps(tensor, order):
            covered += [(abs(stride), min(extent, count))] * bool(stride)
            count = ceil_div(count, extent)
    run = 1
    for stride, extent in sorted(covered):
        run *= extent if stride == run else 1
    return math.prod(extent for _, extent in covered) * tensor.itemsize, run * tensor.itemsize


@caches.bounded(4096)
def _traffic(move: Move) -> Traffic:
    requests = lines = sectors = shortness = wasted = 0.0
    down = move.indices.own if move.terms_first else move.indices.terms
    for tensor in move.tensors:
        count = move.runs_per_thread * move.threads / 32 * move.run / move.span(tensor)
        nbytes, run = _stretch(tensor, (move.along, move.across * move.run), (down, 32 // move.across))
        requests, lines = requests + count, lines + count * min(32, nbytes / min(run, LINE_BYTES))
        nbytes, run = _stretch(tensor, (move.along, move.length), (down, move.lines))
        is_ragged = move.span(tensor) * tensor.itemsize < 16 and run > SECTOR_BYTES
        sectors += nbytes / run * (max(run, SECTOR_BYTES) + is_ragged * SECTOR_BYTES / 2)
        shortness += nbytes * min(4, SECTOR_BYTES / run)
        wasted += nbytes * max(0, SECTOR_BYTES / run - 1)
    return Traffic(requests, lines, sectors, shortness, wasted)


def _split_share(result: Move) -> float:
    """The share of the result in sectors that a strip fills only in part. Memory must read such a sector first."""
    output, (_, rows, columns) = result.tensors[0], result.indices
    _, run_bytes = _stretch(output, (rows, result.own), (columns, result.terms))
    starts = (stride * output.itemsize for stride in output.strides if abs(stride) * output.itemsize >= run_bytes)
    return min(1, (SECTOR_BYTES - math.gcd(SECTOR_BYTES, run_bytes, *starts)) / run_bytes)


def terms_of(config: Config, target: Target) -> Terms:
    layout = config.layout
    problem, left, right, result = layout.problem, layout.left, layout.right, layout.result
    method, parts, (batch, down, across, all_steps) = layout.product.method, layout.parts, layout.counts
    word, clock, byte = method.word, 1 / target.clock_hz, 1 / target.bytes_per_second
    terms: Terms = defaultdict(float, {"serial.launch": 4e-6})
    # The busiest processor decides.
    tiles = ceil_div(layout.tiles * config.splits, target.processors)
    per_step, per_tile = tiles * ceil_div(all_steps, config.splits) * clock, tiles * clock
    alone = 1 / min(tiles, layout.blocks_per_processor)
    rows, depth = left.own, left.terms * parts
    # Each operand, with the steps that load it, and the tiles that take each of its own.
    loads, columns, result_tiles = [(left, per_step, across), (right, per_step, down)], per_step * right.own, 1
    if onward := layout.onward:
        _, result_tiles, later_steps = onward.counts
        loads.append((onward, per_tile * result_tiles * later_steps, down))
        columns += per_tile * result_tiles * onward.own * right.own / right.terms
        per_step += loads[-1][1]

    products = columns * parts * rows * depth * layout.pieces * (layout.pieces + 1) / 2 / rate_of(method, target)
    terms[f"pipe.{word}"] = products
    terms[f"pipe.{word}_rows"] = per_step * rows * depth / 32
    terms[f"pipe.{word}_columns"] = products * 0.05 / layout.row_blocks
    terms[f"pipe.{word}_steps"] = per_step * 60 * alone
    terms[f"pipe.{word}_one_group"] = products * 0.1 * (layout.groups == 1) * alone
    terms["pipe.two_slots"] = products * 0.2 * (config.slots == 2)
    terms["pipe.tiles"] = per_tile * result_tiles * 400 * alone
    starves_cache = layout.shared_bytes(config.slots) * layout.blocks_per_processor > max(SPARING_BYTES)
    terms["chain.slots"] = per_step * _MEMORY_LATENCY_CLOCKS / min(config.slots - 1, 4) * alone

    for move, per_load, other_tiles in loads:
        requests, lines, sectors, shortness, wasted = _traffic(move)
        nbytes = sum(problem.size(tensor) * tensor.itemsize for tensor in move.tensors)
        slots, way = math.prod(move.counts), move.way.name.lower()
        if move.way == Loader.PACKED:
            terms["serial.pack"] += 2e-6
            terms["serial.pack_reads"] += nbytes * byte
            nbytes, sectors = slots * layout.tile_bytes(move), layout.tile_bytes(move)
            terms["serial.pack_writes"] += nbytes * byte
            terms["serial.pack_lines"] += slots * lines * 0.3 / target.clocks_per_second
            terms["serial.pack_short_reads"] += slots * shortness * 0.3 * byte
        else:
            terms["memory.short_reads"] += slots * shortness * 0.5 * byte
            terms["cache.wasted_reads"] += per_load * wasted / _CACHE_BYTES_PER_CLOCK
        if move.way == Loader.MAPPED:
            terms["serial.map"] += 1e-6
            terms["load.boxes"] += per_load * move.lines * max(1, move.length * 2 / move.swizzle)
        elif move.way != Loader.PACKED:
            digits = sum(len(steps(tensor, move.indices.terms)) - 1 for tensor in move.tensors)
            terms[f"load.{way}_requests"] += per_load * requests * 4
            terms[f"load.{way}_lines"] += per_load * lines
            terms["load.starved_lines"] += per_load * lines * starves_cache
            terms["load.digits"] += per_load * digits * 20 * (1 if move.terms_first else move.runs_per_thread) * alone
            terms[f"pipe.{way}_{word}"] += per_load * requests
        if move.way == Loader.GATHERED:
            terms["load.latency"] = per_load * _MEMORY_LATENCY_CLOCKS * alone
            terms[f"load.converting_{word}"] += per_load * move.own * move.terms * parts**2 / 16 * alone
        terms["cache.reads"] += per_load * sectors / _CACHE_BYTES_PER_CLOCK
        terms["memory.reads"] += nbytes * byte
        # The tiles that run together share what they read. What the cache cannot keep, later tiles read again.
        together = BAND if move is not left else max(1, target.processors // min(BAND, down))
        if nbytes / batch > target.cache_bytes / 4:
            terms["memory.reads_again"] += nbytes * (ceil_div(other_tiles, together) - 1) * byte

    written = sum(problem.size(t) * t.itemsize for t in (*result.tensors, *result.tensors[: problem.scaling.reads_out]))
    if config.splits > 1:
        sums = config.splits * problem.volume(problem.kept) * dtypes.ITEMSIZE[problem.dtype]
        terms["serial.splits"] = 2e-6 + config.splits * 4e-8
        terms["serial.split_sums"] = (2 * sums + written) * byte
        return terms
    requests, lines, sectors, shortness, wasted = _traffic(result)
    strips = rows / result.own * result_tiles * ceil_div(layout.loads[-1].own, result.terms)
    terms["memory.writes"] = written * byte
    terms["memory.short_writes"] = layout.tiles * strips * shortness * byte * 0.5
    terms["memory.split_writes"] = written * byte * 4 * _split_share(result)
    terms["cache.writes"] = per_tile * strips * sectors / _CACHE_BYTES_PER_CLOCK
    terms["cache.wasted_writes"] = layout.tiles * strips * wasted * byte
    terms[f"pipe.stores_{layout.groups}"] = per_tile * strips * sectors / 64
    terms["pipe.store_requests"] = per_tile * strips * requests * 4
    terms["pipe.store_lines"] = per_tile * strips * lines
    terms["pipe.factors"] = per_tile * strips * result.threads / 256 * 300 * bool(layout.product.factors)
    return terms
