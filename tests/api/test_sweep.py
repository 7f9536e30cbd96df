"""A slice of the problems that `python -m support.sweep` runs by the hundred thousand."""

import os
from collections import Counter
from importlib.util import find_spec

import numpy as np
import pytest
from support.scale import scaled
from support.sweep import checking
from support.sweep.drawing import draw, kind_of

SEED = int(os.environ.get("TENSOROPS_TEST_SEED", 0))


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("TENSOROPS_DEVICE", "cpu")


def problems(numbers):
    return (own for own in (draw(SEED, n) for n in numbers) if not own.in_torch or find_spec("torch"))


@pytest.mark.parametrize("part", range(2))
def test_random_problems_agree_with_long_double(part):
    outcomes = Counter()
    for problem in problems(range(part, scaled(600, 20_000), 2)):
        try:
            outcomes[checking.check(problem)] += 1
        except Exception as error:
            error.add_note(repr(problem))
            raise
    assert outcomes["refused"] < outcomes.total() / 10


FAULTS = {
    "lost digits": lambda x: x * (1 + 2000 * np.finfo(x.dtype).eps),
    "lost specials": lambda x: np.where(np.isfinite(x), x, 0),
    "lost subnormals": lambda x: np.where(np.abs(x) < np.finfo(x.dtype).tiny, 0, x),
}


@pytest.mark.parametrize("fault", FAULTS)
@np.errstate(all="ignore")
def test_a_wrong_result_would_be_noticed(fault, monkeypatch):
    function_of, changed, noticed = checking.function_of, [], 0

    def faulty(*arguments):
        function = function_of(*arguments)

        def call(*operands):
            right = np.asarray(function(*operands))
            wrong = np.asarray(FAULTS[fault](right), right.dtype)
            changed.append(not np.array_equal(right, wrong, equal_nan=True))
            return wrong

        return call

    monkeypatch.setattr(checking, "function_of", faulty)
    tried = 0
    for problem in problems(range(1500)):
        is_float = kind_of(problem.dtype) in "fc" and np.dtype(problem.dtype).itemsize > 2
        if is_float and not problem.in_torch and problem.out is None and problem.front != "plan":
            try:
                checking.check(problem)
            except AssertionError:
                noticed += 1
            tried += any(changed)
            changed.clear()
    assert noticed > tried / 2
