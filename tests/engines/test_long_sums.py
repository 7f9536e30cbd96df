"""Equal terms are the hard case for a long sum, because their rounding errors all have one sign."""

import math
import tracemalloc

import numpy as np
import pytest

import tensorops as to
from tensorops.core.cascade import Cascade, most_held
from tensorops.engines.cpu.sums import sum_over

LONG = [
    ("ij->j", {"i": 2**17 + 5, "j": 16}),
    ("ij->j", {"i": 2**12, "j": 4099}),
    ("ij->i", {"i": 3, "j": 2**20 + 1}),
    ("ijk->j", {"i": 40_001, "j": 3, "k": 7}),
    ("i,i->", {"i": 2**21 + 3}),
    ("ij,i->j", {"i": 2**17 + 1, "j": 3}),
    ("ki,kj->ij", {"k": 100_003, "i": 2, "j": 3}),
    ("bki,bkj->bij", {"b": 2, "k": 2**15, "i": 3, "j": 2}),
    ("ki,kj->ji", {"k": 2**17 + 9, "i": 65, "j": 67}),
    ("ij,ij->j", {"i": 2**17, "j": 5}),
    ("ijk,kji->j", {"i": 401, "j": 3, "k": 307}),
]


def shapes_of(subscripts, extents):
    return [[extents[mode] for mode in term] for term in subscripts.split("->")[0].split(",")]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize(("subscripts", "extents"), LONG)
def test_equal_terms_keep_their_digits(subscripts, extents, dtype):
    first, *others = shapes_of(subscripts, extents)
    operands = [np.full(first, 0.1, dtype), *(np.ones(shape, dtype) for shape in others)]
    terms = math.prod(extent for mode, extent in extents.items() if mode not in subscripts.split("->")[1])
    got = to.plan(subscripts, *operands, device="cpu")(*operands)
    np.testing.assert_allclose(got, operands[0].flat[0].item() * terms, rtol=1e-13 if dtype == "float64" else 1e-5)


@pytest.mark.parametrize("limit", [None, "200KiB"])
@pytest.mark.parametrize(("subscripts", "extents"), LONG)
def test_every_term_is_taken_once(subscripts, extents, limit, rng):
    operands = [rng.integers(-2, 3, shape, "int8").astype("float32") for shape in shapes_of(subscripts, extents)]
    got = to.contract(subscripts, *operands, alpha=2, device="cpu", memory_limit=limit)
    np.testing.assert_array_equal(got, 2 * np.einsum(subscripts, *operands, optimize=True))


def test_reversed_and_narrow_operands(rng):
    x = rng.integers(-2, 3, (5001, 7, 3)).astype("float16")[::-1, :, ::-1]
    got = to.contract("ijk,ijk->k", x, x[:, ::-1], dtype="float32", device="cpu")
    np.testing.assert_array_equal(got, (x.astype(int) * x[:, ::-1].astype(int)).sum((0, 1)))


def test_chunks_stay_within_the_memory_limit():
    x, out = np.ones((1100, 40_000), "float32"), np.empty(40_000, "float32")
    plan = to.plan("ij->j", x, out=out, memory_limit="256KiB", device="cpu")
    tracemalloc.start()
    plan(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**18 and (out == 1100).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_log_sum_exp(dtype):
    x = np.full((2**18, 2), -2.3, dtype)
    x[:: 2**13] = 0
    want = math.log(32 + (2**18 - 32) * math.exp(x[1, 0].item()))
    got = to.contract("ij->j", x, semiring="log-sum-exp", device="cpu")
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("axes", [(0,), (0, 2), (-3, 1, 2), (1,), ()])
def test_sum_over_any_axes(axes, rng):
    whole = rng.integers(-9, 9, (20_001, 3, 5))
    np.testing.assert_array_equal(sum_over(whole.astype("float32"), axes, np.dtype("float32")), whole.sum(axes))
    tenths = np.full(whole.shape, 0.1, "float32")
    got = sum_over(tenths, axes, tenths.dtype)
    assert isinstance(got, np.ndarray) and got.dtype == tenths.dtype
    np.testing.assert_allclose(got, tenths.sum(axes, "float64"), rtol=4e-6)


@pytest.mark.parametrize("count", [1, 2, 32, 33, 1024, 1025, 2500])
def test_a_cascade_adds_in_order_and_holds_few_subtotals(count):
    held = []

    def add(earlier, later):
        held.pop()
        return earlier + later

    cascade = Cascade(add)
    for number in range(count):
        assert len(held) <= most_held(count)
        held.append(number)
        cascade.push([number])
    assert cascade.total() == list(range(count))
