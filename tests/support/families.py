"""Problems of the kinds that each tiled kernel is for."""

from support.problems import make_case

# Each mode's extent is drawn from a range.
FAMILIES = {
    "long batch": ("nij,njk->nik", {"n": (200, 900), "i": (2, 5), "j": (2, 5), "k": (2, 5)}),
    "small on huge": ("xq,aqb->bxa", {"x": (2, 9), "q": (2, 9), "a": (5, 40), "b": (30, 90)}),
    "long sum": ("kip,kjp->ij", {"k": (300, 900), "i": (2, 7), "j": (2, 7), "p": (1, 6)}),
    "dot": ("k,k->", {"k": (20000, 60000)}),
    "reduction": ("akb->ba", {"a": (2, 20), "k": (100, 500), "b": (2, 9)}),
    "outer": ("ab,cd->cadb", {"a": (3, 20), "b": (3, 20), "c": (3, 20), "d": (3, 20)}),
    "elementwise": ("ab,ba->ab", {"a": (50, 200), "b": (50, 200)}),
    "middle": ("akcb,bdkc->dab", {"a": (17, 70), "d": (9, 50), "k": (5, 23), "c": (2, 5), "b": (1, 4)}),
}
CHAINS = {
    "plaquette": ("xab,xbc,xdc,xad->x", {"x": (100, 500), "a": (2, 4), "b": (2, 4), "c": (2, 4), "d": (2, 4)}),
    "mode products": ("ai,bj,eij->eab", {"a": (9, 14), "b": (9, 14), "i": (5, 9), "j": (5, 9), "e": (30, 90)}),
    "weighted sum": ("nq,nqi,nqj->ij", {"n": (100, 300), "q": (2, 5), "i": (3, 12), "j": (3, 12)}),
    "lone sum": ("npk,nq->nqp", {"n": (100, 400), "p": (2, 5), "k": (2, 5), "q": (2, 5)}),
}
PRODUCTS = {
    "plain": ("ik,kj->ij", {"i": (33, 300), "j": (8, 150), "k": (16, 150)}),
    "along the sum": ("bik,bjk->bji", {"b": (1, 4), "i": (33, 150), "j": (8, 150), "k": (16, 100)}),
    "crossed sums": ("lki,kjl->ji", {"i": (33, 90), "j": (8, 40), "k": (5, 30), "l": (16, 40)}),
    "crossed rows": ("akb,jk->jba", {"a": (7, 20), "b": (7, 20), "j": (8, 30), "k": (16, 70)}),
    "interleaved": ("njmi,mknl->lkji", dict.fromkeys("ijklmn", (6, 13))),
    "crossed result": ("akb,kcd->adbc", {"a": (7, 20), "b": (7, 20), "c": (7, 14), "d": (9, 20), "k": (16, 20)}),
    "batch innermost": ("kid,kjd->ijd", {"d": (2, 6), "i": (33, 70), "j": (8, 50), "k": (16, 70)}),
}
WEIGHTED_PRODUCTS = {
    "before": ("nx,ny,nz->xyz", {"n": (100, 300), "x": (6, 12), "y": (6, 12), "z": (20, 50)}),
    "after": ("bqd,bkd,qk->bqk", {"b": (2, 4), "q": (33, 90), "k": (20, 90), "d": (16, 60)}),
}

# The sum of the second product is short enough for the first one's sums to stay in registers.
TWO_PRODUCTS = {
    "on both sides": ("nrs,rk,sl->nkl", {"n": (2, 6), "r": (17, 45), "s": (17, 45), "k": (46, 140), "l": (46, 100)}),
    "batched": ("bik,bkr,bjr->bji", {"b": (2, 4), "i": (120, 200), "k": (40, 90), "r": (8, 20), "j": (60, 150)}),
    "several modes": (
        "ick,kpq,qjp->jci",
        {"i": (20, 40), "c": (4, 7), "k": (50, 90), "p": (3, 5), "q": (3, 6), "j": (70, 99)},
    ),
}


def draw(rng, family, dtype):
    subscripts, ranges = family
    extents = {mode: int(rng.integers(*bounds)) for mode, bounds in ranges.items()}
    if rng.random() < 0.5:  # Multiples of four allow vectors, and the copy engine needs eight.
        extents = {
            mode: extent + -extent % (8 if extent > 32 else 4) * (extent > 2) for mode, extent in extents.items()
        }
    return make_case(rng, subscripts, extents, dtype, strided=rng.random() < 0.3, scaled=rng.random() < 0.4)
