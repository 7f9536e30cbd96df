"""Element types, held by name so that bfloat16 needs no import until NumPy must hold one."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from .errors import DTypeError, OptionError

_NUMPY_TYPES = [np.dtype(code) for code in "?bBhHiIqQefdgFDG"]
ITEMSIZE = {t.name: t.itemsize for t in _NUMPY_TYPES} | {"bfloat16": 2}
KIND = {t.name: t.kind for t in _NUMPY_TYPES} | {"bfloat16": "f"}
HALVES = ("float16", "bfloat16")
# A running total of this many equal float32 terms is off by about 1e-5.
LONGEST_RUN = 1024
CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
_FITS_BFLOAT16 = ("bool", "int8", "uint8", "bfloat16")


def name_of(dtype: Any) -> str:
    """The name of a NumPy, PyTorch or JAX type, or of anything else that numpy.dtype takes."""
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, str) and dtype in ITEMSIZE:
        name = str(dtype)  # numpy.result_type would take a numpy.str_ for a value.
    else:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError, SyntaxError):
            raise DTypeError(f"{dtype!r} is not a type") from None
    if name not in ITEMSIZE:
        raise DTypeError(f"type {name} is not supported: use bool, an integer, a float of 16 bits or more, or complex")
    return name


@cache
def to_numpy(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def promote(names: Iterable[str]) -> str:
    """NumPy's promotion, over all the types at once."""
    return _promote(frozenset(names))


@cache
def _promote(names: frozenset[str]) -> str:
    if "bfloat16" in names and names.issubset(_FITS_BFLOAT16):
        return "bfloat16"
    return np.result_type(*("float32" if name == "bfloat16" else name for name in sorted(names))).name


def can_cast(source: str, target: str, casting: Any = "safe") -> bool:
    if casting not in CASTINGS:
        raise OptionError(f"casting must be one of {', '.join(map(repr, CASTINGS))}, not {casting!r}")
    if source == target or casting in ("no", "equiv"):
        return source == target
    if target == "bfloat16" and casting == "safe":
        return source in _FITS_BFLOAT16
    source, target = ("float32" if name == "bfloat16" else name for name in (source, target))
    return bool(np.can_cast(source, target, casting))


def arithmetic(name: str) -> str:
    """The type in which sums and products of `name` are formed."""
    return "float32" if name in HALVES else name


def held_type(name: str, precision: str = "full", reduce: str = "add") -> str:
    """The type of an intermediate.

    In a sum of products float16 could overflow, while bfloat16 has float32's range. In the other semirings 16 bits
    are too few: along a chain the values grow, and rounding them hides the differences that decide the result.
    """
    could_overflow = name == "float16" and precision != "fp16"
    return arithmetic(name) if could_overflow or reduce != "add" else name


def is_complex(name: str) -> bool:
    return KIND[name] == "c"


def part_size(name: str) -> int:
    """Bytes in one real number of the type."""
    return ITEMSIZE[name] // (2 if is_complex(name) else 1)


def longest_run(name: str) -> int:
    """The most terms that the CPU adds in one running total. Wider types can afford more, which spares short calls."""
    return LONGEST_RUN * (8 if part_size(name) >= 8 else 1)


def identity(reduce: str, name: str) -> int | float:
    """What reducing no values gives."""
    if reduce in ("add", "mul"):
        return int(reduce == "mul")
    if KIND[name] == "b":
        return int(reduce == "min")
    if KIND[name] in "iu":
        return int(np.iinfo(name).max if reduce == "min" else np.iinfo(name).min)
    return np.inf if reduce == "min" else -np.inf  # Also for "logaddexp".


def scalar_for(value: complex, name: str, role: str) -> Any:
    """`alpha` or `beta` as a Python number that arithmetic of type `name` can use. Integers wrap."""
    kind = KIND[name]
    if kind in "fc" and isinstance(value, int) and abs(value) > sys.float_info.max:
        raise DTypeError(f"{role} is too large for a result of type {name}")
    if isinstance(value, np.generic) and np.can_cast(value.dtype, name):  # A long double keeps its digits.
        return value
    if kind == "c":
        return complex(value)
    if value.imag != 0:
        raise DTypeError(f"{role}={value!r} is complex but the result is {name}; pass a complex dtype")
    real = value.real
    if kind == "f":
        return float(real)
    if real % 1 != 0 or (kind == "b" and real not in (0, 1)):
        raise DTypeError(f"{role}={value!r} does not fit a result of type {name}; pass a wider dtype")
    span = 256 ** ITEMSIZE[name]
    lowest = -span // 2 if kind == "i" else 0
    return (int(real) - lowest) % span + lowest
