"""`contract` and plans on JAX's tracers, by `contract`'s own rules."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from ...arrays import to_host
from ...builder.definition import definition_of
from ...builder.options import checked
from ...builder.specification import Specification, check_operands
from ...calls import notes
from ...calls.scalars import fetched, scaling_of
from ...core import dtypes
from ...core.descriptor import TensorDescriptor
from ...core.errors import DTypeError, OptionError
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.semirings import ORDINARY
from ...planner.paths.given_trees import SlicedPath
from .contraction import Contraction
from .preparing import INEXACT_TYPES, LEFT_TO_XLA, evaluate, numbered, without_broadcasts

# For each option that a trace cannot honour: the values that ask for nothing, and the reason.
_REFUSED = {
    "memory_limit": ((None,), "XLA owns the memory"),
    "device": ((None, "auto"), "JAX chooses the device"),
    "engine": ((None,), "XLA itself may run the contraction"),
    "tune": ((False,), "nothing is timed while XLA compiles"),
    "semiring": ((ORDINARY,), "only sums of products have rules for JAX's transformations"),
    "strip_exponent": ((False,), "an exponent has no rules for JAX's transformations"),
}
# For more operands than this, our search for a path is better than the one that JAX would make.
_FEW_OPERANDS = 4
# Stands in for a symbolic extent of jax.export, in choosing a path.
_UNKNOWN_EXTENT = 128


def contract(
    subscripts: Subscripts,
    given: tuple[Any, ...],
    planned: tuple[tuple[tuple[int, ...], str], ...],
    restoring: tuple[int, ...],
    alpha: Any,
    *operands: Any,
) -> Any:
    """A plan gives the shapes and types of its operands and result, and the permutation that restores the result."""
    options = checked(Options(*given), len(operands))
    for name, (neutral, reason) in _REFUSED.items():
        if (value := getattr(Options(*given), name)) not in neutral:
            raise OptionError(f"{name}={value!r} cannot be used under jit, grad or vmap, where {reason}")
    if isinstance(options.optimize, SlicedPath):
        raise OptionError("a sliced tree cannot be used under jit, grad or vmap, where XLA owns the memory")
    notes.handed_back("xla", LEFT_TO_XLA)
    arrays = [x if isinstance(x, jax.Array) else to_host(x) for x in operands]
    if planned:
        check_operands([(array.shape, array.dtype.name) for array in arrays], planned[:-1])
    # An extent of 1 fits any other, which leaves the symbolic ones for JAX to check.
    tensors = [TensorDescriptor(range(x.ndim), _concrete(x.shape, 1), x.dtype) for x in arrays]
    specification = definition_of(subscripts, options, tensors, False).specification
    dtype = _in_jax(specification.dtype)
    is_scaled = not (isinstance(alpha, int | float) and alpha == 1)
    result = _contracted(specification, options, arrays, dtype, is_scaled)
    if is_scaled:
        result = result.astype(dtypes.arithmetic(dtype)) * _scalar(alpha, dtypes.arithmetic(dtype))
    result = result.astype(_in_jax(planned[-1][1]) if planned else dtype)
    return result.transpose(restoring) if restoring else result


def _concrete(shape: tuple[Any, ...], stand_in: int) -> tuple[int, ...]:
    return tuple(stand_in if jax.export.is_symbolic_dim(extent) else extent for extent in shape)


def _in_jax(dtype: str) -> str:
    """JAX narrows 64-bit types unless they are enabled."""
    return jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)).name


def _contracted(specification: Specification, options: Options, arrays: list[Any], dtype: str, is_scaled: bool) -> Any:
    operands = []
    for tensor, array in zip(specification.inputs, map(jnp.asarray, arrays)):
        # A narrower float stays as it is, so that it is widened only as it is read.
        name = array.dtype.name
        stays = dtype in INEXACT_TYPES and dtypes.KIND[name] == dtypes.KIND[dtype] and dtypes.can_cast(name, dtype)
        array = array if stays else array.astype(dtype)
        operands.append(jnp.conj(array) if tensor.conjugated else array)
    level = Precision.HIGHEST if options.precision == "full" else Precision.HIGH
    terms, output = numbered([tensor.modes for tensor in specification.inputs], specification.output.modes)
    contraction, operands = without_broadcasts(Contraction(terms, output, dtype, (level, level)), operands)
    tensors = (*contraction.terms, output)
    sums_alone = any(sum(mode in other for other in tensors) == 1 for term in contraction.terms for mode in term)
    if dtype == "float16" and (len(operands) > 2 or sums_alone or is_scaled):  # It must not overflow between steps.
        contraction = contraction._replace(dtype="float32")
    if len(operands) > (_FEW_OPERANDS if options.optimize == "auto" else 1):
        shapes = [_concrete(x.shape, _UNKNOWN_EXTENT) for x in operands]
        contraction = contraction._replace(path=contraction.path_by(options.optimize, shapes))
    return evaluate(contraction, operands)


def _scalar(alpha: Any, dtype: str) -> Any:
    if not isinstance(alpha, jax.core.Tracer):
        number = fetched(scaling_of(alpha, 0, False)[1])
        return np.asarray(dtypes.scalar_for(number, dtype, "alpha"), dtype)
    if alpha.shape:
        raise DTypeError(f"alpha must be a number or a 0-d array, not an array of shape {alpha.shape}")
    if not dtypes.can_cast(dtypes.name_of(alpha.dtype), dtype, "same_kind"):
        raise DTypeError(f"alpha is {alpha.dtype}, which does not fit a result of type {dtype}")
    return alpha.astype(dtype)
