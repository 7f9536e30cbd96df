"""The command line: `tensorops`, or `python -m tensorops`."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence

from ..core.errors import TensorOpsError
from . import commands, profiling
from .cases import cases_of
from .info import info

_COMMANDS = {
    "explain": "show the plan: its steps, engines and estimates",
    "verify": "compare the result with numpy.einsum's",
    "bench": "time tensorops beside the other libraries that are installed",
    "tune": "time the candidates, and remember the quickest",
}
_EXAMPLES = """examples:
  tensorops profile train.py --epochs 1
  tensorops explain "ik,kj->ij" --shapes 512x64 64x512
  tensorops bench "nij,njk->nik" --sizes n=100000 i=3 j=3 k=3 --plot speed.png
  tensorops verify "ij->ji" matrix.npy
  tensorops verify "b (h p) -> (b h) p" --shapes 8x6 --sizes p=2
  tensorops tune --cases cases.json --only ladder"""


def _parser() -> argparse.ArgumentParser:
    shown = {"epilog": _EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("tensorops", description="A fast einsum for GPUs and the CPU.", **shown)  # type: ignore[arg-type]
    subparsers = parser.add_subparsers(dest="command", required=True)
    subparsers.add_parser("info", help="show the GPUs and libraries found, and what is missing")
    purpose = "run a program with PyTorch patched, and show what its contractions cost"
    add = subparsers.add_parser("profile", help=purpose, description=purpose).add_argument
    add("--json", action="store_true", help="print a list with an object for each row")
    add("script", metavar="script.py")
    add("arguments", nargs=argparse.REMAINDER, help="for the program")
    for name, purpose in _COMMANDS.items():
        add = subparsers.add_parser(name, help=purpose, description=purpose).add_argument
        add("subscripts", nargs="?", help='in quotes, such as "ik,kj->ij"')
        add("files", nargs="*", metavar="FILE.npy", help="the operands")
        add("--shapes", nargs="+", metavar="2x3", help="of each operand; () for a scalar")
        add(
            "--sizes",
            nargs="+",
            metavar="i=2",
            help="the extent of each mode; beside shapes or files, of those in groups",
        )
        add(
            "--cases",
            metavar="FILE.json",
            help="a list of objects with expr and shapes, and perhaps name, dtype, path and sizes",
        )
        add(
            "--only",
            default="",
            metavar="TEXT",
            help="take the case of this name, or else those whose name contains this",
        )
        add("--dtype", help="of the operands; float32 unless a file says otherwise")
        for option in ("device", "engine", "optimize", "precision", "memory-limit"):
            add(f"--{option}", help="as in contract")
        add("--json", action="store_true", help="print a list with an object for each case")
        if name in ("explain", "bench"):
            add("--plot", metavar="FILE.png", help="draw the plan" if name == "explain" else "draw the times")
        if name == "tune":
            add("--save", metavar="FILE.json", help="write the plan, for load_plan")
    return parser


def escape_unprintable() -> None:
    """Make `print` escape what the locale cannot encode, since names, modes and paths may hold any letter."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if a result is wrong, and 2 if the input is bad or a case cannot be run."""
    escape_unprintable()
    parser = _parser()
    # Files that follow an option are unknown arguments to argparse, so they are collected here.
    given, rest = parser.parse_known_args(arguments)
    if rest and (given.command in ("info", "profile") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if given.command == "info":
        print("\n".join(info()))
        return 0
    if given.command == "profile":
        if not os.path.isfile(given.script):
            parser.error(f"{given.script} is not a file")
        profiling.run(given.script, given.arguments, given.json)
        return 0
    given.files += rest
    try:
        reports = commands.run(given, cases_of(given))
        if given.json:
            print(json.dumps(reports, indent=1), flush=True)
    except BrokenPipeError:
        # The reader has closed the pipe. Point stdout elsewhere, or Python would fail to flush it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except (TensorOpsError, OSError) as error:
        print(f"tensorops: {error}", file=sys.stderr)
        return 2
    return 2 if any("refused" in report for report in reports) else int(not all(r.get("ok", True) for r in reports))
