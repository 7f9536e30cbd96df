"""patch() reaches every caller of PyTorch's einsum and tensordot, and changes nothing else."""

import threading
import warnings
from contextlib import nullcontext
from functools import partial

import opt_einsum
import pytest
from support.problems import random_expression

import tensorops as to

torch = pytest.importorskip("torch")

from torch import einsum as imported_early  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tensorops.api.torch import compiling  # noqa: E402
from tensorops.api.torch.choosing import ONE_PRODUCT  # noqa: E402
from tensorops.api.torch.equations import as_one_product  # noqa: E402
from tensorops.calls.first_calls import by_pytorch  # noqa: E402
from tensorops.torch import einsum, patch  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("no_call_is_small"),
]


def ours_in(function, *arguments):
    """The result, and how many calls ran on us."""
    with to.profile() as report:
        result = function(*arguments)
    return result, sum(row.calls for row in report.rows if not row.reason)


def outcome(function, operands):
    try:
        result = function(*operands)
    except Exception as error:
        return type(error), str(error)
    return result, torch.autograd.grad(result.square().sum(), operands) if result.requires_grad else ()


def same_when_patched(function, operands):
    theirs = outcome(function, operands)
    with patch():
        ours, count = ours_in(outcome, function, operands)
    if isinstance(theirs[0], type):
        assert ours == theirs
    else:
        torch.testing.assert_close(ours, theirs)
    return count


def whole(shape, device="cpu", dtype=torch.float64):
    return torch.randint(-2, 3, tuple(shape), device=device).to(dtype).requires_grad_(dtype.is_floating_point)


def product(a, b):
    return torch.einsum("ij,jk->ki", a, b)


def dot(a, b):
    return torch.tensordot(b, a, ([0], [1]))


CALLERS = {
    "an early import": lambda: lambda a, b: imported_early("ij,jk->ki", a, b),
    "sublists": lambda: lambda a, b: torch.einsum(a, [0, 1], b, [1, 2], [2, 0]),
    "tensordot": lambda: dot,
    "opt_einsum": lambda: lambda a, b: opt_einsum.contract("ij,jk->ki", a, b),
    "fx": lambda: torch.fx.symbolic_trace(product),
    "TorchScript": lambda: torch.jit.script(product),
    "TorchScript's tensordot": lambda: torch.jit.trace(dot, (whole((2, 3)), whole((3, 4)))),
    "inference mode": lambda: torch.inference_mode()(lambda a, b: product(a.clone(), b.clone())),
}


@pytest.mark.parametrize("built_under_it", [False, True])
@pytest.mark.parametrize("caller", CALLERS)
def test_every_caller_is_reached_until_the_block_ends(caller, built_under_it, device):
    with patch() if built_under_it else nullcontext():
        function = CALLERS[caller]()
    operands = whole((2, 3), device), whole((3, 4), device)
    assert same_when_patched(function, operands) > 0
    assert ours_in(function, *operands)[1] == 0


def test_random_equations_and_mistakes(device, rng):
    count = 0
    for _ in range(120):
        equation, extents = random_expression(rng, sizes=(1, 2, 3, 4))
        terms, dtype = equation.split("->")[0].split(","), rng.choice([torch.float64] * 4 + [torch.int64])
        operands = [whole([extents[m] + (rng.random() < 0.02) for m in term], device, dtype) for term in terms]
        count += same_when_patched(lambda *x, e=equation: torch.einsum(e, *x), operands)
    assert count > 60


def test_random_tensordots_and_mistakes(device, rng):
    count = 0
    for _ in range(150):
        operands = [whole(rng.choice([1, 3, 3, 3, 3, 3, 3, 2, 0], rng.integers(5)), device) for _ in range(2)]
        summed, is_wrong = rng.integers(1 + min(x.ndim for x in operands)), rng.random() < 0.2
        axes = [(rng.permutation(x.ndim)[:summed] - x.ndim * rng.integers(2, size=summed)).tolist() for x in operands]
        axes[0] += [int(rng.integers(-5, 5))] * is_wrong
        axes[1] += [int(rng.integers(-5, 5))] * (is_wrong and rng.random() < 0.7)
        count += same_when_patched(lambda a, b, axes=axes: torch.tensordot(a, b, axes), operands)
    assert count > 10


