"""Derivatives with respect to the data of block-sparse tensors, against PyTorch's of the dense einsum."""

import numpy as np
import pytest
from support.blocks import dense, draw, expected, numbers, operands_of

import tensorops as to

torch = pytest.importorskip("torch")
CUTS = dict.fromkeys("ijkl", (2, 0, 3, 1))


def learned(operand, device):
    if isinstance(operand, to.BlockTensor):
        return operand.with_data(learned(operand.data, device))
    return torch.tensor(operand.copy(), device=device, requires_grad=True)


def as_dense(tensor):
    return tensor.to_dense() if isinstance(tensor, to.BlockTensor) else tensor


def assert_same_derivatives(subscripts, operands, leaves, conj=()):
    ours = as_dense(to.contract(subscripts, *operands, conj=conj, alpha=2))
    arrays = [as_dense(own).to(ours.dtype) for own in operands]
    theirs = 2 * torch.einsum(subscripts, *(own.conj() if n in conj else own for n, own in enumerate(arrays)))
    weights, found = torch.randn_like(theirs), []
    for result in (ours, theirs):
        first = torch.autograd.grad(((result * weights).real ** 2).sum(), leaves, create_graph=True)
        found.append([result, *first, *torch.autograd.grad(sum((own.real**2).sum() for own in first), leaves)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("subscripts", ["ik,kj->ji", "ij,jk,kl->il", "ijk->kij", "iij,jk->k", "ij,ij->", "ijk,il->i"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_first_and_second_derivatives(subscripts, dtype, device, rng):
    operands = [learned(own, device) for own in operands_of(rng, subscripts, CUTS, dtype, fill=0.7)]
    assert_same_derivatives(subscripts, operands, [own.data for own in operands], conj=(0,))


def test_one_gradient_among_several_operands_and_through_a_plan(device, rng):
    a, b, c = (learned(own, device) for own in operands_of(rng, "ij,jk,kl->il", CUTS, "complex128", fill=0.7))
    operands = a.with_data(a.data.detach()), b, c.with_data(c.data.detach())
    assert_same_derivatives("ij,jk,kl->il", operands, [b.data], conj=(1, 2))
    plan = to.plan("ij,jk,kl->il", *operands)
    assert torch.autograd.gradcheck(lambda data: plan(operands[0], b.with_data(data), operands[2]).data, b.data)


def test_shared_offsets_lists_dense_operands_and_mixed_types(device, rng):
    data = learned(numbers(rng, (15,), "float64"), device)
    shared = to.BlockTensor(data, [[3, 3]] * 2, [[0, 1], [1, 0]], offsets=[4, 1])
    blocks = [learned(numbers(rng, (3, 2), "complex128"), device) for _ in range(2)]
    scale = learned(numbers(rng, (1, 2), "float64"), device)
    operands = shared, to.BlockTensor(blocks, [[3, 3], [2]], [[1, 0], [0, 0]]), scale
    assert_same_derivatives("ij,jk,ik->ik", operands, [data, *blocks, scale])


def test_function_transforms_and_compiled_functions(rng):
    a = draw(rng, [[2, 3]] * 2, fill=1, modulus=2)
    data, matrix = torch.tensor(a.data), dense(a)

    def energy(data):
        return to.contract("ij,ji->", a.with_data(data), a.with_data(data))

    np.testing.assert_array_equal(dense(a.with_data(torch.func.grad(energy)(data))), 2 * matrix.T)
    assert torch.func.jvp(energy, (data,), (data,))[1] == 2 * expected("ij,ji->", (a, a))
    torch.testing.assert_close(torch.func.hessian(energy)(data) @ data, torch.func.grad(energy)(data))
    assert torch.compile(energy, backend="eager")(data) == expected("ij,ji->", (a, a))


def test_alpha_has_a_gradient_and_must_be_a_scalar_that_fits(rng):
    a, alpha = learned(draw(rng, [[2, 3]] * 2, fill=1), "cpu"), torch.tensor(3.0, requires_grad=True)
    to.contract("ij->", a, alpha=alpha).backward()
    assert alpha.grad == a.data.sum() and (a.data.grad == 3).all()
    for wrong in (1j, torch.ones(25), "2"):
        with pytest.raises(TypeError, match="alpha"):
            to.contract("ij->ji", a, alpha=wrong)


def test_a_gradient_cannot_pass_through_out(rng):
    a = learned(draw(rng, [[2, 3]] * 2, fill=1), "cpu")
    with pytest.raises(to.TensorOpsError, match="requires a gradient"):
        to.contract("ij->ji", a, out=a.with_data(torch.zeros(25, dtype=torch.float64)))
