"""PyTorch differentiates, transforms and compiles contractions with indices."""

import pytest
from support.backends import needs_gpu
from support.indexed import make_indexed, random_indexed
from support.scale import scaled

import tensorops as to

torch = pytest.importorskip("torch")
EDGES = "e,s[e]u->t[e]u"


def graph(device, edges=30, nodes=6, dtype=torch.float64):
    weights, x = (torch.randn(*shape, dtype=dtype, device=device).requires_grad_() for shape in ([edges], [nodes, 4]))
    return weights, x, *torch.randint(nodes, (2, edges), device=device)


def ours(weights, x, s, t):
    return to.contract(EDGES, weights, x, indices={"s": s, "t": t}, sizes={"t": x.shape[0]})


def theirs(weights, x, s, t):
    return torch.zeros_like(x).index_add(0, t, weights[:, None] * x[s])


def with_gradients(function, *arguments):
    result = function(*arguments)
    return result, torch.autograd.grad(result.square().sum(), arguments[:2])


def test_derivatives_of_random_expressions(device, rng):
    cases = [make_indexed(rng, "p,S[e]I[p]u,eJ[p]->T[e]K[p]u", dict.fromkeys("peuSTIJK", 3), "float64")]
    cases += [random_indexed(rng, dtype, (0, 1, 2, 2, 3), 200) for dtype in ["float64", "complex128"] * scaled(4, 60)]
    for case in cases:
        # NumPy gives an empty array strides of 0, which gradcheck refuses.
        operands = [torch.tensor(x.flatten(), device=device).view(x.shape).requires_grad_() for x in case.operands]
        case.options.pop("beta", None)

        def function(*given, case=case):
            return to.contract(case.subscripts, *given, **case.options)

        assert torch.autograd.gradcheck(function, operands, fast_mode=True, check_forward_ad=True), case
        assert torch.autograd.gradgradcheck(function, operands, fast_mode=True), case


def test_a_third_derivative_and_a_broadcast_operand(device):
    weights, x, s, t = graph(device)
    found = []
    for function in (ours, theirs):
        value = function(weights[:1], x, s, t).pow(4).sum()
        for _ in range(3):
            value = sum(own.square().sum() for own in torch.autograd.grad(value, (weights, x), create_graph=True)).log()
        found.append(value)
    torch.testing.assert_close(*found)


def test_transforms_batch_operands_and_indices(device):
    weights, x, s, t = graph(device)
    many = torch.randint(6, (3, 30), device=device)
    transformed = (
        lambda f: torch.func.hessian(lambda x: f(weights, x, s, t).pow(3).sum())(x),
        lambda f: torch.vmap(f, (None, None, 0, None))(weights, x, many, t),
        lambda f: torch.vmap(f, (1, None, None, 0))(weights[:, None].expand(30, 3), x, s, many),
        lambda f: torch.autograd.functional.jacobian(lambda x: f(weights, x, s, t), x, vectorize=True),
    )
    for run in transformed:
        torch.testing.assert_close(run(ours), run(theirs))


def test_autocast_narrows_a_product(device):
    weights, x, s, t = graph(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result, gradients = with_gradients(ours, weights, x, to.Index(s, 6), t)
        assert to.contract("s[e]u->eu", x, indices={"s": s}).dtype == torch.float32
    assert result.dtype == torch.bfloat16 and gradients[1].dtype == torch.float32
    torch.testing.assert_close(result.float(), theirs(weights, x, s, t), atol=0.1, rtol=0.03)


@pytest.mark.parametrize("form", ["plain", "Index", "Index made inside"])
def test_a_compiled_program_has_no_break_and_takes_new_edges(form, device):
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    def inside(weights, x, s, t):
        return ours(weights, x, to.Index(s, x.shape[0]), to.Index(t, x.shape[0]))

    torch.compiler.reset()
    compiled = torch.compile(inside if "inside" in form else ours, backend=backend, fullgraph=True, dynamic=True)
    for edges, nodes in ((30, 6), (41, 7), (23, 9)):
        weights, x, s, t = graph(device, edges, nodes)
        given = [to.Index(own, nodes) if form == "Index" else own for own in (s, t)]
        expected = with_gradients(theirs, weights, x, s, t)
        torch.testing.assert_close(with_gradients(compiled, weights, x, *given), expected)
    assert len(graphs) == 1
    if form != "Index":
        with pytest.raises(IndexError, match="index 's' has position"):
            compiled(weights, x, s + 9, t)


def test_a_traced_program_holds_standard_operators_and_shows_a_bad_position_as_nan():
    weights, x, s, t = graph("cpu")
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, weights, x, s, t: ours(weights, x, s, t)})()
    program = torch.export.export(module, (weights, x, s, t))
    assert "tensorops" not in str(program.graph)
    torch.testing.assert_close(program.module()(weights, x, s, t), theirs(weights, x, s, t))
    assert program.module()(weights, x, s - 1 - s.min(), t).isnan().all()


