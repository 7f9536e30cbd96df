"""Exported and traced programs: lowered to standard operators and to ONNX, saved, and run under autocast."""

import io

import numpy as np
import pytest
from support.problems import random_expression

import tensorops as to

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

import tensorops.torch  # noqa: E402

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")


class Model(torch.nn.Module):
    """A function of its inputs and then its parameters."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(weights)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights.parameters())


def whole(*shape, dtype=torch.float32, low=-2):
    return torch.randint(low, 4, shape).to(dtype)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def by_decomposition(model, inputs, **options):
    program = torch.export.export(model, inputs, strict=False, **options).run_decompositions()
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    return program.module()


def by_onnx(model, inputs, **options):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    proto = torch.onnx.export(model.eval(), inputs, dynamo=True, verbose=False, **options).model_proto
    session = runtime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return run


@pytest.fixture(params=[by_decomposition, by_onnx])
def lower(request):
    torch.manual_seed(0)
    return request.param


def test_a_model_with_every_kind_of_call_takes_other_batches(lower):
    w, v = whole(4, 5), whole(5, 3)
    plan, held = to.plan("ij,jk->ki", w, v, order="F"), to.plan("ij,jk->ik", w, v, constants=[1])

    def ours(x, w, v):
        return [
            tensorops.torch.einsum("bij,jk->bki", x, w),
            torch.einsum("bij,jk,kl->bl", x, w, v),
            to.contract("bij,jk,kl->lbi", x, w, v, alpha=0.5).view(3, -1),
            to.contract("bij,bkj->bik", x, x, alpha=w[0, 0], dtype="float64"),
            to.contract("b (h p) j, j k -> (b h) (k p)", x, w, sizes={"p": 2}),
            plan(w, v, alpha=3) + held(w).T + x.sum(),
        ]

    def theirs(x):
        return [
            (x @ w).mT,
            (x @ w @ v).sum(1),
            (x @ w @ v).permute(2, 0, 1).reshape(3, -1) / 2,
            (x @ x.mT * w[0, 0]).double(),
            (x @ w).reshape(-1, 2, 5).mT.reshape(-1, 10),
            4 * (w @ v).T + x.sum(),
        ]

    with tensorops.torch.patch():
        program = lower(Model(ours, w, v), (whole(7, 6, 4),), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    for x in (whole(7, 6, 4), whole(2, 6, 4), whole(1, 6, 4)):
        same(program(x), theirs(x))


def test_random_contractions_keep_numpys_types_and_values(lower, rng):
    types, calls = [torch.float32, torch.float64, torch.int32, torch.int8, torch.uint8, torch.bool], []
    for n in range(12):
        subscripts, extents = random_expression(rng, sizes=(1, 2, 3, 4))
        terms = subscripts.split("->")[0].split(",")
        owns = [{mode: 1 if rng.random() < 0.1 else extents[mode] for mode in term} for term in terms]
        dtypes = [types[n % 6 if n < 6 else rng.integers(6)] for _ in terms]
        calls.append((subscripts, [whole(*map(own.get, t), dtype=d) for t, own, d in zip(terms, owns, dtypes)]))

    def ours(*inputs):
        given = iter(inputs)
        return [to.contract(subscripts, *[next(given) for _ in operands]) for subscripts, operands in calls]

    inputs = tuple(x for _, operands in calls for x in operands)
    expected = [torch.tensor(np.einsum(s, *[x.numpy() for x in operands]).copy()) for s, operands in calls]
    same(lower(Model(ours), inputs)(*inputs), expected)


def test_sums_that_wrap_overflow_or_are_empty(lower):
    def ours(pixels, mask, half, square, empty):
        return [
            to.contract("ij,kj->ik", pixels, pixels, alpha=3),
            to.contract("ij,kj,kl->il", mask, mask, mask),
            to.contract("ij,kj,k->i", half, half, half[:, 0] / 1024 / 1024, optimize=[(0, 1), (0, 1)]),
            to.contract("ij,kj->ik", half, half, alpha=2**-10),
            to.contract("ii->i", square),
            to.contract("ij,ik->ik", empty, square),
            to.contract("ij,kj->ik", empty, empty, semiring="min-plus"),
        ]

    inputs = (
        torch.full((2, 3), 201, dtype=torch.uint8),
        torch.arange(512).reshape(2, 256) < 256,
        torch.full((2, 4), 256, dtype=torch.float16),
        torch.tensor([[1, torch.nan], [torch.inf, 2]]),
        torch.ones(2, 0),
    )
    expected = [
        torch.full((2, 2), 9 * 201**2 % 256, dtype=torch.uint8),
        torch.arange(512).reshape(2, 256) < 256,
        torch.full((2,), 128, dtype=torch.float16),
        torch.full((2, 2), 256, dtype=torch.float16),
        torch.tensor([1.0, 2]),
        torch.zeros(2, 2),
        torch.full((2, 2), torch.inf),
    ]
    same(ours(*inputs), expected)
    same(lower(Model(ours), inputs)(*inputs), expected)


def test_semirings(lower):
    names = "max-plus", "min-plus", "max-product", "log-sum-exp"

    def ours(a, b, c):
        integers = to.contract("ij,jk,kl->li", a.int(), b.int(), c.int(), semiring="max-plus")
        masks = to.contract("ij,jk,kl->li", a > 2, b > 1, c > 2, semiring="or-and")
        impossible = to.contract("ij,jk->ki", a - torch.inf, b, semiring="log-sum-exp")
        return [*(to.contract("ij,jk,kl->li", a, b, c, semiring=name) for name in names), integers, masks, impossible]

    inputs = whole(2, 3, low=0), whole(3, 4, low=0), whole(4, 5, low=0)
    a, b, c = inputs[0].T[:, None, None], inputs[1][..., None, None], inputs[2][..., None]
    sums, axes = a + b + c, (0, 1)
    expected = [sums.amax(axes), sums.amin(axes), (a * b * c).amax(axes), sums.logsumexp(axes), sums.amax(axes).int()]
    expected += ((a > 2) & (b > 1) & (c > 2)).sum(axes) > 0, torch.full((4, 2), -torch.inf)
    torch.testing.assert_close(lower(Model(ours), inputs)(*inputs), expected)


def test_a_lowered_program_has_conjugates_and_gradients():
    x, w = (torch.complex(whole(*shape), whole(*shape)) for shape in ((2, 3), (3, 3)))
    program = by_decomposition(Model(lambda x, w: to.contract("ij,jk,kk->ik", x, w, w, conj=[0], alpha=2j), w), (x,))
    results = program(x.requires_grad_()), 2j * (x.conj() @ w) * w.diagonal()
    same(*results)
    same(*(torch.autograd.grad(result.real.sum(), x) for result in results))


def test_an_empty_table_and_torch_compile_keep_the_call_on_our_engines():
    x, w = whole(2, 3), whole(3, 4)
    program = torch.export.export(Model(lambda x, w: to.contract("ij,jk->ki", x, w), w), (x,))
    program.run_decompositions()
    torch.compiler.reset()
    for model in (program.run_decompositions({}).module(), torch.compile(program.module(), backend="aot_eager")):
        model(x)
        before = sum(to.cache_info()[:2])
        same(model(x), (x @ w).T)
        assert sum(to.cache_info()[:2]) == before + 1


def exported(model, x, strict=False):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), strict=strict), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def exported_strictly(model, x):
    return exported(model, x, strict=True)


def traced(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("record", [exported, exported_strictly, pytest.param(traced, marks=needs_torchscript)])
def test_a_saved_program_with_parameters_follows_autocast_as_the_model_does(record, device):
    x, w = torch.full((2, 4), 256.0, device=device), torch.full((4, 4), 256.0, device=device)
    plan = to.plan("ij,jk->ki", x, w, order="F")

    def ours(x, w):
        return [
            to.contract("ij,jk,kl->il", x / 256, w / 256, w / 256),
            to.contract("ij,jk->ik", x, w, alpha=2**-10),  # The sum alone would overflow float16.
            plan(to.contract("ij,jk->ik", x, w / 2**18), w),
            to.contract("ij->i", to.contract("ij,jk->ik", x / 256, w / 256)),
            to.contract("ij,jk,kl->il", x / 256, w / 256, w / 256, dtype="float32"),
            to.contract("ij->i", w),
        ]

    model = Model(ours, w)
    for _ in range(3):  # A call that is known by now must still be recorded.
        model(x)
    program = record(model, torch.zeros_like(x))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            results = program(x), model(x)
        assert [result.dtype for result in results[0]] == [dtype] * 4 + [torch.float32] * 2
        assert results[0][1].tolist() == [[256] * 4] * 2
        same(*results)
        totals = [sum(result.float().sum() for result in own) / 1024 for own in results]
        same(*(torch.autograd.grad(total, list(own.parameters())) for total, own in zip(totals, (program, model))))


def test_autocast_inside_a_model_is_lowered_with_it():
    def ours(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return [to.contract("ij,jk->ik", x, w), to.contract("ij,jk->ik", x, w, dtype="float32")]

    x, w = torch.full((2, 3), 257.0), torch.ones(3, 4)
    same(by_decomposition(Model(ours, w), (x,))(x), [x.bfloat16() @ w.bfloat16(), x @ w])


@needs_torchscript
def test_a_trace_takes_other_extents():
    w = whole(4, 5)
    program = traced(
        Model(lambda x, w: to.contract("b (h p) j, j k -> (b h) k p", x, w, sizes={"p": 2}), w), whole(3, 6, 4)
    )
    x = whole(5, 4, 4)
    same(program(x), (x @ w).reshape(-1, 2, 5).mT)


def test_infinities_overflow_and_signs_in_semirings(lower):
    def ours(a, b):
        results = [to.contract("ik,kj->ij", a, b, semiring=name) for name in ("min-plus", "max-plus", "max-product")]
        return [*results, to.contract("ik,kj->ij", a, b, semiring="min-plus", dtype="int64")]

    def chain(x):
        return [to.contract("ij,jk->i", x, x.abs(), semiring="max-product")]

    values = torch.tensor([2**31 - 1, -(2**31), 2**31 - 2, 2**30, -(2**30) - 1, 46341, -3, 0, 5], dtype=torch.int32)
    inputs = values[:, None].clone(), values[None].clone()
    same(lower(Model(ours), inputs)(*inputs), ours(*inputs))
    x = torch.tensor([[1.0, -5], [2, 3]])
    same(lower(Model(chain), (x,))(x), [torch.tensor([torch.nan, 10])])
