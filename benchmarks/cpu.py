"""`contract` on the CPU against the better of numpy.einsum(optimize=True) and opt_einsum, on cases scaled down.

    python benchmarks/cpu.py benchmarks/cases/layouts.json ...

Every library returns a result in C order.
"""

from functools import partial
from pathlib import Path

import harness
import numpy as np
import opt_einsum

import tensorops as to
from tensorops.cli.cases import Case, read_cases
from tensorops.cli.timing import by_turns


def speed_up(case: Case) -> float:
    subscripts, operands = case.subscripts, case.operands()
    calls = {
        "ours": lambda: to.contract(subscripts, *operands, device="cpu"),
        "numpy": lambda: np.asarray(np.einsum(subscripts, *operands, optimize=True), order="C"),
        "opt_einsum": lambda: np.asarray(opt_einsum.contract(subscripts, *operands), order="C"),
    }
    assert to.verify(subscripts, *operands, device="cpu").ok, case.name
    ours, *theirs = by_turns(calls).values()
    return min(theirs) / ours


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("suites", nargs="+", type=Path, metavar="CASES.json")
    parser.add_argument("--elements", type=float, default=4e6, help="in each case's largest tensor")
    given = parser.parse_args()
    for file in given.suites:
        # NumPy has no arithmetic of its own for bfloat16.
        cases = [case for case in read_cases(file) if case.tensors[0].dtype.name != "bfloat16"]
        print(f"{file.stem}: {harness.summary([speed_up(harness.shrunk(case, given.elements)) for case in cases])}")
    a = np.ones((4, 4))
    tiny = {library.__name__: partial(library.contract, "ik,kj->ij", a, a) for library in (to, opt_einsum)}
    for name, time in by_turns(tiny, rounds=7).items():
        print(f"a tiny call of {name}.contract: {1e6 * time:.1f} us")


if __name__ == "__main__":
    main()
