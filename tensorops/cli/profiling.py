"""`tensorops profile`: run a program unchanged, and show its profile."""

import json
import runpy
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from ..api.profile import Report, profile

_KEYS = "subscripts", "where", "calls", "seconds", "ran_on", "reason"


def _shown(report: Report, as_json: bool) -> str:
    return (
        json.dumps([{key: getattr(row, key) for key in _KEYS} for row in report.rows], indent=1)
        if as_json
        else str(report)
    )


def run(script: str, arguments: Sequence[str], as_json: bool) -> None:
    """The profile is printed however the program ends. Its error or its exit status then goes on to the caller."""
    if find_spec("torch"):
        from ..api.torch.patching import patch

        patch()
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    with profile() as report:
        try:
            # What the program prints must not spoil the JSON.
            with redirect_stdout(sys.stderr) if as_json else nullcontext():
                runpy.run_path(script, run_name="__main__")
        finally:
            print(_shown(report, as_json), flush=True)
