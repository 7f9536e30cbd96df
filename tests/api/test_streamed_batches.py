"""A batch has the outcome of a loop, also when the code that makes its members reuses their memory."""

import itertools

import numpy as np
import pytest

import tensorops as to
from tensorops import blas
from tensorops.arrays import to_host
from tensorops.calls.batches.streamed import is_streamed

X = np.arange(4.0).reshape(2, 2)


@pytest.fixture
def put(backend):
    if not backend.takes_out:
        pytest.skip("the arrays are immutable")
    return backend.put


def refilled(put):
    buffer, source = put(X.copy()), put(X.copy())
    for n in range(1, 4):
        yield to.contract("ij", source, alpha=n, out=buffer)


class Loader:
    """It has a length, but is no store."""

    def __init__(self, put):
        self._put = put

    def __len__(self):
        return 3

    def __iter__(self):
        return refilled(self._put)


@pytest.mark.parametrize("source", [refilled, Loader])
@pytest.mark.parametrize("streams", [None, 2])
def test_a_refilled_operand(source, streams, put):
    x = put(X.copy())
    for results in (
        to.plan("ij,jk", x, x).map(((a, x) for a in source(put)), streams=streams),
        to.plan("ij,jk", x, x).map(zip(source(put), [x] * 3), streams=streams),
        to.plan("ij,jk", x, x, constants=[1]).map(zip(source(put)), streams=streams),
        blas.gemm_batched(source(put), [x] * 3, streams=streams),
        blas.gemm_batched([x] * 3, source(put), [put(X.copy()) for _ in range(3)], streams=streams),
    ):
        np.testing.assert_array_equal(list(map(to_host, results)), [n * X @ X for n in (1, 2, 3)])


def test_an_out_that_its_generator_empties(put):
    seen = []

    def outs():
        buffer = put(X.copy())
        for _ in range(3):
            yield buffer
            seen.append(to_host(buffer))

    to.plan("ij->ji", put(X.copy())).map([(put(n * X),) for n in range(3)], out=outs(), alpha=2)
    np.testing.assert_array_equal(seen, [2 * n * X.T for n in range(3)])


def test_stored_members_may_still_share_a_launch():
    stored = [X, X]
    for members in (stored, X, zip(stored, (X, X)), zip(X, itertools.repeat(X)), reversed(stored), {0: X}.values()):
        assert not is_streamed(members), members


def test_errors_name_the_cause():
    plan = to.plan("ij", X)
    for call, message in (
        (lambda: blas.gemm_batched(refilled(np.array), [X] * 2), "b_list ended after 2 .* a_list has more"),
        (lambda: plan.map(zip(refilled(np.array)), out=[X.copy()] * 4), "the batch ended after 3 .* out has more"),
        (lambda: plan.map(refilled(np.array)), "entry 0 of operand_tuples must be a tuple of 1"),
        (lambda: plan.map(zip(refilled(np.array)), streams=0), "streams must be"),
        (lambda: plan.map(zip(refilled(np.array)), out=3), "out must be a sequence"),
        (lambda: plan.map((x for x in ()), beta=1), "needs out"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
