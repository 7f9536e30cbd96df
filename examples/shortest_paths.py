"""Other semirings on the same networks: shortest paths, and the likeliest state and partition function of a chain."""

import itertools

import numpy as np

import tensorops as to

rng = np.random.default_rng(0)

# With min for the sum and + for the product, squaring a table of distances doubles the length of the routes tried.
towns = 200
roads = np.where(rng.random((towns, towns)) < 0.03, rng.random((towns, towns)), np.inf)
np.fill_diagonal(roads, 0)
distances = roads
for _ in range(towns.bit_length()):
    distances = to.contract("ik,kj->ij", distances, distances, semiring="min-plus")

expected = roads.copy()
for via in range(towns):
    expected = np.minimum(expected, expected[:, via, None] + expected[via])
np.testing.assert_allclose(distances, expected)

# A ring of six spins. Each table scores one pair of neighbours.
ring, scores = "ab,bc,cd,de,ef,fa->", 300 * rng.standard_normal((6, 3, 3))
best = to.contract(ring, *scores, semiring="max-plus")
log_partition = to.contract(ring, *scores, semiring="log-sum-exp")  # exp(score) itself would overflow.

totals = [scores[range(6), state, np.roll(state, -1)].sum() for state in itertools.product(range(3), repeat=6)]
np.testing.assert_allclose([best, log_partition], [max(totals), np.logaddexp.reduce(totals)])
print(f"Longest shortest path {distances[np.isfinite(distances)].max():.2f}, best score {best:.1f}: matches NumPy.")
