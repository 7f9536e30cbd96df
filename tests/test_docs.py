"""The manual's code runs."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from support.problems import ROOT

PAGES = ("guide", "reference", "coming-from", "precision", "blocks")


def run_page(page, folder, more_code=""):
    """Runs a page's code as one program, apart from this process, whose engines it may change. Gives its output."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    has_jax = find_spec("jax") and tuple(map(int, version("jax").split(".")[:2])) >= (0, 10)
    missing = ["import torch", "torch."] * (not find_spec("torch")) + ["import jax"] * (not has_jax)
    code = "".join(block for block in blocks if not any(line in block for line in missing))
    run = subprocess.run([sys.executable, "-c", code + more_code], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_code_on_a_page_runs(page, tmp_path):
    run_page(page, tmp_path)


def test_the_planner_chooses_the_example_engine_where_it_is_cheapest(tmp_path):
    more_code = """
for a in weights, weights[::-1, :300].T, weights[:2, :2], weights * 1.0:
    plan = to.plan("ik,jk->ji", a, a[::-1], device="cpu")
    assert (plan(a, a[::-1]) == a[::-1] @ a.T).all()
    print("floating" in [step.engine for step in plan.steps], end=" ")
"""
    assert run_page("docs/adding-an-engine.md", tmp_path, more_code).split()[-4:] == ["True", "True", "False", "False"]


def test_the_scripts_and_cases_that_the_manual_names_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    named = {name for page in pages for name in re.findall(r"benchmarks/[\w/]+\.\w+", page.read_text(encoding="utf-8"))}
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_a_run_of_the_tests_ends_with_one_line_on_what_was_skipped(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text("""
import pytest

@pytest.mark.parametrize("n", range(3))
def test_gpu(n):
    pytest.skip("needs a GPU")

@pytest.mark.parametrize("name", ["absent_b", "absent_a.part"])
def test_library(name):
    pytest.importorskip(name)
""")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "conftest"]
    run = subprocess.run(command + ["-n", "1"] * bool(find_spec("xdist")), cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.splitlines()[-1] == "Skipped: needs a GPU (3); needs absent_a, absent_b (2)", (
        run.stdout + run.stderr
    )


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "plans/README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
