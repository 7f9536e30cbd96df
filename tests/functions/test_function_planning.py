"""What planning a whole function gains, and that its kernels are right."""

import functools
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.backends import needs_gpu
from support.functions import EMULATED, ON_GPU, agrees, make_library, whole
from support.random_functions import RandomFunction, check
from support.scale import scaled

import tensorops as to
from tensorops.core.functions.windows import Window
from tensorops.planner.functions import fusing

BOARD = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/programs/functions.py"))
BOXES = [pytest.param("emulated+boxes", marks=EMULATED.marks), pytest.param("torch-cuda+boxes", marks=needs_gpu)]


@pytest.mark.parametrize("name", ["numpy-cpu", "numpy-cpu+boxes", "torch-cpu", "no-loops", EMULATED, *BOXES, *ON_GPU])
def test_random_functions_agree_with_their_eager_runs(name, rng):
    count = scaled(1 if "emulated" in name else 8 if "cuda" in name else 12, 300)
    with make_library(name) as library:
        functions = [RandomFunction(int(seed), library.xp) for seed in rng.integers(2**30, size=count)]
        plans = [check(function, library.put, **library.options) for function in functions]
    assert plans.count(None) <= count // 4 + 1


def test_a_window_through_another_shows_the_same_elements_or_none(rng):
    def shown(window, elements):
        places = sum(np.ix_(*(stride * np.arange(extent) for extent, stride in zip(*window[:2])))) + window.offset
        return elements.reshape(-1)[places]

    found = 0
    for _ in range(500):
        inner = Window.of(rng.integers(1, 5, 3).tolist(), rng.choice([0, 1, 2, 4, 16, -3], 3).tolist(), 40)
        outer = Window.of(
            rng.integers(1, 4, 2).tolist(), rng.integers(-4, 9, 2).tolist(), int(rng.integers(inner.size))
        )
        if outer.reach[0] >= 0 and outer.reach[1] <= inner.size and (both := outer.through(inner)):
            np.testing.assert_array_equal(shown(both, np.arange(200)), shown(outer, shown(inner, np.arange(200))))
            found += 1
    assert found > 100


def test_products_add_into_their_sum_where_it_lies(library, rng):
    def function(xp, a, b, c, total):
        total += 2 * (a @ b) - (c @ a).T / 4

    plan = agrees(library, function, *whole(rng, 4, 100, 100))
    assert len(plan.steps) == 2


@pytest.mark.parametrize("name", ["numpy-cpu", *BOXES])
@pytest.mark.parametrize("axes", [None, (0, 2), (1,), ()])
def test_a_sum_of_permutations_and_its_reduction_are_one_pass(name, axes, rng):
    def function(xp, x, y, d):
        terms = (x - 2 * x.swapaxes(0, 2) + xp.moveaxis(y, 0, 2)) * (d[:, None, None] + d)
        return terms if axes == () else terms.sum(axes) if axes else terms.sum()

    with make_library(name) as library:
        plan = agrees(library, function, *whole(rng, 2, 21, 21, 21, dtype="float32"), whole(rng, 21, dtype="float32"))
    assert [step.flops > 21**3 for step in plan.steps].count(True) == 1


@pytest.mark.parametrize("name", ["numpy-cpu", *BOXES])
def test_a_batch_of_small_matrices_is_one_step(name, rng):
    def function(xp, p, f, q):
        moved = xp.einsum("ij,njk,lk->nil", f, p, f) + q
        return moved @ p - moved.swapaxes(1, 2)

    with make_library(name) as library:
        assert len(agrees(library, function, whole(rng, 301, 3, 3), *whole(rng, 2, 3, 3)).steps) == 1


def test_equal_work_is_done_once_whatever_its_labels(library, rng):
    def function(xp, a, b):
        return xp.einsum("ik,kj->ij", a, b), xp.einsum("qr,pq->rp", b, a) + 1, xp.exp(0 * (b.T @ a.T))

    assert agrees(library, function, *whole(rng, 2, 50, 50)).flops < 3 * 50**3


def test_a_product_joins_its_reader_unless_optimize_is_off(library, rng):
    def function(xp, a, b, v):
        return (2 * (a @ b)) @ v

    arrays = *whole(rng, 2, 500, 500), whole(rng, 500)
    assert agrees(library, function, *arrays).flops < 10 * 500**2
    assert agrees(library, function, *arrays, optimize=False).flops > 500**3


