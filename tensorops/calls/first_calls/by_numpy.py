"""The first calls of an expression on small NumPy arrays. NumPy takes them, since it needs no set-up.

Choosing our loops takes milliseconds, and many programs never repeat an expression often enough to repay that. So NumPy
keeps an expression until our loops would have saved as much.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# These are bound now, since a program may put ours in their place.
from numpy import einsum as numpy_einsum
from numpy import matmul as numpy_matmul

from ... import native
from ...core.dtypes import LONGEST_RUN
from ...core.notation import Subscripts
from ...core.options import Options
from ..on_host import quietly

# The set-up, over all the extents that an expression usually meets.
_SET_UP_MICROSECONDS = 4000
# What our loops save on a call of NumPy's loop; on a product or a copy; and for each of those calls' elements.
_SAVED_ON_LOOP, _SAVED_ON_CALL, _SAVED_ON_ELEMENT = 170, 4, 5e-4
# These bound the work: the product of the sizes in NumPy's loop, and each tensor of a product or a copy.
_MOST_LOOP_TERMS, _MOST_ELEMENTS = 2**17, 2**16
_TYPES = frozenset(map(np.dtype, ("float32", "float64", "complex64", "complex128")))
_LETTERS = re.compile(r"[a-zA-Z,.>-]*")
_PLAIN = {Options(device=device, casting=casting) for device in ("auto", "cpu") for casting in ("safe", "same_kind")}


class _Matrices(NamedTuple):
    """The axes of one operand in the result's order, or those of two as rows times columns."""

    orders: tuple[tuple[int, ...], ...]
    row_axes: int
    summed_axes: int


def _as_matrices(subscripts: Subscripts) -> _Matrices | None:
    """None unless the expression is one of `transpose` or `tensordot`."""
    terms, output = ((), None) if isinstance(subscripts, str) else subscripts
    if output is None or len(terms) not in (1, 2) or len(set(output)) != len(output):
        return None
    summed = [mode for mode in terms[0] if mode not in output]
    rows, columns = output[: len(terms[0]) - len(summed)], output[len(terms[0]) - len(summed) :]
    wanted = (*rows, *summed), (*summed, *columns)
    for term, order in zip((*terms, ()), wanted):
        if ... in term or len(set(term)) != len(term) or len(order) != len(term) or set(order) != set(term):
            return None
    return _Matrices(tuple(tuple(map(term.index, order)) for term, order in zip(terms, wanted)), len(rows), len(summed))


class NumpyCalls:
    """One dispatcher's. Without the extensions NumPy keeps the small calls, since our Python is then slower."""

    def __init__(self, subscripts: Subscripts, options: Options) -> None:
        self._subscripts, self._saved_microseconds = subscripts, 0.0
        self._is_plain = options in _PLAIN and (not isinstance(subscripts, str) or _LETTERS.fullmatch(subscripts))
        self._matrices = _as_matrices(subscripts)

    def takes(self, operands: Sequence[Any]) -> bool:
        is_repaid = self._saved_microseconds >= _SET_UP_MICROSECONDS and native.call_path and native.cpu_loops
        if is_repaid or not self._is_plain or len(operands) not in (1, 2):
            return False
        first, last = operands[0], operands[-1]
        if type(first) is not np.ndarray or type(last) is not np.ndarray or first.dtype != last.dtype:
            return False
        terms = first.size * last.size if len(operands) == 2 else first.size
        most = _MOST_ELEMENTS if self._matrices else LONGEST_RUN * (terms <= _MOST_LOOP_TERMS)
        return terms > 0 and first.size <= most and last.size <= most and first.dtype in _TYPES

    def run(self, operands: Sequence[np.ndarray]) -> Any:
        """None if NumPy refuses the call. Our own road then takes it, or says what is wrong."""
        try:
            return self._by_matrices(self._matrices, operands) if self._matrices else self._by_loop(operands)
        except (ValueError, TypeError):
            return None

    def _by_loop(self, operands: Sequence[np.ndarray]) -> Any:
        self._saved_microseconds += _SAVED_ON_LOOP
        if isinstance(self._subscripts, str):
            arguments: list[Any] = [self._subscripts, *operands]
        else:
            terms, output = self._subscripts
            arguments = [item for pair in zip(operands, terms) for item in pair] + [output] * (output is not None)
        result = numpy_einsum(*arguments, order="C")
        return result if result.base is None else result.copy()

    def _by_matrices(self, matrices: _Matrices, operands: Sequence[np.ndarray]) -> Any:
        orders, row_axes, summed_axes = matrices
        a = operands[0].transpose(orders[0])
        if len(operands) == 1:
            result = a.copy()
        else:
            b = operands[1].transpose(orders[1])
            rows, summed, columns = a.shape[:row_axes], b.shape[:summed_axes], b.shape[summed_axes:]
            depth = math.prod(summed)
            if a.shape[row_axes:] != summed or depth > LONGEST_RUN or a.size * b.size > _MOST_ELEMENTS * depth**2:
                return None
            result = np.empty(rows + columns, a.dtype)
            a, b = a.reshape(-1, depth), b.reshape(depth, -1)
            quietly(numpy_matmul, a, b, result.reshape(len(a), -1))
        self._saved_microseconds += _SAVED_ON_CALL + _SAVED_ON_ELEMENT * (a.size + operands[-1].size)
        return result if result.ndim else result[()]
