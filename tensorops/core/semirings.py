"""The pairs of operators that may stand in for einsum's sum and product.

Where the sum is a maximum or a minimum, integers saturate, since a value that wrapped could win. In max-plus and
min-plus their extremes are infinities, which no finite weight changes; where two meet, the semiring's zero wins.
An unsigned 0 is only a number. The loops in C, the kernels and the lowering for PyTorch all follow these rules.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import dtypes
from .errors import DomainError, DTypeError, OptionError

ORDINARY = "sum-product"
UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "logaddexp": np.logaddexp,
}
# In a GPU's max-product, which cannot raise an error: a product that takes a negative factor for NaN.
# Integers have their largest value in NaN's place.
GUARDED_PRODUCT = "guarded_mul"


class Semiring(NamedTuple):
    reduce: str
    combine: str
    kinds: str  # of the types that it works in, as numpy.dtype.kind has them


SEMIRINGS = {
    ORDINARY: Semiring("add", "mul", "biufc"),
    "max-plus": Semiring("max", "add", "iuf"),
    "min-plus": Semiring("min", "add", "iuf"),
    "max-product": Semiring("max", "mul", "biuf"),
    "log-sum-exp": Semiring("logaddexp", "add", "f"),
    "or-and": Semiring("add", "mul", "b"),
}
_HINTS = {"b": "pass boolean arrays, such as a != 0", "f": "pass real floats, or a dtype such as 'float64'"}


def named(name: str) -> Semiring:
    if not isinstance(name, str) or name not in SEMIRINGS:
        raise OptionError(f"semiring must be one of {', '.join(map(repr, SEMIRINGS))}, not {name!r:.80}")
    return SEMIRINGS[name]


def check_type(name: str, dtype: str) -> None:
    kinds = named(name).kinds
    if dtypes.KIND[dtype] not in kinds:
        raise DTypeError(f"semiring={name!r} does not work in {dtype}; {_HINTS[kinds[-1]]}")


def needs_signs_checked(name: str, dtype: str) -> bool:
    """Whether a value could make the result depend on the path, and still leave it finite.

    Times a negative factor, the greatest term becomes the least, which an earlier maximum has dropped.
    An infinity of the wrong sign in another semiring needs no check: any path gives that infinity or NaN.
    """
    return name == "max-product" and dtypes.KIND[dtype] in "if"


def negative_operand(position: int) -> DomainError:
    return DomainError(
        f"operand {position} has a negative value, which semiring='max-product' does not take; "
        "pass magnitudes, or pass logarithms with semiring='max-plus'"
    )


def saturates(reduce: str, dtype: str) -> bool:
    return reduce in ("max", "min") and dtypes.KIND[dtype] in "iu"


def multiplication(reduce: str, combine: str, dtype: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function that combines two arrays, which broadcast, into a fresh one of this type."""
    own = dtypes.to_numpy(dtype)
    if not saturates(reduce, dtype):
        return partial(UFUNCS[combine], dtype=own, casting="unsafe", order="C")
    function = _saturated_product if combine == "mul" else partial(_saturated_sum, zero=dtypes.identity(reduce, dtype))
    return lambda a, b: function(_unrepeated(a).astype(own, copy=False), _unrepeated(b).astype(own, copy=False))


def _unrepeated(array: np.ndarray) -> np.ndarray:
    """With the extent 1 along each axis that only repeats, so that what depends on one factor is computed once."""
    return array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]


def _saturated_sum(a: np.ndarray, b: np.ndarray, zero: Any) -> np.ndarray:
    limits = np.iinfo(a.dtype)

    def is_infinite(x: np.ndarray) -> np.ndarray:
        return (x == limits.max) | ((x == limits.min) & (x < 0))

    # The range of a in which the sum does not overflow. An infinite b leaves only 0.
    least, most = (limits.min - np.minimum(b, 0)) * ~is_infinite(b), (limits.max - np.maximum(b, 0)) * ~is_infinite(b)
    sums = np.minimum(np.maximum(a, least), most) + b
    if not is_infinite(a).any():
        return sums
    return np.where(is_infinite(a) & ~(is_infinite(b) & (b == zero)), a, sums)


def _saturated_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A product that has wrapped is off by at least the type's whole range, which a rough product in floats shows."""
    limits, wrapped = np.iinfo(a.dtype), a * b
    if max(-int(a.min()), int(a.max())) * max(-int(b.min()), int(b.max())) <= limits.max:
        return wrapped
    error, half = a.astype(float) * b.astype(float) - wrapped, 2.0 ** (limits.bits - 1)
    least, most = np.array([limits.min, limits.max], a.dtype)
    return np.where(error > half, most, np.where(error < -half, least, wrapped))


def recast_zero(reduce: str, combine: str, source: str, target: str) -> tuple[Any, Any] | None:
    """The zero of max-plus or min-plus before and after a cast, if a plain cast would turn it into a weight."""
    kinds = dtypes.KIND[source], dtypes.KIND[target]
    if reduce not in ("max", "min") or combine != "add" or source == target or "b" in kinds or "c" in kinds:
        return None
    before, after = dtypes.identity(reduce, source), dtypes.identity(reduce, target)
    return (before, after) if before not in (0, after) else None
