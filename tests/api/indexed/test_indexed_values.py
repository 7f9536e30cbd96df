"""Contractions with indices agree with NumPy's indexing, on every kind of array."""

import threading

import numpy as np
import pytest
from support.indexed import make_indexed, random_indexed, term_by_term
from support.problems import FLOATS, whole_numbers
from support.scale import scaled

import tensorops as to
from tensorops import native
from tensorops.arrays import to_host
from tensorops.calls.indexed import fused
from tensorops.engines.cpu.compiled import types

COUPLING = "p,S[e]I[p]u,eJ[p],eW[p]u->T[e]K[p]u"
COUPLED = {"p": 20, "e": 50, "u": 12, "S": 6, "T": 6, "I": 4, "J": 9, "W": 3, "K": 11}
FIELDS = {
    "p,C[p]n->R[p]n": {"p": 900, "n": 75, "C": 30, "R": 9},
    "R[p]hk,C[p]hk->ph": {"p": 70, "h": 3, "k": 37, "C": 9, "R": 11},
    "eij,D[ej]->D[ei]": {"e": 30, "i": 27, "j": 27, "D": 100},
    "bl,V[bl]d->bd": {"b": 5, "l": 300, "d": 16, "V": 40},
    "td,X[t]df->tf": {"t": 60, "d": 24, "f": 40, "X": 5},
    "td,tf->X[t]df": {"t": 60, "d": 24, "f": 40, "X": 5},
    "eij->D[ei]D[ej]": {"e": 200, "i": 3, "j": 3, "D": 7},
    "beu->bT[be]u": {"b": 3, "e": 300, "u": 5, "T": 4},
    "eu->T[e]u": {"e": 3, "u": 5000, "T": 2},
    COUPLING: COUPLED,
}


def test_random_expressions(backend, rng):
    for _ in range(scaled(12, 400)):
        dtype = str(rng.choice([*FLOATS, "float32", "float64", "int32", "bool"]))
        backend.run(random_indexed(rng, dtype, negative=backend.negative_strides))


def test_random_expressions_without_the_loops(without_cpu_loops, rng):
    for _ in range(scaled(30, 400)):
        case = random_indexed(rng, str(rng.choice(["float32", "complex128"])))
        expected = case.expected()
        case.check(to_host(to.contract(case.subscripts, *case.operands, out=case.out, **case.options)), expected)


@pytest.mark.parametrize("subscripts", FIELDS)
def test_the_contractions_of_several_fields(subscripts, device, rng):
    for dtype, strided in (("float32", False), ("float64", True)):
        case = make_indexed(rng, subscripts, FIELDS[subscripts], dtype, strided, strided)
        expected = case.expected()
        case.check(to.contract(subscripts, *case.operands, out=case.out, device=device, **case.options), expected)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_rows_of_any_length_in_each_instruction_set(vector_bytes, monkeypatch, rng):
    if not native.cpu_loops or vector_bytes > types.widest_vector_bytes():
        pytest.skip("needs the loops, and a processor with such vectors")
    monkeypatch.setattr(types, "widest_vector_bytes", lambda: vector_bytes)
    to.cache_clear()
    for length, dtype in ((3, "float32"), (255, "float32"), (127, "float64")):
        for subscripts in ("p,pn,C[p]n->R[p]n", "pn,R[p]n,C[p]n->p"):
            case = make_indexed(rng, subscripts, {"p": 300, "n": length, "C": 9, "R": 4}, dtype)
            case.check(to.contract(subscripts, *case.operands, **case.options), case.expected())
    to.cache_clear()


def test_indices_may_be_of_another_kind_than_the_operands(backend, rng):
    x, positions = whole_numbers(rng, (7, 5), "float32"), rng.integers(7, size=5000)
    expected = term_by_term("s[e]u->s[e]u", [x], {"s": positions}, x.shape)
    for index in (backend.put(positions), to.Index(backend.put(positions), 7), positions.tolist()):
        for operand in (backend.put(x), x):
            np.testing.assert_array_equal(to_host(to.contract("s[e]u->s[e]u", operand, indices={"s": index})), expected)


