"""verify passes what is rounded correctly and fails what is wrong, at every magnitude."""

import ml_dtypes
import numpy as np
import pytest

import tensorops as to
from tensorops.api import verification

SCALES = [
    *(("float64", scale) for scale in (1, 1e77, 1e153, 1e-85, 1e-150, 1e-158)),
    *(("complex128", scale) for scale in (1e80, 1e-155)),
    *(("float32", scale) for scale in (1e18, 1e-20)),
    ("float16", 1e-3),
    (ml_dtypes.bfloat16, 1e-19),
]


@pytest.fixture
def spoil(monkeypatch):
    """Makes verify see a changed result."""
    return lambda change: monkeypatch.setattr(
        verification, "contract", lambda *arguments, **options: change(to.contract(*arguments, **options))
    )


@pytest.mark.parametrize(("dtype", "scale"), SCALES)
def test_both_ways_at_any_magnitude(dtype, scale, rng, spoil):
    x = ((rng.random((30, 30)) + 0.5) * scale).astype(dtype)
    assert to.verify("ij,jk->ik", x, x, device="cpu")
    spoil(lambda result: (result * 1.25).astype(dtype))
    assert 0.1 < (check := to.verify("ij,jk->ik", x, x, device="cpu")).error < 0.26 and not check


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e-4), ("float32", 1e-23), ("float64", 3e-162)])
def test_subnormals_and_products_that_underflow(dtype, value):
    x = np.full((30, 30), value, dtype)
    assert to.verify("ij,jk->ik", x, x, device="cpu")


def test_a_subnormal_that_was_flushed_to_zero_fails(spoil):
    spoil(np.zeros_like)
    assert not to.verify("ij,jk->ik", *[np.full((30, 30), 1e-4, "float16")] * 2)
    assert not to.verify("ij->j", np.full((30, 30), 5e-324))


@pytest.mark.parametrize("change", [np.negative, lambda x: x * 0, lambda x: np.nan_to_num(x)])
def test_an_infinity_must_be_the_same_one(change, spoil):
    x = np.array([[np.inf, 1], [2, 3]])
    assert to.verify("ij,j->i", x, x[1])
    spoil(lambda result: np.where(np.isinf(result), change(result), result))
    assert not to.verify("ij,j->i", x, x[1])


def test_a_permutation_must_keep_both_parts_of_an_infinity(spoil):
    z = np.full((2, 3), complex(np.inf, 1))
    assert to.verify("ij->ji", z)
    spoil(lambda result: result * complex(1))
    assert not to.verify("ij->ji", z)


def test_overflow(spoil):
    x = np.array([[300, 300], [1, 2]], "float16")
    assert to.verify("ij,ij->i", x, x) and to.verify("i,i->", *[np.full(2, 1e200)] * 2)
    spoil(lambda result: np.full_like(result, np.inf))
    assert not to.verify("ij,ij->i", x, x)


def test_cancelling_against_out(rng):
    a = rng.random(50, "float32")
    assert to.verify("i,i->i", a, a, out=a * a, alpha=1 / 3, beta=-1 / 3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [300, 1024, 8192, 2**18])
def test_long_sums_of_equal_terms(rows, dtype, spoil):
    if dtype == "float64" and np.finfo(np.longdouble).bits == 64:
        pytest.skip("needs a type wider than float64")
    x = np.full((rows, 16), 0.1, dtype)
    assert to.verify("ij->j", x, device="cpu")
    spoil(lambda result: result * (1 + 5000 * np.finfo(dtype).eps))
    assert not to.verify("ij->j", x, device="cpu")


@pytest.mark.skipif(np.finfo(np.longdouble).bits == 64, reason="needs a type wider than float64")
@pytest.mark.parametrize("large", [1e200, 1e-200])
def test_a_reference_that_leaves_the_range_is_not_believed(large):
    a, b = np.full(3, large), np.full(3, 1 / large)
    assert to.verify("i,i,i->", a, a, b, optimize=[(1, 2), (0, 1)])


@pytest.mark.parametrize("options", [{"strip_exponent": True}, {"semiring": "max-plus"}])
def test_what_numpy_lacks_is_refused(options):
    with pytest.raises(ValueError, match=f"numpy.einsum, which has no .*{next(iter(options))}"):
        to.verify("ij->", np.ones((2, 2)), **options)


def test_tensors_that_require_a_gradient(spoil):
    weights = pytest.importorskip("torch").ones(3, 3, requires_grad=True)
    assert to.verify("ij,jk", weights, weights)
    spoil(lambda result: result * 1.001)
    assert not to.verify("ij,jk", weights, weights)


def test_a_long_double_sum_is_not_blamed_for_the_reference_s_running_total():
    x = np.full(30, np.longdouble(1) / 10)
    assert to.verify("i,j,k,l->", x, x, x, x, device="cpu")
