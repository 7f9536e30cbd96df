"""What queued work and captured graphs need stays alive, whatever the user drops, and is freed afterwards."""

import gc
import math
import time
import weakref

import pytest
from support.backends import needs_gpu

import tensorops as to
from tensorops.runtime.linking import Executable

pytestmark = needs_gpu
DELAY_CLOCKS = 1_000_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def draw(torch):
    """Small whole numbers, so that results are exact."""
    return lambda *shape: torch.randint(-3, 4, shape, device="cuda").float()


@pytest.fixture
def captured(torch, monkeypatch):
    """Weak references to the executables that have run during a capture."""
    references, run = [], Executable.run

    def recording(self, *arguments):
        if torch.cuda.is_current_stream_capturing():
            references.append(weakref.ref(self))
        run(self, *arguments)

    monkeypatch.setattr(Executable, "run", recording)
    return references


def are_alive(references):
    return bool(references) and all(reference() is not None for reference in references)


def are_freed_in_the_end(references):
    """Freeing is done in the background, so this waits for it."""
    for _ in range(100):
        gc.collect()
        if all(reference() is None for reference in references):
            return True
        time.sleep(0.1)
    return False


def litter(torch, like):
    """Tensors of NaN, which take the place of any tensor of this size that has been freed."""
    return [torch.full_like(like, math.nan) for _ in range(8)]


def turn_the_caches_over(torch):
    """What a long program does in time: its plans leave the caches, and others are made and run."""
    to.cache_clear()
    gc.collect()
    x = torch.ones(9, 11, dtype=torch.float64, device="cuda")
    for engine in ("cutensor", "kernels"):
        assert (to.plan("ij,kj->ik", x, x, engine=engine)(x, x) == 11).all()
    to.cache_clear()
    gc.collect()


def capture(torch, function):
    """The graph of a call, and the result that its replays write."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("how", ["current", "named", "map"])
def test_constants_outlive_a_plan_whose_call_is_queued_on_another_stream(how, torch, draw):
    a, b, side = draw(300, 257), draw(257, 129), torch.cuda.Stream()
    expected, plan = a @ b, to.plan("ik,kj->ij", a, b, constants=[1])
    constants = [weakref.ref(tensor) for tensor in plan._held]

    def call(plan):
        if how == "named":
            return plan(a, stream=side)
        with torch.cuda.stream(side):
            return plan(a) if how == "current" else plan.map([(a,), (a,)], streams=2)[1]

    # Loading a kernel may wait for the whole GPU, so every kernel runs once before the delay.
    torch.cuda.synchronize()
    call(plan)
    litter(torch, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY_CLOCKS)
    result = call(plan)
    del plan
    _overwritten = litter(torch, b)
    assert are_alive(constants) or side.query()
    torch.cuda.synchronize()
    assert torch.equal(result, expected)
    assert are_freed_in_the_end(constants)


def test_constants_outlive_a_plan_whose_call_was_captured(torch, draw):
    a, b = draw(300, 257), draw(257, 129)
    plans = [to.plan("ik,kj->ij", a, b, constants=[1])]
    constants = [weakref.ref(tensor) for tensor in plans[0]._held]
    graph, result = capture(torch, lambda: plans[0](a))
    plans.clear()
    turn_the_caches_over(torch)
    _overwritten = litter(torch, b)
    assert are_alive(constants)
    a.copy_(draw(300, 257))
    graph.replay()
    assert torch.equal(result, a @ b)
    del graph
    assert are_freed_in_the_end(constants)


@pytest.mark.parametrize("engine", ["kernels", "cublas", "cutensor"])
@pytest.mark.parametrize("how", ["plan", "map", "contract"])
def test_a_captured_graph_outlives_its_plan_and_the_caches(how, engine, torch, draw, captured):
    a, b = draw(70, 300), draw(300, 50)
    plans = [to.plan("ik,kj->ij", a, b, engine=engine)]
    calls = {
        "plan": lambda: plans[0](a, b, alpha=2),
        "map": lambda: plans[0].map([(a, b), (a, b)], alpha=2, streams=2)[1],
        "contract": lambda: to.contract("ik,kj->ij", a, b, alpha=2, engine=engine),
    }
    graph, result = capture(torch, calls[how])
    plans.clear()
    turn_the_caches_over(torch)
    assert are_alive(captured)
    a.copy_(draw(70, 300))
    graph.replay()
    assert torch.equal(result, 2 * a @ b)
    del graph
    assert are_freed_in_the_end(captured)


@pytest.mark.filterwarnings("ignore")
def test_the_graphs_of_torch_compile_outlive_the_caches(torch, draw, captured, spy):
    """Here the user holds no plan, and PyTorch holds the graphs."""

    def model(x, u, v):
        return to.contract("bi,ij,jk->bk", x, u, v, engine="kernels")

    def train():
        torch.compiler.cudagraph_mark_step_begin()
        x, u, v = (draw(*shape).requires_grad_() for shape in ((37, 19), (19, 19), (19, 19)))
        result = compiled(x, u, v)
        assert torch.equal(result.detach(), (x @ u @ v).detach())
        result.backward(torch.ones_like(result))
        assert torch.equal(x.grad, torch.ones_like(x) @ (u @ v).detach().T)

    torch.compiler.reset()
    replays, compiled = (
        spy(torch.cuda.CUDAGraph, "replay"),
        torch.compile(model, fullgraph=True, mode="reduce-overhead"),
    )
    for _ in range(5):
        train()
    turn_the_caches_over(torch)
    assert are_alive(captured)
    replayed, recorded = len(replays), len(captured)
    train()
    assert len(replays) > replayed and len(captured) == recorded  # The old graphs ran, and none was captured anew.
    torch.compiler.reset()
