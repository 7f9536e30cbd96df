"""Steps as the words that native/loops/loops.h describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .... import native
from ....core.formulas import pack
from ....core.problem import Problem, Scaling
from ....core.units import round_up
from . import types
from .sides import OUT, A, B, Sides, volume
from .terms import walking_order
from .types import NONE
from .way import COPY, DOTS, LANES, LINE_BYTES, TILE_HEIGHT, TILES, Way, vector_tensors

_RECORD_VERSION = 9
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


class _Scratch:
    """Hands out the offsets of buffers in a thread's scratch."""

    def __init__(self, start_bytes: int) -> None:
        self.end_bytes = start_bytes

    def reserve(self, nbytes: int) -> int:
        start, self.end_bytes = self.end_bytes, self.end_bytes + round_up(nbytes, LINE_BYTES)
        return start


def _conversions(sides: Sides, way: Way, t: int) -> list[int | None]:
    """The conversion of a tensor on its way into its buffer, and that on its way out."""
    if not (way.staged[t] and sides.converts[t]):
        return [NONE, NONE]
    dtype, is_read = sides.tensors[t].dtype, t != OUT or sides.problem.scaling.reads_out
    widen = types.conversion(dtype, sides.lane_type) if is_read else NONE
    return [widen, types.conversion(sides.lane_type, dtype) if t == OUT else NONE]


def _tile_words(sides: Sides, way: Way, scratch: _Scratch) -> list[int]:
    height, width, depth = (volume(way.box, group) for group in (sides.rows, sides.columns, sides.summed))
    columns_are_inner = height > 2 * width or (not way.staged[A] and width <= 48)
    streams_a = sides.far[A] and not way.staged[A] and not way.has_panels
    panels = min(max(1, _SLAB_VECTORS // (TILE_HEIGHT * depth)), _MOST_PANELS) if way.has_panels else 0
    slab_vectors = TILE_HEIGHT * panels
    return [columns_are_inner, streams_a, scratch.reserve(slab_vectors * depth * way.vector_bytes), slab_vectors]


class StepRecord:
    """A way as words. They hold for any extents and strides, as long as each tensor has the same modes.

    The buffers start after `scratch_bytes` of a thread's scratch, and end at `self.end_bytes`.
    """

    def __init__(self, sides: Sides, way: Way, scratch_bytes: int = 0) -> None:
        problem, scratch, roles = sides.problem, _Scratch(scratch_bytes), _roles(sides, way)
        position = {mode: n for n, mode in enumerate(roles)}
        buffers = [way.buffer_strides(sides, t) if way.staged[t] else ({}, 0) for t in (A, B, OUT)]
        if way.loop == COPY and way.staged[A]:  # The two share one buffer, so a is repeated along modes that it lacks.
            buffers[A] = buffers[OUT]
        elements = [round_up(count, _BUFFER_ELEMENTS) for _, count in buffers]
        ready = [scratch.reserve(elements[t] * sides.itemsize) for t in (A, B)]
        ready.append(ready[A] if way.loop == COPY else scratch.reserve(elements[OUT] * sides.itemsize))
        self._former = scratch.reserve(elements[OUT] * sides.itemsize if problem.scaling == Scaling.BETA else 0)

        self._head: list[Any] = [way.loop, way.vector_bytes, types.arithmetic(problem), sides.itemsize, problem.scaling]
        self._head += [sides.tensors[A].conj, sides.tensors[B].conj, sides.has_b]
        self._head += [
            sum(1 << t for t in vector_tensors(sides, way.loop)),
            *_tile_words(sides, way, scratch),
            way.parts,
        ]
        self._tensors = []
        for t, tensor in enumerate(sides.tensors):
            raw = scratch.reserve(elements[t] * tensor.itemsize if sides.converts[t] else 0)
            modes = sum([1 << position[mode] for mode in sides.modes[t]])
            own = tensor.itemsize, sides.far[t], modes, elements[t], *_conversions(sides, way, t), raw, ready[t]
            self._tensors.append(own)
        self._modes = [
            (mode, (way.box[mode], role, position[walked]), [strides.get(mode, 0) for strides, _ in buffers])
            for (mode, role), walked in zip(roles.items(), walking_order(sides))
        ]
        self._sides, self.end_bytes = sides, scratch.end_bytes

    def words(self, problem: Problem, places: Sequence[Place], neutral: Place) -> list[int]:
        """`places` are those of the problem's tensors, and `neutral` that of a constant for a missing second input."""
        a, b, out = tensors = self._sides.arranged(problem.tensors, self._sides.tensors[B])
        places, results = self._sides.arranged(places, neutral), problem.volume(self._sides.problem.kept)
        words = [*self._head, results * out.itemsize, places[OUT].holds_parts, self._former, len(self._modes)]
        for place, own in zip(places, self._tensors):
            words += place.base, place.offset_bytes, place.block_stride_bytes, *own
        a_bytes, b_bytes, out_bytes = (tensor.itemsize for tensor in tensors)
        for mode, box, staged in self._modes:
            strides = a.strides[mode] * a_bytes, b.strides[mode] * b_bytes, out.strides[mode] * out_bytes
            words += problem.extents[mode], *box, *strides, *staged
        return words


def program_bytes(
    steps: Sequence[Sequence[int]],
    scratch_bytes: int,
    blocks: int = 0,
    blocks_per_job: int = 1,
    mapped: tuple[int, int] = (0, 0),
) -> bytes:
    """With `blocks`, the steps of a whole block are followed by those of the last one.

    `mapped` is the result's place among the addresses, and its bytes, if its pages are to be mapped first.
    """
    if getattr(native.cpu_loops, "RECORD_VERSION", None) != _RECORD_VERSION:
        raise ImportError("the compiled loops were built from other source files; install tensorops again")
    words = [
        blocks,
        blocks_per_job,
        len(steps) // 2 if blocks else 1,
        scratch_bytes,
        *mapped,
        *(word for step in steps for word in step),
    ]
    return pack(f"{len(words)}q", words)
