"""A call whose axes split and merge, as a plain one on views. torch.compile traces this code, so it stays plain."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import caches
from ..arrays.torch_private import is_dynamo_reading
from ..core import groups, notation
from ..core.groups import Axes, Grouping, Sizes
from ..core.notation import Mode, Subscripts
from . import views

# Every character from here on is a label.
_FIRST_LABEL = 0x100


def grouping_of(subscripts: Subscripts, operands: Sequence[Any], sizes: Any) -> Grouping | None:
    """None if the subscripts have no group. The sizes are checked either way."""
    if sizes is None and not groups.has_groups(subscripts):
        return None
    shapes = tuple([views.shape_of(operand) for operand in operands])
    symbolic = [type(extent) for shape in shapes for extent in shape if type(extent) is not int]
    checked = groups.checked_sizes(sizes, symbolic)
    if isinstance(subscripts, str) and groups.has_groups(subscripts):
        is_plain = not is_dynamo_reading() and not symbolic
        # Symbolic extents cannot be keys.
        return (_remembered if is_plain else groups.resolve)(subscripts, shapes, checked)
    if checked:
        # Without a group, sizes change nothing and only state what the extents must be.
        groups.check_sizes(checked, notation.extents_of(_terms(subscripts, shapes), shapes))
    return None


def _terms(subscripts: Subscripts, shapes: Sequence[Sequence[int]]) -> tuple[notation.Term, ...]:
    if is_dynamo_reading():
        from .autograd import for_dynamo

        return for_dynamo.terms_of(subscripts, tuple([len(shape) for shape in shapes]))
    return notation.parse(subscripts, shapes)[0]


_remembered: Callable[[str, tuple[tuple[int, ...], ...], Sizes], Grouping] = caches.bounded(256)(groups.resolve)


def split_all(operands: Sequence[Any], inputs: Sequence[Axes]) -> list[Any]:
    return [views.split(operand, axes, f"operand {n}") for n, (operand, axes) in enumerate(zip(operands, inputs))]


def contract_grouped(
    contract: Callable[..., Any], grouping: Grouping, operands: Sequence[Any], out: Any, order: Any, **options: Any
) -> Any:
    arrays, output = split_all(operands, grouping.inputs), grouping.output
    if out is not None:
        view = views.split(out, output, "out")
        contract(_in_letters(grouping.inputs, output), *arrays, out=view, order=order, **options)
        return out
    # Modes merge without a copy only in C order, so Fortran's is had as the transpose of that.
    merges = isinstance(order, str) and any(count > 1 for count in output.counts)
    is_transposed = merges and order == "F"
    if merges and order in ("F", "any"):
        output, order = output.reversed() if is_transposed else output, "C"
    answer = contract(_in_letters(grouping.inputs, output), *arrays, order=order, **options)
    result = views.merged(answer[0] if options["strip_exponent"] else answer, output)
    result = views.transposed(result) if is_transposed else result
    return (result, answer[1]) if options["strip_exponent"] else result


def _in_letters(inputs: Sequence[Axes], output: Axes) -> str:
    """Only a string reaches the compiled path, and words might be read as letters."""
    letters: dict[Mode, str] = {}
    terms = []
    for axes in (*inputs, output):
        term = ""
        for group in axes.groups:
            for mode in group:
                if mode not in letters:
                    letters[mode] = str(mode) if _is_letter(mode) else chr(_FIRST_LABEL + len(letters))
                term += letters[mode]
        terms.append(term)
    return ",".join(terms[:-1]) + "->" + terms[-1]


def _is_letter(mode: Mode) -> bool:
    return isinstance(mode, str) and len(mode) == 1 and mode.isascii() and mode.isalpha()
