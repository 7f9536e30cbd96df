import os
import shutil
import zlib

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("TENSOROPS_DEVICE", None)

from support.backends import ON_CPU, ON_GPU, make_backend, needs_gpu


@pytest.fixture(autouse=True, scope="session")
def private_disk_cache(tmp_path_factory):
    os.environ.setdefault("TENSOROPS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def rng(request):
    """Seeded by the test's name, and by TENSOROPS_TEST_SEED for a run on fresh problems."""
    return np.random.default_rng(
        [zlib.crc32(request.node.name.encode()), int(os.environ.get("TENSOROPS_TEST_SEED", 0))]
    )


@pytest.fixture(params=ON_CPU + ON_GPU)
def backend(request):
    return make_backend(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++ to run kernels on the host")


@pytest.fixture(params=[pytest.param("emulated", marks=needs_compiler), pytest.param("cuda", marks=needs_gpu)])
def on_gpu(request):
    return request.param == "cuda"
