"""Contractions inside JAX's traces: a primitive, its lowering, and the two functions that bind it."""

import jax

from ...core.errors import UnsupportedError

if jax.__version_info__ < (0, 10):
    raise UnsupportedError(
        f"tensorops needs JAX 0.10 or later under jit, grad and vmap, and this is {jax.__version__}; "
        "upgrade it, or use jax.numpy.einsum there"
    )
