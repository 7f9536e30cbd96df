"""Functions that hold contractions with indices or blocks, and gathers."""

import pickle

import numpy as np
import pytest
from support.functions import ON_GPU, agrees, make_library, whole

import tensorops as to
from tensorops.arrays import to_host

equal = np.testing.assert_array_equal
ROWS = np.array([3, 0, 0, 4, 1, 3, 3])


def message_passing(xp, x, weights, columns):
    hidden = x @ x.T + 1
    messages = hidden[columns] * weights[:, None]
    total = to.contract("e,ek->r[e]k", weights, messages, indices={"r": to.Index(ROWS, 5)}, alpha=2)
    to.contract("c[e]k->r[e]k", hidden, indices={"r": ROWS, "c": columns}, out=total, beta=-1)
    x += total[:, :3]
    return total - hidden, hidden[:, [-1, 0, 0, 2]], messages[..., ROWS, :], hidden[ROWS, ROWS[::-1].copy()]


def examples(rng):
    return whole(rng, 5, 3), whole(rng, 7), rng.integers(5, size=7)


def test_gathers_and_scatters_between_fused_runs(library, rng):
    plan = agrees(library, message_passing, *examples(rng))
    for own in (plan, pickle.loads(pickle.dumps(plan))):
        arrays = examples(rng)
        got, want = own(*map(library.put, [x.copy() for x in arrays])), message_passing(np, *arrays)
        for pair in zip(map(to_host, got), want, strict=True):
            equal(*pair)
    assert f"test_function_stages.py:{message_passing.__code__.co_firstlineno + 3}" in plan.explain()
    assert plan.workspace_size >= 5 * 5 * 8


def test_a_bad_position_leaves_the_arguments_alone(rng):
    x, weights, columns = examples(rng)
    plan, before = to.plan(lambda *own: message_passing(np, *own), x, weights, columns, device="cpu"), x.copy()
    with pytest.raises(IndexError):
        plan(x, weights, columns + 5)
    equal(x, before)
    with pytest.raises(to.TensorOpsError, match="with a mask"):
        to.plan(lambda x: x[np.arange(5) > 2], x)


def block_tensor(data):
    return to.BlockTensor(data, [[2, 3], [4, 1, 2]], [[0, 0], [1, 2]])


def test_block_tensors_as_arguments_and_results(library, rng):
    def function(a, v):
        square = to.contract("ij,kj->ik", a.with_data(2 * a.data + 1), a, alpha=0.5)
        return square, to.contract("ij,ij->", square, square) + square.block(1).sum() * v.sum()

    a, v = block_tensor(library.put(whole(rng, 14))), library.put(whole(rng, 7))
    plan = to.plan(function, a, v, **library.options)
    for own in (plan, pickle.loads(pickle.dumps(plan))):
        a = block_tensor(library.put(whole(rng, 14)))
        (square, total), (wanted, wanted_total) = own(a, v), function(a, v)
        equal(to_host(square.to_dense()), to_host(wanted.to_dense())), equal(to_host(total), to_host(wanted_total))
    assert to.verify(function, a, v, **library.options)
    with pytest.raises(ValueError, match="other sections, blocks or offsets"):
        plan(to.BlockTensor(a.data, a.sections, [[0, 0]]), v)


@pytest.mark.parametrize("name", ["torch-cpu", ON_GPU[0]])
def test_gradients_pass_through_every_stage(name, rng):
    def function(x, columns, data):
        a = block_tensor(data * x[0, 0])
        return (x[columns] ** 2).sum() * to.contract("ij,ij->", a, a)

    with make_library(name) as (torch, put, _):
        x, data, columns = put(whole(rng, 5, 3) + 4).requires_grad_(), put(whole(rng, 14)).requires_grad_(), put(ROWS)
        plan = to.plan(function, x, columns, data)
        torch.testing.assert_close(*(torch.autograd.grad(own(x, columns, data), (x, data)) for own in (plan, function)))
