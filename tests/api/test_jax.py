"""tensorops.jax.einsum gives what jax.numpy.einsum gives, under every transformation. Whole numbers keep it exact."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from support.backends import needs_gpu
from support.problems import random_expression, whole_numbers
from support.programs import H100
from support.scale import scaled

jax = pytest.importorskip("jax", minversion="0.10")

import jax.numpy as jnp  # noqa: E402
from support.under_jax import on_our_engines  # noqa: E402

import tensorops as to  # noqa: E402
from tensorops.api.jax.contraction import Contraction  # noqa: E402
from tensorops.api.jax.planning import Job  # noqa: E402
from tensorops.api.jax.preparing import numbered  # noqa: E402
from tensorops.jax import einsum  # noqa: E402


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def calls(device):
    with on_our_engines(device) as calls:
        yield calls


@pytest.fixture
def cpu_calls():
    with on_our_engines("cpu") as calls:
        yield calls


def arrays(rng, *shapes, dtype="float32"):
    return [whole_numbers(rng, shape, dtype) for shape in shapes]


def same(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(np.asarray(ours).astype(complex), np.asarray(theirs).astype(complex))


def agree(program, *operands):
    """`program` takes an einsum and the operands. The reference runs on the CPU, where it compiles quickest."""
    got = jax.jit(partial(program, einsum))(*operands)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(partial(program, jnp.einsum))(*operands)
    same(got, expected)
    assert [x.weak_type for x in jax.tree.leaves(got)] == [x.weak_type for x in jax.tree.leaves(expected)]


def random_problem(rng, dtype, operands):
    subscripts, extents = random_expression(rng, operands, sizes=(1, 2, 3, 4), modes=5)
    shapes = [[extents[mode] for mode in term] for term in subscripts.partition("->")[0].split(",")]
    return subscripts, arrays(rng, *shapes, dtype=dtype)


def with_derivatives(subscripts, einsum, *operands):
    function = partial(einsum, subscripts, precision="highest")
    value, pull_back = jax.vjp(function, *operands)
    seed = (jnp.arange(value.size) % 3 - 1).reshape(value.shape).astype(value.dtype)
    return value, pull_back(seed), jax.jvp(function, operands, tuple(1 - x for x in operands))[1]


@pytest.mark.parametrize("operands", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_random_expressions_and_their_derivatives(calls, device, rng, dtype, operands):
    for _ in range(scaled(3 if device == "cpu" else 1, 30)):
        subscripts, given = random_problem(rng, dtype, operands)
        before = len(calls)
        agree(partial(with_derivatives, subscripts), *given)
        assert len(calls) > before, subscripts


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32", "bool"])
def test_random_expressions_on_a_platform_that_is_left_to_xla(rng, dtype):
    with jax.default_device(jax.devices("cpu")[0]):
        for operands in (1, 2, 3, 5):
            subscripts, given = random_problem(rng, dtype, operands)
            same(einsum(subscripts, *given), jnp.einsum(subscripts, *given))
            assert "callback" not in jax.jit(partial(einsum, subscripts)).lower(*given).as_text()
            if dtype in ("float32", "complex128"):
                agree(partial(with_derivatives, subscripts), *given)


def test_random_batches(cpu_calls, rng):
    for _ in range(scaled(6, 60)):
        subscripts, given = random_problem(rng, "float32", 3)
        axes = [int(rng.integers(x.ndim + 1)) if n == 0 or rng.random() < 0.5 else None for n, x in enumerate(given)]
        given = [x if axis is None else np.stack([x, 1 - x, -x], axis) for x, axis in zip(given, axes)]
        agree(lambda e, *xs, s=subscripts, axes=axes: jax.vmap(partial(e, s), axes)(*xs), *given)
    assert cpu_calls


def cubic(einsum, x, w):
    return einsum("ij,jk,ik->", x, w, x * x, precision="highest")


def scanned(einsum, x, w):
    step = jax.checkpoint(lambda carry, _: (einsum("ij,kj->ik", carry, w, precision="highest"), None))
    return jax.lax.scan(step, x, length=3)[0].sum()


TRANSFORMED = {
    "vmap of grad": lambda e, x, w: jax.vmap(jax.grad(partial(cubic, e)), (0, None))(jnp.stack([x, -x]), w),
    "hessian": lambda e, x, w: jax.hessian(lambda x: (e("ij,jk->ik", x, w, precision="highest") ** 2).sum())(x),
    "scan of checkpoint": lambda e, x, w: jax.grad(partial(scanned, e), (0, 1))(x, w),
    "linear_transpose": lambda e, x, w: jax.linear_transpose(lambda x: e("ij,jk,kl->il", x, w, w), x)(x),
    "cond": lambda e, x, w: jax.lax.cond(x.max() > -9, lambda: e("ij,jk->ik", x, w), lambda: x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations(calls, rng, name):
    agree(TRANSFORMED[name], *arrays(rng, (3, 4), (4, 4)))
    assert calls


def test_shard_map_on_one_device(calls, device, rng):
    x, w = arrays(rng, (3, 4), (5, 4))
    mesh = jax.sharding.Mesh(jax.devices(device)[:1], ("rows",))
    product = jax.shard_map(
        partial(einsum, "ij,kj->ik"), mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
    )
    same(jax.jit(product)(x, w), x @ w.T)
    assert calls


@pytest.mark.parametrize(("check", "value"), [(jax.debug_nans, 0.0), (jax.debug_infs, 1e30)])
def test_jax_finds_where_a_value_went_wrong(check, value):
    x = np.full((2, 2), 1e30 if value else np.inf, "float32")
    with check(True), pytest.raises(FloatingPointError, match="dot_general"):
        einsum("ij,jk->ik", x, np.full_like(x, value))


def test_outside_jit(calls, rng):
    x, w = arrays(rng, (3, 4), (4, 5))
    same(einsum("ij,jk->ik", x, w), x @ w)
    with jax.disable_jit():
        same(jax.grad(lambda x: einsum("ij,jk->ik", x, w).sum())(x), np.ones((3, 5), "float32") @ w.T)
    assert calls


@pytest.mark.parametrize(
    ("first", "second", "preferred"),
    [
        ("bfloat16", "bfloat16", None),
        ("bfloat16", "bfloat16", "float32"),
        ("float16", "float32", None),
        ("float32", "float32", "bfloat16"),
        ("int32", "float32", None),
        ("float32", "complex64", None),
    ],
)
def test_mixed_and_preferred_types(calls, rng, first, second, preferred):
    def program(einsum, x, w):
        value, pull_back = jax.vjp(lambda w: einsum("ij,kj->ki", x, w, preferred_element_type=preferred), w)
        return value, pull_back(jnp.ones_like(value))

    agree(program, whole_numbers(rng, (3, 4), first), whole_numbers(rng, (5, 4), second))
    assert calls


FORMS = {
    "implicit output": lambda e, x, y: e("ba,ac", x[0], y),
    "ellipses": lambda e, x, y: e("...j,jk->k...", x, y),
    "interleaved": lambda e, x, y: e(x, [..., 1], y, [1, 2], [2, ...]),
    "broadcast": lambda e, x, y: e("bij,bjk->bik", x, y[None]),
    "broadcast sum": lambda e, x, y: e("bij,jk->bik", x, y[:1]),
    "diagonal": lambda e, x, y: e("bii,ik->bk", x[..., :3], y[:3]),
    "weak factor": lambda e, x, y: e(",jk->kj", 2.0, y.astype("bfloat16")),
    "weak result": lambda e, x, y: e(",->", 2.0, 3),
    "empty sum": lambda e, x, y: e("bij,jk->bik", x[..., :0], y[:0]),
    "path": lambda e, x, y: e("bij,jk,lk->bil", x, y, y, optimize=[(1, 2), (0, 1)]),
    "no search": lambda e, x, y: e("bij,jk,lk->bil", x, y, y, optimize=False),
    "best path": lambda e, x, y: e("bij,jk,lk->bil", x, y, y, optimize=True),
    "algorithm": lambda e, x, y: e("bij,jk->bik", x, y, precision="F32_F32_F32"),
    "int8": lambda e, x, y: e("bij,jk->bik", x.astype("int8"), y.astype("int8"), preferred_element_type="int32"),
    "float8": lambda e, x, y: e("bij,jk->bik", x.astype("float8_e4m3fn"), y.astype("float8_e4m3fn")),
    "own product": lambda e, x, y: e("bij,jk", x, y, _dot_general=lambda *a, **k: 2 * jax.lax.dot_general(*a, **k)),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_call(cpu_calls, rng, name):
    agree(FORMS[name], *arrays(rng, (2, 3, 4), (4, 5)))
    assert bool(cpu_calls) != (name in ("weak result", "empty sum", "algorithm", "int8", "float8", "own product"))


@pytest.mark.parametrize(
    ("subscripts", "options"),
    [
        ("ij,jk->iz", {}),
        ("ij,kj->ik", {}),
        ("ijk,jk->i", {}),
        ("ij->i", {}),
        ("ij,jk", {"precision": "best"}),
        ("ij,jk", {"preferred_element_type": "best"}),
        ("ij,jk", {"out": np.ones((2, 4))}),
    ],
)
def test_errors_are_those_of_jax(subscripts, options):
    operands = np.ones((2, 3)), np.ones((3, 4))
    with pytest.raises((ValueError, TypeError, KeyError, NotImplementedError)) as theirs:
        jnp.einsum(subscripts, *operands, **options)
    with pytest.raises(theirs.type) as ours:
        einsum(subscripts, *operands, **options)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("given", "default", "wanted"),
    [
        (None, None, "tf32"),
        (None, "float32", "full"),
        ("high", "highest", "tf32"),
        (jax.lax.Precision.HIGHEST, None, "full"),
        (("default", "highest"), None, "full"),
    ],
)
def test_precision_reaches_the_planner_and_the_gradient(cpu_calls, spy, rng, given, default, wanted):
    jobs, (x, w) = spy(Job, "executable"), arrays(rng, (3, 4), (4, 5))
    with jax.default_matmul_precision(default):
        jax.jit(jax.value_and_grad(lambda x: einsum("ij,jk->ik", x, w, precision=given).sum()))(x)
    assert [job.options.precision for job, _ in jobs] == [wanted] * 2


def test_the_workspace_is_xlas(calls, rng):
    given = arrays(rng, (96, 80), (80, 72), (72, 88), (88, 64), dtype="float64")
    agree(lambda e, *xs: e("ab,bc,cd,de->ea", *xs), *given)
    assert len(calls[0]._results) == 2


def test_a_program_runs_again_on_other_buffers(calls, rng):
    """With enough operations in a row, XLA records them on a GPU and replays the recording."""

    def program(einsum, x, w):
        for _ in range(6):
            x = einsum("nij,njk->nki", x, w, precision="highest") % 3
        return x

    compiled, kept = jax.jit(partial(program, einsum)), []
    for _ in range(4):
        x, w = arrays(rng, (500, 3, 3), (500, 3, 3))
        kept.append((jnp.asarray(x), jnp.asarray(w)))
        for _ in range(2):
            same(compiled(*kept[-1]), program(lambda *a, precision: np.einsum(*a), x, w))
    assert calls


@pytest.mark.parametrize("subscripts", ["nj,jk->kn", "nj,kk,nl->l", "nj,jk,kl,lm,mi->in"])
def test_contract_takes_symbolic_shapes(subscripts, rng):
    def function(x, w, contract=to.contract):
        return contract(subscripts, *[x if "n" in term else w for term in subscripts.split("->")[0].split(",")])

    x, w = arrays(rng, (3, 4), (4, 4))
    exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), x.dtype), w)
    for rows in (x, x[:1]):
        same(exported.call(rows, w), function(rows, w, np.einsum))


def test_exported_programs_hold_only_standard_operations(cpu_calls, rng):
    x, w = arrays(rng, (3, 4), (4, 5))
    for shape in (x.shape, jax.export.symbolic_shape("n, 4")):
        export = jax.export.export(jax.jit(partial(einsum, "ij,jk->ki")), platforms=["cpu", "cuda"])
        same(export(jax.ShapeDtypeStruct(shape, x.dtype), w).call(x, w), (x @ w).T)
    assert not cpu_calls


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype", "is_ours"),
    [
        ("ik,kj->ij", [(4096, 4096)] * 2, "bfloat16", False),
        ("bki,bjk->bij", [(16, 1024, 1024)] * 2, "float64", False),
        ("bki,bjk->bij", [(16, 1024, 1024)] * 2, "float32", True),
        ("akb,ckd->dbca", [(6, 7, 8), (5, 7, 3)], "float32", False),
        ("ij,ij,j->ij", [(8000, 8000), (8000, 8000), (8000,)], "float32", False),
        ("ij,j->i", [(8000, 8000), (8000,)], "float32", False),
        ("ik,kj->ij", [(8000, 0), (0, 8000)], "float32", False),
        ("nij,njk->nik", [(2_000_000, 3, 3)] * 2, "float64", True),
        ("aib,ic->acb", [(3000, 24, 500), (24, 20)], "float32", True),
    ],
)
def test_xla_keeps_what_it_does_as_well(subscripts, shapes, dtype, is_ours):
    inputs, output = subscripts.split("->")
    contraction = Contraction(*numbered(inputs.split(","), output), dtype, (jax.lax.Precision.HIGHEST,) * 2)
    assert Job(contraction, shapes, [dtype] * len(shapes)).beats_xla(H100, {}) == is_ours


def test_lowering_for_a_gpu_that_is_not_here_leaves_all_to_xla():
    x = jax.ShapeDtypeStruct(
        (10**6, 3, 3), "float32", sharding=jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    )
    text = jax.jit(partial(einsum, "nij,njk->nik")).trace(x, x).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text and "callback" not in text


@needs_gpu
def test_a_gpu_runs_what_we_win_and_leaves_the_rest(rng):
    x, w = arrays(rng, (300_000, 3, 3), (300_000, 3, 3))
    product = jax.jit(partial(einsum, "nij,njk->nik"))
    assert "callback" in product.lower(x, w).as_text()
    assert "callback" not in product.lower(x[:9], w[:9]).as_text()
    same(product(x, w), x @ w)


@needs_gpu
@pytest.mark.parametrize("engine", ["cublas", "cutensor"])
def test_libraries_run_on_xlas_stream(rng, monkeypatch, engine):
    from tensorops.api.jax import planning

    monkeypatch.setattr(planning, "Options", partial(planning.Options, engine=engine))
    with on_our_engines("cuda") as calls:
        agree(lambda e, x, w: e("ij,jk->ik", x + 1, w, precision="highest") - 1, *arrays(rng, (96, 80), (80, 72)))
    assert calls and not calls[0].can_be_recorded


def test_importing_tensorops_does_not_load_jax():
    subprocess.run([sys.executable, "-c", "import sys, tensorops; assert 'jax' not in sys.modules"], check=True)


def test_contract_and_plans_take_tracers(calls, rng):
    x, w = arrays(rng, (3, 4), (4, 5))
    plan = to.plan("ij,jk->ki", x, w, order="F")
    for function in (partial(to.contract, "row inner, inner column -> column row"), plan, lambda *a: to.matmul(*a).T):
        same(jax.jit(function)(x, w), (x @ w).T)
        same(jax.grad(lambda x, f=function: f(x, w).sum())(x), np.ones((3, 5), "float32") @ w.T)
    assert calls


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "uint8", "bool"])
def test_contract_gives_the_same_under_a_trace(cpu_calls, rng, dtype):
    for operands in (1, 2, 3, 6):
        subscripts, given = random_problem(rng, dtype, operands)
        function = partial(to.contract, subscripts, conj=(0,), alpha=1 if dtype == "bool" else 2)
        same(jax.jit(function)(*given), function(*given, device="cpu"))


def test_contract_keeps_numpys_rules_under_a_trace(cpu_calls, rng):
    counts, (x, w) = np.arange(12, dtype="int32").reshape(3, 4), arrays(rng, (3, 4), (4, 5))
    same(jax.jit(partial(to.contract, "ij,jk"))(counts, w), counts @ w)
    same(jax.jit(partial(to.contract, "ij,jk", dtype="float16", casting="same_kind"))(x, w), (x @ w).astype("float16"))
    same(jax.grad(lambda alpha: to.contract("ij,jk->", x, w, alpha=alpha))(np.float32(2)), (x @ w).sum())
    large, small = np.full((2, 2), 512, "float16"), np.full((2, 2), 2**-10, "float16")
    chain = partial(to.contract, "ij,jk,kl", optimize=[(0, 1), (0, 1)])
    same(jax.jit(chain)(large, large, small), np.full((2, 2), 1024, "float16"))
    with jax.enable_x64(False):
        same(jax.jit(lambda x: to.contract("ij,jk", x, w.astype("float64")))(x), x @ w)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"out": np.ones((3, 3))}, "no out="),
        ({"stream": 0}, "stream="),
        ({"memory_limit": "1GiB"}, "memory_limit='1GiB' cannot be used under jit"),
        ({"device": "cpu"}, "JAX chooses the device"),
        ({"engine": "cublas"}, "engine='cublas' cannot"),
        ({"tune": True}, "tune=True cannot"),
        ({"semiring": "max-product"}, "only sums of products"),
        ({"dtype": "float32"}, "casting='safe'"),
        ({"alpha": 1j}, "is complex"),
        ({"alpha": np.ones(2)}, "0-d array"),
    ],
)
def test_contract_names_what_a_trace_cannot_take(options, words):
    with pytest.raises(to.TensorOpsError, match=words):
        jax.jit(lambda x: to.contract("ij,jk", x, x, **options))(np.ones((3, 3)))


def test_a_plan_with_constants_takes_tracers(cpu_calls, rng):
    x, v, w = arrays(rng, (3, 4), (4, 5), (5, 2))
    same(jax.jit(to.plan("ij,jk,kl->li", x, v, w, constants=(1, 2)))(x), (x @ v @ w).T)


def test_a_plan_checks_its_tracers():
    x = np.ones((3, 3), "float32")
    plan = to.plan("ij,jk", x, x)
    for operands, words in (((x, x[:, :2]), "has shape"), ((x, x.astype(int)), "is int64"), ((x,), "takes 2")):
        with pytest.raises(to.TensorOpsError, match=words):
            jax.jit(plan)(*operands)


def test_the_drop_in_lowers_inside_a_pallas_kernel():
    from jax.experimental import pallas

    def kernel(x, result):
        result[...] = einsum("pk,qk->pq", x[...], x[...])

    block = jax.ShapeDtypeStruct((128, 128), "float32")
    jax.eval_shape(lambda x: einsum("pk,qk->pq", x, x), block)  # JAX has seen the same call outside a kernel.
    lowered = jax.jit(pallas.pallas_call(kernel, out_shape=block)).trace(block).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()
