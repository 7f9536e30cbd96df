"""The scripts in benchmarks/ still run. They run here on the CPU at tiny sizes, and their times are not judged."""

import itertools
import json
import os
import pickle
import subprocess
import sys

import pytest
from support.problems import ROOT
from support.programs import H100

from tensorops import native
from tensorops.cli.cases import read_cases

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def run(tmp_path):
    """Runs a script, and gives what it printed."""

    def run(script, *arguments):
        command = [sys.executable, BENCHMARKS / script, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"MPLBACKEND": "agg"}
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def rows_of(run, tmp_path):
    """Runs a script that needs PyTorch, and gives the rows that it wrote."""
    pytest.importorskip("torch")

    def rows_of(script, *arguments):
        run(script, *arguments, "--device", "cpu", "--small", "--out", "rows.jsonl")
        return list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))

    return rows_of


def test_every_suite_is_read_and_public_expressions_name_their_source():
    assert all(read_cases(file) for file in (BENCHMARKS / "cases").glob("*.json"))
    assert all(case["source"] for case in json.loads((BENCHMARKS / "cases/wild.json").read_bytes()))


def test_the_scoreboard_checks_every_library_and_feeds_the_report(rows_of, run, tmp_path):
    rows = rows_of("scoreboard.py", BENCHMARKS / "cases/apps.json", "--every", "12", "--who", "torch,tensorops")
    assert [list(row["seconds"]) for row in rows] == [["torch", "tensorops"]] * 4
    pytest.importorskip("matplotlib")
    assert "| `apps` | 4 |" in run("report.py", "rows.jsonl", "speed.svg")
    assert "4 contractions" in (tmp_path / "speed.svg").read_text(encoding="utf-8")


def test_warm_up(rows_of):
    (row,) = rows_of("warm_up.py", BENCHMARKS / "cases/matmul.json", "--only", "dot_float32")
    assert list(row["tensorops"]) == list(row["torch"]) == ["first 10", "first 100", "first 1000", "changing"]


def test_gradients(rows_of):
    (row,) = rows_of("gradients.py", BENCHMARKS / "cases/apps.json", "--only", "ccsd_ring", "--fields", "")
    assert list(row["seconds"]) == ["torch", "plan", "contract"]


def test_whole_programs(rows_of):
    rows = rows_of("whole_programs.py", "--who", "tensorops", "--only", "dmrg,fno", "--settle", "0")
    assert [(row["name"], row.get("right")) for row in rows] == [("start-up", None), ("dmrg", True), ("fno", True)]


def test_sliced_search(rows_of):
    (row,) = rows_of("sliced_search.py", "--run", "--cut", "2")
    assert row["difference"] < 1e-3 and row["flops"] > 0


def test_blocks(rows_of):
    (row,) = rows_of("blocks.py", "--only", "environment")
    assert list(row["seconds"]) == ["loop", "sectors", "tensorops"]


def test_small_calls(run):
    lines = run("small_calls.py", "--small", "--only", "tensordot,einsum,gemm_batched").splitlines()
    assert [line.split()[-2] for line in lines[1:]] == ["3", "1", "2", "3"]


def test_cpu_and_paths(run, tmp_path):
    case = {"name": "chain", "expr": "ab,bc,c->a", "shapes": [[90, 80], [80, 70], [70]], "path": [[1, 2], [0, 1]]}
    (tmp_path / "one.json").write_text(json.dumps([case]))
    assert "one: geomean" in run("cpu.py", "one.json", "--elements", "100")
    assert "geomean 1.00x" in run("paths.py", "one.json", "auto")


@pytest.mark.skipif(native.cpu_loops is None, reason="the compiled loops are not built")
def test_the_cpu_model_can_be_fitted(run):
    assert "'tile terms': " in run("fit_cpu.py", "--seconds", "0")


def test_pyscf_finds_the_same_energy_on_our_einsum(run):
    pytest.importorskip("pyscf")
    assert run("pyscf_ccsd.py", "--waters", "1", "--methods", "RCCSD").startswith("RCCSD: ")


def test_the_cost_model_can_describe_every_candidate_that_is_measured(monkeypatch):
    pytest.importorskip("scipy")
    monkeypatch.syspath_prepend(BENCHMARKS)
    import fit_costs
    import measure_costs
    import workloads

    monkeypatch.setattr(measure_costs, "compile_cubin", lambda source, architecture: b"")
    families = set()
    wanted = {"tile", "permute", "warpgroup", "general", "cublas", "cutensor"}
    for case in itertools.islice(workloads.random_cases(0), 40):
        # Cases and offers travel between processes.
        job = pickle.loads(pickle.dumps((case, H100, measure_costs.FAMILIES)))
        _, offers = pickle.loads(pickle.dumps(measure_costs.prepare(job)))
        families |= {fit_costs.family_and_terms(p, offer, H100)[0] for p, own in offers.items() for offer in own}
        if families == wanted:
            break
    assert families == wanted


def test_public_models_agree_under_patch(rows_of):
    pytest.importorskip("transformers")
    pytest.importorskip("e3nn")
    rows = rows_of("public_models.py")
    assert len(rows) == 5 and all(max(row["errors"]) < 1e-4 and row["calls"] for row in rows)


def test_indices(rows_of):
    rows = rows_of("indexed.py", "--only", "bags")
    assert [(row["name"], len(row["seconds"])) for row in rows] == [("bags", 4), ("bags+grad", 4)]


def test_whole_functions_agree_with_their_eager_runs(rows_of):
    pytest.importorskip("opt_einsum")
    rows = rows_of("functions.py", "--who", "numpy,tensorops", "--only", "kalman")
    assert [row["right"] for row in rows] == [True, True]


def test_the_equations_of_ebcc_run_as_a_plan(run):
    pytest.importorskip("ebcc")
    printed = run("coupled_cluster.py", "--waters", "1", "--methods", "ebcc.RCCSD", "--seconds", "0")
    assert "as a plan" in printed