def test_names_may_be_words_and_an_ellipsis_stands_for_modes(rng):
    x, w, positions = rng.random((6, 2, 3)), rng.random((4, 2)), np.array([5, 0, 5, 2])
    expected = np.zeros((6, 3))
    np.add.at(expected, positions, np.einsum("eui,eu->ei", x[positions], w))
    for subscripts in (
        "src[e] u i, eu -> src[e] i",
        "src[edge] chan in_, edge chan -> src[edge] in_",
        "src[e]u...,eu->src[e]...",
    ):
        np.testing.assert_allclose(to.contract(subscripts, x, w, indices={"src": positions}), expected)
    table = positions.reshape(2, 2)
    np.testing.assert_array_equal(to.contract("v[...]ui->...iu", x, indices={"v": table}), x[table].swapaxes(2, 3))
    np.testing.assert_array_equal(to.contract("uv[e]i->eui", x.swapaxes(0, 1), indices={"v": positions}), x[positions])


def test_an_operand_broadcasts_against_an_index_and_may_repeat_its_values(rng):
    x, positions = whole_numbers(rng, (4, 3), "float64"), np.array([3, 3, 1])
    weights = np.array([[2.0, 3.0, 4.0]])
    np.testing.assert_array_equal(
        to.contract("s[e]u,eu->eu", x, weights, indices={"s": positions}), x[positions] * weights
    )
    ones = np.broadcast_to(1.0, (3, 50))
    np.testing.assert_array_equal(
        to.contract("ek->t[e]", ones, indices={"t": positions}, sizes={"t": 4}), [0, 50, 0, 100]
    )


def test_the_output_takes_its_extent_from_sizes_out_an_index_or_an_operand():
    values, positions = np.ones(3), np.array([2, 0, 2])
    assert to.contract("e->t[e]", values, indices={"t": positions}, sizes={"t": 4}).tolist() == [1, 0, 2, 0]
    assert to.contract("e->t[e]", values, indices={"t": positions}, out=np.ones(4), beta=1).tolist() == [2, 1, 3, 1]
    assert to.contract("e->t[e]", values, indices={"t": to.Index(positions, 4)}).tolist() == [1, 0, 2, 0]
    assert to.contract("t[e]->t[e]", np.ones(4), indices={"t": positions}).tolist() == [1, 0, 2, 0]
    assert to.contract("e->t[e]", [], indices={"t": []}, sizes={"t": 2}).tolist() == [0, 0]


def test_out_may_be_an_operand_or_of_another_type(rng):
    x, s, t = whole_numbers(rng, (9, 4), "float32"), *rng.integers(9, size=(2, 40))
    expected = x + 2 * term_by_term("s[e]u->t[e]u", [x], {"s": s, "t": t}, x.shape)
    wide = x.astype(">f8")
    assert to.contract("s[e]u->t[e]u", x, indices={"s": s, "t": t}, out=wide, alpha=2, beta=1, dtype="float32") is wide
    assert to.contract("s[e]u->t[e]u", x, indices={"s": s, "t": t}, out=x, alpha=2, beta=1) is x
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(wide, expected)


def test_types_are_promoted_and_cast_as_in_a_dense_call(device):
    x, weights, index = np.array([1.75, 2.5, 3.0]), np.array([2, 4], "int8"), {"s": np.array([0, 1])}

    def call(*operands, **options):
        return to.contract("s[e],e->", *operands, indices=index, device=device, **options)

    assert call(x.astype("float32"), weights).dtype == "float32" and call(x.astype(">f8"), weights) == 13.5
    assert call(x, weights, dtype="int32", casting="unsafe") == 10
    assert call(np.full(3, 300, "float16"), np.full(2, 300, "float16"), alpha=2.0**-10) == np.float16(180000 / 1024)
    with pytest.raises(TypeError, match="casting"):
        call(x, weights, dtype="float32")


def test_order_and_optimize_are_followed(rng):
    case = make_indexed(rng, "S[e]i,ij,ej->T[e]j", {"e": 30, "i": 5, "j": 6, "S": 4, "T": 7}, "float64")
    for options in ({"order": "F"}, {"optimize": False, "order": "F"}, {"optimize": [(1, 2), (0, 1)]}):
        result = to.contract(case.subscripts, *case.operands, **case.options, **options)
        case.check(result, case.expected())
        assert result.flags.f_contiguous == ("order" in options)


