"""Ways to hurry a binding through its tiers."""

import time

from tensorops.builder import background
from tensorops.calls import cache, new_extents, tiers


def settle(seconds=240):
    """Wait until the background has nothing left to do."""
    deadline = time.monotonic() + seconds
    while background.is_busy():
        assert time.monotonic() < deadline, "the background is stuck"
        time.sleep(0.01)


def tiered_bindings():
    return [binding for binding in list(cache.bindings._held.values()) if isinstance(binding, tiers.TieredBinding)]


def is_planned(binding):
    return bool(binding.runner.executable.program.tasks)


def hurry(patch=setattr):
    """Every binding is hot from its third call on."""
    patch(tiers, "_HOT_SECONDS", {True: 0, False: 0})
    patch(tiers, "_LEAST_SHARE", 0)
    patch(tiers, "_STALE_SECONDS", 1e9)
    patch(new_extents, "_MOST_REPEATS", 1)
    patch(tiers, "_LEAST_CPU_SECONDS", -1)
