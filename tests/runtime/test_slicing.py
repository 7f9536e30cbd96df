"""memory_limit: slices, streams of host operands, and long runs."""

import _thread
import io
import re
import signal
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
from support.backends import needs_gpu
from support.problems import Case, make_case, random_expression, random_network, whole_numbers

import tensorops as to
from tensorops.arrays import to_host
from tensorops.builder import slicing


def ring(rng, extent, dtype="float64"):
    """Small operands with large intermediates."""
    return Case("abe,bcf,cde,daf->", [whole_numbers(rng, (extent,) * 3, dtype) for _ in range(4)])


def test_random_networks_in_slices(backend, rng):
    for _ in range(4):
        dtype, least = rng.choice(["float32", "complex128", "int32", "int64"]), 0
        while not 20_000 < least < 400_000:
            subscripts, extents = random_network(rng, int(rng.integers(3, 7)), (1, 7, 9, 11, 12, 13), open_modes=3)
            *inputs, out = (
                to.TensorDescriptor(t, [extents[m] for m in t], dtype) for t in re.split(",|->", subscripts)
            )
            least = to.Operation.contraction(*inputs, out=out).estimate_workspace(
                "min", to.PlanPreference(device="cpu")
            )
        case = make_case(rng, subscripts, extents, dtype, True, rng.random() < 0.6, backend.negative_strides)
        backend.run(case, memory_limit=least // 4)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_peak_memory_on_the_cpu_is_under_a_tenth(dtype, rng, without_cpu_fusion):
    case = ring(rng, 48, dtype)
    whole = to.plan(case.subscripts, *case.operands, device="cpu")
    limit = whole.workspace_size // 10
    plan = to.plan(case.subscripts, *case.operands, device="cpu", memory_limit=limit)
    tracemalloc.start()
    result = plan(*case.operands)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.workspace_size <= peak < limit and result == whole(*case.operands) == case.expected()
    assert whole.flops <= plan.flops < 2 * whole.flops


@needs_gpu
def test_peak_memory_on_the_gpu_is_under_a_tenth(rng):
    torch = pytest.importorskip("torch")
    case = ring(rng, 96)
    operands = [torch.tensor(x, device="cuda") for x in case.operands]
    whole = to.plan(case.subscripts, *operands)
    plan = to.plan(case.subscripts, *operands, memory_limit=(limit := whole.workspace_size // 10))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = plan(*operands)
    assert 0 < torch.cuda.max_memory_allocated() - before < limit and result == whole(*operands)


def test_a_chain_is_reordered_before_it_is_sliced(rng):
    matrices = [np.eye(64)[rng.permutation(64)] for _ in range(16)]
    arguments = [part for n, matrix in enumerate(matrices) for part in (matrix, [n, n + 1])]
    by_levels = [(0, 1)] * 15
    for optimize, intermediates in (("auto", 2), (by_levels, 5)):
        plan = to.plan(*arguments, optimize=optimize, memory_limit=intermediates * 64**2 * 8, device="cpu")
        assert plan.flops == 15 * 2 * 64**3 and "slice" not in plan.explain()
        np.testing.assert_array_equal(plan(*matrices), np.linalg.multi_dot(matrices))


@pytest.mark.parametrize("options", [{"semiring": "log-sum-exp"}, {"beta": 1, "alpha": 2}])
def test_numpys_own_temporaries_stay_under_the_limit(options):
    a, out, limit = np.ones((200, 200)), np.ones((200, 200)), 256 * 1024
    to.contract("ab,bc,cd->ad", a, a, a, out=out, memory_limit=limit, device="cpu", **options)
    tracemalloc.start()
    to.contract("ab,bc,cd->ad", a, a, a, out=out, memory_limit=limit, device="cpu", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limit


def test_a_sliced_plan_is_not_planned_again_when_called(rng, monkeypatch):
    case = ring(rng, 12)
    plan = to.plan(case.subscripts, *case.operands, memory_limit=30_000, device="cpu")
    monkeypatch.setattr(slicing, "choose_schedule", None)
    assert plan(*case.operands) == case.expected()


def test_an_out_that_overlaps_an_operand_is_written_last(device, rng):
    case = make_case(rng, "ab,bce,cde,dae->ab", {"a": 6, "b": 6, "c": 70, "d": 70, "e": 70}, "float64")
    expected, first = case.expected(), case.operands[0]
    to.contract(case.subscripts, *case.operands, out=first, memory_limit=6000, device=device)
    np.testing.assert_array_equal(first, expected)


def test_float16_slices_are_summed_in_float32(device):
    a, ones = np.ones((4099, 30), "float16"), np.ones((30, 30), "float16")
    plan = to.plan("ab,bc,ac->", a, ones / 1024, a, optimize=False, memory_limit=2048, device=device)
    assert plan(a, ones / 1024, a) == np.float16(4099 * 900 / 1024)


def test_what_cannot_fit_or_finish_is_refused_with_its_size():
    for extent, limit, why in ((20, 100, "no slices fit"), (8000, 4000, "slices that fit would take over 30 days")):
        tensors = [to.TensorDescriptor("ab", (extent, extent), "float64")] * 6
        with pytest.raises(MemoryError, match=rf"needs .*iB \(\d+ bytes\) but memory_limit is .*, and {why}"):
            to.plan("ab,bc,cd,da,ac,bd->", *tensors, memory_limit=limit, device="cpu")


def test_with_no_limit_a_plan_fits_what_is_free(device):
    tensors = [to.TensorDescriptor(term, (400,) * 3, "float64") for term in ("abe", "bcf", "cde", "daf")]
    plan = to.plan("abe,bcf,cde,daf->", *tensors, device=device)
    assert 0 < plan.workspace_size < 400**4 * 8 and "slice" in plan.explain()


@needs_gpu
def test_host_operands_stream_through_the_gpu(rng):
    for _ in range(20):
        dtype, nbytes = rng.choice(["float16", "float32", "complex128", "int16"]), 0
        while not 300_000 < nbytes < 20_000_000:
            subscripts, extents = random_expression(rng, int(rng.integers(1, 4)), sizes=(1, 23, 32, 37, 61), modes=4)
            case = make_case(rng, subscripts, extents, dtype, strided=True, scaled=True)
            nbytes = sum(x.nbytes for x in case.operands)
        expected = case.expected()
        options = {"device": "cuda", "memory_limit": (nbytes + expected.nbytes) // 3}
        case.check(to_host(to.contract(subscripts, *case.operands, out=case.out, **case.options, **options)), expected)


@needs_gpu
def test_pinned_operands_stream_in_any_layout(rng):
    torch = pytest.importorskip("torch")
    pinned = torch.tensor(whole_numbers(rng, (901, 700), "float32")).pin_memory().numpy()
    for a in (pinned, pinned.T, pinned[:, 3:], pinned[::-1]):
        for subscripts in ("ij->i", "ij->ji"):
            result = to.contract(subscripts, a, device="cuda", memory_limit="1MiB")
            np.testing.assert_array_equal(result, np.einsum(subscripts, a))


def test_a_memory_map_is_read_and_written_in_pieces(device, rng, tmp_path):
    values, b = whole_numbers(rng, (3001, 50, 60), "float32"), whole_numbers(rng, (70, 50), "float32")
    np.save(tmp_path / "a.npy", values)
    a = np.load(tmp_path / "a.npy", mmap_mode="r")
    out = np.memmap(tmp_path / "out", "float32", "w+", shape=(60, 3001, 70))
    plan = to.plan("nkj,ik->jni", a, b, out=out, memory_limit="40MiB", device=device)
    assert plan(a, b, out=out) is out and plan.workspace_size <= 40 * 2**20
    assert ("streams operand 0, operand 1, the result" in plan.explain()) == (device == "cuda")
    np.testing.assert_array_equal(out, np.einsum("nkj,ik->jni", values, b, optimize=True))


def test_hdf5_datasets_are_read_and_written_in_pieces(device, rng, tmp_path):
    h5py = pytest.importorskip("h5py")
    values, b = whole_numbers(rng, (1003, 1003), "float64"), whole_numbers(rng, (1003, 300), "float64")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        a, out = file.create_dataset("a", data=values, dtype=">f8"), file.create_dataset("out", data=b)
        plan = to.plan("ik,kj->ij", a, b, out=out, memory_limit="2MiB", device=device)
        tracemalloc.start()
        plan(a, b, out=out, beta=2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < values.nbytes / 3
        np.testing.assert_array_equal(out[...], values @ b + 2 * b)
        assert to.contract("ii,->", a, file.create_dataset("two", data=2.0), device=device) == 2 * np.trace(values)
        to.contract("ij->ji", a, out=a, device=device)
        np.testing.assert_array_equal(a[...], values.T)
        assert not to.contract("ij,ij->i", file.create_dataset("one", data=[[1.0]]), b[:1, :0], device=device)
        assert to.verify("ij->j", a, device=device)
    with pytest.raises(TypeError, match="is closed"):
        to.contract("ij->", a)
    with h5py.File(tmp_path / "data.h5") as file, pytest.raises(ValueError, match="must be a writable"):
        to.contract("ij->ij", b, out=file["out"])


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_run_is_sliced_shows_progress_and_stops_on_an_interrupt(device, monkeypatch, request):
    # A shell starts its background jobs with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    """Uninterrupted it would take minutes."""
    extent = 200_000 if device == "cpu" else 6_000_000
    a, terminal = np.ones((extent, 64), "int32"), Terminal()
    plan = to.plan("ik,jk,il,jl->", a, a, a, a, optimize=[(0, 1), (0, 2), (0, 1)], memory_limit="30MiB", device=device)
    monkeypatch.setattr(sys, "stderr", terminal)

    def interrupt():
        deadline = time.monotonic() + 60
        while "slices" not in terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.05)
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        plan(a, a, a, a)
    assert "contracting" in terminal.getvalue() and to.contract("ij->", a[:2], device=device) == 128


def test_a_long_run_that_fits_is_sliced_too():
    a = to.TensorDescriptor("ij", (40_000, 40_000), "float64")
    assert "slice(s)" in to.plan("ik,kj->ij", a, a, device="cpu").explain()


@pytest.mark.parametrize("kind", ["swapped", "dataset"])
def test_a_copied_diagonal_is_cut_no_finer_than_it_must_be(kind, rng, tmp_path):
    a, b = rng.integers(-3, 4, (300, 300)).astype("float64"), np.ones(7)
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        operand = a.astype(">f8") if kind == "swapped" else file.create_dataset("a", data=a)
        plan = to.plan("ii,j->", operand, b, memory_limit=2**18, device="cpu")
        assert plan(operand, b) == 7 * a.trace()
    assert plan.workspace_size <= 2**18 and "'i' by 1," not in plan.explain()
