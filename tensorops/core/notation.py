"""Einsum's notation: strings, the interleaved form, ellipses, and the extent of each mode."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType
from typing import Any

from .errors import ModeTypeError, ShapeError, SubscriptError

Mode = str | int
Term = tuple[Mode, ...]
_Written = tuple[Mode | EllipsisType, ...]
# A string, or the interleaved form's lists: one for each operand, then the output's or None.
Subscripts = str | tuple[tuple[_Written, ...], _Written | None]

_TOKEN = re.compile(r"\.\.\.|[^ ]", re.DOTALL)
_WORD = re.compile(r"\.\.\.|(?:(?!\.\.\.)\S)+")
_SPACED_WORDS = re.compile(r"\w\w\s+[\w.]|[\w.]\s+\w\w")
MAX_OPERANDS, MAX_MODES, MAX_CHARACTERS = 100_000, 1_000, 2_000_000


def check_operand_count(count: int) -> None:
    if count > MAX_OPERANDS:
        raise SubscriptError(f"there are {count:,} operands, past the limit of {MAX_OPERANDS:,}")


def one_for_each_mode(values: Iterable[Any]) -> tuple[Any, ...]:
    """Labels, extents or strides of one tensor."""
    taken = tuple(itertools.islice(values, MAX_MODES + 1))
    if len(taken) > MAX_MODES:
        raise SubscriptError(f"a tensor has more than the limit of {MAX_MODES:,} modes")
    return taken


def split_arguments(first: Any, rest: tuple[Any, ...]) -> tuple[Subscripts, tuple[Any, ...]]:
    """Separate the subscripts from the operands, in either of einsum's forms."""
    if isinstance(first, bytes):
        first = first.decode(errors="replace")
    if isinstance(first, str):
        return first, rest
    if not rest:
        raise SubscriptError("pass subscripts and operands, or each operand followed by the list of its modes")
    check_operand_count(len(rest) // 2)
    arguments = (first, *rest)
    paired = len(arguments) // 2 * 2
    output = _read_list(arguments[-1]) if paired < len(arguments) else None
    return (tuple(map(_read_list, arguments[1:paired:2])), output), arguments[0:paired:2]


def as_mode(label: Any) -> Mode:
    if isinstance(label, str):
        return label
    try:
        return operator.index(label)
    except TypeError:
        raise ModeTypeError(f"a mode is a string or an integer, not {label!r:.80}") from None


def _read_list(labels: Any) -> _Written:
    try:
        modes = tuple(... if label is ... else as_mode(label) for label in one_for_each_mode(labels))
    except ModeTypeError:
        raise
    except TypeError:
        raise ModeTypeError(f"expected a list of modes after each operand, not {labels!r:.80}") from None
    for mode in modes:
        if (isinstance(mode, int) and mode < 0) or (isinstance(mode, str) and mode.startswith("...")):
            raise SubscriptError(f"{mode!r} cannot label a mode: use a name or an integer from 0 up")
    return modes


def _read_term(text: str) -> _Written:
    tokens = one_for_each_mode(match[0] for match in _TOKEN.finditer(text))
    for token in tokens:
        if token == ".":
            raise SubscriptError(f"{text!r:.80} has a '.' that is not part of an ellipsis ('...')")
        if token != "..." and token.isascii() and not token.isalpha():
            raise SubscriptError(f"{token!r} in {text!r:.80} cannot label a mode: use letters")
    return tuple(... if token == "..." else token for token in tokens)


def _read_names(text: str) -> _Written:
    names = one_for_each_mode(match[0] for match in _WORD.finditer(text))
    for name in names:
        if name != "..." and not name.isidentifier():
            raise SubscriptError(f"{name!r:.80} in {text!r:.80} cannot name a mode: use a word such as 'head_2'")
    return tuple(... if name == "..." else name for name in names)


def _read_string(text: str, read_term: Callable[[str], _Written]) -> tuple[tuple[_Written, ...], _Written | None]:
    inputs, arrow, output = text.partition("->")
    if "->" in output:
        raise SubscriptError(f"{text!r:.80} has more than one '->'")
    check_operand_count(inputs.count(",") + 1)
    return tuple(map(read_term, inputs.split(","))), read_term(output) if arrow else None


def _expand(term: _Written, hidden: int) -> Term:
    """Name the axes under an ellipsis by their place from the right, which is how they broadcast."""
    if term.count(...) > 1:
        raise SubscriptError(f"{show(term)!r} has more than one ellipsis")
    under = [f"...{place}" for place in range(hidden, 0, -1)]
    return tuple(mode for label in term for mode in (under if label is ... else [label]))


def parse(subscripts: Subscripts, shapes: Sequence[Sequence[int]]) -> tuple[tuple[Term, ...], Term]:
    """The modes of every axis of every operand, and of the result. Words are names only where letters do not fit."""
    if not isinstance(subscripts, str):
        return _fit(*subscripts, shapes)
    if len(subscripts) > MAX_CHARACTERS:
        raise SubscriptError(
            f"the subscripts have {len(subscripts):,} characters, past the limit of {MAX_CHARACTERS:,}"
        )
    has_words = _SPACED_WORDS.search(subscripts)
    try:
        in_letters = _fit(*_read_string(subscripts, _read_term), shapes)
    except SubscriptError as as_letters:
        if has_words and "->" not in subscripts:
            raise SubscriptError(
                f"{as_letters}; if the words are names of modes, they need '->' and an output"
            ) from None
        # Without a space, "ij,ij->" on vectors is far likelier a mistake than a name.
        if "->" not in subscripts or " " not in subscripts:
            raise
        try:
            return _fit(*_read_string(subscripts, _read_names), shapes)
        except SubscriptError as as_names:
            raise (as_names if has_words else as_letters) from None
    if has_words and may_have_two_readings(subscripts):
        _refuse_second_reading(subscripts, shapes, in_letters)
    return in_letters


def may_have_two_readings(subscripts: Subscripts) -> bool:
    """Only an ellipsis can take up the axes that a word has fewer than its letters."""
    return isinstance(subscripts, str) and "..." in subscripts and " " in subscripts and "->" in subscripts


def _refuse_second_reading(text: str, shapes: Sequence[Sequence[int]], in_letters: tuple[Sequence[Term], Term]) -> None:
    try:
        in_words = _fit(*_read_string(text, _read_names), shapes)
    except SubscriptError:
        return
    if numbered(*in_words) != numbered(*in_letters):
        word = next(mode for term in in_words[0] for mode in map(str, term) if len(mode) > 1 and mode.isidentifier())
        raise SubscriptError(
            f"in {text!r:.80}, {word!r:.40} may be one axis or {len(word)}, and the results differ; for one axis, "
            f"write a single letter or a name such as '{word:.40}_'; for {len(word)}, remove the spaces"
        )


def as_numpy_reads(text: str, ranks: Sequence[int]) -> str:
    """Drop the spaces if the letters fit these ranks, so that no word can be read in them."""
    try:
        _fit(*_read_string(text, _read_term), [(1,) * rank for rank in ranks])
    except SubscriptError:
        return text
    return text.replace(" ", "")


def numbered(terms: Sequence[Term], output: Term) -> tuple[list[tuple[int, ...]], tuple[int, ...], int]:
    """Give the terms and the output with numbers for modes, and how many modes there are."""
    number = {mode: n for n, mode in enumerate(dict.fromkeys(mode for term in terms for mode in term))}
    return [tuple([number[mode] for mode in term]) for term in terms], tuple([number[m] for m in output]), len(number)


def _fit(
    written: Sequence[_Written], written_output: _Written | None, shapes: Sequence[Sequence[int]]
) -> tuple[tuple[Term, ...], Term]:
    if len(written) != len(shapes):
        raise SubscriptError(f"the subscripts name {len(written)} operand(s) but {len(shapes)} were passed")
    terms, most_hidden = [], 0
    for position, (term, shape) in enumerate(zip(written, shapes)):
        named = len(term) - term.count(...)
        hidden = len(shape) - named
        terms.append(_expand(term, hidden))
        if hidden < 0 or (hidden > 0 and ... not in term):
            raise SubscriptError(
                f"{show(term)!r} names {named} mode(s) but operand {position} has shape {tuple(shape)}"
            )
        most_hidden = max(most_hidden, hidden)
    if written_output is None:
        counts = Counter(label for term in written for label in term)
        once = [label for label, count in counts.items() if count == 1 and label is not ...]
        written_output = (..., *sorted(once, key=lambda mode: (isinstance(mode, str), mode)))
    elif most_hidden and ... not in written_output:
        raise SubscriptError(f"the operands have {most_hidden} mode(s) under '...', so the output needs '...' too")
    output = _expand(written_output, most_hidden)
    check_output(terms, output)
    return tuple(terms), output


def check_output(terms: Sequence[Term], output: Term) -> None:
    known = {mode for term in terms for mode in term}
    for mode, count in Counter(output).items():
        if count > 1:
            raise SubscriptError(f"mode {mode!r} appears {count} times in the output {show(output)!r}")
        if mode not in known:
            raise SubscriptError(f"mode {mode!r} of the output {show(output)!r} is in no operand")


def extents_of(terms: Sequence[Term], shapes: Sequence[Sequence[int]]) -> dict[Mode, int]:
    """Each mode's extent. Between operands, but not within one, an extent of 1 broadcasts."""

    def where(position: int) -> str:
        return f"operand {position} ({show(terms[position])!r}, shape {tuple(shapes[position])})"

    extents: dict[Mode, int] = {}
    source: dict[Mode, int] = {}
    for position, (term, shape) in enumerate(zip(terms, shapes)):
        own: dict[Mode, int] = {}
        for mode, extent in zip(term, shape):
            if own.setdefault(mode, extent) != extent:
                raise ShapeError(f"mode {mode!r} has both extent {own[mode]} and {extent} in {where(position)}")
            if extents.get(mode, 1) == 1:
                extents[mode], source[mode] = extent, position
            elif extent not in (1, extents[mode]):
                raise ShapeError(
                    f"mode {mode!r} has extent {extents[mode]} in {where(source[mode])} "
                    f"but {extent} in {where(position)}"
                )
    return extents


def show(term: Sequence[Mode | EllipsisType]) -> str:
    """Letters run together; names and integers stand in brackets."""
    return "".join(
        "..." if mode is ... else mode if isinstance(mode, str) and len(mode) == 1 else f"[{mode}]" for mode in term
    )


def show_subscripts(terms: Sequence[Sequence[Mode]], output: Sequence[Mode]) -> str:
    return ",".join(map(show, terms)) + "->" + show(output)


def shortened(text: str, width: int = 80) -> str:
    return text if len(text) <= width else f"{text[: width * 2 // 3]} [...] {text[-width // 4 :]}"
