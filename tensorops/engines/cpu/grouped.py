"""Grouped problems on the CPU: on the loops in native/loops/grouped/, or else block by block in NumPy."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ... import native
from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.layout import Layout
from ...core.process_limits import usable_cores
from ...core.target import Target
from ..base import Candidate, Compiled, Launch, multiply_adds
from ..grouped.problem import BATCH, COLUMNS, COPY, ELEMENTS, HOLE, ROWS, TERMS, THIN, TILES, Grouped, starts_of
from ..grouped.tables import STAGE, Tables, cut, padded_totals, tables_of
from .compiled import types
from .compiled.launch import CompiledLaunch
from .compiled.records import program_bytes
from .prices import PRICED_THREADS, seconds_of, useful_threads

# As in native/loops/grouped/table.h.
_GROUPED, _METHOD_CODES = -1, {TILES: 0, THIN: 0, ELEMENTS: 1, COPY: 2}
_MOST_COLUMNS, _SCRATCH_BYTES = 512, 3 << 19
# Each job packs its own operands, so a smaller tile packs more often.
_LEAST_SIDE, _JOBS_PER_THREAD, _COPIED_BYTES, _MOST_ROWS = 96, 6, 2**16, 2**14
_LEAST_TERMS_IN_A_PART = 2**13
_NANOSECONDS_PER_BYTE, _MULTIPLIED_BYTES_PER_NANOSECOND = 0.1, 140


def wanted_parts(problem: Grouped, target: Target) -> np.ndarray:
    """For each product, into how many parts to cut its sum, so that threads can share a small result."""
    batch, rows, columns, terms = problem.sizes
    jobs = np.ceil(batch * rows * columns / (_MOST_COLUMNS if problem.method == ELEMENTS else _LEAST_SIDE**2))
    longest = max(_LEAST_TERMS_IN_A_PART, jobs @ terms / (_JOBS_PER_THREAD * PRICED_THREADS))
    if native.cpu_loops is None or terms.max() <= 2 * longest:
        return problem.kinds[BATCH].counts
    return np.maximum(1, padded_totals(problem.kinds[TERMS], STAGE) // int(longest / STAGE))


def _nanoseconds(problem: Grouped) -> float:
    multiplied_bytes = multiply_adds(problem) * dtypes.part_size(problem.dtype)
    return multiplied_bytes / _MULTIPLIED_BYTES_PER_NANOSECOND + problem.bytes_moved * _NANOSECONDS_PER_BYTE


def _tables(problem: Grouped, vector_bytes: int, threads: int, in_order: bool) -> Tables:
    """No bit of the result depends on how it is cut into jobs."""
    batch, rows, columns, _ = problem.kinds
    itemsize = dtypes.ITEMSIZE[problem.dtype]
    strip = vector_bytes // itemsize
    if problem.method == ELEMENTS:
        return tables_of(problem, cut(batch, 1, _MOST_COLUMNS), cut(rows, 1, 1), cut(columns, 1, 1), in_order=in_order)
    results = problem.sizes[ROWS] * problem.sizes[COLUMNS]
    if problem.method == COPY:
        area = _COPIED_BYTES // itemsize
        across = cut(columns, 1, np.clip(area // rows.totals, _LEAST_SIDE, _MOST_COLUMNS // 2))
    else:
        area = int(max(_LEAST_SIDE**2, problem.sizes[BATCH] @ results / (_JOBS_PER_THREAD * threads)))
        across = cut(columns, strip, min(math.isqrt(area), _MOST_COLUMNS))
    down = cut(rows, strip, np.clip(area * across.counts // columns.totals, _LEAST_SIDE, _MOST_ROWS))
    return tables_of(
        problem, cut(batch, 1, np.maximum(1, _LEAST_SIDE**2 // results).astype(int)), down, across, in_order=in_order
    )


class GroupedConfig(NamedTuple):
    vector_bytes: int  # 0 for NumPy

    def compile(self, problem: Any) -> Compiled:
        if not self.vector_bytes:
            return Compiled((_InNumPy(problem),))
        threads = useful_threads(_nanoseconds(problem))
        # Where memory is the limit, a thread takes long stretches, and so writes fresh pages while they are cached.
        in_order = problem.method != TILES
        jobs, header, content = _tables(problem, self.vector_bytes, min(threads, usable_cores()), in_order)
        arithmetic, method = types.sum_of_products(problem.dtype), _METHOD_CODES[problem.method]
        program = program_bytes([(arithmetic, method, in_order)], _SCRATCH_BYTES, _GROUPED, jobs) + header + content
        scalar_types = (dtypes.to_numpy(problem.dtype),) * 2 if problem.scaling else None
        return Compiled((CompiledLaunch(program, self.vector_bytes, threads, _SCRATCH_BYTES, 0, scalar_types),))


def offer(problem: Grouped, target: Target) -> Candidate:
    """The problem must have at least one product, no tables of addresses, and one of BLAS's four types throughout."""
    vector_bytes = (target.vector_bytes or types.widest_vector_bytes()) if native.cpu_loops else 0
    name = f"grouped {problem.method}" if vector_bytes else "NumPy, block by block"
    return Candidate("cpu", name, seconds_of(_nanoseconds(problem)), GroupedConfig(vector_bytes))


