"""A step in PyTorch's standard operators, for programs that will run where tensorops is absent, as ONNX's do.

It takes no decision from an extent that may be symbolic, other than the path, which is right for any extents.
"""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from ...core import dtypes
from ...core.semirings import SEMIRINGS, Semiring, needs_signs_checked
from ...planner.paths.quick import is_quick_to_order, quick_tree
from . import algebra
from .labelled import hint
from .steps import OperatorStep

_SUMS = {"add": torch.sum, "max": torch.amax, "min": torch.amin, "logaddexp": torch.logsumexp}


class _Value(NamedTuple):
    tensor: torch.Tensor
    modes: tuple[int, ...]


def lowered(step: OperatorStep, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    options, semiring = step.options, SEMIRINGS[step.options.semiring]
    device = max(tensors, key=lambda tensor: tensor.device.type != "cpu").device
    dtype = getattr(torch, options.dtype)
    # The step has its type already.
    with torch.autocast(device.type, enabled=False):
        operands = [_diagonal(x if x.device == device else x.to(device), term) for x, term in zip(tensors, step.terms)]
        values, extents = _without_broadcasts(operands)
        if any(hint(extent) == 0 for extent in extents.values()):
            shape = [extents[mode] for mode in step.output]
            result = torch.full(shape, _zero(semiring, dtype), dtype=dtype, device=device)
        else:
            number = {mode: n for n, mode in enumerate(extents)}
            values = [_Value(tensor, tuple(number[mode] for mode in modes)) for tensor, modes in values]
            output = tuple(number[mode] for mode in step.output)
            result = algebra.cast(_contracted(step, values, output, list(map(hint, extents.values()))), dtype, semiring)
        # What follows in the program may count on fresh memory with this layout.
        axes = list(range(result.ndim))[:: -1 if options.order == "F" else 1]
        return _permuted(_permuted(result, axes).clone(memory_format=torch.contiguous_format), axes)


def _contracted(
    step: OperatorStep, values: list[_Value], output: tuple[int, ...], extents: Sequence[int]
) -> torch.Tensor:
    options, semiring = step.options, SEMIRINGS[step.options.semiring]
    optimize = options.optimize if is_quick_to_order(options.optimize) else "auto"
    tree = quick_tree([value.modes for value in values], output, extents, optimize)
    kind = dtypes.KIND[options.dtype]
    if kind == "b" or (kind in "iu" and semiring.reduce == "add"):
        working = torch.int64  # Few runtimes multiply narrower matrices, and sums wrap alike in any width.
    elif len(tree.steps) > 1 or semiring.reduce != "add":
        working = getattr(torch, dtypes.held_type(options.dtype, options.precision, semiring.reduce))
    else:
        working = getattr(torch, options.dtype)
    values = [_Value(algebra.cast(tensor, working, semiring), modes) for tensor, modes in values]
    if len(tree.steps) > 1 and needs_signs_checked(options.semiring, options.dtype):
        values = [_Value(algebra.guarded(tensor), modes) for tensor, modes in values]
    for number, reads in tree.steps.items():
        read, kept = [values[n] for n in reads], tree.terms[number]
        # PyTorch has no product of integer matrices on a GPU.
        has_matrices = semiring.reduce == "add" and (kind in "fc" or read[0].tensor.device.type == "cpu")
        is_product = has_matrices and len(read) == 2 and not set(read[0].modes) <= set(kept)
        tensor, modes = _matrix_product(read[0], read[1], kept) if is_product else _every_term(read, kept, semiring)
        values.append(_Value(tensor.clamp(max=1) if kind == "b" else tensor, modes))
    return _arranged(values[-1], output)


def _permuted(tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return tensor if axes == sorted(axes) else tensor.permute(axes)


def _arranged(value: _Value, modes: Sequence[int]) -> torch.Tensor:
    """With an axis for each of these modes, which has extent 1 if the value lacks the mode."""
    tensor = _permuted(value.tensor, [value.modes.index(mode) for mode in modes if mode in value.modes])
    return reduce(torch.unsqueeze, [axis for axis, mode in enumerate(modes) if mode not in value.modes], tensor)


def _diagonal(tensor: torch.Tensor, term: Sequence[int]) -> _Value:
    modes = list(term)
    while repeated := [mode for mode in modes if modes.count(mode) > 1]:
        first = modes.index(repeated[0])
        second = modes.index(repeated[0], first + 1)
        # ONNX would make `diagonal` a product with a mask, which spreads any NaN or infinity that lies off it.
        modes = [mode for axis, mode in enumerate(modes) if axis not in (first, second)] + repeated[:1]
        extent = tensor.shape[first]
        places = torch.arange(extent, device=tensor.device) * (extent + 1)
        moved = tensor.permute([*(axis for axis in range(tensor.ndim) if axis not in (first, second)), first, second])
        tensor = moved.reshape(*moved.shape[:-2], extent * extent).index_select(len(modes) - 1, places)
    return _Value(tensor, tuple(modes))


def _without_broadcasts(operands: Sequence[_Value]) -> tuple[list[_Value], dict[int, int]]:
    """The operands less their axes of extent 1 that are longer elsewhere, and each mode's extent."""
    extents: dict[int, int] = {}
    for tensor, modes in operands:
        extents.update({mode: extent for mode, extent in zip(modes, tensor.shape) if hint(extents.get(mode, 1)) == 1})
    values = []
    for tensor, modes in operands:
        axes = [axis for axis, mode in enumerate(modes) if hint(tensor.shape[axis]) == 1 != hint(extents[mode])]
        kept = tuple(mode for axis, mode in enumerate(modes) if axis not in axes)
        values.append(_Value(reduce(torch.squeeze, reversed(axes), tensor), kept))
    return values, extents


def _matrix_product(a: _Value, b: _Value, kept: Collection[int]) -> _Value:
    extents = dict(zip(a.modes + b.modes, (*a.tensor.shape, *b.tensor.shape)))
    batch, summed = ([m for m in a.modes if m in b.modes and (m in kept) == is_kept] for is_kept in (True, False))
    rows, columns = [m for m in a.modes if m not in b.modes], [m for m in b.modes if m not in a.modes]

    def matrices(value: _Value, *groups: list[int]) -> torch.Tensor:
        shape = [math.prod(extents[mode] for mode in group) for group in groups]
        tensor = _arranged(value, [mode for group in groups for mode in group]).reshape(shape)
        return tensor.contiguous() if tensor.is_complex() else tensor  # `misleads_bmm` says why.

    product, modes = matrices(a, batch, rows, summed).bmm(matrices(b, batch, summed, columns)), batch + rows + columns
    return _Value(product.reshape([extents[mode] for mode in modes]), tuple(modes))


def _every_term(values: Sequence[_Value], kept: tuple[int, ...], semiring: Semiring) -> _Value:
    """It holds all the terms at once, and then sums them."""
    modes = list(dict.fromkeys([*kept, *(mode for value in values for mode in value.modes)]))
    terms = reduce(
        algebra.multiplication(semiring, values[0].tensor.dtype), [_arranged(value, modes) for value in values]
    )
    summed = list(range(len(kept), len(modes)))
    return _Value(_SUMS[semiring.reduce](terms, summed) if summed else terms, kept)


def _zero(semiring: Semiring, dtype: torch.dtype) -> float:
    if semiring.combine == "mul":
        return 0
    if dtype.is_floating_point:
        return math.inf if semiring.reduce == "min" else -math.inf
    return torch.iinfo(dtype).max if semiring.reduce == "min" else torch.iinfo(dtype).min
