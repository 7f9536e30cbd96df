"""Public programs on one CPU thread, as they are and with tensorops swapped in.

    python benchmarks/real_clients.py [--only quimb,e3nn] [--runs 3]

A time is the least processor time of the runs, first calls included. Each run has a new process and an empty cache.
It needs pennylane, cirq-core, pyscf, ebcc, scikit-fem, tensorly, quimb and e3nn. PennyLane pins an old autoray, so
install it with --no-deps, and add rustworkx, autograd, appdirs, cachetools, requests, tomlkit, diastatic-malt and gast.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import harness
import numpy as np
from programs import clients

import tensorops

ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")}


class Swap:
    """Both runs call through the same wrapper. Only the timed part gets ours, so the set-up warms no cache."""

    def __init__(self, is_ours: bool) -> None:
        self.is_ours, self.is_timed = is_ours, False

    def __call__(self, module: Any, *names: str) -> None:
        for name in names:
            setattr(module, name, self._either(getattr(module, name), getattr(tensorops, name)))

    def _either(self, stock: Any, ours: Any) -> Any:
        def either(*arguments: Any, **options: Any) -> Any:
            return (ours if self.is_ours and self.is_timed else stock)(*arguments, **options)

        return either


def run_here(name: str, who: str) -> None:
    swap = Swap(who == "tensorops")
    program = getattr(clients, name)(swap)
    swap.is_timed, start = True, time.process_time()
    answer = program()
    print(json.dumps([time.process_time() - start, np.ravel(np.real(answer)).tolist()]))


def run_apart(name: str, who: str) -> tuple[float, list[float]]:
    with harness.empty_disk_caches():
        command = [sys.executable, __file__, "--child", name, who]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ONE_THREAD)
    if done.returncode:
        sys.exit(f"{name} failed on {who}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--only", default="", help="names, with commas between")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="append a JSON row for each program")
    parser.add_argument("--child", nargs=2, help="run one program for one contestant")
    given, ratios, is_right = parser.parse_args(), [], True
    if given.child:
        run_here(*given.child)
        return 0
    for program, tolerance in clients.PROGRAMS.items():
        if given.only and (program.__name__ not in given.only.split(",")):
            continue
        name = program.__name__
        runs = [(run_apart(name, "stock"), run_apart(name, "tensorops")) for _ in range(given.runs)]
        (theirs, expected), (ours, answer) = map(min, zip(*runs))
        error = np.linalg.norm(np.subtract(answer, expected)) / np.linalg.norm(expected)
        is_right &= bool(error <= tolerance)
        ratios.append(theirs / ours)
        harness.append_row(given.out, {"name": name, "stock": theirs, "tensorops": ours, "error": error})
        print(f"{name:10} {theirs:6.2f} s, with us {ours:6.2f} s: {ratios[-1]:5.2f}x; error {error:.0e}", flush=True)
    print(harness.summary(ratios))
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
