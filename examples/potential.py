"""Train a small equivariant potential on energies and forces. Every step has other atoms, and so other neighbours.

The convolution is one contraction with indices. It is checked against e3nn's, and a whole step is timed with each.

    python examples/potential.py [--device cuda --atoms 2500 --channels 128 --steps 20]
"""

import argparse
import statistics
import time

import torch
from e3nn import o3

import tensorops as to

CUTOFF, BASIS, NEIGHBOURS = 2.3, 8, 40
FEATURES, HARMONICS = o3.Irreps.spherical_harmonics(1), o3.Irreps.spherical_harmonics(3)
# The degrees of a feature, a harmonic and their product.
PATHS = [(a, b, c) for a in FEATURES.ls for b in HARMONICS.ls for c in range(abs(a - b), min(a + b, 3) + 1, 2)]
WIDTHS = [2 * c + 1 for *_, c in PATHS]


class Convolution(torch.nn.Module):
    """The coupling coefficients are a sparse tensor: its values, and an index for each of their coordinates."""

    def __init__(self, channels):
        super().__init__()
        coordinates, values = [], []
        for path, (a, b, c) in enumerate(PATHS):
            coupling = o3.wigner_3j(a, b, c) * (2 * c + 1) ** 0.5
            for i, j, k in (coupling.abs() > 1e-6).nonzero().tolist():
                coordinates.append((a * a + i, b * b + j, path, sum(WIDTHS[:path]) + k))
                values.append(coupling[i, j, k].item())
        self.values = torch.tensor(values)
        sizes = FEATURES.dim, HARMONICS.dim, len(PATHS), sum(WIDTHS)
        self.indices = {
            name: to.Index(own, size) for name, own, size in zip("ijwk", torch.tensor(coordinates).T, sizes)
        }

    def edges(self, sender, receiver, atoms):
        return {"s": to.Index(sender, atoms), "t": to.Index(receiver, atoms)}

    def forward(self, x, harmonics, radial, edges):
        subscripts = "p, s[e] i[p] u, e j[p], e w[p] u -> t[e] k[p] u"
        return to.contract(subscripts, self.values, x, harmonics, radial, indices=self.indices | edges)


class E3nnConvolution(torch.nn.Module):
    """The same, as e3nn's users write it. e3nn keeps each channel's components together."""

    def __init__(self, channels):
        super().__init__()
        features, messages = [(channels, ir) for _, ir in FEATURES], [(channels, (c, (-1) ** c)) for *_, c in PATHS]
        instructions = [(a, b, path, "uvu", True) for path, (a, b, _) in enumerate(PATHS)]
        self.product = o3.TensorProduct(features, HARMONICS, messages, instructions, shared_weights=False)

    def edges(self, sender, receiver, atoms):
        return sender, receiver

    def forward(self, x, harmonics, radial, edges):
        (atoms, _, channels), (sender, receiver) = x.shape, edges
        flat = torch.cat([part.mT.flatten(1) for part in x.split([1, 3], 1)], 1)
        messages = self.product(flat[sender], harmonics, radial.flatten(1))
        sums = messages.new_zeros(atoms, messages.shape[1]).index_add(0, receiver, messages)
        return torch.cat(
            [part.view(atoms, channels, -1).mT for part in sums.split([channels * n for n in WIDTHS], 1)], 1
        )


