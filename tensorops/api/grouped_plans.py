"""Plans whose axes split and merge: a plain plan, called on views."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..builder import saved
from ..calls.batches import iterable
from ..calls.batches.streamed import is_streamed
from ..core import groups
from ..core.errors import SubscriptError
from ..core.groups import Grouping
from . import views
from .plans import Plan


def saved_grouping(stored: saved.Saved) -> Grouping:
    specification = stored.definition.specification
    *inputs, output = (
        groups.axes_of(groups.cut(tensor.modes, counts), tensor.extents)
        for tensor, counts in zip((*specification.inputs, specification.output), stored.groups)
    )
    return Grouping(tuple(inputs), output)


def with_saved_groups(plan: Plan, stored: saved.Saved) -> Plan:
    return GroupedPlan(plan, saved_grouping(stored), stored.constants) if stored.groups else plan


class GroupedPlan(Plan):
    """The result of `plain` must lie so that the modes of each group merge."""

    def __init__(self, plain: Plan, grouping: Grouping, constants: Sequence[int]) -> None:
        self._compiler, self._primary, self._note = plain._compiler, plain._primary, plain._note
        self._plain, self._grouping, self._output = plain, grouping, grouping.output
        held = set(constants)
        self._variables = tuple((axes, f"operand {n}") for n, axes in enumerate(grouping.inputs) if n not in held)

    def _split(self, operands: Sequence[Any]) -> list[Any]:
        if len(operands) != len(self._variables):
            raise SubscriptError(f"the plan takes {len(self._variables)} operand(s) but {len(operands)} were passed")
        return [views.split(operand, axes, role) for operand, (axes, role) in zip(operands, self._variables)]

    def __call__(self, *operands: Any, out: Any = None, **options: Any) -> Any:
        if out is None:
            answer = self._plain(*self._split(operands), **options)
            if self._compiler.specification.strip_exponent:
                return views.merged(answer[0], self._output), answer[1]
            return views.merged(answer, self._output)
        self._plain(*self._split(operands), out=views.split(out, self._output, "out"), **options)
        return out

    def map(
        self, operand_tuples: Iterable[Sequence[Any]], *, out: Iterable[Any] | None = None, **options: Any
    ) -> list[Any]:
        outs = []

        def split_outs(given: Iterable[Any]) -> Iterator[Any]:
            for array in given:
                outs.append(array)
                yield views.split(array, self._output, "out")

        rows: Iterable[Any] = (self._row(n, row) for n, row in enumerate(iterable(operand_tuples, "operand_tuples")))
        split: Iterable[Any] | None = None if out is None else split_outs(iterable(out, "out"))
        if not is_streamed(operand_tuples) and not is_streamed(out):  # Generators would give up the shared launch.
            rows, split = list(rows), None if split is None else list(split)
        results = self._plain.map(rows, out=split, **options)
        return [views.merged(result, self._output) for result in results] if out is None else outs

    def _row(self, position: int, row: Any) -> Sequence[Any]:
        if not isinstance(row, tuple | list) or len(row) != len(self._variables):
            raise SubscriptError(
                f"entry {position} of operand_tuples must be a tuple of {len(self._variables)} operand(s)"
            )
        return self._split(row)

    @property
    def subscripts(self) -> str:
        return self._grouping.subscripts

    @property
    def shape(self) -> tuple[int, ...]:
        return self._output.shape

    @property
    def path(self) -> list[tuple[int, ...]]:
        return self._plain.path

    @property
    def _operand_names(self) -> list[str]:
        return self._plain._operand_names

    def _saved(self) -> saved.Saved:
        return self._plain._saved()._replace(groups=tuple(a.counts for a in (*self._grouping.inputs, self._output)))
