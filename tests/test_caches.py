"""cache_clear reaches every bounded cache."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from support.problems import make_case
from support.programs import plan_case

import tensorops as to
from tensorops import caches
from tensorops.calls import compiled


def entries():
    """By name, how much each bounded cache of the package holds."""
    found = (x for x in gc.get_objects() if type(x) is type(lru_cache(abs)))
    ours = (x for x in found if str(getattr(x, "__module__", "")).startswith("tensorops") and x.cache_info().maxsize)
    modules = [module for name, module in sys.modules.items() if name.startswith("tensorops.")]
    dictionaries = {
        f"{module.__name__}.{name}": len(value)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, caches.Bounded) or value is compiled.SHARED
    }
    functions = {f"{x.__module__}.{x.__name__}": x.cache_info().currsize for x in ours}
    return functions | dictionaries | {"bindings": to.cache_info().currsize}


def test_cache_clear_empties_them_all(rng):
    to.plan("ij,jk", np.ones((3, 3)), np.ones((3, 3)), device="cpu")
    for subscripts in ("ik,kj->ij", "ijk->kji"):
        plan_case(make_case(rng, subscripts, dict.fromkeys("ijk", 40), "float32"), rng)
    for _ in range(3):
        to.contract("ij->j", np.ones((3, 3)))
    filled = {name for name, count in entries().items() if count}
    assert len(filled) >= 7 and {"bindings", "tensorops.planner.searches._found"} <= filled
    to.cache_clear()
    assert not any(entries().values()), entries()


def test_a_bounded_dictionary_drops_its_oldest_entry():
    held = caches.Bounded(2)
    assert [held.keep(n, -n) for n in range(3)] == [0, -1, -2] and held == {1: -1, 2: -2}


def test_threads_that_ask_at_once_get_one_lasting_value():
    meeting = threading.Barrier(3, timeout=60)
    value_for = caches.lasting(lambda key: [key, meeting.wait()])
    with ThreadPoolExecutor(3) as pool:
        values = list(pool.map(value_for, "aaa"))
    to.cache_clear()
    assert all(value is value_for("a") for value in values)
