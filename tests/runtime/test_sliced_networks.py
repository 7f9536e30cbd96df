"""Networks that do not fit: paths found with their slices, phases, given trees, and saving all that."""

import itertools
import json
import tracemalloc
import warnings
from dataclasses import replace

import cotengra
import numpy as np
import pytest
from support.networks import lattice, sliced_tree
from support.problems import ROOT, make_case
from support.programs import H100, request_for

import tensorops as to
from tensorops.arrays import to_host
from tensorops.builder import plan_files
from tensorops.core.options import Options
from tensorops.planner.paths import annealing
from tensorops.planner.planning import find_paths
from tensorops.planner.slices.schedule import choose_schedule


def peak_of(plan, operands):
    tracemalloc.start()
    result = plan(*operands)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


def chain(rng, links, extent):
    """Each link is a ring of small operands with large intermediates, and passes one vector on."""
    terms = []
    for n in range(0, 7 * links, 7):
        a, b, c, d, e, f = range(n + 1, n + 7)
        terms += [(n, a, b, e), (b, c, f), (c, d, e), (d, a, f, n + 7)]
    shapes = ([2 if mode % 7 == 0 else extent for mode in term] for term in terms)
    return terms, [rng.uniform(0, 2, shape) / extent**1.5 for shape in shapes]


