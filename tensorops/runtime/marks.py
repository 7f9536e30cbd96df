"""NVTX ranges, by which a profiler names each step."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.errors import OptionError
from ..engines.base import Launch
from ..program.launches import LaunchRecord
from ..program.steps import Task

_VARIABLE = "TENSOROPS_NVTX"


def is_marking() -> bool:
    return os.environ.get(_VARIABLE, "0") not in ("", "0")


@dataclass(slots=True, eq=False)
class MarkedLaunch(Launch):
    """A launch inside an NVTX range. It never joins a graph, because a profiler could not see the range there."""

    launch: Launch
    name: str
    annotate: Callable[..., Any]

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        with self.annotate(self.name, domain="tensorops"):
            self.launch.start(addresses, workspace, stream, alpha, beta)


def with_marks(records: Sequence[LaunchRecord], tasks: Sequence[Task]) -> list[LaunchRecord]:
    try:
        import nvtx
    except ImportError:
        raise OptionError(f"{_VARIABLE} is set, which needs the nvtx package; install that, or unset it") from None
    names = [f"{task.candidate.engine}: {task.subscripts:.200}" for task in tasks]
    return [own._replace(launch=MarkedLaunch(own.launch, names[own.task], nvtx.annotate)) for own in records]
