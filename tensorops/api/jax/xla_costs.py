"""How long XLA would take over a contraction on a GPU, in the terms of our own cost model.

XLA makes each pair a matrix product, after copying the tensors that are not matrices already. A pair that has
no rows, no columns or no sum becomes a loop instead, which it fuses with the loops beside it.
"""

import math
from collections.abc import Sequence
from itertools import combinations, permutations

from ...core import dtypes
from ...core.problem import Access, normalised
from ...core.target import Target
from ...core.units import round_up
from ...engines.base import Declined
from ...engines.costs import predict
from ...engines.costs.libraries import cublas_terms
from ...engines.matrices import as_product
from .contraction import Contraction, Shapes, Term

_LAUNCH_SECONDS = 3e-6
# XLA tunes a lone product that needs no copy, and fuses its neighbours into it. Only a large gain repays losing that.
_PLAIN_PRODUCT_SHARE = 2 / 3


def xla_seconds(
    contraction: Contraction, shapes: Shapes, types: Sequence[str], precision: str, target: Target
) -> float:
    extents, types = contraction.extents(shapes), list(types)
    unwritten: dict[int, float] = {}  # for each result of a loop, the time to write it

    def volume(modes: Term) -> int:
        return math.prod(extents[mode] for mode in modes)

    def passing(modes: Term, dtype: str) -> float:
        """The time to read or write a tensor once."""
        return volume(modes) * dtypes.ITEMSIZE[dtype] / target.bytes_per_second

    total = 0.0
    for values, pair in contraction.pairs(shapes):
        a, b, c = (tuple(mode for mode in term if extents[mode] != 1) for term in (*pair.terms, pair.output))
        batch = tuple(mode for mode in c if mode in a and mode in b)
        rows, columns = tuple(mode for mode in a if mode not in b), tuple(mode for mode in b if mode not in a)
        summed = tuple(mode for mode in max(a, b, key=volume) if mode not in c)
        own = [types[value] for value in values]
        reads, write = list(map(passing, (a, b), own)), passing(c, pair.dtype)
        if rows and columns and summed:
            factor = dtypes.promote(own)
            total += _product_seconds(list(map(volume, (batch, rows, columns, summed))), factor, precision, target)
            copies = (
                own[0] != factor or not _is_matrices(a, batch, rows, summed),
                own[1] != factor or not _is_matrices(b, batch, columns, summed),
                not _is_matrices(c, batch, rows, columns),
            )
            if len(shapes) == 2 and not any(copies):
                total *= _PLAIN_PRODUCT_SHARE
        else:
            # A loop computes an elementwise operand as it goes, so that is neither written nor read.
            total += write + sum(-unwritten[v] if v in unwritten else read for v, read in zip(values, reads))
            total += _LAUNCH_SECONDS * unwritten.keys().isdisjoint(values)
            if not summed:
                unwritten[len(types)] = write
            # Before it sums, XLA moves the batch to the front. It cannot fuse that if the batch was fastest.
            copies = (bool(summed) and a[-1] in batch, bool(summed) and b[-1] in batch, False)
        total += sum(_LAUNCH_SECONDS + 2 * once for once, is_copied in zip((*reads, write), copies) if is_copied)
        types.append(pair.dtype)
    return total


def _is_matrices(term: Term, batch: Term, first: Term, second: Term) -> bool:
    """Whether each group of modes has one stride, and the batch's is not the smallest."""
    return term[-1] not in batch and any(term == x + y + z for x, y, z in permutations((batch, first, second)))


def _product_seconds(sizes: Sequence[int], dtype: str, precision: str, target: Target) -> float:
    """Price a batch of products. XLA may copy 16-bit matrices into padded ones that suit the matrix units."""
    seconds = _cublas_seconds(sizes, dtype, precision, target)
    if dtype not in dtypes.HALVES:
        return seconds
    batch, *sides = sizes
    padded = [round_up(side, 8) for side in sides]
    copied = sum(x * y for (x, y), old in zip(combinations(padded, 2), combinations(sides, 2)) if (x, y) != old)
    copying = 2 * batch * copied * dtypes.ITEMSIZE[dtype] / target.bytes_per_second
    return min(seconds, copying + _cublas_seconds([batch, *padded], dtype, precision, target))


def _cublas_seconds(sizes: Sequence[int], dtype: str, precision: str, target: Target) -> float:
    _, m, n, k = sizes
    a, b, c = (Access(strides, dtype) for strides in ((m * k, k, 0, 1), (k * n, 0, 1, n), (m * n, n, 1, 0)))
    problem = normalised(sizes, (a, b), c, dtypes.arithmetic(dtype), precision=precision)
    product = as_product(problem)
    assert not isinstance(product, Declined), "packed matrices are always a product"
    return predict("cublas", cublas_terms(problem, product, target))
