"""Marginals and best assignments, against enumeration."""

import functools
import itertools

import numpy as np
import pytest
from support.problems import random_expression, random_network

import tensorops as to

torch = pytest.importorskip("torch")

BEST = ["max-plus", "min-plus", "max-product"]
every_semiring = pytest.mark.parametrize("semiring", [*BEST, "log-sum-exp"])


def all_terms(subscripts, tensors, semiring):
    """With the result's axes, and one more for the assignments of the other modes."""
    inputs, output = subscripts.split("->")
    modes = output + "".join(sorted(set(inputs) - set(output + ",")))
    spread = []
    for term, tensor in zip(inputs.split(","), tensors):
        diagonal = torch.einsum(f"{term}->{''.join(mode for mode in modes if mode in term)}", tensor)
        spread.append(diagonal[tuple(slice(None) if mode in term else None for mode in modes)])
    terms = functools.reduce(torch.mul if semiring == "max-product" else torch.add, spread)
    return terms.reshape(*terms.shape[: len(output)], -1)


def enumerated(subscripts, tensors, semiring):
    total = {"log-sum-exp": torch.logsumexp, "min-plus": torch.amin}.get(semiring, torch.amax)
    return total(all_terms(subscripts, tensors, semiring), -1)


def draw(subscripts, extents, device, values):
    shapes = ([extents[mode] for mode in term] for term in subscripts.split("->")[0].split(","))
    return [torch.tensor(np.array(values(shape), float), device=device, requires_grad=True) for shape in shapes]


@every_semiring
def test_random_expressions_have_the_gradients_of_enumeration(semiring, device, rng):
    for number in range(24 if device == "cpu" else 8):
        subscripts, extents = random_expression(rng, sizes=(1, 2, 3, 4, 5))
        tensors = draw(subscripts, extents, device, lambda shape: rng.uniform(0.1, 5, shape))
        if number % 4 == 0 and len(set(term := subscripts.split("->")[0].split(",")[0])) == len(term) > 0:
            tensors[0] = tensors[0].detach()[:1].requires_grad_()  # It broadcasts.
        function = functools.partial(to.contract, subscripts, semiring=semiring)
        function = to.plan(subscripts, *tensors, semiring=semiring) if number % 3 == 0 else function
        ours, theirs = function(*tensors), enumerated(subscripts, tensors, semiring)
        weights = torch.tensor(np.array(rng.integers(-2, 3, ours.shape), float), device=device)
        got, want = (torch.autograd.grad(result, tensors, weights) for result in (ours, theirs))
        torch.testing.assert_close((ours, got), (theirs, want), msg=subscripts)


@every_semiring
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "iik,k,jk->j"])
def test_forward_mode_and_second_derivatives(semiring, subscripts, device, rng):
    tensors = draw(subscripts, {"i": 2, "j": 3, "k": 4}, device, lambda shape: rng.uniform(0.1, 3, shape))
    function = functools.partial(to.contract, subscripts, semiring=semiring)
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    # Weights of 0 have no logarithm, and are skipped in the search for the best terms.
    weights = torch.ones_like(function(*tensors)).index_fill(0, torch.tensor(0, device=device), 0).requires_grad_()
    assert torch.autograd.gradgradcheck(function, tensors, weights, check_fwd_over_rev=True, fast_mode=True)


@every_semiring
def test_transforms_and_the_compiler(semiring, device, rng):
    subscripts, extents = "nik,kj,j->i", {"n": 2, "i": 3, "j": 4, "k": 5}
    tensors = draw(subscripts, extents, device, lambda shape: rng.uniform(0.1, 3, shape))

    def compiled(function):
        result = torch.compile(function, backend="aot_eager", fullgraph=True)(*tensors)
        return torch.autograd.grad(result.sum(), tensors)

    for transform in (
        lambda f: torch.func.jacrev(f, (0, 1))(*tensors),
        lambda f: torch.func.hessian(f, 1)(*tensors),
        lambda f: torch.vmap(torch.func.grad(lambda a: f(a[None], *tensors[1:]).sum()))(tensors[0]),
        compiled,
    ):
        got = transform(lambda a, b, c: to.contract("nik,kj,j->i", a, b, c, semiring=semiring))
        torch.testing.assert_close(got, transform(lambda a, b, c: enumerated("nik,kj,j->i", [a, b, c], semiring)))


