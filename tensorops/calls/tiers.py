"""A binding of `contract`. It starts on what is at hand, and moves on as the background offers something quicker."""

import math
import os
import threading
import time
import weakref
from functools import partial
from typing import Any

from ..arrays import HOST
from ..builder import ahead, background
from ..builder.ahead import Challenger
from ..builder.fitting import Fitting
from ..builder.placement import home_of
from ..builder.recipes.recipe import Prepared, Recipe
from ..builder.recipes.toolbox import is_compiling
from ..core.errors import LibraryError, OutOfMemoryError
from ..runtime.linking import Executable
from .binding import Binding
from .compiled import NEVER, Arguments, Table
from .trial import Trial

# A plan is asked for once it might have saved this much: on a GPU, and on the CPU, where it is less sure to.
_HOT_SECONDS = {True: 3e-3, False: 0.1}
_FEWEST_CALLS = 3
# Unless that is long, it must also be this share of the time since the first call.
_LEAST_SHARE, _LONG_SECONDS = 2e-3, 0.5
# From here on, the libraries that are slow to load are asked too.
_THOROUGH_SECONDS = 5.0
# A plan that is still to be made is given up once the calls have stopped for this long. Later calls ask again.
_STALE_SECONDS = 1.0
# On the CPU, a plan's own overhead is about this much more than a recipe's.
_LEAST_CPU_SECONDS = 5e-5
# A trial that was closer than this says nothing worth keeping on disk.
_CLEAR_RATIO = 1.1
_reviewing = threading.Lock()


def _forget_reviewer() -> None:
    """The thread that held the lock is not in a forked child."""
    global _reviewing
    _reviewing = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_reviewer)


