"""An expression with indexed axes. Each such axis has a mode of its own, whose value an index picks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..notation import Mode

Term = tuple[int, ...]


class Lookup(NamedTuple):
    """The mode `picked` lies on one axis of one tensor. Its value is the position that an index has at `modes`."""

    picked: int
    modes: Term


class Expression(NamedTuple):
    """Modes are numbers. Without its lookup, a picked mode is a mode like any other."""

    terms: tuple[Term, ...]
    output: Term
    lookups: tuple[Lookup, ...] = ()

    def lookups_in(self, *terms: Term) -> tuple[Lookup, ...]:
        return tuple([lookup for lookup in self.lookups if any(lookup.picked in term for term in terms)])

    def spanned(self, *terms: Term) -> Term:
        """Give the modes along which these tensors' elements vary: an index's stand in the place of what it picks."""
        picking = dict(self.lookups)
        return distinct(own for term in terms for mode in term for own in picking.get(mode, (mode,)))

    @property
    def looped(self) -> Term:
        """The modes over which the terms of the sum range."""
        return self.spanned(self.output, *self.terms)

    def transposed(self, position: int) -> "Expression":
        """Give the gradient of an operand, from the result's gradient and then the other operands.

        It has each of the operand's modes once, but for those along which it does not vary.
        """
        terms = (self.output, *self.terms[:position], *self.terms[position + 1 :])
        known = {mode for term in terms for mode in term}.union(*((picked, *modes) for picked, modes in self.lookups))
        return Expression(terms, distinct(mode for mode in self.terms[position] if mode in known), self.lookups)

    def show_term(self, term: Term, names: Sequence[Mode]) -> str:
        """`names` has each mode's label, and for a picked mode the name of its index."""
        picking = dict(self.lookups)
        separator = " " if any(len(str(names[mode])) > 1 for mode in self.spanned(term)) else ""
        labels = [
            f"{names[mode]}[{separator.join(str(names[own]) for own in picking[mode])}]"
            if mode in picking
            else str(names[mode])
            for mode in term
        ]
        return (" " if any(len(str(names[mode])) > 1 for mode in term) else separator).join(labels)

    def show(self, names: Sequence[Mode]) -> str:
        *inputs, output = (self.show_term(term, names) for term in (*self.terms, self.output))
        return ",".join(inputs) + "->" + output


def distinct(modes: Iterable[int]) -> Term:
    return tuple(dict.fromkeys(modes))
