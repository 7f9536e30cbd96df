"""The examples check their own answers."""

import re
import subprocess
import sys

import pytest
from support.problems import ROOT


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(example, tmp_path):
    for library in ("dask", "e3nn", "torch", "tenpy", "pyscf"):
        if re.search(rf"(import|from) {library}\b", (ROOT / "examples" / example).read_text()):
            pytest.importorskip(library)
    run = subprocess.run([sys.executable, ROOT / "examples" / example], capture_output=True, text=True)
    assert run.returncode == 0 and re.search("matches (NumPy|e3nn)", run.stdout), run.stdout + run.stderr


def test_info_names_the_gpu_or_what_is_missing():
    output = subprocess.run(
        [sys.executable, "-m", "tensorops", "info"], capture_output=True, text=True, check=True
    ).stdout
    assert ("cuda:0" in output) != ("no GPU" in output) and "cuTENSOR" in output
