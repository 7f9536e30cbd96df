"""A plan keeps its indices, also in a file and in a pickle."""

import copy
import json
import pickle

import numpy as np
import pytest
from support.indexed import make_indexed
from support.problems import ROOT

import tensorops as to
from tensorops.arrays import to_host
from tensorops.builder.plan_files import checksum

LAYER = "S[e]i,ij,e->T[e]j"


@pytest.fixture
def case(rng):
    return make_indexed(rng, LAYER, {"e": 2000, "i": 32, "j": 16, "S": 20, "T": 30}, "float32")


def test_a_call_may_pass_other_indices_of_the_same_shapes(backend, case, rng):
    operands = list(map(backend.put, case.operands))
    plan = to.plan(LAYER, *operands, **case.options, **backend.options)
    expected = case.expected()
    case.check(to_host(plan(*operands)), expected)
    other = case.options["indices"]["T"] = rng.integers(30, size=2000)
    case.check(to_host(plan(*operands, indices={"T": other})), case.expected())
    case.check(to_host(plan.map([operands])[0]), expected)
    with pytest.raises(ValueError, match=r"index 'T' has shape \(5,\) but the plan is for \(2000,\)"):
        plan(*operands, indices={"T": other[:5]})
    with pytest.raises(ValueError, match="operand 0 has shape"):
        plan(*operands[::-1])


def test_a_plan_tells_its_steps(case):
    plan = to.plan(LAYER, *case.operands, **case.options)
    assert (plan.subscripts, plan.shape, plan.dtype, plan.device) == (LAYER, (30, 16), "float32", "cpu")
    assert [step.subscripts for step in plan.steps] == ["Si,ij->Sj", "S[e]j,e->T[e]j"]
    assert plan.path == [(0, 1), (0, 1)] and plan.flops == 2 * 20 * 32 * 16 + 2 * 2000 * 16
    assert (
        plan.workspace_size >= 20 * 16 * 4 and "sorted segments" in plan.explain() and "<table>" in plan._repr_html_()
    )
    assert copy.deepcopy(plan) is plan
    with pytest.raises(ValueError, match="takes no workspace"):
        plan(*case.operands, workspace=np.empty(10**6, "uint8"))
    with pytest.raises(ValueError, match="constants cannot be combined with indices"):
        to.plan(LAYER, *case.operands, **case.options, constants=[1])


def test_a_plan_draws_itself(case):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = to.plan(LAYER, *case.operands, **case.options).plot(figure.subplots())
    assert any("S[e]j,e->T[e]j" in text.get_text() for text in axes.texts)


def test_descriptors_stand_for_operands_out_and_indices():
    x, out = to.TensorDescriptor("nu", (4, 2), "float32"), to.TensorDescriptor("eu", (3, 2), "float64", order="F")
    plan = to.plan("s[e]u->eu", x, out=out, indices={"s": to.TensorDescriptor("e", (3,), "int64")}, device="cpu")
    values = np.arange(8, dtype="float32").reshape(4, 2)
    for own in (plan, pickle.loads(pickle.dumps(plan))):
        result = own(values, indices={"s": [3, 0, 3]})
        assert result.dtype == "float64" and result.flags.f_contiguous and (result == values[[3, 0, 3]]).all()
        with pytest.raises(ValueError, match="needs index 's'"):
            own(values)


def test_saved_plans_and_pickles_keep_their_indices(case, tmp_path):
    plan = to.plan(LAYER, *case.operands, **case.options, order="F")
    plan.save(tmp_path / "plan.json")
    for own in (to.load_plan(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plan))):
        case.check(own(*case.operands), case.expected())
        assert own.steps == plan.steps and own(*case.operands).flags.f_contiguous
    index = pickle.loads(pickle.dumps(to.Index([[2, 1]], 3)))
    assert (index.to_numpy().tolist(), index.size) == ([[2, 1]], 3)


@pytest.mark.parametrize(
    "change", [{"size": 3}, {"shape": [7]}, {"shape": [2**40]}, {"positions": "AAAA"}, {"name": "Z"}]
)
def test_a_damaged_index_is_refused(case, change, tmp_path):
    to.plan(LAYER, *case.operands, **case.options).save(path := tmp_path / "plan.json")
    document = json.loads(path.read_text())
    document["indices"][1] |= change
    path.write_text(json.dumps(document | {"checksum": checksum(document)}))
    with pytest.raises(ValueError, match="is damaged"):
        to.load_plan(path)


def test_the_stored_plan_opens():
    values, x = np.arange(1.0, 6), np.arange(8.0).reshape(4, 2)
    matrix = np.array([[4, 0, 0, 1], [0, 0, 0, 0], [3, 7, 0, 0]])
    np.testing.assert_array_equal(to.load_plan(ROOT / "plans/indexed.json")(values, x), matrix @ x)
