"""What cuBLAS and cuTENSOR are asked to do: carried out by NumPy on raw buffers, and by the libraries."""

import pytest
from support.problems import FLOATS, make_case, random_case
from support.programs import H100, plan_case, run_program

import tensorops as to

PRODUCTS = ["ik,kj->ij", "ki,jk->ji", "ik,k->i", "k,ik->i", "k,k->", "bik,bkj->bij", "bki,jk->bji", "iak,kbj->abij"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_cublas(dtype, rng, on_gpu):
    for subscripts in PRODUCTS * 4:
        extents = {mode: int(rng.integers(2, 12)) for mode in "abijk"}
        case = make_case(rng, subscripts, extents, dtype, rng.random() < 0.5, rng.random() < 0.5)
        program = plan_case(case, rng, "cublas", H100, engine="cublas", calls=1)
        assert "cublas" in [task.candidate.engine for task in program.tasks]
        run_program(program, case, on_gpu)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex128"])
def test_cublas_between_permutations(dtype, rng, on_gpu):
    for subscripts in ["akbc,cjka->jba", "pbak,kqba->qbp", "akic,kjcb->ijab"] * 2:
        case = make_case(rng, subscripts, {mode: int(rng.integers(3, 8)) for mode in "abcijkpq"}, dtype, scaled=True)
        run_program(plan_case(case, rng, "copies of", H100, engine="cublas", calls=1), case, on_gpu)


@pytest.mark.parametrize("dtype", FLOATS)
def test_cutensor(dtype, rng, on_gpu):
    functions = set()
    for _ in range(60):
        case = random_case(rng, dtype, sizes=(2, 3, 4), operands=int(rng.integers(1, 4)))
        program = plan_case(case, rng, "cutensor", H100, engine="cutensor", calls=1)
        functions.update(task.candidate.name for task in program.tasks)
        run_program(program, case, on_gpu)
    assert functions >= {"permutation", "contraction", "reduction", "elementwise_trinary"}


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("subscripts", PRODUCTS[:-1])
def test_a_matrix_product_needs_no_copy_in_any_order_or_with_padding(subscripts, order, rng):
    if "b" in subscripts and order == "F":
        subscripts = (
            ",".join(term[::-1] for term in subscripts.split("->")[0].split(",")) + "->" + subscripts.split("->")[1]
        )
    case = make_case(rng, subscripts, {"b": 3, "i": 9, "j": 10, "k": 11}, "float32")
    case.operands = [x.copy(order)[tuple(slice(2, None) for _ in x.shape)] for x in case.operands]
    program = plan_case(case, rng, "cublas", H100, engine="cublas")
    assert [task.candidate.engine for task in program.tasks] == ["cublas"]


@pytest.mark.parametrize(
    ("engine", "subscripts", "dtype", "reason"),
    [
        ("cublas", "ij->ji", "float32", "not a product of two"),
        ("cublas", "ik,kj->ij", "int64", "no product of int64"),
        ("cutensor", "ik,kj->ij", "bool", "no bool arithmetic"),
        ("kernels", "ik,kj->ij", "longdouble", "GPUs have no"),
    ],
)
def test_a_forced_engine_gives_its_reason(engine, subscripts, dtype, reason, rng):
    case = make_case(rng, subscripts, dict.fromkeys("ijk", 4), dtype)
    with pytest.raises(to.TensorOpsError, match=f"engine='{engine}' declines .*{reason}"):
        plan_case(case, rng, engine=engine)
