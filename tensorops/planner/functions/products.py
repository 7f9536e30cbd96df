"""Dense products as requests to the planner. A product with one reader joins that reader's tree."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from string import ascii_letters
from typing import NamedTuple

from ...core import dtypes
from ...core.functions.graph import Statement, View
from ...core.functions.windows import Window
from ...core.layout import FULL_ALIGNMENT, Layout
from ...core.options import Options
from ...core.problem import Scaling
from ...core.target import Target
from ...program.steps import Buffer, Choices, Path, Reference, Scalars, Task
from ..paths.step_tree import by_position
from ..planning import Planning
from ..request import Request
from ..routes import Refusals
from .instructions import Stored

_MOST_FACTORS = 256
# A generated kernel that adds to a large result must promise so many times the usual gain. On an H200, those of a (T)
# energy took two to four times their estimates, and cuBLAS a third more than its own.
_DOUBT_OF_ADDING = 4
# Gives the routes that a request must take along a path, or None to leave them to the cost model.
Pins = Callable[[Request, Path], Choices | None]
# Gives a task that runs a request in slices, within so many bytes. Its references are the request's positions.
Slicer = Callable[[Request, Path, int], Task]


class Tree(NamedTuple):
    """Modes are numbered, and the root's axes come first."""

    root: Statement
    factors: list[View]  # each has an axis for each of its modes
    terms: list[tuple[int, ...]]
    conjugated: list[bool]
    extents: list[int]
    path: Path
    members: list[Statement]


def _modes_of(view: View, modes: Sequence[int]) -> list[int] | None:
    """The mode of each axis of the view's statement, if the view does no more than permute them."""
    (shape, strides, offset), own = view.window, Window.dense(view.source.shape)
    found = {(extent, stride): mode for mode, extent, stride in zip(modes, shape, strides) if stride}
    axes = list(zip(own.shape, own.strides))
    is_permuted = not offset and sum(map(bool, strides)) == len(axes) and all(axis in found for axis in axes)
    return [found[axis] for axis in axes] if is_permuted else None


def tree_of(root: Statement, uses: Mapping[Statement, int]) -> Tree:
    tree = Tree(root, [], [], [], list(root.extents), (), [root])
    modes_of = {root: list(range(len(root.extents)))}
    sources: dict[Statement, list[Statement | int]] = {}  # members, and the positions of factors
    for member in tree.members:
        modes, sources[member] = modes_of[member], []
        for view, is_conjugated in zip(member.views, member.detail):
            inner = view.source
            is_alike = inner.op == "dense" and inner.dtype == root.dtype and inner.is_constant == root.is_constant
            may_join = is_alike and uses[inner] == 1 and not is_conjugated and len(tree.members) < _MOST_FACTORS
            if may_join and (kept := _modes_of(view, modes)) is not None:
                summed = inner.extents[len(kept) :]
                modes_of[inner] = [*kept, *range(len(tree.extents), len(tree.extents) + len(summed))]
                tree.extents.extend(summed)
                tree.members.append(inner)
                sources[member].append(inner)
            else:
                axes = [axis for axis, stride in enumerate(view.window.strides) if stride]
                sources[member].append(len(tree.factors))
                tree.factors.append(View(inner, view.window.permuted(axes)))
                tree.terms.append(tuple(modes[axis] for axis in axes))
                tree.conjugated.append(is_conjugated)
    numbers: dict[Statement | int, int] = {n: n for n in range(len(tree.factors))}
    steps: list[tuple[int, ...]] = []
    for member in sorted(tree.members, key=lambda own: own.serial):
        step = tuple(numbers[source] for source in sources[member])
        steps += [step] * (len(step) == 2)
        numbers[member] = len(tree.factors) + len(steps) - 1 if len(step) == 2 else step[0]
    return tree._replace(path=by_position(steps, len(tree.factors)))


