"""contract against numpy.einsum, on every kind of array."""

import numpy as np
import pytest
from support.problems import FLOATS, INTEGERS, make_case, random_case, whole_numbers

import tensorops as to


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_random_expressions_strides_and_scalars(backend, dtype, rng):
    for _ in range(25):
        backend.run(random_case(rng, dtype, backend.negative_strides))


@pytest.mark.parametrize("dtype", FLOATS)
def test_sizes_that_reach_the_libraries(backend, dtype, rng):
    for subscripts in ("ik,kj->ij", "bki,jbk->jib", "akic,kjcb->ijab", "ijk->kij", "ik,kj,jb->bi"):
        extents = {mode: int(rng.integers(60, 140) if mode in "ijk" else rng.integers(2, 5)) for mode in "abcijk"}
        backend.run(make_case(rng, subscripts, extents, dtype, scaled=dtype != "float16"))


def test_empty_and_unit_extents(backend, rng):
    for _ in range(40):
        backend.run(random_case(rng, "float32", backend.negative_strides, sizes=(0, 1, 1, 2, 3)))


def test_broadcast_views(backend, rng):
    for _ in range(40):
        case = random_case(rng, "float64", backend.negative_strides)
        case.operands = [
            np.broadcast_to(x[(*(slice(rng.choice([1, None])) for _ in x.shape), ...)], x.shape) for x in case.operands
        ]
        backend.run(case)


def test_mixed_types_promote_as_in_numpy(device, rng):
    names = [name for name in FLOATS + INTEGERS if name != "bfloat16"]
    for _ in range(30):
        a, b = (np.abs(whole_numbers(rng, shape, "float32")).astype(rng.choice(names)) for shape in ((3, 4), (4, 5)))
        np.testing.assert_array_equal(
            to.contract("ik,kj->ji", a, b, device=device), np.einsum("ik,kj->ji", a, b), strict=True
        )


@pytest.mark.parametrize(("other", "promoted"), [("int8", "bfloat16"), ("float16", "float32"), ("int32", "float64")])
def test_bfloat16_promotes(other, promoted, device, rng):
    a, b = whole_numbers(rng, (4,), "bfloat16"), np.arange(4).astype(other)
    result = to.contract("i,i->i", a, b, device=device)
    assert result.dtype.name == promoted
    np.testing.assert_array_equal(result.astype(float), a.astype(float) * np.arange(4))


def test_an_unsafe_dtype_casts_each_operand_first(device):
    a = np.array([1.9, 2.9, -3.9])
    assert to.contract("i,i", a, a, dtype="int32", casting="unsafe", device=device) == 14
    out = np.zeros(3, "float32")
    to.contract("i->i", a, out=out, casting="same_kind", device=device)
    np.testing.assert_array_equal(out, a.astype("float32"))


def test_float16_cannot_overflow_between_steps(device):
    big, small = np.full((8, 8), 200, "float16"), np.full((8, 8), 2.0**-12, "float16")
    result = to.contract("ij,jk,kl->il", big, big, small, optimize=False, device=device)
    np.testing.assert_array_equal(result, np.full((8, 8), 625, "float16"), strict=True)


def test_a_long_float32_sum_keeps_its_digits(device):
    tenths = np.full((2**22 + 5, 2), 0.1, "float32")
    for subscripts, operands, term in (("kj->j", [tenths], 0.1), ("k,k->", [tenths[:, 0].copy()] * 2, 0.01)):
        plan = to.plan(subscripts, *operands, device=device)
        np.testing.assert_allclose(plan(*operands, alpha=2), 2 * term * len(tenths), rtol=2e-3)


def test_float32_is_not_rounded_to_tf32(device):
    a = np.full((512, 512), 1 + 2.0**-12, "float32")
    np.testing.assert_array_equal(to.plan("ik,kj->ij", a, a, device=device)(a, np.eye(512, dtype="float32")), a)


def test_a_permutation_passes_infinities_on(device):
    a = np.full((300, 200), complex(np.inf, 1), "complex64")
    np.testing.assert_array_equal(to.contract("ij->ji", a, device=device), a.T)


@pytest.mark.parametrize("order", ["C", "F", "any"])
def test_order(order, device, rng):
    a, b = whole_numbers(rng, (3, 4, 5), "float64"), whole_numbers(rng, (5, 6), "float64")
    result = to.contract("ijk,kl->lij", a, b, order=order, device=device)
    np.testing.assert_array_equal(result, np.einsum("ijk,kl->lij", a, b))
    assert order == "any" or result.flags[order]


def test_a_byte_swapped_or_misaligned_out(device, rng):
    a = whole_numbers(rng, (4, 5), "complex64")
    for out in (np.ones((5, 4), ">c8"), np.ones((5, 4), [("flag", "u1"), ("value", "c8")])["value"]):
        to.contract("ij->ji", a, out=out, beta=2, device=device)
        np.testing.assert_array_equal(out, a.T + 2)


def test_out_may_overlap_an_input(backend, rng):
    if not backend.takes_out:
        pytest.skip("the arrays are immutable")
    values = whole_numbers(rng, (70, 70), "float32")
    a = backend.put(values.copy())
    to.contract("ik,kj->ji", a, a, out=a, beta=1, **backend.options)
    np.testing.assert_array_equal(to.arrays.to_host(a), (values @ values).T + values)


def test_host_values_may_accompany_any_array(backend):
    a = np.arange(6.0).reshape(2, 3)
    result = to.contract("ij,,j->i", backend.put(a), 2, [1, 2, 3], **backend.options)
    assert isinstance(result, backend.array_type)
    np.testing.assert_array_equal(to.arrays.to_host(result), [16, 52])


def test_every_form_of_path(rng):
    import opt_einsum

    subscripts, operands = "ab,bc,cd,de->ae", [whole_numbers(rng, (n, n + 1), "float64") for n in range(2, 6)]
    for optimize in (
        True,
        False,
        "hq",
        "greedy",
        ("greedy", 10),
        [(0, 1, 2, 3)],
        [(1,), (0, 3), (0, 1, 2)],
        opt_einsum.RandomGreedy(),
        opt_einsum.paths.greedy,
        "dp",
    ):
        np.testing.assert_array_equal(
            to.contract(subscripts, *operands, optimize=optimize), np.einsum(subscripts, *operands)
        )
    assert to.plan(subscripts, *operands, optimize=False).path == [(0, 1), (0, 2), (0, 1)]


def test_large_permutations_on_the_cpu_in_blocks(rng):
    for subscripts, shape in (("ijk->kji", (130, 67, 151)), ("chw->hwc", (3, 700, 701)), ("ijk->jik", (90, 91, 200))):
        a = rng.random(shape)
        out = np.ones(np.einsum(subscripts, a).shape)
        np.testing.assert_array_equal(
            to.contract(subscripts, a, out=out, alpha=2, beta=3, device="cpu"), 2 * np.einsum(subscripts, a) + 3
        )


def test_verify_passes_rounding_and_fails_a_wrong_number(device, rng, monkeypatch):
    a, b = rng.standard_normal((2, 50, 50), "float32")
    for operands in ((a, b), (a.astype("float16"), b.astype("float16")), (a > 0, b > 0), (a * 1j, b)):
        report = to.verify("ik,kj", *operands, device=device)
        assert report.ok and report.error <= report.tolerance < 1e-2
    assert to.verify("ik,kj", a, b, out=np.ones((50, 50)), alpha=2, beta=3, device=device).ok
    monkeypatch.setattr("tensorops.api.verification.contract", lambda *_, **__: (a @ b) * np.float32(1.001))
    assert not to.verify("ik,kj", a, b).ok
