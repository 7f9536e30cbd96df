"""Byte counts and times, as people write and read them."""

import operator
import re
import sys

from .errors import OptionError

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d{0,30})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def parse_bytes(size: int | float | str, option: str) -> int:
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            return min(int(float(number) * (1024 if binary else 1000) ** power), sys.maxsize)
    elif isinstance(size, float):
        if 0 <= size < 2**63:
            return int(size)
    elif hasattr(size, "__index__") and not isinstance(size, bool) and size >= 0:
        return min(operator.index(size), sys.maxsize)
    raise OptionError(f"{option} must be a number of bytes, such as 2**30 or '1GiB', not {size!r}")


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def format_seconds(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.1f} {unit}"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
