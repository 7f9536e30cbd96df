"""Arguments, results, options and refusals of a function's plan."""

import collections
import dataclasses
import math
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import make_backend, needs_gpu
from support.functions import ON_GPU, agrees, make_library, whole

import tensorops as to
from tensorops import native
from tensorops.arrays import to_host

Pair = collections.namedtuple("Pair", "first second")
equal = np.testing.assert_array_equal


@dataclasses.dataclass(frozen=True, slots=True)
class State:
    x: object
    name: str


def step(state, terms, *, more, count, dt):
    total = state.x + dt * count * (terms["a"][0] @ terms["a"][1].first) - more.y
    return {"state": State(total, state.name), "rest": Pair([total.sum()], dt / 2), "nothing": None}


def step_arguments(rng, dt=0.5, count=3):
    x, a, b, y = whole(rng, 4, 5, 5)
    keywords = {"more": types.SimpleNamespace(y=y), "count": count, "dt": dt}
    return (State(x, "s"), {"a": [a, Pair(b, None)], "unused": 7}), keywords


def test_containers_keywords_and_numbers(rng):
    arguments, keywords = step_arguments(rng)
    plan = to.plan(step, *arguments, **keywords)
    for dt in (0.25, -4.0, 2, np.float64(3)):
        (state, terms), keywords = step_arguments(rng, dt)
        got, want = plan(state, terms=dict(reversed(terms.items())), **keywords), step(state, terms, **keywords)
        equal(got["state"].x, want["state"].x)
        assert (got["state"].name, got["rest"], got["nothing"]) == ("s", want["rest"], None)
        assert type(got["rest"]) is Pair


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 4}, "count is 4, but the plan was made for 3"),
        ({"count": 3.0}, "count is 3.0"),
        ({"dt": 1j}, "1j, but the plan was made for a float"),
        ({"more": {"y": 1}}, "more must be a namespace with 'y', but is a dict"),
        ({"more": types.SimpleNamespace(y=np.ones((5, 4)))}, r"more.y has shape \(5, 4\)"),
        ({"more": types.SimpleNamespace(y=np.ones((5, 5), "f"))}, "more.y is float32"),
        ({"out": None}, "takes state, terms, more, count, dt, but the call has 6"),
    ],
)
def test_other_arguments_are_refused_by_name(change, message, rng):
    arguments, keywords = step_arguments(rng)
    plan = to.plan(step, *arguments, **keywords)
    with pytest.raises(to.TensorOpsError, match=message):
        plan(*arguments, **keywords | change)


def test_the_order_of_a_dict_counts_if_the_function_iterates_over_it(rng):
    a, b = whole(rng, 2, 3)
    plan = to.plan(lambda both: np.subtract(*both.values()), {"a": a, "b": b})
    with pytest.raises(TypeError, match="in this order"):
        plan({"b": b, "a": a})


def test_a_numbers_type_counts_where_it_would_change_a_result(rng):
    x = whole(rng, 3, dtype="float32")
    assert to.plan(np.multiply, x, 0.5)(x, 2.0).dtype == np.float32
    assert to.plan(np.multiply, x, np.float64(0.5))(x, np.float64(2)).dtype == np.float64
    with pytest.raises(TypeError, match="made for a float"):
        to.plan(np.multiply, x, 0.5)(x, np.float64(2))
    with pytest.raises(ValueError, match="was real when the plan was made"):
        to.plan(lambda x, t: x * t**0.5, x, 4.0)(x, -4.0)


def test_numbers_stay_arguments(library, rng):
    def function(xp, x, t, z):
        return x * np.sqrt(t * t) + sum(x * (t + n) for n in range(40)), (z * 1j).real * x + z / x[0]

    x = library.put(whole(rng, 5) + 4)
    plan = to.plan(lambda *own: function(library.xp, *own), x, 1.0, 1j, **library.options)
    for t, z in ((2.0, 3 + 4j), (-0.5, 2j), (4.0, 1.0)):
        for got, want in zip(plan(x, t, z), function(library.xp, x, t, complex(z))):
            np.testing.assert_allclose(to_host(got), to_host(want), 1e-14)


def test_the_function_runs_once_and_captures_values_as_they_are_then(library, rng):
    elsewhere, x, runs = library.put(whole(rng, 4, 4)), library.put(whole(rng, 4, 4)), []

    def function(x):
        runs.append(1)
        first = x @ elsewhere.T
        elsewhere[0] += 1
        total = 2 * elsewhere
        if library.xp.__name__ == "cupy":  # Its operators do not show whether anything else refers to an array.
            return total + first + elsewhere @ x
        total += first
        return total + elsewhere @ x

    before = to_host(elsewhere)
    plan = to.plan(function, x, **library.options)
    after, values = to_host(elsewhere), to_host(x)
    elsewhere[...] = 0
    equal(to_host(plan(x)), 2 * after + values @ before.T + after @ values)
    assert len(runs) == 1


