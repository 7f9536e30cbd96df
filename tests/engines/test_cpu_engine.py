"""The compiled loops as users meet them: in `contract`'s recipe, in plans, on threads and across a fork."""

import os
import subprocess
import sys
import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest
from support.problems import make_case, random_case

import tensorops as to
from tensorops import native, thread_limits
from tensorops.engines.cpu.compiled import launch

pytestmark = pytest.mark.skipif(native.cpu_loops is None, reason="the compiled loops are not built")
LARGE = [
    ("abcd->dbca", [(30, 31, 32, 33)]),
    ("akic,kjcb->ijab", [(30, 9, 10, 31), (9, 11, 31, 32)]),
    ("nij,njk->nik", [(100_000, 3, 3)] * 2),
    ("n,n->", [(1_500_000,)] * 2),
    ("nij,njk,nkl->nil", [(200_000, 3, 3)] * 3),
    ("ni,nj,nk->ijk", [(100_000, 8)] * 3),
]


@pytest.fixture
def runs(spy):
    to.cache_clear()
    yield spy(native.cpu_loops, "run")
    to.cache_clear()


def drawn(rng, shapes):
    return [rng.standard_normal(shape, "float32") for shape in shapes]


@pytest.mark.parametrize("dtype", ["float32", "complex128", "float16", "int8", "bool"])
def test_the_recipe_on_random_problems_and_then_on_like_extents(dtype, rng, runs):
    for _ in range(60):
        case = random_case(rng, dtype, sizes=(1, 2, 4, 5, 7))
        alike = [{mode: int(rng.integers(2, 8)) for mode in case.subscripts} for _ in range(2)]
        for own in (case, *(make_case(rng, case.subscripts, extents, dtype) for extents in alike)):
            expected = own.expected()
            result = to.contract(own.subscripts, *own.operands, out=own.out, device="cpu", **own.options)
            own.check(np.asarray(result), expected)
    assert len(runs) > 120


