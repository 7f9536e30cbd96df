"""Paths for many operands."""

import os
import subprocess
import sys

import numpy as np
import opt_einsum
from support.problems import ROOT

import tensorops as to


def lattice(side, extent):
    """The interleaved arguments of a square lattice of tensors, with no open modes."""
    arguments = []
    for row, column in np.ndindex(side, side):
        neighbours = [(row + i, column + j) for i, j in ((-1, 0), (1, 0), (0, -1), (0, 1))]
        modes = [str(sorted([(row, column), other])) for other in neighbours if min(other) >= 0 and max(other) < side]
        arguments += [to.TensorDescriptor(modes, [extent] * len(modes), "float64"), modes]
    return arguments


def test_a_costly_network_gets_a_better_path_than_the_greedy_one():
    assert to.plan(*lattice(7, 6), device="cpu").flops < to.plan(*lattice(7, 6), optimize="greedy", device="cpu").flops


def test_searched_paths_give_the_right_value(rng):
    """With a mode in many operands, an open one, a scalar, and a part that is joined to nothing."""
    terms = ["abz", "bcz", "cd", "dez", "ef", "fga", "gh", "hiy", "ib", "", "jk", "kj", "c"]
    operands = [rng.integers(-2, 3, [3] * len(term)).astype(float) for term in terms]
    operands[9] += 5
    subscripts = ",".join(terms) + "->yz"
    expected = opt_einsum.contract(subscripts, *operands)
    assert expected.any()
    for optimize in ("auto", "hq"):
        np.testing.assert_array_equal(to.contract(subscripts, *operands, optimize=optimize), expected)


def test_every_process_finds_the_same_path():
    script = "import tensorops as to, test_networks as t; print(to.plan(*t.lattice(7, 8), device='cpu').path)"
    paths = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=ROOT / "tests/planner",
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for seed in "12"
    }
    assert len(paths) == 1
