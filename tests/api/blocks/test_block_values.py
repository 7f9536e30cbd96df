"""Block-sparse contractions agree with dense ones, on every engine and by every method."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import needs_gpu
from support.blocks import ENGINES, TYPES, VECTOR_SIZES, dense, draw, expected, numbers, operands_of, use_engine
from support.emulation import needs_compiler
from support.programs import H100
from support.scale import scaled

import tensorops as to
from tensorops.engines.kernels import grouped

MATVEC = "xwa,astb,wups,uvqt,bvy->xpqy"
BOND, SITE, OPERATOR = [9, 17, 5], [1, 1], [2, 3, 1]
CHAIN = dict.fromkeys("xaby", BOND) | dict.fromkeys("stpq", SITE) | dict.fromkeys("wuv", OPERATOR)
# For each: the subscripts, the sections, the modulus of the charge, and the methods that a Hopper card takes.
KINDS = {
    "matrices": ("ik,kj->ij", {"i": [70, 3, 61], "j": [9, 27], "k": [33, 5, 14]}, None, ["tiles"]),
    "ring": ("imae,mbej->ijab", dict.fromkeys("imj", (3, 2)) | dict.fromkeys("aeb", (9, 12)), 2, ["tiles"]),
    "three summed digits": (
        "iabc,cjba->ji",
        dict.fromkeys("abc", (5, 4)) | dict.fromkeys("ij", (7, 2)),
        2,
        ["tiles", "elements"],
    ),
    "three column digits": ("abck,kijl->cibjal", dict.fromkeys("abcijl", (2, 3)) | {"k": (55,)}, 2, ["tiles"]),
    "batch": ("bik,bjk->bij", {"b": [2, 1], "i": [17, 9], "j": [20], "k": [11, 18]}, None, ["tiles"]),
    "operator": ("asb,sp->apb", {"a": [9, 17], "b": [13, 2], "s": [1, 3, 2], "p": [7, 4]}, None, ["thin"]),
    "long operator": ("sab,ps->bpa", {"a": [9, 5], "b": [13], "s": [30, 7], "p": [3, 9]}, None, ["thin"]),
    "long sum": ("ik,jk->ij", {"i": [3, 6], "j": [5], "k": [150, 7, 90]}, None, ["tiles", "elements"]),
    "dot": ("abc,cab->", dict.fromkeys("abc", (21, 14)), 2, ["elements", "elements"]),
    "scaling": ("ab,b->ba", {"a": [40, 3], "b": [9, 0, 20]}, None, ["elements"]),
    "trace": ("iaib->ba", {"i": [4, 6], "a": [3, 1], "b": [5, 2]}, None, ["elements"]),
    "permutation": ("abcd->dbac", {"a": [9, 21], "b": [3, 1], "c": [19, 2], "d": [17, 5]}, 2, ["copy"]),
}


@pytest.fixture(autouse=True)
def forgets_its_engine():
    yield
    to.cache_clear()


@pytest.fixture(params=ENGINES)
def on_engine(request, monkeypatch):
    """The options that send a contraction of host arrays to each engine in turn."""
    return use_engine(request.param, monkeypatch)


def check(rng, subscripts, operands, options, conj=()):
    """A fresh result, and then one that is scaled and added to an out with every block."""
    want = expected(subscripts, operands, conj)
    result = to.contract(subscripts, *operands, conj=conj, **options)
    np.testing.assert_array_equal(dense(result), want)
    is_sparse = isinstance(result, to.BlockTensor)
    out = draw(rng, result.sections, want.dtype, fill=1, has_gaps=True) if is_sparse else numbers(rng, (), want.dtype)
    alpha, beta = (2 - 1j, 1j) if want.dtype.kind == "c" else (2, -1)
    want, gaps = alpha * want + beta * dense(out), np.isnan(out.data.base).sum() if is_sparse else 0
    assert to.contract(subscripts, *operands, conj=conj, out=out, alpha=alpha, beta=beta, **options) is out
    np.testing.assert_array_equal(dense(out), want)
    assert not is_sparse or np.isnan(out.data.base).sum() == gaps
    return result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_each_kind_of_step(kind, dtype, on_engine, request, rng):
    subscripts, sections, modulus, methods = KINDS[kind]
    operands = operands_of(rng, subscripts, sections, dtype, fill=1, modulus=modulus, has_gaps=dtype == "complex64")
    check(rng, subscripts, operands, on_engine, conj=(int(rng.integers(len(operands))),))
    if request.node.callspec.params["on_engine"] == "emulated":
        assert [step.method for step in to.plan(subscripts, *operands).steps] == [f"grouped {m}" for m in methods]


@pytest.mark.parametrize("vector_bytes", VECTOR_SIZES)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_set_of_loops(vector_bytes, dtype, monkeypatch, rng):
    options = use_engine("loops", monkeypatch, vector_bytes=vector_bytes)
    deep = "ik,kj->ij", {"i": [300, 7], "j": [1, 110], "k": [600, 30]}, None, []
    split = "ak,k->a", {"a": [3], "k": [9000, 11000]}, None, []
    for subscripts, sections, modulus, _ in (*KINDS.values(), deep, split):
        check(rng, subscripts, operands_of(rng, subscripts, sections, dtype, fill=1, modulus=modulus), options, (0,))


def test_the_large_tile(on_gpu, monkeypatch, rng):
    options = use_engine("cuda" if on_gpu else "emulated", monkeypatch)
    monkeypatch.setattr(grouped, "_LONG_SUM", 0)
    monkeypatch.setattr(grouped, "_MANY_TILES", 0)
    for subscripts, sections, modulus, _ in (KINDS["matrices"], KINDS["ring"]):
        check(rng, subscripts, operands_of(rng, subscripts, sections, fill=1, modulus=modulus), options)


@needs_compiler
def test_a_card_with_no_units_for_doubles(monkeypatch, rng):
    options = use_engine("emulated", monkeypatch, replace(H100, architecture=89))
    for subscripts, sections, modulus, _ in (KINDS["ring"], KINDS["operator"]):
        check(rng, subscripts, operands_of(rng, subscripts, sections, "complex64", modulus=modulus), options, (1,))


@needs_gpu
def test_an_element_far_from_the_start_of_its_block(rng):
    torch = pytest.importorskip("torch")
    a = draw(rng, [[3], [20]], "float32", fill=1)
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB on the GPU")
    spread = torch.empty(2**31 + 64, device="cuda").as_strided((3, 20), (2**30, 1)).copy_(torch.tensor(dense(a) + 1))
    for subscripts in ("ik,jk->ij", "ik,ij->kj", "ik,ik->ki"):
        result = to.contract(subscripts, a.with_data(torch.tensor(a.data, device="cuda")), spread)
        np.testing.assert_array_equal(dense(result), np.einsum(subscripts, dense(a), dense(a) + 1))


def random_case(rng, dtype):
    labels = list("abcdef"[: rng.integers(1, 7)])
    sections = {mode: rng.choice([0, 1, 1, 2, 3, 5], rng.integers(1, 4)).tolist() for mode in labels}
    terms = ["".join(rng.choice(labels, rng.integers(0, 5))) for _ in range(rng.integers(1, 5))]
    used = sorted(set("".join(terms)))
    subscripts = ",".join(terms) + "->" + "".join(rng.permutation(used)[: rng.integers(0, 5)])
    operands = []
    for term in terms:
        how = {"fill": rng.choice([0, 0.4, 0.8, 1], p=[0.05, 0.25, 0.4, 0.3]), "has_gaps": rng.random() < 0.3}
        operands.append(draw(rng, [sections[mode] for mode in term], dtype, **how))
    if len(operands) > 1 and rng.random() < 0.4:
        operands[0] = np.array(dense(operands[0]), order="F")
    if len(operands) > 1 and rng.random() < 0.3 and len(last := operands[-1].blocks):
        operands[-1] = operands[-1].with_data([operands[-1].block(n) for n in range(len(last))])
    return subscripts, operands


def test_random_structures(on_engine, request, rng):
    is_emulated = request.node.callspec.params["on_engine"] == "emulated"
    for number in range(scaled(8, 100) if is_emulated else scaled(60, 1500)):
        subscripts, operands = random_case(rng, TYPES[1 + number % 2] if is_emulated else TYPES[number % 4])
        check(rng, subscripts, operands, on_engine, tuple(np.flatnonzero(rng.random(len(operands)) < 0.4).tolist()))


def test_the_result_has_just_the_blocks_that_can_be_non_zero_in_lexical_order(rng):
    operands = operands_of(rng, MATVEC, CHAIN, fill=0.3)
    patterns = [np.zeros([len(cuts) for cuts in own.sections]) for own in operands]
    for pattern, own in zip(patterns, operands):
        pattern[tuple(own.blocks.T)] = 1
    result = check(rng, MATVEC, operands, {})
    assert 0 < len(result.blocks) < 36
    np.testing.assert_array_equal(result.blocks, np.argwhere(np.einsum(MATVEC, *patterns, optimize=True)))
    assert result.data.shape == (sum(result.block(n).size for n in range(len(result.blocks))),)


def test_two_small_operators_are_applied_in_one_pass(on_engine, rng):
    operands = operands_of(rng, MATVEC, CHAIN, fill=1, modulus=2)
    options = {"optimize": [(0, 1), (0, 3), (0, 2), (0, 1)], **on_engine}
    np.testing.assert_array_equal(dense(to.contract(MATVEC, *operands, **options)), expected(MATVEC, operands))
    plan = to.plan(MATVEC, *operands, **options)
    assert plan.path == options["optimize"]
    assert {"wups", "uvqt"} in [set(step.subscripts.split("->")[0].split(",")) for step in plan.steps]


@pytest.mark.parametrize("count", [1, 9])
def test_a_sparse_operator_reads_the_large_tensor_once(count, on_engine, rng):
    """With nine modes of rows, a GPU takes it in tiles."""
    rows, sections = "abcdefghi"[:count], [[512] if count == 1 else [2]] * count
    tensor = draw(rng, [*sections, [2, 1, 3]], fill=1)
    operator = to.BlockTensor(numbers(rng, (15,), "f8"), [[2, 1, 3], [1, 2, 3]], [[0, 0], [1, 0], [1, 2], [2, 2]])
    subscripts = f"{rows}s,sp->p{rows[::-1]}"
    assert check(rng, subscripts, (tensor, operator), on_engine).blocks[:, 0].tolist() == [0, 2]
    assert to.plan(subscripts, tensor, operator, **on_engine).bytes_moved == 8 * (512 * 6 + 6 * 4 + 512 * 4)


def test_a_missing_block_meets_no_infinity(on_engine):
    a = to.BlockTensor(np.ones(8), [[2, 2], [2, 2]], [[0, 0], [1, 1]])
    b = to.BlockTensor(np.repeat([np.inf, 1], 6), [[2, 2], [3]], [[0, 0], [1, 0]])
    np.testing.assert_array_equal(to.contract("ik,kj->ij", a, b, **on_engine).data, np.repeat([np.inf, 2], 6))


def test_a_permutation_keeps_every_bit(on_engine, rng):
    bits = rng.integers(0, 2**64, 35, np.uint64) | np.uint64(0x7FF << 52) * rng.integers(0, 2, 35, np.uint64)
    result = to.contract("ij->ji", to.BlockTensor(bits.view("f8"), [[5], [7]], [[0, 0]]), **on_engine)
    np.testing.assert_array_equal(result.data.view("u8"), bits.reshape(5, 7).T.ravel())


def test_without_beta_an_out_is_not_read_and_its_other_blocks_are_cleared(on_engine, rng):
    for subscripts in ("ik,kj->ij", "ji->ij", "ij,ij->ij"):
        operands = operands_of(rng, subscripts, dict.fromkeys("ijk", (9, 4)), fill=1, modulus=2)
        out = draw(rng, [[9, 4]] * 2, fill=1, has_gaps=True)
        out.data[:] = np.inf
        to.contract(subscripts, *operands, out=out, **on_engine)
        np.testing.assert_array_equal(dense(out), expected(subscripts, operands))
        assert np.isinf(out.data).sum() == 4 * 3


def test_out_may_be_an_operand(on_engine, rng):
    for subscripts, count in (("ik,kj->ij", 2), ("ji->ij", 1)):
        a = draw(rng, [[9, 20]] * 2, fill=1)
        want = expected(subscripts, [a] * count) + 2 * dense(a)
        to.contract(subscripts, *[a] * count, out=a, beta=2, **on_engine)
        np.testing.assert_array_equal(dense(a), want)
