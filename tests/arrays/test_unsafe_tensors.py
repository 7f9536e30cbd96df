"""Tensors whose memory must not be read or written, on every road that a call can take."""

import pytest

import tensorops as to

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("left_bytes", [0, 4096])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_view_past_its_storage_is_refused(left_bytes, has_gradient, device):
    flat, x = torch.ones(16 + 300 * 30, device=device), torch.ones(30, 4, device=device, requires_grad=has_gradient)
    weight, transposed = flat[16:].view(300, 30), flat[16:].view(300, 30).T
    plan = to.plan("ij,jk->ik", weight, x)
    calls = [lambda: to.contract("ij,jk->ik", weight, x), lambda: plan(weight, x)]
    calls += [lambda: plan.map([(weight, x.detach())] * 3), lambda: to.contract("ji->ij", transposed)]
    calls += [lambda: to.contract("ij->ij", torch.ones(300, 30, device=device), out=weight)]
    for call in calls * 3:
        call()
    flat.untyped_storage().resize_(left_bytes)
    for call in calls:
        with pytest.raises(ValueError, match=r"has been freed|no memory to read"):
            call()


def test_an_inference_tensor_is_written_only_in_inference_mode(device):
    x = torch.ones(4, 4, device=device)
    plan = to.plan("ij,jk->ik", x, x)
    calls = [lambda out: to.contract("ij,jk->ik", x, x, out=out), lambda out: plan(x, x, out=out)]
    calls += [lambda out: plan.map([(x, x)] * 2, out=[out, out.clone()]), lambda out: to.matmul(x, x, out=out)]
    for call in calls:
        with torch.inference_mode():
            out = torch.zeros(4, 4, device=device)
            for _ in range(3):
                call(out)
            assert out.eq(4).all()
            out.zero_()
        with pytest.raises(ValueError, match="inference mode is off"):
            call(out)
        assert not out.any() and to.contract("ij->", out) == 0