def test_a_plan_is_differentiable_and_out_is_refused(device):
    weights, x, s, t = graph(device)
    plan = to.plan(EDGES, weights, x, indices={"s": s, "t": t}, sizes={"t": 6})
    torch.testing.assert_close(with_gradients(plan, weights, x), with_gradients(theirs, weights, x, s, t))
    compiled = torch.compile(lambda *given: plan(*given) + 0, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(weights, x), theirs(weights, x, s, t))
    with pytest.raises(TypeError, match="index 's' is float64"):
        plan(weights, x, indices={"s": weights})
    with pytest.raises(TypeError, match="requires a gradient"):
        plan(weights, x, out=torch.zeros_like(x).detach())


@needs_gpu
def test_a_graph_takes_an_index_and_keeps_it_alive():
    weights, x, s, t = graph("cuda", 9000, 50)
    indices, stream, captured = [to.Index(s, 50), to.Index(t, 50)], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(ours, weights, x, *indices)
    with torch.cuda.graph(captured, stream=stream):
        found = with_gradients(ours, weights, x, *indices)
        with pytest.raises(ValueError, match="index 's' cannot be prepared during a graph capture"):
            ours(weights, x, s, t)
    del indices
    with torch.no_grad():
        x.normal_()
    fillers = [torch.full((9000,), -1, dtype=torch.int32, device="cuda") for _ in range(8)]
    captured.replay()
    torch.testing.assert_close(found, with_gradients(theirs, weights, x, s, t))
    assert all(filler.eq(-1).all() for filler in fillers)


@needs_gpu
def test_a_call_with_an_index_does_not_wait_for_the_gpu():
    weights, x, s, t = graph("cuda", 9000, 50)
    with_gradients(ours, weights, x, to.Index(s, 50), to.Index(t, 50))
    indices = to.Index(s, 50), to.Index(t, 50)
    torch.cuda._sleep(10**9)
    found = with_gradients(ours, weights, x, *indices)
    assert not torch.cuda.current_stream().query()
    torch.testing.assert_close(found, with_gradients(theirs, weights, x, s, t))


@needs_gpu
def test_a_named_stream_and_scalars_on_the_gpu():
    weights, x, s, t = (own.detach() for own in graph("cuda", 9000, 50))
    stream, out, two = torch.cuda.Stream(), torch.ones_like(x), torch.tensor(2.0, device="cuda")
    to.contract(EDGES, weights, x, indices={"s": s, "t": to.Index(t, 50)}, out=out, alpha=two, beta=1, stream=stream)
    stream.synchronize()
    torch.testing.assert_close(out, 1 + 2 * theirs(weights, x, s, t))


def test_the_profile_has_a_row_for_a_call_a_plan_and_each_gradient(device):
    weights, x, s, t = graph(device)
    plan = to.plan("s[e]u->eu", x, indices={"s": s})
    with to.profile() as report, torch.device(device):
        with_gradients(ours, weights, x, s, t)
        plan(x)
    assert {row.subscripts for row in report.rows} == {EDGES, "s[e]u->eu", "t[e]u,s[e]u->e", "t[e]u,e->s[e]u"}
    assert all(row.calls == 1 and __file__ in row.where and row.ran_on in ("cpu", "kernels") for row in report.rows)
