"""Operands that a plan captures."""

import numpy as np
import pytest
from support.problems import make_case, random_case, whole_numbers

import tensorops as to
from tensorops.arrays import to_host


def test_random_expressions(backend, rng):
    for _ in range(15):
        dtype = rng.choice(["float16", "float32", "complex128", "int16"])
        case = random_case(rng, dtype, backend.negative_strides, sizes=(0, 1, 2, 2, 3, 3, 4, 4, 5))
        if not backend.takes_out:
            case.out, case.options["beta"] = None, 0
        expected, out = case.expected(), None if case.out is None else backend.put(case.out)
        operands = [backend.put(x) for x in case.operands]
        constants = [n for n in range(len(operands)) if rng.random() < 0.6]
        scalars = {name: case.options.pop(name) for name in ("alpha", "beta") if name in case.options}
        plan = to.plan(case.subscripts, *operands, out=out, constants=constants, **case.options, **backend.options)
        result = plan(*(x for n, x in enumerate(operands) if n not in constants), out=out, **scalars)
        assert isinstance(result, backend.array_type)
        case.check(to_host(result), expected)


@pytest.fixture
def chain(rng):
    return make_case(rng, "ab,bc,cd,d->a", dict.fromkeys("abcd", 50), "float64")


def test_constants_are_contracted_once_and_their_values_are_captured(chain, device):
    *matrices, vector = chain.operands
    expected, plan = chain.expected(), to.plan(chain.subscripts, *chain.operands, constants=(0, 1, 2), device=device)
    lone = to.plan(chain.subscripts, *chain.operands, constants=[1], device=device)
    matrices[1][...] = np.nan
    assert (plan.flops, plan.subscripts, len(plan.path)) == (2 * 50**2, chain.subscripts, 3)
    np.testing.assert_array_equal(plan(vector), expected)
    np.testing.assert_array_equal(plan.map([(vector,), (2 * vector,)]), [expected, 2 * expected])
    np.testing.assert_array_equal(lone(matrices[0], matrices[2], vector), expected)


def test_a_constant_is_laid_out_once(rng, without_cpu_loops):
    """BLAS needs matrices. The compiled loops would need no copy."""
    a, b = whole_numbers(rng, (40, 30, 40, 30), "float64"), whole_numbers(rng, (200, 30, 30), "float64")
    plain, holding = (to.plan("akbl,jlk->jab", a, b, constants=positions, device="cpu") for positions in ((), [0]))
    assert len(holding.steps) == 1 < len(plain.steps)
    np.testing.assert_array_equal(holding(b), plain(a, b))


def test_float16_constants_do_not_overflow_between_steps(device):
    big, small = np.full(4, 1000, "float16"), np.full(4, 2.0**-12, "float16")
    result = to.plan("i,i,i->i", big, big, small, constants=(0, 1), device=device)(small)
    np.testing.assert_array_equal(result, np.full(4, 1e6 / 2**12, "float16"), strict=True)


def test_an_empty_sum_in_a_constant_makes_the_result_zero(device):
    x = np.array([np.inf, np.nan])
    assert to.plan("ij,i->i", np.ones((2, 0)), x, constants=[0], device=device)(x).tolist() == [0, 0]


def test_loading_takes_the_constants_again(chain, device, tmp_path):
    a, b, c, vector = chain.operands
    plan, file = to.plan(chain.subscripts, a, b, c, vector, constants=(1, 0), device=device), tmp_path / "plan.json"
    plan.save(file)
    loaded = to.load_plan(file, constants=[a, 2 * b])
    assert (loaded.steps, loaded.path) == (plan.steps, plan.path)
    np.testing.assert_array_equal(loaded(c, vector), 2 * chain.expected())
    with pytest.raises(ValueError, match=r"has constants at positions \[0, 1\]"):
        to.load_plan(file)
    with pytest.raises(ValueError, match=r"operand 1 .* has shape \(3, 50\)"):
        to.load_plan(file, constants=[a, b[:3]])


def test_refusals(chain):
    with pytest.raises(ValueError, match="among the 4 operand"):
        to.plan(chain.subscripts, *chain.operands, constants=[4])
    with pytest.raises(ValueError, match="must be an array and not a descriptor"):
        to.plan("i", to.TensorDescriptor("i", (2,), "float32"), constants=[0])
    with pytest.raises(ValueError, match=r"takes 3 operand\(s\) besides its constants, but 4"):
        to.plan(chain.subscripts, *chain.operands, constants=[0])(*chain.operands)


def test_map_gives_the_kind_of_array_that_a_call_gives():
    jax, x = pytest.importorskip("jax"), np.ones((2, 2), "float32")
    plan = to.plan("ij,jk", x, jax.device_put(x, jax.devices("cpu")[0]), constants=[1])
    for result in (plan(x), *plan.map([(x,), (x,)]), *plan.map((x,) for _ in range(2))):
        assert isinstance(result, jax.Array) and (result == 2).all()
