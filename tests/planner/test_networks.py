"""Paths for many operands."""

import os
import subprocess
import sys

import cotengra
import numpy as np
import opt_einsum
import pytest
from support.problems import ROOT

import tensorops as to
from tensorops.planner.paths import annealing, candidates, networks


def lattice(side, extent):
    """The interleaved arguments of a square lattice of tensors, with no open modes."""
    arguments = []
    for row, column in np.ndindex(side, side):
        neighbours = [(row + i, column + j) for i, j in ((-1, 0), (1, 0), (0, -1), (0, 1))]
        modes = [str(sorted([(row, column), other])) for other in neighbours if min(other) >= 0 and max(other) < side]
        arguments += [to.TensorDescriptor(modes, [extent] * len(modes), "float64"), modes]
    return arguments


def test_a_costly_network_gets_a_better_path_than_the_greedy_one(monkeypatch):
    monkeypatch.setitem(networks._MOST_SECONDS, "auto", 1)
    assert (
        to.plan(*lattice(5, 20), device="cpu").flops < to.plan(*lattice(5, 20), optimize="greedy", device="cpu").flops
    )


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


def searched():
    """With time for each kind of round, without slices and with them."""
    inputs = cotengra.utils.lattice_equation([4, 4])[0]
    terms = [frozenset(map(ord, term)) for term in inputs]
    network = terms, frozenset(), [100] * 128
    networks._MOST_SECONDS["auto"] = 1.5
    found = networks.search(*network, "auto", 1000)
    return found, [(path, sorted(modes)) for path, modes in annealing.search(found[0], *network, 10**6, "auto", 0.5)]


def test_every_process_finds_the_same_path_and_slices():
    answers = {
        subprocess.check_output(
            [sys.executable, "-c", "import test_networks; print(test_networks.searched())"],
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)},
            cwd=ROOT / "tests/planner",
        )
        for seed in "12"
    }
    assert len(answers) == 1


def test_a_deep_tree_is_sliced():
    """Taken row by row, this lattice is deeper than a recursion can go."""
    terms = [frozenset(map(ord, term)) for term in cotengra.utils.lattice_equation([80, 5])[0]]
    extents, path = [2] * (1 + max(map(max, terms))), candidates(terms, frozenset(), [], False, 1)[0]
    extents[large := max(terms[200])] = 1000
    assert annealing.slices_of(path, terms, frozenset(), extents, 64) == {large}


@pytest.mark.parametrize(
    ("optimize", "message"),
    [
        (lambda *_: None, "returned None, which is no path"),
        (lambda *_: [(0.0, 1.0), (0, 1)], "which is no path"),
        (cotengra.ContractionTree, "optimize must be"),
        (cotengra.ContractionTree(["i", "ij", "j"], "", {"i": 2, "j": 2}), "the tree is incomplete"),
    ],
)
def test_what_gives_no_path_is_refused(optimize, message):
    with pytest.raises(to.TensorOpsError, match=message):
        to.contract("i,ij,j->", np.ones(2), np.ones((2, 2)), np.ones(2), optimize=optimize)
