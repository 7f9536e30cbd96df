"""Steps with indexed axes on the CPU: on the loops in native/loops/indexed/, or with one operand in NumPy."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import native
from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.formulas import reciprocal
from ...core.indexed.expression import distinct
from ...core.indexed.nest import MOST_ENTRIES, IndexedProblem, Limits, Nest, Unrolling, modes_of, nest_of
from ...core.layout import Layout
from ...core.problem import Access
from ...core.units import ceil_div
from ..base import Compiled, Launch
from .compiled import types
from .compiled.launch import CompiledLaunch
from .compiled.records import program_bytes
from .prices import useful_threads

# As in native/loops/loops.h and native/loops/indexed/.
_INDEXED, _TYPES = -3, ("float32", "float64", "complex64", "complex128")
_MOST_INPUTS, _MOST_GATHERS, _MOST_DIGITS = 6, 4, 24
_LIMITS = Limits(tiny_extent=4, most_extent=256, most_terms=4096, most_slots=64, has_gathering_lanes=False)
_LONGEST_PIECE = 2048
_BYTES_PER_NANOSECOND, _NANOSECONDS_PER_TERM, _NANOSECONDS_PER_JOB = 32, 4, 60_000


def has_type(dtype: str) -> bool:
    return native.cpu_loops is not None and dtype in _TYPES


def has_room(inputs: int, gathers: int, modes: int) -> bool:
    """A mode may be a digit both of the entries and of the segments."""
    return inputs <= _MOST_INPUTS and gathers <= _MOST_GATHERS and 2 * modes <= _MOST_DIGITS


def _slots(problem: IndexedProblem, nest: Nest, inputs: Sequence[Access]) -> list[int]:
    if not nest.unrolled:
        return [0]
    unrolling = Unrolling(nest.unrolled, problem.extents, modes_of(problem.output), problem.known)
    strides = np.array([[int(own.strides[m]) * own.itemsize for own in inputs] for m in unrolling.modes], np.int64)
    out_strides = [int(problem.output.strides[mode]) * problem.output.itemsize for mode in unrolling.slot_modes]
    words = [len(unrolling.slots)]
    for place, terms in zip(np.ndindex(*unrolling.slot_extents), unrolling.slots):
        offsets = np.array(terms, np.int64).reshape(-1, len(strides)) @ strides
        words += [sum(n * stride for n, stride in zip(place, out_strides)), len(terms), *offsets.ravel().tolist()]
    return words


def _lie_in_line(problem: IndexedProblem, modes: Sequence[int]) -> bool:
    """Whether each input and index has these modes as if they were one."""
    all_strides = [*(tensor.strides for tensor in problem.inputs), *problem.index_strides]
    pairs = itertools.product(all_strides, itertools.pairwise(modes))
    return all(strides[slow] == strides[fast] * problem.extents[fast] for strides, (slow, fast) in pairs)


def compile_loops(problem: IndexedProblem) -> Compiled:
    """All its tensors have the type of its arithmetic."""
    nest, extents, gathers = nest_of(problem, _LIMITS), problem.extents, problem.gathers
    lane, count = nest.lane, len(problem.inputs)
    # With no scatter, each result is a segment of one outer entry.
    kept, inner = (nest.walked, ()) if nest.keeps else (nest.rows, nest.inner)
    rows, key, outer = (nest.rows, nest.key, nest.ordered) if nest.key else ((), kept, kept)
    entries, segment_entries = problem.volume(outer + inner), problem.volume(inner)
    if not nest.key and entries <= MOST_ENTRIES and _lie_in_line(problem, outer + inner):
        outer, inner = (outer + inner)[-1:], ()  # The slowest digit is never divided, so it may run past its extent.
    numberings = [modes[::-1] for modes in (rows, key, outer, inner)]
    digits = [mode for modes in numberings for mode in modes] + [lookup.picked for lookup in gathers]

    def addressed(address: int, tensor: Access) -> list[int]:
        strides = [tensor.strides[mode] * tensor.itemsize for mode in digits]
        lane_stride = 0 if lane is None else tensor.strides[lane] * tensor.itemsize
        return [address, lane_stride, tensor.conj, *strides, *[0] * (_MOST_DIGITS - len(digits))]

    def padded(tensors: Sequence[list[int]], most: int) -> list[int]:
        return [word for tensor in tensors for word in tensor] + [0] * (3 + _MOST_DIGITS) * (most - len(tensors))

    on_lanes = [n for n, tensor in enumerate(problem.inputs) if lane is not None and tensor.strides[lane]]
    in_order = on_lanes + [n for n in range(count) if n not in on_lanes]
    slots = _slots(problem, nest, [problem.inputs[n] for n in in_order])
    width, sums_lanes = (1, False) if lane is None else (extents[lane], not problem.output.strides[lane])
    piece = width if sums_lanes else min(width, _LONGEST_PIECE)
    pieces, segments = ceil_div(width, piece), problem.volume(key)

    terms = (entries + segments) * problem.volume(nest.unrolled)
    row_nanoseconds = _NANOSECONDS_PER_TERM + piece * problem.output.itemsize * count // _BYTES_PER_NANOSECOND
    ranges = min(segments, 1 + terms * row_nanoseconds // _NANOSECONDS_PER_JOB)
    lines = problem.volume(rows) * pieces
    scratch_bytes = 16 * (slots[0] + 2) * piece

    after_gathers = count + len(gathers)
    words = [_TYPES.index(problem.dtype), int(problem.scaling)]
    words += [count, len(on_lanes), len(gathers), width, piece, pieces, sums_lanes, segments, ranges]
    words += [problem.volume(inner), segment_entries, after_gathers if nest.key else types.NONE]
    words += [sum(map(len, numberings[:n])) for n in range(len(numberings) + 1)]
    words += [word for mode in digits for word in (extents[mode], *reciprocal(max(extents[mode], 1)))]
    words += [0] * 3 * (_MOST_DIGITS - len(digits))
    words += padded([addressed(n, problem.inputs[n]) for n in in_order], _MOST_INPUTS)
    indices = [Access(strides, "int32") for strides in problem.index_strides]
    words += padded([addressed(count + n, index) for n, index in enumerate(indices)], _MOST_GATHERS)
    words += addressed(after_gathers + 3 * problem.has_order, problem.output) + slots

    # The count of threads is rounded, so that it holds for all like extents.
    threads = useful_threads(2 ** int((lines * terms * row_nanoseconds).bit_length()) / 2)
    scalar_types = (dtypes.to_numpy(problem.dtype),) * 2 if problem.scaling else None
    program = program_bytes([words], scratch_bytes, _INDEXED, lines * ranges)
    return Compiled((CompiledLaunch(program, types.widest_vector_bytes(), threads, scratch_bytes, 0, scalar_types),))


@dataclass(slots=True, eq=False)
class InNumPy(Launch):
    """For any type, and for an install with no compiler. The problem has one input and no known positions."""

    problem: IndexedProblem

    def _view(self, address: int, tensor: Access, modes: Sequence[int]) -> np.ndarray:
        shape = tuple([self.problem.extents[mode] for mode in modes])
        return host_viewer(Layout(shape, tuple([tensor.strides[m] * tensor.itemsize for m in modes]), tensor.dtype))(
            address
        )

    def _gathered(self, addresses: Sequence[int], outer: Sequence[int], free: Sequence[int]) -> np.ndarray:
        """Give the input with an axis for each mode of an index, and then for each other mode."""
        problem, (source,) = self.problem, self.problem.inputs
        shape = [problem.extents[mode] for mode in (*outer, *free)]
        places = dict(zip(outer, np.indices(shape[: len(outer)], sparse=True)))
        for address, (picked, _), strides in zip(addresses[1:], problem.gathers, problem.index_strides):
            places[picked] = self._view(address, Access(strides, "int32"), outer)
        own = [mode for mode in places if source.strides[mode]]
        values = np.asarray(self._view(addresses[0], source, [*own, *free])[tuple([places[mode] for mode in own])])
        return np.broadcast_to(values.conj() if source.conj else values, shape)

    def _by_segments(self, values: np.ndarray, order_address: int, ends_address: int) -> np.ndarray:
        problem, rest = self.problem, values.shape[len(self.problem.ordered) :]
        order = host_viewer(Layout.dense((problem.volume(problem.ordered),), "int32"))(order_address)
        ends = host_viewer(Layout.dense((problem.volume(problem.key),), "int32"))(ends_address)
        lengths = np.diff(ends, prepend=0)
        # One running total takes a whole segment here, so it has all the digits that it can get.
        wide = problem.dtype if dtypes.KIND[problem.dtype] in "biu" else dtypes.promote([problem.dtype, "float64"])
        totals, rows = np.zeros((len(ends), *rest), wide), values.reshape(len(order), *rest)[order]
        totals[lengths > 0] = np.add.reduceat(rows, (ends - lengths)[lengths > 0], dtype=wide)
        return totals.reshape([problem.extents[mode] for mode in problem.key] + list(rest))

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        problem, output = self.problem, self.problem.output
        outer = distinct([*problem.ordered, *(mode for _, modes in problem.lookups for mode in modes)])
        free = [mode for mode in problem.looped if mode not in outer]
        values = self._gathered(addresses, outer, free)
        others = (*outer, *free)[len(problem.ordered) :]
        if summed := [axis for axis, mode in enumerate(others, len(problem.ordered)) if not output.strides[mode]]:
            values = np.asarray(values.astype(problem.dtype).sum(tuple(summed), problem.dtype))
        if problem.key:
            values = self._by_segments(values.astype(problem.dtype, copy=False), *addresses[-4:-2])
        out = self._view(addresses[-1], output, [*problem.key, *(mode for mode in others if output.strides[mode])])
        if problem.scaling:
            values = values.astype(problem.dtype) * alpha
        out[...] = values + beta * out.astype(problem.dtype) if problem.scaling.reads_out else values