def test_constants_are_worked_on_once(library, rng):
    def function(held, x, scale):
        return (held["a"] @ held["b"] + 1).T @ x * scale

    a, b, x = whole(rng, 3, 30, 30)
    held = {"a": library.put(a.copy()), "b": library.put(b)}
    plan = to.plan(function, held, library.put(x), 2.0, constants=[0, 2], **library.options)
    held["a"][...] = 0
    for _ in range(2):
        equal(to_host(plan(library.put(x))), (a @ b + 1).T @ x * 2)
    assert plan.flops < 3 * 30**3
    assert "ran once" in plan.explain()


def test_descriptors_and_other_layouts(rng):
    descriptors = to.TensorDescriptor("ij", (6, 4), "float64"), to.TensorDescriptor("ij", (6, 4), "float64", order="F")
    plan = to.plan(lambda a, b: a.reshape(3, 8) @ b.reshape(8, 3) + a[:3, 1:], *descriptors, device="cpu", order="F")
    a = whole(rng, 6, 4)
    misaligned = np.frombuffer(bytearray(a.nbytes + 1), offset=1).reshape(a.shape)
    misaligned[...] = a
    for b in (
        a,
        np.asfortranarray(a),
        np.repeat(a, 2, 0)[::-2],
        a.astype(">f8"),
        misaligned,
        np.broadcast_to(a[0], a.shape),
    ):
        equal(result := plan(b, b), b.reshape(3, 8) @ b.reshape(8, 3) + b[:3, 1:])
    assert result.flags.f_contiguous
    assert (plan.shape, plan.dtype) == ((3, 3), np.float64)


def add_into(a, b):
    a += b
    return b * 2


def test_an_array_that_is_written_must_share_memory_as_the_example_did(rng):
    a, b = whole(rng, 2, 6)
    apart, same, grid = to.plan(add_into, a, b), to.plan(add_into, a, a), np.ones((6, 2))
    equal(same(x := np.ones(6), x), np.full(6, 4))
    apart(grid[:, 0], grid[:, 1])
    apart(swapped := np.ones(6, ">f8"), b)
    equal(grid, [[2, 1]] * 6), equal(swapped, b + 1)
    line = np.ones(7)
    for plan, arrays, message in (
        (apart, (line[1:], line[:-1]), "writes a, which shares memory with b"),
        (apart, (a, a), "shares memory"),
        (same, (a, b), "were one array"),
        (apart, (np.broadcast_to(a, 6), b), "read-only"),
    ):
        with pytest.raises(ValueError, match=message):
            plan(*arrays)
    equal(line, 1)


def test_a_write_through_a_reshape_needs_the_examples_strides():
    def function(x):
        x.reshape(-1)[::4] = 0

    plan = to.plan(function, x := np.ones((3, 3)))
    plan(x), equal(x, 1 - np.eye(3))
    with pytest.raises(ValueError, match="writes through a reshape"):
        plan(x.T)


ELSEWHERE = np.ones((3, 3))


def write_through_uncertain_reshape(x):
    y = np.einsum("ij,jk->ki", x, x)
    y.reshape(-1)[0] = 1
    return y


def write_to_an_alias(x):
    total = np.eye(3)
    row = total[0]
    total += x
    return row * 2


def catch(x):
    try:
        return x * float(x.sum())
    except Exception:
        return x


REFUSED = {
    "linalg.eigh": lambda x: np.linalg.eigh(x),
    "a branch on a value": lambda x: x if x.sum() else -x,
    "a comparison": lambda x: x * (x > 0),
    "max": lambda x: x.max(),
    "add.at": lambda x: np.add.at(x, [0], 1),
    "where": lambda x: np.add(x, x, where=False),
    "a Python number": lambda x: math.sqrt(x[0, 0]),
    "of order 2": lambda x: np.linalg.norm(x, 2),
    "a semiring": lambda x: to.contract("ij,jk", x, x, semiring="max-plus"),
    "an array from elsewhere": lambda x: np.add(x, 1, out=ELSEWHERE),
    "reads its memory": lambda x: ELSEWHERE.dot(x),
    "from elsewhere": write_to_an_alias,
    "turning a value": catch,
}


@pytest.mark.parametrize("what", REFUSED)
def test_a_refusal_names_the_operation_and_the_line(what):
    function = REFUSED[what]
    lines = "|".join(str(line) for _, _, line in function.__code__.co_lines())
    with pytest.raises(to.TensorOpsError, match=rf"test_function_calls.py:({lines}): .*{what}.* cannot be planned"):
        to.plan(function, np.ones((3, 3)))
    equal(ELSEWHERE, 1)
    assert isinstance(np.zeros, types.BuiltinFunctionType)


