"""What the scripts here share besides the clock and the peers, which are those of `tensorops bench`."""

import argparse
import json
import math
import os
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tensorops.cli import escape_unprintable
from tensorops.cli.cases import Case, make_case, read_cases
from tensorops.cuda.device import get_gpu

_SMALL_ELEMENTS = 2000


def new_parser(description: str | None) -> argparse.ArgumentParser:
    escape_unprintable()
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that the script works")
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="append a JSON row for each measurement")


def suite_parser(description: str | None) -> argparse.ArgumentParser:
    """For a script that measures files of cases; `suites` reads what it parses."""
    parser = new_parser(description)
    parser.add_argument("suites", nargs="+", type=Path, metavar="CASES.json")
    parser.add_argument("--only", default="", help="take the case of this name, or else those whose name contains this")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every n-th case")
    parser.add_argument("--moved", action="store_true", help="move each extent by up to a fifth, always the same way")
    add_run_options(parser)
    return parser


def suites(given: argparse.Namespace) -> dict[str, list[Case]]:
    found = {file.stem: read_cases(file, only=given.only)[:: given.every] for file in given.suites}
    found = {name: [moved(case) if given.moved else case for case in cases] for name, cases in found.items()}
    return {name: [shrunk(c, _SMALL_ELEMENTS) if given.small else c for c in cases] for name, cases in found.items()}


def moved(case: Case) -> Case:
    """Shapes that nobody has tuned for, and that are seldom round."""
    rng = random.Random(case.name)
    extents = {mode: round(extent * rng.uniform(0.8, 1.2)) for mode, extent in case.extents.items()}
    return _reshaped(case, [[extents[mode] for mode in tensor.modes] for tensor in case.tensors])


def shrunk(case: Case, elements: float) -> Case:
    """The case with all extents cut by one factor, until its largest tensor has about so many elements."""
    extents, terms = case.extents, [*(tensor.modes for tensor in case.tensors), case.output]
    factor = min([1, *((elements / math.prod(extents[m] for m in term)) ** (1 / len(term)) for term in terms if term)])
    return _reshaped(case, [[max(min(n, 2), round(n * factor)) for n in tensor.shape] for tensor in case.tensors])


def _reshaped(case: Case, shapes: list[list[int]]) -> Case:
    return make_case(case.name, case.subscripts, shapes, case.tensors[0].dtype, case.path)._replace(field=case.field)


def device_name(device: str) -> str:
    return "the CPU" if device == "cpu" else get_gpu(device).target.name


def append_row(file: Path, row: dict[str, Any]) -> None:
    with file.open("a") as out:
        print(json.dumps(row), file=out)


def summary(ratios: Sequence[float]) -> str:
    return f"geomean {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"


@contextmanager
def empty_disk_caches() -> Iterator[None]:
    """Point this process and its children at empty caches: ours, and those of torch.compile."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for library in ("TENSOROPS", "TORCHINDUCTOR", "TRITON"):
            os.environ[f"{library}_CACHE_DIR"] = f"{folder}/{library.lower()}"
        yield
