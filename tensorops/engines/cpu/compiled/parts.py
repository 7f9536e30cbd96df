"""A sum cut into parts. One step writes each part's result to the workspace, and another adds them up."""

from dataclasses import replace

from ....core import dtypes
from ....core.problem import Access, Problem, Scaling, packed
from ....core.units import round_up
from . import types

_DOUBLED = {"float32": "float64", "complex64": "complex128"}


def _part(problem: Problem) -> Access:
    strides = packed(problem.extents, problem.kept)
    return Access(tuple([strides.get(mode, 0) for mode in range(len(problem.extents))]), problem.dtype)


def nbytes(problem: Problem, count: int) -> int:
    return round_up(count * problem.volume(problem.kept) * dtypes.ITEMSIZE[problem.dtype], 64)


def writing(problem: Problem) -> Problem:
    return replace(problem, output=_part(problem), scaling=Scaling.NONE)


def adding(problem: Problem, count: int) -> Problem:
    """In double precision, where the result can be rounded from that."""
    kept, part, out = problem.kept, _part(problem), problem.output
    added = Problem(
        (*(problem.extents[mode] for mode in kept), count),
        (part._replace(strides=(*(part.strides[mode] for mode in kept), problem.volume(kept))),),
        out._replace(strides=(*(out.strides[mode] for mode in kept), 0)),
        problem.dtype,
        scaling=problem.scaling,
        reduce=problem.reduce,
        combine=problem.combine,
    )
    doubled = replace(added, dtype=_DOUBLED.get(problem.dtype, problem.dtype))
    return doubled if problem.is_sum_product and not types.unsupported(doubled) else added
