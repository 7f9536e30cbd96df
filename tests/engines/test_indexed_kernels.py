"""The kernels of indexed steps: on the host through g++, and on a GPU."""

import numpy as np
import pytest
from support import indexed
from support.cards import target_of
from support.indexed import emulate_kernels, make_indexed, prefer_products, random_indexed
from support.problems import FLOATS
from support.scale import scaled

import tensorops as to
from tensorops.cuda import libraries, nvrtc
from tensorops.engines.kernels import indexed as kernels
from tensorops.engines.kernels.grouped import picked

COUPLED = {"p": 70, "e": 21, "u": 20, "S": 3, "T": 3, "I": 4, "J": 9, "W": 3, "K": 70}
# Each has something of its own: vectors, long segments in one and two rounds, shuffles, passes, gathering lanes.
CASES = [
    ("p,C[p]n->R[p]n", {"p": 900, "n": 136, "C": 30, "R": 9}, "bfloat16"),
    ("e->T[e]", {"e": 300_000, "T": 2}, "int32"),
    ("R[p]hk,C[p]hk->ph", {"p": 70, "h": 5, "k": 20, "C": 9, "R": 11}, "float32"),
    ("eij,D[ej]->ei", {"e": 9, "i": 27, "j": 27, "D": 100}, "float64"),
    ("beu->bT[be]u", {"b": 3, "e": 700, "u": 3, "T": 4}, "complex64"),
    ("p,S[e]I[p]u,eJ[p],eW[p]u->T[e]K[p]u", COUPLED, "float32"),
    ("T[e]K[p]u,p,S[e]I[p]u,eW[p]u->eJ[p]", COUPLED, "float32"),
]
# Hopper's own instructions, with the matrices either way round; and the tiles for any type, with a segment in parts.
PRODUCTS = [
    ("td,X[tk]df->tkf", {"t": 90, "k": 2, "d": 72, "f": 24, "X": 3}, "bfloat16"),
    ("bsd,bsf->X[b]df", {"b": 9, "s": 13, "d": 16, "f": 8, "X": 9}, "float16"),
    ("thd,thf->X[t]hdf", {"t": 900, "h": 2, "d": 5, "f": 7, "X": 2}, "complex64"),
]


@pytest.fixture
def run(on_gpu, monkeypatch):
    def run(case):
        expected, device = case.expected(), "cuda" if on_gpu else "cpu"
        result = to.contract(case.subscripts, *case.operands, out=case.out, device=device, **case.options)
        case.check(np.asarray(result), expected)

    if not on_gpu:
        emulate_kernels(monkeypatch)
    yield run
    to.cache_clear()


@pytest.mark.parametrize(("subscripts", "extents", "dtype"), CASES)
def test_each_kind_of_walk(run, subscripts, extents, dtype, rng):
    run(make_indexed(rng, subscripts, extents, dtype, scaled=True))


@pytest.mark.parametrize(("subscripts", "extents", "dtype"), PRODUCTS)
def test_an_index_that_picks_matrices(run, subscripts, extents, dtype, monkeypatch, spy, rng):
    prefer_products(monkeypatch)
    chosen = spy(picked, "specs")
    run(make_indexed(rng, subscripts, extents, dtype, scaled=dtype != "bfloat16"))
    assert chosen


def test_random_expressions(run, rng):
    for _ in range(scaled(3, 300)):
        run(random_indexed(rng, str(rng.choice([*FLOATS, "int64", "bool"]))))


def test_the_text_of_a_kernel_does_not_depend_on_the_edges_or_the_nodes(run, spy, rng):
    printed = spy(kernels, "source_of")
    for edges, nodes in ((5, 3), (24, 40), (131, 7), (1000, 64)):
        run(make_indexed(rng, "eu,S[e]u->T[e]u", {"e": edges, "u": 8, "S": nodes, "T": nodes}, "float32"))
    assert len(printed) >= 4 and len(set(printed)) == 1


@pytest.mark.parametrize("card", ["T4", "H200"])
def test_the_kernels_compile_for_the_oldest_card_and_for_hopper(card, monkeypatch, rng):
    target = target_of(card)
    if reason := libraries.unmet("kernels", target):
        pytest.skip(reason)
    emulate_kernels(monkeypatch, card)
    prefer_products(monkeypatch)
    sources = set()
    monkeypatch.setattr(indexed, "_Emulated", lambda spec, scalar_type: sources.add(spec.source))
    for subscripts, extents, dtype in (CASES[0], PRODUCTS[0]):
        case = make_indexed(rng, subscripts, extents, dtype)
        to.plan(subscripts, *case.operands, **case.options, device="cpu")
    to.cache_clear()
    assert len(sources) == 2 and all(nvrtc.compile_cubin(own, target.architecture)[:4] == b"\x7fELF" for own in sources)
