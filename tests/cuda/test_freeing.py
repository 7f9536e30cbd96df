"""Memory that another framework reads is freed after that framework's stream, and never by waiting for the context."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.backends import needs_gpu

import tensorops as to
from tensorops.arrays.exchange import JaxAdapter
from tensorops.cuda import lifetimes, memory
from tensorops.cuda.device import get_device


def await_background_jobs():
    done = threading.Event()
    lifetimes.free(get_device(0), done.set)
    assert done.wait(60)


@needs_gpu
def test_a_consumer_may_let_go_while_its_stream_still_reads():
    torch = pytest.importorskip("torch")
    side, x = torch.cuda.Stream(), np.arange(2**20, dtype="float32")
    for _ in range(3):
        with torch.cuda.stream(side):
            taken = torch.from_dlpack(to.to_device(x))
            torch.cuda._sleep(10**8)
            late = taken + 1
        del taken
        litter = [to.to_device(-x) for _ in range(4)]
        torch.cuda.synchronize()
        np.testing.assert_array_equal(late.cpu().numpy(), x + 1)
        del litter


@needs_gpu
def test_a_consumers_stream_may_be_dropped_first():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        taken = cupy.from_dlpack(to.to_device(np.ones(5)))
        assert float(taken.sum()) == 5
    gc.collect()
    del taken
    await_background_jobs()
    assert to.contract("i->", to.to_device(np.ones(3))).to_numpy() == 3


@needs_gpu
@pytest.mark.parametrize("on_the_same_stream", [False, True])
def test_freeing_does_not_spoil_a_capture(on_the_same_stream):
    torch = pytest.importorskip("torch")
    reader, x, graph = torch.cuda.Stream(), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(reader):
        arrays = [torch.from_dlpack(to.to_device(np.ones(1000))), to.to_device(np.ones(1000))]
    with torch.cuda.graph(graph, stream=reader if on_the_same_stream else torch.cuda.Stream()):
        y = x + 1
        arrays.clear()
        await_background_jobs()
        y = y * 3
    graph.replay()
    assert y.tolist() == [6] * 8


@needs_gpu
def test_jax_results_are_freed_after_jax_has_read_them():
    jnp = pytest.importorskip("jax.numpy")
    a, slow = jnp.ones((2048, 2048), "float32"), jnp.ones((4096, 4096), "float32")
    sums = []
    for n in range(1, 9):
        result = to.contract("ij->ji", a, alpha=n)
        sums.append(result[0, 0] + 0 * (slow @ slow)[0, 0] + result[-1, -1])
    assert [float(total) for total in sums] == [2 * n for n in range(1, 9)]
    del result, sums
    gc.collect()
    await_background_jobs()
    assert memory.cached_bytes(get_device(0)) >= a.nbytes


def test_the_fence_for_jax_waits_on_any_thread():
    jax = pytest.importorskip("jax")
    adapter, fences = JaxAdapter(), []
    jax.jit(lambda: fences.append(adapter._fence(jax.devices()[0])))()
    thread = threading.Thread(target=lambda: fences.append(fences[0]()))
    thread.start()
    thread.join()
    assert fences[1:] == [None]


@needs_gpu
@pytest.mark.parametrize("role", ["out", "operand"])
def test_cupy_arrays_are_in_order_on_their_own_stream_while_pytorchs_is_another(role):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    left, side = torch.ones(64, 64, device="cuda"), torch.cuda.Stream()
    for n in (1, 2, 3):
        right, out = cupy.full((64, 64), n, "float32"), cupy.zeros((64, 64), "float32") if role == "out" else None
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**8)
            got = to.contract("ik,kj->ij", left, right, out=out)
        right.fill(0)
        if role == "operand":
            torch.cuda.synchronize()
        assert got.tolist() == [[64 * n] * 64] * 64


@needs_gpu
def test_the_gpu_works_at_exit_and_without_threads():
    script = """
import atexit, threading, numpy as np, tensorops as to
def work():
    x = np.ones((3000, 3000))
    for _ in range(3):
        print(to.contract("ij->", x, device="cuda", memory_limit="48MiB"))
        print(to.plan("ij,jk", x, x, engine="cutensor")(x, x)[0, 0])
def refuse(thread): raise RuntimeError("can't start new thread")
threading.Thread.start = refuse
atexit.register(work)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["9000000.0", "3000.0"] * 3, done.stderr
