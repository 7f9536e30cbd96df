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
from .structure import MOST_FORMS, numbered, takes

# Of an operand. Up to here, planning for the exact shape would not repay finding that plan.
MOST_ELEMENTS = 2**16
_MOST_SECONDS = 1e-3
# Two operands whose sizes have no greater product cannot take that long.
_SURELY_QUICK = 2**18

# NumPy keeps its error state in a context variable, and entering a copy of this is far quicker than numpy.errstate.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def _order_of(terms: Any, output: Any, shapes: Sequence[Sequence[int]], optimize: Any) -> Any:
    extents = [1] * (1 + max((mode for term in terms for mode in term), default=0))
    for term, shape in zip(terms, shapes):
        for mode, extent in zip(term, shape):
            extents[mode] = max(extents[mode], extent)
    return quick_tree([tuple(dict.fromkeys(term)) for term in terms], output, extents, optimize)


def small_recipe(subscripts: Subscripts, options: Options, arrays: Sequence[np.ndarray]) -> Callable[..., Any] | None:
    """For arrays of these ranks and types. The function gives None for a call that needs a binding of its own."""
    if not takes(options, len(arrays)) or options.device not in ("auto", "cpu"):
        return None
    types = [array.dtype for array in arrays]
    names = list(map(dtypes.name_of, types))
    terms, output, count = numbered(*notation.parse(subscripts, [array.shape for array in arrays]))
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

    # BLAS is quick at any size, so floats are checked only once a large result has had to be copied.
    if len(arrays) == 2 and dtypes.KIND[dtype] in "biu":
        compute = checked_unless_tiny
    result_type, order = dtypes.to_numpy(dtype), "F" if options.order == "F" else "C"
    array, is_scalar, quiet = np.array, not output, _QUIET.copy
    may_be_view = len(arrays) == 1 and len(set(terms[0])) == len(output)
    layout: Any = "K" if options.order == "any" else order
    may_be_ready = bool(output) and not may_be_view and order == "C" and dtype not in dtypes.HALVES

    def finished(*operands: np.ndarray) -> Any:
        nonlocal compute
        value = compute(*operands)
        if may_be_ready and value.base is None and value.flags.c_contiguous:
            return value
        if value.size > _SURELY_QUICK and len(operands) == 2:
            compute = checked_unless_tiny
        result = array(value, result_type, copy=may_be_view or value.base is not None or None, order=layout)
        return result[()] if is_scalar else result

    def run(*operands: np.ndarray) -> Any:
        try:
            return quiet().run(finished, *operands)
        except (on_numpy.UnequalExtentsError, MemoryError):
            return None

    return run
