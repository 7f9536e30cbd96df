"""Planning a case for a GPU along a route of the test's choosing, and running it there or on the host."""

from dataclasses import replace

import numpy as np

import tensorops as to
from support.backends import root_of
from support.emulation import emulate
from tensorops.arrays import describe, read_all
from tensorops.builder.definition import definition_of
from tensorops.calls.scalars import scaling_of
from tensorops.core import dtypes
from tensorops.core.options import Options
from tensorops.core.problem import Scaling
from tensorops.core.target import Target
from tensorops.cuda import memory
from tensorops.cuda.device import get_device
from tensorops.engines.base import Declined
from tensorops.planner.planning import Planning, find_paths
from tensorops.planner.request import MANY_CALLS
from tensorops.runtime.linking import compile_offers, link

H100 = Target("H100", 90, 132, 1.98e9, 3.0e12, 50 * 2**20, 228 * 1024)
# Small problems then take many boxes, rounds and splits.
TINY = replace(H100, processors=3, bytes_per_second=1e9, clock_hz=3e7, cache_bytes=2**14, shared_bytes=48 * 1024)
GUARD_BYTES = 512


def request_of(subscripts, tensors, has_out=False, scaling=Scaling.NONE, conj=(), dtype=None, semiring="sum-product"):
    """`tensors` are arrays or descriptors, `out` last."""
    tensors = [t if isinstance(t, to.TensorDescriptor) else describe(read_all([t])[2][0]) for t in tensors]
    settings = Options(dtype=dtype, conj=conj, semiring=semiring)
    specification = definition_of(subscripts, settings, tensors, has_out).specification
    layouts = [t._layout() if isinstance(t, to.TensorDescriptor) else t.layout for t in tensors]
    result = layouts.pop() if has_out else specification.output._layout()
    return specification.request(layouts, result, False, scaling, False)


def request_for(case):
    scaling = scaling_of(case.options.get("alpha", 1), case.options.get("beta", 0), case.out is not None)[0]
    arrays = case.operands if case.out is None else [*case.operands, case.out]
    options = {name: case.options[name] for name in ("conj", "dtype", "semiring") if name in case.options}
    return request_of(case.subscripts, arrays, case.out is not None, scaling, **options)


def plan_case(case, rng, wanted="", target=TINY, calls=MANY_CALLS, **options):
    """A program whose last step takes a random route with `wanted` in its name; None if there is none."""
    request = replace(request_for(case), calls=calls)
    planning = Planning(request, target, Options(**options), {}, find_paths(request, "auto")[0])
    chosen, root = planning.choose(everywhere=True).chosen, planning.steps[-1]
    picks = [
        pick
        for _, pick in planning.ranked(root, {})
        if wanted in pick.route.name and not pick.route.candidate.tuning_only
    ]
    if not picks:
        return None
    chosen[root] = picks[rng.integers(len(picks))]
    return planning.program(chosen)


def run_program(program, case, on_gpu):
    if on_gpu:
        offers = [(task.problem, task.candidate) for task in program.tasks]
        answers = compile_offers(offers, get_device(0), None)
        assert not any(isinstance(answer, Declined) for answer in answers.values()), answers.values()
        executable = link(program, [answers[offer] for offer in offers], len(case.operands), get_device(0))
    else:
        executable = link(program, [emulate(task) for task in program.tasks], len(case.operands))
    return run_executable(executable, case, on_gpu)


def run_executable(executable, case, on_gpu):
    """Checks the result, and that nothing else near the arrays or the workspace has changed."""
    expected, out = case.expected(), case.out
    if out is None:
        out = np.ndarray(expected.shape, expected.dtype, strides=executable.program.results[0].byte_strides)
        out[...] = 55
    # One block holds every array with all that surrounds it, and the workspace, between guards.
    roots = [root_of(array) for array in (*case.operands, out)]
    sizes = [root.nbytes for root, _ in roots] + [executable.workspace_bytes]
    starts = np.cumsum([GUARD_BYTES, *(-(-size // 256) * 256 + GUARD_BYTES for size in sizes)]).tolist()
    block = np.full(starts[-1] + 256, 0xFF, np.uint8)
    block = block[-block.ctypes.data % 256 :][: starts[-1]]
    for (root, _), start in zip(roots, starts):
        block[start : start + root.nbytes] = np.frombuffer(root.tobytes("A"), np.uint8)
    before = block.copy()
    scalar_type = dtypes.arithmetic(expected.dtype.name)
    alpha, beta = (dtypes.scalar_for(case.options.get(k, v), scalar_type, k) for k, v in (("alpha", 1), ("beta", 0)))

    def run(base):
        pointers = [base + start + offset for start, (_, offset) in zip(starts, roots)]
        executable.run(pointers, base + starts[-2], 0, alpha, beta)

    if on_gpu:
        with get_device(0).current():
            allocation = memory.Allocation(block.nbytes, get_device(0), 0)
            for _ in range(2):  # The second call replays any graphs.
                memory.upload(allocation.pointer, block.ctypes.data, block.nbytes, 0)
                run(allocation.pointer)
            memory.download(block.ctypes.data, allocation.pointer, block.nbytes, 0)
    else:
        run(block.ctypes.data)

    def result_in(memory):
        return np.ndarray(out.shape, out.dtype, memory, starts[-3] + roots[-1][1], out.strides)

    case.check(result_in(block).copy(), expected)
    result = result_in(block).copy()
    for copy in (block, before):
        result_in(copy)[...] = 0
        copy[starts[-2] : starts[-2] + sizes[-1]] = 0
    assert (block == before).all(), f"memory outside the result has changed: {case}"
    return result
