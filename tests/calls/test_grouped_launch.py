from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.programs import H100

from tensorops.arrays import read_one
from tensorops.builder.options import checked
from tensorops.calls.batches import gemm
from tensorops.calls.dispatcher import dispatcher_for
from tensorops.core.options import Options
from tensorops.core.problem import Scaling
from tensorops.core.target import Library

NVRTC = Library("nvrtc", (13, 0), 13, (75, 80, 90))


@pytest.mark.parametrize(
    ("architecture", "nvrtc", "is_grouped"), [(90, NVRTC, True), (130, NVRTC, False), (90, Library("nvrtc"), False)]
)
def test_a_gpu_without_our_kernels_gets_no_grouped_launch(architecture, nvrtc, is_grouped, monkeypatch):
    card = SimpleNamespace(target=replace(H100, architecture=architecture, driver=(13, 0)))
    monkeypatch.setattr(gemm, "get_device", lambda index: card)
    monkeypatch.setattr(gemm.libraries, "found", lambda name: nvrtc)
    monkeypatch.setattr(gemm.KernelLaunch, "of", lambda *arguments: None)
    dispatcher = dispatcher_for("ik,kj->ij", checked(Options(), 2), 1, gemm.MatrixCheck("N", "N"))
    members = [(read_one(np.ones((n, n)))[2],) * 2 for n in (2, 3)]
    assert (gemm.grouped_launch(dispatcher, members, False, Scaling.NONE) is not None) == is_grouped
