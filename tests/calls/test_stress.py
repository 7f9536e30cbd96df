"""Many problems, threads and plans on the GPU."""

import gc
import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.backends import make_backend, needs_gpu
from support.problems import FLOATS, INTEGERS, make_case, random_case, random_network
from support.scale import scaled

import tensorops as to
from tensorops.arrays import to_host
from tensorops.core.errors import UnsupportedError
from tensorops.cuda.device import get_device

pytestmark = needs_gpu
ENGINES = (None, "kernels", "cutensor", "cublas")


@pytest.mark.parametrize("tenth", range(scaled(1, 10)))
def test_random_problems_on_every_engine(tenth, rng):
    backend, done = make_backend(("cupy-cuda", "torch-cuda")[tenth % 2]), Counter()
    while done.total() < scaled(60, 1000):
        engine, is_planned = ENGINES[done.total() % 4], rng.random() < 0.04
        dtype = str(rng.choice(FLOATS if engine in ("cutensor", "cublas") else FLOATS + INTEGERS))
        is_large = is_planned or rng.random() < 0.1
        shape = {"sizes": (1, 3, 16, 33, 70), "modes": 4, "operands": int(rng.integers(1, 3))} if is_large else {}
        case = random_case(rng, dtype, backend.negative_strides, **shape)
        operands, out = list(map(backend.put, case.operands)), None if case.out is None else backend.put(case.out)
        options = dict(case.options, engine=engine)
        try:
            if is_planned:
                scalars = {name: options.pop(name) for name in ("alpha", "beta") if name in options}
                result = to.plan(case.subscripts, *operands, out=out, **options)(*operands, out=out, **scalars)
            else:
                result = to.contract(case.subscripts, *operands, out=out, **options)
        except UnsupportedError:
            assert engine in ("cutensor", "cublas")
            continue
        case.check(to_host(result), case.expected())
        done[engine] += 1


def test_sixteen_threads_on_four_streams_share_plans(rng):
    torch = pytest.importorskip("torch")
    problems = [("ik,kj->ji", dict.fromkeys("ijk", 40), "float32", engine) for engine in ENGINES[1:]]
    problems += [
        ("ab,bc,cd->ad", dict.fromkeys("abcd", 30), "float64", "cublas"),
        ("k,k->", {"k": 10**5}, "int32", None),
    ]
    problems += [(*random_network(rng, 30, (6, 9, 12)), "int32", None)]
    jobs = []
    for subscripts, extents, dtype, engine in problems:
        cases = [make_case(rng, subscripts, extents, dtype) for _ in range(16)]
        sets = [[torch.tensor(x, device="cuda") for x in (*case.operands, case.expected())] for case in cases]
        jobs.append((to.plan(subscripts, *sets[0][:-1], engine=engine), sets))
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def count_right(thread):
        right = 0
        with torch.cuda.stream(streams[thread % 4]):
            for turn in range(scaled(6, 125)):
                plan, sets = jobs[(turn + thread // 8) % len(jobs)]
                *operands, expected = sets[(thread + turn) % 16]
                results = torch.stack([plan(*operands) for _ in range(50)])
                right += (results == expected).reshape(50, -1).all(1).sum().item()
        return right

    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(count_right, range(16))) == scaled(4800, 100_000)


def bytes_in_use():
    """By this process on the host, and by all processes on the device."""
    gc.collect()
    time.sleep(0.5)  # Freeing is done in the background.
    return np.array([psutil.Process().memory_info().rss, get_device(0).total_bytes - get_device(0).free_bytes()])


@pytest.mark.skipif(not scaled(False, True), reason="needs TENSOROPS_STRESS=1, and the GPU to itself")
def test_memory_is_level_after_twenty_thousand_plans(rng):
    cupy = pytest.importorskip("cupy")
    ones, before = cupy.ones(10**4, "float32"), None
    for n, (i, j, k) in enumerate(rng.permutation(list(itertools.product(range(2, 32), range(2, 52), range(2, 22))))):
        a, b = ones[: i * k].reshape(i, k), ones[: k * j].reshape(k, j)
        result = to.plan("ik,kj->ji", a, b, engine=ENGINES[n % 4])(a, b)
        if n == 9999:  # Every bounded cache is full by now, and the libraries have loaded the kernels that they use.
            before = bytes_in_use()
    growth = bytes_in_use() - before
    print(f"over {n - 9999} plans the host's memory grew by {growth[0]} bytes, and the device's by {growth[1]}")
    assert (result == k).all() and (growth < 16 * 2**20).all()


@pytest.mark.skipif(not scaled(False, True), reason="needs TENSOROPS_STRESS=1, and the GPU to itself")
def test_a_plan_slices_itself_when_the_device_fills_up():
    torch = pytest.importorskip("torch")
    a = torch.ones(128, 128, 128, dtype=torch.float64, device="cuda")
    operands = [a.clone() for _ in range(4)]
    plan = to.plan("abe,bcf,cde,daf->", *operands)
    assert plan(*operands) == 128**6 and plan.workspace_size > 2**30
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device="cuda")
    with pytest.raises(MemoryError, match="are free"):
        to.contract("abc,de->abcde", a, a[0, :16])
    assert plan(*operands) == 128**6 and ballast.numel()