@pytest.mark.parametrize("semiring", BEST)
@pytest.mark.parametrize("options", [{}, {"memory_limit": 3000}, {"dtype": "float16", "casting": "unsafe"}])
def test_ties_mark_one_best_assignment(semiring, options, device, rng):
    for count in (2, 5, 8):
        subscripts, extents = random_network(rng, count, (2, 3, 4), open_modes=0)
        tensors = draw(subscripts, extents, device, lambda shape: rng.integers(1, 3, shape))
        result = to.contract(subscripts, *tensors, semiring=semiring, **options)
        assignment, chosen = {}, []
        for term, tensor, marks in zip(subscripts[:-2].split(","), tensors, torch.autograd.grad(result, tensors)):
            (place,) = map(tuple, marks.nonzero().tolist())
            assert all(assignment.setdefault(mode, value) == value for mode, value in zip(term, place))
            chosen.append(tensor[place].item())
            assert marks[place] == (result / chosen[-1] if semiring == "max-product" else 1)
        best = to.contract(subscripts, *(x.numpy(force=True) for x in tensors), semiring=semiring, device="cpu")
        assert (np.prod if semiring == "max-product" else np.sum)(chosen) == result == best


@pytest.mark.parametrize("options", [{}, {"memory_limit": 6000}])
def test_marginals_far_beyond_the_range_of_floats(options, device, rng):
    pairs = [a + b for a, b in itertools.combinations("abcdef", 2)]
    subscripts = ",".join(pairs) + "->"
    tensors = draw(subscripts, dict.fromkeys("abcdef", 4), device, lambda shape: 800 + rng.normal(0, 3, shape))
    with torch.no_grad():
        tensors[0][1] = tensors[3][:, 2] = -np.inf
    got = torch.autograd.grad(to.contract(subscripts, *tensors, semiring="log-sum-exp", **options), tensors)
    want = torch.autograd.grad(enumerated(subscripts, tensors, "log-sum-exp"), tensors)
    torch.testing.assert_close(got, want, rtol=1e-9, atol=0)


@every_semiring
def test_an_impossible_or_empty_sum_has_a_finite_gradient(semiring, device):
    zero = {"min-plus": np.inf, "max-product": 0}.get(semiring, -np.inf)
    a = torch.tensor([[zero, zero], [1.0, zero]], device=device, requires_grad=True)
    (marks,) = torch.autograd.grad(to.contract("ik,k->i", a, a.new_ones(2), semiring=semiring).sum(), a)
    assert marks.isfinite().all() and marks[1].tolist() == [1, 0]
    assert not torch.autograd.grad(to.contract("ik,j->i", a, a.new_ones(0), semiring=semiring).sum(), a)[0].any()


def test_a_large_step_is_searched_in_parts(device, rng):
    a, b = draw("ik,kj->ij", {"i": 130, "j": 140, "k": 150}, device, rng.standard_normal)
    ours, theirs = to.contract("ik,kj->ij", a, b, semiring="max-plus"), enumerated("ik,kj->ij", [a, b], "max-plus")
    weights = (theirs.detach() > 3.5).double()
    torch.testing.assert_close(*(torch.autograd.grad(result, (a, b), weights) for result in (ours, theirs)))


@pytest.mark.parametrize("semiring", ["max-plus", "min-plus", "log-sum-exp"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"memory_limit": 8000}])
def test_16_bit_gradients_of_a_chain_with_large_partial_sums(semiring, dtype, options, device, rng):
    scores = torch.tensor(rng.normal(0, 2, (9, 3, 3)), device=device)
    scores[0] = -3000
    factors = [x.to(dtype).requires_grad_() for x in scores]
    subscripts = ",".join(map("".join, itertools.pairwise("abcdefghij"))) + "->"
    result = to.contract(subscripts, *factors, semiring=semiring, optimize=False, **options)
    exact = [x.detach().double().requires_grad_() for x in factors]
    want = enumerated(subscripts, exact, semiring)
    got = torch.stack(torch.autograd.grad(result, factors))
    assert result.dtype == got.dtype == dtype and result == want.to(dtype)
    if semiring == "log-sum-exp":
        torch.testing.assert_close(got.double(), torch.stack(torch.autograd.grad(want, exact)), rtol=0, atol=5e-3)
    else:
        assert (got.double() * torch.stack(exact)).sum().item() == pytest.approx(want.item(), abs=1e-3)
