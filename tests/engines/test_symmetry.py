"""x @ x.T is exactly symmetric. test_warpgroups.py has the same for the kernels on Hopper's own instructions."""

import numpy as np
import pytest
from support.problems import Case
from support.programs import plan_case, run_program

import tensorops as to

# With ragged edges, a sum that is taken in parts, and a batch.
GRAM_PRODUCTS = [
    ("ik,jk->ij", (53, 301)),
    ("ki,kj->ij", (9001, 11)),
    ("bki,bkj->bij", (3, 70, 29)),
    ("bik,bjk->bij", (100, 5, 7)),
]


def normal(rng, shape, dtype):
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if "complex" in dtype else x).astype(dtype)


def assert_symmetric(result):
    assert result.any()
    np.testing.assert_array_equal(result, result.swapaxes(-1, -2))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_on_the_cpu(dtype, rng):
    for subscripts, shape in GRAM_PRODUCTS:
        x = normal(rng, shape, dtype)
        assert_symmetric(to.contract(subscripts, x, x, device="cpu"))
        assert_symmetric(to.plan(subscripts, x, x, device="cpu")(x, x))
        assert_symmetric(to.contract("...ik,...kj->...ij", x[..., :200, :], x[..., :200, :].swapaxes(-1, -2)))


@pytest.mark.parametrize(("dtype", "result"), [("float16", None), ("float16", "float32"), ("float32", "float64")])
def test_on_the_cpu_after_a_cast(dtype, result, rng):
    x, y = (normal(rng, (141, 141), dtype) for _ in "xy")
    assert_symmetric(to.contract("ik,jk->ij", x, x, dtype=result, device="cpu"))
    assert_symmetric(to.contract("ik,kj->ij", x, x.T, dtype=result, device="cpu"))
    for other in (x, x.T, y, y.T):
        got = to.contract("ik,kj->ij", x, other, dtype=result, device="cpu")
        np.testing.assert_allclose(got, x.astype(float) @ other, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("route", "product"), [("kernels general", 1), ("sums", 3), ("matrices", 0), ("matrices", 2)], ids=str
)
def test_on_our_kernels(route, product, rng, on_gpu):
    subscripts, shape = GRAM_PRODUCTS[product]
    x = normal(rng, shape, "float32")
    case = Case(subscripts, [x, x.copy()])
    case.check = lambda result, expected: np.testing.assert_allclose(result, expected, atol=1e-5 * expected.max())
    assert_symmetric(run_program(plan_case(case, rng, route), case, on_gpu))
