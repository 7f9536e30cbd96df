"""Each kernel family, forced at ragged sizes: on the host through g++, and on the GPU."""

import numpy as np
import pytest
from support.families import CHAINS, FAMILIES, draw
from support.problems import FLOATS, INTEGERS, Case, make_case, random_case, random_permutation, scattered
from support.programs import H100, TINY, plan_case, run_program

from tensorops.core.dtypes import to_numpy


def force(case, rng, wanted, on_gpu, **options):
    program = plan_case(case, rng, wanted, **options)
    assert program is not None, f"no route has {wanted!r}: {case}"
    return run_program(program, case, on_gpu)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_the_general_kernel_runs_anything(dtype, rng, on_gpu):
    for _ in range(12):
        force(random_case(rng, dtype), rng, "general", on_gpu, calls=1, engine="kernels")


@pytest.mark.parametrize("family", ["long sum", "dot", "reduction"])
def test_the_general_kernel_splits_long_sums(family, rng, on_gpu):
    splits = []
    for dtype in ("float32", "complex128", "int16") * 2:
        case = draw(rng, FAMILIES[family], dtype)
        program = plan_case(case, rng, "general", target=H100, calls=1)
        run_program(program, case, on_gpu)
        splits.append(program.tasks[-1].candidate.config.splits * program.tasks[-1].candidate.config.lanes)
    assert max(splits) > 1


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_permutations_keep_every_bit(dtype, rng, on_gpu):
    for max_rank in (3, 8, 30) * (3 if on_gpu else 1):
        subscripts, extents = random_permutation(rng, max_rank, 2**20 if on_gpu else 2**15)
        shape = [extents[mode] for mode in subscripts.split("->")[0]]
        bits = rng.integers(0, 2 if dtype == "bool" else 256, np.prod(shape) * to_numpy(dtype).itemsize, np.uint8)
        array = bits.view(to_numpy(dtype)).reshape(shape)
        case = Case(subscripts, [scattered(rng, array) if rng.random() < 0.4 else array])
        wanted = np.einsum(subscripts, array.view(f"V{array.itemsize}")).tobytes()
        case.expected, case.check = lambda c=case: np.einsum(c.subscripts, *c.operands), lambda *_: None
        assert force(case, rng, "threads", on_gpu).tobytes() == wanted, case


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "int8"])
def test_permutations_scale_and_conjugate(dtype, rng, on_gpu):
    for _ in range(3):
        force(make_case(rng, *random_permutation(rng, 4, 2**14), dtype, True, True), rng, "threads", on_gpu)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int32", "bool"])
def test_tiled_contractions(family, dtype, rng, on_gpu):
    force(draw(rng, FAMILIES[family], dtype), rng, "tile", on_gpu)


@pytest.mark.parametrize(("dtype", "precision"), [*((dtype, "full") for dtype in FLOATS), ("float32", "tf32")])
def test_tiles_on_matrix_units(dtype, precision, rng, on_gpu):
    cases = (draw(rng, FAMILIES["middle"], dtype) for _ in range(12))
    programs = ((plan_case(case, rng, "matrices", precision=precision), case) for case in cases)
    found = (pair for pair in programs if pair[0])
    for _ in range(2):
        run_program(*next(found), on_gpu)


@pytest.mark.parametrize("result", ["int32", "float32"])
def test_int8_on_matrix_units(result, rng, on_gpu):
    for engine, wanted in (("kernels", "int8 matrices"), ("cublas", "in int8")):
        case = make_case(rng, "ik,kj->ij", {"i": 72, "j": 52, "k": 112}, "int8")
        case.options["dtype"] = result
        force(case, rng, wanted, on_gpu, engine=engine)


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex128", "uint8"])
def test_fused_steps(chain, dtype, rng, on_gpu):
    force(draw(rng, CHAINS[chain], dtype), rng, "fused", on_gpu)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tiles_on_random_expressions(dtype, rng, on_gpu):
    ran = 0
    for _ in range(40 if on_gpu else 10):
        case = random_case(rng, dtype, sizes=(2, 3, 4, 7, 8, 12, 19), modes=5, operands=int(rng.integers(2, 4)))
        if program := plan_case(case, rng, "tile", target=TINY):
            run_program(program, case, on_gpu)
            ran += 1
    assert ran >= 3


def test_an_infinity_stays_one_where_boxes_overhang(rng, on_gpu):
    for family, wanted in ((FAMILIES["long sum"], "tile"), (CHAINS["weighted sum"], "fused")):
        case = make_case(rng, family[0], {"k": 331, "n": 331, "p": 3, "q": 3, "i": 5, "j": 7}, "float32")
        case.operands = [np.abs(x) + 1 for x in case.operands]
        case.operands[0][-1] = np.inf
        assert np.isposinf(force(case, rng, wanted, on_gpu)).all()
