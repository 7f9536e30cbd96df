"""A request as tasks for the workers of a cluster: one for each slice, which its worker may slice further."""

import math
from dataclasses import replace
from typing import NamedTuple

from ...core import dtypes
from ...core.options import Options
from ...core.target import CPU
from ...program.steps import Path
from ..paths.given_trees import SlicedPath
from ..planning import find_paths
from ..request import Request
from .outline import choose_loop
from .sizes import FEW_OPERANDS, Sizes, Slicer

_TASKS_PER_WORKER = 4
_NETWORK_BYTES_PER_SECOND = 1e9
# One task's slices of the operands and its intermediates may take this much together.
_TASK_BYTES = 2**30


class Tasks(NamedTuple):
    sizes: Sizes
    optimize: Path | SlicedPath  # for each task


def _operand_bytes(request: Request, sizes: Sizes) -> int:
    pairs = zip(request.terms, request.inputs)
    return sum(x.itemsize * math.prod(min(sizes[m], n) for m, n in zip(term, x.shape)) for term, x in pairs)


def choose_tasks(request: Request, options: Options, workers: int, block_bytes: float) -> Tasks:
    """A task's part of the result has at most `block_bytes`."""
    request = replace(request, moved=tuple(range(len(request.inputs) + 1)))
    given = find_paths(request, options.optimize, options.memory_limit)
    fewest = _TASKS_PER_WORKER * max(1, workers)
    path, sliced, limit = given[0], request.extents, _TASK_BYTES
    is_network = len(request.inputs) > FEW_OPERANDS or isinstance(options.optimize, SlicedPath)
    if is_network and 0 not in request.extents:
        limit = limit if options.memory_limit is None else options.memory_limit
        path, sliced = choose_loop(request, CPU, options._replace(memory_limit=limit), given)
    slicer = Slicer(request, path, CPU, _NETWORK_BYTES_PER_SECOND)
    sizes = slicer.with_result_within(block_bytes, slicer.within(max(limit, _TASK_BYTES), False, sliced))

    # A worker loops over slices more cheaply than the scheduler, and does only once what they do not change.
    left = []
    for mode, extent in enumerate(request.extents):
        if sliced[mode] < extent and mode not in request.output:
            wider = (*sizes[:mode], extent, *sizes[mode + 1 :])
            if slicer.count(wider) >= fewest and _operand_bytes(request, wider) <= _TASK_BYTES / 2:
                sizes = wider
                left.append(mode)
    sizes = slicer.at_least(fewest, sizes, slack=math.inf)
    places = {
        mode: (position, axis, extent)
        for position, (term, layout) in enumerate(zip(request.terms, request.inputs))
        for axis, (mode, extent) in enumerate(zip(term, layout.shape))
        if mode in left and extent > 1 and sliced[mode] == 1
    }
    peak = limit // (2 * dtypes.ITEMSIZE[dtypes.arithmetic(request.dtype)])
    return Tasks(sizes, SlicedPath(path, tuple(places.values()), peak) if left else path)
