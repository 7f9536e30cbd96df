"""NumPy's signatures, named modes, and other libraries that run on tensorops."""

import cotengra
import numpy as np
import opt_einsum
import pytest
from support.problems import make_case, random_network, whole_numbers

import tensorops as to
from tensorops.arrays import to_host


def test_tensordot_and_transpose(backend, rng):
    a, b = whole_numbers(rng, (2, 3, 4), "float32"), whole_numbers(rng, (3, 4, 2), "float32")
    for axes in (2, 0, (1, 0), ([-1, 0], (1, -1)), ((), ()), np.array([[0, 1, 2], [2, 0, 1]]), np.int64(2)):
        result = to.tensordot(backend.put(a), backend.put(b), axes)
        np.testing.assert_array_equal(to_host(result), np.tensordot(a, b, axes), strict=True)
    for axes in (None, (0, 1, 2), [-1, 0, 1]):
        np.testing.assert_array_equal(to_host(to.transpose(backend.put(a), axes)), np.transpose(a, axes), strict=True)


@pytest.mark.parametrize("axes", [1, 4, (0, 0), ([0, 0], [2, 2]), ([0], [2, 1]), (5, 0), (0, 1, 2), None, ("a", "b")])
def test_tensordot_refuses_what_numpy_does(axes):
    with pytest.raises(to.TensorOpsError, match="axes"):
        to.tensordot(np.ones((2, 3, 1)), np.ones((3, 4, 2)), axes)


def test_transpose_needs_every_axis_once():
    for axes in ((0,), (0, 0), (0, 2)):
        with pytest.raises(ValueError, match="axes"):
            to.transpose(np.ones((2, 2)), axes)


@pytest.mark.parametrize("order", ["K", "A", "C", "f", None])
@pytest.mark.parametrize("layout", "CF")
def test_einsum_lays_its_result_out_as_numpy_does(order, layout, rng):
    a, b = (np.asarray(whole_numbers(rng, shape, "int16"), order=layout) for shape in ((2, 3), (3, 4)))
    ours, theirs = (module.einsum("ij,jk", a, b, order=order, dtype="f8") for module in (to, np))
    np.testing.assert_array_equal(ours, theirs, strict=True)
    assert ours.strides == theirs.strides


@pytest.mark.parametrize(
    ("named", "letters", "shapes"),
    [
        ("batch head query dim, batch head key dim -> batch head query key", "bhqd,bhkd->bhqk", [(2, 3, 4, 5)] * 2),
        ("... dim_1, dim_1 höhe -> höhe ...", "...d,dh->h...", [(2, 3), (3, 4)]),
        ("row row ->", "rr->", [(3, 3)]),
        ("t,\n  t x1 -> x1", "t,tx->x", [(2,), (2, 3)]),
        # Where the ranks fit letters, letters are meant.
        ("ab cd -> cd ab", "abcd->cdab", [(2, 3, 4, 5)]),
        ("ab cd -> cd ab", "xy->yx", [(2, 3)]),
    ],
)
def test_named_modes(named, letters, shapes, rng):
    operands = [whole_numbers(rng, shape, "float64") for shape in shapes]
    np.testing.assert_array_equal(to.contract(named, *operands), np.einsum(letters, *operands), strict=True)


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("row col -> row depth", "mode 'depth' of the output"),
        ("row col", "need '->'"),
        ("row [col x] -> row", "needs the name of an index"),
        ("row {col x} -> row", r"'\{col' in .* cannot name a mode"),
        ("row col depth -> row", r"names 3 mode\(s\)"),
        ("row row -> row", "mode 'row' has both extent 2 and 3"),
        ("ijk -> ij", r"'ijk' names 3 mode\(s\)"),
    ],
)
def test_errors_speak_of_names_only_where_names_were_written(subscripts, message):
    with pytest.raises(ValueError, match=message):
        to.contract(subscripts, np.ones((2, 3)))


def test_einsum_may_take_numpys_place(monkeypatch):
    monkeypatch.setattr(np, "einsum", to.einsum)
    assert np.einsum("ij,j->", np.ones((2, 5), int), np.arange(5)) == 20
    assert np.einsum("i,i", *[np.array([10**30, 1], object)] * 2) == 10**60 + 1


def test_opt_einsum_and_cotengra(backend, rng):
    case = make_case(rng, *random_network(rng, 9, (2, 3, 4)), "float64")
    operands = [backend.put(x) for x in case.operands]
    tree = cotengra.einsum_tree(case.subscripts, *(x.shape for x in operands), optimize="greedy")
    for result in (
        opt_einsum.contract(case.subscripts, *operands, backend="tensorops"),
        tree.contract(operands, implementation=(to.einsum, to.tensordot)),
        tree.contract(operands, backend="tensorops"),
    ):
        case.check(to_host(result), case.expected())


@pytest.fixture
def calls():
    """How many contractions have gone through tensorops since the test began."""
    before = sum(to.cache_info()[:2])
    return lambda: sum(to.cache_info()[:2]) - before


def test_pyscf_coupled_cluster(calls, monkeypatch):
    pyscf = pytest.importorskip("pyscf")
    from pyscf.cc import rccsd

    water = pyscf.M(atom="O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587", basis="6-31g", verbose=0).RHF().run()
    expected = rccsd.RCCSD(water).run().e_corr
    monkeypatch.setattr(pyscf.lib, "einsum", to.einsum)
    assert rccsd.RCCSD(water).run().e_corr == pytest.approx(expected, abs=1e-10) and calls() > 100


def test_quimb_dmrg(calls):
    qtn = pytest.importorskip("quimb.tensor")

    def energy():
        dmrg = qtn.DMRG2(qtn.MPO_ham_heis(12), bond_dims=[8, 16, 32], p0=qtn.MPS_rand_state(12, 8, seed=1))
        dmrg.solve(tol=1e-10)
        return dmrg.energy

    expected = energy()
    with qtn.contract_backend("tensorops"):
        assert energy() == pytest.approx(expected, abs=1e-8) and calls() > 100


@pytest.mark.parametrize("arguments", [("ii->i",), ("ij->ji",), ("ji",), ("...i->i...",), ([0, 0], [0])])
def test_a_write_through_einsums_view_reaches_the_array(arguments):
    """SciPy's expm sets a diagonal so."""
    for _ in range(3):
        ours, theirs = np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3)
        for function, array in (to.einsum, ours), (np.einsum, theirs):
            view = function(*arguments, array) if isinstance(arguments[0], str) else function(array, *arguments)
            view[0] = -1
        np.testing.assert_array_equal(ours, theirs)


def test_einsum_gives_a_fresh_array_when_it_is_asked_for_more_than_a_view():
    a = np.arange(9.0).reshape(3, 3)
    for options in [{}, {"order": "C"}, {"dtype": "float64"}, {"alpha": 2}] * 3:
        result = to.einsum("ij->ji", a, **options)
        assert np.shares_memory(result, a) == (not options)
        np.testing.assert_array_equal(result, a.T * options.get("alpha", 1))
    for _ in range(3):
        with pytest.raises(to.TensorOpsError, match="extent"):
            to.einsum("ii->i", a[:2])
