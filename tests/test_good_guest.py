"""tensorops leaves its process as it found it: signals, threads, random numbers and multiprocessing."""

import errno
import importlib
import random
import signal
import sys

import numpy as np
import pytest
from support.processes import printed

import tensorops as to
from tensorops import native, store, thread_limits
from tensorops.core.process_limits import usable_cores
from tensorops.engines.cpu import arithmetic

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
with_helpers = pytest.mark.skipif(
    sys.platform != "linux" or usable_cores() < 2 or not native.cpu_loops, reason="needs Linux, the loops and two cores"
)


def lost_errors(call, error, rounds=300):
    """How many errors that a signal's handler raises in a loop of calls never come out of it."""
    raised, lost = [], 0

    def handler(*_):
        raised.append(True)
        raise error

    call(), call()
    before = signal.signal(signal.SIGALRM, handler)
    try:
        for n in range(rounds):
            raised.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + 1e-6 * n)
                while not raised:
                    call()
                lost += 1
            except error:
                pass
    finally:
        signal.signal(signal.SIGALRM, before)
    return lost


@on_linux
@pytest.mark.parametrize("error", [SystemExit, TimeoutError, RuntimeError])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_what_a_handler_raises_comes_out_of_a_call(error, has_gradient):
    torch = pytest.importorskip("torch")
    x = torch.ones(4, 4, requires_grad=has_gradient)
    assert lost_errors(lambda: to.contract("ij,jk->ik", x, x), error) == 0


def test_the_disk_cache_hides_the_systems_errors_but_no_alarm(monkeypatch):
    def read_fails(error):
        monkeypatch.setattr(store.Path, "read_bytes", lambda path: (_ for _ in ()).throw(error))
        return store.read("kernels", "key")

    assert read_fails(OSError(errno.EIO, "the disk")) is None
    with pytest.raises(TimeoutError):
        read_fails(TimeoutError("the alarm"))


@on_linux
def test_no_home_directory_is_needed(tmp_path):
    code = f"""
import os, pwd
os.chdir({str(tmp_path)!r})
for name in ("HOME", "XDG_CACHE_HOME", "TENSOROPS_CACHE_DIR"):
    os.environ.pop(name, None)
pwd.getpwuid = {{}}.__getitem__
import numpy as np, tensorops as to
from tensorops.cli.info import info
print(to.contract("ij,j->", np.ones((9, 9)), np.ones(9), tune=True, device="cpu"), "no home" in info()[-1])
"""
    assert printed(code) == ["81.0", "True"] and not list(tmp_path.iterdir())


def test_searches_leave_random_numbers_and_the_start_method_alone():
    code = """
import multiprocessing, random, numpy as np, opt_einsum, tensorops as to
ring = [item for n in range(12) for item in (np.ones((2, 2)), [n, (n + 1) % 12])]
before = random.getstate(), np.random.get_state()[1].tolist()
for optimize in "hq", "random-greedy", "random-greedy-128", opt_einsum.RandomGreedy(max_repeats=2):
    assert to.contract(*ring, [], optimize=optimize, device="cpu") == 2**12
to.plan("ij,j->", np.ones((9, 9)), np.ones(9), tune=True, device="cpu")
print(before == (random.getstate(), np.random.get_state()[1].tolist()), multiprocessing.get_start_method(True))
"""
    assert printed(code) == ["True", "None"]


def test_a_named_search_never_seeds_what_other_threads_draw_from(spy):
    seeds = spy(random, "seed")
    assert to.contract("ab,bc,cd,de,ea->", *[np.ones((2, 2))] * 5, optimize="random-greedy") == 32 and not seeds


# Threads.

CALL = """
import os, numpy as np, tensorops as to
from tensorops.engines.cpu.compiled.launch import CompiledLaunch
team, used = CompiledLaunch.team, []
CompiledLaunch.team = lambda launch: used.append(team(launch)[0]) or team(launch)

def threads(x=np.ones((48, 160, 160), "float32")):
    used.clear()
    assert to.contract("bpk,bkq->bpq", x, x, device="cpu")[0, 0, 0] == 160
    return min(2, max(used))
"""
TWO = dict.fromkeys(thread_limits._VARIABLES, "2") | {"TENSOROPS_BACKGROUND": "0"}


