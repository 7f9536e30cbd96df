"""Bad indices get an error that names them, and change nothing."""

import numpy as np
import pytest

import tensorops as to
from tensorops.arrays import to_host

X, GOOD = np.ones((5, 2)), np.array([0, 4, 4])


@pytest.mark.parametrize("bad", [5, -1, 2**32, -(2**40)])
@pytest.mark.parametrize("count", [3, 5000])
def test_a_position_out_of_range_leaves_out_alone(backend, bad, count):
    positions = np.zeros(count, "int64")
    positions[-1] = bad
    out = backend.put(np.full((5, 2), 7.0)) if backend.takes_out else None
    for indices in ({"from": positions, "to": positions * 0}, {"from": positions * 0, "to": positions}):
        name = "from" if indices["from"].any() else "to"
        given = {key: backend.put(value) for key, value in indices.items()}
        with pytest.raises(IndexError, match=f"index '{name}' has position {bad}, outside an axis of extent 5"):
            to.contract("from[e]u->to[e]u", backend.put(X), indices=given, sizes={"to": 5}, out=out, **backend.options)
    assert out is None or (to_host(out) == 7).all()
    with pytest.raises(to.TensorOpsError, match=f"position {bad}"):
        to.Index(backend.put(positions), 5)


@pytest.mark.parametrize(
    ("subscripts", "options", "kind", "message"),
    [
        ("s[e]u->eu", {"indices": {"s": GOOD * 1.0}}, TypeError, "index 's' is float64"),
        ("s[e]u->eu", {"indices": {"s": None}}, TypeError, "index 's' must be an array of integers, not None"),
        ("s[e]u->eu", {"indices": {"s": slice(3)}}, TypeError, "index 's' must be an array of integers"),
        ("s[e]u->eu", {"indices": {"s": GOOD > 0}}, TypeError, "index 's' is bool"),
        ("s[e]u->eu", {"indices": {"s": GOOD[None]}}, ValueError, r"index 's' has 2 axes, which does not fit 's\[e\]'"),
        ("s[u]u->u", {"indices": {"s": GOOD}}, ValueError, r"extent 2 in operand 0 .* but 3 in index 's'"),
        ("s[u]u->u", {"indices": {"s": GOOD[:1]}}, ValueError, "but 1 in index 's'"),
        ("eu->t[e]u", {"indices": {"t": np.zeros(5, int)}}, ValueError, "axis of index 't' cannot be known"),
        (
            "s[e]u->eu",
            {"indices": {"s": to.Index(GOOD, 6)}},
            ValueError,
            "index 's' has extent 5, but its Index gives it 6",
        ),
        ("s[e]u->eu", {"indices": {"s": GOOD}, "sizes": {"s": 9}}, ValueError, "index 's' has extent 5, but sizes"),
        ("s[e]u->eu", {"indices": {"s": GOOD}, "sizes": {"z": 9}}, ValueError, "sizes names 'z'"),
        ("s[e]u->eu", {"indices": {"s": GOOD}, "out": np.ones((2, 2))}, ValueError, r"out has shape \(2, 2\)"),
        ("s[e]u->eu", {}, ValueError, "needs index 's'"),
        ("s[e]u->eu", {"indices": {"s": GOOD, "t": GOOD}}, ValueError, "indices has 't'"),
        ("s[e]u->eu", {"indices": [GOOD]}, ValueError, "indices maps names"),
        ("s[e]u", {"indices": {"s": GOOD}}, ValueError, "needs one '->'"),
        ("s[e]uv->eu", {"indices": {"s": GOOD}}, ValueError, r"'s\[e\]uv' names 3 mode\(s\) but operand 0 has 2 axes"),
        ("s[e]u->ez", {"indices": {"s": GOOD}}, ValueError, "mode 'z' of the output"),
        ("s[s[e]]u->eu", {"indices": {"s": GOOD}}, ValueError, "nested"),
        ("[e]u->eu", {"indices": {"s": GOOD}}, ValueError, "name of an index"),
        ("s[e] (u v) -> e u v", {"indices": {"s": GOOD}}, ValueError, "split and merge"),
        ("s[e]u->eu", {"indices": {"s": GOOD}, "semiring": "max-plus"}, ValueError, "semiring='max-plus' cannot be"),
        ("s[e]u->eu", {"indices": {"s": GOOD}, "strip_exponent": True}, ValueError, "strip_exponent=True cannot be"),
        ("s[e]u->eu", {"indices": {"s": GOOD}, "engine": "cublas"}, ValueError, "engine='cublas' cannot"),
        ("s[e]u->eu", {"indices": {"s": GOOD}, "beta": 1}, ValueError, "needs out"),
        ("s[e]u->eu", {"indices": {"s": GOOD}, "out": np.broadcast_to(1.0, (3, 2))}, ValueError, "writable"),
        ("s[e]u->t[e]", {"indices": {"s": GOOD, "t": GOOD}, "sizes": {"t": 2**40}}, ValueError, "index 't' .* limit"),
    ],
)
def test_an_error_names_its_cause(subscripts, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        to.contract(subscripts, X, **options)
    assert isinstance(caught.value, to.TensorOpsError)


@pytest.mark.parametrize("size", [-1, 2.0, None, True])
def test_the_size_of_an_index_is_a_count(size):
    with pytest.raises(ValueError, match="size of an Index"):
        to.Index(GOOD, size)


def test_a_limit_on_memory_holds_or_refuses():
    x, w, index = np.ones((50, 64)), np.ones((64, 64)), {"s": np.zeros(4000, int)}
    assert to.plan("s[e]i,ij->ej", x, w, indices=index).workspace_size > 1000
    frugal = to.plan("s[e]i,ij->ej", x, w, indices=index, memory_limit=1000)
    assert frugal.workspace_size <= 1000 and (frugal(x, w) == 64).all()
    with pytest.raises(MemoryError, match="memory_limit is 1000 B"):
        to.contract("s[e]i,ij->ej", x.astype(int), w.astype(int), indices=index, memory_limit=1000)


def test_blocks_are_refused_by_name():
    with pytest.raises(ValueError, match="indices cannot be combined with a BlockTensor"):
        to.contract("s[e]u->eu", to.BlockTensor.from_dense(X, [[5], [2]]), indices={"s": GOOD})
