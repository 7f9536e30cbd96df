"""A contraction with indices on JAX's tracers. XLA gathers and scatters, and JAX knows their derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...arrays import to_host
from ...arrays.indexed.positions import Positions, check_bounds, check_integers
from ...builder.specification import arithmetic_type
from ...core import dtypes
from ...core.indexed.expression import Term
from ..jax import traced
from .contraction import Reading, prepared, subject_of
from .passes import Library, in_passes, spoiled, within_bounds


def contract(reading: Reading, operands: Sequence[Any], alpha: Any) -> Any:
    contraction, extents = reading.contraction, reading.extents
    options, indices = contraction.options, prepared(reading, keeps_traced=True)
    is_checked = all(type(index) is Positions for index in indices)
    for picked, index in enumerate(indices):
        if type(index) is Positions:
            indices[picked] = jnp.asarray(index.to_numpy())
            continue
        check_integers(index.dtype.name, subject_of(contraction, picked))
        if not extents[picked] and math.prod(index.shape):
            check_bounds(0, 0, 0, subject_of(contraction, picked))
        indices[picked] = index.astype("int64" if index.dtype.itemsize == 8 else "int32")
    if not is_checked:
        indices, are_good = within_bounds(jnp, indices, extents)

    arrays = [jnp.asarray(x if isinstance(x, jax.Array) else to_host(x)) for x in operands]
    dtype = arithmetic_type([array.dtype.name for array in arrays], None, options.dtype, options.casting)
    dtype = jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)).name
    # A scatter must not round its running totals to 16 bits.
    wide = dtypes.arithmetic(dtype) if contraction.expression.lookups_in(contraction.expression.output) else dtype
    arrays = [array if dtypes.can_cast(array.dtype.name, dtype) else array.astype(dtype) for array in arrays]

    def dense(gathered: Sequence[Any], terms: Sequence[Term], output: Term) -> Any:
        own = options._replace(
            dtype=wide, casting="unsafe", device=None if options.device == "auto" else options.device
        )
        return traced.contract((tuple(terms), output), tuple(own), (), (), alpha, *gathered)

    def added_at(shape: Sequence[int], places: tuple[Any, ...], values: Any) -> Any:
        return jnp.zeros(shape, values.dtype).at[places].add(values)

    library = Library(jnp.transpose, jnp.broadcast_to, jnp.arange, dense, added_at)
    result = in_passes(contraction.expression, extents, arrays, indices, library).astype(dtype)
    return result if is_checked else spoiled(jnp, result, are_good, dtypes.KIND[dtype] in "fc")
