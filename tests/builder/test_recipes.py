"""The GPU's recipes on seeded random problems: carried out on host memory, and on the GPU itself."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.emulation import on_host, run_cublas, view
from support.problems import FLOATS, make_case, random_case, random_network, random_permutation
from support.programs import H100, TINY, run_executable

from tensorops.arrays import DEVICE_ARRAY, read_one
from tensorops.builder.options import checked
from tensorops.builder.recipes import stand_ins
from tensorops.builder.recipes.gpu_steps import Loops, Multiplication
from tensorops.builder.recipes.on_gpu import GpuRecipe
from tensorops.builder.recipes.structure import Structure, stride_order_of
from tensorops.builder.recipes.toolbox import Toolbox
from tensorops.calls.scalars import scaling_of
from tensorops.core.options import Options
from tensorops.core.problem import Scaling
from tensorops.cuda.device import get_device
from tensorops.engines.kernels import general

PRODUCTS = [
    *("ik,kj->ij", "ki,jk->ji", "ik,k->i", "k,k->", "bik,bk->bi", "ikb,kjb->ijb", "iak,kbj->abij", "akbc,cjka->jba"),
    *("bqhk,bshk->bhqs", "bhqs,bshk->bqhk", "xyij,aibjc->axbyc", "ab,bc,cd->da", "iik,kj->ji", "aks,kbt->ba"),
]


class HostToolbox:
    def __init__(self, target=H100, has_stand_ins=False):
        self.target, self.has_stand_ins = target, has_stand_ins

    def has(self, feature):
        return True

    def kernel(self, spec, scalar_type, may_wait):
        return on_host(spec, scalar_type) if may_wait else None

    def gemm(self, gemm, input_type, output_type, scalar_type, is_scaled):
        @np.errstate(all="ignore")
        def start(addresses, workspace, stream, alpha, beta):
            tensors = [SimpleNamespace(dtype=dtype) for dtype in (input_type, input_type, output_type)]
            problem = SimpleNamespace(tensors=tensors, dtype=scalar_type, scaling=is_scaled and 1 + bool(beta))
            run_cublas(problem, gemm, addresses, workspace, alpha, beta)

        return SimpleNamespace(start=start)

    def stand_in(self, problem):
        torch = pytest.importorskip("torch")

        def tensor(access, address, modes):
            shape, strides = [problem.extents[m] for m in modes], [access.strides[m] for m in modes]
            span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
            raw = torch.from_numpy(view(address, [span * access.itemsize], [1], "uint8"))
            return raw.view(getattr(torch, access.dtype)).as_strided(shape, strides)

        def start(addresses, workspace, stream, alpha, beta):
            kept = problem.kept[::-1]
            inputs = [tensor(t, address, problem.summed[::-1] + kept) for t, address in zip(problem.inputs, addresses)]
            stand_ins.compute(problem, inputs, tensor(problem.output, addresses[-1], kept))

        return SimpleNamespace(start=start)


@pytest.fixture
def toolbox(on_gpu):
    return Toolbox(get_device(0), DEVICE_ARRAY) if on_gpu else HostToolbox()


def layouts_of(case):
    return [read_one(x)[2].layout for x in (*case.operands, case.out) if x is not None]


def recipe_for(case, toolbox, order="C"):
    has_out, options = case.out is not None, checked(Options(conj=case.options.get("conj", ())), len(case.operands))
    scaling = scaling_of(case.options.get("alpha", 1), case.options.get("beta", 0), has_out)[0]
    stride_orders = [stride_order_of(read_one(x)[2]) for x in (*case.operands, case.out) if x is not None]
    if has_out and not stride_orders[-1].is_orderly:
        case.out = case.out.copy()
        return recipe_for(case, toolbox, order)
    return GpuRecipe(
        Structure(case.subscripts, options, layouts_of(case), has_out), stride_orders, options, scaling, order, toolbox
    )


def run(case, toolbox, on_gpu, order="C"):
    """Gives the kinds of step that ran."""
    recipe = recipe_for(case, toolbox, order)
    run_executable(recipe.bind(layouts_of(case)).executable, case, on_gpu)
    return [step for form in recipe._forms.values() for step in form.steps]


@pytest.fixture
def prefers_products(monkeypatch):
    """At these sizes the general kernel would win every step."""
    monkeypatch.setattr(general, "terms_of", lambda *arguments: {"serial.slow": 1e-3})


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128", "int8"])
def test_random_problems(dtype, rng, toolbox, on_gpu):
    for _ in range(60):
        run(random_case(rng, dtype), toolbox, on_gpu, rng.choice(["C", "F", "any"]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_with_and_without_copies(dtype, rng, toolbox, on_gpu, prefers_products):
    steps = []
    for subscripts in PRODUCTS * 4:
        extents = {mode: int(rng.choice([1, 2, 3, 4, 8, 9])) for mode in subscripts if mode.isalpha()}
        case = make_case(rng, subscripts, extents, dtype, rng.random() < 0.5, rng.random() < 0.4)
        steps += run(case, toolbox, on_gpu, rng.choice(["C", "F", "any"]))
    for _ in range(40):
        steps += run(random_case(rng, dtype), toolbox, on_gpu, rng.choice(["C", "any"]))
    assert {step.kernel if type(step) is Loops else "gemm" for step in steps} == {
        "gemm",
        "general",
        "multiply",
        "transpose",
    }


def test_the_host_loops_over_a_short_batch_where_copies_would_cost_more(rng, on_gpu, toolbox, prefers_products):
    toolbox.target = replace(H100, bytes_per_second=3e9)
    steps = []
    for subscripts in PRODUCTS[6:11] * 3:
        extents = {mode: 2 if mode in "ab" else int(rng.integers(3, 9)) for mode in subscripts if mode.isalpha()}
        steps += run(make_case(rng, subscripts, extents, "float32", scaled=True), toolbox, on_gpu)
    assert any(isinstance(step, Multiplication) and len(step.batch) > 1 for step in steps)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex64", "complex128"])
def test_permutations(dtype, rng, toolbox, on_gpu):
    toolbox.target = TINY
    for _ in range(40):
        subscripts, extents = random_permutation(rng, 7, int(rng.choice([300, 5000, 40_000])))
        steps = run(make_case(rng, subscripts, extents, dtype, rng.random() < 0.4), toolbox, on_gpu)
        assert [step.kernel for step in steps] == ["transpose"]


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "complex128"])
def test_products_that_sum_nothing(dtype, rng, toolbox, on_gpu):
    toolbox.target = TINY
    for _ in range(30):
        subscripts, extents = random_permutation(rng, 6, int(rng.choice([300, 5000, 20_000])))
        first, output = subscripts.split("->")
        second = "".join(mode for mode in rng.permutation(list(first)) if rng.random() < 0.6)
        extents = {mode: -(-n // 16) * 16 if n > 8 and rng.random() < 0.7 else n for mode, n in extents.items()}
        if rng.random() < 0.6:  # All three in one order, which allows whole vectors.
            second, output = "".join(sorted(second)), first
        first = "".join(mode for mode in first if mode not in second or rng.random() < 0.6)
        case = make_case(rng, f"{first},{second}->{output}", extents, dtype, rng.random() < 0.4, rng.random() < 0.4)
        assert [step.kernel for step in run(case, toolbox, on_gpu)] == ["multiply"]


def test_a_form_serves_the_extents_near_its_own(rng, toolbox, on_gpu, prefers_products):
    subscripts = "awx,astb,wusp,bvy->xptyuv"
    cases = [
        make_case(
            rng, subscripts, dict.fromkeys("wstupv", 2) | dict(zip("axby", rng.integers(8, 12, 4).tolist())), "float64"
        )
        for _ in range(8)
    ]
    recipe = recipe_for(cases[0], toolbox)
    for case in cases:
        run_executable(recipe.bind(layouts_of(case)).executable, case, on_gpu)
    assert len(recipe._forms) == 1


def test_networks(rng, toolbox, on_gpu):
    for operands in (5, 8, 9, 20):
        run(make_case(rng, *random_network(rng, operands), "float64", True), toolbox, on_gpu)


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128"])
def test_pytorch_stands_in_for_every_kernel(dtype, rng):
    toolbox, count = HostToolbox(has_stand_ins=True), 0
    for _ in range(150):
        case = random_case(rng, dtype, negative=False)
        recipe = recipe_for(case, toolbox)
        if recipe.scaling == Scaling.NONE:
            prepared = recipe.bind(layouts_of(case))
            run_executable(prepared.executable, case, False)
            count += prepared.awaits_kernels
    assert count > 40
