"""Axes that split and merge, against reshape and numpy.einsum."""

import json
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import tensorops as to
from tensorops.api import views
from tensorops.arrays import to_host
from tensorops.builder import plan_files
from tensorops.cli import main
from tensorops.core import groups
from tensorops.core.errors import ArrayError, PlanFileError, ShapeError
from tensorops.core.layout import Layout

HEADS, SIZES = "b (h d), (d e) -> (e b) h", {"d": 3}


def numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype("float64")


def heads(x, w, einsum=np.einsum):
    return einsum("bhd,de->ebh", x.reshape(len(x), -1, 3), w.reshape(3, -1)).reshape(-1, x.shape[1] // 3)


def draw(rng):
    """Subscripts, operands of any strides, sizes, and the result."""
    extents = dict(zip("abcde", rng.permutation([1, 2, 3, 4, 5]).tolist()))
    terms = ["".join(rng.permutation(list(extents))[: rng.integers(1, 5)]) for _ in range(rng.integers(1, 4))]
    used = sorted(set("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
    cuts = [sorted(rng.integers(len(term) + 1, size=rng.integers(1, 3))) for term in (*terms, output)]
    axes = [[term[i:j] for i, j in zip([0, *own], [*own, None])] for term, own in zip((*terms, output), cuts)]
    *shapes, shape = ([math.prod(extents[m] for m in group) for group in term] for term in axes)
    operands = [numbers(rng, *own) if rng.integers(2) else numbers(rng, *own[::-1], 2).T[0] for own in shapes]
    split = [x.reshape([extents[m] for m in term]) for x, term in zip(operands, terms)]
    name, space = (lambda m: m + "_x", " ") if rng.integers(2) else (str, "")
    *texts, result = (space.join(f"({space.join(map(name, group))})" for group in term) for term in axes)
    sizes = {name(m): extents[m] for term in axes[:-1] for group in term for m in group[1:]}
    want = np.einsum(",".join(terms) + "->" + output, *split).reshape(shape)
    return ",".join(texts) + "->" + result, operands, sizes, want


@pytest.mark.parametrize("order", ["C", "F", "any"])
def test_random_groups(backend, rng, order):
    for _ in range(8):
        subscripts, arrays, sizes, want = draw(rng)
        operands, options = list(map(backend.put, arrays)), {"sizes": sizes, "order": order, **backend.options}
        plan = to.plan(subscripts, *operands, **options)
        assert plan.shape == want.shape and to.verify(subscripts, *operands, **options).ok
        twin = pickle.loads(pickle.dumps(plan))
        for got in to.contract(subscripts, *operands, **options), plan(*operands), *twin.map([operands] * 2):
            assert isinstance(got, backend.array_type)
            np.testing.assert_array_equal(to_host(got), want, strict=True)
            assert order == "any" or not backend.takes_out or to_host(got).flags[order]
        if backend.takes_out:
            out = backend.put(np.ones((*want.shape[::-1], 2)).T[0])
            assert to.contract(subscripts, *operands, out=out, alpha=2, beta=3, **options) is out
            assert to.verify(subscripts, *operands, out=out, beta=1, **options).ok
            into = pickle.loads(pickle.dumps(to.plan(subscripts, *operands, out=out, **options)))
            assert into(*operands, out=out, beta=1) is out
            np.testing.assert_array_equal(to_host(out), 4 * want + 3)
            np.testing.assert_array_equal(to_host(into(*operands)), want)


@pytest.mark.parametrize(
    "subscripts, shapes, sizes, letters, split, shape",
    [
        ("... (a b) -> b (... a)", [(2, 3, 8)], {"a": 2}, "xyab->bxya", [(2, 3, 2, 4)], (4, 12)),
        ("... a -> a (...)", [(2, 3, 4)], None, "xya->axy", [(2, 3, 4)], (4, 6)),
        ("... a -> (...) a", [(4,)], None, "a->a", [(4,)], (1, 4)),
        ("...(ab)->b...a", [(2, 3, 8)], {"a": 2}, "xyab->bxya", [(2, 3, 2, 4)], (4, 2, 3, 2)),
        ("(c d),(b c),b->d", [(12,), (6,), (2,)], None, "cd,bc,b->d", [(3, 4), (2, 3), (2,)], (4,)),
        ("(a b), b -> b a", [(6,), (1,)], {"a": 2}, "ab,b->ba", [(2, 3), (1,)], (3, 2)),
        ("(a b), b -> b a", [(6,), (1,)], None, "ab,b->ba", [(6, 1), (1,)], (1, 6)),
        ("(a a) -> ()", [(9,)], {"a": 3}, "aa->", [(3, 3)], (1,)),
        ("(a b) -> b a", [(0,)], {"a": 2}, "ab->ba", [(2, 0)], (0, 2)),
        ("a b -> b a", [(2, 3)], {"a": 2}, "ab->ba", [(2, 3)], (3, 2)),
    ],
)
def test_ellipses_and_inference(rng, subscripts, shapes, sizes, letters, split, shape):
    operands = [numbers(rng, *own) for own in shapes]
    want = np.einsum(letters, *map(np.reshape, operands, split)).reshape(shape)
    np.testing.assert_array_equal(to.contract(subscripts, *operands, sizes=sizes), want, strict=True)
    plan = pickle.loads(pickle.dumps(to.plan(subscripts, *operands, sizes=sizes, device="cpu")))
    np.testing.assert_array_equal(plan(*operands), want, strict=True)


@pytest.mark.parametrize("function", [to.contract, to.plan, to.verify])
@pytest.mark.parametrize(
    "subscripts, sizes, message",
    [
        ("b (h p) -> h", {"p": 4}, r"'\(h p\)' has extent 6 .* p=4 does not divide"),
        ("b (h p) -> h", {"p": 0}, "p=0 does not divide"),
        ("b (h p) -> h", None, "'h' and 'p' .* cannot be inferred"),
        ("b (h p) -> h", {"h": 2, "p": 2}, r"not h=2 \* p=2"),
        ("b (h p) -> h", {"p": 2, "b": 5}, "'b' has extent 2 .* 5 in sizes"),
        ("b (h p) -> h", {"q": 2}, "'q', which is in no operand"),
        ("b (h p) -> h", {"p": 2.0}, "axis 'p' must be an integer"),
        ("b (h p) -> h", [2], "sizes maps"),
        ("b (h p) -> (h z)", {"p": 2}, "'z' of the output"),
        ("b (h p) -> (h h)", {"p": 2}, "'h' is repeated"),
        ("b (h p)", {"p": 2}, "needs one '->'"),
        ("b (h (p)) -> h", None, "nested"),
        ("b (h p -> h", None, "not closed"),
        ("b (...) -> b", None, "only the output"),
        ("b () -> b", None, "extent 6 .* not 1"),
        ("(h p) -> h", None, "has 1 axes"),
        pytest.param("b (" + "h " * 1001 + ") -> b", None, "limit of 1,000", id="too many modes"),
    ],
)
def test_errors_name_their_cause(function, subscripts, sizes, message):
    with pytest.raises(to.TensorOpsError, match=message):
        function(subscripts, np.ones((2, 6)), sizes=sizes)


def test_a_repeated_call_still_reads_its_sizes():
    x = np.arange(12.0)
    for size in (2, 2, 2, 3, 3, 2):
        np.testing.assert_array_equal(to.contract("(ab)->ba", x, sizes={"a": size}), x.reshape(size, -1).T)
        assert to.contract("a->", x) == 66
    with pytest.raises(ShapeError, match="cannot be inferred"):
        to.contract("(ab)->ba", x)
    with pytest.raises(ShapeError, match="'a' has extent 12"):
        to.contract("a->", x, sizes={"a": 2})


def test_what_has_no_view_is_refused(tmp_path):
    assert to.contract("(a b) -> a", [1, 2, 3, 4], sizes={"a": 2}).tolist() == [3, 7]
    with pytest.raises(ArrayError, match="writable"):
        to.contract("a b -> (a b)", np.ones((2, 2)), out=[0.0] * 4)
    with pytest.raises(ShapeError, match=r"out has shape \(2, 2\)"):
        to.contract("a b -> (a b)", np.ones((2, 2)), out=np.ones((2, 2)))
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "x.h5", "w") as file, pytest.raises(ArrayError, match="Dataset, which has no view"):
        to.contract("(a b) -> a", file.create_dataset("x", data=np.ones(4)), sizes={"a": 2})


def test_a_device_arrays_views_have_numpys_strides():
    want, array = np.ones((6, 20), order="F"), object.__new__(to.DeviceArray)
    array._layout, array._memory = Layout(want.shape, want.strides, "float64"), SimpleNamespace()
    axes = groups.axes_of([("a", "b"), ("c", "d")], [2, 3, 4, 5])
    view = views.split(array, axes, "operand 0")
    assert view._memory is array._memory and view._layout.byte_strides == want.reshape(2, 3, 4, 5).strides
    assert views.merged(view, axes)._layout == array._layout
    assert views.transposed(array)._layout[:2] == (want.T.shape, want.T.strides)


def test_constants_files_and_batches(backend, rng, tmp_path):
    x, w, file = numbers(rng, 2, 12), numbers(rng, 15), tmp_path / "plan.json"
    described = to.TensorDescriptor("bx", x.shape, x.dtype)
    plan = to.plan(HEADS, described, backend.put(w), sizes=SIZES, constants=(1,), **backend.options)
    plan.save(file)
    for twin in plan, to.load_plan(file, constants=[backend.put(w)]), pickle.loads(pickle.dumps(plan)):
        assert (twin.subscripts, twin.shape) == (HEADS, (10, 4)) and twin.explain().startswith(HEADS)
        np.testing.assert_array_equal(to_host(twin(backend.put(x))), heads(x, w))
        for kind in (list, iter, lambda members: (member for member in members)) * backend.takes_out:
            out = backend.put(np.zeros((10, 4)))
            results = twin.map(kind([(backend.put(x),)] * 2), out=kind([out, out]), beta=1)
            assert len(results) == 2 and all(result is out for result in results)
            np.testing.assert_array_equal(to_host(out), 2 * heads(x, w))
    with pytest.raises(ShapeError, match=r"operand 0 has shape \(12, 2\)"):
        plan(backend.put(x.T))


def test_groups_that_do_not_fit_the_tensors_are_refused(tmp_path):
    file = tmp_path / "plan.json"
    to.plan("(a b) c -> c (b a)", np.ones((6, 4)), sizes={"a": 2}, order="F").save(file)
    document = json.loads(file.read_text())
    assert document["groups"] == [[2, 1], [1, 2]]
    for counts in [[2, 1]], [[2, 2], [1, 2]], [[4, -1], [1, 2]], [[2, 1], [2, 1]]:
        changed = document | {"groups": counts}
        file.write_text(json.dumps(changed | {"checksum": plan_files.checksum(changed)}))
        with pytest.raises(PlanFileError, match="'groups'"):
            to.load_plan(file)


@pytest.mark.parametrize("way", ["eager", "compiled", "dynamic"])
def test_gradients_in_pytorch(rng, device, way):
    torch = pytest.importorskip("torch", "2.7" if way == "eager" else "2.11")
    x, w = (torch.tensor(numbers(rng, *shape), device=device, requires_grad=True) for shape in [(2, 12), (15,)])
    plan = to.plan(HEADS, x, w, sizes=SIZES)

    def function(x, w):
        return to.contract(HEADS, x, w, sizes=SIZES) * to.contract(HEADS, x, w, sizes={"d": 3}, order="F") + plan(x, w)

    if way != "eager":
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=way == "dynamic")
    got, once = function(x, w), heads(x, w, torch.einsum)
    want = once * once + once
    assert torch.equal(got, want)
    assert all(map(torch.equal, *(torch.autograd.grad(y.sum(), (x, w)) for y in (got, want))))


def test_gradients_in_jax(rng):
    jax = pytest.importorskip("jax", "0.10")
    x, w = numbers(rng, 2, 12).astype("float32"), numbers(rng, 15).astype("float32")
    got = jax.jit(jax.grad(lambda x, w: (to.contract(HEADS, x, w, sizes=SIZES) ** 2).sum()))(x, w)
    np.testing.assert_array_equal(got, jax.grad(lambda x: (heads(x, w, jax.numpy.einsum) ** 2).sum())(x))


def test_the_command_line(rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensorops.cli.peers.find_spec", lambda name: name == "numpy")
    np.save("x.npy", np.asfortranarray(numbers(rng, 2, 12)))
    np.save("w.npy", numbers(rng, 15))
    (tmp_path / "cases.json").write_text(json.dumps([{"expr": HEADS, "shapes": [[2, 12], [15]], "sizes": SIZES}]))

    def report(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)[0]

    for source in (
        [HEADS, "--shapes", "2x12", "15", "--sizes", "d=3"],
        [HEADS, "--sizes", "b=2", "h=4", "d=3", "e=5"],
        [HEADS, "x.npy", "w.npy", "--sizes", "d=3"],
        ["--cases", "cases.json"],
    ):
        assert report("explain", *source)["shape"] == [10, 4] and report("verify", *source)["ok"]
    assert set(report("bench", "cases.json", "--device", "cpu")["seconds"]) == {"tensorops", "numpy"}
    assert main(["verify", HEADS, "x.npy", "w.npy", "--sizes", "d=5"]) == 2
    assert "d=5 does not divide" in capsys.readouterr().err


def by_rows(x, like):
    return to.contract("(h w) -> w h", x, sizes={"h": like.shape[0]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["trace", "export", "make_fx"])
def test_a_size_read_from_a_traced_tensor_stays_free(way):
    torch = pytest.importorskip("torch", "2.11")
    from torch.fx.experimental.proxy_tensor import make_fx

    example = torch.ones(12), torch.ones(3)
    if way == "trace":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this PyTorch has no TorchScript")
        program = torch.jit.trace(by_rows, example)
    elif way == "export":
        module = type("Rows", (torch.nn.Module,), {"forward": lambda self, x, like: by_rows(x, like)})()
        free = [{0: torch.export.Dim.DYNAMIC}] * 2
        program = torch.export.export(module, example, dynamic_shapes=free, strict=False).module()
    else:
        program = make_fx(by_rows, tracing_mode="symbolic")(*example)
    x = torch.arange(30.0)
    assert torch.equal(program(x, torch.ones(5)), x.view(5, 6).T)


def test_a_size_read_from_a_symbolic_shape_of_jax_stays_free():
    jax = pytest.importorskip("jax", "0.10")
    h, w = jax.export.symbolic_shape("h, w")
    x = np.arange(30, dtype="float32").reshape(5, 6)
    export = jax.export.export(jax.jit(lambda x: by_rows(x.ravel(), x)))
    np.testing.assert_array_equal(export(jax.ShapeDtypeStruct((h, w), x.dtype)).call(x), x.T)


def test_sizes_without_a_group_compile_into_one_graph():
    torch = pytest.importorskip("torch", "2.11")
    torch.compiler.reset()

    def function(x):
        return to.contract("batch dim -> dim", x, sizes={"dim": 3})

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(torch.ones(5, 3)).tolist() == [5, 5, 5]
    with pytest.raises(ShapeError, match="3 in sizes"):
        torch.compile(function, backend="aot_eager")(torch.ones(5, 4))
