"""The first calls of an expression on tiny NumPy arrays. NumPy's own loop takes them, since it needs no set-up.

Choosing our loops takes as long as tens of such calls, and many programs never repeat an expression that often.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import einsum as numpy_einsum  # Bound now, since a program may put ours in its place.

from .. import native
from ..core.notation import Subscripts
from ..core.options import Options

_MOST_CALLS = 24
# An operand's limit keeps running totals short. The limit on the product of the sizes bounds the work.
_MOST_ELEMENTS, _MOST_TERMS = 1024, 2**17
_TYPES = frozenset(map(np.dtype, ("float32", "float64", "complex64", "complex128")))
_LETTERS = re.compile(r"[a-zA-Z,.>-]*")
_PLAIN = {Options(device=device, casting=casting) for device in ("auto", "cpu") for casting in ("safe", "same_kind")}


class FirstCalls:
    """One dispatcher's. Without the extensions NumPy keeps the tiny calls, since it is then quicker than our Python."""

    def __init__(self, subscripts: Subscripts, options: Options) -> None:
        self._subscripts, self._left = subscripts, _MOST_CALLS
        self._is_plain = options in _PLAIN and (not isinstance(subscripts, str) or _LETTERS.fullmatch(subscripts))

    def takes(self, operands: Sequence[Any]) -> bool:
        if not self._is_plain or (self._left <= 0 and native.call_path and native.cpu_loops):
            return False
        terms = 1
        for operand in operands:
            if type(operand) is not np.ndarray or operand.dtype != operands[0].dtype or operand.size > _MOST_ELEMENTS:
                return False
            terms *= operand.size
        return 0 < terms <= _MOST_TERMS and len(operands) in (1, 2) and operands[0].dtype in _TYPES

    def run(self, operands: Sequence[np.ndarray]) -> Any:
        """None if NumPy refuses the call. Our own road then takes it, or says what is wrong."""
        self._left -= 1
        if isinstance(self._subscripts, str):
            arguments: list[Any] = [self._subscripts, *operands]
        else:
            terms, output = self._subscripts
            arguments = [item for pair in zip(operands, terms) for item in pair] + [output] * (output is not None)
        try:
            result = numpy_einsum(*arguments, order="C")
        except (ValueError, TypeError):
            return None
        return result if result.base is None else result.copy()