def wanted_order(view: View, reader: Statement, other: Window | None) -> Window | None:
    """The layout in which a statement is a stack of matrices for its reader. `other` is the other factor in memory."""
    window, rank = view.window, len(reader.shape)
    axes = [axis for axis in window.slowest_first if window.strides[axis]]
    if len(reader.views) < 2 or not window.permuted(axes).covers(view.source.size):
        return None
    sibling = reader.views[reader.views[0] == view].window
    leader = other or max(reader.views, key=lambda own: own.window.footprint).window
    batch = [axis for axis in axes if axis < rank and sibling.strides[axis]]
    own = [axis for axis in axes if axis < rank and not sibling.strides[axis]]
    summed = [axis for axis in leader.slowest_first if axis >= rank and axis in axes]
    order = [*batch, *own, *summed] if axes and axes[-1] >= rank else [*batch, *summed, *own]
    return Window.dense(window.permuted(axes).shape, [axes.index(axis) for axis in reversed(order)])


class ProductPlanner:
    def __init__(self, target: Target, options: Options, refusals: Refusals, calls: int, pins: Pins) -> None:
        self._target, self._refusals, self.calls, self._pins = target, refusals, calls, pins
        self._options = Options(engine=options.engine, precision=options.precision)
        self._plannings: dict[tuple[Request, Path], Planning] = {}
        self.alignments: dict[Buffer, int] = {}  # of the call's arrays

    def _layout(self, stored: Stored, conj: bool = False) -> Layout:
        (shape, strides, offset), itemsize = stored.window, dtypes.ITEMSIZE[stored.dtype]
        bits = offset * itemsize | self.alignments.get(stored.buffer, FULL_ALIGNMENT)
        return Layout(shape, tuple(stride * itemsize for stride in strides), stored.dtype, bits & -bits, conj)

    def request(self, tree: Tree, factors: Sequence[Stored], output: Stored | None, scalars: Scalars) -> Request:
        """With no `output`, the planner lays the result out."""
        root, (alpha, beta), count = tree.root, scalars, len(tree.extents)
        is_mostly_adding = beta and all(factor.window.footprint <= root.size for factor in factors)
        return Request(
            tuple(tree.terms),
            tuple(range(len(root.shape))),
            tuple(tree.extents),
            (*ascii_letters[:count], *range(len(ascii_letters), count)),
            tuple(map(self._layout, factors, tree.conjugated)),
            self._layout(output) if output else Layout.dense(root.shape, root.dtype),
            root.dtype,
            scaling=Scaling.BETA if beta else Scaling.ALPHA if alpha != 1 else Scaling.NONE,
            any_order=output is None,
            calls=self.calls // _DOUBT_OF_ADDING if is_mostly_adding else self.calls,
        )

    def _planning(self, request: Request, path: Path) -> Planning:
        if (request, path) not in self._plannings:
            self._plannings[request, path] = Planning(request, self._target, self._options, self._refusals, path)
        return self._plannings[request, path]

    def best_layout(self, request: Request, path: Path) -> Window:
        result = self._planning(request, path).result
        return Window.of(result.shape, result.strides)

    def seconds(self, request: Request, path: Path) -> float:
        return self._planning(request, path).least_seconds()

    def tasks(self, request: Request, path: Path, allowance: float) -> tuple[list[Task], Choices]:
        """Their copies take at most `allowance` bytes, if they can. Their references are the request's positions."""
        planning, pinned = self._planning(request, path), self._pins(request, path)
        decision = planning.choose(allowance, pinned.routes if pinned else ())
        assert decision is not None
        return planning.tasks(decision.chosen), planning.choices(decision.chosen)


def placed(tasks: Sequence[Task], tensors: Sequence[Stored], scalars: Scalars) -> list[Task]:
    """A request's tasks on these tensors, with temporaries of their own."""
    temporaries: dict[Buffer, Buffer] = {}

    def moved(reference: Reference) -> Reference:
        buffer, offset_bytes = reference
        if buffer.position is None:
            return Reference(temporaries.setdefault(buffer, replace(buffer)), offset_bytes)
        stored = tensors[buffer.position]
        return Reference(stored.buffer, offset_bytes + stored.window.offset * dtypes.ITEMSIZE[stored.dtype])

    return [
        replace(task, references=tuple(map(moved, task.references)), scalars=scalars if task.problem.scaling else None)
        for task in tasks
    ]
