"""Gradients, torch.compile, vmap and autocast."""

import subprocess
import sys

import numpy as np
import pytest
from support.problems import random_expression, random_network

import tensorops as to
from tensorops.calls import binding

torch = pytest.importorskip("torch")
function = pytest.importorskip("tensorops.api.autograd.function")


def tensors_for(rng, subscripts, extents, device, dtypes=("float64", "complex128"), broadcasts=0.0):
    tensors = []
    for term in subscripts.split("->")[0].split(","):
        own = {mode: 1 if rng.random() < broadcasts else extents[mode] for mode in sorted(set(term))}
        real, imaginary = rng.standard_normal((2, *(own[mode] for mode in term)))
        dtype = str(rng.choice(dtypes))
        values = np.asarray(real + 1j * imaginary if "complex" in dtype else real).astype(
            dtype, order=rng.choice(["C", "F"])
        )
        tensors.append(torch.from_numpy(values).to(device).requires_grad_())
    return tensors


@pytest.mark.parametrize("planned", [False, True])
def test_first_and_second_derivatives(planned, device, rng):
    for _ in range(30 if device == "cpu" else 8):
        subscripts, extents = random_expression(rng, sizes=(1, 2, 2, 3), modes=4)
        tensors = tensors_for(rng, subscripts, extents, device, broadcasts=0.2)
        tensors[0].requires_grad_(len(tensors) == 1 or rng.random() < 0.7)
        conj = [n for n in range(len(tensors)) if rng.random() < 0.3]

        def function(*operands, subscripts=subscripts, conj=conj):
            return to.contract(subscripts, *operands, conj=conj, alpha=2)

        function = to.plan(subscripts, *tensors, conj=conj) if planned else function
        arrays = [(t.conj() if n in conj else t).numpy(force=True) for n, t in enumerate(tensors)]
        np.testing.assert_allclose(function(*tensors).numpy(force=True), np.einsum(subscripts, *arrays) * (2 - planned))
        assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True), subscripts
        assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True), subscripts


@pytest.mark.parametrize("subscripts", ["iii->i", "iji->", "ijij,j->ji", "i,j,k,ijk->ijk", "i,j,ijk,kl->l", "ij,j->"])
def test_every_entry_of_the_derivatives(subscripts, device, rng):
    tensors = tensors_for(rng, subscripts, {"i": 3, "j": 4, "k": 2, "l": 2}, device)
    assert torch.autograd.gradcheck(lambda *operands: to.contract(subscripts, *operands), tensors)


def test_a_backward_pass_reuses_the_intermediates(rng, spy):
    subscripts, extents = "ab,bc,cd,de,ef,fg->ag", dict.fromkeys("abcdefg", 10)
    tensors, calls = tensors_for(rng, subscripts, extents, "cpu", ["float64"]), spy(binding.Binding, "run")
    to.contract(subscripts, *tensors).backward(torch.eye(10, dtype=torch.float64))
    assert [len(own.fitting.inputs) for own, *_ in calls] == [2] * 3 * 5


@pytest.mark.parametrize(("dtype", "options"), [("float16", {}), ("float32", {}), ("float64", {"memory_limit": 4000})])
def test_a_network_has_torchs_gradients(dtype, options, device, rng):
    subscripts, extents = random_network(rng, 8, (2, 3, 4))
    tensors = tensors_for(rng, subscripts, extents, device, [dtype])
    ours = to.contract(subscripts, *tensors, **options)
    theirs = torch.einsum(subscripts, *(tensor.double() for tensor in tensors))
    for got, want in zip(*(torch.autograd.grad(result.sum(), tensors) for result in (ours, theirs))):
        assert (
            got.dtype == want.dtype
            and (got - want).double().norm() <= 20 * torch.finfo(got.dtype).eps * want.double().norm()
        )


