"""All that defines a plan before its arrays' strides are known, and how subscripts and options make that."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..arrays import ArrayInfo
from ..core import dtypes, notation
from ..core.descriptor import TensorDescriptor
from ..core.notation import Subscripts
from ..core.options import Options
from ..planner.paths.given_trees import SlicedPath
from .specification import Specification, arithmetic_type


@dataclass(frozen=True)
class PlanDefinition:
    """The specification has taken in the options that change what is computed; the others steer the planner."""

    specification: Specification
    options: Options


def definition_of(
    subscripts: Subscripts, options: Options, tensors: Sequence[TensorDescriptor | ArrayInfo], has_out: bool
) -> PlanDefinition:
    """`tensors` are the operands, and then `out` if there is one."""
    layouts = [tensor.layout if isinstance(tensor, ArrayInfo) else tensor._layout() for tensor in tensors]
    out = layouts.pop() if has_out else None
    shapes = [layout.shape for layout in layouts]
    terms, output = notation.parse(subscripts, shapes)
    extents = notation.extents_of(terms, shapes)
    dtype = arithmetic_type(
        [layout.dtype for layout in layouts], out.dtype if out else None, options.dtype, options.casting
    )

    conjugated = set(options.conj)
    conjugated ^= {n for n, tensor in enumerate(tensors) if isinstance(tensor, TensorDescriptor) and tensor.conjugated}
    inputs = [TensorDescriptor(term, layout.shape, layout.dtype) for term, layout in zip(terms, layouts)]
    inputs = [tensor.conj() if position in conjugated else tensor for position, tensor in enumerate(inputs)]

    shape = tuple(extents[mode] for mode in output)
    if out is not None and out.shape == shape:
        result = TensorDescriptor(output, shape, out.dtype, strides=out.compacted().strides)
    else:
        result = TensorDescriptor(output, shape, dtype, order="F" if options.order == "F" else "C")
    result = result.conj() if len(terms) in conjugated else result
    any_order = options.order == "any" and out is None
    specification = Specification(
        tuple(inputs),
        result,
        dtype,
        options.casting,
        any_order=any_order,
        semiring=options.semiring,
        strip_exponent=options.strip_exponent,
    )
    if isinstance(tree := options.optimize, SlicedPath):
        tree.check(shapes)
        own = tree.memory_limit(dtypes.ITEMSIZE[dtypes.arithmetic(dtype)])
        options = options._replace(memory_limit=own if options.memory_limit is None else min(own, options.memory_limit))
    return PlanDefinition(specification, options)
