"""Two runners timed in turns on the user's own calls. Nothing is run for the timing's sake, and no caller waits."""

import math
import time
from collections.abc import Sequence
from typing import Any

from ..cuda import lifetimes, streams
from ..cuda.device import get_device
from ..cuda.events import Event, seconds_between
from .runners import GpuRunner, Runner

# Whether each timed call takes the new runner. Its first two calls load code and build graphs.
_TURNS = (True, True, False, True, False, True, False, True)


class Trial:
    def __init__(self, old: Runner, new: Runner, is_on_gpu: bool) -> None:
        """If the arrays are not `is_on_gpu`, a call has ended when it returns, and the host's clock times it."""
        self.old, self.new, self._is_given_up = old, new, False
        self.ratio: float | None = None  # in the end, the new runner's least time over the old one's
        self._device = get_device(new.device) if is_on_gpu else None
        self._turns, self._timed = iter(_TURNS), list[tuple[bool, Any]]()

    def run(self, stream: Any, arguments: tuple[Any, ...]) -> Any:
        is_new = next(self._turns, None)
        if is_new is None:  # The GPU has yet to reach the timed calls.
            return self.new.run(*arguments)
        runner = self.new if is_new else self.old
        timing: Any = None
        try:
            if self._device is None:
                start = time.perf_counter()
                result = runner.run(*arguments)
                timing = time.perf_counter() - start
                return result
            assert isinstance(runner, GpuRunner)
            with self._device.current():
                handle = runner.current_stream() if stream is None else streams.handle_of(stream)
                began = Event(handle, self._device)
                result = runner.run(*arguments)
                timing = began, Event(handle, self._device)
            return result
        finally:
            self._note(is_new, timing)

    def give_up(self) -> None:
        self._is_given_up, self.ratio = True, math.inf

    def _note(self, is_new: bool, timing: Any) -> None:
        self._timed.append((is_new, timing))
        if len(self._timed) == len(_TURNS):
            if self._device is None:
                self._judge(self._timed)
            else:
                lifetimes.free(self._device, self._judge_events)

    def _judge_events(self) -> None:
        self._judge([(is_new, events and seconds_between(*events)) for is_new, events in self._timed])

    def _judge(self, timed: Sequence[tuple[bool, float | None]]) -> None:
        new, old = ([s for is_new, s in timed if is_new == side and s is not None] for side in (True, False))
        self.ratio = min(new) / max(min(old), 1e-9) if new and old and not self._is_given_up else math.inf
