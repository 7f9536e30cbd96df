"""Programs that PyTorch exported under earlier releases. The files in stored/ are never rewritten."""

import subprocess
import sys

import pytest
from support.problems import ROOT

pytest.importorskip("torch", "2.9")  # Older ones cannot open the archive.

SCRIPT = """
import sys, torch, tensorops.autograd
program = torch.export.load(sys.argv[1])
lowered = program.run_decompositions()
assert "torch.ops.tensorops" not in lowered.graph_module.code
for block in (program.module(), lowered.module()):
    x, w = torch.tensor([[1.0, 2, -1], [0, 3, 1]], requires_grad=True), block.w
    squares, best = block(x)
    expected = (x @ w @ w.T @ w).square().sum(1)
    assert torch.equal(squares, expected) and torch.equal(best, (x[:, None] + x).amax(2))
    for got, want in zip(*(torch.autograd.grad(result.sum(), (x, w)) for result in (squares, expected))):
        assert torch.equal(got, want)
"""


@pytest.mark.parametrize("release", ["b91bee3", "9607d2d"])
def test_an_exported_program_runs_lowers_and_has_gradients(release):
    """In a new process, where only the import of tensorops.autograd registers the operator."""
    file = ROOT / f"tests/stored/exported_{release}.pt2"
    run = subprocess.run([sys.executable, "-c", SCRIPT, file], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
