"""The kernels on Hopper's own instructions, forced at ragged sizes: on the host through g++, and on the GPU."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.backends import needs_gpu
from support.families import PRODUCTS, TWO_PRODUCTS, WEIGHTED_PRODUCTS, draw
from support.problems import FLOATS, Case, make_case, whole_numbers
from support.programs import H100, TINY, plan_case, run_program

from tensorops.cuda.device import get_device
from tensorops.engines.base import Candidate
from tensorops.engines.kernels import warpgroup

# With so few processors, each block takes many tiles.
SMALL_HOPPER = replace(TINY, shared_bytes=H100.shared_bytes)


@pytest.fixture(autouse=True)
def hopper(on_gpu):
    if on_gpu and get_device(0).target.architecture != 90:
        pytest.skip("needs a Hopper card")


def planned(case, rng, wanted="", form="direct", target=SMALL_HOPPER):
    """With any recipe of the search that has `wanted` in its name, not only one of those offered."""
    program = plan_case(case, rng, f"{form}: kernels warpgroups", target)
    if program is None:
        return None
    position, task = [(n, t) for n, t in enumerate(program.tasks) if t.candidate.name.startswith("warpgroups")][-1]
    found = warpgroup.search(task.problem, warpgroup.product_of(task.problem, target), target)
    recipes = [recipe for _, recipe in found if wanted in recipe.name]
    if not recipes:
        return None
    recipe = recipes[rng.integers(len(recipes))]
    task = replace(task, candidate=Candidate("kernels", recipe.name, 1.0, recipe))
    # With no room of its own in the arena, its workspace follows the arena.
    tasks, scratch = list(program.tasks), list(program.scratch)
    tasks[position], scratch[position] = (
        replace(task, candidate=replace(task.candidate, workspace_bytes=recipe.workspace_bytes(task.problem))),
        None,
    )
    return replace(program, tasks=tuple(tasks), scratch=tuple(scratch))


def force(cases, rng, on_gpu, wanted="", form="direct"):
    """Runs the first of the cases for which there is such a recipe."""
    for case in itertools.islice(cases, 40):
        if program := planned(case, rng, wanted, form):
            return run_program(program, case, on_gpu)
    pytest.fail(f"no recipe has {wanted!r}")


def drawn(rng, families, dtype):
    while True:
        subscripts, ranges = families[rng.integers(len(families))]
        if dtype in ("float32", "complex64"):  # Pieces need a long sum.
            summed = [mode for mode in ranges if mode not in subscripts.split("->")[1]]
            ranges = ranges | {summed[0]: (128, 200) if len(summed) == 1 else (22, 30)}
        yield draw(rng, (subscripts, ranges), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_in_any_layout(dtype, rng, on_gpu):
    for _ in range(10 if on_gpu else 2):
        force(drawn(rng, list(PRODUCTS.values()), dtype), rng, on_gpu)


WAYS = [
    *(("bfloat16", way) for way in ("mapped by mapped", "copied by", "by gathered", "packed by packed", "splits")),
    *((dtype, way) for dtype in ("float32", "complex64") for way in ("by gathered", "by packed")),
    *((dtype, "splits") for dtype in ("float32", "complex128")),
]


@pytest.mark.parametrize(("dtype", "way"), WAYS)
def test_each_loader(dtype, way, rng, on_gpu):
    for _ in range(5 if on_gpu else 1):
        force(drawn(rng, list(PRODUCTS.values()), dtype), rng, on_gpu, way)


@pytest.mark.parametrize("subscripts", ["bik,bjk->bij", "bki,bkj->bji", "ibk,sbkd->bsid", "pbkq,jkb->bpqj"])
def test_tensor_maps(subscripts, rng, on_gpu):
    extents = {"b": 2, "i": 72, "j": 104, "k": 88, "s": 3, "d": 32, "p": 3, "q": 48}
    if subscripts.startswith("pbkq"):
        extents["b"] = 8
    for dtype in ("bfloat16", "float16") * (3 if on_gpu else 1):
        force(iter([make_case(rng, subscripts, extents, dtype)]), rng, on_gpu, "mapped")


@pytest.mark.parametrize("family", WEIGHTED_PRODUCTS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64", "float64"])
def test_elementwise_factors_before_and_after(family, dtype, rng, on_gpu):
    for _ in range(3 if on_gpu else 1):
        force(drawn(rng, [WEIGHTED_PRODUCTS[family]], dtype), rng, on_gpu, form="2 fused")


@pytest.mark.parametrize("family", TWO_PRODUCTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex128"])
def test_two_products_in_a_row(family, dtype, rng, on_gpu):
    for _ in range(5 if on_gpu else 1):
        force(drawn(rng, [TWO_PRODUCTS[family]], dtype), rng, on_gpu, ", then ", "2 fused")


def test_two_products_of_operands_of_other_types(rng, on_gpu):
    for position, dtype in enumerate(["float32", "float64", "complex64"]):
        case = make_case(rng, "nrs,rk,sl->nkl", {"n": 3, "r": 21, "s": 19, "k": 70, "l": 50}, "complex128")
        case.operands[position] = whole_numbers(rng, case.operands[position].shape, dtype)
        case.options["dtype"] = "complex128"
        force(iter([case]), rng, on_gpu, ", then ", "2 fused")


@pytest.mark.parametrize("way", ["mapped", "copied", "gathered", "packed"])
def test_each_loader_of_a_second_product(way, rng, on_gpu):
    for _ in range(3 if on_gpu else 1):
        force(drawn(rng, list(TWO_PRODUCTS.values()), "bfloat16"), rng, on_gpu, f" {way}, order", "2 fused")


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_an_infinity_passes_through_two_products(dtype, rng, on_gpu):
    """The tile has more columns between the products than the operands have, and infinity times zero is NaN."""
    case = make_case(rng, "ik,kr,rj->ij", {"i": 150, "k": 70, "r": 11, "j": 90}, dtype)
    for operand in case.operands:
        operand[...] = 1
    case.operands[0][5, 3] = np.inf
    case.expected, case.check = lambda: np.empty((150, 90), case.operands[0].dtype), lambda *_: None
    result = force(iter([case]), rng, on_gpu, ", then ", "2 fused").astype(float)
    assert np.isposinf(result[5]).all() and np.isfinite(np.delete(result, 5, 0)).all()


@pytest.mark.parametrize("on_gpu", [pytest.param(True, marks=needs_gpu)], ids=["cuda"])
def test_no_slot_is_refilled_while_it_is_read(rng, on_gpu):
    """Only a full card shows this, and only if scattered copies hold up the reads of shared memory."""
    case = make_case(rng, "bkcd,kijdac->ijab", {"k": 3, "i": 6, "j": 8} | dict.fromkeys("abcd", 53), "float64")
    expected = np.einsum(case.subscripts, *case.operands, optimize=True)
    case.expected = lambda: expected
    for _ in range(4):
        run_program(planned(case, rng, "1 of 64x56x16, copied by packed", target=get_device(0).target), case, on_gpu)


def unchecked(case, rng, on_gpu, wanted, form="direct"):
    terms, result = case.subscripts.split("->")
    extents = {mode: n for term, x in zip(terms.split(","), case.operands) for mode, n in zip(term, x.shape)}
    case.expected = lambda: np.empty([extents[mode] for mode in result], case.operands[0].dtype)
    case.check = lambda *_: None
    return force(iter([case]), rng, on_gpu, wanted, form)


def product_of(a, b, rng, on_gpu, wanted=""):
    return unchecked(Case("ik,kj->ij", [a, b]), rng, on_gpu, wanted)


def running_total(a, b):
    """Plain float32, with one rounding for each multiply-add."""
    total = np.zeros((len(a), b.shape[1]), "float32")
    for x, y in zip(a.T.astype(float), b.astype(float)):
        total = (total + np.outer(x, y)).astype("float32")
    return total


def hard_data(kind, rng, terms):
    a, b = rng.standard_normal((70, terms)), rng.standard_normal((terms, 40))
    if kind == "wide exponents":
        return a * 2.0 ** rng.integers(-30, 30, a.shape), b * 2.0 ** rng.integers(-30, 30, b.shape)
    if kind == "cancellation":
        return 1000 + a, b - b.mean(0)
    if kind == "positive":
        return abs(a), abs(b)
    scales = {
        "normal": (1, 1),
        "subnormal factors": (1e-42, 1e30),
        "subnormal sums": (1e-21, 1e-21),
        "huge": (1e30, 1e5),
    }
    return a * scales[kind][0], b * scales[kind][1]


KINDS = ["normal", "positive", "wide exponents", "cancellation", "subnormal factors", "subnormal sums", "huge"]


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_lose_no_more_than_plain_float32(kind, rng, on_gpu):
    for terms in (128, 140, 700, 20000) if on_gpu else (128,):
        a, b = (x.astype("float32") for x in hard_data(kind, rng, terms))
        exact, scale = a.astype(float) @ b.astype(float), abs(a).astype(float) @ abs(b).astype(float)
        results = product_of(a, b, rng, on_gpu), running_total(a, b)
        ours, plain = (np.linalg.norm((result - exact) / scale) for result in results)
        assert ours <= plain * (1.001 if kind == "huge" else 1), (terms, ours / plain)


def test_short_sums_go_to_pieces_only_at_a_cheaper_precision(rng, on_gpu):
    case = make_case(rng, "ik,kj->ij", {"i": 70, "j": 40, "k": 127}, "float32")
    assert plan_case(case, rng, "warpgroups", SMALL_HOPPER) is None
    for precision, bits in (("tf32", 11), ("bf16", 8)):

        def check(result, expected, bits=bits):
            assert np.linalg.norm(result - expected) < 2.0**-bits * np.linalg.norm(expected)

        case.check = check
        run_program(plan_case(case, rng, "warpgroups", SMALL_HOPPER, precision=precision), case, on_gpu)


def test_pieces_keep_whole_numbers_exact(rng, on_gpu):
    for bits in (0, 4, 9, 12) if on_gpu else (0, 9):
        a = rng.integers(-(2 ** (17 - bits)), 2 ** (17 - bits), (70, 128))
        b = rng.integers(-(2**bits), 2**bits, (128, 40))
        a[0], b[:, 0] = 0, np.eye(128)[0]
        a[0, 0], b[0, 1:] = 2**24 - 1, np.sign(b[0, 1:])
        np.testing.assert_array_equal(product_of(a.astype("float32"), b.astype("float32"), rng, on_gpu), a @ b)


@pytest.mark.parametrize("wanted", ["by packed", "splits"])
def test_pieces_put_infinities_and_nan_where_float32_does(wanted, rng, on_gpu):
    a, b = (rng.integers(-3, 4, shape).astype("float32") for shape in ((70, 300), (300, 40)))
    a[3, 5], a[9, 299], a[9, 0], a[69, 100], b[7, 39], b[200, 4] = np.inf, np.inf, -np.inf, np.nan, -np.inf, np.nan
    a[20], a[20, 50] = 0, np.finfo("float32").max
    with np.errstate(all="ignore"):
        expected = running_total(a, b)
    assert all(kind(expected).any() for kind in (np.isposinf, np.isneginf, np.isnan, np.isfinite))
    np.testing.assert_array_equal(product_of(a, b, rng, on_gpu, wanted), expected)


HUGE_PRODUCTS = [
    ("float32", "product", "of 128x"),
    ("complex64", "product", "splits"),
    ("float32", "weighted", ""),
]


@pytest.mark.parametrize(("dtype", "kind", "way"), HUGE_PRODUCTS)
def test_sums_that_overflow_as_pieces_are_exact_in_any_layout(dtype, kind, way, rng, on_gpu):
    families, form = (PRODUCTS, "direct") if kind == "product" else (WEIGHTED_PRODUCTS, "2 fused")

    def huge_cases():
        for case in drawn(rng, list(families.values()), dtype):
            if case.out is None:
                case.operands[0] *= np.float32(2.0**90)
                yield case

    for _ in range(6 if on_gpu else 1):
        force(huge_cases(), rng, on_gpu, way, form)


def test_mended_sums_are_not_overwritten_by_a_warp_that_stores_early(rng, on_gpu):
    """Where columns lie side by side, each warp stores its own rows through the memory that mending uses."""
    rows, columns = (2048, 2048) if on_gpu else (130, 260)
    a, b = (rng.integers(-3, 4, shape).astype("float32") for shape in ((rows, 128), (128, columns)))
    np.testing.assert_array_equal(product_of(a * 2.0**100, b, rng, on_gpu, "order 0"), (a @ b) * 2.0**100)


def test_a_nan_changes_no_bit_in_other_rows(rng, on_gpu):
    a, b = (rng.standard_normal(shape, "float32") for shape in ((70, 600), (600, 40)))
    a[1] *= 1e30
    seed = rng.integers(2**32)
    before = product_of(a, b, np.random.default_rng(seed), on_gpu)
    np.testing.assert_allclose(before[1], a[1].astype(float) @ b, atol=1e26)
    a[0, 7] = np.nan
    after = product_of(a, b, np.random.default_rng(seed), on_gpu)
    assert np.isnan(after[0]).all() and (after[1:] == before[1:]).all()


GRAM_PRODUCTS = [
    ("ik,jk->ij", (90, 300), "float32", "by gathered"),
    ("bki,bkj->bij", (2, 260, 72), "float32", "splits"),
    ("ik,jk->ij", (70, 75), "complex64", "by packed"),
    ("ki,kj->ij", (100, 70), "float64", ""),
]


@pytest.mark.parametrize(("subscripts", "shape", "dtype", "way"), GRAM_PRODUCTS)
def test_a_gram_product_is_symmetric(subscripts, shape, dtype, way, rng, on_gpu):
    """The operands are two copies, as those of host arrays are. Some sums overflow as pieces, and are mended."""
    x = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype == "complex64" else 0)
    np.moveaxis(x, subscripts.index("i"), 0)[::9] *= 1e13
    x = x.astype(dtype)
    wide = x.astype(complex)
    for conj in ((), (1,)) if dtype == "complex64" else ((),):
        result = unchecked(Case(subscripts, [x, x.copy()], options={"conj": conj}), rng, on_gpu, way).astype(complex)
        np.testing.assert_array_equal(result, (result.conj() if conj else result).swapaxes(-1, -2))
        error = abs(result - np.einsum(subscripts, wide, wide.conj() if conj else wide))
        assert (error <= 2e-6 * np.einsum(subscripts, abs(wide), abs(wide))).all()
