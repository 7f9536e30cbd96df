"""Cards other than the H100, as their drivers describe them: their rates, and what is chosen for them."""

from types import SimpleNamespace

import pytest
from support.cards import CARDS, FREE_BYTES, INTEGRATED, TOTAL_BYTES, driven_by, target_of
from support.programs import request_of

import tensorops as to
from tensorops.arrays import HOST, NUMPY, ArrayInfo
from tensorops.builder import placement
from tensorops.cli import peers
from tensorops.core.options import Options
from tensorops.core.target import CPU
from tensorops.cuda import device
from tensorops.planner.planning import find_paths, plan_program

# The data sheets' dense TFLOPS in float16, float32 and float64, and their GB/s.
SHEETS = {
    "T4": (65, 8.1, 0.25, 320),
    "A100": (312, 19.5, 19.5, 2039),
    "3060": (25.5, 12.7, 0.2, 360),
    "Orin": (43, 5.3, 0.083, 205),
    "L4": (121, 30.3, 0.47, 300),
    "L40S": (362, 91.6, 1.4, 864),
    "4090": (165, 82.6, 1.3, 1008),
    "H100": (989, 67, 67, 3350),
    "H200": (989, 67, 67, 4800),
    "H800": (989, 67, 1, 3350),
    "H20": (148, 44, 1, 4800),
    "B200": (2250, 75, 37, 7700),
}


def teraflops(target, dtype):
    return 2e-12 * target.matrix_lanes(dtype) * target.clocks_per_second


def request_for(dtype, subscripts="ik,kj->ij", extents=None, **options):
    terms, extents = subscripts.split("->")[0].split(","), extents or dict.fromkeys("ijk", 4096)
    return request_of(subscripts, [to.TensorDescriptor(t, [extents[m] for m in t], dtype) for t in terms], **options)


def program_for(target, request, **options):
    return plan_program(request, target, Options(**options), find_paths(request, "auto"), {})


@pytest.mark.parametrize("card", SHEETS)
def test_rates_are_the_data_sheets(card):
    target = target_of(card)
    rates = [teraflops(target, dtype) for dtype in ("float16", "float32", "float64")]
    assert rates == pytest.approx(SHEETS[card][:3], rel=0.11)
    assert 0.8 < target.bytes_per_second / (1e9 * SHEETS[card][3]) < 1


@pytest.mark.parametrize("card", ["Thor", "GB10"])
def test_a_bandwidth_that_the_driver_gets_wrong_is_corrected(card):
    assert 0.8 < target_of(card).bytes_per_second / 273e9 < 1


@pytest.mark.parametrize("card", CARDS)
def test_large_products_go_to_a_library_at_nearly_the_cards_rate(card):
    target = target_of(card)
    for dtype, precision, unit in (
        ("float16", "full", "float16"),
        ("float32", "tf32", "tf32"),
        ("float64", "full", ""),
    ):
        program = program_for(target, request_for(dtype), precision=precision)
        assert [task.candidate.engine for task in program.tasks] == ["cublas"]
        assert 0.6 < 1e-12 * program.flops / program.seconds / teraflops(target, unit or dtype) < 1


@pytest.mark.parametrize(("card", "has_pieces"), [("H100", True), ("H800", True), ("H20", False)])
def test_pieces_are_taken_only_where_they_beat_plain_float32(card, has_pieces):
    (task,) = program_for(target_of(card), request_for("float32")).tasks
    assert ("pieces" in task.candidate.name) == has_pieces


@pytest.mark.parametrize(("card", "has_doubles"), [("H100", True), ("H800", False), ("H20", False)])
def test_float32_goes_to_double_precision_units_only_where_they_are_quick(card, has_doubles):
    request = request_for("float32", "bik,bkj->bij", {"b": 20_000, "i": 48, "j": 48, "k": 48})
    (task,) = program_for(target_of(card), request, engine="kernels").tasks
    assert ("float64 matrices" in task.candidate.name) == has_doubles


@pytest.mark.parametrize("card", ["H800", "H20"])
def test_our_own_kernels_are_priced_at_the_cards_double_precision(card):
    target = target_of(card)
    program = program_for(target, request_for("float64"), engine="kernels")
    assert 1e-12 * program.flops / program.seconds < 1.15 * teraflops(target, "float64")


def test_the_benchmarks_floor_is_the_cards_peak(monkeypatch):
    monkeypatch.setattr(peers, "get_gpu", lambda name: SimpleNamespace(target=target_of("H100")))
    assert peers.Ceilings.nominal("cuda", "bfloat16").flops_per_second == pytest.approx(989e12, rel=0.1)


@pytest.mark.parametrize("card", ["4090", *INTEGRATED])
def test_cached_files_leave_room_on_a_card_that_shares_the_hosts_memory(card, monkeypatch):
    available = (FREE_BYTES + TOTAL_BYTES) // 2
    monkeypatch.setattr(device, "free_host_bytes", lambda: available)
    with driven_by(card):
        assert device.Device(0).free_bytes() == (available if card in INTEGRATED else FREE_BYTES)


def goes_to_gpu(monkeypatch, card, cores, request):
    """`card` is None for a machine whose driver must not be asked."""
    gpu = card and SimpleNamespace(target=target_of(card), free_bytes=lambda: FREE_BYTES)
    monkeypatch.setattr(placement, "usable_cores", lambda: cores)
    monkeypatch.setattr(placement, "is_started", lambda: True)
    monkeypatch.setattr(placement, "willing_gpu", lambda: 0 if card else pytest.fail("the driver was asked"))
    monkeypatch.setattr(placement, "get_device", lambda index: gpu)
    arrays = [ArrayInfo(NUMPY, layout, HOST) for layout in request.inputs]
    return placement.gpu_that_wins(program_for(CPU, request), arrays, 1) != HOST


@pytest.mark.parametrize(
    ("card", "cores", "dtype", "expected"),
    [
        *((card, 4, "float64", False) for card in ("T4", "3060", "Orin", "Thor")),
        *((card, 16, "float64", False) for card in ("L4", "4090", "H20", "H800", "GB10")),
        *((card, 4, "float32", True) for card in ("T4", "3060", "Orin", "H20")),
        *((card, 8, "float64", True) for card in ("A100", "H100", "B200")),
        ("L4", 1, "float64", True),
        ("T4", 4, "complex128", False),
        (None, 128, "float64", False),
    ],
)
def test_host_arrays_go_to_a_card_that_beats_the_cores_in_their_type(card, cores, dtype, expected, monkeypatch):
    assert goes_to_gpu(monkeypatch, card, cores, request_for(dtype)) == expected


def test_more_cores_do_not_speed_up_numpys_own_loops(monkeypatch):
    request = request_for("int16", extents=dict.fromkeys("ijk", 512), semiring="max-plus")
    assert [task.candidate.name for task in program_for(CPU, request).tasks] == ["loops"]
    assert goes_to_gpu(monkeypatch, "3060", 256, request)