def test_more_refusals(monkeypatch):
    x, kept = np.ones((3, 3)), []
    for function, options, message in (
        (write_through_uncertain_reshape, {}, "may share its memory"),
        (lambda x: object(), {}, "a result of type object"),
        (lambda x: x.flags["C_CONTIGUOUS"] and x.flags["OWNDATA"], {}, "the flag owndata"),
        (lambda x: x.fill(1), {"constants": [0]}, "among the constants"),
        (np.negative, {"dtype": "float32"}, "does not take dtype"),
        (np.negative, {"out": x}, "does not take out"),
    ):
        with pytest.raises(to.TensorOpsError, match=message):
            to.plan(function, x, **options)
    with pytest.raises(to.TensorOpsError, match="puts something into its argument state"):
        to.plan(lambda state: state.update(x=state["x"] + 1), {"x": x})
    to.plan(lambda x: kept.append(x), x)
    with pytest.raises(to.TensorOpsError, match="outlived"):
        kept[0] + 1
    monkeypatch.setattr("tensorops.api.functions.trace.MOST_STATEMENTS", 50)
    with pytest.raises(to.TensorOpsError, match="limit of 50 statements"):
        to.plan(lambda x: sum(x * n for n in range(10**9)), x)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", ["matrix", "masked", "labelled", "sparse", "tensor"])
def test_an_array_with_arithmetic_of_its_own_is_refused_wherever_it_comes(kind):
    plain = np.ones((3, 3))
    if kind == "tensor":
        torch = pytest.importorskip("torch")

        class Own(torch.Tensor):
            __torch_function__ = classmethod(torch.Tensor.__torch_function__.__func__)

        plain = torch.ones(3, 3)
        special = plain.as_subclass(Own)
        assert to.plan(lambda x: x * x, plain)(torch.nn.Parameter(plain, requires_grad=False)).sum() == 9
    elif kind == "labelled":
        special = pytest.importorskip("xarray").DataArray(plain)
    elif kind == "sparse":
        special = pytest.importorskip("scipy.sparse").csr_matrix(plain)
    else:
        special = np.matrix(plain) if kind == "matrix" else np.ma.array(plain)
    for attempt in (
        lambda: to.plan(lambda x: x * special, plain),
        lambda: to.plan(lambda x, y: x * y, plain, special),
        lambda: to.plan(lambda x: x * x, plain)(special),
    ):
        with pytest.raises(to.TensorOpsError, match="arithmetic of its own"):
            attempt()


def test_a_subclass_that_only_carries_tags_is_an_array(rng):
    tagged = rng.random((3, 3)).view(type("Tagged", (np.ndarray,), {}))
    assert to.verify(lambda x: np.array(x, copy=np._CopyMode.IF_NEEDED) * tagged, tagged)


def test_pytorchs_refusals():
    torch = pytest.importorskip("torch")
    x, weight, elsewhere = torch.ones(3), torch.ones(3, requires_grad=True), torch.ones(3)
    for function, message in (
        (lambda x: torch.sort(x), "sort"),
        (lambda x: x.item(), "item"),
        (lambda x: x + torch.randn(3), "random numbers"),
        (lambda x: x * weight, "requires a gradient"),
        (lambda x: elsewhere.add_(x), "from elsewhere"),
        (lambda x: x.to("meta"), "a tensor on meta"),
    ):
        with pytest.raises(to.TensorOpsError, match=rf"test_function_calls.py:\d+: .*{message}"):
            to.plan(function, x)
    with pytest.raises(to.TensorOpsError, match="no gradient"):
        to.plan(lambda x: x * x.detach(), x)(weight)


def residual(xp, t, v, d):
    r = v + 0.5 * xp.einsum("ijef,efab->ijab", t, v)
    x = xp.einsum("imae,mbej->ijab", t, v)
    r += x - x.swapaxes(0, 1)
    r[0] = xp.roll(r[1], 1, 0) * xp.flip(t[2], (0,))
    return r / d, (abs(t.reshape(len(t) ** 2, -1)[2:7, ::2] * 1j) ** 2).sum()


@pytest.mark.parametrize("name", ["torch-cpu", ON_GPU[0]])
def test_gradients_are_the_functions_own(name, rng):
    with make_library(name) as (torch, put, _):
        arrays = [put(x).requires_grad_() for x in rng.standard_normal((3, 3, 3, 3, 3))]
        plan = to.plan(lambda *own: residual(torch, *own), *arrays)
        found = []
        for first, second in (plan(*arrays), residual(torch, *arrays)):
            gradients = torch.autograd.grad((first**2).sum() + second, arrays, create_graph=True)
            found.append([*gradients, *torch.autograd.grad(gradients[0].sum(), arrays)])
        torch.testing.assert_close(*found)
        stacked = [torch.stack([x, 2 * x]).detach() for x in arrays]
        torch.testing.assert_close(torch.vmap(plan)(*stacked)[0][1], residual(torch, *(x[1] for x in stacked))[0])