class Layer(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.radial = torch.nn.Sequential(
            torch.nn.Linear(BASIS, 32, bias=False),
            torch.nn.SiLU(),
            torch.nn.Linear(32, len(PATHS) * channels, bias=False),
        )
        self.scalars = torch.nn.Linear(len(PATHS) * channels, channels)
        self.vectors = torch.nn.Linear(WIDTHS.count(3) * channels, channels, bias=False)

    def forward(self, x, harmonics, basis, edges, convolution):
        radial = self.radial(basis).view(len(basis), len(PATHS), -1)
        parts = (convolution(x, harmonics, radial, edges) / NEIGHBOURS**0.5).split(WIDTHS, 1)
        invariants = [part[:, 0] if part.shape[1] == 1 else part.square().sum(1) for part in parts]
        scalars = torch.nn.functional.silu(self.scalars(torch.cat(invariants, 1)))
        vectors = self.vectors(torch.cat([part for part in parts if part.shape[1] == 3], 2))
        return x + torch.cat([scalars[:, None], vectors], 1)


class Potential(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.start = torch.nn.Parameter(torch.randn(channels))
        self.layers = torch.nn.ModuleList(Layer(channels) for _ in range(2))
        self.readout = torch.nn.Linear(channels, 1)

    def forward(self, positions, sender, receiver, convolution):
        vectors = positions[receiver] - positions[sender]
        lengths, edges = vectors.norm(dim=1, keepdim=True), convolution.edges(sender, receiver, len(positions))
        basis = torch.sin(torch.arange(1, BASIS + 1) * torch.pi * lengths / CUTOFF) * (1 - lengths / CUTOFF)
        harmonics = o3.spherical_harmonics(HARMONICS, vectors, normalize=True, normalization="component")
        x = torch.nn.functional.pad(self.start.expand(len(positions), 1, -1), (0, 0, 0, 3))
        for layer in self.layers:
            x = layer(x, harmonics, basis, edges, convolution)
        return self.readout(x[:, 0]).sum()


def with_forces(energy_of, positions, create_graph):
    positions = positions.detach().requires_grad_()
    energy = energy_of(positions)
    return energy, -torch.autograd.grad(energy, positions, create_graph=create_graph)[0]


def sample(atoms):
    """A shaken cubic lattice, its neighbour list, and the energy and forces of a soft repulsion."""
    line = torch.arange(round(atoms ** (1 / 3) + 0.49), dtype=torch.float32)
    positions = torch.cartesian_prod(line, line, line)[:atoms] + 0.1 * torch.randn(atoms, 3)
    sender, receiver = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False).nonzero().T

    def repulsion(positions):
        return (1 - (positions[receiver] - positions[sender]).norm(dim=1) / CUTOFF).pow(3).sum() / 2

    return positions, sender, receiver, *(own.detach() for own in with_forces(repulsion, positions, False))


def train(convolution, channels, samples):
    """Give each step's loss, and the median time of a step."""
    torch.manual_seed(1)
    model, losses, seconds = Potential(channels), [], []
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05 / channels)
    for positions, sender, receiver, energy, forces in samples:
        start = time.perf_counter()
        found = with_forces(lambda own: model(own, sender, receiver, convolution), positions, True)  # noqa: B023
        loss = ((found[0] - energy) / len(positions)).square() + 10 * (found[1] - forces).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return torch.tensor(losses), statistics.median(seconds)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--device", default="cpu")
for option, default in (("--atoms", 27), ("--channels", 8), ("--steps", 12)):
    parser.add_argument(option, type=int, default=default)
given = parser.parse_args()
torch.set_default_device(given.device)
torch.manual_seed(0)
samples = [sample(given.atoms) for _ in range(given.steps)]
ours, our_seconds = train(Convolution(given.channels), given.channels, samples)
theirs, their_seconds = train(E3nnConvolution(given.channels), given.channels, samples)
# Rounding errors grow from step to step, so only the first ones are compared.
torch.testing.assert_close(ours[:4], theirs[:4], rtol=1e-3, atol=0)
assert ours[-1] < ours[0]
counts = [len(sender) for _, sender, *_ in samples]
print(f"{min(counts)} to {max(counts)} edges; the loss falls from {ours[0]:.3f} to {ours[-1]:.3f}, and matches e3nn")
print(f"a step takes {1e3 * our_seconds:.1f} ms with tensorops and {1e3 * their_seconds:.1f} ms with e3nn")
