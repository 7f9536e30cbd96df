"""Pointwise steps on the CPU: on the compiled loops, or through NumPy for the types that those lack."""

import math

from .... import native
from ....core import dtypes
from ....core.functions.pointwise import Pointwise
from ....core.target import Target
from ...base import Candidate
from ..prices import page_seconds, seconds_of
from .in_numpy import InNumPy
from .records import InBoxes, box_of, in_steps

# A long sum is cut so that there are about so many jobs, if each then has enough boxes.
_ENOUGH_JOBS, _FEWEST_BOXES_OF_A_PART = 64, 16
# In nanoseconds on one thread of an AMD EPYC (Zen 3).
_CALL, _MOVED_BYTE, _LANE_BYTE = 500, 0.06, 0.015


def _is_compiled(problem: Pointwise) -> bool:
    return native.cpu_loops is not None and in_steps(problem) is not None


def type_of_parts(dtype: str) -> str:
    return dtypes.promote([dtype, "float64"])


def parts(problem: Pointwise, target: Target) -> int:
    if not _is_compiled(problem):
        return 1
    box = box_of(problem)
    wanted = _ENOUGH_JOBS // problem.boxes(box, problem.kept)
    return max(1, min(wanted, problem.boxes(box, problem.summed) // _FEWEST_BOXES_OF_A_PART))


def offers(problem: Pointwise, target: Target) -> list[Candidate]:
    lane_bytes = sum(max(1, len(own.reads) // 2) * dtypes.ITEMSIZE[own.dtype] for own in problem.instructions)
    nanoseconds = _CALL + _MOVED_BYTE * sum(problem.nbytes) + _LANE_BYTE * lane_bytes * math.prod(problem.extents)
    if not _is_compiled(problem):
        return [Candidate("cpu", "loops", 1e-9 * (2 * nanoseconds + 2 * _CALL * len(problem.instructions)), InNumPy())]
    seconds = seconds_of(nanoseconds) + page_seconds(problem.nbytes[-1])
    return [Candidate("cpu", "pointwise", seconds, InBoxes(box_of(problem), nanoseconds))]
