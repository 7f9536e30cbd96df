"""Bad input gets our own error, of the built-in kind that NumPy raises, and a message that names the cause."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.backends import HAS_GPU

import tensorops as to

A, B = np.ones((2, 3)), np.ones((3, 4))
READ_ONLY = np.broadcast_to(0.0, (2, 4))
OVERLAPPING = np.lib.stride_tricks.as_strided(np.zeros(8), (2, 4), (8, 8))


def refused(kind, message, function, *arguments, **options):
    with pytest.raises(kind, match=message) as caught:
        function(*arguments, **options)
    assert isinstance(caught.value, to.TensorOpsError)


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ik,jk->ij", r"mode 'k' has extent 3 in operand 0 \('ik', shape \(2, 3\)\) but 4 in operand 1"),
        ("ii,kj", "both extent 2 and 3 in operand 0"),
        ("i1,1j", "'1' in 'i1' cannot label"),
        ("ik", "name 1 operand.* but 2"),
        ("ikl,kj", r"names 3 mode.* shape \(2, 3\)"),
        ("ik,kj->iz", "'z' of the output"),
        ("ik,kj->ii", "appears 2 times"),
        ("...k,kj->j", "output needs '...'"),
        ("i.k,kj", "not part of an ellipsis"),
    ],
)
def test_bad_subscripts(subscripts, message):
    refused(ValueError, message, to.contract, subscripts, A, B)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"beta": 1}, ValueError, "needs out"),
        ({"alpha": 1j}, TypeError, "complex but the result is float64"),
        ({"alpha": "2"}, TypeError, "alpha must be a number"),
        ({"alpha": np.ones(2)}, TypeError, "alpha must be a number"),
        ({"dtype": "float32"}, TypeError, "operand 0 is float64"),
        ({"dtype": "no such"}, TypeError, "not a type"),
        ({"casting": "any"}, ValueError, "casting must be one of"),
        ({"order": "K"}, ValueError, "order must be one of"),
        ({"order": ["C"]}, ValueError, "order cannot be"),
        ({"precision": "half"}, ValueError, "precision must be one of"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"engine": "blas"}, ValueError, "engine must be one of"),
        ({"engine": "cublas", "device": "cpu"}, ValueError, "cannot run on"),
        ({"conj": (2,)}, ValueError, "positions among the 2"),
        ({"conj": True}, ValueError, "positions of operands"),
        ({"optimize": "best"}, ValueError, "optimize='best' is unknown"),
        ({"optimize": [(0, 2)]}, ValueError, "does not pick from the 2"),
        ({"optimize": []}, ValueError, "leaves 2"),
        ({"memory_limit": "lots"}, ValueError, "memory_limit must be"),
        ({"stream": "mine"}, ValueError, "stream must be"),
        ({"out": np.zeros((4, 2))}, ValueError, r"out has shape \(4, 2\) but the result 'ij' has \(2, 4\)"),
        ({"out": np.zeros((2, 4), "float32")}, TypeError, "out of type float32"),
        ({"out": READ_ONLY}, ValueError, "overlap|writable"),
        ({"out": OVERLAPPING}, ValueError, "may overlap"),
        ({"out": [[0.0] * 4] * 2}, TypeError, "writable"),
    ],
)
def test_bad_options(options, kind, message):
    refused(kind, message, to.contract, "ik,kj->ij", A, B, **options)


def test_bad_operands():
    refused(TypeError, "type object is not supported", to.contract, "i", np.array([None]))
    refused(ValueError, "cannot be read as an array", to.contract, "ij", [[1, 2], [3]])
    refused(TypeError, "lose its mask", to.contract, "i", np.ma.array([1, 2], mask=[0, 1]))
    refused(TypeError, "does not fit a result of type int64", to.contract, "i", [1, 2], alpha=0.5)
    refused(TypeError, "only plan takes", to.contract, "i", to.TensorDescriptor("i", (2,), "float32"))
    refused(TypeError, "too large", to.contract, "i", [1.0], alpha=10**400)
    refused(TypeError, "b_list must be a sequence", to.blas.gemm_batched, [A], None)
    refused(ValueError, "list of modes", to.contract, A, 3)


def test_a_refused_call_leaves_out_untouched(device):
    out = np.full((2, 4), 7.0)
    refused(TypeError, "complex", to.contract, "ik,kj->ij", A, B, out=out, beta=1j, device=device)
    assert (out == 7).all()


def test_what_could_never_finish_is_refused():
    long = np.broadcast_to(1.0, (2**31, 2**28))
    refused(ValueError, "past the limit", to.contract, "ij->", long)
    refused(ValueError, "more than the limit", to.contract, "ij,kl->ijkl", long, long)


def test_a_library_error_survives_pickling():
    error = pickle.loads(pickle.dumps(to.LibraryError("cuBLAS", "CUBLAS_STATUS_NOT_SUPPORTED")))
    assert isinstance(error, RuntimeError) and error.status in str(error)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_is_an_error(monkeypatch):
    for options in ({"device": "cuda"}, {"engine": "cutensor"}):
        refused(RuntimeError, "no GPU can be used", to.contract, "ij->ji", A, **options)
    refused(RuntimeError, "no GPU can be used", to.to_device, A)
    refused(RuntimeError, "no GPU can be used", to.Stream)
    to.contract("ij->ji", A)
    monkeypatch.setenv("TENSOROPS_DEVICE", "cuda")
    refused(RuntimeError, "no GPU can be used", to.contract, "ij->ji", A)


def test_a_small_problem_imports_no_framework_and_no_driver():
    script = """
import sys, numpy, tensorops
tensorops.plan("ij,jk", numpy.ones((9, 9)), numpy.ones((9, 9)))
print(*sorted({"torch", "cupy", "jax", "cuda.bindings", "nvmath"} & set(sys.modules)), end="")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to.contract("," * 100_000, *[1.0] * 100_001), "100,001 operands, past the limit of 100,000"),
        (lambda: to.plan(*[1.0, []] * 100_001), "100,001 operands, past the limit of 100,000"),
        (lambda: to.contract(" " * 2_000_001, 1.0), "past the limit of 2,000,000"),
        (lambda: to.contract("i" * 1001, 1.0), "limit of 1,000 modes"),
        (lambda: to.contract(1.0, itertools.count()), "limit of 1,000 modes"),
        (lambda: to.TensorDescriptor("i", itertools.repeat(1), "float32"), "limit of 1,000 modes"),
    ],
)
def test_the_stated_limits(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("function", [to.contract, to.einsum])
@pytest.mark.parametrize("subscripts", ["", "i", "i,i->"])
def test_a_call_with_no_operand_says_so(function, subscripts):
    with pytest.raises(ValueError, match="operand"):
        function(subscripts)
