import tracemalloc

import numpy as np
import pytest

import tensorops as to


@pytest.mark.parametrize(("extent", "limit_mib", "is_tuned"), [(2000, 1, False), (100, 1, True), (1000, 48, True)])
def test_tuning_stays_near_the_limit(extent, limit_mib, is_tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path))
    x = np.ones((extent, extent))
    tracemalloc.start()
    got = to.contract("ij,j->i", x, x[0], memory_limit=limit_mib * 2**20, tune=True, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (got == extent).all() and peak < (limit_mib + 5) * 2**20
    assert (tmp_path / "tuning").exists() == is_tuned
