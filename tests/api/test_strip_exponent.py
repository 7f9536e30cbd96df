"""Results as a mantissa and an exponent."""

import functools
import itertools
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from support.emulation import emulate, needs_compiler
from support.problems import make_case, random_expression, random_network, whole_numbers
from support.programs import TINY, request_of

import tensorops as to
from tensorops.arrays import to_host
from tensorops.core.exponents import Goal
from tensorops.core.options import Options
from tensorops.planner.planning import find_paths, plan_program
from tensorops.runtime.linking import link

TYPES = ["float32", "float64", "complex64", "complex128"]


def far_out(rng, operands):
    """Each times a power of two near the end of its type's range; and the base-10 exponent that this adds."""
    powers = [int(np.finfo(x.dtype).maxexp * rng.choice([-0.9, 0.9, 0.8, 0])) for x in operands]
    return [np.asarray(x * x.dtype.type(2.0**power), order="C") for x, power in zip(operands, powers)], sum(
        powers
    ) * math.log10(2)


def check(answer, expected, decimal=0.0):
    mantissa, exponent = (np.asarray(to_host(part)) for part in answer)
    assert (mantissa.dtype, mantissa.shape, exponent.dtype, exponent.shape) == (
        expected.dtype,
        expected.shape,
        "f8",
        (),
    )
    if not expected.any():
        assert not mantissa.any() and exponent == 0
        return
    slack = max(20 * np.finfo(expected.dtype).eps, 1e-11)
    assert exponent == int(exponent) and 1 - slack <= np.maximum(abs(mantissa.real), abs(mantissa.imag)).max() <= 10
    np.testing.assert_allclose(mantissa * 10 ** (exponent - decimal), expected, slack, slack * abs(expected).max())


def ising(rows, columns, coupling):
    sites = np.arange(rows * columns).reshape(rows, columns)
    pairs = [*zip(sites[:-1].flat, sites[1:].flat), *zip(sites[:, :-1].flat, sites[:, 1:].flat)]
    return pairs, coupling * np.array([[1.0, -1], [-1, 1]])


def test_random_expressions_out_of_range(backend, rng):
    for _ in range(20):
        subscripts, extents = random_expression(rng, sizes=(0, 1, 2, 3, 3, 4, 5, 5))
        case = make_case(rng, subscripts, extents, rng.choice(TYPES), True, negative=backend.negative_strides)
        operands, decimal = far_out(rng, case.operands) if rng.random() < 0.7 else (case.operands, 0)
        options = case.options | backend.options
        answer = to.contract(subscripts, *map(backend.put, operands), strip_exponent=True, **options)
        assert all(isinstance(part, backend.array_type) for part in answer)
        check(answer, case.expected(), decimal)


def emulated(subscripts, operands, path=None, **options):
    """The GPU's program, on the host."""
    request = replace(request_of(subscripts, operands, **options), exponent=Goal.DECIMAL, calls=1)
    program = plan_program(request, TINY, Options(), [path] if path else find_paths(request, "auto"), {})
    executable = link(program, [emulate(task) for task in program.tasks], len(operands))
    answer = np.empty(request.result.shape, request.dtype), np.empty(())
    workspace = np.full(executable.workspace_bytes + 256, 0x7B, "u1")
    start = workspace.ctypes.data + -workspace.ctypes.data % 256
    executable.run([array.ctypes.data for array in (*operands, *answer)], start, 0, 1, 0)
    return answer


@needs_compiler
def test_the_gpus_kernels_on_the_host(rng):
    for dtype, extent in (("float32", 70), ("complex128", 3)):
        case = make_case(rng, "ab,bc,ca->ab", dict.fromkeys("abc", extent), dtype)
        operands, decimal = far_out(rng, case.operands)
        check(emulated(case.subscripts, operands, **case.options), case.expected(), decimal)


def opposed(rng, dtype, shapes, terms):
    """Operands that fill their type's range, though each term of the whole is of one size; and those terms' digits.

    Along every other summed mode, one operand grows as the next shrinks.
    """
    reach = np.finfo(dtype).maxexp - 8
    digits = [whole_numbers(rng, shape, dtype) for shape in shapes]
    operands = [x.copy() for x in digits]
    for n in range(len(terms) - 1):
        (mode,) = set(terms[n][-1:]) & set(terms[n + 1])
        powers = rng.choice([-reach, 0, reach], shapes[n][-1]) * (n % 2 == 0)
        operands[n] *= (2.0**powers).astype(dtype)
        np.moveaxis(operands[n + 1], terms[n + 1].index(mode), -1)[...] *= (2.0**-powers).astype(dtype)
    return operands, digits


