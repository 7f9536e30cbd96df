"""torch.einsum's arguments in our terms. Whatever is unusual or wrong gives None, and PyTorch then takes the call."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ... import caches
from ...core import dtypes, notation
from ...core.errors import SubscriptError

Term = tuple[int, ...]
Equation = tuple[tuple[Term, ...], Term]

_TERM = r"(?:[a-zA-Z ]|\.\.\.)*"
_EQUATION = re.compile(f"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")
# The labels of the sublist form, in the order of their numbers.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NARROW = frozenset([torch.float16, torch.bfloat16, torch.float32])
_TYPES = {
    "cuda": _NARROW | {torch.float64, torch.complex64, torch.complex128},
    "cpu": frozenset([torch.float32, torch.float64, torch.complex64, torch.complex128]),
}


def _letters(labels: Any) -> str | None:
    if not isinstance(labels, (list, tuple)) or not all(n is ... or (type(n) is int and 0 <= n < 52) for n in labels):
        return None
    return "".join("..." if label is ... else _LETTERS[label] for label in labels)


def split(arguments: Sequence[Any]) -> tuple[str | None, Sequence[Any]]:
    """The equation and the operands, from any of the three forms."""
    if len(arguments) < 2:
        return None, ()
    if isinstance(arguments[0], str):
        is_listed = len(arguments) == 2 and isinstance(arguments[1], (list, tuple))
        return arguments[0], tuple(arguments[1]) if is_listed else arguments[1:]
    count = len(arguments) // 2
    terms = [_letters(labels) for labels in (*arguments[1 : 2 * count : 2], *arguments[2 * count :])]
    known = [term for term in terms if term is not None]
    equation = "->".join([",".join(known[:count]), *known[count:]]) if len(known) == len(terms) else None
    return equation, arguments[0 : 2 * count : 2]


@caches.bounded(4096)
def read(equation: str, ranks: tuple[int, ...]) -> Equation | None:
    """Numbered. None also where PyTorch needs just one view, sum or elementwise product, which we cannot better."""
    if len(ranks) < 2 or not _EQUATION.fullmatch(equation):
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    # Unlike NumPy, PyTorch sums over an ellipsis that the output lacks.
    sums_ellipsis = bool(arrow) and "..." not in output
    try:
        terms, kept = notation.parse(inputs + arrow + "..." * sums_ellipsis + output, [(2,) * rank for rank in ranks])
    except SubscriptError:
        return None
    kept = kept[len(kept) - len(output) :] if sums_ellipsis else kept
    uses = Counter(mode for term in terms for mode in set(term))
    if len(ranks) == 2 and all(count == 1 or mode in kept for mode, count in uses.items()):
        return None
    numbered_terms, numbered_output, _ = notation.numbered(terms, kept)
    return tuple(numbered_terms), numbered_output


def are_ours(operands: Sequence[Any], types: Any = _PLAIN) -> bool:
    """Dense tensors on one device, of one floating type. On others PyTorch's rules for types are not NumPy's."""
    if not all(type(x) in types and x.layout is torch.strided and not x.is_nested for x in operands):
        return False
    devices, found = {x.device for x in operands}, {x.dtype for x in operands}
    kind = next(iter(devices)).type
    if len(devices) > 1 or kind not in _TYPES:
        return False
    if torch.is_autocast_enabled(kind) and found & _NARROW:
        # On the CPU, autocast changes only those of einsum's inner steps that happen to be matrix products.
        return kind == "cuda" and found <= _NARROW and dtypes.name_of(torch.get_autocast_dtype(kind)) in dtypes.HALVES
    return len(found) == 1 and found <= _TYPES[kind]