def test_pytorch_learns_of_a_write():
    torch = pytest.importorskip("torch")
    a, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    plan = to.plan(add_into, a, a.clone())
    for _ in range(3):
        loss = (a * weight).sum()
        plan(a, torch.ones(3))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_it_is_a_plan_like_any_other(library, rng):
    arrays = whole(rng, 3, 12, 12, 12, 12) + 4
    plan = agrees(library, residual, *arrays, tolerance=1e-13)
    given, line = list(map(library.put, arrays)), residual.__code__.co_firstlineno
    assert isinstance(plan, to.Plan) and "residual" in repr(plan) and "<table>" in plan._repr_html_()
    assert f"test_function_calls.py:{line + 2}" in plan.explain() and "as written" in plan.explain()
    assert 4 * 12**6 <= plan.flops < 5 * 12**6
    want = to_host(plan(*given)[0])
    equal(
        to_host(plan(*given, workspace=library.xp.zeros_like(library.put(np.zeros(plan.workspace_size, "uint8"))))[0]),
        want,
    )
    equal(to_host(plan.map([given, given])[1][0]), want)
    assert native.call_path is None or plan._runs[0].calls._latest.compiled_calls >= 3
    with ThreadPoolExecutor(3) as pool:
        for result, _ in pool.map(lambda _: plan(*given), range(9)):
            equal(to_host(result), want)
    assert not any(hasattr(plan, name) for name in ("path", "subscripts", "shape"))


def test_plot_shows_every_step(rng):
    figure = pytest.importorskip("matplotlib.figure")
    plan = to.plan(lambda *own: residual(np, *own), *whole(rng, 3, 4, 4, 4, 4), device="cpu")
    axes = plan.plot(figure.Figure().subplots())
    assert sum(len(own.get_offsets()) for own in axes.collections) == len(plan.steps)


def test_memory_limit(library, rng, without_cpu_fusion):
    def function(xp, a, b, c):
        return xp.einsum("ai,bi,abj->aj", a, b, c) * 2 + xp.einsum("abj,abk,ak->aj", c, c, a[:, :20]) + a[:, :20]

    arrays = whole(rng, 300, 30), whole(rng, 300, 30), whole(rng, 300, 300, 20)
    assert agrees(library, function, *arrays, memory_limit="200KB").workspace_size <= 200_000
    with pytest.raises(MemoryError, match="memory_limit"):
        agrees(library, lambda xp, a: xp.exp(a @ a.T) @ a, arrays[0], memory_limit=1000)


def test_verify_compares_results_and_writes_and_changes_nothing(library, rng):
    a, b = map(library.put, rng.standard_normal((2, 30, 30)).astype("float32"))
    before, runs = to_host(a), []

    def function(a, b, scale):
        a += scale * (b @ b)
        return {"total": (a * b).sum()}

    def wayward(a, b):
        runs.append(1)
        a += b * (1 + 1e-3 * len(runs))

    assert to.verify(function, a, b, scale=0.5, **library.options)
    assert not to.verify(wayward, a, b, **library.options)
    equal(to_host(a), before)


@needs_gpu
def test_capture_in_a_graph_and_a_named_stream(rng):
    torch = pytest.importorskip("torch")
    put, elsewhere = make_backend("torch-cuda").put, torch.ones(64, 64, device="cuda", dtype=torch.float64)

    def function(x, y, dt):
        x += dt * (y @ (elsewhere + y.T))
        return (x * y).sum()

    x, y = map(put, whole(rng, 2, 64, 64))
    plan, graph, expected = to.plan(function, x, y, 1.0), torch.cuda.CUDAGraph(), x.clone()
    plan(x, y, 0.0, stream=to.Stream())
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        total = plan(x, y, 2.0)
    del plan
    for _ in range(2):
        graph.replay()
        assert total == function(expected, y, 2.0) and torch.equal(x, expected)


@needs_gpu
def test_host_arrays_on_a_gpu(rng):
    a, b = whole(rng, 2, 40, 40)
    plan = to.plan(lambda a, t: (t * a @ (b + 1), a.sum()), a, 1.0, device="cuda")
    assert plan.device.startswith("cuda")
    equal(plan(a, 2.0)[0], 2 * a @ (b + 1))
    with pytest.raises(ValueError, match="must lie where the plan runs"):
        to.plan(add_into, a, b, device="cuda")
