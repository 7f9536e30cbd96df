"""Seeded random problems of several kinds, to which the cost model is fitted."""

import math
import random
import string
from collections.abc import Iterator

from tensorops import TensorOpsError
from tensorops.cli.cases import Case, make_case
from tensorops.core.dtypes import ITEMSIZE

_TYPES = ["float32"] * 4 + ["float64"] * 3 + ["bfloat16", "float16", "complex64", "complex128"]


def _factorise(rng: random.Random, size: float, modes: int) -> list[int]:
    shares = [rng.uniform(0.3, 1) for _ in range(modes)]
    extents = [max(2, round(size ** (share / sum(shares)))) for share in shares] if size >= 2 else []
    return [extent + -extent % 8 if extent > 12 and rng.random() < 0.6 else extent for extent in extents]


def _case(terms: list[list[str]], extents: dict[str, int], dtype: str) -> Case:
    *inputs, output = map("".join, terms)
    return make_case("", ",".join(inputs) + "->" + output, [[extents[m] for m in term] for term in inputs], dtype)


def _permutation(rng: random.Random, dtype: str) -> Case:
    sizes = _factorise(rng, 2 ** rng.uniform(24, 28) / ITEMSIZE[dtype], rng.choice([2, 3, 3, 4, 4, 5, 6, 9, 14]))
    extents = dict(zip(string.ascii_letters, [*sizes, *rng.choice([[], [], [2], [3], [5]])]))
    return _case([rng.sample(list(extents), len(extents)) for _ in range(2)], extents, dtype)


def _product(rng: random.Random, dtype: str) -> Case:
    """Batch, rows, columns and sum, each of some modes; either in the order of matrices, or scrambled."""
    scales = [[0, 0, 3, 8, 18], [2, 5, 10, 14, 20], [0, 2, 4, 6, 10], [0, 2, 4, 6, 10, 18]]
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
    return _case(terms, extents, dtype)


def _chain(rng: random.Random, dtype: str) -> Case:
    subscripts = rng.choice(
        ["nab,nbc,ncd->nad", "ai,bj,nij->nab", "nq,nqa,nqb->nab", "na,nab,nb->n", "abc,na,nib->nic"]
    )
    extents = {mode: rng.choice([2, 3, 4, 5, 8, 9, 12, 16, 24]) for mode in "abcdijq"} | {
        "n": int(2 ** rng.uniform(13, 21))
    }
    return _case([list(term) for term in subscripts.replace("->", ",").split(",")], extents, dtype)


def random_cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for number in range(10**9):
        make, dtype = rng.choice([_permutation, _product, _product, _product, _product, _chain]), rng.choice(_TYPES)
        for _ in range(100):
            try:
                case = make(rng, dtype)
            except TensorOpsError:  # A tensor is too large to describe.
                continue
            extents, terms = case.extents, [*(tensor.modes for tensor in case.tensors), case.output]
            nbytes = ITEMSIZE[dtype] * sum(math.prod(extents[m] for m in term) for term in terms)
            least = 2**24 if number % 6 else 2**12
            if least <= nbytes <= least * (48 if number % 6 else 4096) and math.prod(extents.values()) < 3e10:
                yield case._replace(name=f"random_{seed}_{number}")
                break
