"""A recorded program holds our operator alone, which must then carry every derivative itself."""

import pytest

import tensorops as to

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
pytestmark = pytest.mark.filterwarnings("ignore")


class Cubic(torch.nn.Module):
    def __init__(self, einsum):
        super().__init__()
        self.einsum = einsum

    def forward(self, x):
        return self.einsum("ij,kj,k->i", x, x, x[:, 0])


def made_fx(module, x):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(module)(x)


RECORDERS = {
    "export": lambda module, x: torch.export.export(module, (x,), strict=False).module(),
    "decomposed": lambda module, x: torch.export.export(module, (x,), strict=False).run_decompositions({}).module(),
    "make_fx": made_fx,
}
if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has no TorchScript.
    RECORDERS["jit"] = torch.jit.trace


def dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.detach() + 1))).tangent


def gradient_of_tangent(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(dual_tangent(function, x).sum(), x)[0]


DERIVATIVES = {
    "dual tensors": dual_tangent,
    "dual tensors without gradients": torch.no_grad()(dual_tangent),
    "reverse over forward": gradient_of_tangent,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x + 1,))[1],
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "forward twice": lambda f, x: torch.func.jacfwd(torch.func.jacfwd(f))(x),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, 2 * x])),
    "linearize": lambda f, x: torch.func.linearize(f, x)[1](x + 1),
}


@pytest.mark.parametrize("recorder", RECORDERS)
def test_every_derivative_of_a_recorded_program(recorder, device):
    x = torch.tensor([[1.0, 2, -1], [3, 0, 2]], dtype=torch.float64, device=device)
    recorded = RECORDERS[recorder](Cubic(to.einsum), x)
    assert "tensorops" in recorded.code
    for name, derivative in DERIVATIVES.items():
        assert torch.equal(derivative(recorded, x), derivative(Cubic(torch.einsum), x)), name


def test_a_tangent_through_another_semiring():
    x = torch.tensor([[1.0, 2, -1], [3, 0, 5]])
    recorded = made_fx(lambda y: to.contract("ij,kj->ik", y, y, semiring="max-plus"), x)
    for name in ("dual tensors", "jvp"):
        assert torch.equal(DERIVATIVES[name](recorded, x), DERIVATIVES[name](lambda y: (y[:, None] + y).amax(2), x))


def test_the_operator_keeps_its_schema_and_both_pass_torchs_checks():
    import tensorops.autograd  # noqa: F401

    operator, x = torch.ops.tensorops.contract.default, torch.ones(2, 3, requires_grad=True)
    assert str(operator._schema) == "tensorops::contract(str step, Tensor[] tensors) -> Tensor"
    step_operator = torch.ops.tensorops.contract_step.default
    graph = made_fx(lambda y: to.contract("ij,kj->ik", y, y), x).graph
    (text,) = (node.args[0] for node in graph.nodes if node.target is step_operator)
    for checked in (operator, step_operator):
        assert set(torch.library.opcheck(checked, (text, [x, x.detach() + 1])).values()) == {"SUCCESS"}
