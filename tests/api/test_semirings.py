"""Other sums and products, against brute force."""

import functools
import itertools
import pickle

import numpy as np
import pytest
from support.families import FAMILIES
from support.problems import Case, random_expression, scattered
from support.programs import plan_case, run_program
from support.semirings import DEFINITIONS, brute_force

import tensorops as to
from tensorops.core import dtypes

every_semiring = pytest.mark.parametrize("semiring", DEFINITIONS)


class SemiringCase(Case):
    def expected(self):
        return brute_force(self.subscripts, self.operands, self.options["semiring"]).astype(self.operands[0].dtype)

    def check(self, got, expected):
        assert got.dtype == expected.dtype, self
        slack = 100 * np.finfo(got.dtype).eps if self.options["semiring"] == "log-sum-exp" else 0
        np.testing.assert_allclose(got.astype(float), expected.astype(float), slack, slack, err_msg=repr(self))


def draw(rng, subscripts, extents, semiring, dtype):
    operands = []
    for term in subscripts.split("->")[0].split(","):
        shape = [extents[mode] for mode in term]
        values = np.array(rng.integers(0 if semiring == "max-product" else -60, 6, shape), float)
        if np.dtype(dtype).kind == "f":
            values[rng.random(shape) < rng.choice([0, 0.2, 0.9])] = DEFINITIONS[semiring][2]
        values = np.asarray(values > -20 * rng.random() if semiring == "or-and" else values.astype(dtype))
        operands.append(scattered(rng, values, negative=False) if rng.random() < 0.4 else values)
    return SemiringCase(subscripts, operands, options={"semiring": semiring})


@every_semiring
def test_random_expressions(semiring, backend, rng):
    for _ in range(25):
        dtype = rng.choice(["float16", "float32", "float64", "float64" if semiring == "log-sum-exp" else "int32"])
        subscripts, extents = random_expression(rng, sizes=(0, 1, 2, 2, 3, 3, 4, 5) if "float" in dtype else (1, 2, 3))
        backend.run(draw(rng, subscripts, extents, semiring, dtype))


@every_semiring
@pytest.mark.parametrize("family", ["middle", "long sum"])
def test_tiled_kernels_at_ragged_sizes(semiring, family, on_gpu, rng):
    subscripts, ranges = FAMILIES[family]
    dtype = "int32" if (semiring, family) == ("min-plus", "middle") else "float32"
    case = draw(rng, subscripts, {mode: rng.integers(*span) | 1 for mode, span in ranges.items()}, semiring, dtype)
    run_program(plan_case(case, rng, "tile"), case, on_gpu)


@every_semiring
def test_sums_over_slices_and_constants(semiring, device, rng):
    case = draw(rng, "ab,bc,cd,da->", dict.fromkeys("abcd", 24), semiring, "float64")
    plan = to.plan(case.subscripts, *case.operands, semiring=semiring, device=device, memory_limit=2500, constants=[0])
    case.check(np.asarray(plan(*case.operands[1:])), case.expected())
    assert plan.workspace_size <= 2500


@pytest.mark.parametrize("semiring", ["max-plus", "min-plus", "max-product", "log-sum-exp"])
def test_two_operands_follow_ieee_for_any_values(semiring, device, rng):
    a, b = (rng.choice([-3.0, -1, 0, 2, np.inf, -np.inf, np.nan], (40, 3), p=[0.22] * 4 + [0.04] * 3) for _ in "ab")
    got = to.plan("ik,jk->ij", a, b, semiring=semiring, device=device)(a, b)
    np.testing.assert_allclose(got, brute_force("ik,jk->ij", [a, b], semiring), 1e-14, 1e-14)


