"""What is particular to PyTorch, JAX and the exchange protocols."""

import numpy as np
import pytest
from support.backends import needs_gpu

import tensorops as to
from tensorops.arrays import dlpack


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_lazy_conjugation_and_negation_count(torch, device):
    a = torch.complex(*torch.arange(12.0, device=device).reshape(2, 2, 3))
    assert torch.equal(to.contract("ij,kj->ik", a.conj(), a), a.conj() @ a.T)
    assert torch.equal(to.contract("ij->ji", a.conj(), conj=[0]), a.T)
    assert torch.equal(to.contract("ij,ij->i", a.conj().imag, a.real), -(a.imag * a.real).sum(1))
    out = torch.full((3, 2), 1j, device=device).conj()
    to.contract("ij->ji", a, out=out, beta=1)
    assert torch.equal(out, a.T - 1j)
    to.contract("ij->ji", a.real, out=out.imag)
    assert torch.equal(out.imag, a.real.T)


def test_a_plan_notices_every_way_in_which_a_tensor_differs_from_the_last(torch, device):
    a = torch.complex(*torch.arange(34.0, device=device).reshape(2, 17))
    usual, negated = a[:16].view(4, 4), torch._neg_view(a[:16].view(4, 4))
    plan = to.plan("ij->ji", usual)
    for other in (usual.conj(), negated, usual.T, a[1:].view(4, 4), usual.cpu(), usual.cpu().numpy()):
        assert torch.equal(plan(usual), usual.T) and torch.equal(plan(usual), usual.T)
        np.testing.assert_array_equal(to.arrays.to_host(plan(other)), to.arrays.to_host(other).T)
    for bad in (usual[:3], usual.real.contiguous()):
        plan(usual)
        with pytest.raises(to.TensorOpsError):
            plan(bad)
    assert not plan(usual).requires_grad and plan(usual.clone().requires_grad_()).requires_grad


def test_a_batch_notices_one_member_that_differs(torch, device):
    members = list(torch.arange(5 * 16.0, device=device).reshape(5, 4, 4))
    for odd in (members[2], members[2], members[2].T, torch._neg_view(members[2]), members[2][:3], members[2]):
        batch = [*members[:2], odd, *members[3:]]
        assert torch.equal(to.blas.gemm_batched(batch, members)[2], odd @ members[2])


def test_autograd_notices_that_out_was_written(torch, device):
    a, saved = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    loss = (a * saved).sum()
    to.contract("i->i", torch.zeros_like(saved), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert to.contract("i->i", saved + 1, out=torch.zeros_like(saved)).sum() == 3


def test_tensors_without_plain_memory_are_refused(torch):
    for tensor in (torch.eye(3).to_sparse(), torch.eye(3, device="meta")):
        with pytest.raises(to.TensorOpsError, match="memory"):
            to.contract("ij->ji", tensor)


def test_jax_arrays_cannot_be_out():
    jax = pytest.importorskip("jax")
    a = jax.numpy.ones(3)
    with pytest.raises(to.TensorOpsError, match="outside jit"):
        jax.jit(lambda x: to.contract("i->i", x, out=x))(a)
    with pytest.raises(to.TensorOpsError, match="writable"):
        to.contract("i->i", a, out=a)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def test_any_host_array_with_dlpack():
    a = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(to.contract("ij->ji", OnlyDLPack(a[:, ::2])), a[:, ::2].T)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "float16", "complex128"])
@pytest.mark.parametrize("version", [None, (1, 0)])
def test_dlpack_capsules_both_ways(dtype, version, torch):
    if version and torch.__version__ < "2.8":
        pytest.skip("PyTorch 2.7 reads no capsule of DLPack 1.0")
    tensor = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype))[1:, ::2].T
    capsule, pointer, layout, writable = dlpack.borrow(tensor, None)
    assert (pointer, layout.shape, layout.strides, layout.dtype, writable) == (
        tensor.data_ptr(),
        (3, 3),
        (2, 6),
        dtype,
        True,
    )
    again = torch.from_dlpack(dlpack.lend(capsule, pointer, layout, (1, 0), version))
    assert again.dtype == tensor.dtype and again.data_ptr() == pointer and torch.equal(again, tensor)


@needs_gpu
@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyInterface])
def test_any_device_array_with_a_protocol(wrap, torch):
    a, out = torch.arange(12.0, device="cuda").reshape(3, 4)[:, ::2], torch.ones(2, 3, device="cuda")
    np.testing.assert_array_equal(to.contract("ij->ji", wrap(a)).to_numpy(), a.T.cpu())
    to.contract("ij->ji", a, out=wrap(out), beta=1)
    assert torch.equal(out, a.T + 1)


@needs_gpu
def test_frameworks_take_a_device_array_without_a_copy(torch):
    cupy, values = pytest.importorskip("cupy"), np.asfortranarray(np.arange(6.0).reshape(2, 3))
    array = to.to_device(values)
    tensor, other = torch.from_dlpack(array), cupy.asarray(array)
    assert tensor.data_ptr() == other.data.ptr == array.__cuda_array_interface__["data"][0]
    del array
    np.testing.assert_array_equal(tensor.cpu(), values)


@needs_gpu
def test_the_cpu_can_be_asked_for_on_device_arrays(torch):
    a, out = torch.arange(12.0, device="cuda").reshape(3, 4), torch.ones(4, 6, device="cuda")
    assert torch.equal(to.contract("ij->ji", a, engine="cpu"), a.T)
    to.contract("ij->ji", a, out=out[:, ::2], beta=1, device="cpu")
    assert torch.equal(out[:, ::2], a.T + 1) and (out[:, 1::2] == 1).all()


@needs_gpu
def test_a_misaligned_device_array():
    cupy, values = pytest.importorskip("cupy"), np.arange(12.0).reshape(3, 4)
    raw = cupy.asarray(np.frombuffer(b"\0" + values.tobytes(), np.uint8))
    np.testing.assert_array_equal(to.contract("ij->ji", cupy.ndarray((3, 4), float, raw.data + 1)).get(), values.T)
