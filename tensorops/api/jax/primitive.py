"""The primitive, and its rules for JAX's transformations. Each rule is made of further contractions."""

import sys
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .contraction import Contraction, by_xla
from .lowering import lower_by_xla, lower_for_gpus

contract_p = Primitive("tensorops_contract")


def _is_in_a_pallas_kernel() -> bool:
    """Pallas has no public way to ask."""
    environment = getattr(sys.modules.get("jax._src.pallas.core"), "_pallas_tracing_env", None)
    return getattr(environment, "grid_context", None) is not None


def can_bind(operands: Sequence[Any]) -> bool:
    """Only JAX's own operations have rules for Pallas, symbolic shapes, and shardings that are part of a type."""
    if _is_in_a_pallas_kernel():
        return False
    types = list(map(jax.typeof, operands))
    return not jax.sharding.get_abstract_mesh().explicit_axes and not any(
        kind.sharding.mesh.explicit_axes
        or kind.manual_axis_type.unreduced
        or kind.manual_axis_type.reduced
        or any(map(jax.export.is_symbolic_dim, kind.shape))
        for kind in types
    )


def bind(contraction: Contraction, operands: Sequence[Any]) -> Any:
    if not can_bind(operands):
        return by_xla(*operands, contraction=contraction)
    # Under shard_map all operands must vary over the same mesh axes. The cast's transpose is the gradient's psum.
    own = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    every = [axis for axis in jax.sharding.get_abstract_mesh().axis_names if any(axis in axes for axes in own)]
    operands = [
        jax.lax.pcast(x, tuple(a for a in every if a not in axes), to="varying") for x, axes in zip(operands, own)
    ]
    with jax.named_scope("tensorops"):
        return contract_p.bind(*operands, contraction=contraction)


@partial(jax.jit, static_argnames="contraction")
def _compiled(*operands: Any, contraction: Contraction) -> Any:
    return contract_p.bind(*operands, contraction=contraction)


def _eagerly(*operands: Any, contraction: Contraction) -> Any:
    # To find a NaN's source, JAX runs the program again without jit, and would come back here for ever.
    if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return by_xla(*operands, contraction=contraction)
    with jax.disable_jit(False):  # Otherwise the primitive would come back here for ever.
        return _compiled(*operands, contraction=contraction)


def _result_type(*types: Any, contraction: Contraction) -> Any:
    mesh = next((kind.sharding.mesh for kind in types if not kind.sharding.mesh.empty), types[0].sharding.mesh)
    return jax.core.ShapedArray(
        contraction.shape([kind.shape for kind in types]),
        jax.numpy.dtype(contraction.dtype),
        sharding=jax.NamedSharding(mesh, jax.P()),
        manual_axis_type=types[0].manual_axis_type,
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, contraction: Contraction) -> tuple[Any, Any]:
    """A pair at a time, so that the gradients share intermediates and cost no more arithmetic than JAX's own."""
    values, changes = list(primals), list(tangents)
    for (a, b), pair in contraction.pairs([jax.typeof(x).shape for x in primals]):
        values.append(bind(pair, (values[a], values[b])))
        sides = (changes[a], values[b]), (values[a], changes[b])
        parts = [bind(pair, side) for side in sides if ad.Zero not in map(type, side)]
        changes.append(reduce(ad.add_tangents, parts) if parts else ad.Zero(jax.typeof(values[-1]).to_tangent_aval()))
    return values[-1], changes[-1]


def _transpose(cotangent: Any, *operands: Any, contraction: Contraction) -> list[Any]:
    (position,) = (n for n, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    results: list[Any] = [None] * len(operands)
    if type(cotangent) is not ad.Zero:
        terms, factors = list(contraction.terms), list(operands)
        output, terms[position], factors[position] = terms[position], contraction.output, cotangent
        dtype = operands[position].aval.dtype.name
        results[position] = bind(Contraction(tuple(terms), output, dtype, contraction.precision), factors)
    return results


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, contraction: Contraction) -> tuple[Any, int]:
    mode = contraction.unused_mode
    terms = tuple(t if axis is None else (*t[:axis], mode, *t[axis:]) for t, axis in zip(contraction.terms, axes))
    return bind(contraction._replace(terms=terms, output=(mode, *contraction.output)), operands), 0


contract_p.def_impl(_eagerly)
contract_p.def_abstract_eval(_result_type)
ad.primitive_jvps[contract_p] = _jvp
ad.primitive_transposes[contract_p] = _transpose
batching.primitive_batchers[contract_p] = _batch
mlir.register_lowering(contract_p, lower_by_xla)
mlir.register_lowering(contract_p, lower_for_gpus, platform="cuda")
