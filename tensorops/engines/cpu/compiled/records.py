"""Steps as the words that native/loops/loops.h describes."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from .... import native
from ....core.problem import Scaling
from ....core.units import round_up
from . import types
from .sides import OUT, A, B, Sides, volume
from .terms import walking_order
from .types import NONE
from .way import COPY, DOTS, LANES, LINE_BYTES, TILES, Way

_RECORD_VERSION = 2
_VECTORS, _COLUMNS, _OUTER, _TERMS = range(4)
# Conversions take 16 elements at a time, and scaling takes a vector.
_BUFFER_ELEMENTS = 64
# A slab takes 192 KiB with AVX2 and twice that with AVX-512, whose processors have larger second-level caches.
_SLAB_VECTORS, _MOST_PANELS = 6144, 32


class Place(NamedTuple):
    base: int  # one of the call's addresses, or NONE for the thread's scratch
    offset_bytes: int = 0
    block_stride_bytes: int = 0
    holds_parts: bool = False  # of a sum over the blocks, one for each job


def _roles(sides: Sides, way: Way) -> dict[int, int]:
    """Each mode's table, in the order in which the tables list them."""
    vectors = {COPY: way.run, TILES: sides.rows, LANES: sides.batch, DOTS: sides.summed}[way.loop]
    if way.loop == LANES and volume(way.box, vectors) < 4 * sides.lanes:
        vectors = sides.problem.kept
    roles = dict.fromkeys(way.run, _VECTORS)
    for mode in sides.ordered(range(len(way.box)), sides.largest_first):
        is_column = way.loop == TILES and mode in sides.columns
        own = _VECTORS if mode in vectors else _TERMS if mode in sides.summed else _COLUMNS if is_column else _OUTER
        roles.setdefault(mode, own)
    if way.loop == DOTS:  # The larger input's vectors are used again at once.
        leader = sides.modes[A if sides.nbytes[A] >= sides.nbytes[B] else B]
        return dict(sorted(roles.items(), key=lambda entry: entry[1] == _OUTER and entry[0] in leader))
    return roles


def step_words(sides: Sides, way: Way, places: Sequence[Place], scratch_bytes: int = 0) -> tuple[list[int], int]:
    """`places` are a's, b's and out's. The buffers start after `scratch_bytes`, and their end is returned too."""
    problem, lane_type = sides.problem, sides.lane_type
    buffers = [way.buffer_strides(sides, t) if way.staged[t] else ({}, 0) for t in (A, B, OUT)]
    if way.loop == COPY and way.staged[A]:  # The two share one buffer, so a is repeated along modes that it lacks.
        buffers[A] = buffers[OUT]

    def reserved(nbytes: int) -> int:
        nonlocal scratch_bytes
        start, scratch_bytes = scratch_bytes, scratch_bytes + round_up(nbytes, LINE_BYTES)
        return start

    roles = _roles(sides, way)
    position = {mode: n for n, mode in enumerate(roles)}
    tensors: list[list[int | None]] = []
    for t, (tensor, (_, elements)) in enumerate(zip(sides.tensors, buffers)):
        elements, converts = round_up(elements, _BUFFER_ELEMENTS), way.staged[t] and sides.converts[t]
        widen = (
            types.conversion(tensor.dtype, lane_type) if converts and (t != OUT or problem.scaling.reads_out) else NONE
        )
        narrow = types.conversion(lane_type, tensor.dtype) if converts and t == OUT else NONE
        raw = reserved(elements * tensor.itemsize * converts)
        ready = tensors[A][-1] if way.loop == COPY and t == OUT else reserved(elements * sides.itemsize)
        own_modes = sum([1 << position[mode] for mode in sides.modes[t]])
        tensors.append([*places[t][:3], tensor.itemsize, sides.far[t], own_modes, elements, widen, narrow, raw, ready])
    former = reserved(round_up(buffers[OUT][1], _BUFFER_ELEMENTS) * sides.itemsize * (problem.scaling == Scaling.BETA))

    height, width = volume(way.box, sides.rows), volume(way.box, sides.columns)
    columns_are_inner = height > 2 * width or (not way.staged[A] and width <= 48)
    streams_a = sides.far[A] and not way.staged[A] and not way.has_panels
    depth = volume(way.box, sides.summed)
    slab_vectors = 3 * min(max(1, _SLAB_VECTORS // (3 * depth)), _MOST_PANELS) * way.has_panels
    panels = reserved(slab_vectors * depth * way.vector_bytes)
    words = [way.loop, way.vector_bytes, types.arithmetic(problem), sides.itemsize, problem.scaling]
    words += [sides.tensors[A].conj, sides.tensors[B].conj, sum(1 << t for t in way.vector_tensors(sides))]
    words += [
        columns_are_inner,
        streams_a,
        panels,
        slab_vectors,
        way.parts,
        sides.nbytes[OUT],
        places[OUT].holds_parts,
        former,
        len(way.box),
    ]
    words += [word for tensor in tensors for word in tensor]
    for (mode, role), walked in zip(roles.items(), walking_order(sides)):
        words += [sides.extents[mode], way.box[mode], role, position[walked]]
        words += [tensor.strides[mode] * tensor.itemsize for tensor in sides.tensors]
        words += [strides.get(mode, 0) for strides, _ in buffers]
    return words, scratch_bytes  # type: ignore[return-value]


def program_bytes(
    steps: Sequence[Sequence[int]], scratch_bytes: int, blocks: int = 0, blocks_per_job: int = 1
) -> bytes:
    """With `blocks`, the steps of a whole block are followed by those of the last one."""
    if getattr(native.cpu_loops, "RECORD_VERSION", None) != _RECORD_VERSION:
        raise ImportError("the compiled loops were built from other source files; install tensorops again")
    words = [
        blocks,
        blocks_per_job,
        len(steps) // 2 if blocks else 1,
        scratch_bytes,
        *(word for step in steps for word in step),
    ]
    return struct.pack(f"{len(words)}q", *words)
