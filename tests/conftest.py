import math
import os
import re
import sys
import zlib
from collections import Counter

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("TENSOROPS_DEVICE", None)

from support import functions
from support.backends import ON_CPU, ON_GPU, make_backend, needs_gpu
from support.emulation import needs_compiler

import tensorops
from tensorops import native
from tensorops.calls.first_calls import by_numpy, by_pytorch
from tensorops.engines.cpu.compiled import fusing


def pytest_unconfigure(config):
    """End the run with one line on what was skipped, and why."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(config, "workerinput") or not reporter.stats.get("skipped"):
        return
    reasons = [report.longrepr[2].removeprefix("Skipped: ") for report in reporter.stats["skipped"]]
    imports = {reason: re.match(r"could not import '(\w+)", reason) for reason in reasons}
    libraries = "needs " + ", ".join(sorted({match[1] for match in imports.values() if match}))
    counts = Counter(libraries if imports[reason] else reason for reason in reasons)
    reporter.write_line("Skipped: " + "; ".join(f"{reason} ({count})" for reason, count in counts.most_common()))


@pytest.fixture
def without_cpu_loops(monkeypatch):
    """As an install without a compiler. No choice that was made with the loops is remembered, or the other way."""
    monkeypatch.setattr(native, "cpu_loops", None)
    tensorops.cache_clear()
    yield
    tensorops.cache_clear()


@pytest.fixture
def without_cpu_fusion(monkeypatch):
    """Intermediates on the CPU take memory, as those of steps that cannot run block by block do."""
    monkeypatch.setattr(fusing, "_LEAST_SAVED_BYTES", math.inf)
    tensorops.cache_clear()
    yield
    tensorops.cache_clear()


@pytest.fixture(autouse=True)
def no_first_calls(monkeypatch):
    """Most tests call an expression once, and it is our own code that they should meet."""
    monkeypatch.setattr(by_numpy, "_SET_UP_MICROSECONDS", 0)
    monkeypatch.setattr(by_pytorch, "_SET_UP_SECONDS", 0)


@pytest.fixture
def spy(monkeypatch):
    """`spy(owner, name)` gives a list that collects the positional arguments of every later call of that function."""

    def spy(owner, name):
        calls, function = [], getattr(owner, name)

        def recording(*arguments, **options):
            calls.append(arguments)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, recording)
        return calls

    return spy


@pytest.fixture(autouse=True, scope="session")
def private_disk_cache(tmp_path_factory):
    """What an earlier run has tuned would change this one. The workers of one run share their kernels."""
    own = tmp_path_factory.getbasetemp()
    os.environ["TENSOROPS_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


@pytest.fixture(autouse=True)
def seeded_torch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int(os.environ.get("TENSOROPS_TEST_SEED", 0)))


@pytest.fixture
def rng(request):
    """Seeded by the test's name, and by TENSOROPS_TEST_SEED for a run on fresh problems."""
    return np.random.default_rng(
        [zlib.crc32(request.node.name.encode()), int(os.environ.get("TENSOROPS_TEST_SEED", 0))]
    )


@pytest.fixture(params=ON_CPU + ON_GPU)
def backend(request):
    return make_backend(request.param)


@pytest.fixture(params=functions.ON_CPU + functions.ON_GPU)
def library(request):
    with functions.make_library(request.param) as made:
        yield made


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("emulated", marks=needs_compiler), pytest.param("cuda", marks=needs_gpu)])
def on_gpu(request):
    return request.param == "cuda"


@pytest.fixture
def no_call_is_small(monkeypatch):
    """The drop-in would hand the tests' tiny tensors back to PyTorch where they need gradients, and plain products."""
    monkeypatch.setattr("tensorops.api.torch.choosing._FEWEST_WITH_GRADIENTS", (0, 0))
    monkeypatch.setattr("tensorops.api.torch.choosing._FEWEST_IN_A_PRODUCT", (2**62, 2**62))
