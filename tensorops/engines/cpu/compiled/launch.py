"""A call of the compiled loops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .... import caches, native
from ....arrays.host import out_of_host_memory
from ....core import dtypes
from ....core.problem import Problem, packed
from ....core.process_limits import own_cores
from ....thread_limits import allowed_threads
from ...base import Launch
from ..prices import useful_threads
from . import openmp, types
from .boxes import shared_out
from .fusing import Fusion, steps_of
from .records import Place, StepRecord, program_bytes
from .sides import Sides
from .way import Way

# With several jobs each, threads finish together even if some start late. Smaller jobs would pack more often.
_JOBS_PER_THREAD = 4
# Asking whether pages are new takes 2 µs, which a step with a smaller result would feel.
_LEAST_MAPPED_BYTES = 2**20
_BRIEF_NANOSECONDS = 2000


@caches.lasting
def _neutral(lane_type: str, combine: str) -> np.ndarray:
    """A vector that stands in for a second input. It lives as long as the process."""
    return np.full(64, 1 if combine == "mul" else -0.0).astype(dtypes.to_numpy(lane_type))


@caches.bounded(1)
def _as_bits(cores: frozenset[int]) -> bytes:
    return sum(1 << core for core in cores).to_bytes(max(cores) // 8 + 1, "little")


@dataclass(slots=True, eq=False)
class CompiledLaunch(Launch):
    program: bytes
    vector_bytes: int
    most_threads: int
    scratch_bytes: int  # of each thread
    neutral_address: int
    scalar_types: tuple[np.dtype, np.dtype] | None  # the problem's and the lanes', if the step scales
    is_brief: bool = False  # other threads can wait for the interpreter's lock until it ends

    def team(self) -> tuple[int, bytes, int]:
        """Tell how many threads a call may have now, on which cores, and how to reach OpenMP's if it takes those."""
        if self.most_threads == 1 or (allowed := allowed_threads()) == 1:
            return 1, b"", 0
        parallel = openmp.parallel_address(allowed)
        return min(self.most_threads, allowed), b"" if parallel else _as_bits(own_cores()), parallel

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        scalars = np.array([alpha, beta], own[0]).astype(own[1]).tobytes() if (own := self.scalar_types) else b""
        try:
            every = *addresses, workspace, self.neutral_address
            native.cpu_loops.run(self.vector_bytes, self.program, every, scalars, *self.team())
        except MemoryError:
            raise out_of_host_memory(self.scratch_bytes) from None


def _launch(problem: Problem, program: bytes, vector_bytes: int, threads: int, scratch_bytes: int) -> CompiledLaunch:
    lanes = types.lane_type(problem)
    scalar_types = (dtypes.to_numpy(problem.dtype), dtypes.to_numpy(lanes)) if problem.scaling else None
    neutral = _neutral(lanes, problem.combine).ctypes.data
    return CompiledLaunch(program, vector_bytes, threads, scratch_bytes, neutral, scalar_types)


class StepLauncher:
    """It makes the launches of one way, for the problem that it was chosen for or for one with other extents."""

    def __init__(self, problem: Problem, way: Way) -> None:
        sides, most = Sides(problem, way.vector_bytes, way.is_swapped), useful_threads(way.nanoseconds)
        if most > 1 and (threads := min(most, allowed_threads())) > 1:
            way = way._replace(box=shared_out(sides, way, _JOBS_PER_THREAD * threads // way.parts))
        self._record = StepRecord(sides, way)
        self._like = _launch(problem, b"", way.vector_bytes, most, self._record.end_bytes)
        self._like.is_brief = way.nanoseconds < _BRIEF_NANOSECONDS

    def launch(self, problem: Problem, places: Sequence[tuple[int, int]], input_count: int) -> Launch:
        """`places` are those of the problem's tensors among the addresses of a call with so many inputs."""
        words = self._record.words(problem, [Place(*place) for place in places], Place(input_count + 2))
        program = program_bytes([words], self._record.end_bytes, mapped=_mapped(problem, places[-1]))
        return replace(self._like, program=program)


def _mapped(problem: Problem, place: tuple[int, int]) -> tuple[int, int]:
    """Only a large result with no gaps has its pages mapped. native/loops/pages.c says why that pays."""
    output, (base, offset_bytes) = problem.output, place
    if (nbytes := problem.size(output) * output.itemsize) < _LEAST_MAPPED_BYTES or offset_bytes:
        return 0, 0
    is_dense = all(output.strides[mode] == stride for mode, stride in packed(problem.extents, output.modes).items())
    return base, nbytes if is_dense else 0


def fused_launch(problem: Problem, fusion: Fusion) -> Launch:
    records, scratch_bytes, neutral = [], 0, Place(len(problem.inputs) + 2)
    for size, ways in zip((fusion.size, fusion.last_size), (fusion.ways, fusion.last_ways)):
        steps, held_bytes = steps_of(problem, fusion.mode, size, fusion.size, fusion.layout)
        for step, way in zip(steps, ways):
            record = StepRecord(Sides(step.problem, way.vector_bytes, way.is_swapped, step.far), way, held_bytes)
            records.append(record.words(step.problem, step.places, neutral))
            scratch_bytes = max(scratch_bytes, record.end_bytes)
    mapped = _mapped(problem, (len(problem.inputs), 0)) if fusion.parts == 1 else (0, 0)
    program = program_bytes(records, scratch_bytes, fusion.blocks, fusion.blocks_per_job, mapped)
    return _launch(steps[-1].problem, program, fusion.vector_bytes, useful_threads(fusion.nanoseconds), scratch_bytes)
