"""Networks on the GPU: merged steps, branches that run side by side, and replay."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import needs_gpu
from support.problems import make_case, random_case, random_network
from support.programs import H100, request_for, run_program

import tensorops as to
from tensorops.calls import scripts
from tensorops.core.options import Options
from tensorops.cuda.graphs import Graph
from tensorops.engines.kernels.merged import Strands
from tensorops.planner.planning import find_paths, plan_program
from tensorops.program.arena import assemble, predecessors


def program_of(case, **options):
    request = replace(request_for(case), calls=1)
    return plan_program(request, H100, Options(**options), find_paths(request, "greedy"), {})


def merged_steps(program):
    """The problems that run within strands."""
    launches = [task.problem for task in program.tasks if isinstance(task.problem, Strands)]
    return [member.problem for launch in launches for strand in launch.strands for member in strand]


@pytest.mark.parametrize("dtype", ["float64", "complex128", "int32"])
def test_tiny_steps_are_merged(dtype, on_gpu, rng):
    for operands in (3, 5, 12, 30, 40):
        case = make_case(rng, *random_network(rng, operands, (1, 2, 2)), dtype, strided=True, scaled=operands == 12)
        program = program_of(case)
        assert len(program.tasks) <= 1 + operands // 4 and len(merged_steps(program)) >= operands // 2
        run_program(program, case, on_gpu)


def test_merged_steps_with_diagonals_broadcasts_and_lone_sums(on_gpu, rng):
    merged = []
    for _ in range(25):
        case = random_case(rng, "float64", operands=int(rng.integers(3, 6)))
        program = program_of(case, engine="kernels")
        merged += merged_steps(program)
        run_program(program, case, on_gpu)
    assert len(merged) >= 25


@pytest.mark.parametrize("dtype", ["int8", "complex128"])
def test_a_strand_fetches_what_fits_and_reads_the_rest_in_place(dtype, on_gpu, rng):
    case = make_case(rng, "b,bc,cd,de,ef->f", dict(zip("bcdef", range(40, 35, -1))), dtype)
    program = program_of(case)
    assert len(program.tasks) == 1 and len(merged_steps(program)) == 4
    run_program(program, case, on_gpu)


def test_a_chain_of_small_matrices_is_one_launch_with_no_workspace(rng):
    program = program_of(make_case(rng, "ab,bc,cd,de,ef->af", dict.fromkeys("abcdef", 8), "float32"))
    assert len(program.tasks) == 1 and program.workspace_bytes == 0 and program.flops == 4 * 2 * 8**3
    assert len(merged_steps(program)) == 4


@pytest.mark.parametrize("keeps_branches_apart", [True, False])
def test_any_order_that_the_graph_allows_gives_the_result(keeps_branches_apart, on_gpu, rng):
    branches = 0
    for _ in range(5):
        case = make_case(rng, *random_network(rng, 14, (9, 11, 13)), "int32")
        program = program_of(case)
        program = assemble(program.tasks, program.results, program.choices, keeps_branches_apart)
        waits, order = predecessors(program, range(len(program.tasks))), []
        while ready := [n for n, earlier in enumerate(waits) if n not in order and set(earlier) <= set(order)]:
            branches, order = branches + len(ready) - 1, [*order, ready[-1]]
        tasks, scratch = ([items[n] for n in order] for items in (program.tasks, program.scratch))
        run_program(replace(program, tasks=tuple(tasks), scratch=scratch), case, on_gpu)
    assert branches


def test_the_arena_lets_independent_branches_run_side_by_side(rng):
    def longest_chain(program):
        lengths = []
        for earlier in predecessors(program, range(len(program.tasks))):
            lengths.append(1 + max((lengths[n] for n in earlier), default=0))
        return max(lengths)

    programs = [program_of(make_case(rng, *random_network(rng, 14, (9, 11, 13)), "int32")) for _ in range(5)]
    packed = [assemble(program.tasks, program.results, program.choices, False) for program in programs]
    assert sum(map(longest_chain, programs)) < sum(map(longest_chain, packed))


@pytest.fixture
def network(rng):
    """A plan of many launches, a maker of operands, and the reference."""
    torch = pytest.importorskip("torch")
    subscripts, extents = random_network(rng, 30, (6, 9, 12))

    def draw():
        case = make_case(rng, subscripts, extents, "int32")
        return [torch.tensor(x, device="cuda") for x in case.operands], torch.tensor(case.expected(), device="cuda")

    plan = to.plan(subscripts, *draw()[0])
    assert len(plan.steps) > 3
    return torch, plan, draw


@needs_gpu
def test_replay_is_right_on_other_arrays_and_streams(network, spy, monkeypatch):
    torch, plan, draw = network
    monkeypatch.setattr(scripts, "_MOST_SINGLE_LAUNCHES", 0)
    replays, rewrites = spy(Graph, "launch"), spy(Graph, "replace")
    sets, streams = [draw() for _ in range(5)], [torch.cuda.Stream() for _ in range(11)]
    torch.cuda.synchronize()
    torch.cuda._sleep(100_000_000)  # So that graphs are rewritten while their launches are still queued.
    results = [plan(*sets[n % 5][0]) for n in range(20)]
    for n in range(60):
        with torch.cuda.stream(streams[n % 11]):
            results.append(plan(*sets[n % 5][0]))
    torch.cuda.synchronize()
    assert all(torch.equal(result, sets[n % 5][1]) for n, result in enumerate(results))
    assert len(replays) >= len(results) - 1 and rewrites  # Only the first call launches its kernels one by one.


@needs_gpu
def test_a_network_can_be_captured_in_a_users_graph(network, spy):
    torch, plan, draw = network
    replays = spy(Graph, "launch")
    (operands, _), (others, expected), graph = draw(), draw(), torch.cuda.CUDAGraph()
    for _ in range(3):
        plan(*operands)
    before = len(replays)
    with torch.cuda.graph(graph):
        result = plan(*operands)
    assert len(replays) == before > 0  # The user's graph received the kernels, and not our graph of them.
    plan(*others)
    assert len(replays) > before
    for operand, other in zip(operands, others):
        operand.copy_(other)
    graph.replay()
    assert torch.equal(result, expected)


def test_one_array_passed_many_times_is_contracted_once(device, rng):
    subscripts = "ab,bc,cd,de,ef,fg,gh,hi->ai"
    a, *others = (rng.integers(-1, 2, (70, 70)).astype(float) for _ in range(9))
    plan = to.plan(subscripts, *[a] * 8, device=device)
    # On a GPU, one fused launch that repeats a product may be quicker than two.
    assert plan.flops <= (3 if device == "cpu" else 4) * 2 * 70**3
    np.testing.assert_array_equal(plan(*[a] * 8), np.linalg.matrix_power(a, 8))
    np.testing.assert_array_equal(plan(*others), np.linalg.multi_dot(others))
    np.testing.assert_array_equal(plan(*[a] * 7, others[0]), np.linalg.matrix_power(a, 7) @ others[0])


def test_random_expressions_on_repeated_arrays(device, rng):
    arrays = [rng.integers(-2, 3, (3, 3)) + 1j * rng.integers(-2, 3, (3, 3)) for _ in range(2)]
    shared = 0
    for _ in range(60):
        terms = ["".join(rng.choice(list("abcdef"), 2)) for _ in range(rng.integers(4, 8))]
        subscripts = ",".join(terms) + "->" + "".join(sorted(set("".join(terms))))[: rng.integers(3)]
        operands = [[arrays[0], arrays[0], arrays[0].T, arrays[1]][rng.integers(4)] for _ in terms]
        expected = np.einsum(subscripts, operands[0].conj(), *operands[1:])
        np.testing.assert_array_equal(to.contract(subscripts, *operands, conj=[0], device=device), expected)
        plan = to.plan(subscripts, *operands, conj=[0], device=device)
        np.testing.assert_array_equal(plan(*operands), expected)
        apart = to.plan(subscripts, *(x.copy("K") for x in operands), conj=[0], device=device, optimize=plan.path)
        shared += plan.flops < apart.flops
    assert shared
