"""Subscripts with axes that split and merge, as in "b (h p) -> (b h) p". torch.compile traces this, so it is plain."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import notation
from .errors import OptionError, ShapeError, SubscriptError
from .notation import Mode

# The modes that share one axis, slowest first.
Group = tuple[str, ...]
Sizes = tuple[tuple[Mode, int], ...]
_ELLIPSIS = "..."


class Axes(NamedTuple):
    """How one tensor's axes hold its modes."""

    groups: tuple[tuple[Mode, ...], ...]
    extents: tuple[int, ...]  # of the modes
    shape: tuple[int, ...]  # of the axes

    @property
    def modes(self) -> notation.Term:
        return tuple([mode for group in self.groups for mode in group])

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple([len(group) for group in self.groups])

    def reversed(self) -> "Axes":
        """The transpose. Within an axis the modes keep their order."""
        return axes_of(self.groups[::-1], [n for own in cut(self.extents, self.counts)[::-1] for n in own])


class Grouping(NamedTuple):
    inputs: tuple[Axes, ...]
    output: Axes

    @property
    def subscripts(self) -> str:
        return ", ".join([show(axes.groups) for axes in self.inputs]) + " -> " + show(self.output.groups)


def cut(values: Sequence[Any], counts: Sequence[int]) -> tuple[tuple[Any, ...], ...]:
    """One value for each mode, gathered by axis."""
    pieces, start = [], 0
    for count in counts:
        pieces.append(tuple(values[start : start + count]))
        start += count
    return tuple(pieces)


def axes_of(groups: Sequence[tuple[Mode, ...]], extents: Sequence[int]) -> Axes:
    shape = [math.prod(own) for own in cut(extents, [len(group) for group in groups])]
    return Axes(tuple(groups), tuple(extents), tuple(shape))


def show(groups: Sequence[Sequence[Mode]]) -> str:
    texts = [" ".join([str(mode) for mode in group]) for group in groups]
    return " ".join([text if len(group) == 1 else f"({text})" for text, group in zip(texts, groups)])


def has_groups(subscripts: Any) -> bool:
    return isinstance(subscripts, str) and "(" in subscripts


def checked_sizes(sizes: Any, symbolic: Sequence[type] = ()) -> Sizes:
    """A size of a `symbolic` type is a tracer's extent. Reading it would fix it in the recorded program."""
    if sizes is None:
        return ()
    if not isinstance(sizes, (dict, Mapping)):
        raise OptionError(f"sizes maps names of axes to their extents, such as {{'p': 2}}, not {sizes!r:.80}")
    return tuple([(name, size if type(size) in symbolic else _size(name, size)) for name, size in sizes.items()])


def _size(name: Any, size: Any) -> int:
    try:
        extent = size if type(size) is int else operator.index(size)
    except TypeError:
        extent = -1
    if isinstance(size, bool) or not 0 <= extent < 2**63:
        raise OptionError(f"the size of axis {name!r:.80} must be an integer from 0 to 2**63 - 1")
    return extent


def check_sizes(sizes: Sizes, extents: Mapping[Any, int]) -> None:
    for name, size in sizes:
        if name not in extents:
            raise SubscriptError(f"sizes names axis {name!r:.80}, which is in no operand")
        if extents[name] != size:
            raise ShapeError(f"axis {name!r} has extent {extents[name]} in the operands but {size} in sizes")


def read(subscripts: str, sizes: Sizes) -> list[list[Group]]:
    """The groups of each operand as they are written, and then the output's."""
    if len(subscripts) > notation.MAX_CHARACTERS:
        raise SubscriptError(f"the subscripts are past the limit of {notation.MAX_CHARACTERS:,} characters")
    sides = subscripts.split("->")
    if len(sides) != 2:
        raise SubscriptError(f"{subscripts!r:.80} has a group, so it needs one '->' and an output")
    notation.check_operand_count(sides[0].count(",") + 1)
    texts = [*sides[0].split(","), sides[1]]
    has_words = any(len(text.split()) > 1 for text in texts) or any(len(str(name)) > 1 for name, _ in sizes)
    return [_read_term(text.strip(), has_words) for text in texts]


def _read_term(text: str, has_words: bool) -> list[Group]:
    words = text.replace("(", " ( ").replace(")", " ) ").replace(_ELLIPSIS, " ... ").split()
    tokens = [token for word in words for token in ([word] if has_words or word == _ELLIPSIS else list(word))]
    _check_count(len(tokens) - tokens.count("(") - tokens.count(")"))
    if tokens.count(_ELLIPSIS) > 1:
        raise SubscriptError(f"{text!r:.80} has more than one ellipsis")
    groups: list[Group] = []
    is_open = False
    for token in tokens:
        if token in ("(", ")"):
            if is_open == (token == "("):
                raise SubscriptError(f"{text!r:.80} has parentheses that are nested or do not match")
            is_open = not is_open
            groups += [()] if is_open else []
        elif token != _ELLIPSIS and not (token.isidentifier() if has_words else token.isalpha() or not token.isascii()):
            raise SubscriptError(f"{token!r:.80} in {text!r:.80} cannot name an axis; an axis of extent 1 is '()'")
        elif is_open:
            groups[-1] = (*groups[-1], token)
        else:
            groups.append((token,))
    if is_open:
        raise SubscriptError(f"{text!r:.80} has a '(' that is not closed")
    _check_count(len(groups))
    return groups


def _check_count(count: int) -> None:
    if count > notation.MAX_MODES:
        raise SubscriptError(f"a tensor has more than the limit of {notation.MAX_MODES:,} modes")


