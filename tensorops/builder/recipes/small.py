"""The recipe for small NumPy arrays. It is called on the arrays themselves, so a new shape costs nothing."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core import dtypes, notation
from ...core.notation import Subscripts
from ...core.options import Options
from ..specification import arithmetic_type
from . import on_numpy
from .order import cpu_seconds, likeness, quick_tree
from .structure import MOST_FORMS, takes

# Of an operand. Up to here, planning for the exact shape would not repay finding that plan.
MOST_ELEMENTS = 2**16
_MOST_SECONDS = 1e-3
# Two operands whose sizes have no greater product cannot take that long.
_SURELY_QUICK = 2**18
_BLAS_TYPES = ("float32", "float64", "complex64", "complex128")

# NumPy keeps its error state in a context variable, and entering a copy of this is far quicker than numpy.errstate.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def _order_of(terms: Any, output: Any, shapes: Sequence[Sequence[int]], optimize: Any) -> Any:
    extents = [1] * (1 + max((mode for term in terms for mode in term), default=0))
    for term, shape in zip(terms, shapes):
        for mode, extent in zip(term, shape):
            extents[mode] = max(extents[mode], extent)
    return quick_tree([tuple(dict.fromkeys(term)) for term in terms], output, extents, optimize)


def _is_matrix_product(terms: Sequence[Sequence[int]], output: Sequence[int]) -> bool:
    first, second = map(set, terms)
    is_flat = all(len(term) == len(set(term)) <= 2 for term in terms)
    return is_flat and len(first & second) == 1 and first ^ second == set(output)


def small_recipe(subscripts: Subscripts, options: Options, arrays: Sequence[np.ndarray]) -> Callable[..., Any] | None:
    """For arrays of these ranks and types. The function gives None for a call that needs a binding of its own."""
    if not takes(options, len(arrays)) or options.device not in ("auto", "cpu"):
        return None
    types = [array.dtype for array in arrays]
    names = list(map(dtypes.name_of, types))
    terms, output, count = notation.numbered(*notation.parse(subscripts, [array.shape for array in arrays]))
    dtype = arithmetic_type(names, None, options.dtype, options.casting)
    if count > on_numpy.MOST_MODES:
        return None
    conj = [position in options.conj for position in range(len(arrays))]
    forms: dict[Any, on_numpy.Function | None] = {}

    def on_the_best_path(*operands: np.ndarray) -> np.ndarray:
        key = likeness([extent for operand in operands for extent in operand.shape], options.deterministic)
        if (form := forms.get(key, False)) is False:
            tree = _order_of(terms, output, [operand.shape for operand in operands], options.optimize)
            is_small = cpu_seconds(tree, (), dtype) < _MOST_SECONDS
            if len(forms) >= MOST_FORMS:
                forms.clear()
            form = forms[key] = on_numpy.contraction(tree, terms, output, types, conj, dtype) if is_small else None
        if not callable(form):
            raise MemoryError  # As good as: the call needs a plan that minds its intermediates.
        return form(*operands)

    compute: on_numpy.Function = on_the_best_path
    if len(arrays) < 3:
        tree = _order_of(terms, output, [array.shape for array in arrays], options.optimize)
        compute = unchecked = on_numpy.contraction(tree, terms, output, types, conj, dtype)

    def checked_unless_tiny(*operands: np.ndarray) -> np.ndarray:
        is_tiny = operands[0].size * operands[-1].size <= _SURELY_QUICK
        return unchecked(*operands) if is_tiny else on_the_best_path(*operands)

    result_type, order = dtypes.to_numpy(dtype), "F" if options.order == "F" else "C"
    # BLAS is quick at any size, and writes a plain product of matrices once. All else might be slow, or be copied.
    is_for_blas = order == "C" and dtype in _BLAS_TYPES and all(given == result_type for given in types)
    if len(arrays) == 2 and not (is_for_blas and _is_matrix_product(terms, output)):
        compute = checked_unless_tiny
    array, is_scalar, quiet = np.array, not output, _QUIET.copy
    may_be_view = len(arrays) == 1 and len(set(terms[0])) == len(output)
    layout: Any = "K" if options.order == "any" else order
    may_be_ready = bool(output) and not may_be_view and order == "C" and dtype not in dtypes.HALVES

    def finished(*operands: np.ndarray) -> Any:
        value = compute(*operands)
        if may_be_ready and value.base is None and value.flags.c_contiguous:
            return value
        result = array(value, result_type, copy=may_be_view or value.base is not None or None, order=layout)
        return result[()] if is_scalar else result

    def run(*operands: np.ndarray) -> Any:
        try:
            return quiet().run(finished, *operands)
        except (on_numpy.UnequalExtentsError, MemoryError):
            return None

    return run
