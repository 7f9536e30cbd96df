"""The progress bar of a long call."""

from functools import cache
from typing import Any


@cache
def _bar_type() -> Any:
    from tqdm import tqdm

    # tqdm's monitor is a thread, and it warns where none can be started. Our bars are updated often enough without.
    return type("Bar", (tqdm,), {"monitor_interval": 0})


def progress_bar(doing: str, unit: str, total: int) -> Any:
    """A tqdm bar that shows only on a terminal, and only after half a second."""
    return _bar_type()(desc=doing, unit=f" {unit}", total=total, disable=None, leave=False, delay=0.5)
