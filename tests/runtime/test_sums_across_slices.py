import math

import numpy as np
import pytest

import tensorops as to


def slices_of(plan):
    return int(plan.explain().split(" slice(s)")[0].split()[-1])


@pytest.mark.parametrize(
    ("semiring", "dtype"), [("sum-product", "float32"), ("sum-product", "float64"), ("log-sum-exp", "float32")]
)
def test_many_slices_keep_their_digits(semiring, dtype, device, without_cpu_fusion):
    # A GPU would fuse the steps and need no slices, so its operands are made to stream from the host.
    count, (limit, fewest) = 2**19 + 77, (2**16, 100) if device == "cuda" else (2048, 4000)
    x, pair = np.full(count, 0.1, dtype), np.ones(2, dtype)
    operands = x, pair, np.ones((count, 2), dtype)
    plan = to.plan("i,j,ij->j", *operands, optimize=False, memory_limit=limit, semiring=semiring, device=device)
    want = count * x[0].item() if semiring == "sum-product" else math.log(count) + x[0].item() + 2
    assert slices_of(plan) > fewest and plan.workspace_size <= limit
    np.testing.assert_allclose(np.asarray(plan(*operands)), want, rtol=24 * np.finfo(dtype).eps)


@pytest.mark.parametrize("count", [31 * 64, 33 * 64 + 5, 1100 * 64 + 1])
def test_every_slice_is_added_once(count, device, rng):
    x, y, z = (rng.integers(-3, 4, shape) for shape in (count, 3, (count, 3)))
    out = rng.integers(-3, 4, 3)
    want = 2 * np.einsum("i,j,ij->j", x, y, z) - out
    to.contract("i,j,ij->j", x, y, z, out=out, alpha=2, beta=-1, optimize=False, memory_limit=4096, device=device)
    np.testing.assert_array_equal(out, want)