@dataclass(slots=True, eq=False)
class _InNumPy(Launch):
    problem: Grouped

    def _view(self, address: int, tensor: int, block: int, groups: Sequence[int | None]) -> np.ndarray:
        """A block, with an axis for each digit. `groups` has None for a kind that it lacks."""
        problem, itemsize = self.problem, dtypes.ITEMSIZE[self.problem.dtype]
        offset, *strides = (problem.blocks[tensor][block] * itemsize).tolist()
        shape: list[int] = []
        for own, group in zip(problem.kinds, groups):
            shape += [1] * own.extents.shape[1] if group is None else own.extents[group].tolist()
        if problem.blocks[tensor][block, 0] == HOLE:
            return np.zeros(shape, problem.dtype)
        return host_viewer(Layout(tuple(shape), tuple(strides), problem.dtype))(address + offset)

    def _matrices(self, view: np.ndarray, tensor: int, batch: int, terms: int) -> np.ndarray:
        matrices = view.reshape(batch, -1, terms)
        return matrices.conj() if self.problem.inputs[tensor].conj else matrices

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        problem, sizes = self.problem, [own.sizes.tolist() for own in self.problem.kinds]
        counts = np.array([own.counts for own in problem.kinds])
        first_groups = np.array([own.firsts for own in problem.kinds])
        first_blocks = np.array([starts_of(counts[first] * counts[second]) for first, second in problem.sides])
        for product, (count, group, block) in enumerate(zip(counts.T, first_groups.T, first_blocks.T)):
            for r, c in itertools.product(range(count[ROWS]), range(count[COLUMNS])):
                row, column, batch = group[ROWS] + r, group[COLUMNS] + c, sizes[BATCH][product]
                out = self._view(addresses[-1], -1, block[-1] + r * count[COLUMNS] + c, (product, row, column, None))
                total = 0
                for t in range(count[TERMS]):
                    term = group[TERMS] + t
                    own = product, row, column if problem.method == COPY else None, term
                    a = self._view(addresses[0], 0, block[0] + r * count[TERMS] + t, own)
                    a = self._matrices(a, 0, batch, sizes[TERMS][term])
                    if len(problem.inputs) > 1:
                        b = self._view(addresses[1], 1, block[1] + c * count[TERMS] + t, (product, None, column, term))
                        value = a @ self._matrices(b, 1, batch, sizes[TERMS][term]).swapaxes(1, 2)
                    else:
                        value = a if problem.method == COPY else a.sum(axis=2)
                    total = total + value.reshape(out.shape) if t else value.reshape(out.shape)
                total = total * alpha if problem.scaling else total
                out[...] = total + beta * out if problem.scaling.reads_out else total
