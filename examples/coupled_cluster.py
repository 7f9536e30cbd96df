"""The CCSD energy of water, with PySCF's own amplitude equations run as one plan. Only their einsum is swapped."""

import time
from functools import partial

import pyscf
from pyscf.cc import rccsd

import tensorops as to

molecule = pyscf.M(atom="O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587", basis="cc-pvdz", verbose=0)
solver = rccsd.RCCSD(molecule.RHF().run())
integrals = solver.ao2mo()
_, t1, t2 = solver.init_amps(integrals)

start = time.perf_counter()
expected = solver.kernel(t1, t2, integrals)[0]
print(f"PySCF: {expected:.9f} hartree in {time.perf_counter() - start:.2f} s")

# The integrals are no arguments of the plan, so it captures them, and works on them once.
pyscf.lib.einsum = to.einsum
start = time.perf_counter()
update = to.plan(partial(rccsd.update_amps, solver, eris=integrals), t1, t2)
print(f"{update} took {time.perf_counter() - start:.2f} s to plan")

solver.update_amps = lambda t1, t2, eris: update(t1, t2)
start = time.perf_counter()
energy = solver.kernel(t1, t2, integrals)[0]
print(f"the plan: {energy:.9f} hartree in {time.perf_counter() - start:.2f} s")

assert solver.converged and abs(energy - expected) < 1e-9
print("matches NumPy")
