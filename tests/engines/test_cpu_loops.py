"""Every way of the compiled loops, forced at ragged sizes on each instruction set, between pages that fault."""

import ctypes
import itertools
import math
import mmap
import os
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.problems import whole_numbers

from tensorops import native
from tensorops.core import dtypes
from tensorops.core.problem import Access, Problem, Scaling, normalised
from tensorops.core.semirings import SEMIRINGS, UFUNCS
from tensorops.core.target import CPU
from tensorops.engines.base import Declined
from tensorops.engines.cpu import compiled, prices
from tensorops.engines.cpu.compiled import fusing, launch, records, sides, ways
from tensorops.engines.cpu.compiled.way import TILES

pytestmark = pytest.mark.skipif(native.cpu_loops is None, reason="the compiled loops are not built")
SIZES = native.cpu_loops.contents()[0] if native.cpu_loops else []
TYPES = [name for name, size in dtypes.ITEMSIZE.items() if dtypes.part_size(name) <= 8]
EXTENTS = [2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 25, 33, 50, 70, 131, 300]
LAYOUTS = fusing._LAYOUTS
ROUNDS = 10 if os.environ.get("TENSOROPS_STRESS") else 1
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@pytest.fixture(params=SIZES)
def vector_bytes(request, monkeypatch):
    """Even a small step is shared among three threads, asks for lines ahead, has many slabs, and maps its pages."""
    monkeypatch.setattr(launch, "_LEAST_MAPPED_BYTES", 24)
    monkeypatch.setattr(sides, "CACHED_BYTES", 2000)
    monkeypatch.setattr(fusing, "CACHED_BYTES", 2000)
    monkeypatch.setattr(records, "_SLAB_VECTORS", 60)
    monkeypatch.setattr(prices, "_NANOSECONDS_PER_THREAD", 1)
    monkeypatch.setattr(launch, "allowed_threads", lambda: 3)
    return request.param


