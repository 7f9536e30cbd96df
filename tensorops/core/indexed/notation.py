"""Subscripts with indexed axes, as in "p,c[p]n->r[p]n", and the extent of each mode."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .. import notation
from ..errors import OptionError, ShapeError, SubscriptError
from ..notation import Mode
from .expression import Expression, Lookup, distinct

_INDEXED_AXIS = re.compile(r"(?<!\w)(\w*)\[([^\[\],>]*)\]")
# While the plain parser reads the subscripts, characters from here on stand for indexed axes. They are letters.
_FIRST_STAND_IN = 0x4E00

Shapes = Sequence[Sequence[int]]


def _index_before(word: str, names: Collection[str], written: str) -> str:
    """In "bs[e]" the letter b is a mode, unless an index has the longer name."""
    if not word:
        raise SubscriptError(f"{written!r:.80} needs the name of an index before its bracket, as in 's[e]'")
    if not (fitting := [name for name in names if word.endswith(name)]):
        raise SubscriptError(f"{written!r:.80} needs index {word!r:.80}, but indices= has only {list(names)!r:.200}")
    return max(fitting, key=len)


def _check_text(subscripts: Any, operand_count: int, names: Collection[Any]) -> None:
    if not isinstance(subscripts, str):
        raise SubscriptError("indices need subscripts in a string, such as 's[e]u->eu', and not the interleaved form")
    if len(subscripts) > notation.MAX_CHARACTERS or subscripts.count("[") > notation.MAX_MODES:
        limits = f"{notation.MAX_CHARACTERS:,} characters or {notation.MAX_MODES:,} indexed axes"
        raise SubscriptError(f"the subscripts are past the limit of {limits}")
    if "(" in subscripts:
        raise SubscriptError("axes that split and merge cannot be combined with indices; reshape the arrays")
    if subscripts.count("->") != 1:
        raise SubscriptError(f"{subscripts!r:.80} has indices, so it needs one '->' and an output")
    if (named := subscripts.partition("->")[0].count(",") + 1) != operand_count:
        raise SubscriptError(f"the subscripts name {named} operand(s) but {operand_count} were passed")
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise OptionError(f"an index is named by a letter or a word, not by {name!r:.80}")


def _check_rank(name: str, inside: str, rank: int) -> None:
    """Its modes may yet prove to be letters or words."""
    text = inside.replace("...", " ")
    letters, words = len(text.replace(" ", "")), len(text.split())
    if rank not in (letters, words) and not ("..." in inside and rank > words):
        raise ShapeError(f"index {name!r} has {rank} axes, which does not fit '{name}[{inside:.80}]'")


class Notation:
    """Subscripts, read for operands and indices of certain ranks.

    The picked modes come first, in the order in which they are written. So a list with an item for each indexed axis
    is indexed by its mode.
    """

    def __init__(self, subscripts: str, ranks: Sequence[int], index_ranks: Mapping[str, int]) -> None:
        _check_text(subscripts, len(ranks), index_ranks)
        unused = (letter for letter in map(chr, itertools.count(_FIRST_STAND_IN)) if letter not in subscripts)
        axes: dict[str, tuple[str, str]] = {}  # for each stand-in: the index, and what its brackets hold
        space = " " * (" " in subscripts)

        def replace(match: re.Match[str]) -> str:
            name, stand_in = _index_before(match[1], index_ranks, match[0]), next(unused)
            _check_rank(name, match[2], index_ranks[name])
            axes[stand_in] = name, match[2]
            return match[1].removesuffix(name) + space + stand_in + space

        inputs, output = _INDEXED_AXIS.sub(replace, subscripts).split("->")
        if {"[", "]"}.intersection(inputs + output):
            raise SubscriptError(f"{subscripts!r:.80} has brackets that are nested or do not match")
        self.index_names = tuple(name for name, _ in axes.values())
        for name in set(index_ranks).difference(self.index_names):
            raise SubscriptError(
                f"indices has {name!r:.80}, but no axis of {subscripts!r:.80} is written '{name}[...]'"
            )

        # Each index is read as one more operand. A last one has the output's stand-ins, which must be in some operand.
        scattered = [stand_in for stand_in in axes if stand_in in output]
        texts = [inputs, *(inside for _, inside in axes.values()), space.join(scattered)]
        all_ranks = [*ranks, *(index_ranks[name] for name in self.index_names), len(scattered)]
        try:
            terms, kept = notation.parse(",".join(texts) + "->" + output, [(1,) * rank for rank in all_ranks])
        except SubscriptError as error:
            message = str(error).translate({ord(key): f"{name}[{inside}]" for key, (name, inside) in axes.items()})
            for position, name in enumerate(self.index_names, len(ranks)):
                message = message.replace(f"operand {position} ", f"index {name!r} ")
            raise SubscriptError(re.sub(r"shape \(([1, ]*)\)", lambda m: f"{m[1].count('1')} axes", message)) from None

        labels = list(dict.fromkeys([*axes, *(label for term in terms for label in term)]))
        number = {label: n for n, label in enumerate(labels)}
        *numbered, _, result = (tuple([number[label] for label in term]) for term in (*terms, kept))
        lookups = tuple(Lookup(picked, modes) for picked, modes in enumerate(numbered[len(ranks) :]))
        self.expression = Expression(tuple(numbered[: len(ranks)]), result, lookups)
        self.names: tuple[Mode, ...] = (*self.index_names, *labels[len(axes) :])
        self._axis_modes = [mode for term in numbered for mode in term]
        self._first_axes = [self._axis_modes.index(m) if m in self._axis_modes else -1 for m in range(len(labels))]
        self._scattered = [lookup.picked for lookup in self.expression.lookups_in(result)]
        self._modes_named: dict[Mode, list[int]] = {}
        for mode, label in enumerate(self.names):
            if mode < len(axes) or label not in index_ranks:
                self._modes_named.setdefault(label, []).append(mode)

    def fitted(
        self, shapes: Shapes, index_shapes: Shapes, stated: Sequence[tuple[Mode, int, str]], out_shape: Any = None
    ) -> tuple[Expression, list[int]]:
        """Give the expression and each mode's extent. There is an index's shape for each indexed axis.

        Each of `stated` is a name, its extent, and who says so. Extents may be a tracer's symbols, so none is hashed.
        """
        expression, lengths = self.expression, [*itertools.chain(*shapes, *index_shapes), None]
        extents: list[Any] = [lengths[axis] for axis in self._first_axes]
        if [extents[mode] for mode in self._axis_modes] != lengths[:-1]:
            expression, extents = self._broadcast(shapes, index_shapes)
        for name, size, source in stated:
            if name not in self._modes_named:
                raise SubscriptError(f"sizes names {name!r:.80}, which is neither an index nor a mode")
            for mode in self._modes_named[name]:
                if extents[mode] is None:
                    extents[mode] = size
                elif extents[mode] != size:
                    subject = f"an axis of index {name!r}" if mode < len(self.index_names) else f"mode {name!r}"
                    raise ShapeError(f"{subject} has extent {extents[mode]}, but {source} gives it {size}")
        for mode in self._scattered:
            if extents[mode] is None:
                extents[mode] = self._inferred(mode, extents, out_shape)
        if out_shape is not None and tuple(out_shape) != (shape := tuple([extents[m] for m in expression.output])):
            shown = expression.show_term(expression.output, self.names)
            raise ShapeError(f"out has shape {tuple(out_shape)} but the result {shown!r} has {shape}")
        return expression, extents

    def _inferred(self, mode: int, extents: Sequence[Any], out_shape: Any) -> int:
        name, output = self.names[mode], self.expression.output
        if out_shape is not None and len(out_shape) == len(output):
            return out_shape[output.index(mode)]
        known = [extents[other] for other in self._modes_named[name] if other not in self._scattered]
        if not known or any(extent != known[0] for extent in known):
            raise ShapeError(
                f"the extent of the output's axis of index {name!r} cannot be known; "
                f"give it as sizes={{{name!r}: ...}}, or pass an Index or an out with {len(output)} axes"
            )
        return known[0]

    def _broadcast(self, shapes: Shapes, index_shapes: Shapes) -> tuple[Expression, list[int]]:
        """An operand's axis of extent 1 gets a mode of its own, where others are longer. No index broadcasts."""
        expression, names = self.expression, self.names
        extents: list[Any] = [None] * len(names)
        sources = [""] * len(names)

        def take(term: Sequence[int], shape: Sequence[int], source: str, may_broadcast: bool) -> None:
            for mode, extent in zip(term, shape):
                if may_broadcast and all(n == 1 for other, n in zip(term, shape) if other == mode):
                    continue
                if extents[mode] is None:
                    extents[mode], sources[mode] = extent, source
                elif extents[mode] != extent:
                    raise ShapeError(
                        f"mode {names[mode]!r} has extent {extents[mode]} in {sources[mode]} but {extent} in {source}"
                    )

        for position, (term, shape) in enumerate(zip(expression.terms, shapes)):
            take(term, shape, f"operand {position} ({expression.show_term(term, names)!r}, shape {tuple(shape)})", True)
        for (picked, modes), shape in zip(expression.lookups, index_shapes):
            take(modes, shape, f"index {names[picked]!r} (shape {tuple(shape)})", False)
        extents = [1 if n is None and mode not in self._scattered else n for mode, n in enumerate(extents)]
        terms = []
        for term, shape in zip(expression.terms, shapes):
            short = distinct(mode for mode, extent in zip(term, shape) if extent != extents[mode])
            terms.append(tuple([len(extents) + short.index(mode) if mode in short else mode for mode in term]))
            extents += [1] * len(short)
        return expression._replace(terms=tuple(terms)), extents

    def names_in(self, expression: Expression) -> tuple[Mode, ...]:
        """Give the labels of an expression that `fitted` gave, whose broadcast axes have modes of their own."""
        pairs = zip(itertools.chain(*expression.terms), itertools.chain(*self.expression.terms))
        added = {mode: self.names[written] for mode, written in pairs if mode != written}
        return (*self.names, *(added[mode] for mode in sorted(added)))
