"""Public programs for real_clients.py. Each sets itself up, and gives the function that is timed.

`swap(module, name)` puts our function of that name in the module's, if this is our run.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Timed = Callable[[], Any]
_WATER = ("O", 0, 0), ("H", 0.757, 0.587), ("H", -0.757, 0.587)


class Swap(Protocol):
    is_ours: bool

    def __call__(self, module: Any, *names: str) -> None: ...


def _waters(count: int) -> Any:
    from pyscf import gto, scf

    atoms = [(atom, (3.0 * n, y, z)) for n in range(count) for atom, y, z in _WATER]
    return scf.RHF(gto.M(atom=atoms, basis="cc-pvdz", verbose=0)).run(conv_tol=1e-11)


def pennylane(swap: Swap) -> Timed:
    swap(np, "einsum", "tensordot")
    import pennylane as qml

    @qml.qnode(qml.device("default.qubit", wires=18))
    def circuit(layers: np.ndarray) -> Any:
        for angles in layers:
            for wire in range(18):
                qml.Rot(*angles[wire], wire)
            for wire in range(17):
                qml.IsingXY(angles[wire, 0], [wire, wire + 1])
        return qml.expval(qml.Z(0) @ qml.Z(1))

    return lambda: [circuit(layers) for layers in np.random.default_rng(0).random((4, 3, 18, 3))]


def cirq(swap: Swap) -> Timed:
    swap(np, "einsum")
    import cirq

    qubits = cirq.LineQubit.range(18)
    gates = {
        cirq.rx(0.3): 1,
        cirq.ry(0.7): 1,
        cirq.PhasedXZGate(x_exponent=0.2, z_exponent=0.4, axis_phase_exponent=0): 1,
    }
    circuit = cirq.testing.random_circuit(qubits, 60, 0.9, gates | {cirq.XX**0.3: 2}, random_state=0)
    return lambda: abs(cirq.Simulator().simulate(circuit).final_state_vector[:64])


def gccsd_t(swap: Swap) -> Timed:
    swap(np, "einsum")
    from pyscf.cc import gccsd, gccsd_t

    solver = gccsd.GCCSD(_waters(1).to_ghf()).run(max_cycle=3)
    integrals = solver.ao2mo()
    return lambda: gccsd_t.kernel(solver, integrals)


def rccsd(swap: Swap) -> Timed:
    from pyscf import lib

    swap(lib, "einsum")
    swap(np, "einsum")
    from pyscf.cc import rccsd

    solver = rccsd.RCCSD(_waters(3)).set(max_cycle=3)
    integrals = solver.ao2mo()
    return lambda: solver.kernel(eris=integrals)[0]


def ebcc(swap: Swap) -> Timed:
    import ebcc

    swap(ebcc.util, "einsum")
    solver = ebcc.REBCC(_waters(3), ansatz="CCSD", log=ebcc.NullLogger(), max_iter=3)
    integrals = solver.get_eris()
    return lambda: solver.kernel(eris=integrals)


def skfem(swap: Swap) -> Timed:
    swap(np, "einsum")
    import skfem
    from skfem.models.elasticity import linear_elasticity

    basis = skfem.Basis(skfem.MeshHex().refined(3), skfem.ElementVector(skfem.ElementHex1()), intorder=3)
    return lambda: [linear_elasticity(1.0, shear).assemble(basis).diagonal()[::50] for shear in range(1, 7)]


def tensorly(swap: Swap) -> Timed:
    swap(np, "einsum")
    import tensorly
    from tensorly.decomposition import parafac

    tensorly.tenalg.set_backend("einsum")
    data = np.random.default_rng(0).random((80, 90, 100))
    return lambda: parafac(data, 12, n_iter_max=12, init="random", tol=0, random_state=0).factors[0]


def quimb(swap: Swap) -> Timed:
    import quimb.tensor as qtn

    def energy(sites: int, bond: int) -> float:
        start = qtn.MPS_rand_state(sites, bond, seed=0)
        solver = qtn.DMRG2(qtn.MPO_ham_heis(sites), bond_dims=[bond], cutoffs=0.0, p0=start)
        solver.solve(tol=1e-14, max_sweeps=2)
        return solver.energy

    energy(10, 16)  # Numba compiles here.
    if swap.is_ours:
        qtn.set_contract_backend("tensorops")
        qtn.set_tensor_linop_backend("tensorops")
    return lambda: energy(22, 128)


def e3nn(swap: Swap) -> Timed:
    import torch

    import tensorops.torch

    if swap.is_ours:
        tensorops.torch.patch()
    from e3nn.nn.models.v2106.points_convolution import Convolution

    torch.manual_seed(0)
    model = Convolution("32x0e+32x1o+32x2e", "4x0e", "0e+1o+2e", "32x0e+32x1o+32x2e", [8, 64], 20)
    nodes = torch.randn(100, 288), torch.randn(100, 4)
    edges = *torch.randint(100, (2, 2000)), torch.randn(2000, 9), torch.randn(2000, 8)

    def step() -> list[float]:
        loss = model(*nodes, *edges).square().mean()
        return [loss.item(), *(gradient.norm().item() for gradient in torch.autograd.grad(loss, [*model.parameters()]))]

    return lambda: [step() for _ in range(8)]


# Each with the relative error that its answer may have.
PROGRAMS = {
    pennylane: 1e-9,
    cirq: 1e-4,
    gccsd_t: 1e-7,
    rccsd: 1e-7,
    ebcc: 1e-7,
    skfem: 1e-9,
    tensorly: 1e-7,
    quimb: 1e-6,
    e3nn: 1e-4,
}
