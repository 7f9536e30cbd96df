"""jax.numpy.einsum on our engines, under every JAX transformation. Importing this loads JAX."""

from .api.jax.numpy_like import einsum

__all__ = ["einsum"]
