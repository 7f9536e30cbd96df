"""A profile's rows as text."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from ...core.notation import shortened
from ...core.units import format_seconds

_MOST_ROWS = 30
_HEADINGS = "time", "calls", "of floor", "subscripts", "where", "ran on"
_NUMERIC_COLUMNS = 3


def _cells(row: Any) -> tuple[str, ...]:
    # The floor counts on nominal rates of memory, which data in a cache can beat.
    share = f"{min(1, row.floor_seconds / row.seconds):.0%}" if row.floor_seconds and row.seconds else ""
    where = "/".join(PurePath(row.where).parts[-2:])
    ran_on = f"{row.ran_on}: {row.reason}" if row.reason else row.ran_on
    return format_seconds(row.seconds), f"{row.calls:,}", share, shortened(row.subscripts, 40), where, ran_on


def _total(rows: Sequence[Any]) -> str:
    return f"{sum(row.calls for row in rows):,} call(s) in {format_seconds(sum(row.seconds for row in rows))}"


def table(rows: Sequence[Any]) -> str:
    if not rows:
        return "No call reached tensorops. For PyTorch's own einsum, call tensorops.torch.patch() first."
    cells = [_HEADINGS, *map(_cells, rows[:_MOST_ROWS])]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligns = [str.rjust if n < _NUMERIC_COLUMNS else str.ljust for n in range(len(widths))]
    lines = ["  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths)).rstrip() for row in cells]
    if rest := rows[_MOST_ROWS:]:
        lines.append(f"and {len(rest):,} more row(s), with {_total(rest)}")
    ours, handed_back = [row for row in rows if not row.reason], [row for row in rows if row.reason]
    lines.append(f"tensorops ran {_total(ours)}" + f", and handed back {_total(handed_back)}" * bool(handed_back))
    return "\n".join(lines)
