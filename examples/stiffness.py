"""Stiffness matrices of many bilinear quadrilaterals, with the reference element as a constant of the plan."""

import numpy as np

import tensorops as to

cells, corners = 20_000, np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
# At each Gauss point q: the derivative of shape function a along reference axis r.
slopes = corners * (1 + corners[:, ::-1] * (corners / np.sqrt(3))[:, None, ::-1]) / 4
nodes = corners + 0.2 * np.random.default_rng(0).uniform(-1, 1, (cells, 4, 2))

jacobians = to.contract("cax,qar->cqxr", nodes, slopes)
inverses, volumes = np.linalg.inv(jacobians), np.linalg.det(jacobians)
assemble = to.plan("cq,cqrx,cqsx,qar,qbs->cab", volumes, inverses, inverses, slopes, slopes, constants=(3, 4))
stiffness = assemble(volumes, inverses, inverses)

gradients = slopes @ inverses
np.testing.assert_allclose(stiffness, np.einsum("cq,cqax,cqbx->cab", volumes, gradients, gradients), atol=1e-12)
# The field u = x has a unit gradient, so its energy is the cell's area.
np.testing.assert_allclose(np.einsum("ca,cab,cb->c", nodes[..., 0], stiffness, nodes[..., 0]), volumes.sum(1))
print(f"The stiffness of {cells} cells matches NumPy.")
