"""A tree in phases, which run one after another and pass on whole tensors. Each phase has slices of its own.

So what no slice changes is computed once, and two large parts of a network add their slices, where one loop around
both would multiply them.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core import dtypes
from ...core.exponents import EXPONENT_BYTES, Goal
from ...core.layout import Layout
from ...core.options import Options
from ...core.problem import Scaling
from ...core.units import round_up
from ...program.arena import ARENA_ALIGNMENT, lowest_gap
from ...program.launches import WORKSPACE, Place
from ...program.steps import Path
from ..paths.step_tree import StepTree, subpath
from ..planning import modes_of
from ..request import Request


class Phase(NamedTuple):
    last_step: int  # its position in the whole path
    request: Request  # it has only the phase's own modes, numbered afresh
    path: Path
    modes: tuple[int, ...]  # each one's number in the whole request
    places: tuple[Place, ...]  # of its inputs and its result
    scratch_offset: int  # all that is held meanwhile lies below this


class Phases:
    """The ways to cut one path of one request."""

    def __init__(self, request: Request, options: Options, path: Path) -> None:
        self.request, self.path, self._count = request, path, len(request.inputs)
        self.tree = StepTree(*modes_of(request)).follow(path)
        self._sizes = {step: self.tree.size(step) for step in self.tree.steps}
        self._readers = {value: step for step, values in self.tree.steps.items() for value in values}
        self.held = dtypes.held_type(request.dtype, options.precision, request.reduce)
        # A phase in float32 would not round its operands to 16 bits first.
        is_widened = self.held != request.dtype
        must_round = is_widened and not all(dtypes.can_cast(x.dtype, request.dtype) for x in request.inputs)
        self.can_cut = self._count > 2 and not must_round and 0 not in request.extents

    def ends(self, largest: float) -> tuple[int, ...]:
        """The steps that end a phase, if only intermediates of at most `largest` elements may be held whole."""
        large = {step for step, size in self._sizes.items() if size > largest and step in self._readers}
        looped = large.union(self._readers[step] for step in large)
        inner = (step for step in self._sizes if step in self._readers and step not in large)
        return tuple(step - self._count for step in inner if step in looped or self._readers[step] in looped)

    def cut(self, ends: Collection[int]) -> list[Phase]:
        """The last step ends a phase too. With `strip_exponent`, the phases' exponents come first in the workspace."""
        tree, request, count = self.tree, self.request, self._count
        roots = sorted({count + step for step in ends}.union([len(tree.terms) - 1]))
        floor = round_up(len(roots) * EXPONENT_BYTES, ARENA_ALIGNMENT) if request.exponent else 0
        goal = request.exponent and Goal.HIGH
        if len(roots) == 1:
            places = tuple((position, 0) for position in range(count + 1))
            modes = tuple(range(len(request.extents)))
            return [Phase(max(len(self.path) - 1, 0), replace(request, exponent=goal), self.path, modes, places, floor)]

        members: dict[int, list[int]] = {root: [] for root in roots}
        owners: dict[int, int] = {}
        for step in reversed(tree.steps):
            owners[step] = step if step in members else owners[self._readers[step]]
            members[owners[step]].append(step)
        tensors = dict(enumerate(zip(request.terms, request.inputs))) | {roots[-1]: (request.output, request.result)}
        where = {position: (position, 0) for position in range(count)} | {roots[-1]: (count, 0)}
        blocks, phases = {-1: (0, floor)}, []
        for root in roots:
            steps = members[root][::-1]
            leaves = sorted(v for step in steps for v in tree.steps[step] if v < count or v in members)
            if root != roots[-1]:
                tensors[root] = self._held_tensor(root, members[owners[self._readers[root]]])
                nbytes = round_up(tensors[root][1].nbytes, ARENA_ALIGNMENT)
                start = lowest_gap(nbytes, sorted(blocks.values()))
                blocks[root], where[root] = (start, start + nbytes), (WORKSPACE, start)
            places = tuple(where[value] for value in (*leaves, root))
            own, modes = self._part([tensors[value] for value in (*leaves, root)], places)
            top = max(end for _, end in blocks.values())
            path = subpath(tree.steps, leaves, steps)
            phases.append(Phase(root - count, replace(own, exponent=goal), path, modes, places, top))
            for leaf in leaves:
                blocks.pop(leaf, None)
        return phases

    def _held_tensor(self, value: int, readers: Sequence[int]) -> tuple[tuple[int, ...], Layout]:
        """The modes that lie in most of the reading phase's memory are slowest, since those are the ones to slice."""
        own, weights = set(self.tree.terms[value]), Counter[int]()
        for step in readers:
            weights.update(dict.fromkeys(own.intersection(self.tree.terms[step]), self._sizes[step]))
        term = tuple(sorted(own, key=lambda mode: (-weights[mode], mode)))
        return term, Layout.dense([self.request.extents[mode] for mode in term], self.held)

    def _part(
        self, tensors: Sequence[tuple[tuple[int, ...], Layout]], places: Sequence[Place]
    ) -> tuple[Request, tuple[int, ...]]:
        whole, extents = self.request, dict[int, int]()
        # A mode along which all of the phase's tensors broadcast is summed elsewhere, and has the extent 1 here.
        for term, layout in tensors:
            extents.update({mode: max(extent, extents.get(mode, 1)) for mode, extent in zip(term, layout.shape)})
        numbers = {mode: n for n, mode in enumerate(extents)}
        *terms, output = (tuple(numbers[mode] for mode in term) for term, _ in tensors)
        *inputs, result = (layout for _, layout in tensors)
        is_last = places[-1][0] != WORKSPACE
        part = replace(
            whole,
            terms=tuple(terms),
            output=output,
            extents=tuple(extents.values()),
            names=tuple(whole.names[mode] for mode in extents),
            inputs=tuple(inputs),
            result=result,
            dtype=self.held,
            scaling=whole.scaling if is_last else Scaling.NONE,
            any_order=False,
            overlaps=whole.overlaps and is_last,
            aliases=(),
            moved=tuple(n for n, (base, _) in enumerate(places) if base in whole.moved),
        )
        return part, tuple(extents)
