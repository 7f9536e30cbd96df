"""TeNPy's DMRG, with its matrix-vector products on block-sparse tensors. It needs TeNPy."""

from functools import cached_property

import numpy as np
from tenpy import MPS, ExactDiag, TwoSiteDMRGEngine, XXZChain
from tenpy.algorithms.mps_common import TwoSiteH

import tensorops as to


def as_blocks(array, *labels):
    array = array.copy(deep=False).itranspose(labels)
    array.isort_qdata()  # Equal structures are planned once.
    data = np.concatenate(array._data, axis=None)
    return to.BlockTensor(data, [leg.get_block_sizes() for leg in array.legs], array._qdata)


class Hamiltonian(TwoSiteH):
    @cached_property
    def operands(self):
        first, second = as_blocks(self.W0, "wL", "wR", "p0", "p0*"), as_blocks(self.W1, "wL", "wR", "p1", "p1*")
        both = to.contract("wups,uvqt->wstvpq", first, second)
        return as_blocks(self.LP, "vR*", "wR", "vR"), both, as_blocks(self.RP, "vL", "wL", "vL*")

    def matvec(self, theta):
        operands = as_blocks(theta, *self.acts_on), *self.operands
        product = to.contract("astb,xwa,wstvpq,bvy->xpqy", *operands, optimize=False)  # from left to right
        result = theta.zeros_like().itranspose(self.acts_on)
        result._data = [product.block(n) for n in range(len(product.blocks))]
        result._qdata, result._qdata_sorted, result.dtype = product.blocks.copy(), False, product.dtype
        return result.itranspose(theta.get_leg_labels())


class Engine(TwoSiteDMRGEngine):
    EffectiveH = Hamiltonian


if __name__ == "__main__":
    model = XXZChain({"L": 10, "Jxx": 1.0, "Jz": 1.0, "hz": 0.0, "bc_MPS": "finite"})
    state = MPS.from_product_state(model.lat.mps_sites(), ["up", "down"] * 5, unit_cell_width=10)
    energy, _ = Engine(state, model, {"diag_method": "lanczos", "trunc_params": {"chi_max": 32}}).run()

    exact = ExactDiag(model, charge_sector=[0])
    exact.build_full_H_from_mpo()
    np.testing.assert_allclose(energy, np.linalg.eigvalsh(exact.full_H.to_ndarray())[0], rtol=1e-10)
    print(f"The ground state's energy, {energy:.8f}, matches NumPy.")