@with_helpers
def test_numpy_arrays_get_the_threads_that_blas_gets():
    code = """
import threadpoolctl
with threadpoolctl.threadpool_limits(1):
    print(threads())
print(threads())
for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
    os.environ[name] = "1"
    print(threads())
    del os.environ[name]
"""
    assert printed(CALL + code, **TWO) == ["1", "2", "1", "1", "1"]


@with_helpers
def test_tensors_get_pytorchs_threads_and_arrays_get_ours_where_openmp_pins_the_caller():
    pytest.importorskip("torch")
    code = """
import torch
x = torch.ones(48, 160, 160)
torch.set_num_threads(2)
os.environ["OPENBLAS_NUM_THREADS"] = "1"
x.sin()
before = set(os.listdir("/proc/self/task"))
print(threads(x), threads(), set(os.listdir("/proc/self/task")) == before)
del os.environ["OPENBLAS_NUM_THREADS"]
threads()
helpers = set(os.listdir("/proc/self/task")) - before
print(all(len(os.sched_getaffinity(int(helper))) > len(os.sched_getaffinity(0)) for helper in helpers), bool(helpers))
torch.set_num_threads(1)
print(threads(x), threads())
"""
    assert printed(CALL + code, **TWO, OMP_PROC_BIND="close") == ["2", "1", "True", "True", "True", "1", "1"]


@with_helpers
@pytest.mark.parametrize(("before", "after"), [("threads(x)", "x.sin(), threads(x)"), ("x.sin()", "threads(x)")])
def test_a_fork_leaves_nobody_waiting_for_openmps_threads(before, after):
    pytest.importorskip("torch")
    code = f"""
import signal, torch
x = torch.from_numpy(np.ones((48, 160, 160), "float32"))
{before}
if not os.fork():
    signal.alarm(20)
    {after}
    os._exit(0)
print(os.wait()[1], threads(x))
"""
    assert printed(CALL + code, **TWO, PYTHONWARNINGS="ignore") == ["0", "2"]


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_blas_obeys_pytorchs_setting_in_our_products(monkeypatch, without_cpu_loops):
    torch, seen, matmul = pytest.importorskip("torch"), [], np.matmul
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    for owner in np, arithmetic:
        monkeypatch.setattr(owner, "matmul", lambda *a: seen.append(thread_limits._blas_threads()) or matmul(*a))
    x, before = torch.ones(300, 300), thread_limits._blas_threads()
    assert to.contract("ij,jk->ik", x, x).eq(300).all() and to.plan("ij,jk->ik", x, x)(x, x).eq(300).all()
    assert seen == [1, 1] and thread_limits._blas_threads() == before


@with_helpers
def test_a_program_with_no_threads_of_its_own_forks_as_one():
    code = """
import functools, psutil, time
from tensorops.builder import background
threads()
job = background.submit(lambda ask: ask(functools.partial(time.sleep, 600)))
while not psutil.Process().children():
    time.sleep(0.01)
if not os.fork():
    print(threads(), flush=True)
    os._exit(0)
os.wait()
print(len(os.listdir("/proc/self/task")), job.is_done, threads(), background.is_available())
"""
    assert printed(CALL + code, **TWO | {"TENSOROPS_BACKGROUND": "1"}) == ["2", "1", "True", "2", "True"]


def test_a_free_threaded_python_loads_no_extension_and_is_told_why():
    code = """
import numpy as np
sys.abiflags = "t"
import tensorops as to
from tensorops import native
from tensorops.cli.info import _extensions
print(native.call_path, native.cpu_loops, to.contract("i->", np.ones(3)), all("GIL" in line for line in _extensions()))
"""
    assert printed(code) == ["None", "None", "3.0", "True"]


def test_windows_is_not_told_to_install_a_compiler(monkeypatch):
    info = importlib.import_module("tensorops.cli.info")
    monkeypatch.setattr(native, "call_path", None)
    monkeypatch.setattr(info.sys, "platform", "win32")
    assert "Windows" in info._extensions()[0] and "compiler" not in info._extensions()[0]
