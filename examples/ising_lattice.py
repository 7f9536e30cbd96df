"""The partition function of the Ising model on a square lattice, as one network of 352 tensors."""

import functools

import numpy as np

import tensorops as to

rows, columns, coupling = 8, 24, 0.4
bond = np.exp(coupling * np.array([[1.0, -1], [-1, 1]]))
sites = np.arange(rows * columns).reshape(rows, columns)
pairs = [*zip(sites[:-1].flat, sites[1:].flat), *zip(sites[:, :-1].flat, sites[:, 1:].flat)]
# Each spin is a mode, and each bond an operand.
partition = to.contract(*(part for pair in pairs for part in (bond, pair)), [])

# The check carries the weights of one column's 256 states across the lattice.
spins = 1 - 2 * (np.arange(2**rows)[:, None] >> np.arange(rows) & 1)
within = np.exp(coupling * (spins[:, 1:] * spins[:, :-1]).sum(1))
across = functools.reduce(np.kron, [bond] * rows)
np.testing.assert_allclose(partition, (within @ np.linalg.matrix_power(across * within, columns - 1)).sum())
print(f"The free energy of a spin, {-np.log(partition) / sites.size:.6f}, matches NumPy.")