def test_many_operands_need_no_search_unless_pytorch_runs_them(spy):
    searches = spy(opt_einsum, "contract_path")
    shapes = (40, 1), (1, 40), (40, 2), (2, 40)
    with patch():
        torch.einsum("ab,bc,cd,de->ae", *map(whole, shapes))
        assert not searches
        operands = [whole(shape, dtype=torch.int64) for shape in shapes]
        result = torch.einsum("ab,bc,cd,de->ae", *operands)
        assert len(searches) == 1
    assert torch.equal(result, torch.linalg.multi_dot([x.double() for x in operands]).long())
    assert torch.backends.opt_einsum.get_opt_einsum() is opt_einsum


def test_subclasses_and_modes_see_pytorchs_own_function():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})

    class Tagged(torch.Tensor):
        pass

    original, a = torch.einsum, torch.ones(3, 3)
    with patch():
        assert torch.einsum is original
        assert type(product(a.as_subclass(Tagged), a)) is Tagged
        with Watching():
            product(a, a)
        with FlopCounterMode(display=False) as counter:
            product(a, a)
        torch.testing.assert_close(torch.vmap(product)(a[None], a[None]), 3 * a[None])
    assert seen == [original] and counter.get_total_flops() == 54


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 5))

    def forward(self, x):
        return torch.einsum("bi,ij,ij->jb", x, self.weight, self.weight)


def test_a_patched_model_can_be_traced_and_exported():
    layer, x = Layer(), torch.randn(3, 4)
    with patch():
        exported = [torch.export.export(layer, (x,), strict=strict).run_decompositions() for strict in (False, True)]
        traced = torch.jit.trace(layer, x)
    assert not any("ops.tensorops" in str(program.graph) for program in exported)
    assert "aten::einsum" in str(traced.graph) and "tensorops::" not in str(traced.graph)
    for model in (*(program.module() for program in exported), traced):
        torch.testing.assert_close(model(x), layer(x))


def test_compiled_programs_take_our_path_and_have_a_cache_of_their_own(device, monkeypatch):
    monkeypatch.setattr(compiling, "_GPUS", (device,))
    monkeypatch.setattr(compiling, "_LEAST_COPIED_BYTES", 1)
    x, tag = whole((3, 4, 5, 6), device), torch.compiler.config.cache_key_tag

    def scores(x):
        return torch.einsum("bihk,bjhk->bhij", x, x).sin()

    torch.compiler.reset()
    with patch():
        assert torch.compiler.config.cache_key_tag != tag
        ours, count = ours_in(outcome, torch.compile(scores, backend="aot_eager", fullgraph=True), [x])
    assert count > 0 and torch.compiler.config.cache_key_tag == tag
    torch.compiler.reset()
    for function in scores, torch.compile(scores, backend="aot_eager", fullgraph=True):  # The patch has left no trace.
        torch.testing.assert_close(ours, outcome(function, [x]))


@pytest.mark.parametrize("function", [torch.einsum, einsum])
def test_torch_compile_leaves_our_frames_alone(function):
    def model(x):
        for output in ("ik", "ki", "i"):
            torch._dynamo.graph_break()  # Inside a loop, so that the whole frame is given up.
            function(f"ij,jk,kl->{output}", x, x, x)

    graphs = []
    torch.compiler.reset()
    with patch():
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(3, 3))
    assert not graphs


BLOCKS = {"patch": patch, "mode": lambda: FlopCounterMode(display=False), "nothing": nullcontext}


