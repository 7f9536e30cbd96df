"""Infinities, overflow and signs in the other semirings, against Python's integers and brute force."""

import functools
import math
import pickle

import numpy as np
import pytest
from support.problems import Case
from support.programs import plan_case, run_program
from support.semirings import brute_force

import tensorops as to
from tensorops.arrays import to_host
from tensorops.core import dtypes

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
BEST = {"max-plus": max, "min-plus": min, "max-product": max}


@pytest.fixture(params=["compiled", "numpy"])
def cpu_road(request):
    if request.param == "numpy":
        request.getfixturevalue("without_cpu_loops")


def exact_product(a, b, semiring):
    """Of two matrices, in Python's integers."""
    low, high = np.iinfo(a.dtype).min, np.iinfo(a.dtype).max
    infinities = [x for x in ((low, high) if semiring == "max-plus" else (high, low)) if x]

    def times(x, y):
        if semiring != "max-product" and (met := [z for z in infinities if z in (x, y)]):
            return met[0]
        return min(max(x * y if semiring == "max-product" else x + y, low), high)

    return np.array(
        [[BEST[semiring](map(times, row, column)) for column in b.T.tolist()] for row in a.tolist()], a.dtype
    )


def awkward(rng, shape, dtype):
    """At and beside the extremes, and where a sum or a product begins to overflow."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    sizes = [0, 1, 2, 7, math.isqrt(high), math.isqrt(high) + 1, high // 2, high // 2 + 1, high - 1, high]
    return rng.choice(np.array([*sizes, low, *(-size for size in sizes if low)], dtype), shape)


class Known(Case):
    def expected(self):
        return self.answer

    def check(self, got, expected):
        np.testing.assert_array_equal(got, expected, strict=True)


def known(subscripts, operands, answer, **options):
    case = Known(subscripts, operands, options=options)
    case.answer = answer
    return case


@pytest.mark.parametrize("semiring", BEST)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_saturate_and_their_extremes_absorb(semiring, dtype, cpu_road, rng):
    for rows, terms, columns in ((40, 1, 45), (50, 2, 37), (1, 19, 1)):
        a, b = awkward(rng, (rows, terms), dtype), awkward(rng, (terms, columns), dtype)
        got = to.plan("ik,kj->ij", a, b, semiring=semiring, device="cpu")(a, b)
        np.testing.assert_array_equal(got, exact_product(a, b, semiring), strict=True)


@pytest.mark.parametrize(
    ("semiring", "dtype", "route"),
    [
        ("min-plus", "int32", "tile"),
        ("min-plus", "uint8", "general"),
        ("max-plus", "int64", "general"),
        ("max-plus", "uint16", "tile"),
        ("max-product", "int8", "tile"),
        ("max-product", "uint64", "general"),
    ],
)
def test_the_kernels_saturate_too(semiring, dtype, route, on_gpu, rng):
    a, b = awkward(rng, (70, 3), dtype), awkward(rng, (3, 45), dtype)
    case = known("ik,kj->ij", [a, b], exact_product(a, b, semiring), semiring=semiring)
    run_program(plan_case(case, rng, route), case, on_gpu)


def sparse_graph(rng, semiring, shape):
    zero = np.inf if semiring == "min-plus" else -np.inf
    return np.where(rng.random(shape) < 0.12, rng.integers(-9, 9, shape), zero)


def in_type(weights, dtype):
    if np.dtype(dtype).kind == "f":
        return weights.astype(dtype)
    finite, limits = np.nan_to_num(weights, posinf=0, neginf=0).astype(dtype), np.iinfo(dtype)
    return np.where(weights == np.inf, limits.max, np.where(weights == -np.inf, limits.min, finite))


@pytest.mark.parametrize("semiring", ["min-plus", "max-plus"])
@pytest.mark.parametrize(
    "types",
    [
        ("int32", "int32", "int32", "int32"),
        ("int8", "int32", "int32", "int64"),
        ("int16", "float32", "float32", "float32"),
        ("float64", "int64", "int16", "float16"),
    ],
    ids="-".join,
)
def test_no_edge_survives_casts_slices_and_constants(semiring, types, cpu_road, device, rng):
    first, others, dtype, result = types
    graphs = sparse_graph(rng, semiring, (3, 24, 24))
    subscripts, operands = "ij,jk,kl->il", [in_type(graphs[0], first), *in_type(graphs[1:], others)]
    want = in_type(brute_force(subscripts, graphs, semiring), result)
    options = {"semiring": semiring, "dtype": dtype, "casting": "unsafe", "device": device}
    for limit in (None, 3000):
        got = to.contract(subscripts, *operands, out=np.zeros_like(want), memory_limit=limit, **options)
        np.testing.assert_array_equal(got, want)
    plan = to.plan(subscripts, *operands, out=np.zeros_like(want), constants=[0, 1], **options)
    np.testing.assert_array_equal(plan(operands[2]), want, strict=True)


@pytest.mark.parametrize(
    ("semiring", "source", "target"),
    [("min-plus", "uint8", "int64"), ("max-plus", "int16", "float32"), ("min-plus", "int8", "float16")],
)
@pytest.mark.parametrize("route", ["general", "permute"])
def test_a_kernel_that_casts_keeps_no_edge(semiring, source, target, route, on_gpu, rng):
    graph = sparse_graph(rng, semiring, (70, 50))
    graph[np.isfinite(graph)] += 9
    case = known("ij->ji", [in_type(graph, source)], in_type(graph.T, target), semiring=semiring, dtype=target)
    run_program(plan_case(case, rng, route), case, on_gpu)


def test_a_sum_that_overflowed_does_not_come_back(device):
    for sign, semiring in [(sign, semiring) for sign in (1, -1) for semiring in ("min-plus", "max-plus")]:
        a = np.array([100 * sign], "int8")
        got = to.contract("i,i,i->", a, a, -a, semiring=semiring, optimize=False, device=device)
        assert got == (127 if sign > 0 else -128)


def with_a_negative(rng, dtype, position):
    operands = list(rng.integers(1, 5, (3, 20, 20)).astype(dtype))
    operands[position][13, 7] = -3
    return operands


@pytest.mark.parametrize("dtype", [dtypes.to_numpy("bfloat16"), "float64", ">f4", "int32"])
@pytest.mark.parametrize("position", range(3))
def test_the_cpu_names_a_negative_operand_of_a_max_product(dtype, position, rng):
    subscripts, operands, out = "ij,jk,kl->il", with_a_negative(rng, dtype, position), np.zeros((20, 20))
    options = {"semiring": "max-product", "device": "cpu"}
    calls = [
        lambda: to.contract(subscripts, *operands, out=out, **options),
        lambda: to.contract(subscripts, *operands, out=out, memory_limit=2500, **options),
        lambda: to.plan(subscripts, *operands, **options).map([operands]),
        lambda: to.plan(subscripts, *operands, constants=[1, 2], **options)(operands[0]),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"operand {position} has a negative value") as caught:
            call()
        assert isinstance(caught.value, to.TensorOpsError) and not out.any()


def test_the_check_for_negative_values_follows_the_call(rng, tmp_path):
    a, b = rng.uniform(1, 2, (2, 150, 150))
    options = {"semiring": "max-product", "device": "cpu"}
    plans = [to.plan("ij,jk->i", a, b, **options), to.plan("ij,jk->i", a, b, constants=[1], **options)]
    plans[0].save(tmp_path / "plan.json")
    loaded, unpickled = to.load_plan(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plans[1]))
    a[140, 3], a[0, 1] = -1, np.nan
    repeated = np.broadcast_to(-b[:, :1], b.shape)
    for call in (lambda: loaded(a, b), lambda: unpickled(a), lambda: to.contract("ij,ij->", repeated, b, **options)):
        with pytest.raises(ValueError, match="operand 0 has a negative value"):
            call()
    assert to.contract("ii,ij->", a, b, **options) == (a.diagonal()[:, None] * b).max()


def test_a_dataset_is_checked_for_negative_values(rng, tmp_path):
    h5py = pytest.importorskip("h5py")
    a, b, c = with_a_negative(rng, "float64", 1)
    with h5py.File(tmp_path / "data.h5", "w") as file, pytest.raises(ValueError, match="operand 1 has a negative"):
        stored = [file.create_dataset(name, data=x) for name, x in zip("ab", (a, b))]
        to.contract("ij,jk,kl->il", *stored, c, semiring="max-product", device="cpu")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(("subscripts", "route"), [("ij,jk,kl->il", "tile"), ("ij,jk,kl->i", "general")])
def test_a_gpu_marks_what_a_negative_value_reaches(dtype, subscripts, route, on_gpu, rng):
    operands = [rng.integers(0, 9, shape).astype(dtype) for shape in ((41, 19), (19, 21), (21, 35))]
    want = brute_force(subscripts, operands, "max-product").astype(dtype)
    operands[0][5, 3], want[5] = -2, np.nan if dtype == "float32" else 2**31 - 1
    case = known(subscripts, operands, want, semiring="max-product")
    run_program(plan_case(case, rng, route), case, on_gpu)


@pytest.mark.parametrize("size", [3, 300])
def test_a_gpu_sees_a_negative_value_that_a_maximum_would_drop(size, on_gpu, rng):
    a = np.ones(size, "float32")
    a[1] = -5
    case = known("i,j->", [a, a.copy()], np.array(np.nan, "float32"), semiring="max-product")
    run_program(plan_case(case, rng), case, on_gpu)


@pytest.mark.parametrize("semiring", ["max-plus", "min-plus", "max-product", "log-sum-exp"])
def test_an_infinity_of_the_wrong_sign_leaves_no_finite_result_wrong(semiring, device, rng):
    zero, wrong = {"min-plus": (np.inf, -np.inf), "max-product": (0, np.inf)}.get(semiring, (-np.inf, np.inf))
    for _ in range(10):
        operands = rng.choice([1.0, 2, 3, zero, wrong], (3, 6, 6), p=[0.15, 0.15, 0.15, 0.54, 0.01])
        want = brute_force("ij,jk,kl->il", operands, semiring)
        for path in ([(0, 1), (0, 1)], [(1, 2), (0, 1)]):
            got = to_host(to.contract("ij,jk,kl->il", *operands, semiring=semiring, optimize=path, device=device))
            is_reached = np.isnan(want) | (want == wrong)
            assert (np.isnan(got) | (got == wrong))[is_reached].all()
            np.testing.assert_allclose(got[~is_reached], want[~is_reached], 1e-14)


def test_a_differentiated_max_product_of_negative_values(device, rng):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, device=device, requires_grad=True) for x in with_a_negative(rng, "float64", 2)]
    function = functools.partial(to.contract, "ij,jk,kl->il", semiring="max-product")
    results = [torch.func.vjp(function, *tensors)[0]]
    if device == "cpu":
        with pytest.raises(ValueError, match="operand 2 has a negative value"):
            function(*tensors)
    else:
        results.append(function(*tensors))
    want = function(*(x.detach().abs() for x in tensors)).index_fill(1, torch.tensor(7, device=device), math.nan)
    for result in results:
        torch.testing.assert_close(result, want, equal_nan=True)


def test_no_edge_beside_weights_with_gradients(device):
    torch = pytest.importorskip("torch")
    edges = torch.tensor([[127, 100], [127, 127]], dtype=torch.int8, device=device)
    weights = torch.tensor([-90.0, 5], device=device, requires_grad=True)
    result = to.contract("ij,j->i", edges, weights, semiring="min-plus")
    assert result.tolist() == [105, math.inf] and torch.autograd.grad(result[0], weights)[0].tolist() == [0, 1]
