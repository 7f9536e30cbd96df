"""cache_clear reaches every bounded cache."""

import gc
from functools import lru_cache

import numpy as np
from support.problems import make_case
from support.programs import plan_case

import tensorops as to


def entries():
    """By name, how much each bounded cache of the package holds."""
    found = (x for x in gc.get_objects() if type(x) is type(lru_cache(abs)))
    ours = (x for x in found if str(getattr(x, "__module__", "")).startswith("tensorops") and x.cache_info().maxsize)
    return {f"{x.__module__}.{x.__name__}": x.cache_info().currsize for x in ours}


def test_cache_clear_empties_them_all(rng):
    to.plan("ij,jk", np.ones((3, 3)), np.ones((3, 3)), device="cpu")
    for subscripts in ("ik,kj->ij", "ijk->kji"):
        plan_case(make_case(rng, subscripts, dict.fromkeys("ijk", 40), "float32"), rng)
    assert sum(map(bool, entries().values())) >= 5
    to.cache_clear()
    assert not any(entries().values()), entries()
