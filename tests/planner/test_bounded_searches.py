"""No name of a search takes time that grows exponentially with the operands."""

import itertools

import numpy as np
import opt_einsum
import pytest
from support.problems import random_network

import tensorops as to
from tensorops.planner import paths
from tensorops.planner.paths import exhaustive

NAMES = ["optimal", "OPTIMAL", "branch-all", "branch-2", "dp", "dynamic-programming", "auto-hq", ("optimal", 10**9)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("count", [11, 16])
def test_opt_einsums_exponential_code_is_not_asked(count, name, monkeypatch):
    monkeypatch.setattr(paths, "_ask", lambda *_: pytest.fail("opt_einsum was asked"))
    star = [item for n in range(count) for item in (np.array([[1, 0], [1, 1]]), [count, n])]
    assert to.contract(*star, [], optimize=name) == 1 + 2**count


@pytest.mark.parametrize("count", [7, 9, 14])
def test_the_path_is_still_the_best(count, rng):
    subscripts, extents = random_network(rng, count, (2, 3, 5))
    shapes = [[extents[mode] for mode in term] for term in subscripts.split("->")[0].split(",")]
    tensors = [to.TensorDescriptor(range(len(shape)), shape, "float64") for shape in shapes]
    path = to.plan(subscripts, *tensors, optimize="optimal", device="cpu").path

    def work(path):
        info = opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=path)[1]
        return sum(np.prod([extents[m] for m in set(step[2]) if m in extents]) for step in info.contraction_list)

    assert work(path) <= work("dp")


def test_a_dense_network_is_not_searched_exhaustively():
    edges = list(itertools.combinations(range(14), 2))
    terms = [frozenset(n for n, edge in enumerate(edges) if vertex in edge) for vertex in range(14)]
    assert exhaustive.least_arithmetic(terms, frozenset(), [2] * len(edges)) is None
