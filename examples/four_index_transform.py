"""Two-electron integrals from atomic to molecular orbitals: four steps of N^5 in place of one of N^8."""

import numpy as np

import tensorops as to

orbitals, rng = 40, np.random.default_rng(0)
factors = rng.standard_normal((100, orbitals, orbitals))
factors += factors.transpose(0, 2, 1)
integrals = to.contract("Lpq,Lrs->pqrs", factors, factors)
coefficients, _ = np.linalg.qr(rng.standard_normal((orbitals, orbitals)))

operands = integrals, *[coefficients] * 4
transform = to.plan("pqrs,pi,qj,rk,sl->ijkl", *operands)
print(transform.explain())

rotated = coefficients.T @ factors @ coefficients
np.testing.assert_allclose(transform(*operands), np.tensordot(rotated, rotated, (0, 0)), atol=1e-9)
print("The result matches NumPy.")
