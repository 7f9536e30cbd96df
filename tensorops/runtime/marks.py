"""NVTX ranges, by which a profiler names each step."""

import os
from collections.abc import Sequence
from typing import Any

from ..core.errors import OptionError
from ..engines.base import Compiled
from ..program.steps import Task

_VARIABLE = "TENSOROPS_NVTX"


def is_marking() -> bool:
    return os.environ.get(_VARIABLE, "0") not in ("", "0")


def marked(code: Compiled, task: Task) -> Compiled:
    """It is launched on its own, since a graph would hide it."""
    try:
        import nvtx
    except ImportError:
        raise OptionError(f"{_VARIABLE} is set, which needs the nvtx package; install that, or unset it") from None
    name = f"{task.candidate.engine}: {task.subscripts:.200}"

    def run(pointers: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        with nvtx.annotate(name, domain="tensorops"):
            code.run(pointers, workspace, stream, alpha, beta)

    return Compiled(run, code.workspace_bytes)
