"""Seeded random problems of several kinds, to which the cost model is fitted."""

import itertools
import math
import random
import string
from collections.abc import Callable, Iterator
from functools import partial

from tensorops import TensorOpsError
from tensorops.cli.cases import Case, make_case
from tensorops.core.dtypes import ITEMSIZE

_TYPES = ["float32"] * 4 + ["float64"] * 3 + ["bfloat16", "float16", "complex64", "complex128"]
_MATRIX_TYPES = ["bfloat16"] * 3 + ["float32"] * 3 + ["float64"] * 2 + ["complex64", "complex128"]
_NETWORK_TYPES = ["float32", "float64", "float64", "complex64", "complex128"]
# The powers of two near which a product's batch, rows, columns and sum may lie.
Scales = list[list[int]]
_THIN = [[0, 0, 3, 8, 18], [2, 5, 10, 14, 20], [0, 2, 4, 6, 10], [0, 2, 4, 6, 10, 18]]
_WIDE = [[0, 0, 0, 3], [9, 11, 13], [9, 11, 13], [5, 6]]
_THICK = [[0, 0, 0, 3, 7, 10], [6, 8, 11, 13, 17], [5, 6, 7, 9, 12], [5, 6, 7, 9, 12, 15]]


def _factorise(rng: random.Random, size: float, modes: int) -> list[int]:
    shares = [rng.uniform(0.3, 1) for _ in range(modes)]
    extents = [max(2, round(size ** (share / sum(shares)))) for share in shares] if size >= 2 else []
    return [extent + -extent % 8 if extent > 12 and rng.random() < 0.6 else extent for extent in extents]


def _case(terms: list[list[str]], extents: dict[str, int], dtype: str, in_order: bool = False) -> Case:
    """`in_order` gives it the path that takes in one operand after another."""
    *inputs, output = map("".join, terms)
    path = [(0, 1), *((0, n) for n in range(len(inputs) - 2, 0, -1))] if in_order else None
    return make_case("", ",".join(inputs) + "->" + output, [[extents[m] for m in term] for term in inputs], dtype, path)


def _permutation(rng: random.Random, dtype: str) -> Case:
    sizes = _factorise(rng, 2 ** rng.uniform(24, 28) / ITEMSIZE[dtype], rng.choice([2, 3, 3, 4, 4, 5, 6, 9, 14]))
    extents = dict(zip(string.ascii_letters, [*sizes, *rng.choice([[], [], [2], [3], [5]])]))
    return _case([rng.sample(list(extents), len(extents)) for _ in range(2)], extents, dtype)


def _product(rng: random.Random, dtype: str, scales: Scales = _THIN, is_weighted: bool = False) -> Case:
    """Batch, rows, columns and sum, each of some modes; either in the order of matrices, or scrambled."""
    labels, extents, groups = iter(string.ascii_letters), {}, []
    for scale in scales:
        power = rng.choice(scale) * rng.uniform(0.7, 1.2)
        group = dict(zip(labels, _factorise(rng, 2**power, rng.randint(1, max(1, min(4, int(power / 2)))))))
        extents |= group
        groups.append(list(group))
    batch, rows, columns, summed = groups
    is_scrambled, terms = rng.random() < 0.6, []
    for pair in ((rows, summed), (columns, summed), (rows, columns)):
        term = batch + [mode for group in rng.sample(pair, 2) for mode in group]
        terms.append(rng.sample(term, len(term)) if is_scrambled else term)
    if is_weighted:  # An elementwise factor of an operand or of the result, which lacks some of its modes.
        like = rng.choice(terms)
        terms.insert(2, [mode for mode in like if rng.random() < 0.7] or like)
    return _case(terms, extents, dtype)


def _layer(rng: random.Random, dtype: str) -> Case:
    """A product as models have them: few modes of round extents, with heads or positions between the others."""
    labels, extents, groups = iter(string.ascii_letters), {}, []
    for counts in ((0, 1, 1, 2), (1, 1, 2), (1, 1, 2), (1, 1, 1, 2)):
        group = {next(labels): rng.choice([1, 1, 3]) << rng.randint(3, 10) for _ in range(rng.choice(counts))}
        extents |= group
        groups.append(list(group))
    batch, rows, columns, summed = groups
    terms = [rng.sample(modes, len(modes)) for modes in (rows + summed, columns + summed, rows + columns)]
    for term in terms:
        for mode in batch:
            term.insert(rng.randrange(len(term)), mode)
    return _case(terms, extents, dtype)


