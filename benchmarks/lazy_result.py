"""A result of 298 GiB on a Dask cluster of two processes: the time to describe it, and to compute one corner.

python benchmarks/lazy_result.py
"""

import numpy as np
from distributed import Client, LocalCluster

import tensorops as to
from tensorops.cli.timing import timed

if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 200_000, 64))
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        described, result = timed(lambda: to.distributed.contract("ik,jk->ij", a, b, client=client, compute=False))
        computed, corner = timed(result[-1000:, :1000].compute)
    np.testing.assert_allclose(corner, a[-1000:] @ b[:1000].T, atol=1e-12)
    print(
        f"{result.shape} in {result.npartitions} blocks: described in {described:.2f} s, a corner in {computed:.2f} s"
    )
