"""Tuning, saving and loading."""

import json
import pickle
import warnings

import numpy as np
import pytest
from support.problems import ROOT, whole_numbers

import tensorops as to
from tensorops.builder import plan_files, timer, tuning

SUBSCRIPTS, SHAPES = "pbk,kbl,lq->qbp", ((120, 6, 50), (50, 6, 70), (70, 90))


@pytest.fixture
def operands(rng):
    return [whole_numbers(rng, shape, "complex64") for shape in SHAPES]


@pytest.fixture
def file(tmp_path, operands):
    to.plan(SUBSCRIPTS, *operands, device="cpu").save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.fixture
def fresh_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path / "cache"))
    to.cache_clear()


def rewrite(file, **changes):
    """As one who knows the format would: with a fresh checksum."""
    document = json.loads(file.read_text()) | changes
    file.write_text(json.dumps(document | {"checksum": plan_files.checksum(document)}))


def test_tuning_leaves_out_alone_and_is_remembered(device, operands, fresh_caches, monkeypatch):
    out = np.full((90, 6, 120), 7, "complex64")
    plan = to.plan(SUBSCRIPTS, *operands, out=out, tune=True, device=device)
    assert (out == 7).all() and "tuned" in plan.explain()
    np.testing.assert_array_equal(plan(*operands), np.einsum(SUBSCRIPTS, *operands, optimize=True))
    to.cache_clear()
    monkeypatch.setattr(tuning, "ProgramTimer", None)
    assert to.plan(SUBSCRIPTS, *operands, out=out, tune=True, device=device).steps == plan.steps


@pytest.mark.parametrize("agrees", [True, False])
def test_the_quickest_wins_but_only_if_it_agrees(agrees, device, rng, fresh_caches, monkeypatch):
    a, b = whole_numbers(rng, (40, 30, 50), "float32"), whole_numbers(rng, (20, 30), "float32")
    untuned = to.plan("akb,jk->ajb", a, b, device=device)

    def by_a_clock_that_dislikes_the_untuned(self, executable, to_beat=None):
        return 1.0 if executable.program.choices == untuned._program.choices else 0.5

    def race(self, executables, rounds, round_seconds):
        return list(map(self.seconds, executables))

    monkeypatch.setattr(timer.ProgramTimer, "seconds", by_a_clock_that_dislikes_the_untuned)
    monkeypatch.setattr(timer.ProgramTimer, "race", race)
    if not agrees:
        calls = iter(range(1000))
        monkeypatch.setattr(timer.ProgramTimer, "result", lambda self, executable: np.array([1.0 + next(calls)]))
    plan = to.plan("akb,jk->ajb", a, b, device=device, tune=True)
    assert (plan.steps != untuned.steps) == agrees
    np.testing.assert_array_equal(plan(a, b), np.einsum("akb,jk->ajb", a, b))


def test_contract_tunes_with_beta_and_strides(device, rng, fresh_caches):
    a, out = whole_numbers(rng, (300, 401), "float32")[::-1, 1:], np.ones((400, 600), "float32")[:, ::2]
    np.testing.assert_array_equal(to.contract("ij->ji", a, out=out, beta=2, tune=True, device=device), a.T + 2)


@pytest.mark.parametrize("options", [{}, {"tune": True}, {"order": "any"}, {"order": "F", "memory_limit": "1GiB"}])
def test_a_plan_loads_whole(options, device, operands, tmp_path):
    operands[0] = np.asfortranarray(operands[0])
    plan = to.plan(SUBSCRIPTS, *operands, conj=[1], optimize=[(1, 2), (0, 1)], device=device, **options)
    plan.save(tmp_path / "first.json")
    with warnings.catch_warnings(action="error"):
        loaded = to.load_plan(tmp_path / "first.json")
    assert (loaded.steps, loaded.path, loaded.workspace_size) == (plan.steps, plan.path, plan.workspace_size)
    np.testing.assert_array_equal(loaded(*operands), plan(*operands), strict=True)
    assert loaded(*operands).strides == plan(*operands).strides
    loaded.save(tmp_path / "second.json")
    assert (tmp_path / "second.json").read_text() == (tmp_path / "first.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_resaved_on_windows_loads_the_same(encoding, file):
    steps = to.load_plan(file).steps
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4), encoding, newline="\r\n")
    assert to.load_plan(file).steps == steps