class TieredBinding(Binding):
    _review_at: int = NEVER  # a count of calls
    _seconds = 0.0  # roughly what a plan might save on one call
    _awaited: Recipe | None = None  # its kernels are being compiled
    _answered: tuple[int, bool] | None = None  # the device and the effort of the latest plan that came
    _job: background.Job | None = None
    _challenger: Challenger | None = None
    _trial: Trial | None = None
    _worth, _calls_when_weighed, _last_seen = 0.0, 0, 0.0

    def __init__(self, fitting: Fitting, scalars: str, recipe: Recipe | None, prepared: Prepared | None) -> None:
        """With no `prepared` recipe, the planner makes what it can for one call."""
        super().__init__(fitting, scalars)
        self._born = time.monotonic()
        if prepared is None:
            self.plan(1)
            if self.fetches_scalars:
                return
            self._seconds = self.runner.executable.program.seconds / 2
        else:
            self.runner, self._seconds = (
                self.runner_of(prepared.executable, fitting.inputs[0].device),
                prepared.spare_seconds,
            )
            self._awaited = recipe if prepared.awaits_kernels else None
        is_on_gpu = self.runner.device != HOST
        may_change = not (fitting.options.deterministic or fitting.options.is_steady)
        if may_change and (is_on_gpu or self._seconds > _LEAST_CPU_SECONDS):
            hot = math.ceil(_HOT_SECONDS[is_on_gpu] / max(self._seconds, 1e-6))
            self._review_at = 2 if self._awaited else max(_FEWEST_CALLS, hot)

    def publish(self, table: Table, call: Arguments) -> None:
        if self._trial is None and self._awaited is None:
            super().publish(table, call)
            self._review_in(self._review_at - self.calls)

    def _review_in(self, calls: int) -> None:
        self._review_at = min(self.calls + calls, NEVER)
        for entry in self.entries:
            entry.limit = entry.calls + calls
        if calls and self._challenger:  # The background has made its offer meanwhile.
            self._review_in(0)

    def executable_for(self, stream: Any) -> Executable:
        if self._awaited and not self.runner.is_capturing(stream) and (challenger := self._with_kernels()):
            self.runner = self.runner_of(challenger.executable, challenger.device)
        return self.runner.executable

    def _launch(self, stream: Any, arguments: tuple[Any, ...]) -> Any:
        if self.calls < self._review_at or self.runner.is_capturing(stream):
            return self.runner.run(*arguments)
        if not _reviewing.locked():  # Only `with` is sure to release a lock after an interrupt.
            with _reviewing:
                self._review()
        if (trial := self._trial) is None:
            return self.runner.run(*arguments)
        try:
            return trial.run(stream, arguments)
        except (OutOfMemoryError, LibraryError) as error:
            # Host arrays that nobody sent to a GPU must not fail there.
            if isinstance(error, LibraryError) and trial.old.device == trial.new.device:
                raise
            trial.give_up()
            return self.runner.run(*arguments)

    def _shrink(self, stream: Any, calls: int = 1) -> bool:
        self._trial = self._challenger = self._awaited = None
        self._review_at = NEVER  # What the background would offer takes no account of the shortage.
        return super()._shrink(stream, calls)

    def _review(self) -> None:
        if self._awaited:
            self._challenger = self._with_kernels()
        if self._trial:
            if self._trial.ratio is not None:
                self._conclude(self._trial, self._trial.ratio)
        elif self._challenger:
            self._take_up(self._challenger)
        elif self._job and not self._job.is_done:
            self._review_in(self.calls)  # The job calls for a review as soon as it has something.
        elif not self._awaited:
            self._ask_if_hot()

    def _with_kernels(self) -> Challenger | None:
        """The same recipe on our own kernels, once they are there."""
        if (recipe := self._awaited) is None or is_compiling():
            return None
        prepared = recipe.bind(
            [array.layout for array in self.fitting.arrays], self.runner.executable.program.results[0]
        )
        if prepared is None or not prepared.awaits_kernels or not is_compiling():
            self._awaited = None
        return Challenger(prepared.executable, self.runner.device) if prepared and not prepared.awaits_kernels else None

    def _take_up(self, challenger: Challenger) -> None:
        self.withdraw()
        runner = self.runner_of(challenger.executable, challenger.device)
        is_on_gpu = runner.device != HOST and home_of(self.fitting.arrays) != HOST
        self._trial = Trial(self.runner, runner, is_on_gpu)
        if challenger.has_won:
            self._conclude(self._trial, 0.0, is_news=False)

    def _conclude(self, trial: Trial, ratio: float, is_news: bool = True) -> None:
        verdict = self._challenger and self._challenger.verdict
        if verdict and is_news and math.isfinite(ratio) and not 1 / _CLEAR_RATIO < ratio < _CLEAR_RATIO:
            background.submit(lambda ask: verdict.write(ratio < 1))
        if ratio < 1:
            self.runner = trial.new
        self.withdraw()
        self._trial = self._challenger = None
        self._review_in(1)

    def _ask_if_hot(self) -> None:
        calls, is_on_gpu = self.calls, self.runner.device != HOST
        spent = calls * self._seconds
        self._review_in(calls)
        is_hot = spent >= _HOT_SECONDS[is_on_gpu] and calls >= _FEWEST_CALLS
        if not is_hot or spent < min(_LONG_SECONDS, _LEAST_SHARE * (time.monotonic() - self._born)):
            return
        wanted = self.runner.device if is_on_gpu else self.fitting.device(calls), spent >= _THOROUGH_SECONDS
        if wanted != self._answered:
            self._last_seen, me = time.monotonic(), weakref.ref(self)
            self._job = background.submit(partial(_specialise, me, *wanted), partial(_weigh, me))

    def offer(self, challenger: Challenger | None, wanted: tuple[int, bool]) -> None:
        """The background's thread calls this."""
        self._challenger, self._answered = challenger, wanted
        self._review_in(0)

    def worth(self) -> float:
        """What a plan might have saved of late."""
        calls, self._calls_when_weighed = self.calls - self._calls_when_weighed, self.calls
        self._worth = 0.7 * self._worth + calls * self._seconds
        self._last_seen = time.monotonic() if calls else self._last_seen
        if not self.is_retired and time.monotonic() - self._last_seen < _STALE_SECONDS:
            return self._worth
        self._review_in(1)
        return -1.0


def _weigh(reference: "weakref.ref[TieredBinding]") -> float:
    binding = reference()
    return binding.worth() if binding else -1.0


def _specialise(reference: "weakref.ref[TieredBinding]", device: int, is_thorough: bool, ask: background.Ask) -> None:
    if binding := reference():
        challenger = ahead.challenger(binding.fitting, binding.runner.executable, device, is_thorough, ask)
        binding.offer(challenger, (device, is_thorough))
