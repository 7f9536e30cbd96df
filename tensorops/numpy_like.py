"""Functions that take NumPy's arguments and follow `contract`'s rules for results."""

from typing import Any

import numpy as np

from . import dtypes
from .api import contract
from .arrays import read_one, shape_of
from .errors import ShapeError


def matmul(
    x1: Any, x2: Any, /, out: Any = None, *, casting: str = "same_kind", order: str = "K", dtype: Any = None
) -> Any:
    """numpy.matmul: vectors, matrices, and stacks of matrices that broadcast against each other."""
    a, b = shape_of(x1), shape_of(x2)
    if not a or not b or a[-1] != b[-min(2, len(b))]:
        raise ShapeError(
            f"matmul cannot multiply shapes {a} and {b}: the first's last axis must match the second's rows"
        )
    try:
        np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ShapeError(f"matmul cannot multiply shapes {a} and {b}: their stacks do not broadcast") from None
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if out is not None and dtype is None:  # Unlike einsum, matmul leaves out's type out of the promotion.
        dtype = dtypes.promote(read_one(x)[2].layout.dtype for x in (x1, x2))
    rows, columns = "i" * (len(a) > 1), "j" * (len(b) > 1)
    subscripts = f"...{rows}k,...k{columns}->...{rows}{columns}"
    return contract(
        subscripts, x1, x2, out=out, casting=casting, order="C" if order in ("K", "A") else order, dtype=dtype
    )