def guarded(rng, nbytes):
    """Bytes that begin or end at a page that must not be touched."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (nbytes // page + 3) * page), "uint8")
    assert _protect(memory.ctypes.data, page, 0) == _protect(memory[-page:].ctypes.data, page, 0) == 0
    own = memory[page : page + nbytes] if rng.random() < 0.3 else memory[-page - nbytes : -page]
    own[:] = 0x7F
    return own


def placed(rng, values):
    """The same values with their axes in any order, at times with gaps or reversed; and all the bytes around them."""
    order = rng.permutation(values.ndim)
    is_dense = rng.random() < 0.7
    steps = [1 if is_dense else int(rng.choice([1, 1, 1, -1, 2])) for _ in order]
    shape = [values.shape[axis] * abs(steps[axis]) + (not is_dense and rng.random() < 0.3) for axis in order]
    backing = guarded(rng, math.prod(shape) * values.itemsize)
    view = backing.view(values.dtype).reshape(shape).transpose(np.argsort(order))
    view = view[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, values.shape), ...)]
    view[...] = values
    return view, backing


def access(array, term, count, conj=False):
    strides = dict(zip(term, array.strides))
    return Access(tuple(strides.get(m, 0) // array.itemsize for m in range(count)), array.dtype.name, conj=conj)


def draw_modes(rng, roles, most):
    """Extents, and the terms of tensors. A role says which tensors have a mode."""
    chosen, extents = [roles[n] for n in rng.integers(len(roles), size=rng.integers(1, 7))], []
    for _ in chosen:
        extents.append(int(rng.choice([n for n in EXTENTS if n * math.prod(extents) <= most] or [1])))
    return extents, [[m for m, role in enumerate(chosen) if role[t] == "1"] for t in range(len(roles[0]))]


def is_same(got, want):
    return ((got == want) | ((got != got) & (want != want))).all()


def check(rng, problem, config, operands, out, backing, want, alpha=1, beta=0):
    before, values = backing.copy(), out.copy()
    code = compiled.compile(problem, config)
    workspace = guarded(rng, code.workspace_bytes)
    for own in code.launches:
        own.start([array.ctypes.data for array in (*operands, out)], workspace.ctypes.data, 0, alpha, beta)
    got = out.copy()
    out[...] = values
    assert (backing == before).all(), (problem, config)
    assert got.tobytes() == want.tobytes() or (not problem.is_plain_copy and is_same(got, want)), (problem, config)


def with_any_box(rng, problem, offer):
    """The loops must be right for every box, and small ones reach the edges sooner."""
    first = offer.config.first
    box = tuple(int(rng.integers(max(1, extent // 4), extent + 1)) for extent in problem.extents)
    rounds = math.prod(-(-problem.extents[mode] // box[mode]) for mode in problem.summed)
    has_panels = first.loop == TILES and rng.random() < 0.5
    way = first._replace(box=box, has_panels=has_panels, parts=int(rng.integers(1, min(rounds, 5) + 1)))
    return compiled.offer_of(problem, way).config


def every_config(rng, problem, vector_bytes):
    offers = compiled.propose(problem, replace(CPU, vector_bytes=vector_bytes), True)
    assert len({offer.name for offer in offers}) == len(offers)
    return [config for offer in offers for config in (offer.config, with_any_box(rng, problem, offer))]


def reference(semiring, operands, terms, output, extents, dtype):
    wide = np.dtype({"c": complex, "f": float}.get(dtypes.KIND[dtype], dtype))
    spread = [
        x.astype(wide).reshape([n if m in t else 1 for m, n in enumerate(extents)]) for x, t in zip(operands, terms)
    ]
    reduce, combine, _ = SEMIRINGS[semiring]
    every = np.broadcast_to(spread[0] if len(spread) == 1 else UFUNCS[combine](*spread), extents)
    return np.asarray(UFUNCS[reduce].reduce(every, tuple(m for m in range(len(extents)) if m not in output), wide))


def run_products(rng, vector_bytes, dtype, semiring, count):
    seen, arithmetic = Counter(), dtypes.arithmetic(dtype)
    for _ in range(count * ROUNDS):
        roles = ["111", "101", "011", "110"] * 5 + ["100", "010", "001", "000"] if rng.random() < 0.85 else ["11", "10"]
        extents, (*terms, output) = draw_modes(rng, roles, 40_000)
        operands = [placed(rng, whole_numbers(rng, [extents[m] for m in term], dtype))[0] for term in terms]
        if semiring != "sum-product" and dtypes.KIND[dtype] == "f":
            operands[0][(0,) * operands[0].ndim] = rng.choice([np.nan, np.inf, -np.inf, 0])
        out, backing = placed(rng, whole_numbers(rng, [extents[m] for m in output], dtype))
        conj = [dtypes.is_complex(dtype) and rng.random() < 0.4 and len(output) < len(extents) for _ in terms]
        scaling = Scaling(rng.choice([0, 0, 1, 2]) if semiring == "sum-product" else 0)
        alpha = 1 if dtype == "bool" or not scaling else 2 - 1j if dtypes.is_complex(dtype) else 3
        beta = 0 if scaling < Scaling.BETA else 1 if dtype == "bool" else 1j if dtypes.is_complex(dtype) else 2
        inputs = [access(x, term, len(extents), own) for x, term, own in zip(operands, terms, conj)]
        reduce, combine, _ = SEMIRINGS[semiring]
        fields = {"scaling": scaling, "reduce": reduce, "combine": combine}
        problem = normalised(extents, inputs, access(out, output, len(extents)), arithmetic, **fields)
        if problem.is_copy and any(conj):
            continue
        with np.errstate(all="ignore"):
            given = [x.conj() if own else x for x, own in zip(operands, conj)]
            want = reference(semiring, given, terms, output, extents, arithmetic)
            if scaling:
                want = want * want.dtype.type(alpha) + out.astype(want.dtype) * want.dtype.type(beta)
            want = np.asarray(want).astype(out.dtype)
        for config in every_config(rng, problem, vector_bytes):
            check(rng, problem, config, operands, out, backing, want, alpha, beta)
            seen[config.first.name] += 1
    return seen


def test_an_elementwise_step_may_write_over_its_first_input(vector_bytes, rng):
    a, b = (whole_numbers(rng, [700], "float64") for _ in range(2))
    own = access(a, [0], 1)
    problem = normalised([700], [own, own], own, "float64")
    for config in every_config(rng, problem, vector_bytes):
        check(rng, problem, config, [a, b], a, a, a * b)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_every_way_of_a_product(dtype, vector_bytes, rng):
    seen = run_products(rng, vector_bytes, dtype, "sum-product", 70)
    assert {name.split()[0].rstrip(",") for name in seen} >= {"tiles", "lanes", "dots"} and len(seen) >= 15


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_a_tall_matrix_times_a_vector(dtype, vector_bytes, rng):
    for height in rng.integers(130, 700, 6).tolist():
        a = guarded(rng, 21 * 2 * (height + 3) * np.dtype(dtype).itemsize).view(dtype).reshape(21, 2, -1)[..., 3:]
        a[...], x = whole_numbers(rng, a.shape, dtype), placed(rng, whole_numbers(rng, [21], dtype))[0]
        out = (backing := guarded(rng, a[0].nbytes)).view(dtype).reshape(2, height)
        inputs = access(a, [0, 1, 2], 3, conj=dtypes.is_complex(dtype)), access(x, [0], 3)
        problem = normalised(a.shape, inputs, access(out, [1, 2], 3), dtype)
        for config in every_config(rng, problem, vector_bytes):
            check(rng, problem, config, [a, x], out, backing, np.einsum("kij,k->ij", a.conj(), x))


def test_narrow_floats_integers_and_booleans(vector_bytes, rng):
    for dtype in TYPES:
        if dtypes.KIND[dtype] in "biu" or dtype in dtypes.HALVES:
            assert run_products(rng, vector_bytes, dtype, "sum-product", 25 if dtype == "bool" else 7)


@pytest.mark.parametrize("semiring", ["max-plus", "min-plus", "max-product"])
def test_semirings(semiring, vector_bytes, rng):
    for dtype in ("float32", "float64", "int32", "int64"):
        assert run_products(rng, vector_bytes, dtype, semiring, 7)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "complex128", "clongdouble"])
def test_permutations_move_bits(dtype, vector_bytes, rng):
    for _ in range(40 * ROUNDS):
        extents, (term, output) = draw_modes(rng, ["11"] * 9 + ["01"], 30_000)
        shape = [extents[m] for m in term]
        bits = rng.integers(256, size=math.prod(shape) * np.dtype(dtype).itemsize, dtype="uint8")
        source, (out, backing) = placed(rng, bits.view(dtype).reshape(shape))[0], placed(rng, np.zeros(extents, dtype))
        want = np.broadcast_to(source.reshape([n if m in term else 1 for m, n in enumerate(extents)]), extents)
        tensors = access(source, term, len(extents)), access(out, output, len(extents))
        problem = normalised(extents, tensors[:1], tensors[1], dtypes.arithmetic(out.dtype.name))
        for config in every_config(rng, problem, vector_bytes):
            check(rng, problem, config, [source], out, backing, want)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_a_few_rows_are_woven_and_split(dtype, vector_bytes, rng):
    for rows, (term, output) in itertools.product(range(2, 9), itertools.permutations([[0, 1, 2], [0, 2, 1]])):
        extents = [3, rows, int(rng.integers(16, 70))]
        source, backing = (guarded(rng, math.prod(extents) * np.dtype(dtype).itemsize) for _ in range(2))
        source[:] = rng.integers(256, size=len(source))
        source, out = (x.view(dtype).reshape([extents[m] for m in t]) for x, t in [(source, term), (backing, output)])
        problem = normalised(extents, [access(source, term, 3)], access(out, output, 3), dtypes.arithmetic(dtype))
        for config in every_config(rng, problem, vector_bytes):
            check(rng, problem, config, [source], out, backing, source.swapaxes(1, 2))


def test_steps_within_blocks(vector_bytes, rng, monkeypatch):
    monkeypatch.setattr(fusing, "_LEAST_SAVED_BYTES", 0)
    monkeypatch.setattr(fusing, "_FEWEST_BLOCKS", 3)
    monkeypatch.setattr(fusing, "_LEAST_SAVING", 1e-6)
    monkeypatch.setattr(ways, "ENOUGH_JOBS", 2)
    target, ran = replace(CPU, vector_bytes=vector_bytes), Counter()
    for number in range(90 * ROUNDS):
        dtype = ["float32", "complex128", "float16", "int16", "float64"][number % 5]
        monkeypatch.setattr(fusing, "_LAYOUTS", [LAYOUTS[number % 3]])
        extents, (*terms, output) = draw_modes(
            rng, ["1001", "1111", "1100", "0110", "0101", "0011", "1010", "1110"], 8000
        )
        operands = [placed(rng, whole_numbers(rng, [extents[m] for m in term], dtype))[0] for term in terms]
        out, backing = placed(rng, whole_numbers(rng, [extents[m] for m in output], dtype))
        *inputs, result = (access(x, term, len(extents)) for x, term in zip([*operands, out], [*terms, output]))
        wide, scaling = dtypes.arithmetic(dtype), Scaling.BETA if number % 2 else Scaling.NONE
        problem = normalised(extents, inputs, result, wide, scaling=scaling, stages=((0, 1), (3, 2)), held=wide)
        want = np.einsum(*(x for pair in zip(operands, terms) for x in pair), output, dtype=wide)
        with np.errstate(over="ignore"):
            want = np.asarray(3 * want + 2 * out if scaling else want).astype(dtype)
        offers = compiled.propose(problem, target, True)
        for config in () if isinstance(offers, Declined) else [offer.config for offer in offers]:
            check(rng, problem, config, operands, out, backing, want, 3, 2)
            fusion = config.first
            ran[fusion.layout, fusion.size == fusion.last_size] += 1
            ran["buffers its part", fusion.ways[-1].staged[-1]] += fusion.blocks_per_job > 1
    assert len(+ran) == 2 * len(LAYOUTS) + 2


def test_every_16_bit_float_is_widened_and_rounded_as_numpy_does(vector_bytes, rng):
    for name in dtypes.HALVES:
        every = np.arange(2**16, dtype="uint16").view(dtypes.to_numpy(name))
        with np.errstate(all="ignore"):
            wide = every.astype("float32")
            ties = (wide[1:] / 2 + wide[:-1] / 2).astype("float32")
            near = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), 2 * wide])
            for source, want in (every, wide), (near, near.astype(every.dtype)):
                out, backing = placed(rng, np.zeros_like(want))
                problem = normalised([len(out)], [access(source, [0], 1)], access(out, [0], 1), "float32")
                check(rng, problem, every_config(rng, problem, vector_bytes)[0], [source], out, backing, want)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_complex_sum_keeps_an_infinite_part_to_itself(dtype, vector_bytes, rng):
    values = np.ones((300, 50), dtype)
    values[3, 4] = complex(np.inf, 1)
    for kept in (0, 1):
        source, (out, backing) = placed(rng, values)[0], placed(rng, np.zeros(values.shape[kept], dtype))
        problem = normalised(values.shape, [access(source, [0, 1], 2)], access(out, [kept], 2), dtype)
        for config in every_config(rng, problem, vector_bytes):
            check(rng, problem, config, [source], out, backing, values.sum(1 - kept))


@pytest.mark.parametrize("margin", [0, 1, mmap.PAGESIZE, 2**21 - 8])
def test_mapping_a_new_results_pages_changes_neither_it_nor_its_neighbours(margin, vector_bytes):
    nbytes, source = 5 * 2**20 + 7, np.array([9], "uint8")
    problem = Problem((nbytes,), (Access((0,), "uint8"),), Access((1,), "uint8"), "uint8")
    way = ways.ranked(problem, vector_bytes)[0]
    (step,) = compiled.compile(problem, compiled.offer_of(problem, way).config).launches
    assert np.frombuffer(step.program, "int64")[4:6].tolist() == [1, nbytes]
    backing = np.frombuffer(mmap.mmap(-1, nbytes + 2 * margin), "uint8")
    backing[:margin] = backing[margin + nbytes :] = 7
    step.start([source.ctypes.data, backing.ctypes.data + margin], 0, 0, 1, 0)
    assert (backing[margin : margin + nbytes] == 9).all()
    assert (backing[:margin] == 7).all() and (backing[margin + nbytes :] == 7).all()
