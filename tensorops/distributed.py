"""One contraction on the workers of a Dask cluster."""

from .api.distributed import contract

__all__ = ["contract"]
