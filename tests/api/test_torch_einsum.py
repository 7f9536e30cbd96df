"""tensorops.torch.einsum against torch.einsum itself."""

import pickle

import pytest
from support.backends import needs_gpu
from support.problems import random_expression

import tensorops as to

torch = pytest.importorskip("torch")
pytest.importorskip("torch.utils.flop_counter")

from tensorops.api.torch import compiling  # noqa: E402
from tensorops.torch import einsum  # noqa: E402

pytestmark = pytest.mark.usefixtures("no_call_is_small")


def our_calls():
    return sum(to.cache_info()[:2])


def outcome(function, *arguments):
    """The result and its gradients, or the error."""
    try:
        result = function(*arguments)
    except Exception as error:
        return type(error), str(error)
    flat = [x for argument in arguments for x in (argument if isinstance(argument, list) else [argument])]
    wanted = [x for x in flat if isinstance(x, torch.Tensor) and x.requires_grad]
    weights = (torch.arange(result.numel(), device=result.device) % 3).reshape(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, wanted, weights) if wanted else ()


def agree(*arguments, tolerance=None):
    ours, theirs = outcome(einsum, *arguments), outcome(torch.einsum, *arguments)
    if isinstance(theirs[0], type):
        assert ours == theirs
    else:
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def whole(shape, dtype, device):
    values = torch.randint(-2, 3, tuple(shape), device=device).to(dtype)
    return values.requires_grad_(values.is_floating_point() or values.is_complex())


def test_random_equations_types_and_mistakes(device, rng):
    torch.manual_seed(0)
    types, before = [torch.float32] * 4 + [torch.float64, torch.complex64, torch.uint8, torch.bool], our_calls()
    for _ in range(400):
        equation, extents = random_expression(rng, sizes=(1, 2, 3, 3, 4, 4, 0) if rng.random() < 0.1 else (1, 2, 3, 4))
        shapes = [[extents[mode] for mode in term] for term in equation.split("->")[0].split(",")]
        dtype = rng.choice(types)
        # Some of these changes give another meaning, and some a mistake.
        for old, new in (("a", "..."), ("b", "B"), (",", " , "), ("->", ""), ("c", "?")):
            equation = equation.replace(old, new, int(rng.choice([0, 0, 0, 0, 0, 1, 9])))
        equation = equation.split("->")[0] if rng.random() < 0.2 else equation
        shapes = [[1 if rng.random() < 0.05 else n + (rng.random() < 0.01) for n in shape] for shape in shapes]
        operands = [whole(shape, rng.choice(types) if rng.random() < 0.05 else dtype, device) for shape in shapes]
        for _ in range(2):  # The second call is a known one.
            agree(equation, *([operands] if rng.random() < 0.2 else operands))
    assert our_calls() > before + 200


def test_the_samples_of_pytorchs_own_tests(device):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "einsum")
    for dtype in info.supported_dtypes(device):
        for sample in info.sample_inputs(device, dtype, requires_grad=dtype.is_floating_point or dtype.is_complex):
            agree(
                *sample.args,
                list(sample.input),
                tolerance=0.3 if dtype.itemsize == 2 and dtype.is_floating_point else 1e-3,
            )


def test_the_sublist_form_and_an_omitted_ellipsis(device):
    a, b, before = whole((2, 5, 3), torch.float32, device), whole((5, 3), torch.float32, device), our_calls()
    for arguments in ((a, [..., 30], b, [..., 30]), (a, [..., 1], b, [..., 2], [2, 1]), ("...i,...j->ij", a, b)):
        agree(*arguments)
    assert our_calls() >= before + 9
    agree(a, [..., 52], b, [..., 1])
    agree("ij,jk")


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,jk->ijk", "ij,jk,kj->i"])
def test_autocast(equation, device):
    operands = [whole((4, 4), torch.float32, device) for _ in equation.split(",")]
    for types in ([torch.float32] * 3, [torch.bfloat16, torch.float32, torch.float16], [torch.float64] * 3) * 2:
        with torch.autocast(device, torch.bfloat16):
            agree(
                equation, *(x.detach().to(dtype).requires_grad_() for x, dtype in zip(operands, types)), tolerance=0.05
            )


