"""What the recipes of both devices share: from a call's arrays to a form, and from the form to an executable."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import caches
from ...core import dtypes
from ...core.layout import Layout, axis_order
from ...core.notation import show_subscripts
from ...core.options import Options
from ...core.problem import Problem, Scaling
from ...core.units import round_up
from ...engines.base import Candidate
from ...planner.paths.quick import quick_tree
from ...planner.paths.step_tree import StepTree
from ...planner.request import scalar_type
from ...program.arena import ARENA_ALIGNMENT
from ...program.launches import WORKSPACE, LaunchRecord
from ...program.steps import Choices, Program, Task
from ...runtime.linking import Executable
from ...runtime.marks import is_marking, with_marks
from .structure import MOST_ELEMENTS, StrideOrder, Structure
from .values import CallNumbers, Temporary, Value, packed_strides

_NO_CHOICES = Choices(())
# The most forms that one recipe keeps.
_MOST_FORMS = 256


class Prepared(NamedTuple):
    """A recipe for one set of extents."""

    executable: Executable
    seconds: float  # a rough estimate
    spare_seconds: float  # what a plan might save of that
    awaits_kernels: bool = False  # the framework stands in for kernels that are being compiled


class Recipe:
    """A form is the recipe's choices for a range of extents: the path, and how each step runs."""

    def __init__(
        self, structure: Structure, stride_orders: Sequence[StrideOrder], options: Options, scaling: Scaling, order: str
    ) -> None:
        self.structure, self.stride_orders, self.options, self.scaling, self.order = (
            structure,
            stride_orders,
            options,
            scaling,
            order,
        )
        self.scalar_type = scalar_type(structure.dtype, structure.result_type)
        self._forms: caches.Bounded[Any, Any] = caches.Bounded(_MOST_FORMS)
        self._terms = [*structure.terms, *[structure.output] * structure.has_out]

    def bind(self, layouts: Sequence[Layout], result: Layout | None = None) -> Prepared | None:
        """`layouts` are the operands' and then out's. None leaves the call to the planner.

        `result` fixes the layout of a result whose order is free.
        """
        raise NotImplementedError

    def _tree(self, extents: Sequence[int]) -> StepTree:
        structure = self.structure
        terms = list(map(structure.modes, structure.terms))
        return quick_tree(terms, structure.modes(structure.output), extents, self.options.optimize)

    def _given(self, number: int, conj: bool) -> Value:
        """Describe an operand, or out."""
        stride_order, term = self.stride_orders[number], self._terms[number]
        modes = self.structure.modes([term[axis] for axis in stride_order.axes])
        is_diagonal = len(modes) < len(stride_order.axes)
        gaps = frozenset(modes if is_diagonal else [term[axis] for axis in stride_order.gaps])
        return Value(
            number,
            modes,
            stride_order.dtype,
            gaps,
            stride_order.is_orderly and not is_diagonal,
            conj,
            stride_order.alignment,
        )

    def _result_order(self, result: Layout | None) -> tuple[int, ...]:
        """List a fresh result's modes, fastest first."""
        output = self.structure.output
        axes = result.fastest_first if result else axis_order(len(output), self.order)
        return self.structure.modes([output[axis] for axis in axes])

    def _numbers(self, layouts: Sequence[Layout], extents: Sequence[int], order: tuple[int, ...] | None) -> CallNumbers:
        """Give the operands' strides and the result's. A fresh result has its modes in `order`."""
        strides = []
        for term, layout in zip(self._terms, layouts):
            own, itemsize = dict.fromkeys(term, 0), dtypes.ITEMSIZE[layout.dtype]
            for mode, stride in zip(term, layout.byte_strides):
                own[mode] += stride // itemsize
            strides.append(own)
        if not self.structure.has_out:
            strides.append(packed_strides(((order or (), 1),), extents)[0])
        return CallNumbers(extents, strides)

    def _placed(self, numbers: CallNumbers, temporaries: Sequence[Temporary]) -> CallNumbers | None:
        """Add the temporaries' strides, and a place for every value. None if one is too large."""
        strides, slot_bytes = list(numbers.strides), [0] * len(temporaries)
        for groups, itemsize, slot in temporaries:
            own, elements = packed_strides(groups, numbers.extents)
            strides.append(own)
            if elements >= MOST_ELEMENTS:
                return None
            if slot >= 0:
                slot_bytes[slot] = max(slot_bytes[slot], round_up(elements * itemsize, ARENA_ALIGNMENT))
        count = len(self.structure.terms)
        places = [(number, 0) for number in range(count + 1)]
        places += [(WORKSPACE, sum(slot_bytes[:slot])) if slot >= 0 else (count, 0) for _, _, slot in temporaries]
        return CallNumbers(numbers.extents, strides, places, sum(slot_bytes))

    def _fresh_result(self, extents: Sequence[int], strides: dict[int, int]) -> Layout:
        output, dtype = self.structure.output, self.structure.dtype
        shape = tuple([extents[mode] for mode in output])
        if self.structure.one not in output:
            return Layout(shape, tuple([strides[mode] * dtypes.ITEMSIZE[dtype] for mode in output]), dtype)
        # Axes of extent 1 take the strides that a fresh array would give them.
        axes = axis_order(len(shape), self.order)
        by_stride = iter(sorted((a for a in axes if shape[a] > 1), key=lambda a: strides[output[a]]))
        return Layout.dense(shape, dtype, [next(by_stride) if shape[a] > 1 else a for a in axes])

    def _task(self, values: Sequence[Value], problem: Problem, engine: str, name: str, seconds: float) -> Task:
        """Describe a step. Its values end with its output."""
        terms = [[self.structure.names[mode] for mode in value.modes[::-1]] for value in values]
        return Task(problem, Candidate(engine, name, seconds, None), (), show_subscripts(terms[:-1], terms[-1]))


def executable_of(
    records: Sequence[LaunchRecord], result: Layout, workspace_bytes: int, describer: Callable[[], Sequence[Task]]
) -> Executable:
    records = with_marks(records, describer()) if is_marking() else records
    program = Program((), {}, (), workspace_bytes, (result,), _NO_CHOICES)
    return Executable(program, records, records, workspace_bytes, describer=describer)
