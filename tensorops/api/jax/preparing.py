"""From any einsum to one that the primitive takes. XLA does the rest, which it can fuse with what comes before."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp

from ...core import dtypes
from .contraction import Contraction, Term, by_xla
from .primitive import bind

INEXACT_TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
LEFT_TO_XLA = "XLA runs it, but for any steps on a GPU that have rows of their own"


def numbered(terms: Sequence[Sequence[Hashable]], output: Sequence[Hashable]) -> tuple[tuple[Term, ...], Term]:
    numbers: dict[Hashable, int] = {}
    inputs = tuple(tuple(numbers.setdefault(label, len(numbers)) for label in term) for term in terms)
    return inputs, tuple(numbers[label] for label in output)


def without_broadcasts(contraction: Contraction, operands: Sequence[Any]) -> tuple[Contraction, list[Any]]:
    """Drop each axis of extent 1 whose mode has another extent elsewhere."""
    pairs = list(zip(contraction.terms, operands))
    wide = {mode for term, operand in pairs for mode, extent in zip(term, operand.shape) if extent != 1}
    terms, squeezed = [], []
    for term, operand in pairs:
        axes = [axis for axis, mode in enumerate(term) if mode in wide and operand.shape[axis] == 1]
        terms.append(tuple(mode for axis, mode in enumerate(term) if axis not in axes))
        squeezed.append(jnp.squeeze(operand, axes))
    return contraction._replace(terms=tuple(terms)), squeezed


def _reduced(contraction: Contraction, term: Term, kept: Term, operand: Any) -> Any:
    """The operand's diagonals, summed over the modes that it alone has."""
    held = jnp.promote_types(operand.dtype, contraction.dtype).name
    alone = Contraction((term,), kept, dtypes.arithmetic(held), contraction.precision)
    return by_xla(operand, contraction=alone).astype(held)


def evaluate(contraction: Contraction, operands: Sequence[Any]) -> Any:
    """Nothing may broadcast. Operands of an inexact result are inexact, and complex only if it is."""
    if contraction.dtype not in INEXACT_TYPES:
        return by_xla(*operands, contraction=contraction)
    if len(operands) == 1:
        return _reduced(contraction, contraction.terms[0], contraction.output, operands[0]).astype(contraction.dtype)
    uses = Counter(mode for term in (*contraction.terms, contraction.output) for mode in set(term))
    terms = tuple(tuple(mode for mode in dict.fromkeys(term) if uses[mode] > 1) for term in contraction.terms)
    operands = [
        operand if kept == term else _reduced(contraction, term, kept, operand)
        for term, kept, operand in zip(contraction.terms, terms, operands)
    ]
    return bind(contraction._replace(terms=terms), operands)
