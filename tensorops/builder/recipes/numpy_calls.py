"""A contraction as NumPy calls on views: transposes, reshapes and matrix products."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy import einsum as numpy_einsum  # Bound now, since a program may put ours in its place.

from ...core import dtypes
from ...engines.cpu.sums import is_long, sum_over
from ...planner.paths.step_tree import StepTree

Term = tuple[int, ...]
Function = Callable[..., np.ndarray]


def _picker(term: Term, modes: Sequence[int]) -> Callable[[Term], Term]:
    """From a tensor's shape to the extents of these modes."""
    axes = [term.index(mode) for mode in modes]
    return itemgetter(*axes) if len(axes) > 1 else itemgetter(slice(axes[0], axes[0] + 1) if axes else slice(0))


def _reordering(term: Term, modes: Sequence[int]) -> Term | None:
    return None if term == tuple(modes) else tuple(map(term.index, modes))


def _in_chunks(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The matrix product, with its long sum cut into a stack of short ones."""
    count, run = a.shape[-1] // dtypes.LONGEST_RUN, dtypes.LONGEST_RUN
    left = a[..., : count * run].reshape(*a.shape[:-1], count, run).swapaxes(-2, -3)
    right = b[..., : count * run, :].reshape(*b.shape[:-2], count, run, b.shape[-1])
    rest = a[..., count * run :] @ b[..., count * run :, :]
    return np.add(sum_over(left @ right, (a.ndim - 2,), a.dtype), rest, out=rest)


def _for_blas(stack: np.ndarray) -> np.ndarray:
    """Without a unit stride, numpy.matmul falls back on a loop that is fifty times slower."""
    *_, across, along = stack.strides
    return stack if stack.itemsize in (across, along) and min(across, along) > 0 else stack.copy()


def _pair(first: Term, second: Term, kept: Term, wanted: Term | None) -> tuple[Function, Term]:
    """The product of two tensors, and the order of its modes: `wanted`, if that takes no copy."""
    shared = [mode for mode in first if mode in second]
    batch, summed = [mode for mode in shared if mode in kept], [mode for mode in shared if mode not in kept]
    rows, columns = [mode for mode in first if mode not in second], [mode for mode in second if mode not in first]
    if rows and columns and wanted == (*batch, *columns, *rows):
        swapped, modes = _pair(second, first, kept, None)
        return lambda a, b: swapped(b, a), modes
    modes = (*batch, *rows, *columns)
    batch_of, rows_of, summed_of = (_picker(first, group) for group in (batch, rows, summed))
    columns_of = _picker(second, columns)
    left, right = _reordering(first, batch + rows + summed), _reordering(second, batch + summed + columns)
    prod, matmul, longest_run = math.prod, np.matmul, dtypes.LONGEST_RUN

    def by_matrices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        shape_a, shape_b = a.shape, b.shape
        stack, tall, wide = batch_of(shape_a), rows_of(shape_a), columns_of(shape_b)
        m, n, k = prod(tall), prod(wide), prod(summed_of(shape_a))
        a = (a.transpose(left) if left else a).reshape(stack + (m, k))
        b = (b.transpose(right) if right else b).reshape(stack + (k, n))
        if stack or not (a.flags.forc and b.flags.forc):
            a, b = _for_blas(a), _for_blas(b)
        is_chunked = k > longest_run and a.dtype.kind in "fc" and is_long(k, m, n, a.dtype.name)
        return (_in_chunks(a, b) if is_chunked else matmul(a, b)).reshape(stack + tall + wide)

    labels = {mode: label for label, mode in enumerate((*modes, *summed))}
    *terms, output = ([labels[mode] for mode in term] for term in (first, second, modes))

    def by_loops(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if prod(summed_of(a.shape)) > longest_run:
            return by_matrices(a, b)
        return numpy_einsum(a, terms[0], b, terms[1], output)

    return by_loops if not summed or (batch and not (rows and columns)) else by_matrices, modes


def _sum(term: Term, kept: Term, dtype: np.dtype) -> tuple[Function, Term]:
    axes = tuple(axis for axis, mode in enumerate(term) if mode not in kept)
    return lambda a: sum_over(a, axes, dtype), tuple(mode for mode in term if mode in kept)


def _reader(term: Term, casts: Sequence[np.dtype], conj: bool) -> Function | None:
    """From an operand to its diagonal, in the type of the arithmetic. None if it is that already."""
    distinct = tuple(dict.fromkeys(term))
    if distinct == term and not casts and not conj:
        return None
    labels = list(map(distinct.index, term))

    def read(array: np.ndarray) -> np.ndarray:
        if distinct != term:
            array = numpy_einsum(array, labels, range(len(distinct)))
        for dtype in casts:
            if array.dtype.kind == "c" and dtype.kind not in "cb":
                array = array.real
            array = array.astype(dtype)
        return array.conj() if conj else array

    return read


def _on_one_copy(product: Function, read: Function) -> Function:
    """A product of two operands that are read alike. If they are one array, or it and its transpose, so are the copies.

    NumPy makes x @ x.T exactly symmetric only if it sees the same memory twice.
    """

    def lie_alike(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and a.strides == b.strides and a.ctypes.data == b.ctypes.data

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        copy = read(a)
        if lie_alike(a, b):
            return product(copy, copy)
        return product(copy, copy.swapaxes(-1, -2) if lie_alike(a.swapaxes(-1, -2), b) else read(b))

    return run


def contraction(
    tree: StepTree, terms: Sequence[Term], output: Term, types: Sequence[np.dtype], conj: Sequence[bool], dtype: str
) -> Function:
    """Takes the operands. Its result has the type of the arithmetic and any layout, and may be a view of one."""
    arithmetic, readers = dtypes.to_numpy(dtypes.arithmetic(dtype)), []
    for term, given, is_conjugated in zip(terms, types, conj):
        # A cast that loses something must happen before the arithmetic, as in NumPy.
        is_lossy = dtype in dtypes.HALVES and not dtypes.can_cast(dtypes.name_of(given), dtype)
        casts = [dtypes.to_numpy(dtype)] * is_lossy + [arithmetic] * (is_lossy or given != arithmetic)
        readers.append(_reader(term, casts, is_conjugated and given.kind == "c"))
    held, steps = tree.terms[: len(terms)], []
    for number, reads in tree.steps.items():
        own, wanted = [held[value] for value in reads], output if number == len(tree.terms) - 1 else None
        if len(own) == 1:
            function, modes = _sum(own[0], tree.terms[number], arithmetic)
        else:
            function, modes = _pair(own[0], own[1], tree.terms[number], wanted)
        held.append(modes)
        steps.append((function, reads))
    order = _reordering(held[-1], output)
    are_matrices = len(steps) == 1 and len(terms) == 2 and all(len(set(term)) == len(term) > 1 for term in terms)
    if are_matrices and readers[0] and types[0] == types[1] and conj[0] == conj[1] and steps[0][1] == (0, 1):
        function, readers = _on_one_copy(function, readers[0]), []
    if len(steps) == 1 and not any(readers):
        return function if order is None else lambda *arrays: function(*arrays).transpose(order)

    def run(*arrays: np.ndarray) -> np.ndarray:
        values: dict[int, Any] = {n: read(a) if read else a for n, (read, a) in enumerate(zip(readers, arrays))}
        for number, (step, reads) in enumerate(steps, len(arrays)):
            values[number] = step(*map(values.pop, reads))
        (result,) = values.values()
        return result if order is None else result.transpose(order)

    return run
