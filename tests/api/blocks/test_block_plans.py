"""Plans of block-sparse contractions, and their files."""

import json
import pickle

import numpy as np
import pytest
from support.blocks import dense, draw, expected, numbers, operands_of
from support.problems import ROOT

import tensorops as to
from tensorops.builder import plan_files
from tensorops.calls.blocks import BlockDispatcher

CHAIN, CUTS = "ij,jk,kl->li", dict.fromkeys("ijkl", (3, 8, 5))


@pytest.fixture
def operands(rng):
    a, b, _ = operands_of(rng, CHAIN, CUTS, "complex128", fill=0.6, has_gaps=True)
    return a, b, numbers(rng, (16, 4), "float64")


def test_a_plan_is_ready_and_tells_its_work(spy, device, rng):
    a, b, c = operands_of(rng, CHAIN, CUTS, fill=1, modulus=3)
    plan = to.plan(CHAIN, a, b, c, device=device)
    planned = spy(BlockDispatcher, "_program")
    for _ in range(3):
        np.testing.assert_array_equal(dense(plan(a, b, c)), expected(CHAIN, (a, b, c)))
    assert not planned and isinstance(plan, to.Plan)
    assert (plan.subscripts, plan.shape, plan.dtype, len(plan.steps)) == (CHAIN, (16, 16), np.float64, 2)
    assert plan.flops == 2 * (3**3 + 8 * 5 * 8 + 5 * 8 * 5 + 3**3 + 8 * 8 * 5 + 5 * 5 * 8)
    assert plan.device.startswith(device) and "3 block(s)" in plan.explain() and "<table>" in plan._repr_html_()


def test_a_profile_counts_the_blocks_and_not_the_shapes():
    diagonal = to.BlockTensor(np.ones(400), [[2] * 100] * 2, np.arange(100).repeat(2).reshape(-1, 2))
    plan, full = to.plan("ik,kj->ij", diagonal, diagonal), diagonal.to_dense()
    with to.profile() as report:
        plan(diagonal, diagonal)
        to.contract("ik,kj->ji", diagonal, diagonal)
        to.contract("ik,jk->ij", full, full, device="cpu")
    rows = {row.subscripts: row for row in report.rows}
    assert [(row.calls, row.ran_on) for row in rows.values()] == [(1, "cpu")] * 3
    assert 0 < rows["ik,kj->ij"].floor_seconds == rows["ik,kj->ji"].floor_seconds < rows["ik,jk->ij"].floor_seconds / 50


def test_out_scalars_and_a_workspace(operands, rng):
    plan = to.plan(CHAIN, *operands, device="cpu")
    out, workspace = draw(rng, plan(*operands).sections, "complex128", fill=1), np.zeros(plan.workspace_size, "u1")
    want = 2 * expected(CHAIN, operands) - dense(out)
    assert plan(*operands, out=out, alpha=2, beta=-1, workspace=workspace) is out and workspace.any()
    np.testing.assert_array_equal(dense(out), want)


def test_other_operands_are_refused(operands, rng):
    plan, (a, b, c) = to.plan(CHAIN, *operands), operands
    for given, message in (
        ((a, b), "takes 3 operand"),
        ((b, a, c), "operand 0 has other blocks"),
        ((a, draw(rng, [[3, 8, 5], [8, 8]]), c), "operand 1 is cut into .* on axis 1"),
        ((a, dense(b), c), "operand 1 is a dense array"),
        ((a, b, c.astype("f4")), "operand 2 is float32"),
    ):
        with pytest.raises(to.TensorOpsError, match=message):
            plan(*given)
    with pytest.raises(ValueError, match="has no map"):
        plan.map([operands])
    with pytest.raises(ValueError, match="constants="):
        to.plan(CHAIN, *operands, constants=(0,))


def test_a_plan_from_descriptors_and_its_plot(operands):
    a, b, c = operands
    described = (
        a.with_data(to.TensorDescriptor("n", a.data.shape, a.dtype)),
        b,
        to.TensorDescriptor("kl", c.shape, c.dtype),
    )
    plan = to.plan(CHAIN, *described)
    np.testing.assert_array_equal(dense(plan(*operands)), expected(CHAIN, operands))
    figure = pytest.importorskip("matplotlib.figure")
    assert plan.subscripts in plan.plot(figure.Figure().subplots()).get_title()


def test_saved_and_pickled_plans_keep_their_structures(operands, tmp_path):
    plan = to.plan(CHAIN, *operands, conj=(1,), optimize=[(1, 2), (0, 1)])
    plan.save(tmp_path / "plan.json")
    for again in (to.load_plan(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plan))):
        assert again.path == plan.path and again._to_json() == plan._to_json()
        np.testing.assert_array_equal(dense(again(*operands)), expected(CHAIN, operands, (1,)))


def test_the_stored_plan_opens(rng):
    a = to.BlockTensor(numbers(rng, (14,), "complex128"), [[2, 3], [4, 1, 2]], [[0, 0], [1, 2]])
    b = to.BlockTensor(numbers(rng, (20,), "float64"), [[4, 1, 2], [3]], [[2, 0], [0, 0]], offsets=[14, 0])
    operands = a, b, numbers(rng, (3, 2), "float64")
    result = to.load_plan(ROOT / "plans/blocks.json")(*operands)
    np.testing.assert_array_equal(dense(result), expected(CHAIN, operands, (0,)))


@pytest.mark.parametrize(
    "change",
    [{"blocks": [[0, 7]]}, {"offsets": [-1]}, {"sections": [[16], [16]]}, {"modes": [[]]}, {"dtype": "text"}],
    ids=str,
)
def test_a_damaged_file_is_refused(change, operands, tmp_path):
    document = json.loads(to.plan(CHAIN, *operands)._to_json())
    document["operands"][0] |= change
    (tmp_path / "plan.json").write_text(json.dumps(document | {"checksum": plan_files.checksum(document)}))
    with pytest.raises(ValueError, match="is damaged"):
        to.load_plan(tmp_path / "plan.json")