def test_an_infinity_reaches_only_its_own_results(device):
    x = np.ones((4, 13), "float32")
    x[1] = np.inf
    weights, indices = np.array([1, 1, np.inf], "float32"), {"s": np.array([0, 1, 2]), "t": np.array([0, 2, 3])}
    rows = to.contract("e,s[e]u->t[e]u", weights, x, indices=indices, sizes={"t": 4}, device=device)
    sums = to.contract("e,s[e]u->t[e]", weights, x, indices=indices, sizes={"t": 4}, device=device)
    assert rows[:, -1].tolist() == [1, 0, np.inf, np.inf] and sums.tolist() == [13, 0, np.inf, np.inf]


def test_a_position_that_comes_very_often_loses_no_digits(device):
    values = np.full((300_000, 2), 0.1, "float32")
    result = to.contract("eu->t[e]u", values, indices={"t": np.ones(len(values), int)}, sizes={"t": 3}, device=device)
    np.testing.assert_allclose(result, [[0, 0], [30_000, 30_000], [0, 0]], rtol=1e-5)


def test_the_bits_repeat_in_every_call_and_thread(device, rng):
    x, w, s, t = rng.random((40, 64)), rng.random((64, 64)), *rng.integers(40, size=(2, 3000))
    indices, found = {"s": to.Index(s, 40), "t": to.Index(t, 40)}, []

    def call():
        found.extend(to.contract("s[e]i,ij->t[e]j", x, w, indices=indices, device=device).tobytes() for _ in range(20))

    threads = [threading.Thread(target=call) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 60 and len(set(found)) == 1


def test_an_index_keeps_its_own_copy_and_a_plain_array_is_read_at_each_call():
    x, positions = np.arange(4.0), np.array([1, 2], "int32")
    index = to.Index(positions, 4)
    assert to.contract("s[e]->e", x, indices={"s": positions}).tolist() == [1, 2]
    positions[0] = index.to_numpy()[1] = 3
    assert to.contract("s[e]->e", x, indices={"s": positions}).tolist() == [3, 2]
    assert to.contract("s[e]->e", x, indices={"s": index}).tolist() == [1, 2]
    assert (index.shape, index.size) == ((2,), 4)


def test_small_indices_that_keep_changing_stay_right(rng):
    for _ in range(fused._MOST_KNOWN_VALUES + 2):
        case = make_indexed(rng, "p,eI[p]->eK[p]", {"p": 6, "e": 3, "I": 4, "K": 5}, "float64")
        case.check(to.contract(case.subscripts, *case.operands, **case.options), case.expected())


@pytest.mark.skipif(not native.call_path or not native.cpu_loops, reason="needs the extensions")
def test_other_counts_of_edges_and_nodes_need_no_new_step(backend, spy, rng):
    if type(backend).__name__ in ("Jax", "Device") or backend.options.get("device") == "cuda":
        pytest.skip("the compiled path takes NumPy's, PyTorch's and CuPy's arrays where they lie")
    case = make_indexed(rng, COUPLING, COUPLED, "float32")
    made = spy(fused, "executable_of")
    for edges, nodes in ((50, 6), (53, 7), (47, 5), (58, 6)):
        other = make_indexed(rng, COUPLING, COUPLED | {"e": edges, "S": nodes, "T": nodes}, "float32")
        other.options["indices"] |= {name: case.options["indices"][name] for name in "IJWK"}
        operands = map(backend.put, other.operands)
        other.check(to_host(to.contract(COUPLING, *operands, **other.options)), other.expected())
    assert len(made) <= 2


def test_verify_compares_with_numpy(monkeypatch, rng):
    x, w, s = rng.random((9, 300), "float32"), rng.random((30_000,), "float32"), rng.integers(9, size=30_000)
    assert to.verify("s[e]u,e->s[e]u", x, w, indices={"s": s}, alpha=2).ok
    assert to.verify("s[e]u,e->e", x[:, :3], w, indices={"s": to.Index(s, 9)}, out=w.copy(), beta=3).ok

    def wrong(*arguments, indices):
        return to.contract(*arguments, indices={"s": np.roll(s, 1)})

    monkeypatch.setattr("tensorops.api.verification.contract", wrong)
    assert not to.verify("s[e]u,e->e", x[:, :3], w, indices={"s": s}).ok
