"""Descriptors, operations, plans, workspaces and the plan cache."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import needs_gpu
from support.problems import whole_numbers

import tensorops as to
from tensorops import TensorDescriptor as Tensor
from tensorops import native
from tensorops.calls import cache

ENGINES = ["cpu", *(pytest.param(engine, marks=needs_gpu) for engine in ("cutensor", "kernels"))]
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def chain(dtype="float64"):
    extents = dict(zip("abcde", (30, 140, 50, 60, 120)))
    *inputs, out = (Tensor(modes, [extents[m] for m in modes], dtype) for modes in ("aeb", "cbe", "cd", "da"))
    return to.Operation.contraction(*inputs, out=out), inputs


def test_a_descriptor_counts_strides_in_elements():
    assert Tensor("whcn", (2, 3, 2, 2), "float32", order="F").strides == (1, 2, 6, 12)
    assert Tensor(["row", 7], (2, 3), np.float64).strides == (3, 1)
    assert Tensor("i", (2,), "complex64").conj().conj() == Tensor("i", (2,), np.dtype("complex64"))
    for bad in ({"order": "K"}, {"strides": (1,)}, {"order": "C", "strides": (3, 1)}, {"alignment": 12}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            Tensor("ij", (2, 3), "float32", **bad)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_column_major_permutation_with_the_least_workspace(engine, rng):
    a = Tensor("whcn", (2, 3, 2, 2), "float32", order="F", alignment=128)
    operation = to.Operation.permutation(a, out=Tensor("cwhn", (2, 2, 3, 2), "float32", order="F", alignment=128))
    preference = to.PlanPreference(engine=engine)
    plan = operation.plan(preference, memory_limit=operation.estimate_workspace("min", preference))
    values = np.asfortranarray(rng.random(a.extents, "float32"))
    result = plan(values)
    np.testing.assert_array_equal(result, values.transpose(2, 0, 1, 3))
    assert result.flags.f_contiguous and plan.workspace_size == 0
    assert [(step.engine, step.subscripts) for step in plan.steps] == [(engine, "whcn->cwhn")]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("op", UFUNCS)
def test_reductions_and_elementwise_operations(engine, op, rng):
    preference = to.PlanPreference(engine=engine)
    a, b, c = Tensor("ijk", (4, 5, 6), "float64"), Tensor("ki", (6, 4), "float64"), Tensor("kji", (6, 5, 4), "float64")
    x, y = (whole_numbers(rng, t.extents, "float64") + 0.5 for t in (a, b))
    x[1, 2, 3] = np.nan
    checks = [
        (to.Operation.reduction(a, out=b, op=op), [x], UFUNCS[op].reduce(x, 1).T),
        (to.Operation.elementwise(a, b, out=c, op=op), [x, y], UFUNCS[op](x.T, y[:, None])),
        (
            to.Operation.elementwise(b, a, b, out=c, op=op),
            [y, x, y],
            UFUNCS[op](UFUNCS[op](x.T, y[:, None]), y[:, None]),
        ),
    ]
    for operation, operands, expected in checks:
        if engine == "cutensor" and op in ("max", "min"):
            with pytest.raises(ValueError, match="NaN"):
                operation.plan(preference)
            continue
        plan = operation.plan(preference)
        assert {step.engine for step in plan.steps} == {engine}
        np.testing.assert_array_equal(plan(*operands, out=np.full(expected.shape, np.nan)), expected)
        np.testing.assert_array_equal(plan(*operands, out=np.full(expected.shape, np.nan), alpha=2), 2 * expected)
        np.testing.assert_array_equal(plan(*operands, out=np.ones(expected.shape), alpha=2, beta=3), 2 * expected + 3)


def test_conjugated_operands_and_named_modes(device, rng):
    a, b = Tensor(["row", 0], (3, 4), "complex64"), Tensor([0, '"); exit(1); //'], (4, 5), "complex64")
    operation = to.Operation.contraction(a, b.conj(), out=Tensor([b.modes[1], "row"], (5, 3), "complex64"))
    x, y = (whole_numbers(rng, t.extents, "complex64") for t in (a, b))
    np.testing.assert_array_equal(operation.plan(to.PlanPreference(device=device))(x, y), (x @ y.conj()).T)


def test_operations_check_their_descriptors():
    a = Tensor("ij", (2, 3), "complex64")
    with pytest.raises(ValueError, match="keeps every mode"):
        to.Operation.permutation(a, out=Tensor("i", (2,), "complex64"))
    with pytest.raises(ValueError, match=r"out has shape \(2, 3\)"):
        to.Operation.permutation(a, out=Tensor("ji", (2, 3), "complex64"))
    with pytest.raises(TypeError, match="need an order"):
        to.Operation.reduction(a, out=Tensor("i", (2,), "complex64"), op="max")


def test_the_memory_limit_holds_or_is_refused(device, rng):
    (operation, inputs), preference = chain(), to.PlanPreference(device=device)
    least, default, most = (operation.estimate_workspace(size, preference) for size in ("min", "default", "max"))
    assert 0 < least <= default <= most and operation.plan(preference).workspace_size == default
    operands = [whole_numbers(rng, t.extents, "float64") for t in inputs]
    for limit in (least, (least + default) // 2, most):
        plan = operation.plan(preference, memory_limit=limit)
        assert plan.workspace_size <= limit
        np.testing.assert_array_equal(plan(*operands), np.einsum("aeb,cbe,cd->da", *operands, optimize=True))
    with pytest.raises(MemoryError, match=r"needs .* but memory_limit is 100 B"):
        operation.plan(preference, memory_limit=100)


def test_a_lent_workspace_is_used_and_not_overrun(backend, rng):
    if not backend.takes_out:
        pytest.skip("the arrays are immutable")
    values = [whole_numbers(rng, t.extents, "float64") for t in chain()[1]]
    operands = [backend.put(x) for x in values]
    plan = to.plan("aeb,cbe,cd->da", *operands, **backend.options)
    lend = to.to_device if plan.device != "cpu" and isinstance(operands[0], np.ndarray) else backend.put
    workspace = lend(np.full(plan.workspace_size + 64, 0xFF, np.uint8))
    result = plan(*operands, workspace=workspace)
    np.testing.assert_array_equal(to.arrays.to_host(result), np.einsum("aeb,cbe,cd->da", *values, optimize=True))
    after = to.arrays.to_host(workspace)
    assert (after[:-64] != 0xFF).any() and (after[-64:] == 0xFF).all()
    with pytest.raises(ValueError, match="workspace has 8 bytes"):
        plan(*operands, workspace=lend(np.zeros(8, np.uint8)))


def test_a_plan_takes_other_layouts_but_not_other_shapes_or_types(device, rng):
    a, b = whole_numbers(rng, (6, 7), "float32"), whole_numbers(rng, (7, 8), "float32")
    plan = to.plan("ik,kj->ij", Tensor("xy", (6, 7), "float32"), b, device=device)
    assert (plan.flops, plan.bytes_moved, plan.shape, plan.dtype) == (
        2 * 6 * 7 * 8,
        4 * (42 + 56 + 48),
        (6, 8),
        np.float32,
    )
    for x in (a, np.asfortranarray(a), a[::-1], np.broadcast_to(a[0], a.shape), a.astype(">f4")):
        np.testing.assert_array_equal(plan(x, b), x @ b)
    with pytest.raises(ValueError, match=r"operand 1 \('kj'\) has shape \(7, 3\) but the plan is for \(7, 8\)"):
        plan(a, b[:, :3])
    with pytest.raises(TypeError, match="is float64 but the plan is for float32"):
        plan(a.astype(float), b)
    with pytest.raises(TypeError, match="out is float64 but the plan is for float32"):
        plan(a, b, out=np.zeros((6, 8)))
    with pytest.raises(ValueError, match="takes 2 operand"):
        plan(a)


def test_explain_shows_who_runs_each_step(device):
    plan = chain()[0].plan(to.PlanPreference(device=device))
    for step in plan.steps:
        assert step.subscripts in plan.explain() and f"{step.engine} ({step.method})" in plan.explain()


def test_the_cache_is_bounded_and_lets_go(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BINDINGS", 300)
    monkeypatch.setattr(native, "call_path", None)  # With it, like extents share one entry.
    to.cache_clear()
    a = np.ones((2, 3))
    to.contract("ij->ji", a), to.contract("ij->ji", a + 1)
    assert to.cache_info()[:2] == (1, 1)
    plan = weakref.ref(to.plan("ij->ji", a))
    assert plan() is to.plan("ij->ji", a)
    for extent in range(cache._MOST_PLANS):
        to.plan("i->", np.ones(extent))
    for extent in range(2, cache._MOST_BINDINGS + 100):
        to.contract("i->", np.ones(extent), alpha=2)
    gc.collect()
    assert plan() is None and to.cache_info().currsize == to.cache_info().maxsize
    to.cache_clear()
    assert to.cache_info().currsize == 0


def test_threads_share_a_plan_and_get_the_same_bits(backend, rng):
    jobs = [[backend.put(rng.random(t.extents)) for t in chain()[1]] for _ in range(4)]
    plan = to.plan("aeb,cbe,cd->da", *jobs[0], **backend.options)
    expected = [to.arrays.to_host(plan(*operands)) for operands in jobs]
    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(lambda operands: plan(*operands), jobs * 20)):
            np.testing.assert_array_equal(to.arrays.to_host(result), expected[n % 4])