def test_a_common_factor_is_taken_out(library, rng):
    plan = agrees(library, lambda xp, a, b, c: a @ b - 3 * (c @ a.T).T, *whole(rng, 3, 300, 300))
    assert plan.flops < 3 * 300**3 and "common factor" in plan.explain()


def test_a_sum_is_multiplied_out_so_that_it_is_never_formed(library, rng):
    def function(xp, g, t, v, x):
        update = xp.einsum("ma,mb->ab", t, v)
        return xp.einsum("ib,ab->ia", x, g + update - update.T / 2)

    plan = agrees(library, function, whole(rng, 900, 900), *whole(rng, 3, 12, 900))
    assert plan.workspace_size < 900 * 900 * 8 or "cuda" in plan.device
    assert plan.flops < 3 * 12 * 900**2 and "multiplied out" in plan.explain()


def test_a_difference_of_close_values_stays_as_it_was_written(library, rng):
    def function(xp, a, b, m, v):
        return (a - b) @ v + m @ v + (a[0] - b[0])

    close, m = whole(rng, 2, 60, 60) * 2 + 2.0**53, whole(rng, 60, 60)
    agrees(library, function, *close, m, whole(rng, 60))


def test_a_coefficient_of_zero_keeps_a_products_nan(library, rng):
    a = whole(rng, 40, 40)
    a[3, 5] = np.nan
    agrees(library, lambda xp, a, b: b @ b + 0 * (a @ b) + 1e-200 * (1e-200 * (a.T @ b)), a, whole(rng, 40, 40))


@pytest.mark.parametrize("name", ["ccsd", "triples", "elasticity", "lindblad", "kalman"])
def test_the_boards_functions_are_right_and_take_no_more_memory(name, rng):
    def randn(*shape, dtype="float64", like=None):
        return whole(rng, *shape, dtype=dtype) / 8 if like is None else like.astype(dtype)

    function, arguments = BOARD[name](randn, 0.2)
    with_paths = type("WithPaths", (), {**vars(np), "einsum": functools.partial(np.einsum, optimize=True)})
    function = functools.partial(function, with_paths)
    plan, found, peaks = to.plan(function, *arguments, device="cpu"), [], []
    for call in (plan, function):
        tracemalloc.start()
        found.append(call(*arguments))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    for got, want in zip(*found):
        assert np.linalg.norm(got - want) <= 50 * np.finfo(want.dtype).eps * np.linalg.norm(want)
    assert peaks[0] <= peaks[1]


def test_a_long_function_holds_few_arrays_at_once(rng, spy):
    def function(xp, matrices, x):
        total = xp.zeros_like(x)
        for matrix in matrices:
            total += abs(matrix @ x) - (x @ matrix).T
        return total

    looks, counts = spy(fusing, "reads_at"), []
    with make_library("numpy-cpu") as library:
        for length in (10, 40):
            plan = agrees(library, function, whole(rng, length, 100, 100), whole(rng, 100, 100))
            assert plan.workspace_size <= 8 * 100 * 100 * 8
            counts.append(len(looks))
    assert counts[1] - counts[0] < 5 * counts[0]


def test_tiny_steps_that_read_views_merge_rightly(rng):
    def function(xp, a):
        return a[1] @ a[2] @ a[3], a[4, 1:] @ a[5] @ a[1]

    with make_library("emulated") as library:
        plan = agrees(library, function, whole(rng, 6, 12, 12))
    assert any("merged" in step.method for step in plan.steps)


def test_thin_products_are_stacked(library, rng):
    plan = agrees(library, lambda xp, a, b, c, d: 2 * (a @ b.T) - (c @ d.T).T, *whole(rng, 4, 1500, 12))
    assert [step.flops > 1500**2 for step in plan.steps].count(True) == 1


def test_a_profile_has_a_row_for_the_plan(rng):
    a = whole(rng, 20, 20)
    with to.profile() as report:
        plan = to.plan(lambda a: to.einsum("ij,jk", a, a) + 1, a, device="cpu")
        plan(a), plan(a)
    assert [(row.subscripts, row.calls, row.ran_on) for row in report.rows] == [("<lambda>()", 2, "cpu")]
