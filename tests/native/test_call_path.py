"""The extension. .ci/run also runs this file under the address and undefined-behaviour sanitizers."""

import functools
import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.backends import make_backend, needs_gpu
from support.problems import make_case, random_case
from support.tiers import settle

import tensorops as to
from tensorops import native
from tensorops.api import contraction
from tensorops.arrays import to_host
from tensorops.calls import binding, dispatcher

pytestmark = pytest.mark.skipif(native.call_path is None, reason="needs the extension")
ON_GPU = [pytest.param(kind, marks=needs_gpu) for kind in ("torch-cuda", "cupy-cuda")]


def make_known(call):
    for _ in range(4):
        for _ in range(10):
            to_host(call())
        settle()


def test_known_calls_never_reach_the_dispatcher(spy):
    to.cache_clear()  # An earlier test may have left these expressions with forms for other extents.
    a, b = np.arange(6.0).reshape(2, 3), np.ones((3, 4))
    calls = {
        lambda x: to.contract("ij,jk->ik", x, b): lambda x: x @ b,
        lambda x: to.einsum("ij->j", x): lambda x: x.sum(0),
        lambda x: to.tensordot(x, b, ([1], [0])): lambda x: x @ b,
        lambda x: to.matmul(x, b): lambda x: x @ b,
        to.transpose: np.transpose,
    }
    for call in calls:
        call(a), call(np.ones((4, 3)))
    slow, before, taller = spy(dispatcher.Dispatcher, "call"), to.cache_info().hits, np.arange(15.0).reshape(5, 3)
    assert all(np.array_equal(call(taller), expected(taller)) for call, expected in calls.items())
    assert not slow and to.cache_info().hits == before + len(calls)


def test_einsum_keeps_its_rule_for_the_order():
    a = np.ones((3, 4))
    for x in (a, np.asfortranarray(a)) * 3:
        assert to.einsum("ij,ij->ij", x, x).flags.c_contiguous == x.flags.c_contiguous


def test_what_has_no_signature_takes_the_dispatcher():
    arrays = [np.ones((1,) * 40)] * 70
    assert to.contract(",".join(["..."] * 70) + "->...", *arrays).shape == (1,) * 40
    for operands in ([np.ones(2)], (np.ones(2, "M8[s]"),), (None,), tuple(arrays) * 300, (np.ones(0),)):
        assert native.call_path.key("call_key", operands, None, 1, 0, False, False) is None
    with pytest.raises(TypeError, match="unhashable"):
        native.call_path.run([], (), None, 1, 0, False, {})


@pytest.mark.parametrize("kind", ["numpy-cpu", *ON_GPU])
def test_a_million_calls_leak_no_references(kind):
    put = make_backend(kind).put
    a, wrong, out = put(np.ones(2)), put(np.ones(3)), put(np.ones(()))
    make_known(lambda: to.contract("i,i->", a, a))
    make_known(lambda: to.contract("i,i->", a, a, out=out))

    def counts():
        gc.collect()
        # From Python 3.12 on these never die, and their counts drift under an extension that was built for 3.11.
        constants = (None, True, False) if sys.version_info < (3, 12) else ()
        return np.array([*map(sys.getrefcount, (a, wrong, out, *constants)), sys.getallocatedblocks()])

    before = counts()
    for _ in range(1_000_000):
        to.contract("i,i->", a, a)
    for _ in range(2000):
        to.contract("i,i->", a, a, out=out)
        with pytest.raises(ValueError):
            to.contract("i,i->", a, wrong)
    settle()
    growth = counts() - before
    assert not growth[:3].any() and abs(growth[3:]).max() < 1000


def test_what_an_entry_passes_to_the_libraries():
    """In a process of its own, since it gives the extension functions that only take notes."""
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("noted_launches.py")], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "checked\n"), done.stderr


@pytest.mark.parametrize("kind", ON_GPU)
def test_a_network_of_many_operands_takes_the_compiled_path(kind, rng, spy):
    arrays, put = [np.eye(24)[rng.permutation(24)] for _ in range(150)], make_backend(kind).put
    operands = list(map(put, arrays))
    plan = to.plan(*(part for n, x in enumerate(operands) for part in (x, [n, n + 1])), optimize=False)
    make_known(lambda: plan(*operands))
    slow = spy(binding.Binding, "run")
    np.testing.assert_array_equal(to_host(plan(*operands[::-1])), functools.reduce(np.matmul, arrays[::-1]))
    assert not slow