@pytest.mark.parametrize("subscripts, dtype, extent", [("ik,kj->ij", "bool", 250), ("iaj,jbk->ibak", "float32", 32)])
def test_small_operands_with_much_work_reach_the_loops(subscripts, dtype, extent, rng, runs):
    case = make_case(rng, subscripts, dict.fromkeys(subscripts, extent), dtype)
    expected = case.expected()
    for _ in range(2):
        case.check(to.contract(subscripts, *case.operands, device="cpu"), expected)
    assert runs


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize(
    "subscripts, extent", [("ik,kj->ij", 200), ("ik,kj->ij", 900), ("akic,kjcb->ijab", 24), ("ij->ji", 400)]
)
def test_an_accumulating_call_allocates_nothing_the_size_of_its_result(subscripts, extent, is_planned, rng):
    inputs, output = subscripts.split("->")
    operands = [rng.integers(-2, 3, (extent,) * len(term)).astype(float) for term in inputs.split(",")]
    out = np.ones((extent,) * len(output))
    expected = 1 + 2 * np.einsum(subscripts, *operands, optimize=True)
    call = (
        to.plan(subscripts, *operands, device="cpu") if is_planned else partial(to.contract, subscripts, device="cpu")
    )
    call(*operands, out=out, beta=1)
    tracemalloc.start()
    call(*operands, out=out, beta=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(out, expected)
    assert peak_bytes < out.nbytes / 4


@pytest.mark.parametrize("subscripts, shapes", LARGE)
def test_the_bits_do_not_depend_on_the_number_of_threads(subscripts, shapes, rng, runs, monkeypatch):
    operands, results = drawn(rng, shapes), set()
    for threads in (1, 2, 7):
        monkeypatch.setattr(launch, "allowed_threads", lambda threads=threads: threads)
        to.cache_clear()
        results.add(to.plan(subscripts, *operands, device="cpu")(*operands).tobytes())
    assert len(results) == 1 and len({arguments[4] for arguments in runs}) >= 3


def test_threads_follow_the_environment_and_sleep_through_small_work(rng, runs, monkeypatch):
    monkeypatch.setattr(thread_limits, "usable_cores", lambda: 4)
    monkeypatch.setattr(thread_limits, "_blas_threads", lambda: 4)
    monkeypatch.setattr(thread_limits, "_VARIABLES", ["OMP_NUM_THREADS"])
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(native, "call_path", None)
    small, large = drawn(rng, [(30, 40), (1500, 1500)])
    for array, asked, threads in [
        (large, "3,2", 3),
        (large, "9", 4),
        (large, "0", 4),
        (large, "x", 4),
        (small, "4", 1),
    ]:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        np.testing.assert_array_equal(to.plan("ij->ji", array, device="cpu")(array), array.T)
        assert runs[-1][4] == threads


def test_callers_on_several_threads(rng):
    (array,), results = drawn(rng, [(700, 900)]), []
    transpose = to.plan("ij->ji", array, device="cpu")

    def check():
        results.extend((transpose(array) == array.T).all() for _ in range(20))

    callers = [threading.Thread(target=check) for _ in range(4)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert results == [True] * 80


FORKING = """
import os, numpy as np, psutil, tensorops as to
from tensorops.engines.cpu.compiled import launch
launch.allowed_threads = lambda: 3
array = np.arange(4e6).reshape(2000, 2000)
transpose = to.plan("ij->ji", array, device="cpu")
transpose(array)
if not os.fork():
    os._exit(0 if (transpose(array) == array.T).all() and psutil.Process().num_threads() == 3 else 1)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_threads_of_its_own():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=60)


def test_explain_names_the_loop_and_tuning_times_its_rivals(rng, runs):
    case = make_case(rng, "akic,kjcb->ijab", dict.fromkeys("akicjb", 9), "float32")
    plan = to.plan(case.subscripts, *case.operands, engine="cpu", tune=True)
    assert "cpu (tiles" in to.plan(case.subscripts, *case.operands, engine="cpu").explain()
    assert len({arguments[1] for arguments in runs}) > 1
    case.check(plan(*case.operands), case.expected())


def test_numpy_serves_without_the_loops(rng, runs, without_cpu_loops):
    for _ in range(60):
        case = random_case(rng, rng.choice(["float32", "complex128", "float16", "int8", "bool"]))
        expected = case.expected()
        result = to.contract(case.subscripts, *case.operands, out=case.out, engine="cpu", **case.options)
        case.check(np.asarray(result), expected)
    assert not runs


@pytest.mark.parametrize("semiring", ["sum-product", "max-plus"])
def test_an_intermediate_that_the_last_step_sums_stays_in_the_cache(semiring, rng):
    a, b, c = (rng.integers(-3, 4, (100_000, extent)).astype("float32") for extent in (7, 8, 9))
    plan = to.plan("ni,nj,nk->ijk", a, b, c, semiring=semiring, device="cpu")
    if semiring == "max-plus":
        expected = np.array([[(a[:, [i]] + b[:, [j]] + c).max(0) for j in range(8)] for i in range(7)])
    else:
        expected = np.einsum("ni,nj,nk->ijk", a, b, c)
    np.testing.assert_array_equal(plan(a, b, c), expected)
    assert [step.method for step in plan.steps] == ["blocks of a sum"] and plan.workspace_size < a.nbytes / 4


def test_a_long_sum_over_blocks_keeps_its_digits():
    x, ones = np.full(2**23 + 77, 0.1, "float32"), np.ones(3, "float32")
    operands = x, ones, np.ones((len(x), 3), "float32")
    plan = to.plan("i,j,ij->j", *operands, optimize=False, device="cpu")
    assert [step.method for step in plan.steps] == ["blocks of a sum"]
    np.testing.assert_allclose(plan(*operands), len(x) * x[0].item(), rtol=40 * np.finfo("float32").eps)


def test_loops_from_other_source_files_are_refused(runs, monkeypatch):
    monkeypatch.setattr(native.cpu_loops, "RECORD_VERSION", 1)
    with pytest.raises(ImportError, match="install tensorops again"):
        to.plan("ij->ji", np.ones((300, 400)), device="cpu")
    assert not runs
