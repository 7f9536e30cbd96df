"""profile(): every road is counted, at the user's line, with what ran it."""

import inspect
import json
import subprocess
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest

import tensorops as to
from tensorops.calls import notes


def rows_of(*calls, repeats=1):
    with to.profile() as report:
        for call in calls * repeats:
            call()
    return report.rows


def test_a_row_is_an_expression_at_a_line(backend):
    x = backend.put(np.ones((40, 40), "float32"))
    with to.profile() as report:
        line = inspect.currentframe().f_lineno
        for _ in range(20):
            to.contract("ij,jk->ik", x, x, **backend.options)
        to.contract("ij,jk->ik", x, x, **backend.options)
    to.contract("ij,jk->ik", x, x, **backend.options)
    found = {row.where: (row.subscripts, row.calls, row.reason) for row in report.rows}
    assert found == {f"{__file__}:{line + 2}": ("ij,jk->ik", 20, ""), f"{__file__}:{line + 3}": ("ij,jk->ik", 1, "")}
    assert all(set(row.ran_on.split("+")) <= {"cpu", "cublas", "cutensor", "kernels"} for row in report.rows)
    assert report.rows[0].seconds >= report.rows[1].seconds > 0
    assert f"test_profile.py:{line + 2}" in str(report) and "21 call(s)" in str(report)


def test_every_function_counts_on_every_road():
    x, sizes = np.ones((6, 6)), iter(range(40, 99))
    plan, folded = to.plan("ab,bc->ca", x, x), to.plan("de,ef->df", x, x, constants=[1])
    calls = {
        "ab,bc->ca": lambda: plan(x, x),
        "de,ef->df": lambda: folded(x),
        "ij,jk": lambda: to.einsum("ij,jk", x, x, out=np.ones((6, 6)), alpha=2, beta=1),
        "ab,bc->a": lambda: to.einsum(x, (7, 8), x, [8, 9], [7]),
        "ab,bc->ac": lambda: to.tensordot(x, x, 1),
        "transpose": lambda: to.transpose(x),
        "...ik,...kj->...ij": lambda: to.matmul(x, x),
        "(a b) c -> a (b c)": lambda: to.contract("(a b) c -> a (b c)", x, sizes={"a": 2}),
        "pq->p": lambda: to.contract("pq->p", np.ones((next(sizes), 3))),
        "k,k->": lambda: to.blas.dot(x[0], x[1]),
        "ik,kj->ij": lambda: to.blas.gemm_batched([x, x], [x, x]),
    }
    rows = rows_of(*calls.values(), repeats=5)
    assert {row.subscripts: (row.calls, row.ran_on) for row in rows} == dict.fromkeys(calls, (5, "cpu"))
    assert [row.calls for row in rows_of(lambda: plan.map([(x, x)] * 3))] == [1]


def test_a_profile_keeps_the_compiled_path_and_its_counts(spy):
    pytest.importorskip("tensorops.native._call_path")
    from tensorops.calls.binding import Binding

    x = np.ones((9, 9))
    for _ in range(3):
        to.contract("ij,kj->ik", x, x)
    in_python = spy(Binding, "run")
    assert rows_of(lambda: to.contract("ij,kj->ik", x, x), repeats=4)[0].calls == 4 and not in_python


def test_the_floor_follows_the_extents():
    small, large = np.ones((64, 64)), np.ones((256, 256))
    (first,), (second,) = (rows_of(lambda x=x: to.contract("ij,jk,kl", x, x, x)) for x in (small, large))
    assert 16 <= second.floor_seconds / first.floor_seconds <= 64


def test_threads_errors_and_nested_profiles():
    x = np.ones((3, 3))
    with to.profile() as outer:
        with to.profile() as inner, pytest.raises(ValueError, match="extent"):
            (thread := threading.Thread(target=lambda: to.contract("ij->j", x))).start()
            thread.join()
            to.contract("ij,jk", x, np.ones((4, 4)))
        to.contract("ij->i", x)
    assert [row.subscripts for row in inner.rows] == ["ij->j"] and len(outer.rows) == 2
    assert not notes.profiles and not notes.is_observing()
    with to.profile() as empty:
        pass
    assert "No call" in str(empty)


def test_what_numpy_is_handed_has_a_reason():
    (row,) = rows_of(lambda: to.einsum("i,i", [Fraction(1, 2)], [Fraction(1, 3)]))
    assert row.ran_on == "numpy" and "objects" in row.reason


def test_what_pytorch_is_handed_has_a_reason(device):
    torch = pytest.importorskip("torch")
    from tensorops.torch import einsum

    x = torch.ones(3, 3, device=device)
    for equation, operand, reason in (
        ("ij,jk", x.to("meta"), "meta"),
        ("ij,ij->ij", x, "elementwise"),
        ("ij,jk", x.cpu().long(), "int64"),
    ):
        (row,) = rows_of(lambda e=equation, y=operand: einsum(e, y, y))
        assert row.ran_on == "torch" and reason in row.reason


def test_a_backward_pass_is_booked_at_its_forward_line(device):
    torch = pytest.importorskip("torch")
    x, w = torch.ones(2, 3, device=device), torch.ones(3, 4, device=device, requires_grad=True)
    rows = rows_of(lambda: to.contract("bi,ij->bj", x, w).sum().backward(), repeats=4)
    forward, backward = sorted(rows, key=lambda row: row.where)
    assert backward.where == f"{forward.where} (backward)" and forward.calls == backward.calls == 4


def test_pytorchs_profiler_shows_calls_by_name(device):
    torch = pytest.importorskip("torch")
    x = torch.ones(3, 3, device=device)
    plan = to.plan("ij,jk->ki", x, x)
    for is_profiled in (False, False, False, True):
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            if is_profiled
            else torch.no_grad() as found
        ):
            to.contract("ij,kj->ik", x, x), plan(x, x)
    assert {"tensorops ij,kj->ik", "tensorops ij,jk->ki"} <= {event.name for event in found.events()}


def test_calls_on_jax_arrays():
    jax = pytest.importorskip("jax")
    from tensorops.jax import einsum

    x = jax.device_put(np.ones((3, 3), "float32"), jax.devices("cpu")[0])
    traced = jax.jit(lambda y: to.contract("ij,jk->i", y, y))
    rows = rows_of(lambda: einsum("ij,jk", x, x), lambda: to.contract("ij,kj", x, x), lambda: traced(x))
    assert {row.subscripts: (row.ran_on, bool(row.reason)) for row in rows} == {
        "ij,jk": ("xla", True),
        "ij,kj": ("cpu", False),
        "ij,jk->i": ("xla", True),
    }
    assert "tensorops" in traced.lower(x).as_text(debug_info=True)


@pytest.mark.parametrize("ending, status", [("", 0), ("sys.exit(3)", 3)])
def test_the_command_runs_a_program_unchanged(ending, status, tmp_path):
    (tmp_path / "beside.py").write_text("SIZE = 3")
    (tmp_path / "program.py").write_text(f"""import sys, numpy, beside, tensorops
if __name__ == "__main__":
    print("the program's own output")
    for _ in range(int(sys.argv[2])):
        tensorops.einsum("ii->", numpy.eye(beside.SIZE))
    {ending}
""")
    command = [sys.executable, "-m", "tensorops", "profile", "--json", tmp_path / "program.py", "--steps", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    (row,) = json.loads(done.stdout)
    assert done.returncode == status and "own output" in done.stderr and row.pop("seconds") > 0
    where = f"{tmp_path / 'program.py'}:5"
    assert row == {"subscripts": "ii->", "where": where, "calls": 2, "ran_on": "cpu", "reason": ""}
