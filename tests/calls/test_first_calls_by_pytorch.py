"""PyTorch takes the first calls of an expression on large tensors, and gives what our own roads would."""

import threading
from types import SimpleNamespace

import pytest
from support.backends import make_backend, needs_gpu
from support.problems import random_case
from support.programs import H100

import tensorops as to
from tensorops.arrays import read_one
from tensorops.builder.options import checked
from tensorops.builder.recipes.on_gpu import GpuRecipe
from tensorops.builder.recipes.structure import Structure, stride_order_of
from tensorops.calls.first_calls import by_pytorch
from tensorops.core.layout import Layout
from tensorops.core.options import Options
from tensorops.core.problem import Scaling

torch = pytest.importorskip("torch")
SET_UP_SECONDS = by_pytorch._SET_UP_SECONDS
PRODUCT = "bik,bkj->jib"


@pytest.fixture(autouse=True)
def first_calls(no_first_calls, monkeypatch):
    monkeypatch.setattr(by_pytorch, "_SET_UP_SECONDS", SET_UP_SECONDS)
    to.cache_clear()


def einsum_for(subscripts, arrays, **options):
    options, layouts = checked(Options(**options), len(arrays)), [array.layout for array in arrays]
    structure, toolbox = (
        Structure(subscripts, options, layouts, False),
        SimpleNamespace(target=H100, has_stand_ins=True),
    )
    recipe = GpuRecipe(structure, list(map(stride_order_of, arrays)), options, Scaling.NONE, options.order, toolbox)
    return by_pytorch.einsum_for(recipe, structure.extents(layouts))


def is_taken(subscripts, *shapes, dtype="float32", **options):
    example = read_one(torch.ones(1))[2]
    layouts = [Layout.dense(shape, dtype, range(len(shape))) for shape in shapes]
    return einsum_for(subscripts, [example._replace(layout=layout) for layout in layouts], **options) is not None


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_random_problems(dtype, rng, device, monkeypatch):
    monkeypatch.setattr(by_pytorch, "_LEAST_SECONDS", 0)
    backend, taken = make_backend(f"torch-{device}"), 0
    for _ in range(600):
        case = random_case(rng, dtype, negative=False, modes=4)
        case.out, case.options = None, {}
        tensors, expected = list(map(backend.put, case.operands)), case.expected()
        if einsum := einsum_for(case.subscripts, [read_one(tensor)[2] for tensor in tensors]):
            result, taken = einsum.run(tensors, expected.shape), taken + 1
            case.check(result.cpu().numpy(), expected)
            assert result.is_contiguous() and result._base is None
    assert taken > 100


def test_what_pytorch_would_round_or_run_slowly_stays_with_us():
    square, long_sum = [(3072, 3072)] * 2, [(64, 2**20), (2**20, 64)]
    assert is_taken("ik,kj->ij", *square) and is_taken("ik,kj->ij", *square, dtype="bfloat16")
    assert is_taken("ik,kj->ij", *long_sum) and not is_taken("ik,kj->ij", *long_sum, dtype="bfloat16")
    assert not is_taken("ik,kj->ij", *square, dtype="float16")
    assert not is_taken("ik,kj->i", *square), "it would round the lone sum"
    assert is_taken("ik,kj->ij", *[(2048, 2048)] * 2, dtype="complex64")
    for option in ({"deterministic": True}, {"order": "F"}, {"conj": (0,)}, {"is_steady": True}):
        assert not is_taken("ik,kj->ij", *[(2048, 2048)] * 2, dtype="complex64", **option)
    assert not is_taken("ik,kj->ij", (256, 256), (256, 256)), "the host is slower than the GPU"
    assert not is_taken("nij,njk->nik", *[(4_000_000, 3, 3)] * 2), "one call repays our set-up"


def test_a_burst_ends_with_a_full_queue_or_with_a_pause(monkeypatch):
    clock, einsum = [0.0], by_pytorch.Einsum("", [], SET_UP_SECONDS / 3.5)
    monkeypatch.setattr(by_pytorch, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    burst = by_pytorch._Burst(einsum)
    assert [burst.next_call() for _ in range(6)] == [einsum] * 4 + [None] * 2
    burst = by_pytorch._Burst(einsum)
    assert burst.next_call() is einsum
    clock[0] += 1
    assert burst.next_call() is None and burst.next_call() is None


def large_operands():
    return torch.randint(-2, 3, (2, 8, 768, 768), device="cuda").float().unbind()


def ran_on(*operands, count=1):
    with to.profile() as report:
        results = [to.contract(PRODUCT, *operands) for _ in range(count)]
    expected = torch.einsum(PRODUCT, *(operand.double() for operand in operands))
    assert all(torch.equal(result.double(), expected) and result.is_contiguous() for result in results)
    return {row.reason or "us" for row in report.rows}


@needs_gpu
def test_our_own_roads_take_over():
    operands = large_operands()
    assert ran_on(*operands) == {by_pytorch.REASON}
    assert "us" in ran_on(*operands, count=60)
    assert ran_on(*operands) == {"us"}


@needs_gpu
def test_pytorchs_settings_do_not_round_a_call(monkeypatch):
    a, b = large_operands()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert ran_on(a * 2049, b) == {"us"}


@needs_gpu
def test_the_patch_does_not_bring_the_call_back():
    from tensorops.torch import patch

    operands = large_operands()
    expected = torch.einsum(PRODUCT, *operands)
    with patch(), to.profile() as report:
        assert torch.equal(torch.einsum(PRODUCT, *operands), expected)
    assert [(row.calls, row.reason) for row in report.rows] == [(1, by_pytorch.REASON)]


@needs_gpu
def test_a_graph_holds_our_launches_after_one_call(spy):
    (a, b), graph, results = large_operands(), torch.cuda.CUDAGraph(), []
    handed = spy(by_pytorch.Einsum, "run")

    def capture():
        to.contract(PRODUCT, a, b)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results.append(to.contract(PRODUCT, a, b))

    # A new thread has no handle for cuBLAS yet.
    (thread := threading.Thread(target=capture)).start()
    thread.join()
    a.neg_()
    graph.replay()
    assert len(handed) == 1 and torch.equal(results[0], torch.einsum(PRODUCT, a, b))
