"""The progress bar of a long call."""

import threading
from functools import cache
from typing import Any


@cache
def _bar_type() -> Any:
    from tqdm import tqdm

    # tqdm's monitor is a thread, and it warns where none can be started. Our bars are updated often enough without.
    bar_type: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    # tqdm's own lock is multiprocessing's, and making it fixes the program's start method.
    bar_type.set_lock(threading.RLock())
    return bar_type


def progress_bar(doing: str, unit: str, total: int | None) -> Any:
    """A tqdm bar that shows only on a terminal, only after half a second, and never for work in the background."""
    is_hidden = threading.current_thread().name.startswith("tensorops") or None
    return _bar_type()(desc=doing, unit=f" {unit}", total=total, disable=is_hidden, leave=False, delay=0.5)
