"""A real cluster of worker processes."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from support.backends import HAS_GPU, needs_gpu
from support.networks import lattice, sliced_tree
from support.problems import make_case, random_case, whole_numbers

import tensorops as to

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "silence_logs": 50}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


def test_random_expressions_on_numpy_and_dask_arrays(client, rng):
    for _ in range(25):
        case = random_case(rng, rng.choice(["float16", "complex128", "int32", "bool"]), sizes=(0, 1, 2, 3, 5, 7, 7))
        case.out, case.options = None, {}
        operands = [da.from_array(x, 2) if rng.random() < 0.4 else x for x in case.operands]
        result = to.distributed.contract(case.subscripts, *operands, client=client, device="cpu")
        case.check(np.asarray(result), case.expected())


def test_both_workers_take_slices_in_a_semiring(client, rng):
    a = whole_numbers(rng, (200, 150), "float64")
    with distributed.get_task_stream(client) as stream:
        result = to.distributed.contract("ik,jk->ij", a, a, client=client, semiring="min-plus", device="cpu")
    np.testing.assert_array_equal(result, (a[:, None] + a).min(-1))
    assert len({task["worker"] for task in stream.data if str(task["key"][0]).startswith("run")}) == 2


def test_a_worker_is_killed_half_way(client, rng):
    case = make_case(rng, "abe,bcf,cde,daf->", dict.fromkeys("abcdef", 40), "int64")
    victim, killed = next(iter(client.run(os.getpid).items())), []

    def has_partial_results(dask_worker):
        return any(str(key[0]).startswith("run") for key in dask_worker.data)

    def kill():
        deadline = time.monotonic() + 60
        while not killed and time.monotonic() < deadline:
            if client.run(has_partial_results, workers=[victim[0]])[victim[0]]:
                os.kill(victim[1], signal.SIGKILL)
                killed.append(time.monotonic())

    killer = threading.Thread(target=kill)
    killer.start()
    result = to.distributed.contract(case.subscripts, *case.operands, client=client, device="cpu")
    finished = time.monotonic()
    killer.join()
    assert killed and killed[0] < finished
    assert result == to.contract(case.subscripts, *case.operands, dtype="float64", device="cpu")
    client.wait_for_workers(2)


def test_a_result_beyond_memory_is_described_and_a_corner_costs_one_task(client, rng):
    a, b = (whole_numbers(rng, (200_000, 8), "float64") for _ in "ab")
    result = to.distributed.contract(
        "ik,jk->ij", a, da.from_array(b, 50_000), client=client, compute=False, device="cpu"
    )
    assert (result.shape, result.dtype) == ((200_000, 200_000), "float64")
    with distributed.get_task_stream(client) as stream:
        corner = result[-30:, :20].compute()
    np.testing.assert_array_equal(corner, a[-30:] @ b[:20].T)
    assert len(stream.data) < 10 and np.prod(result.chunksize) * 8 <= 2**27


def test_a_corner_does_not_write_out_the_tasks_of_the_whole(client, rng):
    v = whole_numbers(rng, (4000,), "float64")
    result = to.distributed.contract("i,j,k->ijk", v, v, v, client=client, compute=False, device="cpu")
    assert result[5, 6, 7].compute(scheduler="sync") == v[5:8].prod()
    assert not result.dask.layers[result.name].is_materialized()


def test_a_result_of_over_32_axes(client):
    a = np.arange(8.0).reshape(8, *[1] * 39)
    result = to.distributed.contract(a, range(40), range(1, 40), client=client, device="cpu")
    assert result.shape == a.shape[1:] and result.item() == 28


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_a_dask_array_of_sums_over_slices(dtype, client, rng):
    a, b = whole_numbers(rng, (5, 401, 3), dtype), whole_numbers(rng, (401, 1, 2), dtype)
    result = to.distributed.contract("ikl,klj->ji", a, b, client=client, compute=False, device="cpu")
    np.testing.assert_array_equal(result.compute(), np.einsum("ikl,klj->ji", a, b), strict=True)


def test_a_result_goes_to_zarr(client, rng, tmp_path):
    zarr = pytest.importorskip("zarr")
    a = whole_numbers(rng, (301, 7), "float32")
    to.distributed.contract("ik,jk->ij", a, a, client=client, compute=False, device="cpu").to_zarr(tmp_path / "out")
    np.testing.assert_array_equal(zarr.open(tmp_path / "out")[...], a @ a.T)


@pytest.mark.parametrize("output", ["", "ij"])
@pytest.mark.parametrize("compute", [True, False])
def test_exponents_across_workers(output, compute, client, rng):
    a, b = (whole_numbers(rng, (n, 400), "complex128") * 10.0 ** rng.integers(-3, 3, 400) for n in (3, 2))
    a[:, :200] = a[0] = 0
    answer = to.distributed.contract(
        f"ik,jk->{output}", a * 1e-300, b * 1e-300, client=client, strip_exponent=True, compute=compute, device="cpu"
    )
    mantissa, exponent = answer if compute else da.compute(*answer)
    assert 1 <= np.maximum(abs(mantissa.real), abs(mantissa.imag)).max() < 10
    np.testing.assert_allclose(mantissa * 10 ** (exponent + 600), np.einsum(f"ik,jk->{output}", a, b), 1e-12)


def test_workers_keep_small_results_beside_large_ones_that_cancel(client):
    a = np.zeros((2, 400), "float32")
    a[0, 0], a[0, 399], a[1, 0] = 2.0**100, -(2.0**100), 5 * 2.0**-100
    ones = np.ones(400, "float32")
    mantissa, exponent = to.distributed.contract("ik,k->", a[:1], ones, client=client, strip_exponent=True)
    assert mantissa == exponent == 0
    mantissa, exponent = to.distributed.contract("ik,k->i", a, ones, client=client, strip_exponent=True)
    np.testing.assert_allclose(mantissa * 10**exponent, [0, 5 * 2.0**-100], 1e-6)


def test_workers_keep_missing_edges_and_name_a_negative_operand(client, rng):
    edges = np.where(rng.random((30, 30)) < 0.1, rng.integers(-9, 9, (30, 30)), 127).astype("int8")
    lengths = np.where(edges == 127, np.inf, edges)
    options = {"client": client, "device": "cpu"}
    got = to.distributed.contract("ik,kj->ij", edges, edges, semiring="min-plus", dtype="int32", **options)
    np.testing.assert_array_equal(got, (lengths[:, :, None] + lengths).min(1).clip(max=2**31 - 1))
    with pytest.raises(ValueError, match="operand 1 has a negative value"):
        to.distributed.contract("ij,jk,kl->il", abs(edges), edges, abs(edges), semiring="max-product", **options)


@pytest.mark.parametrize("has_tree", [False, True])
def test_a_network_is_sliced_among_the_workers_and_within_them(has_tree, client, rng):
    case = lattice(rng, 5, 4)
    options = {"optimize": sliced_tree(case, 2**7)} if has_tree else {"memory_limit": 2**16}
    with distributed.get_task_stream(client) as stream:
        result = to.distributed.contract(case.subscripts, *case.operands, client=client, device="cpu", **options)
    assert result == pytest.approx(to.contract(case.subscripts, *case.operands, device="cpu"), 1e-11)
    assert 8 <= sum(str(task["key"][0]).startswith("run") for task in stream.data) < 64


@needs_gpu
def test_workers_use_the_gpu(client, rng):
    a = whole_numbers(rng, (900, 800), "float32")
    np.testing.assert_array_equal(to.distributed.contract("ik,jk->ij", a, a, client=client), a @ a.T)
    assert any(client.run(to.cuda.device.is_started).values())


def test_errors_name_their_cause(client):
    with pytest.raises(ValueError, match="client must be"):
        to.distributed.contract("i", np.ones(2), client=None)
    with pytest.raises(ValueError, match="mode 'i' has extent 2"):
        to.distributed.contract("i,i", np.ones(2), da.ones(3), client=client)
    with pytest.raises(MemoryError, match="memory_limit is 1 B"):
        to.distributed.contract("ij,jk,kl->", *[np.ones((9, 9))] * 3, client=client, memory_limit=1, device="cpu")
    if not HAS_GPU:
        with pytest.raises(RuntimeError, match="no GPU can be used"):
            to.distributed.contract("i", np.ones(2), client=client, device="cuda")
