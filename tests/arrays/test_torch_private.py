"""Without any one of PyTorch's private names, calls still give the right values and gradients."""

import re

import pytest
from support.problems import ROOT

import tensorops as to
from tensorops.arrays import torch_private

torch = pytest.importorskip("torch")
NAMES = re.findall(r'"(_[\w.]+)"', (ROOT / "tensorops/arrays/torch_private.py").read_text())


@pytest.mark.parametrize("name", [name for name in NAMES if torch_private._find(torch._C, name) is not None])
def test_a_missing_name_has_a_stand_in(name, device, monkeypatch):
    find, present = torch_private._find, torch_private.internals()
    monkeypatch.setattr(torch_private, "_find", lambda root, path: None if path == name else find(root, path))
    for attribute, value in vars(torch_private.Internals(torch)).items():
        monkeypatch.setattr(present, attribute, value)
    to.cache_clear()
    a, out = torch.arange(4.0, device=device).view(2, 2), torch.empty(2, 2, device=device)
    version = out._version
    assert torch.equal(to.contract("ij,jk", a, a, out=out), a @ a) and out._version > version
    assert torch.equal(to.plan("ij,jk", a, a)(a, a), a @ a)
    assert torch.equal(torch.func.grad(lambda x: to.contract("ij,ij", x, x))(a), 2 * a)
    assert torch.equal(torch.autograd.grad(to.contract("ij,ij", a.requires_grad_(), a), a)[0], 2 * a)
    with torch.autograd.graph.save_on_cpu():
        assert present.may_recompute()
    assert not present.may_recompute()
    to.cache_clear()


def test_no_other_module_uses_a_private_name():
    for file in (ROOT / "tensorops").rglob("*.py"):
        uses = re.findall(r"\b(?:torch|forward_ad)(?:\.\w+)*\._[A-Za-z]\w*", file.read_text())
        assert not uses or file.name == "torch_private.py", (file, uses)
