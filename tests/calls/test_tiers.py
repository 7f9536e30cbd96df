"""`contract` from its first call to its last tier, with and without the extension."""

import threading
import time

import numpy as np
import pytest
from support.backends import make_backend, needs_gpu
from support.problems import make_case, random_case
from support.tiers import hurry, is_planned, settle, tiered_bindings

import tensorops as to
from tensorops import native, store
from tensorops.arrays import to_host
from tensorops.builder import ahead, background, compiler, fitting
from tensorops.calls import cache, trial

KINDS = ["numpy-cpu", "torch-cpu", *(pytest.param(f"{kind}-cuda", marks=needs_gpu) for kind in ("torch", "cupy"))]


@pytest.fixture(params=["compiled", "in Python"])
def call_path(request, monkeypatch):
    if request.param == "in Python":
        monkeypatch.setattr(native, "call_path", None)
    elif native.call_path is None:
        pytest.skip("needs the extension")


@pytest.fixture
def hurried(monkeypatch, tmp_path):
    settle()
    to.cache_clear()
    hurry(monkeypatch.setattr)
    monkeypatch.setattr(store, "directory", lambda: tmp_path)
    yield
    to.cache_clear()
    settle()


def rig_trials(monkeypatch, ratio):
    monkeypatch.setattr(trial.Trial, "_judge", lambda self, timed: setattr(self, "ratio", ratio))


def caller(case, backend):
    """Each call checks its result."""
    operands, expected = [backend.put(x) for x in case.operands], case.expected()

    def call():
        out = None if case.out is None else backend.put(case.out.copy())
        case.check(
            to_host(to.contract(case.subscripts, *operands, out=out, **case.options, **backend.options)), expected
        )

    return call


def call_until_settled(calls):
    for _ in range(8):
        for call in calls * 6:
            call()
        settle()