WIDE = [
    ("k,k->", [(5000,), (5000,)]),
    ("ik,kj->ij", [(90, 70), (70, 3)]),
    ("bik,bkj->bji", [(30, 3, 100), (30, 100, 2)]),
    ("ij,jk,kl,lm,m->i", [(5, 6), (6, 7), (7, 4), (4, 9), (9,)]),
]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("subscripts", "shapes"), WIDE, ids=[subscripts for subscripts, _ in WIDE])
def test_operands_that_fill_the_range(subscripts, shapes, dtype, device, rng):
    operands, digits = opposed(rng, dtype, shapes, subscripts.split("->")[0].split(","))
    for limit in (None, 1500 * np.dtype(dtype).itemsize):
        answer = to.contract(
            subscripts, *operands, strip_exponent=True, optimize=False, memory_limit=limit, device=device
        )
        check(answer, np.einsum(subscripts, *digits))


@needs_compiler
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_gpus_kernels_on_operands_that_fill_the_range(dtype, rng):
    for subscripts, shapes in WIDE:
        operands, digits = opposed(rng, dtype, shapes, subscripts.split("->")[0].split(","))
        path = ((0, 1), *((0, n) for n in range(len(shapes) - 2, 0, -1)))
        check(emulated(subscripts, operands, path), np.einsum(subscripts, *digits))


