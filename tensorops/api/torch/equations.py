"""torch.einsum's arguments in our terms. PyTorch takes whatever is unusual or wrong."""

import math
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
ONE_OPERATION = "it is one view, sum or elementwise product"
_UNREAD = "the equation does not fit the operands"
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
def is_one_operation(equation: str) -> bool:
    """Whether the text alone shows that PyTorch needs just one view, sum or elementwise product."""
    inputs, arrow, output = equation.partition("->")
    first, *others = inputs.split(",")
    if len(others) != 1:
        return not others
    shared = set(first).intersection(others[0]) - {" "}
    return shared <= set(output if arrow else ".")


@caches.bounded(4096)
def is_outer_product(equation: str) -> bool:
    """Whether it is one operation on two operands, and the text shows that each has a mode that the other lacks."""
    terms = [set(term) - set(" .") for term in equation.partition("->")[0].split(",")]
    return len(terms) == 2 and bool(terms[0] - terms[1] and terms[1] - terms[0]) and is_one_operation(equation)


@caches.bounded(4096)
def of_tensordot(ranks: tuple[int, int], first_axes: tuple[int, ...], second_axes: tuple[int, ...]) -> str | None:
    """None for a mistake, or for more modes than there are letters."""
    summed = []
    for rank, axes in zip(ranks, (first_axes, second_axes)):
        summed.append([axis % rank for axis in axes if -rank <= axis < rank])
        if len(set(summed[-1])) != len(axes):
            return None
    if len(first_axes) != len(second_axes) or sum(ranks) - len(first_axes) > len(_LETTERS):
        return None
    letters = iter(string.ascii_letters)
    first = [next(letters) for _ in range(ranks[0])]
    partners = {own: first[other] for other, own in zip(*summed)}
    second = [partners.get(axis) or next(letters) for axis in range(ranks[1])]
    output = [letter for letter in first + second if letter not in partners.values()]
    return "{},{}->{}".format(*map("".join, (first, second, output)))


@caches.bounded(4096)
def read(equation: str, ranks: tuple[int, ...]) -> Equation | str:
    """The numbered terms and output, or else the reason why PyTorch must take the call."""
    if len(ranks) < 2 or not _EQUATION.fullmatch(equation):
        return _UNREAD
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    # Unlike NumPy, PyTorch sums over an ellipsis that the output lacks.
    sums_ellipsis = bool(arrow) and "..." not in output
    try:
        terms, kept = notation.parse(inputs + arrow + "..." * sums_ellipsis + output, [(2,) * rank for rank in ranks])
    except SubscriptError:
        return _UNREAD
    kept = kept[len(kept) - len(output) :] if sums_ellipsis else kept
    uses = Counter(mode for term in terms for mode in set(term))
    has_no_shared_sum = all(count == 1 or mode in kept for mode, count in uses.items())
    if len(ranks) == 2 and has_no_shared_sum and not is_outer_product(equation):
        return ONE_OPERATION
    numbered_terms, numbered_output, _ = notation.numbered(terms, kept)
    return tuple(numbered_terms), numbered_output


def as_one_product(equation: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The batch, rows, columns and terms, if PyTorch multiplies two operands as they lie. Empty if it copies a tensor.

    With one term, PyTorch runs an elementwise product, which takes any layout.
    """
    if isinstance(subscripts := read(equation, tuple(map(len, shapes))), str):
        return ()
    terms, output = subscripts
    extents = {mode: n for term, shape in zip(terms, shapes) for mode, n in zip(term, shape) if n != 1}
    a, b = ([mode for mode, n in zip(term, shape) if n != 1] for term, shape in zip(terms, shapes))
    kept = [mode for mode in output if mode in extents]
    batch, summed = [mode for mode in kept if mode in a and mode in b], [mode for mode in extents if mode not in kept]
    rows, columns = ([mode for mode in kept if mode not in other] for other in (b, a))
    # The batch may lie between the rows of an operand's matrices, but not between their elements.
    operands = (a, rows, summed), (b, summed, columns)
    are_matrices = all(own in (batch + x + y, batch + y + x, x + batch + y, y + batch + x) for own, x, y in operands)
    if summed and not (are_matrices and kept in (batch + rows + columns, batch + columns + rows)):
        return ()
    return tuple(math.prod(extents[mode] for mode in modes) for modes in (batch, rows, columns, summed))


def unfit(operands: Sequence[Any], types: Any = _PLAIN) -> str:
    """Empty for dense tensors on one device, of one floating type. On others PyTorch's rules are not NumPy's."""
    if not all(type(x) in types and x.layout is torch.strided and not x.is_nested for x in operands):
        return "an operand is sparse, nested or of a subclass"
    devices, found = {x.device for x in operands}, {x.dtype for x in operands}
    kind = next(iter(devices)).type
    if len(devices) > 1 or kind not in _TYPES:
        return f"the operands are on {' and '.join(sorted(map(str, devices)))}"
    if torch.is_autocast_enabled(kind) and found & _NARROW:
        # On the CPU, autocast changes only those of einsum's inner steps that happen to be matrix products.
        is_ours = (
            kind == "cuda" and found <= _NARROW and dtypes.name_of(torch.get_autocast_dtype(kind)) in dtypes.HALVES
        )
        return "" if is_ours else f"autocast on {kind}"
    if len(found) == 1 and found <= _TYPES[kind]:
        return ""
    return f"the operands are {' and '.join(sorted(map(str, found)))} on {kind}"
