"""The kernel for many matrix products of different sizes. Its table of sizes is built here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....core import dtypes
from ....core.layout import Layout
from ....core.problem import Access, Problem, Scaling
from ..common import printing
from ..common.spec import KernelSpec

_SIDE = 4
_TILE, _DEPTH, _THREADS = 8 * _SIDE, 16, 64
# With more multiply-adds or a longer sum than this, a product is quicker on its own, through the planner.
_LARGEST_PRODUCT, _LONGEST_SUM = 2**25, 2**13


class Group(NamedTuple):
    """The kernel takes five tables: the addresses of every a, every b and every c, then `products` and `jobs`."""

    spec: KernelSpec
    products: np.ndarray  # a row of sizes and strides for each product
    jobs: np.ndarray  # a row for each block: its product, and its tile of that product


def is_small(a: Layout, c: Layout) -> bool:
    return a.shape[1] * c.shape[0] * c.shape[1] <= _LARGEST_PRODUCT and a.shape[1] <= _LONGEST_SUM


def group(matrices: Sequence[tuple[Layout, Layout, Layout]], dtype: str, scaling: Scaling) -> Group:
    """Describe one launch of every c = a @ b, in arithmetic of type `dtype`. All members have the same three types."""
    rows = [
        (*c.shape, a.shape[1], a.conj, b.conj, *a.byte_strides, *b.byte_strides, *c.byte_strides)
        for a, b, c in matrices
    ]
    products = np.array(rows, np.int64)
    products[:, 5:] //= np.repeat([layout.itemsize for layout in matrices[0]], 2)
    tiles = (-(-products[:, :2] // _TILE)).prod(axis=1)
    owners = np.repeat(np.arange(len(tiles)), tiles)
    jobs = np.stack([owners, np.arange(len(owners)) - (np.cumsum(tiles) - tiles)[owners]], axis=1).astype(np.uint32)
    source = (
        printing.prelude(Problem((), (), Access((), dtype), dtype, scaling), wide_indices=True)
        + "".join(
            f"using {name} = {printing.C_TYPES[layout.dtype]};\n"
            for name, layout in zip(("A", "B", "Out"), matrices[0])
        )
        + f"constexpr Scaling SCALING = (Scaling){int(scaling)};\n"
        + printing.constants("constexpr int", SIDE=_SIDE)
        + printing.header("grouped/grouped")
    )
    shared_bytes = 2 * _DEPTH * (_TILE + 4) * dtypes.ITEMSIZE[dtype]
    return Group(KernelSpec("grouped", source, len(jobs), _THREADS, shared_bytes, tuple(range(5))), products, jobs)