def selecting_chain(dtype):
    """Its intermediates span nearly the whole range, and the last operand picks their smallest element."""
    info = np.finfo(dtype)
    large, small = 2.0 ** (info.maxexp - 8), 2.0 ** (info.minexp + 8)
    first, turn = np.zeros((40, 40), dtype), np.roll(np.eye(40, dtype=dtype), 1, 1)
    first[0, 0], first[0, 1] = large, 3 * small
    last = np.zeros(40, dtype)
    last[4], last[9] = 1 / small / 64, large
    return "ab,bc,cd,de,e->", [first, turn, turn.copy(), turn.copy(), last], np.array(3 / 64, dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("elements", [None, 700])
@pytest.mark.parametrize("output", ["", "a"])
def test_intermediates_that_fill_the_range(dtype, elements, output, device):
    subscripts, operands, value = selecting_chain(dtype)
    limit = elements and elements * np.dtype(dtype).itemsize + 2000
    options = {"strip_exponent": True, "optimize": False, "memory_limit": limit, "device": device}
    plan = to.plan(subscripts + output, *operands, **options)
    assert not limit or "slice(s)" in plan.explain()
    check(plan(*operands), np.eye(1, 40, dtype=dtype)[0] * value if output else value)


@pytest.mark.parametrize("place", ["cpu", pytest.param("emulated", marks=needs_compiler)])
def test_what_a_plain_call_flushes_is_lost_first(place):
    """The first product spans the whole range, and the terms of the second would span more."""
    a, b, c = (np.exp2(x, dtype="float32") for x in ([10, -120], [[100, -120]] * 2, [-np.inf, 110]))
    subscripts, operands, path = "i,i,ij,j->i", [a, a, b, c], ((0, 1), (0, 2), (0, 1))
    if place == "emulated":
        answer = emulated(subscripts, operands, path)
    else:
        answer = to.contract(subscripts, *operands, strip_exponent=True, optimize=path, device="cpu")
    check(answer, np.array([2.0**10, 0], "float32"))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("limit", [None, 40_000])
def test_derivatives_where_intermediates_fill_the_range(dtype, limit, device):
    torch = pytest.importorskip("torch")
    subscripts, operands, _ = selecting_chain(dtype)
    first, *rest = (torch.tensor(x, device=device) for x in operands)

    def ours(last):
        options = {"strip_exponent": True, "optimize": False, "memory_limit": limit}
        mantissa, exponent = to.contract(subscripts, first, *rest[:-1], last, **options)
        return (mantissa * 10**exponent).real.to(last.real.dtype)

    def plain(last):
        return (functools.reduce(torch.matmul, rest[:-1], first.sum(0)) @ last).real

    def by_backward(function):
        last = rest[-1].clone().requires_grad_()
        return (value := function(last)), *torch.autograd.grad(value, last)

    transforms = [
        by_backward,
        lambda f: torch.func.grad_and_value(f)(rest[-1]),
        lambda f: torch.func.jvp(f, (rest[-1],), (rest[-1],)),
    ]
    if dtype == "float32" and not limit:
        model = type("Model", (torch.nn.Module,), {"forward": lambda self, last: ours(last)})()
        exported = torch.export.export(model, (rest[-1],), strict=False).run_decompositions().module()
        torch.testing.assert_close(exported(rest[-1]), plain(rest[-1]))
    for transform in transforms:
        torch.testing.assert_close(transform(ours), transform(plain), rtol=1e-5, atol=0)


def test_the_exponents_of_derivatives_lie_on_the_operands_device():
    """Some of a GPU's operators refuse a number that lies on the host. The meta device stands for any other."""
    torch = pytest.importorskip("torch")
    from torch.utils._python_dispatch import TorchDispatchMode

    devices = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            devices.update(x.device.type for x in arguments if isinstance(x, torch.Tensor))
            return function(*arguments, **options or {})

    def value(last):
        mantissa, exponent = to.contract("ij,jk,ki->", x, x, last, strip_exponent=True)
        return mantissa * 10**exponent

    x = torch.ones(3, 3, device="meta")
    with Watching():
        torch.func.grad(value)(x), torch.func.jvp(value, (x,), (x,))
    assert devices == {"meta"}


@pytest.mark.parametrize("output", ["", "ad"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_slices_of_very_different_sizes(output, dtype, device, rng):
    case = make_case(rng, f"abe,bcf,cde,daf->{output}", dict.fromkeys("abcdef", 13), dtype)
    for operand in case.operands[:2]:
        operand *= 2.0 ** rng.integers(-12, 12, (13, 1, 1))
        operand[3] = 0
    expected = np.einsum(case.subscripts, *(x.astype(complex if "x" in dtype else float) for x in case.operands))
    operands, decimal = far_out(rng, case.operands) if dtype == "complex128" else (case.operands, 0)
    limit = 3000 * np.dtype(dtype).itemsize
    plan = to.plan(case.subscripts, *operands, strip_exponent=True, memory_limit=limit, device=device)
    assert "slice(s)" in plan.explain() and plan.workspace_size <= limit
    mantissa, exponent = plan(*operands)
    error = abs(mantissa * 10 ** (exponent - decimal) - expected).max()
    assert error <= (1e-5 if dtype == "float32" else 1e-11) * abs(expected).max()


@pytest.mark.parametrize("options", [{}, {"memory_limit": 20_000}])
def test_an_ising_lattice_beyond_float64_agrees_with_log_sum_exp(options, device):
    pairs, energy = ising(9, 9, 85)
    first = np.array([0.3, -0.2])

    def arguments(function):
        return *itertools.chain(*((function(energy), pair) for pair in pairs)), function(first), [0], []

    mantissa, exponent = to.contract(*arguments(np.exp), strip_exponent=True, device=device, **options)
    logarithm = to.contract(*arguments(np.array), semiring="log-sum-exp", device=device, **options)
    assert exponent > 5000 and np.log(mantissa) + exponent * np.log(10) == pytest.approx(logarithm, 1e-14)


def test_infinities_nans_and_subnormal_numbers(device):
    mantissa, exponent = to.contract("i,->i", [np.inf, np.nan, -3e200], 1e200, strip_exponent=True, device=device)
    np.testing.assert_allclose([*mantissa, exponent], [np.inf, np.nan, -3, 400])
    mantissa, exponent = to.contract(",->", 2.0**-1070, 2.0**-1074, strip_exponent=True, device=device)
    assert np.log10(mantissa) + exponent == pytest.approx(-2144 * np.log10(2), 1e-15)


def test_plans_that_are_saved_pickled_or_grouped(device, rng, tmp_path):
    a = whole_numbers(rng, (6, 4), "float64")
    plan = to.plan("(a b) c, d c -> a (b d)", a, a, sizes={"a": 2}, strip_exponent=True, device=device)
    plan.save(tmp_path / "plan.json")
    for own in (plan, to.load_plan(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plan))):
        check(own(a * 1e300, a * 1e300), (a @ a.T).reshape(2, 18), 600)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (int, {}, "works in float32, .* not in int64"),
        ("float16", {}, "not in float16"),
        (float, {"semiring": "max-plus"}, "is for sums of products"),
        (float, {"alpha": 2}, "takes no alpha or beta"),
        (float, {"out": np.zeros(())}, "takes no out"),
        (float, {"tune": True}, "cannot be tuned"),
        (float, {"strip_exponent": "yes"}, "strip_exponent must be one of"),
    ],
)
def test_refusals(dtype, options, message):
    with pytest.raises(to.TensorOpsError, match=message):
        to.contract("i,i", np.ones(2, dtype), np.ones(2, dtype), **{"strip_exponent": True} | options)