def test_alpha_other_arrays_and_fronts_are_differentiable(device):
    a, alpha = torch.ones(2, 3, device=device, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    to.contract("ij,j->", a, np.arange(3, dtype="float32"), alpha=alpha).backward()
    assert alpha.grad == 6 and a.grad.tolist() == [[0, 2, 4]] * 2
    held = to.plan("ij,j,j->", a, *[torch.full((3,), 3.0, device=device)] * 2, constants=(1, 2))
    for result, slope in (
        (held(a), 9),
        (to.tensordot(a, a), 2),
        (to.transpose(a).sum(), 1),
        (to.matmul(a, a.T).sum(), 4),
    ):
        assert (torch.autograd.grad(result, a)[0] == slope).all()


def test_a_gradient_is_never_dropped_silently():
    a, b = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    tensor = to.TensorDescriptor("ij", (2, 2), "float32")
    for call in (
        lambda: to.contract("ij->ji", a, out=b),
        lambda: to.contract("ij->ji", b, out=a),
        lambda: to.plan("ij,ij", a, b, constants=[0]),
        lambda: to.plan("ij", a).map([(a,)]),
        lambda: to.Operation.elementwise(tensor, tensor, out=tensor, op="max").plan()(a, b),
    ):
        with pytest.raises(TypeError, match="gradient"):
            call()
    with pytest.raises(ValueError, match=r"has shape \(2,\) but the plan is for \(2, 2\)"):
        to.plan("ij", a)(a[0])


def test_vmap_and_function_transforms(device, rng):
    a, b, c = tensors_for(rng, "inj,jk,kn->", {"i": 2, "j": 3, "k": 4, "n": 5}, device, ["float64"])
    frozen = b.detach()
    for transform in (
        lambda f: torch.vmap(f, (1, None, 1))(a, b, c),
        lambda f: torch.vmap(torch.func.grad(lambda *xs: f(*xs).sin().sum(), 1), (1, None, 1))(a, b, c),
        lambda f: torch.func.hessian(lambda x: f(x, b, c[:, 0]).square().sum())(a[:, 0]),
        lambda f: torch.func.jacfwd(torch.func.jacfwd(lambda x: f(x[:2, :3], x, x[0]).sin()))(b),
        lambda f: torch.func.grad(lambda x: (f(a[:, 0].detach(), frozen, frozen[0]) * x).sum())(a[:, 0, 0]),
        lambda f: torch.autograd.grad(torch.vmap(f, (1, None, 1))(a, b, c).square().sum(), b)[0],
    ):
        expected = transform(lambda *xs: torch.einsum("ij,jk,k->i", *xs))
        torch.testing.assert_close(transform(lambda *xs: to.contract("ij,jk,k->i", *xs)), expected)
        torch.testing.assert_close(transform(to.plan("ij,jk,k->i", a[:, 0], b, c[:, 0])), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_autocast(dtype, device):
    a, dtype = torch.ones(8, 8, device=device, requires_grad=True), getattr(torch, dtype)
    plan = to.plan("ij,jk,kl->il", a, a, a)
    for _ in range(4):
        plan(*[a.detach()] * 3)
    with torch.autocast(device, dtype):
        results = to.contract("ij,jk,kl->il", a, a, a), plan(a, a.to(dtype), a), plan(*[a.detach()] * 3)
        assert to.contract("ij,jk", a, a.double()).dtype == torch.float64
        assert to.contract("ij,jk", a, a, dtype="float32").dtype == to.contract("ij->", a).dtype == torch.float32
        assert to.plan("ij,jk", a, a, dtype="float64")(a, a).dtype == torch.float64
        assert isinstance(to.contract("i,i", np.ones(2), np.ones(2)), float)
    assert all(result.dtype == dtype and (result == 64).all() for result in results)
    (gradient,) = torch.autograd.grad(results[0].sum(), a)
    assert gradient.dtype == torch.float32 and (gradient == 3 * 64).all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_makes_one_graph(dynamic, device, rng):
    extents = {"n": 5, "i": 2, "j": 3, "k": 4}
    b = tensors_for(rng, "jk->", extents, device, ["float64"])[0]
    plan = to.plan("jk,lk->jl", b, b)

    def model(einsum, square, a, b):
        scores = einsum("...ij,jk,lk->...li", a.sin(), b, b) * 2
        return einsum(scores, [0, 1, 2], square(b, b), [1, 1], [2, 0]).cos()

    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=True, dynamic=dynamic, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for n in (5, 7):
        (a,) = tensors_for(rng, "nij->", extents | {"n": n}, device, ["float64"])
        for einsum in (to.contract, to.einsum):
            result, expected = compiled(einsum, plan, a, b), model(torch.einsum, lambda x, y: x @ y.T, a, b)
            torch.testing.assert_close(result, expected)
            torch.testing.assert_close(*(torch.autograd.grad(r.sum(), (a, b)) for r in (result, expected)))


@pytest.mark.filterwarnings("ignore")
def test_every_tracer_sees_the_contraction(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.tensor([1.0, 2.0], device=device)
    held = to.plan("i,i,i->", x, x, x * 0 + 1, constants=[2])

    for _ in range(4):
        held(x, x)

    class Square(torch.nn.Module):
        def forward(self, x):
            return held(x, x) + to.contract("i,i->", x, x)

    exported, other = torch.export.export(Square(), (x,), strict=False).module(), (x + 1).requires_grad_()
    compiled = torch.compile(Square(), fullgraph=True, backend="aot_eager")
    scripted = [torch.jit.trace(Square(), x)] if hasattr(torch.jit, "trace") else []  # PyTorch 2.16 has none.
    for traced in (*scripted, make_fx(Square())(x), exported, compiled):
        assert traced(x + 1) == 26 and torch.autograd.grad(traced(other), other)[0].tolist() == [8, 12]
    assert torch.func.linearize(Square(), x)[1](x) == 20
    assert torch.func.grad(lambda y: to.plan("i,i", y, y)(y, y))(x).tolist() == [2, 4]
    with pytest.raises(TypeError, match="can trace only"):
        make_fx(lambda y: to.contract("i->i", y, out=x))(x + 1)


@pytest.mark.filterwarnings("ignore")
def test_an_extent_that_depends_on_data_compiles(device):
    x = torch.tensor([1.0, 2.0], device=device)
    chosen = torch.compile(lambda y: to.contract("i,j->", y[y > 1], y), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # PyTorch 2.7 must be told.
        assert chosen(x) == 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_constants", [False, True])
def test_strict_export_of_a_plan(has_constants):
    if has_constants and torch.__version__ < "2.8":
        pytest.skip("PyTorch 2.7 cannot export a plan's constants strictly")
    x = torch.tensor([1.0, 2.0])
    plan = to.plan("i,i->", x, x, constants=[1] * has_constants)

    class Dot(torch.nn.Module):
        def forward(self, y):
            return plan(y) if has_constants else plan(y, y - 1)

    assert torch.export.export(Dot(), (x,), strict=True).module()(x + 1) == 8


def test_a_plan_keeps_its_results_layout_under_a_gradient():
    a, like = torch.ones(2, 3, 4), torch.empty(3, 2, 4).permute(1, 0, 2)
    plan = to.plan("ijk->ijk", a, out=like)
    assert plan(a).stride() == plan(a.requires_grad_()).stride() == like.stride()


def test_the_first_call_of_a_process_may_be_compiled_and_out_breaks_the_graph():
    script = """
import torch, tensorops as to
a, out = torch.ones(2, 2), torch.ones(2, 2)
model = lambda x: to.tensordot(to.transpose(x), to.contract("row col -> col row", x))
f = torch.compile(model, fullgraph=True, backend="eager")
g = torch.compile(lambda x: to.contract("ij->ji", x + 1, out=out, beta=1).sum(), backend="eager")
print(f(a).item(), g(a).item())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "4.0 12.0\n", run.stderr[-3000:]


def test_only_the_gradients_that_a_pass_wants_are_computed(spy):
    x, w = (torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    steps = spy(function, "_compute")
    for wanted, count in (([x], 2), ([w], 2), ([x, w], 3)):
        steps.clear()
        ours = torch.autograd.grad(to.einsum("ij,jk->ik", x.sin(), w.cos()).sum(), wanted)
        torch.testing.assert_close(ours, torch.autograd.grad((x.sin() @ w.cos()).sum(), wanted))
        assert len(steps) == count


def test_a_small_view_of_a_large_tensor_is_not_saved_as_a_view():
    big, w, saved = torch.randn(2**10, 2**11).round(), torch.randn(4, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = to.einsum("ij,jk->ik", big[:, :4], w)
    assert [t.untyped_storage().nbytes() for t in saved] == [2**14]
    torch.testing.assert_close(torch.autograd.grad(result.sum(), w)[0], big[:, :4].sum(0)[:, None].expand(4, 4))


def test_an_empty_sum_is_zero_beside_an_infinity():
    empty, infinite = torch.ones(0, requires_grad=True), torch.full((2,), torch.inf, requires_grad=True)
    result = to.einsum("b,a,f->a", empty, infinite, infinite)
    assert not result.any() and not torch.autograd.grad(result.sum(), infinite)[0].any()