@pytest.mark.parametrize("function", [torch.einsum, einsum])
@pytest.mark.parametrize("forward", BLOCKS)
@pytest.mark.parametrize("within", BLOCKS)
@pytest.mark.parametrize("backward", BLOCKS)
def test_both_runs_of_a_checkpoint_save_the_same_tensors(function, forward, within, backward, rng):
    """The operands have one shape, so PyTorch could not tell if the runs mixed them up."""

    def loss(a, b):
        with BLOCKS[within]():
            c = function("bid,bjd->bij", a, b).sin()
        return function("bid,bjd,bjk->bik", c, b, a).sin().sum()

    operands = [torch.tensor(rng.normal(size=(4, 4, 4)), requires_grad=True) for _ in range(2)]
    expected = torch.autograd.grad(loss(*operands), operands)
    with BLOCKS[forward]():
        value, count = ours_in(lambda: checkpoint(loss, *operands, use_reentrant=False))
    with BLOCKS[backward]():
        torch.testing.assert_close(torch.autograd.grad(value, operands), expected)
    assert count > 0 or forward != "patch"
    assert ours_in(product, operands[0][0], operands[1][0])[1] == 0


def test_nested_checkpoints_and_other_hooks(device):
    def inner(a, b):
        return product(a, b).sin()

    def nested(a, b):
        return checkpoint(lambda: product(checkpoint(inner, a, b, use_reentrant=False), b), use_reentrant=False)

    def offloaded(a, b):
        with torch.autograd.graph.save_on_cpu():
            return inner(a, b)

    operands = whole((3, 3), device), whole((3, 3), device)
    assert same_when_patched(nested, operands) > 2
    assert same_when_patched(offloaded, operands) == 0


def test_patches_end_in_any_order_and_in_any_thread():
    a, first, second = torch.ones(3, 3), patch(), patch()
    first.close()
    assert ours_in(product, a, a)[1] == 1
    (thread := threading.Thread(target=second.close)).start()
    thread.join()
    assert ours_in(product, a, a)[1] == 0


def test_an_e3nn_layer_runs_on_us(device):
    with warnings.catch_warnings(action="ignore"):
        o3 = pytest.importorskip("e3nn.o3")
        with patch():
            layer = o3.FullyConnectedTensorProduct("2x0e+2x1o", "1x1o", "2x0e+2x1o").to(device)
        assert same_when_patched(layer, [whole(shape, device, torch.float32) for shape in ((5, 8), (5, 3))]) > 0


def test_a_checkpointed_transformers_model_runs_on_us(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "num_heads": 2, "d_kv": 8, "d_ff": 16, "vocab_size": 10, "local_radius": 3}
    model = transformers.LongT5EncoderModel(transformers.LongT5Config(num_layers=1, dropout_rate=0, **sizes))
    model.to(device, torch.float64).train().gradient_checkpointing_enable({"use_reentrant": False})
    embedded = whole((2, 12, 16), device)
    assert same_when_patched(lambda x: model(inputs_embeds=x).last_hidden_state.sin(), [embedded]) >= 4