@pytest.mark.parametrize("options", [{}, {"memory_limit": 5000}])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_gradients_out_of_range(dtype, options, device, rng):
    torch = pytest.importorskip("torch")
    subscripts, extents = random_network(rng, 6, (3, 4, 5))
    arrays = make_case(rng, subscripts, extents, dtype).operands
    tensors = [torch.tensor(x, device=device, requires_grad=True) for x in arrays]
    mantissa, exponent = to.contract(subscripts, *(x * 1e250 for x in tensors), strip_exponent=True, **options)
    theirs = torch.einsum(subscripts, *tensors)
    check((mantissa.detach(), exponent), theirs.numpy(force=True), 1500)
    ours = mantissa * 10 ** (exponent - 1500)
    torch.testing.assert_close(*(torch.autograd.grad(x.abs().square().sum(), tensors) for x in (ours, theirs)))


@pytest.mark.parametrize("options", [{}, {"memory_limit": 6000}])
def test_other_derivatives_and_transforms(options, rng):
    torch = pytest.importorskip("torch")
    a, b = (torch.tensor(rng.uniform(1, 2, shape), requires_grad=True) for shape in ((2, 6, 6, 6), (6, 6, 6)))

    def ours(a):
        mantissa, exponent = to.contract("abe,bcf,cde,daf->", a, *[b * 1e200] * 3, strip_exponent=True, **options)
        return mantissa.log() + (exponent - 600) * math.log(10)

    transforms = [
        lambda f: torch.vmap(torch.func.grad_and_value(f))(a),
        lambda f: torch.func.jvp(torch.func.grad(f), (a[0],), (a[1],)),
        lambda f: torch.autograd.functional.hvp(f, a[0], a[1]),
        lambda f: torch.autograd.grad(torch.vmap(f)(a).sum(), a),
    ]
    if not options:
        transforms.append(lambda f: torch.autograd.functional.jacobian(f, a[0], vectorize=True))
        transforms.append(lambda f: torch.autograd.grad(torch.compile(f, backend="aot_eager", fullgraph=True)(a[0]), a))
    for transform in transforms:
        torch.testing.assert_close(
            transform(ours), transform(lambda a: torch.einsum("abe,bcf,cde,daf->", a, b, b, b).log())
        )


@pytest.mark.parametrize("options", [{}, {"memory_limit": 6000}])
@pytest.mark.parametrize(("dtype", "power"), [("float32", 3), ("float32", -15), ("float64", -40), ("float64", 140)])
def test_the_gradient_of_a_result_of_zero(dtype, power, options, rng):
    torch = pytest.importorskip("torch")
    values = torch.tensor(rng.uniform(1, 2, (20, 20)))
    b = (values * 10.0**power).to(getattr(torch, dtype))
    a = torch.zeros_like(b, requires_grad=True)
    mantissa, exponent = to.contract("ij,jk,ki->", a, b, b, strip_exponent=True, **options)
    mantissa.backward()
    assert mantissa == 0 and (exponent == 0 or power not in (3, -40))
    torch.testing.assert_close(a.grad.double() * 10 ** (exponent - 2 * power), (values @ values).T, rtol=1e-5, atol=0)


def test_a_gradient_saves_no_copy_of_an_operand_beyond_the_limit(rng):
    torch = pytest.importorskip("torch")
    a, v = torch.tensor(rng.uniform(1, 2, (200, 200))), torch.ones(200, dtype=torch.float64, requires_grad=True)
    huge, saved = a * 1e300, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        mantissa, exponent = to.contract("ij,j->i", huge, v * 1e300, strip_exponent=True, memory_limit=2**16)
    assert saved and all(x.nbytes < 2**16 or x.data_ptr() == huge.data_ptr() for x in saved)
    (mantissa.sum() * 10 ** (exponent - 600)).backward()
    torch.testing.assert_close(v.grad, a.sum(0))
