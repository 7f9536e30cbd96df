"""Cutting a contraction with indexed axes into steps: a tree whose nodes are fused loops or dense contractions.

Most run as one fused step. A cut pays where a part is a matrix product, or is far smaller than the whole.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ...core import dtypes
from ...core.errors import OutOfMemoryError
from ...core.indexed.expression import Expression, Term, distinct
from ...core.units import format_bytes
from .nodes import DENSE, Node, Setting, Source, offers

# The estimates are rough, so a cut must promise this share of a single step's time, or less.
_MARGIN = 0.7
_MOST_OPERANDS_TO_CUT = 8

Solver = Callable[[Expression, Sequence[Source]], Node]


def _within(expression: Expression, terms: Sequence[Term], output: Term) -> Expression:
    """Give a part of the expression, with the lookups of its tensors."""
    return Expression(tuple(terms), output, expression.lookups_in(*terms, output))


def _rows_last(expression: Expression, modes: Sequence[int]) -> Term:
    """Lay an intermediate out so that what an index reads or writes is a row without gaps."""
    outer = {mode for picked, own in expression.lookups for mode in (picked, *own)}
    return tuple(sorted(distinct(modes), key=lambda mode: mode not in outer))


def _first(
    expression: Expression, inputs: Sequence[Source], chosen: Sequence[int], looks_up: bool, solve: Solver
) -> Node | None:
    """Contract some operands first. Unless that `looks_up`, their indexed axes pass whole to its result."""
    terms = [expression.terms[n] for n in chosen]
    others = [n for n in range(len(inputs)) if n not in chosen]
    needed = set(expression.spanned(expression.output, *[expression.terms[n] for n in others]))
    if looks_up:
        modes = expression.spanned(*terms)
    else:
        modes = distinct(itertools.chain(*terms))
        needed.update(*((picked, *own) for picked, own in expression.lookups_in(*terms)))
    in_order = (mode for mode in (*expression.spanned(expression.output), *modes) if mode in modes and mode in needed)
    result = _rows_last(expression, list(in_order))
    part = _within(expression, terms, result) if looks_up else Expression(tuple(terms), result)
    rest = _within(expression, [result, *[expression.terms[n] for n in others]], expression.output)
    is_only_a_copy = len(terms) == 1 and not part.lookups and len(result) == len(modes)
    if is_only_a_copy or (not others and not rest.lookups):
        return None
    return solve(rest, [solve(part, [inputs[n] for n in chosen]), *[inputs[n] for n in others]])


def _last(expression: Expression, inputs: Sequence[Source], chosen: int, solve: Solver) -> Node | None:
    """Contract one operand with what the others have scattered."""
    term, scatters = expression.terms[chosen], expression.lookups_in(expression.output)
    terms = [own for n, own in enumerate(expression.terms) if n != chosen]
    if not terms or not scatters or expression.lookups_in(term):
        return None
    present = set(expression.spanned(*terms)).union(*((picked, *own) for picked, own in scatters))
    result = _rows_last(expression, [mode for mode in (*expression.output, *term) if mode in present])
    part = solve(_within(expression, terms, result), [own for n, own in enumerate(inputs) if n != chosen])
    return solve(Expression((result, term), expression.output), [part, inputs[chosen]])


def _cuts(expression: Expression, inputs: Sequence[Source]) -> Iterator[Callable[[Solver], Node | None]]:
    every = range(len(inputs))
    for chosen in dict.fromkeys([*itertools.combinations(every, 1), *itertools.combinations(every, 2), tuple(every)]):
        yield partial(_first, expression, inputs, chosen, True)
        if expression.lookups_in(*[expression.terms[n] for n in chosen]):
            yield partial(_first, expression, inputs, chosen, False)
    for position in every:
        yield partial(_last, expression, inputs, position)


class _Search:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def _rank(self, node: Node) -> tuple[int, float]:
        limit = self._setting.memory_limit
        return 0 if limit is None else max(node.peak_bytes - limit, 0), node.total_seconds

    def only(self, expression: Expression, inputs: Sequence[Source], dtype: str) -> Node:
        """Give the one step of a dense expression, or of one with one operand."""
        return min(offers(expression, inputs, dtype, self._setting), key=self._rank)

    def _gathered(self, expression: Expression, term: Term, source: Source) -> tuple[Term, Source]:
        if not expression.lookups_in(term):
            return term, source
        gather = _within(expression, [term], expression.spanned(term))
        return gather.output, self.only(gather, [source], self._setting.type_of(source))

    def in_passes(self, expression: Expression, inputs: Sequence[Source]) -> Node:
        """Gather each operand, contract densely, and scatter. Any expression can run so."""
        terms, gathered = zip(*map(partial(self._gathered, expression), expression.terms, inputs))
        held = self._setting.held
        if not expression.lookups_in(expression.output):
            return self.only(Expression(terms, expression.output), gathered, held)
        result = tuple([mode for mode in expression.spanned(expression.output) if any(mode in term for term in terms)])
        product = self.only(Expression(terms, result), gathered, held)
        return self.only(_within(expression, [result], expression.output), [product], held)

    def uncut(self, expression: Expression, inputs: Sequence[Source]) -> Node:
        found = offers(expression, inputs, self._setting.held, self._setting)
        if expression.lookups and len(inputs) > 1:
            found.append(self.in_passes(expression, inputs))
        return min(found, key=self._rank)

    def best(self, expression: Expression, inputs: Sequence[Source]) -> Node:
        """Take the cut that is best if neither part is cut further, and then do the same in each part."""
        whole = self.uncut(expression, inputs)
        if not expression.lookups or len(inputs) > _MOST_OPERANDS_TO_CUT:
            return whole
        # The steps that made the inputs are the same in every case, and would hide what a cut saves.
        earlier = sum([source.total_seconds for source in inputs if isinstance(source, Node)])
        excess, seconds = self._rank(whole)
        margin = _MARGIN if whole.expression == expression else 1
        bar, winner = (excess, earlier + margin * (seconds - earlier)), None
        for cut in _cuts(expression, inputs):
            if (node := cut(self.uncut)) and (rank := self._rank(node)) < bar:
                bar, winner = rank, cut
        return (winner and winner(self.best)) or whole

    def cast(self, source: Source, term: Term, dtype: str) -> Node:
        return self.only(Expression((term,), distinct(term)), [source], dtype)

    def converted(self, expression: Expression) -> tuple[Expression, list[Source]]:
        """Cast the operands that a step could not read as they are. Of a large table, only the rows that are read."""
        setting, terms, inputs = self._setting, list(expression.terms), list[Source](range(len(expression.terms)))
        for n, given in enumerate(setting.types):
            casts = [setting.dtype] * (not dtypes.can_cast(given, setting.dtype))
            casts += [setting.held] * (setting.has_one_type and (casts or [given]) != [setting.held])
            if casts and setting.volume(expression.spanned(terms[n])) < setting.volume(terms[n]):
                terms[n], inputs[n] = self._gathered(expression, terms[n], inputs[n])
            for dtype in casts:
                terms[n], inputs[n] = distinct(terms[n]), self.cast(inputs[n], terms[n], dtype)
        return _within(expression, terms, expression.output), inputs


def tree_of(expression: Expression, setting: Setting, is_in_passes: bool = False) -> Node:
    """`is_in_passes` leaves the whole order of contraction to the dense step, for a user who has given one."""
    search = _Search(setting)
    only_gathers = set(expression.looped) == set(expression.output) and list(setting.types) == [setting.dtype]
    if only_gathers:  # Its elements need no wider type.
        return search.only(expression, [0], setting.dtype)
    root = (search.in_passes if is_in_passes else search.best)(*search.converted(expression))
    if root.dtype != setting.dtype:
        reads_wider = any(not dtypes.can_cast(setting.type_of(source), setting.dtype) for source in root.inputs)
        if (root.method == DENSE or not setting.is_gpu) and reads_wider:
            root = search.cast(root, expression.output, setting.dtype)._replace(only_rounds=True)
        else:
            root = root._replace(dtype=setting.dtype)
    if setting.memory_limit is not None and root.peak_bytes > setting.memory_limit:
        raise OutOfMemoryError(
            f"the steps need {format_bytes(root.peak_bytes)} but memory_limit is {format_bytes(setting.memory_limit)}, "
            "and a contraction with indices is not cut into slices; raise the limit"
        )
    return root