@pytest.mark.parametrize("function", [torch.einsum, einsum])
def test_small_einsums_with_gradients_go_back_to_pytorch_on_the_cpu_alone(function, device, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(by_pytorch, "_FEWEST_TERMS", 2**62)  # An expression's first calls would go back too.
    for rows, is_ours in (3, device != "cpu"), (2**14, True), (2**19, device == "cpu"), (2**20, True):
        operands = whole((rows, 4), device), whole((4, 5), device)
        assert (same_when_patched(lambda *x: function("ij,jk->ki", *x), operands) > 0) == is_ours
        with patch():
            torch.testing.assert_close(function("ij,jk->ki", *operands), dot(*operands))
        assert einsum("ij,jk->ki", *operands).is_contiguous()


def test_small_tensordots_with_gradients_go_back_to_pytorch(device, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(by_pytorch, "_FEWEST_TERMS", 2**62)
    for rows, is_ours in (3, False), (2**14, device == "cpu"), (2**20, True):
        operands = whole((rows, 4), device), whole((4, 5), device)
        assert (same_when_patched(partial(torch.tensordot, dims=1), operands) > 0) == is_ours


@pytest.mark.parametrize(
    ("equation", "shapes", "product"),
    [
        ("bij,bjk->bik", [(10, 65, 17), (10, 17, 3)], (10, 65, 3, 17)),
        ("...ji,...kj->...ki", [(2, 5, 17, 65), (2, 5, 3, 17)], (10, 65, 3, 17)),
        ("ilj,jkm->ilkm", [(5, 13, 17), (17, 1, 3)], (1, 65, 3, 17)),
        ("eji,ekj->kei", [(9, 1, 8), (9, 3, 1)], (9, 8, 3, 1)),
        ("ibj,bjk->bik", [(4, 5, 6), (5, 6, 7)], (5, 4, 7, 6)),
        ("ijb,bjk->bik", [(4, 6, 5), (5, 6, 7)], ()),
        ("bij,bjk->ibk", [(4, 5, 6), (4, 6, 7)], ()),
        ("ijl,ljk->ik", [(4, 5, 6), (6, 5, 7)], ()),
        ("ij,jk->ik", [(4, 1), (5, 6)], ()),
        ("ij,jk->ik", [(4,), (5, 6)], ()),
    ],
)
def test_a_call_is_one_product_only_where_pytorch_copies_nothing(equation, shapes, product):
    assert as_one_product(equation, *shapes) == product


@pytest.mark.parametrize("function", [torch.einsum, einsum])
def test_plain_products_on_the_cpu_go_back_to_pytorchs_blas(function, monkeypatch):
    monkeypatch.undo()
    for equation, shape, is_ours in (
        ("bij,bkj->bki", (16, 64, 64), False),
        ("ijb,kjb->bki", (64, 64, 16), True),
        ("bij,bkj->bki", (16, 256, 8), True),
    ):
        operands = whole(shape), whole(shape)
        assert (same_when_patched(partial(function, equation), operands) > 0) == is_ours
        assert einsum(equation, *operands).is_contiguous()


@pytest.mark.parametrize("rows", [2, 64, 600])
@pytest.mark.parametrize("function", [torch.einsum, einsum, to.contract])
def test_conjugated_windows_that_pytorch_misreads_give_right_values(function, rows, device, monkeypatch):
    monkeypatch.undo()
    a, b, seed, signal = (
        torch.view_as_complex(whole((*shape, 2), device).detach())
        for shape in ((60, rows, 64), (60, 64, 128), (60, rows, 128), (60 + 200 * max(rows, 64),))
    )

    def windows(like):
        return signal.as_strided(like.shape, (1, 200, 1))

    for operand, incoming in (windows(b), seed), (windows(b).conj(), seed), (b, windows(seed).conj()):
        dense, dense_incoming = (x.contiguous().resolve_conj() for x in (operand, incoming))
        expected = a.detach() @ dense, dense_incoming @ dense.mH
        with patch():
            result = function("bak,bkd->bad", a.requires_grad_(), operand)
            (gradient,) = torch.autograd.grad(result, a, incoming, retain_graph=True)
        (batched,) = torch.autograd.grad(result, a, incoming[None], is_grads_batched=True)
        torch.testing.assert_close((result, gradient, batched[0]), (*expected, expected[1]))


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_plain_products_go_back_but_for_complex_batches_on_a_gpu(dtype, batch, device, monkeypatch):
    monkeypatch.undo()
    shapes = (batch, 2**15 // batch, 64), (batch, 64, 64)
    operands = [torch.ones(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    with to.profile() as report:
        einsum("bij,bjk->bik", *operands)
    is_kept = device != "cpu" and dtype.is_complex and batch > 1
    assert [row.reason == ONE_PRODUCT for row in report.rows] == [not is_kept]


def test_second_derivatives_are_right_once_the_first_take_the_compiled_path():
    a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4, 5)))
    for _ in range(20):
        einsum("ij,jk->ki", a, b).square().sum().backward()
    assert torch.autograd.gradgradcheck(lambda *x: einsum("ij,jk->ki", *x), (a, b))


@pytest.mark.parametrize("function", [torch.einsum, einsum])
def test_an_outer_product_runs_on_us_only_for_the_sake_of_its_derivatives(function):
    for equation, shapes, is_ours in (
        ("zi,zj->zji", [(5, 3), (5, 4)], True),
        ("...i,...j", [(5, 3), (1, 4)], True),
        ("zi,zj->zi", [(5, 3), (5, 4)], True),
        ("zi,z->zi", [(5, 3), (5,)], False),
    ):
        operands, call = [whole(shape, "cpu") for shape in shapes], partial(function, equation)
        assert (same_when_patched(call, operands) > 0) == is_ours
        assert not same_when_patched(call, [x.detach() for x in operands])