@needs_gpu
def test_the_setting_for_tf32_is_followed(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    a = torch.randn(1024, 1024, device="cuda")
    for setting in ("highest", "high") * 3:
        torch.set_float32_matmul_precision(setting)
        error = (einsum("ij,jk->ik", a, a) - a.double() @ a.double()).abs().max()
        assert (error > 3e-3) == (setting == "high")


def test_what_we_cannot_run_goes_to_pytorch():
    class Tagged(torch.Tensor):
        pass

    a = torch.randn(3, 3)
    for _ in range(3):
        einsum("ij,jk->ik", a, a)
    before = our_calls()
    assert type(einsum("ij,jk->ik", a.as_subclass(Tagged), a)) is Tagged
    assert einsum("ij,jk->ik", a.to("meta"), a.to("meta")).is_meta
    assert "einsum" in torch.fx.symbolic_trace(lambda x: einsum("ij,jk->ik", x, x)).code
    torch.testing.assert_close(torch.func.functionalize(einsum)("ij,jk->ik", a, a), a @ a)
    agree("ij,jk->ik", a.to_sparse(), a)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        einsum("ij,jk->ik", a, a)
    assert counter.get_total_flops() == 54 and our_calls() == before
    with torch.device("cpu"):  # A default device intercepts every function, and is no reason to stand aside.
        einsum("ij,jk->ik", a, a)
    assert our_calls() == before + 1


@pytest.mark.parametrize("earlier", [(9, 10, 10, 10), (10, 10, 10, 9)])
def test_a_checkpoint_of_contract_outlives_the_cache(earlier, rng):
    from torch.utils.checkpoint import checkpoint

    def chain(*extents):
        return [torch.tensor(rng.normal(size=shape), requires_grad=True) for shape in zip(extents, extents[1:])]

    def loss(*operands):
        return to.contract("ij,jk,kl", *operands).sin().sum()

    to.cache_clear()
    loss(*chain(*earlier))  # Its path serves all extents that are near.
    a, b, c = operands = chain(10, 10, 10, 10)
    loss(*operands)
    checkpointed = checkpoint(loss, *operands, use_reentrant=False)
    to.cache_clear()
    torch.testing.assert_close(*(torch.autograd.grad(y, operands) for y in (checkpointed, (a @ b @ c).sin().sum())))


def test_an_operand_from_inference_mode_can_be_saved(device):
    with torch.inference_mode():
        keys = whole((2, 5, 4), torch.float32, device).detach().clone()
    queries = whole((2, 3, 4), torch.float32, device)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(einsum("bqd,bkd->bqk", queries, keys).sum(), queries)
        torch.testing.assert_close(gradient, keys.sum(1, keepdim=True).expand(2, 3, 4))


def test_compiled_autograd_makes_one_graph_of_the_backward_pass():
    x, w, v = (whole(shape, torch.float64, "cpu") for shape in ((2, 3, 4), (4, 5), (5, 3)))
    expected = torch.autograd.grad(torch.einsum("bld,dk,kl->bk", x, w, v).square().sum(), (x, w, v))
    loss = einsum("bld,dk,kl->bk", x, w, v).square().sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close((x.grad, w.grad, v.grad), expected)


def test_the_drop_in_is_a_function_like_any_other():
    assert pickle.loads(pickle.dumps(einsum))("i,i", torch.ones(3), torch.ones(3)) == 3
    assert einsum.__name__ == "einsum" and "torch.einsum" in einsum.__doc__
    graphs, x = [], torch.ones(2, 3)
    torch.compiler.reset()
    compiled = torch.compile(einsum, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert compiled("ij,ij->", x, x) == 6 and len(graphs) == 1


@pytest.mark.parametrize("function", [einsum, to.einsum])
@pytest.mark.parametrize("equation", ["ij,jk->ik", "ii,jk,ki->j", "ij,kl->ik"])
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorised_jacobian(function, equation, strategy):
    operands = tuple(torch.randn(3, 3, dtype=torch.float64) for _ in equation.split(","))
    ours = torch.autograd.functional.jacobian(
        lambda *x: function(equation, *x), operands, vectorize=True, strategy=strategy
    )
    torch.testing.assert_close(
        ours, torch.autograd.functional.jacobian(lambda *x: torch.einsum(equation, *x), operands)
    )


def test_compiling_needs_one_graph_for_all_sizes(device, monkeypatch):
    monkeypatch.setattr(compiling, "_GPUS", (device,))
    graphs = []

    def block(x, y, z):
        return einsum("bij,bjk,kl->bli", x.sin(), y, z).relu() + einsum("bij,bjk->bki", x, y)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(block, backend=backend, dynamic=True, fullgraph=True)
    for count in (2000, 3000, 7):
        operands = [torch.randn(s, device=device, requires_grad=True) for s in ((count, 3, 4), (count, 4, 5), (5, 5))]
        torch.testing.assert_close(outcome(compiled, *operands), outcome(block, *operands), atol=1e-2, rtol=1e-3)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("function", "first"),
    [
        (lambda x, y, z: einsum("jj,jk,kl", x, y, z), lambda j: (j, j)),
        (lambda x, y, z: einsum("ij,jk,kl", x, y, z), lambda j: (2, 1)),
        (lambda x, y, z: torch.vmap(lambda row: einsum("j,jk,kl", row, y, z))(x), lambda j: (2, j)),
    ],
    ids=["diagonal", "broadcast", "vmap"],
)
def test_what_is_left_to_pytorch_needs_one_graph_too(function, first, rng):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(function, backend=lambda g, _: graphs.append(g) or g, dynamic=True, fullgraph=True)
    for j, k, n in ((3, 4, 5), (8, 7, 6)):
        operands = [torch.tensor(rng.normal(size=shape)) for shape in (first(j), (j, k), (k, n))]
        torch.testing.assert_close(compiled(*operands), function(*operands))
    assert len(graphs) == 1


def test_compiling_keeps_an_operator_where_pytorch_would_copy(device, monkeypatch, spy):
    monkeypatch.setattr(compiling, "_GPUS", (device,))
    monkeypatch.setattr(compiling, "_LEAST_COPIED_BYTES", 1)
    loops, a = spy(compiling, "_as_one_loop"), whole((6, 7, 8, 9), torch.float32, device)
    for equation, x, is_ours in (
        ("bihk,bjhk->bhij", a, True),
        ("bhik,bhjk->bhij", a, False),
        ("ikbh,jkbh->ijbh", a, True),
        ("bhik,bhjk->bhij", whole((6, 7, 8, 9), torch.complex64, device), True),
    ):
        torch.compiler.reset()
        compiled, before = torch.compile(lambda x, e=equation: einsum(e, x, x), backend="aot_eager"), our_calls()
        torch.testing.assert_close(outcome(compiled, x), outcome(lambda x, e=equation: torch.einsum(e, x, x), x))
        assert (our_calls() > before) == is_ours
    assert not loops
