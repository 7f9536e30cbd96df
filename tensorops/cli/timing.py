"""The clock of `tensorops bench` and of every script in benchmarks/."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..cuda.device import driver, get_gpu

Call = Callable[[], Any]
_ROUND_SECONDS = 0.02


def _synchronize(device: str) -> None:
    if device != "cpu":
        with get_gpu(device).current():
            driver().cuCtxSynchronize()


def timed(call: Call, device: str = "cpu", count: int = 1) -> tuple[float, Any]:
    """The seconds that a call takes in a round of `count` back to back, and the last result.

    The device is idle when the round starts, and has finished all its work when the round ends.
    """
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    if hasattr(result, "block_until_ready"):  # JAX returns before it has even queued the work.
        result.block_until_ready()
    _synchronize(device)
    return (time.perf_counter() - start) / count, result


def seconds(call: Call, device: str = "cpu", count: int = 1) -> float:
    """The time alone, of one round of `timed`."""
    return timed(call, device, count)[0]


def by_turns(calls: Mapping[str, Call], device: str = "cpu", rounds: int = 3) -> dict[str, float]:
    """Each call's median time once it is warm. The calls take turns, so that a busy host slows them all alike."""
    counts = {}
    for name, call in calls.items():
        seconds(call, device)  # The first call may plan and compile.
        counts[name] = math.ceil(_ROUND_SECONDS / seconds(call, device, 2))
    times = [[seconds(call, device, counts[name]) for name, call in calls.items()] for _ in range(rounds)]
    return dict(zip(calls, map(statistics.median, zip(*times))))


def steady_seconds(call: Call, device: str = "cpu") -> float:
    """`by_turns` for one call."""
    return by_turns({"": call}, device)[""]
