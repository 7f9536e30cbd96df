"""jax.numpy.einsum's arguments and rules."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from opt_einsum.parser import parse_einsum_input

from ...calls import notes
from ...core import dtypes
from ..profile.observing import is_wanted, observe_einsum
from .contraction import Contraction, jax_einsum
from .preparing import INEXACT_TYPES, LEFT_TO_XLA, evaluate, numbered, without_broadcasts
from .primitive import can_bind

_ARRAY_TYPES = jax.Array, np.ndarray, np.generic, int, float, complex


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: Any = "auto",
    precision: Any = None,
    preferred_element_type: Any = None,
    _dot_general: Any = jax.lax.dot_general,
    out_sharding: Any = None,
) -> Any:
    """jax.numpy.einsum, under any transformation. On an NVIDIA GPU our engines run what they should run quicker."""
    arguments = [x.__jax_array__() if getattr(x, "__jax_array__", None) else x for x in (subscripts, *operands)]
    options = {"optimize": optimize, "precision": precision, "preferred_element_type": preferred_element_type}
    if is_wanted():
        others = {"out": out, "_dot_general": _dot_general, "out_sharding": out_sharding}
        return observe_einsum(einsum, tuple(arguments), options | others)
    levels = _levels(precision)
    if out is None and out_sharding is None and _dot_general is jax.lax.dot_general and levels:
        inputs, output, arrays = parse_einsum_input(arguments)
        if len(arrays) > 1 and all(isinstance(x, _ARRAY_TYPES) for x in arrays) and can_bind(arrays):
            text = f"{inputs}->{output}"
            is_auto = isinstance(optimize, str) and optimize == "auto"
            path = None if is_auto else tuple(map(tuple, jnp.einsum_path(text, *arrays, optimize=optimize)[0]))
            preferred = None if preferred_element_type is None else jnp.dtype(preferred_element_type)
            notes.handed_back("xla", LEFT_TO_XLA)
            return _einsum(text, path, levels, preferred, *arrays)
    notes.handed_back("xla", "one operand, or options or shardings that only JAX knows")
    return jax_einsum(*arguments, out=out, _dot_general=_dot_general, out_sharding=out_sharding, **options)


def _levels(precision: Any) -> tuple[Precision, ...] | None:
    """One for each side of a product. None for a named algorithm or a mistake, both of which are JAX's to handle."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or Precision.DEFAULT
    sides = precision if isinstance(precision, tuple | list) else (precision, precision)
    if len(sides) != 2 or not all(isinstance(side, str | Precision) for side in sides):
        return None
    try:
        return tuple(map(Precision, sides))
    except ValueError:
        return None


@partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _einsum(subscripts: str, path: Any, levels: Any, preferred: Any, *operands: Any) -> Any:
    theirs = partial(
        jax_einsum, subscripts, optimize=path or "auto", precision=levels, preferred_element_type=preferred
    )
    result = jax.eval_shape(theirs, *operands)  # So the result's type and every error are JAX's own.
    if not _is_ours(result, operands):
        return theirs(*operands)
    dtype, (inputs, output) = result.dtype.name, subscripts.split("->")
    operands = tuple(x if dtypes.KIND[x.dtype.name] == dtypes.KIND[dtype] else x.astype(dtype) for x in operands)
    contraction = Contraction(*numbered(inputs.split(","), output), dtype, levels, path)
    return evaluate(*without_broadcasts(contraction, operands))


def _is_ours(result: Any, operands: tuple[Any, ...]) -> bool:
    """Sums of the floating-point types that our engines have, whose result is of the operands' kind."""
    if result.weak_type or not all(x.dtype.name in dtypes.KIND for x in operands):
        return False
    names = result.dtype.name, jnp.result_type(*operands).name
    return all(name in INEXACT_TYPES for name in names) and dtypes.KIND[names[0]] == dtypes.KIND[names[1]]
