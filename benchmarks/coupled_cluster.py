"""One update of the amplitudes by the equations of ebcc and of PySCF: as they are, on our einsum, and as one plan.

    python benchmarks/coupled_cluster.py --waters 2 --methods ebcc.RCCSD,pyscf.RCCSD

It needs both packages, and runs on the CPU, for a chain of water molecules in the cc-pVDZ basis.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any

import harness
from pyscf_ccsd import water_chain

import tensorops

METHODS = "ebcc.RCCSD", "ebcc.UCCSD", "pyscf.RCCSD", "pyscf.GCCSD"
SETTLE_SECONDS = 4


def of_ebcc(method: str, field: Any) -> tuple[Callable[..., Any], dict[str, Any], list[Any]]:
    """Give the function, its arguments, and the modules whose einsum it uses."""
    import ebcc

    solver = getattr(ebcc, f"{method[0]}EBCC")(
        field.to_uhf() if method[0] == "U" else field, ansatz=method[1:], log=ebcc.NullLogger()
    )
    amplitudes, equations = solver.init_amps(), import_module(f"ebcc.codegen.{method}")
    constants = solver._pack_codegen_kwargs()
    return partial(equations.update_amps, **constants), dict(amplitudes), [equations]


def of_pyscf(method: str, field: Any) -> tuple[Callable[..., Any], dict[str, Any], list[Any]]:
    equations = import_module(f"pyscf.cc.{method.lower()}")
    solver = getattr(equations, method)(field.to_ghf() if method[0] == "G" else field)
    integrals = solver.ao2mo()
    _, t1, t2 = solver.init_amps(integrals)
    modules = [own for own in (import_module("pyscf.lib"), equations, equations.imd) if hasattr(own, "einsum")]
    return partial(equations.update_amps, solver, eris=integrals), {"t1": t1, "t2": t2}, modules


def least_seconds(call: Callable[[], Any], for_seconds: float) -> float:
    times, end = [], time.perf_counter() + for_seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(name: str, waters: int, seconds: float) -> str:
    package, method = name.split(".")
    function, amplitudes, modules = (of_ebcc if package == "ebcc" else of_pyscf)(method, water_chain(waters))
    theirs = least_seconds(partial(function, **amplitudes), seconds / 2)
    for module in modules:
        module.einsum = tensorops.einsum
    start = time.perf_counter()
    plan = tensorops.plan(function, **amplitudes, device="cpu")
    planning = time.perf_counter() - start
    planned, swapped = (least_seconds(partial(call, **amplitudes), seconds) for call in (plan, function))
    assert tensorops.verify(function, **amplitudes, device="cpu")
    return (
        f"{name:12} as it is {1e3 * theirs:7.1f} ms, on our einsum {1e3 * swapped:7.1f} ms, "
        f"as a plan {1e3 * planned:7.1f} ms, planned in {planning:.1f} s"
    )


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--waters", type=int, default=2, help="molecules in the chain")
    parser.add_argument("--methods", default=",".join(METHODS), help="ebcc has more, such as ebcc.RCCSDT")
    parser.add_argument(
        "--seconds", type=float, default=SETTLE_SECONDS, help="for which each is called again and again"
    )
    given = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in given.methods.split(","):
            print(pool.submit(measure, name, given.waters, given.seconds).result(), flush=True)


if __name__ == "__main__":
    main()
