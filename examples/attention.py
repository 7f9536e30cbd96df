"""Grouped-query attention with named modes; with PyTorch installed, its gradient too."""

from importlib.util import find_spec

import numpy as np

import tensorops as to

SCORES = "batch query group head dim, batch key group dim -> batch group head query key"
MIX = "batch group head query key, batch key group dim -> batch query group head dim"


def attend(q, k, v, exp):
    weights = exp(to.contract(SCORES, q, k, alpha=q.shape[-1] ** -0.5))
    return to.contract(MIX, weights / weights.sum(-1)[..., None], v)


rng = np.random.default_rng(0)
q, (k, v) = rng.standard_normal((2, 48, 4, 3, 32)), rng.standard_normal((2, 2, 64, 4, 32))
weights = np.exp(np.einsum("bqghd,bkgd->bghqk", q, k) / np.sqrt(32))
weights /= weights.sum(-1, keepdims=True)
np.testing.assert_allclose(attend(q, k, v, np.exp), np.einsum("bghqk,bkgd->bqghd", weights, v), atol=1e-12)

if find_spec("torch"):
    import torch

    tensors = [torch.tensor(x, device="cuda" if to.device_count() and torch.version.cuda else "cpu") for x in (q, k, v)]
    attend(*tensors[:2], tensors[2].requires_grad_(), torch.exp).sum().backward()
    np.testing.assert_allclose(tensors[2].grad[..., 0].cpu(), np.einsum("bghqk->bkg", weights))
print("The attention matches NumPy.")
