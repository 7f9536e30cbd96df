"""A first call is like the later ones, in its bits if they are to repeat, and in the memory that it holds."""

import tracemalloc

import numpy as np
import pytest
from support.problems import random_expression

import tensorops as to
from tensorops import native

needs_loops = pytest.mark.skipif(not native.cpu_loops, reason="needs the compiled loops")


def test_deterministic_bits_do_not_depend_on_what_came_before(monkeypatch, rng):
    monkeypatch.setenv("TENSOROPS_DETERMINISTIC", "1")
    cases = [("aikl,lkjb->ijab", dict.fromkeys("aijb", 30) | {"k": 8, "l": 9})]
    cases += [("ak,kb->ba", {"a": 700, "k": 9, "b": 700})]
    cases += [random_expression(rng, int(rng.integers(2, 4)), (3, 9, 20, 33), 4) for _ in range(25)]
    for subscripts, extents in cases:
        terms = subscripts.split("->")[0].split(",")

        def operands(more, terms=terms, extents=extents):
            return [rng.standard_normal([extents[mode] + more for mode in term]) for term in terms]

        own = operands(0)
        to.cache_clear()
        first = to.contract(subscripts, *own)
        to.cache_clear()
        for more in 1, -1, 0:
            to.contract(subscripts, *operands(more))
        assert all(np.array_equal(to.contract(subscripts, *own), first) for _ in range(3)), subscripts


@pytest.mark.parametrize(
    "subscripts, shape, dtype, has_loops",
    [
        ("ab,cd->cadb", (40, 40), "float64", True),
        ("ab,cd->cadb", (40, 40), "float64", False),
        ("bik,bjk->jbi", (3, 900, 2), "float32", True),
        ("bik,bjk->jbi", (3, 900, 2), "float32", False),
        pytest.param("i,j->ji", (2500,), "float16", True, marks=needs_loops),
    ],
)
def test_small_operands_with_a_large_result_hold_it_once(subscripts, shape, dtype, has_loops, request):
    to.cache_clear() if has_loops else request.getfixturevalue("without_cpu_loops")
    x = np.ones(shape, dtype)
    tracemalloc.start()
    try:
        result = to.contract(subscripts, x, x, device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(result, np.einsum(subscripts, x, x))
    assert peak < 1.3 * result.nbytes
