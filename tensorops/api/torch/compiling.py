"""einsum under torch.compile: our path, with each step in the form that suits Inductor, or else as our operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.functional import einsum as torch_einsum

from ...arrays.torch_private import internals
from ...core import notation
from ...core.errors import ShapeError
from ...planner.paths.quick import MOST_OPERANDS, quick_tree
from .. import autograd
from ..autograd import operator  # noqa: F401  # It must not be defined in the middle of a trace.
from ..autograd.labelled import hint
from . import equations
from .choosing import OPTIONS
from .equations import Term
from .symbolic import einsum_for_any_extents

# A matrix product is at its worst on a long batch of matrices with no more than this on their short side, in terms.
_TINY_PRODUCT, _LONG_BATCH = 64, 1024
# Inductor fuses many copies with their neighbours, and an operator costs the host a call from Python.
_LEAST_COPIED_BYTES = 2**26
# A copy that the batched product makes itself is never fused, and takes this many times as long as Inductor's.
_SLOW_COPY = 4
_GPUS = ("cuda",)


def einsum_in_graph(*args: Any) -> torch.Tensor:
    """torch.compile reads this, so it only picks out what `lowered` may take."""
    equation, operands = equations.split(args)
    is_plain = all(type(operand) is torch.Tensor or type(operand) is torch.nn.Parameter for operand in operands)
    if equation is None or not is_plain or len(operands) < 2:
        return torch_einsum(*args)
    return lowered(equation, *operands)


@torch.compiler.allow_in_graph
def lowered(equation: str, *operands: torch.Tensor) -> torch.Tensor:
    """It runs on stand-ins for the tensors. Sizes are read as hints, so that other sizes need no new compilation."""
    # An exported program gets PyTorch's own operator. Asked from traced code, PyTorch 2.11 always says that it exports.
    read = equations.read(equation, tuple(x.ndim for x in operands))
    is_left = torch.compiler.is_exporting() or internals().is_transforming() or len(operands) > MOST_OPERANDS
    is_left = is_left or equations.is_one_operation(equation)
    if is_left or isinstance(read, str) or equations.unfit(operands, set(map(type, operands))):
        return einsum_for_any_extents(equation, operands)
    (terms, output), shapes = read, [tuple(map(hint, operand.shape)) for operand in operands]
    try:
        extents = list(notation.extents_of(terms, shapes).values())
    except ShapeError:
        return torch_einsum(equation, *operands)
    is_regular = all(len(set(t)) == len(t) and s == tuple(extents[m] for m in t) for t, s in zip(terms, shapes))
    if not is_regular or 0 in extents or len(extents) > 52:
        return einsum_for_any_extents(equation, operands)
    kind = operands[0].device.type
    is_cast = torch.is_autocast_enabled(kind) and operands[0].dtype.itemsize <= 4
    values = [operand.to(torch.get_autocast_dtype(kind)) if is_cast else operand for operand in operands]
    if kind in _GPUS and values[0].is_complex():  # Inductor has no complex kernels, and calls even a view from Python.
        return _as_operator(values, terms, output)
    tree = quick_tree(terms, output, extents, "auto")
    for number, reads in tree.steps.items():
        kept = output if number == len(tree.terms) - 1 else tree.terms[number]
        values.append(_step([values[n] for n in reads], [tree.terms[n] for n in reads], kept, extents))
    return values[-1]


def _step(values: Sequence[torch.Tensor], terms: Sequence[Term], kept: Term, extents: Sequence[int]) -> torch.Tensor:
    summed = [mode for mode in terms[0] if mode not in kept]
    if len(values) == 2 and summed and values[0].device.type in _GPUS:
        batch = [mode for mode in kept if mode in terms[0] and mode in terms[1]]
        sides = [[mode for mode in kept if mode in term and mode not in batch] for term in terms]
        count, k, m, n = (math.prod(extents[mode] for mode in group) for group in (batch, summed, *sides))
        if count >= _LONG_BATCH and k * min(m, n) <= _TINY_PRODUCT:
            return _as_one_loop(values, terms, kept, summed)
        copied = (_copied_bytes(value, term, batch, side, summed) for value, term, side in zip(values, terms, sides))
        if sum(copied) >= _LEAST_COPIED_BYTES:
            return _as_operator(values, terms, kept)
    return torch_einsum(*(item for value, term in zip(values, terms) for item in (value, list(term))), list(kept))


def _as_operator(values: Sequence[torch.Tensor], terms: Sequence[Term], kept: Term) -> torch.Tensor:
    options = OPTIONS[values[0].device.type, internals().allows_tf32()]
    return autograd.contract((tuple(terms), kept), options, (), (), 1, *values)


def _copied_bytes(value: torch.Tensor, term: Term, *groups: Sequence[int]) -> int:
    """PyTorch's batched product needs batch, rows and sum each as one axis of a view, with the batch not last."""
    layout = {mode: (hint(extent), hint(stride)) for mode, extent, stride in zip(term, value.shape, value.stride())}
    longs = [[layout[mode] for mode in group if layout[mode][0] > 1] for group in groups]
    nbytes = math.prod(extent for extent, _ in layout.values()) * value.element_size()
    if not all(outer[1] == inner[0] * inner[1] for axes in longs for outer, inner in zip(axes, axes[1:])):
        return nbytes
    return _SLOW_COPY * nbytes if all(longs) and longs[0][-1][1] == 1 else 0


def _as_one_loop(
    values: Sequence[torch.Tensor], terms: Sequence[Term], kept: Term, summed: Sequence[int]
) -> torch.Tensor:
    """A broadcast product and a sum, which Inductor makes one kernel of, together with their neighbours."""
    modes, wide = (*kept, *summed), torch.promote_types(values[0].dtype, torch.float32)
    a, b = (
        value.permute([term.index(m) for m in modes if m in term])[
            tuple(slice(None) if m in term else None for m in modes)
        ]
        for value, term in zip(values, terms)
    )
    return (a.to(wide) * b.to(wide)).sum(tuple(range(len(kept), len(modes)))).to(values[0].dtype)
