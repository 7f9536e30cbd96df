"""gemm, gemv, dot, matmul, and batches of separately allocated arrays."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import HAS_GPU, needs_gpu, root_of
from support.emulation import needs_compiler, on_host
from support.problems import FLOATS, scattered, whole_numbers
from support.programs import H100

import tensorops as to
from tensorops import blas
from tensorops.arrays import describe, read_all, to_host
from tensorops.calls.batches.gemm import transposed_products
from tensorops.calls.batches.launches import Grouped, OverStreams, ThroughTables
from tensorops.core.problem import Scaling
from tensorops.cuda.kernels import Kernel
from tensorops.engines.kernels import grouped
from tensorops.runtime.linking import Executable

OPERATIONS = {"N": lambda x: x, "T": lambda x: x.T, "C": lambda x: x.conj().T}


@pytest.fixture
def put(backend, monkeypatch):
    monkeypatch.setenv("TENSOROPS_DEVICE", backend.options.get("device", "auto"))
    return backend.put


@pytest.fixture
def mutable(backend, put):
    if not backend.takes_out:
        pytest.skip("the arrays are immutable")
    return put


def same(got, expected):
    np.testing.assert_array_equal(to_host(got).astype(complex), np.asarray(expected).astype(complex))


def test_a_small_product_with_host_and_device_scalars(put):
    a, b = put(np.array([[2, 5]] * 3, "float32")), put(np.array([[4, 1, 1]] * 2, "float32"))
    same(blas.gemm(a, b), [[28, 7, 7]] * 3)
    same(blas.gemm(a, b, alpha=put(np.array(1, "float32"))), [[28, 7, 7]] * 3)
    same(blas.gemm(a, b, alpha=put(np.array(2))), [[56, 14, 14]] * 3)
    same(blas.gemm(a, a, trans_a="T"), [[12, 30], [30, 75]])


@pytest.mark.parametrize("size", [5, 300])
def test_beta_may_be_an_array_and_zero_still_ignores_nan(size, mutable, rng):
    a = whole_numbers(rng, (size, size), "float64")
    for old, beta in ((np.nan, 0.0), (1.0, 3.0)):
        for alpha in (2, mutable(np.array(2, "float32"))):
            out = mutable(np.full((size, size), old))
            blas.gemm(mutable(a), mutable(a), out, alpha=alpha, beta=mutable(np.array(beta)))
            same(out, 2 * a @ a + beta)
    with pytest.raises(TypeError, match="complex"):
        blas.gemm(mutable(a), mutable(a), alpha=mutable(np.array(1j)))


def test_a_scalar_may_lie_inside_out(mutable):
    if mutable.__self__.array_type is to.DeviceArray:
        pytest.skip("a DeviceArray has no views")
    a, out = mutable(np.full((900, 1), 3.0)), mutable(np.full((900, 900), 2.0))
    same(blas.gemm(a, a, out, trans_b="T", alpha=out[0, 0, ...]), np.full((900, 900), 18))


def test_matmul_computes_in_the_operands_type_whatever_out_is():
    big, out = np.array([[2**62 + 1]]), np.zeros((1, 1), "uint64")
    assert to.matmul(big, [[1]], out, casting="unsafe") == 2**62 + 1
    small = np.full((2, 2), 100, "int8")
    same(to.matmul(small, small, (np.zeros((2, 2), "int32"),)), np.matmul(small, small, np.zeros((2, 2), "int32")))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("sizes", [(3, 4, 5), (150, 140, 130)])
def test_all_nine_transpositions(order, sizes, mutable, rng):
    m, n, k = sizes
    for trans_a, trans_b in itertools.product("NTC", repeat=2):
        shapes = (m, k) if trans_a == "N" else (k, m), (k, n) if trans_b == "N" else (n, k), (m, n)
        a, b, c = (whole_numbers(rng, shape, "complex64").copy(order) for shape in shapes)
        product, options = OPERATIONS[trans_a](a) @ OPERATIONS[trans_b](b), {"trans_a": trans_a, "trans_b": trans_b}
        same(
            blas.gemm(mutable(a), mutable(b), mutable(c.copy(order)), alpha=2j, beta=-3, **options),
            2j * product - 3 * c,
        )
        result = blas.gemm(mutable(a), mutable(b), order=order, **options)
        same(result, product)
        assert to_host(result).flags[order]


def test_nan_in_padding_and_in_out_goes_nowhere(mutable, rng):
    if mutable.__self__.array_type is to.DeviceArray:
        pytest.skip("a DeviceArray has no views")
    backing = np.full((3, 128, 136), np.nan, "float32")
    backing[:2, :, :128] = rng.standard_normal((2, 128, 128))
    placed = mutable(backing.copy())
    a, b, out = (placed[n, :, :128].T for n in range(3))
    blas.gemm(a, b, out, beta=0)
    exact, after = backing[0, :, :128].T.astype(float) @ backing[1, :, :128].T, to_host(placed)
    assert np.linalg.norm(after[2, :, :128].T - exact) < 6e-6 * np.linalg.norm(exact)
    assert np.isnan(after[:, :, 128:]).all()


def test_gemv_and_dot(put, rng):
    a, x, y = (whole_numbers(rng, shape, "complex128") for shape in ((40, 70), (70,), (40,)))
    same(blas.gemv(put(a), put(x), alpha=2), 2 * a @ x)
    same(blas.gemv(put(a), put(y), trans_a="C"), a.conj().T @ y)
    same(blas.dot(put(x), put(x)), x @ x)
    same(blas.dot(put(x), put(x), conj=True), np.vdot(x, x))


@pytest.mark.parametrize(
    ("narrow", "wide"), [("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32"), ("int8", "float32")]
)
def test_narrow_operands_sum_into_a_wide_result(narrow, wide, put, rng):
    a, b = (
        rng.integers(-100, 100, shape).astype(to.core.dtypes.to_numpy(narrow)) for shape in ((256, 640), (640, 192))
    )
    result = to_host(blas.gemm(put(a), put(b), dtype=wide))
    np.testing.assert_array_equal(result, (a.astype(float) @ b.astype(float)).astype(wide), strict=True)


@needs_gpu
@pytest.mark.parametrize(("narrow", "wide"), [("float16", "float32"), ("int8", "int32"), ("int8", "float32")])
def test_narrow_operands_are_not_widened_first(narrow, wide, rng):
    a, b = rng.integers(-9, 9, (2, 2048, 2048)).astype(narrow)
    plan = to.plan("ik,kj->ij", a, b, dtype=wide, device="cuda")
    assert all(task.problem.inputs[0].dtype == narrow for task in plan._program.tasks if not task.problem.is_copy)
    same(plan(a, b), a.astype("float32") @ b.astype("float32"))


@pytest.mark.parametrize(
    "shapes",
    [
        ((4,), (4,)),
        ((3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 1, 3, 4), (6, 4, 5)),
        ((3, 4), (2, 4, 5)),
        ((3, 0), (0, 5)),
        ((0, 3, 4), (4, 5)),
    ],
)
def test_matmul_follows_numpy(shapes, put, rng):
    a, b = (whole_numbers(rng, shape, "int64") for shape in shapes)
    np.testing.assert_array_equal(to_host(to.matmul(put(a), put(b))), np.matmul(a, b), strict=True)


def test_shape_errors_show_both_shapes():
    a, b = np.ones((2, 1)), np.ones((3, 4))
    for call in (blas.gemm, blas.gemv, blas.dot, to.matmul, lambda x, y: blas.gemm_batched([a.T, x], [a, y])):
        with pytest.raises(ValueError, match=r"\(2, 1\).*\(3, 4\)"):
            call(a, b)
    with pytest.raises(ValueError, match=r"\(2, 3, 3\) and \(4, 3, 3\)"):
        to.matmul(np.ones((2, 3, 3)), np.ones((4, 3, 3)))
    with pytest.raises(ValueError, match="trans_b must be one of"):
        blas.gemm(b, b, trans_b="H")


@pytest.fixture
def ways(spy):
    """Gives the way in which each batch so far was started. One that ran as a loop of calls has no entry."""
    starts = {way: spy(way, "start") for way in (ThroughTables, Grouped, OverStreams)}
    return lambda: [way for way, calls in starts.items() for _ in calls]


@pytest.fixture
def is_resident(request, backend):
    """Whether the backend's arrays may share launches. Those on the host, and JAX's, run as a loop."""
    return request.node.callspec.params["backend"] in ("torch-cuda", "cupy-cuda", "devicearray-cuda")


def draw_batch(rng, dtype, mixed, count=12):
    sizes = [rng.integers(0 if n == 3 else 1, 70, 3) if mixed else (33, 40, 17) for n in range(count)]
    return [[whole_numbers(rng, shape, dtype) for shape in ((k, m), (k, n), (m, n))] for m, n, k in sizes]


@pytest.mark.parametrize("dtype", [*FLOATS, "int32"])
@pytest.mark.parametrize(
    ("mixed", "streams", "way"), [(False, None, ThroughTables), (True, None, Grouped), (True, 3, OverStreams)]
)
def test_batches(dtype, mixed, streams, way, backend, put, ways, is_resident, rng):
    members = draw_batch(rng, dtype, mixed)
    a_list, b_list, outs = ([put(member[n].copy()) for member in members] for n in range(3))
    products = [a.astype(complex).conj().T @ b.astype(complex) for a, b, _ in members]
    results = blas.gemm_batched(a_list, b_list, trans_a="C", streams=streams)
    for result, product in zip(results, products, strict=True):
        assert isinstance(result, backend.array_type) and to_host(result).dtype.name == dtype
        same(result, product)
    if backend.takes_out:
        blas.gemm_batched(a_list, b_list, outs, trans_a="C", alpha=put(np.array(2, dtype)), beta=-1, streams=streams)
        for out, product, (_, _, c) in zip(outs, products, members):
            same(out, 2 * product - c.astype(complex))
    assert ways() == [way] * 2 * is_resident


def test_a_batch_may_add_into_one_out_or_feed_itself(mutable, ways, rng):
    a, b, c = (whole_numbers(rng, (9, 9), "float64") for _ in range(3))
    x, y, out = mutable(a), mutable(b), mutable(c.copy())
    blas.gemm_batched([x, y, out], [y, x, x], [out] * 3, beta=1)
    total = c + a @ b + b @ a
    same(out, total + total @ a)
    assert ways() == []  # Its members depend on each other, so they cannot share a launch.


def test_a_refused_batch_writes_nothing(mutable):
    a, outs = mutable(np.ones((2, 2))), [mutable(np.zeros((2, 2))), mutable(np.zeros((2, 3)))]
    with pytest.raises(ValueError, match=r"out has shape \(2, 3\)"):
        blas.gemm_batched([a, a], [a, a], outs)
    same(outs[0], np.zeros((2, 2)))
    assert blas.gemm_batched([], []) == []


@pytest.mark.parametrize("subscripts", ["abk,kc->cba", "ak,kb,bc,cd->da", "abk->kab"])
@pytest.mark.parametrize("streams", [None, 2])
def test_a_plan_maps_over_tuples(subscripts, streams, put, ways, is_resident, spy, rng):
    extents = {"a": 20, "b": 130, "c": 9, "d": 150, "k": 140}
    terms = subscripts.split("->")[0].split(",")
    members = [[whole_numbers(rng, [extents[m] for m in term], "float64") for term in terms] for _ in range(9)]
    tuples = [tuple(map(put, member)) for member in members]
    plan = to.plan(subscripts, *tuples[0])
    runs = spy(Executable, "run")
    for result, member in zip(plan.map(tuples, alpha=3, streams=streams), members, strict=True):
        same(result, 3 * np.einsum(subscripts, *member, optimize=True))
    assert ways() == [OverStreams if streams else ThroughTables] * is_resident
    if is_resident:
        assert len({stream for _, _, _, stream, _, _ in runs}) == (streams or 0)


@needs_gpu
@pytest.mark.parametrize(("engine", "takes_tables"), [("cublas", True), ("kernels", True), ("cutensor", False)])
def test_every_engine_maps(engine, takes_tables, spy, rng):
    members = whole_numbers(rng, (70, 2, 48, 48), "float32")
    tuples = [tuple(map(to.to_device, member)) for member in members]
    plan = to.plan("ik,jk->ij", *tuples[0], engine=engine)
    starts, runs = spy(ThroughTables, "start"), spy(Executable, "run")
    for result, (a, b) in zip(plan.map(tuples), members, strict=True):
        same(result, a @ b.T)
    assert (len(starts), len(runs)) == ((1, 0) if takes_tables else (0, len(members)))
    executable = starts[0][0].executable if takes_tables else runs[0][0]
    assert engine in [task.candidate.engine for task in executable.program.tasks]


@needs_gpu
def test_a_batch_longer_than_a_grid(ways, spy):
    torch = pytest.importorskip("torch")
    a = torch.randint(-3, 3, (70_000, 2, 2), device="cuda").float()
    assert torch.equal(torch.stack(blas.gemm_batched(a, a)), a @ a)
    plan = to.plan("ik,kj->ij", a[0], a[1], engine="kernels")
    launches = spy(Kernel, "launch")
    assert torch.equal(torch.stack(plan.map([(x, x) for x in a])), a @ a)
    assert ways() == [ThroughTables] * 2 and {rows for _, _, rows, *_ in launches} == {65_535, 70_000 - 65_535}


@needs_compiler
@pytest.mark.parametrize("dtype", ["float16", "complex128", "bool"])
def test_the_grouped_kernel_on_the_host(dtype, rng):
    members = [[scattered(rng, x) for x in (a.T, b, c)] for a, b, c in draw_batch(rng, dtype, True, 5)]
    expected = [(a @ b + c).astype(dtype) for a, b, c in members]
    surroundings = [root_of(c)[0].copy() for _, _, c in members]
    _, pointers, keys = zip(*map(read_all, members))
    arithmetic = to.core.dtypes.arithmetic(dtype)
    layouts = [tuple(describe(key).layout for key in member) for member in keys]
    problem = transposed_products(layouts, arithmetic, Scaling.BETA)
    [spec] = grouped.offer(problem, H100).config.specs(problem)
    a, b, c = np.array(pointers).T.copy()
    on_host(spec, arithmetic).start([table.ctypes.data for table in (b, a, c)], 0, 0, 1, 1)
    for (_, _, c), product, before in zip(members, expected, surroundings):
        same(c, product)
        assert (root_of(c)[0].view("u1") != before.view("u1")).sum() <= c.nbytes


def test_eight_threads_each_with_a_stream(put, rng):
    on_gpu = (
        HAS_GPU
        and not isinstance(put(np.ones(1)), np.ndarray)
        and describe(read_all([put(np.ones(1))])[2][0]).device >= 0
    )
    jobs = [whole_numbers(rng, (2, 200, 200), "float32") for _ in range(8)]

    def work(pair):
        stream, (a, b) = to.Stream() if on_gpu else None, map(put, pair)
        results = [blas.gemm(a, b, alpha=n, stream=stream) for n in range(20)]
        if stream:
            stream.synchronize()
        for n, result in enumerate(results):
            same(result, n * (pair[0] @ pair[1]))

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, jobs))) == 8


@pytest.mark.parametrize("order", [None, "k", "c", "f", "F"])
def test_matmul_takes_numpy_s_spellings_of_order(order):
    a, b = np.ones((2, 3)), np.ones((3, 4))
    assert to.matmul(a, b, order=order).strides == np.matmul(a, b, order=order).strides
