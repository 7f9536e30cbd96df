"""The command line, and the ways in which a plan shows itself."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import tensorops as to
from tensorops.api import verification
from tensorops.cli import main, peers

CASES = [
    {"name": "größe", "expr": "ij->ji", "shapes": [[3, 4]], "dtype": "int8"},
    {"expr": "ab,bc,cd->ad", "shapes": [[2, 3], [3, 4], [4, 5]], "dtype": "complex64", "path": [[1, 2], [0, 1]]},
]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")

    def run(*arguments, status=0):
        assert main(arguments) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run


def test_every_way_to_name_the_operands(run):
    np.save("a.npy", np.ones((2, 3), ">f4"))
    np.save("b.npy", np.ones((3, 4), "float32", order="F"))
    for arguments in (
        ("ik,kj->ij", "--shapes", "2x3", "(3, 4)"),
        ("ik,kj", "--sizes", "i=2,j=4", "k=3"),
        ("row sum, sum col -> row col", "--sizes", "row=2", "col=4", "sum=3"),
        ("ik,kj->ij", "a.npy", "b.npy", "--optimize", "[(0, 1)]"),
        ("ik,kj->ij", "--optimize", "False", "a.npy", "b.npy"),
    ):
        (report,) = run("explain", *arguments, "--json")
        assert (report["shape"], report["flops"], report["dtype"]) == ([2, 4], 48, "float32")
        assert ": ok: error" in run("verify", *arguments)
    assert "result (2,) float16" in run("explain", "i,->i", "--shapes", "2", "()", "--dtype", "float16")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_case_file_as_windows_saves_it(encoding, run, tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps(CASES, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    first, second = run("explain", "--cases", "cases.json", "--json")
    assert (first["name"], first["dtype"], second["path"]) == ("größe", "int8", [[1, 2], [0, 1]])
    assert [report["ok"] for report in run("verify", "cases.json", "--only", "ab", "--json")] == [True]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["explain", "cases.json", "--only", "Zoë"], rb"Zo\xeb: "),
        (["explain", "cases.json", "--only", "half"], rb"half \ud800: "),
        (["verify", "αβ->βα", "--sizes", "α=2", "β=3"], rb"\u03b1\u03b2->\u03b2\u03b1: ok"),
        (["info"], rb"cache: caf"),
    ],
)
def test_any_letter_is_read_and_printed_in_an_ascii_locale(arguments, shown, tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps([CASES[0] | {"name": name} for name in ("Zoë", "half \ud800")]))
    settings = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TENSOROPS_CACHE_DIR": "café"}
    command = [sys.executable, "-m", "tensorops", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True)
    assert done.returncode == 0 and shown in done.stdout.replace(os.fsencode(f"{tmp_path}/"), b""), done.stderr


def test_a_peer_with_a_wrong_result_is_not_timed(run, monkeypatch):
    wrong = {"zeros": lambda job: lambda: np.zeros((3, 2)), "nans": lambda job: lambda: np.full((3, 2), np.nan)}
    monkeypatch.setattr(peers, "installed", lambda device: wrong)
    (report,) = run("bench", "ij->ji", "--shapes", "2x3", "--device", "cpu", "--json")
    assert list(report["seconds"]) == ["tensorops"] and all("differs" in report["failed"][name] for name in wrong)


def test_a_whole_name_picks_one_case(run, tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps([CASES[0] | {"name": name} for name in ("case_10", "case_1")]))
    assert [report["name"] for report in run("explain", "cases.json", "--only", "case_1", "--json")] == ["case_1"]


def test_a_wrong_result_and_a_refused_case_show_in_the_status(run, tmp_path, monkeypatch):
    (tmp_path / "cases.json").write_text(json.dumps([{"expr": "i,i", "shapes": [[2], [3]]}, *CASES]))
    assert ["refused" in report for report in run("verify", "cases.json", "--json", status=2)] == [True, False, False]
    monkeypatch.setattr(verification, "contract", lambda *arguments, **options: np.float32(99))
    assert "WRONG" in run("verify", "i->", "--shapes", "3", status=1)


def test_bench_times_the_peers_and_plots(run, tmp_path):
    pytest.importorskip("matplotlib")
    (report,) = run("bench", "nij,njk->nik", "--sizes", "n=500,i=3,j=3,k=3", "--plot", "times.png", "--json")
    assert not report["failed"] and len(report["seconds"]) > 1 and min(report["seconds"].values()) > 0
    assert report["floor_seconds"] > 0 and (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


def test_tune_saves_a_plan(run):
    assert "untuned" in run("tune", "ikb,kj->bij", "--shapes", "20x30x4", "30x9", "--save", "plan.json")
    assert (to.load_plan("plan.json")(np.ones((20, 30, 4), "f4"), np.ones((30, 9), "f4")) == 30).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ij"], "one of --shapes, --sizes"),
        (["ij", "--shapes", "2by3"], "written like 2x3x4"),
        (["ij", "--sizes", "i=2"], "--sizes lacks j"),
        (["ij,jk", "--shapes", "2x3", "3x4", "--optimize", "{[0, 1]}"], "optimize"),
        (["ij", "--shapes", "2x3", "--dtype", "text"], "'text' is not a type"),
        (["ij", "missing.npy"], "No such file"),
        (["ij", "arrays.npz"], "is an .npz archive"),
        (["ij", "short.npy"], "cut short"),
        (["i", "words.npy", "--dtype", "int8"], "holds <U1"),
        (["--cases", "short.npy"], "not valid JSON"),
        (["--cases", "odd.json"], "case 2: expected such as"),
    ],
)
def test_bad_input_is_named(arguments, message, run, tmp_path):
    np.save("words.npy", ["a"])
    np.savez("arrays.npz", np.ones(2))
    np.save("short.npy", np.ones((9, 9)))
    (tmp_path / "short.npy").write_bytes((tmp_path / "short.npy").read_bytes()[:-8])
    (tmp_path / "odd.json").write_text(json.dumps([CASES[0], {"expr": "i", "shapes": [2]}]))
    assert message in run("explain", *arguments, status=2)


def test_a_plan_draws_its_steps_and_shows_them_in_a_notebook(device):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    a = np.ones((200, 200))
    plan = to.plan(a, ["<b>", "$x"], a.copy(), ["$x", "y"], a.copy(), ["y", "z"], device=device)
    ax = plan.plot(figure.subplots())
    figure.draw_without_rendering()
    texts = [text.get_text() for text in ax.texts]
    assert all(any(step.engine in text for text in texts) for step in plan.steps) and "operand 2 " in texts
    page = ElementTree.fromstring(f"<div>{plan._repr_html_().replace('<br>', '')}</div>")
    assert [row[1].text for row in page.iter("tr")][1:] == [step.subscripts for step in plan.steps]


def test_steps_carry_nvtx_ranges_when_asked(device, monkeypatch):
    nvtx, names = pytest.importorskip("nvtx"), []
    annotate, a = nvtx.annotate, np.ones((41, 43))
    monkeypatch.setattr(nvtx, "annotate", lambda name, **options: names.append(name) or annotate(name, **options))
    monkeypatch.setenv("TENSOROPS_NVTX", "1")
    plan = to.plan("ab,cb,cd->ad", a, a, a, device=device)
    assert (plan(a, a, a) == 41 * 43).all() and names == [f"{step.engine}: {step.subscripts}" for step in plan.steps]
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(to.TensorOpsError, match="needs the nvtx package"):
        to.plan("ab->b", a, device=device)
