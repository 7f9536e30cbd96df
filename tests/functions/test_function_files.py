"""Saving and pickling a function's plan."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from support.functions import whole

import tensorops as to
from tensorops.arrays import to_host
from tensorops.builder import plan_files

ROOT = Path(__file__).parents[2]
equal = np.testing.assert_array_equal


def made(library, rng):
    elsewhere = library.put(whole(rng, 12, 12))

    def function(state, held, xp, order, *, dt):
        state["x"][1:] += dt * (held[0] @ elsewhere)[:-1] * 1j
        return {"y": xp.stack([state["x"].real ** order, held[0] + np.inf]), "half": (dt / 2, None)}

    x, held = whole(rng, 12, 12, dtype="complex128"), [library.put(whole(rng, 12, 12))]
    plan = to.plan(function, {"x": library.put(x)}, held, library.xp, 2, dt=1.0, constants=[1], **library.options)
    return plan, function, x, held


def test_a_saved_and_a_pickled_plan_give_what_the_function_does(library, rng, tmp_path):
    plan, function, x, held = made(library, rng)
    plan.save(tmp_path / "plan.json")
    loaded = to.load_plan(tmp_path / "plan.json", constants=[held])
    want = function(wanted := {"x": library.put(x.copy())}, held, library.xp, 2, dt=-2.0)
    for own in (loaded, pickle.loads(pickle.dumps(plan)), pickle.loads(pickle.dumps(loaded))):
        got = own(state := {"x": library.put(x.copy())}, library.xp, 2, dt=-2.0)
        equal(to_host(got["y"]), to_host(want["y"])), equal(to_host(state["x"]), to_host(wanted["x"]))
        assert got["half"] == (-1.0, None) and type(got["y"]) is type(want["y"])
        with pytest.raises(TypeError, match="xp is"):
            own(state, json, 2, dt=1.0)
    with pytest.raises(ValueError, match="has constants at positions"):
        to.load_plan(tmp_path / "plan.json")


def test_a_damaged_file_is_refused_or_stays_within_its_arrays(rng, tmp_path):
    def function(a, b, t):
        a[::2] = (b.T @ b)[:2] * t
        return np.exp(a - 1j).sum(0)

    arrays, path = (whole(rng, 4, 4), whole(rng, 11, 4)), tmp_path / "plan.json"
    text, refused = to.plan(function, *arrays, 1.0, device="cpu")._to_json(), 0
    for _ in range(150):
        document = holder = json.loads(text)
        key = rng.choice(["statements"] * 8 + ["results", "updates", "arguments", "returns", "scalars", "number_steps"])
        while isinstance(holder[key], list) and holder[key] and rng.random() < 0.9:
            holder, key = holder[key], rng.integers(len(holder[key]))
        holder[key] = [-1, 0, 1, 3, 10**6, "sum", "float32", [], None, 0.5][rng.integers(10)]
        path.write_text(json.dumps(document | {"checksum": plan_files.checksum(document)}))
        guarded = np.full((3, 4, 4), 5.0)
        try:
            to.load_plan(path)(guarded[1], arrays[1], 2.0)
        except to.TensorOpsError:
            refused += 1
        equal(guarded[::2], 5)
    assert refused > 75


@pytest.mark.filterwarnings("ignore:.*was made on")
def test_the_stored_plan_opens(rng):
    t, v, d = whole(rng, 4, 4, 10, 10), whole(rng, 10, 10, 10, 10), whole(rng, 4, 10) + 8
    amplitudes, norm = to.load_plan(ROOT / "plans/amplitudes.json", device="cpu")(t, {"vvvv": v}, d, damping=0.5)
    ladder = np.einsum("ijef,abef->ijab", t, v)
    want = 0.5 * t + 0.5 * (ladder - ladder.swapaxes(0, 1)) / (d[:, None, :, None] + d[:, None])
    np.testing.assert_allclose(amplitudes, want, 1e-14, 1e-14)
    np.testing.assert_allclose(norm, np.linalg.norm(want))