def _expanded(term: Sequence[Group], hidden: int, is_merged: bool = False) -> list[Group]:
    """The axes under an ellipsis are named as in plain subscripts."""
    under = [f"...{place}" for place in range(hidden, 0, -1)]
    groups: list[Group] = []
    for group in term:
        if group == (_ELLIPSIS,) and not is_merged:
            groups += [(name,) for name in under]
        else:
            groups.append(tuple([name for label in group for name in (under if label == _ELLIPSIS else [label])]))
    return groups


def resolve(subscripts: str, shapes: Sequence[Sequence[int]], sizes: Sizes) -> Grouping:
    """Every mode's place and extent."""
    written = read(subscripts, sizes)
    texts = subscripts.replace("->", ",").split(",")
    if len(written) - 1 != len(shapes):
        raise SubscriptError(f"the subscripts name {len(written) - 1} operand(s) but {len(shapes)} were passed")
    terms, most_hidden = [], 0
    for position, shape in enumerate(shapes):
        term = written[position]
        if _is_ellipsis_grouped(texts[position]):
            raise SubscriptError(f"operand {position} has '...' in a group; only the output can merge those axes")
        named = len([group for group in term if group != (_ELLIPSIS,)])
        hidden = len(shape) - named
        if hidden < 0 or (hidden > 0 and named == len(term)):
            raise SubscriptError(
                f"{show(term)!r:.200} has {named} axes but operand {position} has shape {tuple(shape)}"
            )
        terms.append(_expanded(term, hidden))
        most_hidden = max(most_hidden, hidden)
    if most_hidden and _ELLIPSIS not in texts[-1]:
        raise SubscriptError(f"the operands have {most_hidden} mode(s) under '...', so the output needs '...' too")
    output = _expanded(written[-1], most_hidden, _is_ellipsis_grouped(texts[-1]))

    extents, inputs = _infer(terms, shapes, sizes), []
    for term, shape in zip(terms, shapes):
        own = [n if len(group) == 1 else extents[name] for group, n in zip(term, shape) for name in group]
        inputs.append(Axes(tuple(term), tuple(own), tuple(shape)))
    names = [name for group in output for name in group]
    for name in names:
        if name not in extents:
            raise SubscriptError(f"axis {name!r:.80} of the output {show(output)!r:.200} is in no operand")
        if names.count(name) > 1:
            raise SubscriptError(f"axis {name!r:.80} is repeated in the output {show(output)!r:.200}")
    return Grouping(tuple(inputs), axes_of(output, [extents[name] for name in names]))


def _is_ellipsis_grouped(text: str) -> bool:
    before = text.partition(_ELLIPSIS)[0]
    return _ELLIPSIS in text and before.count("(") > before.count(")")


def _infer(terms: Sequence[Sequence[Group]], shapes: Sequence[Sequence[int]], sizes: Sizes) -> dict[Any, int]:
    """Each mode's extent. An axis of its own broadcasts if its extent is 1, and a mode in a group does not."""
    known: dict[Any, int] = {}
    source, ones, splits = {}, [], []
    for position, (term, shape) in enumerate(zip(terms, shapes)):
        own: dict[str, int] = {}
        for group, extent in zip(term, shape):
            if len(group) != 1:
                splits.append((group, extent, position))
            elif own.setdefault(group[0], extent) != extent:
                raise ShapeError(
                    f"axis {group[0]!r} has both extent {own[group[0]]} and {extent} in operand {position}"
                )
            elif extent == 1:
                ones.append(group[0])
            elif group[0] not in known:
                known[group[0]], source[group[0]] = extent, position
            elif known[group[0]] != extent:
                raise ShapeError(
                    f"axis {group[0]!r} has extent {known[group[0]]} in operand {source[group[0]]} "
                    f"but {extent} in operand {position}"
                )
    uses: dict[Any, list[int]] = {}
    for number, split in enumerate(splits):
        for name in split[0]:
            uses.setdefault(name, []).append(number)
    # A size stands for an extent only in a group. Elsewhere it is checked.
    known.update({name: size for name, size in sizes if name in uses and name not in known})
    check_sizes(sizes, {**dict.fromkeys(ones, 1), **known})

    _propagate(splits, uses, known)
    # An extent of 1 is believed last, since it may be broadcast.
    known.update({name: 1 for name in ones if name not in known})
    _propagate(splits, uses, known)
    for group, extent, position in splits:
        unknown = [repr(name) for name in dict.fromkeys(group) if name not in known]
        if unknown:
            raise ShapeError(
                f"the size of {' and '.join(unknown):.200} in {show([group])!r:.200} cannot be inferred from its "
                f"extent {extent} in operand {position}; give more of its axes in sizes"
            )
    return known


def _propagate(splits: Sequence[tuple[Group, int, int]], uses: Mapping[Any, list[int]], known: dict[Any, int]) -> None:
    """Solve each group that lacks one extent, and check each that lacks none."""
    lacking = [len([name for name in split[0] if name not in known]) for split in splits]
    ready = [number for number, count in enumerate(lacking) if count <= 1][::-1]
    while ready:
        group, extent, position = splits[ready.pop()]
        unknown = [name for name in group if name not in known]
        product = math.prod([known[name] for name in group if name in known])
        if (extent % product != 0) if unknown and product != 0 else extent != product:
            given = " * ".join([f"{name}={known[name]}" for name in group if name in known]) or "1"
            raise ShapeError(
                f"axis {show([group])!r:.200} has extent {extent} in operand {position}, "
                + (f"which {given:.200} does not divide" if unknown else f"which is not {given:.200}")
            )
        if unknown and product != 0:
            known[unknown[0]] = extent // product
            for number in uses[unknown[0]]:
                lacking[number] -= 1
                ready += [number] if lacking[number] == 1 else []
