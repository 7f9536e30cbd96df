"""A call means the same whether or not PyTorch watches it."""

import sys

import pytest

import tensorops as to

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad


def under_autocast(function, x):
    with torch.autocast(x.device.type, torch.float16):
        return function(x.float())


def as_a_dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).primal


WAYS = {
    "plain": lambda f, x: f(x),
    "gradient": lambda f, x: f(x.clone().requires_grad_()),
    "dual": as_a_dual,
    "vmap": lambda f, x: torch.vmap(f)(x[None])[0],
    "autocast": under_autocast,
    "compile": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("value", "alpha"), [(32.0, 2.0**-7), (2.0**-17, 2.0**20)], ids=["overflow", "underflow"])
def test_alpha_is_applied_before_a_float16_sum_is_rounded(way, value, alpha, device):
    x = torch.full((2, 128), value, dtype=torch.float16, device=device)
    plan, tensor = to.plan("id,jd->ij", x, x), torch.tensor(alpha)
    torch.compiler.reset()
    for function in (
        lambda q: to.contract("id,jd->ij", q, q, alpha=alpha),
        lambda q: to.contract("id,jd->ij", q, q, alpha=tensor),
        lambda q: plan(q, q, alpha=alpha),
        lambda q: to.blas.gemm(q, q, trans_b="T", alpha=alpha),
    ):
        got = WAYS[way](function, x)
        assert got.dtype == torch.float16 and (got == 128 * value**2 * alpha).all()


@pytest.mark.parametrize("kink", ["abs", "sgn", "relu"])
@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,jk,kl->il", "ij->ji", "ii,ij->j"])
def test_autograds_zero_tensors_count_as_zeros(kink, subscripts, device):
    """The derivative of sgn is a tensor of zeros that has no memory."""
    w = torch.tensor([[1.0, -2, 3], [2, 1, -1], [-3, 1, 2]], device=device, requires_grad=True)

    def derivatives(einsum):
        def function(x):
            return getattr(einsum(subscripts, *[x] * (subscripts.count(",") + 1)), kink)().sum() + x.pow(3).sum()

        (first,) = torch.autograd.grad(function(w), w, create_graph=True)
        return first, torch.autograd.grad(first.sum(), w)[0], torch.func.hessian(function)(w)

    torch.testing.assert_close(derivatives(to.einsum), derivatives(torch.einsum), rtol=0, atol=0)


def test_torch_compile_never_walks_through_the_loaded_modules(spy):
    """That fails if another thread, such as our background's, imports something meanwhile."""
    from torch._dynamo.variables.builder import VariableBuilder

    from tensorops.torch import einsum

    x = torch.ones(4, 4)
    plan, folded, seen = to.plan("ij,jk", x, x), to.plan("ij,jk", x, x, constants=[1]), spy(VariableBuilder, "_wrap")

    def everything(y):
        y = to.contract("ij,jk", to.einsum("ij,jk", y, y), to.tensordot(y, y, 1)) + to.matmul(y, to.transpose(y))
        y = to.contract("(a b) c -> (b a) c", y, sizes={"a": 2}) + to.blas.gemm(y, y)
        return plan(y, y) + folded(y) + einsum("ij,jk", y, y)

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(everything, backend="eager", fullgraph=True)(x), everything(x))
    assert seen and not any(value is sys.modules for _, value in seen)