def test_a_plan_from_elsewhere_keeps_its_path_and_says_so(file, operands):
    rewrite(file, environment={"device": "Another card"}, device="cuda:9", path=[[0, 2], [0, 1]], routes=[[0, "?"]])
    with pytest.warns(UserWarning, match="was made on Another card; its path is kept"):
        plan = to.load_plan(file)
    assert plan.path == [(0, 2), (0, 1)] and "Another card" in plan.explain()
    np.testing.assert_array_equal(plan(*operands), np.einsum(SUBSCRIPTS, *operands, optimize=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 6}, "version 6.* upgrade"),
        ({"kind": "poem"}, "damaged.*kind"),
        ({"semiring": "max-max"}, "semiring must be one of"),
        ({"constants": [3]}, "'constants' cannot be"),
        ({"format": "other"}, "not a tensorops plan"),
        ({"path": [[0, 7], [0, 1]]}, "does not pick"),
        ({"path": [[0, 1]]}, "leaves 2"),
        ({"inputs": []}, "damaged"),
        ({"dtype": "O"}, "dtype must be one of"),
        ({"reduce": "ADD; evil()"}, "reduce must be one of"),
        ({"reduce": "mul"}, "no operation reduces"),
        ({"routes": [[0]]}, "'routes' cannot be"),
        ({"memory_limit": -1}, "out of range"),
    ],
)
def test_a_hostile_or_newer_file_is_refused(changes, message, file):
    rewrite(file, **changes)
    with pytest.raises(ValueError, match=message) as caught:
        to.load_plan(file)
    assert isinstance(caught.value, to.TensorOpsError) and file.name in str(caught.value)


def test_a_damaged_file_is_refused(file):
    text = file.read_text()
    for content, message in (
        (text[:-40], "not valid JSON"),
        (text.replace('"k"', '"l"', 1), "checksum"),
        ("[" * 10**5, "JSON"),
        (" " * 2**24, "limit"),
    ):
        file.write_text(content)
        with pytest.raises(to.TensorOpsError, match=message):
            to.load_plan(file)


def test_the_shipped_plan_of_version_2_still_opens(rng):
    start, *steps = (whole_numbers(rng, shape, "float64") for shape in ((5,), (5, 6), (6, 7)))
    with warnings.catch_warnings(action="ignore"):
        plan = to.load_plan(ROOT / "plans" / "viterbi.json", constants=steps)
    np.testing.assert_array_equal(plan(start), (start[:, None, None] + steps[0][..., None] + steps[1]).max((0, 1)))
    assert plan.path == [(1, 2), (0, 1)]


def test_the_shipped_plan_of_version_3_still_opens(rng):
    a, b = whole_numbers(rng, (3, 8, 5), "float64"), whole_numbers(rng, (4, 5), "float64")
    with warnings.catch_warnings(action="ignore"):
        plan = to.load_plan(ROOT / "plans" / "heads.json")
    np.testing.assert_array_equal(plan(a, b), np.einsum("bhpc,hc->bph", a.reshape(3, 4, 2, 5), b).reshape(3, 8))


@pytest.mark.parametrize("name", ["channels_last.json", "interpolate.json", "ladder.json"])
def test_the_shipped_plans_of_version_1_still_open(name, rng):
    document = json.loads((ROOT / "plans" / name).read_text())
    with warnings.catch_warnings(action="ignore"):
        plan = to.load_plan(ROOT / "plans" / name)
    operands = [whole_numbers(rng, entry["extents"], entry["dtype"]) for entry in document["inputs"]]
    conjugated = [x.conj() if entry["conjugated"] else x for x, entry in zip(operands, document["inputs"])]
    np.testing.assert_array_equal(plan(*operands), np.einsum(plan.subscripts, *conjugated, optimize=("greedy", 10**9)))
    assert [list(step) for step in plan.path] == (document["path"] or [[0]])


@pytest.mark.parametrize(("extent", "is_tuned"), [(2000, False), (50, True)])
def test_a_plan_says_tuned_only_if_its_limit_left_room_to_tune(extent, is_tuned, tmp_path):
    x = np.ones((extent, extent))
    plan = to.plan("ij,j->i", x, x[0], memory_limit="1MiB", tune=True, device="cpu")
    plan.save(tmp_path / "plan.json")
    for own in (plan, to.load_plan(tmp_path / "plan.json")):
        assert own.explain().splitlines()[0].endswith(", tuned") == is_tuned


def test_a_pickle_keeps_the_types_of_folded_float16_constants(rng):
    shapes = (2, 7), (5, 7, 20), (7, 2), (2, 20), (2, 2, 5, 5, 2)
    a, b, c, d, e = (whole_numbers(rng, shape, "float16") for shape in shapes)
    plan = to.plan("fd,gda,dh,ea,hfgce->gh", a, b, c, d, e, constants=(0, 3, 4), optimize=[(0, 1)] * 4, device="cpu")
    with warnings.catch_warnings(action="error"):
        again = pickle.loads(pickle.dumps(plan))
    assert again.steps == plan.steps and (again(b, c) == plan(b, c)).all()