def _chain(rng: random.Random, dtype: str) -> Case:
    subscripts = rng.choice(
        ["nab,nbc,ncd->nad", "ai,bj,nij->nab", "nq,nqa,nqb->nab", "na,nab,nb->n", "abc,na,nib->nic"]
    )
    extents = {mode: rng.choice([2, 3, 4, 5, 8, 9, 12, 16, 24]) for mode in "abcdijq"} | {
        "n": int(2 ** rng.uniform(13, 21))
    }
    return _case([list(term) for term in subscripts.replace("->", ",").split(",")], extents, dtype)


def _two_products(rng: random.Random, dtype: str) -> Case:
    """Matrices transformed on both sides, or a tall one through two others."""
    subscripts = rng.choice(["nrs,rk,sl->nkl", "nsr,kr,ls->nkl", "nrs,rk,sl->nlk", "nr,rs,sl->nl", "knr,krs,kls->knl"])
    extents = {mode: round(2 ** rng.uniform(4, 8.5)) for mode in "rskl"} | {"n": int(2 ** rng.uniform(7, 17))}
    extents = {mode: extent + -extent % 8 if rng.random() < 0.7 else extent for mode, extent in extents.items()}
    return _case([list(term) for term in subscripts.replace("->", ",").split(",")], extents, dtype, in_order=True)


def _absorption(rng: random.Random, dtype: str) -> Case:
    """As in a network: a large tensor of many short modes takes in small ones, one after another."""
    labels, extent = iter(string.ascii_letters), rng.choice([2, 2, 2, 3, 4, 6])
    state = list(itertools.islice(labels, round(rng.uniform(14, 24) / math.log2(extent))))
    terms = [state]
    for _ in range(rng.randint(2, 6)):
        taken = rng.sample(state, rng.randint(1, 3 if extent < 4 else 2))
        given = list(itertools.islice(labels, max(1, len(taken) + rng.choice([-1, 0, 0, 0, 1]))))
        terms.append(rng.sample(taken + given, len(taken + given)))
        place = state.index(taken[0])
        state = [mode for mode in (*state[:place], *given, *state[place:]) if mode not in taken]
    return _case([*terms, state], dict.fromkeys(string.ascii_letters, extent), dtype, in_order=True)


def _link(rng: random.Random, dtype: str) -> Case:
    """A product of a few microseconds, as in a chain of matrix product states."""
    subscripts = rng.choice(["ik,kj->ij", "ki,kj->ij", "ik,jk->ij", "kip,kjp->ij", "ik,kpj->ipj", "apk,kqj,pqr->arj"])
    extents = {mode: round(2 ** rng.uniform(3, 7)) * rng.choice([1, 8]) for mode in "aijk"}
    extents |= {mode: rng.randint(2, 6) for mode in "pqr"}
    return _case([list(term) for term in subscripts.replace("->", ",").split(",")], extents, dtype, in_order=True)


def _is_worth_timing(case: Case, least_bytes: int, most_bytes: int) -> bool:
    extents, terms, itemsize = (
        case.extents,
        [*(t.modes for t in case.tensors), case.output],
        case.tensors[0].dtype.itemsize,
    )
    nbytes = itemsize * sum(math.prod(extents[m] for m in term) for term in terms)
    is_quick = bool(case.path) or math.prod(extents.values()) * itemsize**1.5 < 1e12
    return least_bytes <= nbytes <= most_bytes and is_quick


def random_cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for number in range(10**9):
        make: Callable[[random.Random, str], Case]
        sizes = (2**24, 48 * 2**24) if number % 6 else (2**12, 2**24)
        if (share := rng.random()) < 0.15:
            make, dtype = _layer, rng.choice(["bfloat16", "bfloat16", "float16", "float32"])
        elif share < 0.22:
            make, dtype = _two_products, rng.choice(["bfloat16", "bfloat16", "float64", "float64", "complex128"])
        elif share < 0.34:
            make, dtype, sizes = _absorption, rng.choice(_NETWORK_TYPES), (2**18, 2**29)
        elif share < 0.42:
            make, dtype, sizes = _link, rng.choice(_NETWORK_TYPES), (2**17, 2**23)
        elif share < 0.48:
            make, dtype = partial(_product, scales=_WIDE), rng.choice(["bfloat16", "float64", "float64", "complex128"])
        elif share < 0.68:
            make, dtype = partial(_product, scales=_THICK, is_weighted=rng.random() < 0.15), rng.choice(_MATRIX_TYPES)
        else:
            make, dtype = rng.choice([_permutation, *[_product] * 4, _chain]), rng.choice(_TYPES)
        for _ in range(100):
            try:
                case = make(rng, dtype)
            except TensorOpsError:  # A tensor is too large to describe.
                continue
            if _is_worth_timing(case, *sizes):
                yield case._replace(name=f"random_{seed}_{number}")
                break