@pytest.mark.parametrize("kind", ON_GPU)
def test_launches_from_c_agree_with_numpy(kind, rng, spy, monkeypatch):
    monkeypatch.setenv("TENSOROPS_DETERMINISTIC", "1")  # Nothing is reviewed then.
    backend, slow = make_backend(kind), spy(binding.Binding, "run")
    for dtype in ["float32", "float64", "complex64", "float16"] * 12:
        case = random_case(rng, dtype, negative=False, sizes=(2, 3, 8, 17), modes=5, operands=int(rng.integers(1, 4)))
        case.options = {"conj": case.options.get("conj", ())}
        operands, out = [backend.put(x) for x in case.operands], None if case.out is None else backend.put(case.out)
        slow.clear()
        for _ in range(4):
            result = to.contract(case.subscripts, *operands, out=out, **case.options)
            case.check(to_host(result), case.expected())
            result[...] = 0
        assert len(slow) <= 2


@pytest.mark.parametrize("kind", ON_GPU)
def test_new_extents_of_a_known_structure_stay_in_c(kind, rng, spy):
    backend, slow = make_backend(kind), spy(binding.Binding, "run")
    expressions = "bqhk,bshk->bhqs", "qhs->shq", "qs,sh->hqs", "qs,qs->", "qh,hs,sk->kq", "qsb,sqb->bq"
    for subscripts, dtype in zip(expressions * 2, ["float16", "complex64", "float64", "float32", "int32"] * 3):
        for _ in range(40):
            extents = {"b": 2, "h": 24, "k": 32, "q": int(rng.integers(128, 256)), "s": int(rng.integers(64, 128))}
            case = make_case(rng, subscripts, extents, dtype)
            case.options = {}
            case.check(to_host(to.contract(subscripts, *map(backend.put, case.operands))), case.expected())
            settle()
    assert len(slow) < 12 * 8


def test_known_differentiated_calls_keep_their_meaning(spy):
    torch = pytest.importorskip("torch")
    slow = spy(contraction, "through_torch")
    for n in (4, 5, 6, 7):
        a, b = torch.randn(n, 4, requires_grad=True), torch.randn(4, n)
        torch.testing.assert_close(
            *(torch.autograd.grad(f("ij,jk->ik", a, b).sum(), a) for f in (to.einsum, torch.einsum))
        )
    assert len(slow) == 1 or not hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast("cpu", dtype):
            assert to.einsum("ij,jk->ik", a, b).dtype == dtype
        with torch.no_grad():
            assert not to.einsum("ij,jk->ik", a, b).requires_grad
        assert to.einsum("ij,jk->ik", a, b.numpy()).dtype == torch.float32
    with pytest.raises(ValueError, match="mode 'j'"):
        to.einsum("ij,jk->ik", a, torch.randn(5, 7))


@pytest.mark.parametrize("second", ["float32", "bfloat16", "bool"])
def test_known_calls_under_autocast_give_the_right_values_and_gradients(second):
    torch = pytest.importorskip("torch")
    a = torch.randn(5, 6, requires_grad=True)
    b = torch.randint(2, (6, 7)).to(getattr(torch, second))
    expected = a.detach().bfloat16().double() @ b.double(), b.double().sum(1).expand(5, 6)
    for _ in range(4):
        with torch.autocast("cpu", torch.bfloat16):
            result = to.contract("ij,jk->ik", a, b)
        (gradient,) = torch.autograd.grad(result.sum(), a)
        torch.testing.assert_close((result, gradient), (expected[0].bfloat16(), expected[1].float()))


def test_eager_gradients_do_not_load_the_compiler():
    pytest.importorskip("torch")
    script = """
import sys, torch, tensorops as to
a = torch.ones(3, 3, requires_grad=True)
with torch.autocast("cpu"):
    to.einsum("ij,jk,kl", a, a, a).sum().backward()
    to.contract("ij->ji", a.detach(), out=torch.empty(3, 3))
assert a.grad is not None and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_gpu
def test_a_known_call_still_sees_what_pytorch_is_doing():
    torch = pytest.importorskip("torch")
    a = torch.randn(64, 64, device="cuda", dtype=torch.complex64)
    real = torch.randn(64, 64, device="cuda")
    for x in (a, real):
        make_known(lambda x=x: to.contract("ij,jk->ik", x, x))
        make_known(lambda x=x: to.contract("ij->ji", x, out=torch.empty_like(x)))
    torch.testing.assert_close(to.contract("ij,jk->ik", a.conj(), a), a.conj() @ a, atol=1e-3, rtol=1e-3)
    assert to.contract("ij,jk->ik", real.clone().requires_grad_(), real).requires_grad
    with torch.autocast("cuda", torch.bfloat16):
        assert to.contract("ij,jk->ik", real, real).dtype == torch.bfloat16
    with torch.autograd.forward_ad.dual_level():
        dual = to.contract("ij,jk->ik", torch.autograd.forward_ad.make_dual(real, real), real)
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent is not None
    expected, version = real.T.clone(), real._version
    assert torch.equal(to.contract("ij->ji", real, out=real), expected) and real._version > version
