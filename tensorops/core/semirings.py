"""The pairs of operators that may stand in for einsum's sum and product."""

from typing import NamedTuple

import numpy as np

from . import dtypes
from .errors import DTypeError, OptionError

ORDINARY = "sum-product"
UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "logaddexp": np.logaddexp,
}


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
