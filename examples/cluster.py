"""A contraction in slices on a Dask cluster of two processes. Needs the extra 'distributed'."""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import tensorops as to

if __name__ == "__main__":
    samples = da.random.default_rng(0).standard_normal((40_000, 30, 8), chunks=(5_000, 30, 8))  # made on the workers
    weights = np.linspace(0, 1, 40_000)  # sent from here
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        covariance = to.distributed.contract("n,nic,njc->ij", weights, samples, samples, client=client)
        values = samples.compute()
    np.testing.assert_allclose(
        covariance, np.einsum("n,nic,njc->ij", weights, values, values, optimize=True), atol=1e-8
    )
    print("The cluster's result matches NumPy.")