@pytest.mark.parametrize("kind", KINDS)
def test_random_problems_across_changes_of_tier_under_threads(kind, call_path, hurried, rng, monkeypatch):
    rig_trials(monkeypatch, 0.5)
    backend = make_backend(kind)
    types = ["float32", "float64", "complex64", "bfloat16"] * (1 if "cuda" in kind else 6)
    calls = [caller(random_case(rng, dtype, negative=False, sizes=(2, 3, 4, 5)), backend) for dtype in types]
    for call in calls:  # First calls that come together may leave a spare binding, which no later call reaches.
        call()
    failures, is_over = [], threading.Event()

    def keep_calling():
        try:
            while not is_over.is_set():
                for call in calls:
                    call()
                time.sleep(0.002)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=keep_calling) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        call_until_settled(calls)
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
    call_until_settled(calls)
    assert not failures
    assert all(map(is_planned, tiered_bindings())) and len(tiered_bindings()) >= len(calls) - 2


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128", "int32", "bool"])
def test_small_arrays_of_any_extents(dtype, call_path, rng):
    for _ in range(150):
        case = random_case(rng, dtype, sizes=(0, 1, 2, 3, 4, 5, 5, 5))
        for _ in range(3):
            extents = {mode: int(rng.integers(1, 5)) for mode in case.subscripts}
            again = make_case(rng, case.subscripts, extents, dtype, strided=rng.random() < 0.5)
            for own in (again, case):
                if own.out is None:
                    result = to.contract(own.subscripts, *own.operands, **own.options)
                    own.check(np.asarray(result), own.expected())
                    assert (
                        result.flags.c_contiguous
                        and result.base is None
                        and not any(np.shares_memory(result, x) for x in own.operands)
                    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_shape_is_not_planned(kind, call_path, rng, spy):
    backend, made = make_backend(kind), spy(compiler.Compiler, "__init__")
    for length in [*range(2, 30), 20_000]:
        extents = {"b": 3, "i": length, "k": 4, "j": 5, "l": 2}
        caller(make_case(rng, "bik,bkj,jl->bli", extents, "float32", scaled=length % 2 == 0), backend)()
    assert not made


def test_a_known_call_still_broadcasts_and_refuses(call_path):
    for _ in range(3):
        to.contract("ij,jk->ik", np.ones((2, 3)), np.ones((3, 4))), to.tensordot(np.ones((2, 3)), np.ones((3, 4)), 1)
    assert (to.contract("ij,jk->ik", np.ones((2, 1)), np.ones((3, 4))) == 3).all()
    with pytest.raises(ValueError, match="mode 'j'"):
        to.contract("ij,jk->ik", np.ones((2, 2)), np.ones((3, 4)))
    with pytest.raises(ValueError, match="tensordot cannot sum"):
        to.tensordot(np.ones((2, 1)), np.ones((3, 4)), 1)


def test_a_known_call_follows_the_environment(call_path, monkeypatch):
    for _ in range(3):
        to.contract("i->", np.ones(3))
    monkeypatch.setenv("TENSOROPS_DEVICE", "nowhere")
    with pytest.raises(ValueError, match="TENSOROPS_DEVICE"):
        to.contract("i->", np.ones(3))


def test_a_sweep_longer_than_the_cache_keeps_most_of_its_hits(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BINDINGS", 100)
    monkeypatch.setattr(native, "call_path", None)  # With it, like extents share one entry.
    to.cache_clear()
    for length in list(range(2, 122)) * 10:
        to.contract("i->", np.ones(length), alpha=2)
    assert to.cache_info().hits > 600 and to.cache_info().currsize == 100


@pytest.mark.parametrize("kind", KINDS[1:3])
def test_a_plan_that_loses_its_trial_is_dropped_and_not_made_again(kind, hurried, rng, monkeypatch, spy):
    rig_trials(monkeypatch, 2.0)
    call = caller(make_case(rng, "aib,bj->jia", dict.fromkeys("aibj", 4), "float32"), make_backend(kind))
    links = spy(ahead, "link")
    for _ in range(2):
        to.cache_clear()
        call_until_settled([call])
        assert len(links) == 1 and not any(map(is_planned, tiered_bindings()))


@pytest.mark.parametrize("is_new_slower", [False, True])
def test_the_clock_decides_a_trial(is_new_slower, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(trial.time, "perf_counter", lambda: now[0])

    class Runner:
        def __init__(self, seconds):
            self.run = lambda: now.__setitem__(0, now[0] + seconds)

    contest = trial.Trial(Runner(2), Runner(4 if is_new_slower else 1), is_on_gpu=False)
    while contest.ratio is None:
        contest.run(None, ())
    assert contest.ratio == (2 if is_new_slower else 0.5)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("how", ["variable", "torch"])
def test_deterministic_bits_depend_on_no_history(kind, how, hurried, rng, monkeypatch, request, spy):
    backend, jobs = make_backend(kind), spy(background, "submit")
    if how == "torch":
        torch = pytest.importorskip("torch")
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
        torch.use_deterministic_algorithms(True)
    else:
        monkeypatch.setenv("TENSOROPS_DETERMINISTIC", "1")

    def chain(i, l):  # noqa: E741
        """Which product comes first turns on whether i or l is larger."""
        values = np.random.default_rng(i).standard_normal
        shapes = (i, 40), (40, 40), (40, l)
        return to_host(to.contract("ij,jk,kl->il", *(backend.put(values(shape, "float32")) for shape in shapes)))

    alone = chain(33, 44)
    to.cache_clear()
    chain(44, 33)
    assert all(np.array_equal(chain(33, 44), alone) for _ in range(50)) and not jobs


@needs_gpu
def test_no_tier_changes_during_a_capture(hurried, monkeypatch):
    torch = pytest.importorskip("torch")
    rig_trials(monkeypatch, 0.5)
    a, graph = torch.randn(40, 50, 60, device="cuda"), torch.cuda.CUDAGraph()
    to.contract("abc->cba", a)
    with torch.cuda.graph(graph):
        settle()  # Kernels may arrive meanwhile.
        (binding,) = tiered_bindings()
        runner = binding.runner
        results = [to.contract("abc->cba", a) for _ in range(30)]
        assert binding.runner is runner and binding._trial is None
    call_until_settled([lambda: to.contract("abc->cba", a).cpu()])
    a.normal_()
    graph.replay()
    assert is_planned(binding) and all(torch.equal(result, a.permute(2, 1, 0)) for result in results)


@needs_gpu
def test_the_background_does_not_spoil_a_capture(hurried, monkeypatch):
    torch = pytest.importorskip("torch")
    a, graph = torch.randn(37, 41, 43, device="cuda"), torch.cuda.CUDAGraph()
    call_until_settled([lambda: to.contract("abc,abc->cb", a, a).cpu(), lambda: to.contract("abc->bac", a).cpu()])
    is_capturing, run = threading.Event(), background._Member._run
    monkeypatch.setattr(background._Member, "_run", lambda *given: is_capturing.wait(60) and run(*given))
    for _ in range(4):
        to.contract("abc->cab", a)
    with torch.cuda.graph(graph):
        assert background.is_busy()
        is_capturing.set()
        doubled = a * 2
        settle()
    graph.replay()
    assert torch.equal(doubled, a * 2)


def test_host_arrays_do_not_fail_because_of_a_gpu_that_nobody_asked_for(monkeypatch):
    monkeypatch.setattr(fitting, "gpu_that_wins", lambda *arguments: 9999)
    a = np.arange(6.0).reshape(2, 3)
    plan = to.plan("ij,kj->ki", a, a)
    assert plan.device == "cpu" and np.array_equal(plan(a, a), a @ a.T)


def test_an_empty_sum_is_zero_whatever_it_is_multiplied_by(call_path):
    assert [to.einsum("d,->", np.ones(n), np.array(np.inf)) for n in (2, 2, 2, 0)] == [np.inf] * 3 + [0]