def shifted_case(rng, dtype):
    """Rows that are ordinary, spread beyond the exponential's range, impossible, and not numbers."""
    subscripts = rng.choice(["ik,kj->ij", "bki,jkb->jbi", "iklb,bljk->bij"])
    case = draw(rng, subscripts, {"b": 2, "i": 37, "j": 21, "k": rng.choice([19, 300]), "l": 3}, "log-sum-exp", dtype)
    for operand, term, mode in zip(case.operands, subscripts.split(","), "ij"):
        rows = np.moveaxis(operand, term.index(mode), 0)
        rows[...] = np.where(rng.random(rows.shape) < 0.2, -np.inf, rng.normal(30, 1, rows.shape))
        rows[:9] = rng.uniform(-1, 0, rows[:9].shape) * np.geomspace(30, 30_000, 9).reshape(9, *[1] * (rows.ndim - 1))
        rows[9], rows[10].flat[3] = -np.inf, np.nan
    return case


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_log_sum_exp_as_a_shifted_product_loses_no_digits(dtype, on_gpu, rng):
    case = shifted_case(rng, dtype)
    run_program(plan_case(case, rng, "shifted"), case, on_gpu)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_cpu_shifts_a_log_sum_exp_product(dtype, rng):
    case = shifted_case(rng, dtype)
    case.operands = [
        np.repeat(x, 8, term.index(m)) for x, term, m in zip(case.operands, case.subscripts.split(","), "ij")
    ]
    plan = to.plan(case.subscripts, *case.operands, semiring="log-sum-exp", device="cpu")
    assert "shifted logarithms" in plan.explain()
    case.check(plan(*case.operands), case.expected())


def test_a_long_log_sum_exp_keeps_its_digits(device):
    a = np.full(2**22, 1000, "float32")
    assert to.contract("k,k->", a, -a, semiring="log-sum-exp", device=device) == pytest.approx(22 * np.log(2), 1e-5)


def test_the_maximum_of_narrow_negative_integers_in_a_wider_type(device):
    a = np.full((300, 1001), -5, "int8")
    tensors = to.TensorDescriptor("ij", a.shape, "int8"), to.TensorDescriptor("i", (300,), "int32")
    plan = to.Operation.reduction(tensors[0], out=tensors[1], op="max").plan(to.PlanPreference(device=device))
    assert (plan(a) == -5).all()


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (float, {"semiring": "tropical"}, "semiring must be one of"),
        (float, {"semiring": "max-plus", "alpha": 2}, "takes no alpha or beta"),
        (float, {"semiring": "or-and"}, "pass boolean arrays"),
        (complex, {"semiring": "max-product"}, "does not work in complex128"),
        (int, {"semiring": "log-sum-exp"}, "pass real floats"),
    ],
)
def test_refusals(dtype, options, message):
    with pytest.raises(to.TensorOpsError, match=message):
        to.contract("i,i", np.ones(2, dtype), np.ones(2, dtype), **options)


def test_a_saved_plan_keeps_its_semiring(tmp_path):
    a = np.array([1.0, 5.0])
    to.plan("i,i", a, a, semiring="min-plus").save(tmp_path / "plan.json")
    assert to.load_plan(tmp_path / "plan.json")(a, a) == 2


def long_chain(rng, semiring, dtype):
    """Its partial results need more digits than 16 bits have, though the whole is small."""
    values = rng.uniform(0.5, 1.5, (12, 6, 6))
    if semiring != "max-product":
        values[0], values[-1] = values[0] + 2000, values[-1] - 2000
    factors = list(values.astype(dtypes.to_numpy(dtype)))
    add, multiply, _ = DEFINITIONS[semiring]
    exact = functools.reduce(lambda a, b: add.reduce(multiply(a[..., None], b), 1), [x.astype(float) for x in factors])
    return ",".join(map("".join, itertools.pairwise("abcdefghijklm"))) + "->am", factors, exact


@pytest.mark.parametrize("semiring", ["max-plus", "min-plus", "max-product", "log-sum-exp"])
@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_16_bit_results_are_rounded_only_once(semiring, dtype, device, rng):
    subscripts, factors, exact = long_chain(rng, semiring, dtype)
    options = {"semiring": semiring, "device": device, "optimize": False, "precision": "fp16"}
    folded = to.plan(subscripts, *factors, constants=range(5), **options)
    results = [to.contract(subscripts, *factors, memory_limit=limit, **options) for limit in (None, 1024)]
    for result in (*results, folded(*factors[5:]), pickle.loads(pickle.dumps(folded))(*factors[5:])):
        assert result.dtype.name == dtype
        np.testing.assert_allclose(result.astype(float), exact, 2**-8 if dtype == "bfloat16" else 2**-11, 1e-3)