def test_a_path_found_with_its_slices_beats_slicing_the_best_path(device, rng):
    case, limit = lattice(rng, 6, 5), 2**17
    whole = to.plan(case.subscripts, *case.operands, device="cpu", optimize="greedy")
    operands = list(map(to.to_device, case.operands)) if device == "cuda" else case.operands
    plan = to.plan(case.subscripts, *operands, memory_limit=limit, device=device)
    assert plan.workspace_size <= limit < whole.workspace_size / 10
    assert plan.flops < 2 * sliced_tree(case, limit // 16).contraction_cost()
    assert to_host(plan(*operands)) == pytest.approx(whole(*case.operands), 1e-12)


def awkward_network(rng):
    """With a mode in many operands, a scalar, a mode of extent 1, and a part that is joined to nothing."""
    terms = lattice(rng, 4, 2).subscripts[:-2].split(",")
    terms = [term + "Z" * (n % 3 == 0) + {1: "Y", 9: "XW", 14: "V"}.get(n, "") for n, term in enumerate(terms)]
    terms += ["", "UT", "TU"]
    extents = dict.fromkeys("".join(terms), 5) | {"Z": 3, "Y": 2, "W": 1}
    case = make_case(rng, ",".join(terms) + "->YZW", extents, "int64", strided=True)
    case.operands[-3][...] = 3
    return case


def test_a_network_that_fits_may_still_be_outlined_in_several_phases(rng):
    """Host operands that go to a GPU are outlined for streaming."""
    request = request_for(awkward_network(rng))
    request = replace(request, moved=tuple(range(len(request.inputs) + 1)))
    for limit in (2**16, 2**18, 2**20):
        options = Options(memory_limit=limit)
        assert choose_schedule(request, H100, options, find_paths(request, "auto"), (), {}, "memory_limit")


def test_searched_slices_with_open_shared_and_lone_modes(device, rng):
    case = awkward_network(rng)
    plan = to.plan(case.subscripts, *case.operands, memory_limit=2**16, device=device)
    assert "slice(s)" in plan.explain() and plan.workspace_size <= 2**16
    case.check(plan(*case.operands), case.expected())


def test_a_long_chain_of_large_links_loops_over_each_link_alone(device, rng):
    terms, operands = chain(rng, 12, 12)
    arguments, limit = [*itertools.chain(*zip(operands, terms)), (0, 84)], 60_000
    whole = to.plan(*arguments, device="cpu", optimize="greedy")
    plan = to.plan(*arguments, memory_limit=limit, optimize=whole.path, device=device)
    assert plan.workspace_size <= limit < whole.workspace_size / 3 and plan.flops < 2 * whole.flops
    np.testing.assert_allclose(plan(*operands), whole(*operands), 1e-12)


def test_a_given_tree_keeps_its_slices_and_its_memory(rng):
    case = lattice(rng, 5, 8)
    tree = sliced_tree(case, 2**14)
    whole = to.plan(case.subscripts, *case.operands, optimize=tree.get_path(), device="cpu")
    plan = to.plan(case.subscripts, *case.operands, optimize=tree, device="cpu")
    result, peak = peak_of(plan, case.operands)
    assert result == pytest.approx(whole(*case.operands), 1e-12)
    assert peak <= 2 * 8 * tree.peak_size() < whole.workspace_size / 3 and plan.flops <= 2 * tree.contraction_cost()
    assert all(f"{mode!r} by 1" in plan.explain() for mode in tree.sliced_inds)


def test_a_tree_whose_slices_cut_nothing_runs_whole(rng):
    def tree(shape):
        whole = cotengra.ContractionTree.from_path(["ij", "ij"], "ji", dict(zip("ij", shape)), path=[(0, 1)])
        return whole.remove_ind("i")

    a, b = rng.normal(size=(2, 8, 8))
    expected = (a * b).T
    plan = to.plan("ij,ij->ji", a[:1], b[:1], optimize=tree((1, 8)), device="cpu")
    assert "slice(s)" not in plan.explain() and (plan(a[:1], b[:1]) == expected[:, :1]).all()
    to.contract("ij,ij->ji", a, b, out=a, optimize=tree((8, 8)), device="cpu")
    assert (a == expected).all()


def test_a_tree_that_does_not_fit_the_call_is_refused(rng):
    case = lattice(rng, 3, 4)
    tree = sliced_tree(case, 16)
    with pytest.raises(ValueError, match="which these operands lack"):
        to.contract(case.subscripts, *lattice(rng, 3, 3).operands, optimize=tree)
    with pytest.raises(ValueError, match="projects mode"):
        to.contract(case.subscripts, *case.operands, optimize=tree.unslice_all().remove_ind("a", project=0))


@pytest.mark.parametrize("is_given", [False, True])
def test_a_saved_plan_holds_its_slices(is_given, device, rng, tmp_path, monkeypatch):
    """On a GPU the limit makes the operands stream."""
    case = lattice(rng, 4, 7)
    options = {"optimize": sliced_tree(case, 2**12)} if is_given else {"memory_limit": 2**17, "optimize": "greedy"}
    plan = to.plan(case.subscripts, *case.operands, device=device, **options)
    plan.save(file := tmp_path / "plan.json")
    monkeypatch.setattr(annealing, "slices_of", None)
    with warnings.catch_warnings(action="error"):
        loaded = to.load_plan(file)
    assert "slice(s)" in plan.explain() and (loaded.steps, loaded.workspace_size) == (plan.steps, plan.workspace_size)
    assert loaded(*case.operands) == plan(*case.operands)

    document = json.loads(file.read_text())
    for slices in ([[99, []]], [[14, [["a", 0]]]], [[14, [["nowhere", 1]]]]):
        file.write_text(
            json.dumps((changed := document | {"slices": slices}) | {"checksum": plan_files.checksum(changed)})
        )
        with pytest.raises(ValueError, match="is damaged"):
            to.load_plan(file)


def test_the_shipped_plan_of_version_4_still_opens(rng):
    document = json.loads((ROOT / "plans" / "rings.json").read_text())
    with warnings.catch_warnings(action="ignore"):
        plan = to.load_plan(ROOT / "plans" / "rings.json")
    operands = [rng.uniform(0, 1, entry["extents"]) for entry in document["inputs"]]
    mantissa, exponent = plan(*(operand * 1e100 for operand in operands))
    expected = np.einsum(plan.subscripts, *operands, optimize=["einsum_path", *plan.path])
    np.testing.assert_allclose(mantissa * 10 ** (exponent - 100 * len(operands)), expected, 1e-12)
    cuts = [f"{mode!r} by {size}" for _, sizes in document["slices"] for mode, size in sizes]
    assert cuts and all(cut in plan.explain() for cut in cuts)


def test_a_limit_that_does_not_bind_leaves_a_gradient_its_steps(rng, spy):
    torch = pytest.importorskip("torch")
    from tensorops.calls import binding

    case, calls = lattice(rng, 4, 3), spy(binding.Binding, "run")
    tensors = [torch.tensor(x, requires_grad=True) for x in case.operands]
    to.contract(case.subscripts, *tensors, memory_limit="1GiB").backward()
    assert calls and all(len(own.fitting.inputs) <= 3 and own.fitting.options.memory_limit is None for own, *_ in calls)


def test_a_gradient_takes_a_path_found_with_its_slices(rng, spy):
    torch = pytest.importorskip("torch")
    case, searches = lattice(rng, 5, 5), spy(annealing, "search")
    tensors = [torch.tensor(x, requires_grad=n == 0) for n, x in enumerate(case.operands)]
    got, want = (
        torch.autograd.grad(to.contract(case.subscripts, *tensors, memory_limit=limit), tensors[0])
        for limit in (30_000, None)
    )
    assert len(searches) == 1
    torch.testing.assert_close(got, want)


def test_a_gradient_keeps_a_trees_slices(rng, spy):
    torch = pytest.importorskip("torch")
    from tensorops.calls import binding

    case, calls = lattice(rng, 3, 24), spy(binding.Binding, "run")
    tree, tensors = sliced_tree(case, 24**3), [torch.tensor(x, requires_grad=True) for x in case.operands]
    got = torch.autograd.grad(to.contract(case.subscripts, *tensors, optimize=tree), tensors[:2])
    assert max(own.runner.executable.workspace_bytes for own, *_ in calls) <= 2 * 8 * tree.peak_size()
    torch.testing.assert_close(got, torch.autograd.grad(to.contract(case.subscripts, *tensors), tensors[:2]))
