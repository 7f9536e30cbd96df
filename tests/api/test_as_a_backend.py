"""What cotengra and quimb ask of a backend that is named to them, besides contractions."""

import cotengra
import numpy as np
import pytest
from support.problems import whole_numbers

import tensorops as to
from tensorops.arrays import to_host


@pytest.fixture
def put(backend):
    if backend.array_type is to.DeviceArray:
        pytest.skip("a DeviceArray has no arithmetic")
    return backend.put


@pytest.mark.parametrize("sliced", ["", "j", "l", "ilk"])
@pytest.mark.parametrize("strips", [False, True])
def test_slices_and_stripped_exponents(sliced, strips, backend, put, rng):
    arrays = [whole_numbers(rng, shape, "float64") + 3 for shape in ((2, 3), (3, 4), (4, 2))]
    tree = cotengra.einsum_tree("ij,jk,kl->il", *(x.shape for x in arrays), optimize="greedy", canonicalize=False)
    for mode in sliced:
        tree.remove_ind_(mode)
    got = tree.contract(list(map(put, arrays)), backend="tensorops", strip_exponent=strips)
    got, exponent = got if strips else (got, 0)
    assert isinstance(got, backend.array_type)
    np.testing.assert_allclose(to_host(got) * 10 ** float(exponent), np.linalg.multi_dot(arrays))


@pytest.mark.parametrize("subscripts", ["ij->ij", "ij->ji", "ij->j"])
def test_a_network_of_one_tensor(subscripts, backend, put, rng):
    x = whole_numbers(rng, (2, 3), "float64")
    got = cotengra.einsum(subscripts, put(x), backend="tensorops")
    assert isinstance(got, backend.array_type)
    np.testing.assert_array_equal(to_host(got), np.einsum(subscripts, x))


def test_cotengras_own_products(put, rng):
    from cotengra.contract import einsum

    a, b = whole_numbers(rng, (2, 3, 4), "float64"), whole_numbers(rng, (4, 5), "float64")
    got = einsum("ijk,kl->lji", put(a), put(b), backend="tensorops")
    np.testing.assert_array_equal(to_host(got), np.einsum("ijk,kl->lji", a, b))
    np.testing.assert_array_equal(to_host(to.sum(put(a), (0, 2))), a.sum((0, 2)))


def test_a_quimb_circuit():
    qtn = pytest.importorskip("quimb.tensor")
    circuit = qtn.Circuit(3)
    circuit.h(0)
    circuit.cx(0, 1)
    circuit.cx(1, 2)
    with qtn.contract_backend("tensorops"):
        assert circuit.amplitude("111") == pytest.approx(0.5**0.5)
        assert circuit.local_expectation(np.diag([1.0, 0]), 1) == pytest.approx(0.5)
        assert set(circuit.sample(20, seed=1)) == {"000", "111"}
        np.testing.assert_allclose(circuit.to_dense().ravel(), 0.5**0.5 * np.isin(range(8), (0, 7)), atol=1e-12)


def test_these_names_do_not_hide_builtins_from_a_star_import():
    assert not {"abs", "array", "log10", "max", "reshape", "stack", "sum"} & set(to.__all__)
