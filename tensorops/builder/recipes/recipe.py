"""What the recipes of both devices share: from a call's arrays to a form, and from the form to an executable."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.layout import Layout
from ...core.options import Options
from ...core.problem import Scaling
from ...planner.paths.step_tree import StepTree
from ...planner.request import scalar_type
from ...program.launches import LaunchRecord
from ...program.steps import Choices, Program
from ...runtime.linking import Executable
from .order import quick_tree
from .structure import MOST_FORMS, Look, Structure

_NO_CHOICES = Choices(())


class Successor(NamedTuple):
    """An executable that is likely to be quicker, and that the caller's thread can make."""

    make: Callable[[], Executable | None]
    setup_seconds: float


class Bound(NamedTuple):
    """A recipe for one set of extents."""

    executable: Executable
    seconds: float  # a rough estimate
    spare_seconds: float  # what a plan might save of that
    awaits_kernels: bool = False  # the framework stands in for kernels that are being compiled
    successor: Successor | None = None


class Recipe:
    """A form is the recipe's choices for a range of extents: the path, and how each step runs."""

    def __init__(
        self, structure: Structure, looks: Sequence[Look], options: Options, scaling: Scaling, order: str
    ) -> None:
        self.structure, self.looks, self.options, self.scaling, self.order = structure, looks, options, scaling, order
        self.scalar_type = scalar_type(structure.dtype, structure.result_type)
        self._forms: dict[Any, Any] = {}

    def bind(self, layouts: Sequence[Layout], result: Layout | None = None) -> Bound | None:
        """`layouts` are the operands' and then out's. None leaves the call to the planner.

        `result` fixes the layout of a result whose order is free.
        """
        raise NotImplementedError

    def _remember(self, key: Any, form: Any) -> Any:
        if len(self._forms) >= MOST_FORMS:
            self._forms.clear()
        self._forms[key] = form
        return form

    def _tree(self, extents: Sequence[int]) -> StepTree:
        structure = self.structure
        terms = list(map(structure.modes, structure.terms))
        return quick_tree(terms, structure.modes(structure.output), extents, self.options.optimize)


def executable_of(records: Sequence[LaunchRecord], result: Layout, workspace_bytes: int) -> Executable:
    return Executable(Program((), {}, (), workspace_bytes, result, _NO_CHOICES), records, records, workspace_bytes)
