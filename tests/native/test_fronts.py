"""Calls that begin in C give what Python gives, and their objects still pass for functions."""

import inspect
import pickle
import pydoc
import sys

import numpy as np
import pytest

import tensorops as to
from tensorops import native

pytestmark = pytest.mark.skipif(native.call_path is None, reason="the compiled path is not built")


def python_frames(call):
    """Those of the package that a known call enters."""
    for _ in range(3):
        call()
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_globals["__name__"]))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [name for name in entered if name.startswith("tensorops.api")]


def test_known_calls_enter_no_function_of_the_api():
    x, out = np.ones((3, 3)), np.ones((3, 3))
    plan = to.plan("ij,jk->ki", x, x)
    for call in (
        lambda: to.contract("ij,jk", x, x),
        lambda: to.contract("ij,jk", x, x, out=out, alpha=0.5, beta=1, stream=None, order="C"),
        lambda: to.contract(x, ["a", "bb"], x, ["bb", ...]),
        lambda: to.einsum(x, (0, 1), x, [1, 2], (0, 2), optimize=True),
        lambda: plan(x, x, out=out, workspace=None),
    ):
        assert not python_frames(call)
    assert python_frames(lambda: to.contract("ij,jk", x, x, order="F"))


def test_no_call_is_taken_for_a_known_one_that_it_resembles(rng):
    a, b = rng.integers(-3, 4, (2, 3, 3)).astype(float)
    for _ in range(4):
        for arguments in ((a, [0, 1], b, [1, 2]), (a, [0, 1], b, [1, 2], [2, 0]), (a, [0, 1], b, [1, 2], [])):
            np.testing.assert_array_equal(to.einsum(*arguments), np.einsum(*arguments))
        assert to.contract("ij,jk", a, b).dtype == "float64"
        assert to.contract("ij,jk", a, b, dtype="complex128").dtype == "complex128"
        assert to.einsum("ij,jk", a.T, b.T).flags.f_contiguous and to.contract("ij,jk", a.T, b.T).flags.c_contiguous
        with pytest.raises(TypeError, match="a mode is a string or an integer"):
            to.einsum(a, [0, 1.0], b, [1, 2])
        with pytest.raises(TypeError, match="unexpected keyword"):
            to.contract("ij,jk", a, b, outs=None)


@pytest.mark.parametrize("function", [to.contract, to.einsum])
def test_they_pass_for_functions(function):
    assert pickle.loads(pickle.dumps(function)) is function and inspect.isroutine(function)
    assert "out" in inspect.signature(function).parameters
    assert function.__doc__.splitlines()[0] in pydoc.render_doc(function)
