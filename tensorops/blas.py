"""The matrix-product family."""

from .api.blas import dot, gemm, gemm_batched, gemv

__all__ = ["dot", "gemm", "gemm_batched", "gemv"]
