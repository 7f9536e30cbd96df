"""Offers that the cost model cannot tell apart are timed when a plan is made."""

import numpy as np
import pytest
from support.backends import needs_gpu
from support.problems import make_case
from support.programs import H100, TINY, request_for, request_of, run_program

import tensorops as to
from tensorops.builder.timer import ProgramTimer
from tensorops.core.options import Options
from tensorops.planner.doubts import Doubts
from tensorops.planner.planning import Planning, find_paths

SUBSCRIPTS, SHAPES = "akb,jk->jba", [(300, 200, 96), (180, 200)]


def rivals_of(request, target):
    planning = Planning(request, target, Options(), {}, find_paths(request, "auto")[0])
    decision = planning.choose()
    return planning, decision.chosen, Doubts(planning, decision).rivals()


def described(subscripts, shapes, dtype):
    terms = subscripts.split("->")[0].split(",")
    return request_of(subscripts, [to.TensorDescriptor(term, shape, dtype) for term, shape in zip(terms, shapes)])


def test_a_library_and_our_kernels_are_rivals_on_a_large_product():
    planning, chosen, rivals = rivals_of(described(SUBSCRIPTS, SHAPES, "float64"), H100)
    picks = [chosen[planning.steps[0]], *(rival.changes[planning.steps[0]] for rival in rivals)]
    assert {"kernels", "cutensor"} <= {pick.route.candidate.engine for pick in picks}
    assert len({pick.route.name for pick in picks}) == len(picks) and not any(pick.has_bounds for pick in picks)


def test_a_step_at_the_speed_of_memory_has_no_rivals_that_copy_or_need_cutensor():
    planning, _, rivals = rivals_of(described("bik,bkj->bij", [(10_000, 32, 32)] * 2, "float64"), H100)
    routes = [rival.changes[planning.steps[0]].route for rival in rivals]
    assert {(route.form, route.candidate.engine) for route in routes} == {("direct", "kernels"), ("direct", "cublas")}


def test_rival_tilings_differ_in_their_boxes_or_in_whether_blocks_stay():
    shapes = [(20, 22, 19, 21), (23, 21, 18, 22)]
    planning, _, rivals = rivals_of(described("amji,cbkm->kjicba", shapes, "float32"), H100)
    offers = [rival.changes[planning.steps[0]].route.candidate for rival in rivals]
    boxes = [(offer.config.box, offer.config.is_persistent) for offer in offers if offer.name.startswith("tile")]
    assert len(set(boxes)) == len(boxes) > 1


def test_a_late_search_ends_after_the_slowest_step():
    request = described("pqr,pi,qj->ijr", [(300, 200, 150), (300, 260), (200, 190)], "float64")
    planning, _, rivals = rivals_of(request, H100)
    hurried = Doubts(planning, planning.choose()).rivals(lambda: True)
    assert 0 < len(hurried) < len(rivals)


def test_copies_are_offered_to_our_kernels_where_the_batch_of_large_matrices_lies_innermost():
    planning, chosen, _ = rivals_of(described("cmk,mlk->clm", [(900, 200, 256), (200, 256, 256)], "float32"), H100)
    assert chosen[planning.steps[0]].route.name.startswith("copies of c in float32: kernels warpgroups")


def test_the_rivals_of_fused_steps_are_whole_programs(rng, on_gpu):
    case = make_case(rng, "ai,bj,eij->eab", {"a": 12, "b": 10, "i": 7, "j": 6, "e": 40}, "float64")
    planning, chosen, rivals = rivals_of(request_for(case), TINY)
    programs = [planning.program(chosen | rival.changes) for rival in rivals]
    programs = [p for p in programs if all(task.candidate.engine == "kernels" for task in p.tasks)]
    assert programs
    for program in programs[: 4 if on_gpu else 2]:
        run_program(program, case, on_gpu)


@pytest.fixture
def races(spy, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path))
    to.cache_clear()
    return spy(ProgramTimer, "race")


@needs_gpu
def test_the_winner_is_right_and_is_remembered(races, rng):
    a, b = (rng.standard_normal(shape) for shape in SHAPES)
    first = to.plan(SUBSCRIPTS, a, b, device="cuda")
    np.testing.assert_allclose(first(a, b), np.einsum(SUBSCRIPTS, a, b, optimize=True), atol=1e-11)
    count, steps = len(races), first.steps
    del first
    to.cache_clear()
    assert to.plan(SUBSCRIPTS, a, b, device="cuda").steps == steps and len(races) == count > 0


@needs_gpu
def test_nothing_is_timed_beyond_the_limit_or_in_deterministic_mode(races, monkeypatch):
    torch = pytest.importorskip("torch")
    a, b = (torch.ones(shape, dtype=torch.float64, device="cuda") for shape in SHAPES)
    assert (to.plan(SUBSCRIPTS, a, b, memory_limit="16MiB")(a, b) == 200).all()
    monkeypatch.setenv("TENSOROPS_DETERMINISTIC", "1")
    assert (to.plan(SUBSCRIPTS, a, b)(a, b) == 200).all() and not races


@needs_gpu
def test_timing_does_not_spoil_a_capture(races):
    torch = pytest.importorskip("torch")
    a, b = (torch.ones(shape, dtype=torch.float64, device="cuda") for shape in SHAPES)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = to.plan(SUBSCRIPTS, a, b)(a, b)
    a *= 2
    graph.replay()
    assert races and (result == 400).all()
