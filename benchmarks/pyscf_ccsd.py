"""PySCF's coupled-cluster iterations on its own einsum and on ours, each in a new process. It needs PySCF.

    python benchmarks/pyscf_ccsd.py --waters 3

Only `pyscf.lib.einsum` is swapped. The time is that of all iterations, with our first calls and all planning.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import harness

_WATER = ("O", 0.0, 0.0), ("H", 0.757, 0.587), ("H", -0.757, 0.587)
_SPACING_ANGSTROM = 3.0


def water_chain(waters: int) -> Any:
    """The converged mean field."""
    from pyscf import gto, scf

    atoms = [(name, (_SPACING_ANGSTROM * n, y, z)) for n in range(waters) for name, y, z in _WATER]
    return scf.RHF(gto.M(atom=atoms, basis="cc-pvdz", verbose=0)).run()


def solve(who: str, method: str, waters: int) -> tuple[float, float]:
    """Gives the seconds and the correlation energy."""
    from pyscf import lib

    if who == "tensorops":
        import tensorops

        lib.einsum = tensorops.einsum
    from pyscf.cc import ccsd, rccsd, uccsd  # Only now, since some modules bind einsum as they load.

    field = water_chain(waters)
    if method == "UCCSD":
        solver = uccsd.UCCSD(field.to_uhf())
    else:
        solver = (ccsd.CCSD if method == "CCSD" else rccsd.RCCSD)(field)
    integrals, start = solver.ao2mo(), time.perf_counter()
    solver.kernel(eris=integrals)
    return time.perf_counter() - start, solver.e_corr


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--waters", type=int, default=3, help="molecules in the chain")
    parser.add_argument("--methods", default="CCSD,RCCSD,UCCSD")
    given = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for method in given.methods.split(","):
            theirs, expected = pool.submit(solve, "pyscf", method, given.waters).result()
            ours, energy = pool.submit(solve, "tensorops", method, given.waters).result()
            assert abs(energy - expected) < 1e-8, (energy, expected)
            print(f"{method}: {theirs:.2f} s on PySCF's einsum, {ours:.2f} s on ours, {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
