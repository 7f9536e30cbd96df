"""Streams, memory and sizes, which only a real GPU can show."""

import subprocess
import sys

import numpy as np
import pytest
from support.backends import needs_gpu

import tensorops as to

pytestmark = needs_gpu
DELAY_CLOCKS = 200_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("engine", ["cutensor", "cublas", "kernels"])
def test_work_is_queued_on_the_current_stream_and_does_not_block(engine, torch):
    a, stream = torch.zeros(256, 256, device="cuda"), torch.cuda.Stream()
    plan = to.plan("ik,kj->ij", a, a, engine=engine)
    with torch.cuda.stream(stream):
        plan(a.fill_(0), a)
        torch.cuda.synchronize()
        torch.cuda._sleep(DELAY_CLOCKS)
        result = plan(a.fill_(1), a)
        assert not stream.query()
        assert (result == 256).all() and [step.engine for step in plan.steps] == [engine]


def test_a_named_stream_waits_for_the_operands_and_keeps_them_alive(torch):
    cupy = pytest.importorskip("cupy")
    for stream in (to.Stream(), torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)):
        for ones in (lambda: torch.ones(512, 512, device="cuda"), lambda: cupy.ones((512, 512), "float32")):
            to.contract("ij->", ones(), stream=stream)
            torch.cuda._sleep(DELAY_CLOCKS // 10)
            result = to.contract("ij->", ones() * 2, stream=stream)
            ones()
            stream.synchronize()
            assert result == 2 * 512**2


def test_device_arrays_pass_between_streams():
    first, second = to.Stream(), to.Stream()
    a = to.to_device(np.full((2048, 2048), 2.0**-11, "float32"))
    for _ in range(5):
        with first:
            a = to.contract("ik,kj->ij", a, a)
        a = to.contract("ij->ji", a, stream=second)
    np.testing.assert_array_equal(np.asarray(a), 2.0**-11)


@pytest.mark.parametrize("engine", ["cutensor", "cublas", "kernels"])
def test_a_plan_can_be_captured_in_a_graph(engine, torch):
    a, graph = torch.zeros(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    plan = to.plan("ij,jk,kl->il", a, a, a, engine=engine)
    plan(a, a, a, alpha=3)
    with torch.cuda.graph(graph):
        result = plan(a, a, a, alpha=3)
    a.fill_(1)
    plan(a, a, a, alpha=5)
    graph.replay()
    assert (result == 3 * 64**2).all()


def test_a_loop_over_the_same_addresses_still_checks_what_may_change(torch):
    a, b, out = (torch.ones(40, 40, device="cuda") for _ in range(3))
    plan, side = to.plan("ik,kj->ji", a, b, out=out, engine="kernels"), torch.cuda.Stream()
    for step in range(8):
        a.fill_(step)
        assert (plan(a, b, out=out) == 40 * step).all() and (plan(a, b) == 40 * step).all()
    for step in range(8):
        assert (plan(a.fill_(step), b, out=out) == 40 * step).all()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY_CLOCKS // 10)
        assert (plan(a.fill_(9), b, out=out) == 360).all()
    for _ in range(4):
        assert (plan(a.fill_(2), b, out=a) == 80).all()
    with pytest.raises(ValueError, match="takes 2 operand"):
        plan(a, b, out)
    with pytest.raises(TypeError, match="gradient"):
        plan(a, b.requires_grad_(), out=out)


def test_more_than_2_to_the_32_elements(torch):
    rows, columns = 65_600, 65_537
    if torch.cuda.mem_get_info()[0] < 4 * rows * columns:
        pytest.skip("needs 18 GB of free memory")
    a = torch.empty(rows, columns, dtype=torch.uint8, device="cuda")
    for block in a.split(8200):
        block.random_(256)
    for result in (to.plan("ij->ji", a)(a), to.contract("ij->ji", a)):
        assert all(torch.equal(result[:, i : i + 8200], a[i : i + 8200].T) for i in range(0, rows, 8200))
    sums = torch.cat([block.sum(1, dtype=torch.uint8) for block in a.split(1025)])
    assert torch.equal(to.plan("ij->i", a)(a), sums)


def test_running_out_of_memory_names_the_sizes_and_harms_nothing(torch):
    for a in (torch.ones(10**6, device="cuda"), to.to_device(np.ones(10**6, "float32"))):
        with pytest.raises(MemoryError, match=r"3\.6 TiB are needed on cuda:0 but .* are free"):
            to.contract("i,j->ij", a, a)
        assert to.arrays.to_host(to.contract("i,i", a, a)) == 10**6


def test_a_plan_may_die_inside_a_thread_pool_s_lock():
    """The garbage collector can run anywhere, so freeing must take no lock."""
    script = """
import gc, concurrent.futures.thread as pools, numpy as np, tensorops as to
to.contract("i->", np.ones(3), device="cuda")
with pools._global_shutdown_lock:
    to.cache_clear(), gc.collect()
print("freed")
"""
    assert run_script(script) == "freed\n"


def run_script(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=120
    ).stdout


def test_the_gpu_works_without_cutensor_and_cublas():
    script = """
import sys; sys.modules["nvmath"] = None
import numpy as np, tensorops as to
to.cuda.cublas.library = lambda: __import__("nvmath")
a = np.ones((900, 900))
plan = to.plan("ik,kj->ij", a, a, device="cuda")
print((plan(a, a) == 900).all(), {step.engine for step in plan.steps})
try:
    to.plan("ik,kj->ij", a, a, device="cuda", engine="cublas")
except ValueError as error:
    print(error)
"""
    output = run_script(script)
    assert output.startswith("True {'kernels'}") and "cuBLAS was not found" in output


def test_after_a_fork_the_error_says_why():
    script = """
import os, numpy as np, tensorops as to
to.contract("i->", np.ones(3), device="cuda")
if not os.fork():
    try:
        to.contract("i->", np.ones(3), device="cuda")
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "'spawn'" in run_script(script)
