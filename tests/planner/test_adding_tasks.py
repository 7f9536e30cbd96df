"""Programs with several results, in which tasks add into buffers that others have written."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import make_backend, needs_gpu
from support.emulation import emulate, needs_compiler
from support.problems import Case
from support.programs import H100, request_for, request_of, run_program

from tensorops.arrays import HOST, read_one, to_host
from tensorops.calls.compiled import Arguments, key_of, run_known
from tensorops.calls.runners import CpuRunner, GpuRunner
from tensorops.core.layout import Layout
from tensorops.core.options import Options
from tensorops.core.problem import Scaling
from tensorops.core.target import CPU
from tensorops.cuda.device import get_device
from tensorops.planner.planning import Planning, closed, find_paths, plan_program
from tensorops.planner.sharing import without_repeats
from tensorops.program.arena import assemble, predecessors
from tensorops.program.steps import Buffer, Choices
from tensorops.runtime.linking import compile_offers, link, offers_of
from tensorops.runtime.replay import Replay

CHAIN = (0, 1), (0, 1)


class Writer:
    """Writes a program on three square operands, statement by statement."""

    def __init__(self, target, extent, engine=None):
        self.target, self.engine, self.tasks = target, engine, []
        self.example, self.layout = np.ones((extent, extent)), Layout.dense((extent, extent), "float64")
        self.a, self.b, self.c = map(Buffer, range(3))
        self.first, self.second = (Buffer(position, is_result=True) for position in (3, 4))

    def temporary(self):
        return Buffer(nbytes=self.layout.nbytes)

    def let(self, output, subscripts, *inputs, alpha=1, beta=0):
        scaling = Scaling.BETA if beta else Scaling.ALPHA if alpha != 1 else Scaling.NONE
        request = request_of(subscripts, [self.example] * (len(inputs) + 1), True, scaling)
        options, path = Options(engine=self.engine), CHAIN[: len(inputs) - 1]
        planning = Planning(replace(request, calls=1), self.target, options, {}, path, [*inputs, output])
        tasks = planning.tasks(planning.choose().chosen)
        self.tasks += [replace(task, scalars=(alpha, beta)) if task.problem.scaling else task for task in tasks]

    def program(self):
        return closed(without_repeats(self.tasks), [self.layout] * 2, Choices(()), self.target)


def two_results(writer):
    """With t = ab: the first result is 2ab - 3ac. The second is tc + (t + 5 b^T) a, where the sum is added into t."""
    w, t = writer, writer.temporary()
    w.let(t, "ik,kj->ij", w.a, w.b)
    w.let(w.second, "ik,kj->ij", t, w.c)
    w.let(w.first, "ij->ij", t, alpha=2)
    w.let(w.first, "ik,kj->ij", w.a, w.c, alpha=-3, beta=1)
    w.let(t, "ji->ij", w.b, alpha=5, beta=1)
    w.let(w.second, "ik,kj->ij", t, w.a, beta=1)
    return w.program()


def expected(a, b, c):
    return 2 * a @ b - 3 * a @ c, a @ b @ c + (a @ b + 5 * b.T) @ a


def emulated(program, operands):
    results = [np.full(layout.shape, np.nan) for layout in program.results]
    executable = link(program, [emulate(task) for task in program.tasks], 3)
    workspace = np.full(executable.workspace_bytes + 256, 0xFF, np.uint8)
    addresses = [x.ctypes.data for x in (*operands, *results)]
    executable.run(addresses, workspace.ctypes.data + -workspace.ctypes.data % 256, 0, np.nan, np.nan)
    return results


ON_GPU = [pytest.param(f"{kind}-cuda", marks=needs_gpu) for kind in ("torch", "cupy", "devicearray", "numpy")]


@pytest.mark.parametrize("engine", [None, "kernels"])
@pytest.mark.parametrize("kind", ["numpy-cpu", "torch-cpu", *ON_GPU])
def test_two_results_and_an_intermediate_that_is_added_into(kind, engine, rng):
    put, gpu = make_backend(kind).put, get_device(0) if "cuda" in kind else None
    program = two_results(Writer(gpu.target if gpu else CPU, 96, engine if gpu else None))
    answers = compile_offers(offers_of(program), gpu, None)
    executable = link(program, [answers[offer] for offer in offers_of(program)], 3, gpu)
    assert not (gpu and engine) or [type(record.launch) for record in executable.schedule] == [Replay]
    for turn in range(4):  # The later turns replay a graph on other arrays.
        arrays = rng.integers(-3, 4, (3, 96, 96)).astype("float64")
        operands = tuple(map(put, arrays))
        owners, pointers, infos = map(list, zip(*map(read_one, operands)))
        runner = (GpuRunner if gpu else CpuRunner)(executable, infos, None, Scaling.NONE, 0 if gpu else HOST)
        results = runner.run(owners, pointers, None, 1, 0, None, None)
        if turn % 2 and runner.suits_compiled_path and (key := key_of(Arguments("key", operands), True)):
            results = run_known("key", operands, table={key: (runner.entry(),)})
        assert type(results) is tuple
        np.testing.assert_array_equal(list(map(to_host, results)), expected(*arrays))


@needs_compiler
def test_any_order_that_the_graph_allows_gives_both_results(rng):
    arrays, program = rng.integers(-3, 4, (3, 20, 20)).astype("float64"), two_results(Writer(H100, 20, "kernels"))
    waits = predecessors(program, range(len(program.tasks)))
    for _ in range(10):
        order = []
        while ready := [n for n, earlier in enumerate(waits) if n not in order and set(earlier) <= set(order)]:
            order.append(rng.choice(ready))
        tasks, scratch = ([items[n] for n in order] for items in (program.tasks, program.scratch))
        results = emulated(replace(program, tasks=tuple(tasks), scratch=scratch), arrays)
        np.testing.assert_array_equal(results, expected(*arrays))


def test_a_task_that_adds_to_its_output_reads_it():
    w = Writer(CPU, 8)
    w.let(w.first, "ij->ij", w.a, alpha=2)
    w.let(w.first, "ij->ij", w.b, beta=1)
    assert [task.reads for task in w.tasks] == [[w.a], [w.b, w.first]]


@pytest.mark.parametrize("adds_to", ["nothing", "an output", "an input"])
def test_equal_tasks_are_joined_only_if_their_buffers_never_change(adds_to):
    w = Writer(CPU, 8)
    source, t, u = w.temporary(), w.temporary(), w.temporary()
    w.let(source, "ji->ij", w.a)
    w.let(t, "ik,kj->ij", source, w.b)
    if adds_to != "nothing":
        w.let(t if adds_to == "an output" else source, "ij->ij", w.c, beta=1)
    w.let(u, "ik,kj->ij", source, w.b)
    assert len(w.tasks) - len(without_repeats(w.tasks)) == (adds_to == "nothing")


@needs_compiler
def test_tiny_steps_that_read_a_result_or_a_changing_buffer_keep_their_place(rng):
    w, (a, b, c) = Writer(H100, 4, "kernels"), rng.integers(-3, 4, (3, 4, 4)).astype("float64")
    early, t, late = w.temporary(), w.temporary(), w.temporary()
    w.let(early, "ij,jk,kl->il", w.a, w.b, w.c)
    w.let(w.first, "ij->ij", w.a, alpha=2)
    w.let(t, "ij,jk,kl->il", w.first, w.b, w.c)
    w.let(w.first, "ij->ij", early, beta=1)
    w.let(late, "ij,jk,kl->il", w.first, w.b, w.c)
    w.let(w.second, "ij,jk,kl->il", t, late, early)
    program = w.program()
    assert len(program.tasks) < len(w.tasks)
    first = 2 * a + a @ b @ c
    np.testing.assert_array_equal(emulated(program, (a, b, c)), (first, 2 * a @ b @ c @ first @ b @ c @ a @ b @ c))


@pytest.mark.parametrize("may_overlap", [False, True])
def test_results_wait_for_each_other_only_where_they_may_overlap_an_operand(may_overlap):
    w = Writer(CPU, 8)
    w.let(w.first, "ji->ij", w.a)
    w.let(replace(w.second, may_overlap=may_overlap), "ji->ij", w.b)
    program = assemble(w.tasks, [w.layout] * 2, Choices(()))
    assert predecessors(program, range(2)) == [[], [0] * may_overlap]


@pytest.mark.parametrize("scalars", [{"alpha": 2}, {"alpha": -1, "beta": 3}])
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
def test_a_scaled_chain_of_tiny_steps_is_one_launch(scalars, dtype, rng, on_gpu):
    *operands, out = rng.integers(-2, 3, (5, 4, 4)).astype(dtype)
    case = Case("ij,jk,kl,lm->mi", [x.copy() for x in operands], out.copy(), scalars)
    program = plan_program(request := request_for(case), H100, Options(), find_paths(request, "auto"), {})
    assert [task.candidate.name for task in program.tasks] == ["3 merged"]
    run_program(program, case, on_gpu)
