"""A block-sparse contraction, from its operands' structures to a program."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core import notation
from ...core.blocks import Sections, Structure, numbers_of
from ...core.errors import ShapeError
from ...core.layout import Layout
from ...core.lazy import cached_property
from ...core.notation import Mode, Subscripts, Term
from ...core.problem import Scaling
from ...core.target import Target
from ...engines.cpu import grouped as on_cpu
from ...engines.grouped.problem import Grouped, starts_of
from ...engines.kernels import grouped as on_gpu
from ...program.arena import assemble, repacked
from ...program.steps import Buffer, Choices, Path, Program, Reference, Task
from .steps import Placed, StepWriter
from .tree import MOST_BLOCKS, Modes, Network, Value, too_many_blocks

# What planning needs of a tensor's blocks. A dense array has only a shape.
Form = Structure | tuple[int, ...]
# Moving an element takes as long as so many multiply-adds.
_MOVE_COST_ON_GPU, _MOVE_COST_ON_CPU = 48, 16


def shape_of(form: Form) -> tuple[int, ...]:
    return form.shape if isinstance(form, Structure) else form


def _sections_of(terms: Sequence[Term], forms: Sequence[Form], extents: dict[Mode, int], count: int) -> Sections:
    """How each mode is cut. The tensors are so many operands, and perhaps `out`."""
    found: dict[Mode, tuple[tuple[int, ...], str]] = {}
    for position, (term, form) in enumerate(zip(terms, forms)):
        for axis, (mode, cuts) in enumerate(zip(term, form.sections) if isinstance(form, Structure) else ()):
            place = f"axis {axis} of " + (f"operand {position}" if position < count else "out")
            first, where = found.setdefault(mode, (cuts, place))
            if cuts != first:
                raise ShapeError(
                    f"mode {mode!r} is cut into {list(first)!r:.80} on {where} but into {list(cuts)!r:.80} on {place}"
                )
            if sum(cuts) != extents[mode]:
                raise ShapeError(f"mode {mode!r} has extent {extents[mode]}, and {place} cannot broadcast its blocks")
    return tuple(found[mode][0] if mode in found else (extent,) for mode, extent in extents.items())


class BlockContraction:
    """The subscripts and the structures, checked. `out` may be None; `drops` lets it lack blocks of the result."""

    def __init__(self, subscripts: Subscripts, forms: Sequence[Form], out: Form | None, drops: bool = False) -> None:
        shapes = list(map(shape_of, forms))
        self.terms, self.output = notation.parse(subscripts, shapes)
        extents = notation.extents_of(self.terms, shapes)
        self.shape = tuple(extents[mode] for mode in self.output)
        if out is not None and shape_of(out) != self.shape:
            raise ShapeError(
                f"out has shape {shape_of(out)} but the result {notation.show(self.output)!r} has {self.shape}"
            )
        self.forms, self.drops, self.names = forms, drops, list(extents)
        self.out = () if out is None and not self.output else out  # A scalar is a dense array.
        self.sections = _sections_of((*self.terms, self.output), (*forms, out or ()), extents, len(forms))
        self._terms, self._output, _ = notation.numbered(self.terms, self.output)

    def tree(self, target: Target, optimize: Any, room: float = math.inf) -> "Tree":
        move_cost = _MOVE_COST_ON_GPU if target.is_gpu else _MOVE_COST_ON_CPU
        return Tree(self, Network(self.sections, self._terms, self._output, move_cost), optimize, room)


class _Stored:
    """An operand or a result: those of its blocks that have elements, and that lie on its diagonals."""

    def __init__(self, network: Network, term: Modes, form: Form, operands: int = 0) -> None:
        self._term, self._form, self._sections = term, form, [network.sections[mode] for mode in term]
        modes = tuple(dict.fromkeys(term))
        if isinstance(form, Structure):
            is_used = form.sizes > 0
            if len(modes) < len(term):
                is_used &= (form.blocks == form.blocks[:, list(map(term.index, term))]).all(axis=1)
            self._used = is_used.nonzero()[0]
            blocks = form.blocks[self._used][:, list(map(term.index, modes))]
        else:
            choices = [np.flatnonzero(network.sections[mode]) for mode in modes]
            if (count := math.prod(map(len, choices))) > MOST_BLOCKS:
                raise too_many_blocks()
            blocks = np.array(np.meshgrid(*choices, indexing="ij"), np.int64).reshape(len(modes), count).T
        self.value = network.value(modes, blocks, operands)

    def placed(self, layout: Layout, buffer: Buffer, conj: bool = False) -> Placed:
        """`layout` is that of the flat data, or of the dense array."""
        value, term = self.value, self._term
        if isinstance(self._form, Structure):
            axes = replace(value, modes=tuple(range(len(term))), shapes=self._form.shapes[self._used])
            order, [unit] = axes.modes[::-1], layout.strides
            offsets, strides = self._form.offsets[self._used] * unit, Placed.packed(axes, order, buffer).strides * unit
        else:
            own = [stride * (extent > 1) for extent, stride in zip(layout.shape, layout.strides)]
            order = tuple(sorted(layout.fastest_first, key=lambda axis: not own[axis]))
            offsets = np.zeros(len(value.blocks), np.int64)
            strides = np.tile(np.array(own, np.int64), (len(offsets), 1))
            for cuts, axis, stride in zip(self._sections, value.axes(term), own):
                offsets += stride * starts_of(np.array(cuts, np.int64))[value.blocks[:, axis]]
        if len(term) > len(value.modes):  # A diagonal's stride is the sum of its axes'.
            strides = strides @ (np.array(term)[:, None] == value.modes)
        return Placed(value, offsets, strides, tuple(dict.fromkeys(term[axis] for axis in order)), buffer, conj)


class Tree:
    """A contraction's steps and the blocks of its result. They do not depend on where the data lies."""

    def __init__(self, contraction: BlockContraction, network: Network, optimize: Any, room: float) -> None:
        self._contraction, self._network = contraction, network
        given = enumerate(zip(network.terms, contraction.forms))
        self._operands = [_Stored(network, term, form, 1 << position) for position, (term, form) in given]
        self.path: Path
        self._root, self.path = network.tree([own.value for own in self._operands], optimize, room)

    @cached_property
    def result(self) -> Form:
        if self._contraction.out is not None:
            return self._contraction.out
        output = self._network.output
        sections = tuple(self._network.sections[mode] for mode in output)
        blocks = self._root.blocks[:, self._root.axes(output)]
        return Structure(sections, blocks[numbers_of(blocks, list(map(len, sections))).argsort()])

    def _places(self, root: Value, result: Value) -> np.ndarray:
        """For each block of the last step, that of the result, or -1."""
        numbers = self._network.numbers(result.modes, root, result)
        wanted, present = numbers[: len(root.blocks)], numbers[len(root.blocks) :]
        order = present.argsort()
        found = present[order].searchsorted(wanted)
        places = np.where(np.append(present[order], -1)[found] == wanted, np.append(order, -1)[found], -1)
        if not self._contraction.drops and (places < 0).any():
            missing = root.blocks[places < 0][:, root.axes(result.modes)].tolist()
            raise ShapeError(f"out lacks {len(missing)} of the result's blocks, such as that at {tuple(min(missing))}")
        return places

    def program(
        self,
        target: Target,
        layouts: Sequence[Layout],
        out: Layout | None,
        scaling: Scaling,
        overlaps: bool = False,
        is_frugal: bool = False,
    ) -> Program:
        """All tensors have one type. If `out` overlaps an operand, the result is made aside and then copied."""
        network, dtype, itemsize = self._network, layouts[0].dtype, layouts[0].itemsize
        if out is None:
            out = Layout.dense((self.result.length,) if isinstance(self.result, Structure) else self.result, dtype)
        buffer = Buffer(len(layouts), is_result=True, may_overlap=overlaps)
        result = _Stored(network, network.output, self.result).placed(out, buffer)
        root = network.alone(self._root) if overlaps else self._root
        placed = {
            own.value: own.placed(layout, Buffer(position), layout.conj)
            for position, (own, layout) in enumerate(zip(self._operands, layouts))
        }
        reader = {own: step for step in root.steps() for own in step.inputs}
        writer, tasks = StepWriter(network.sections, dtype, target), []
        for value in root.steps():
            step = writer.step(value, tuple(placed[own] for own in value.inputs))
            if value is root:
                written = result
                step = step._replace(products=step.products.onto(self._places(root, result.value), len(result.offsets)))
            else:
                order = writer.order_of_result(step, set(value.modes).difference(reader[value].modes))
                written = placed[value] = Placed.packed(value, order, Buffer(nbytes=value.size * itemsize))
            if len(step.products.c):
                problem, inputs = writer.problem(step, written, scaling if value is root else Scaling.NONE)
                tasks += self._tasks(problem, (*inputs, written), target, is_frugal)
        return repacked(assemble(tasks, [out], Choices(self.path)))

    def _tasks(self, problem: Grouped, tensors: Sequence[Placed], target: Target, is_frugal: bool) -> list[Task]:
        """A step is one task, or two if its sums are cut into parts."""
        engine, names = on_gpu if target.is_gpu else on_cpu, self._contraction.names
        *terms, output = ([names[mode] for mode in own.order[::-1]] for own in tensors)
        # An intermediate with no blocks has no place, and is never read.
        *inputs, result = (Reference(own.buffer if own.value.size else Buffer(0)) for own in tensors)
        subscripts = notation.show_subscripts(terms, output)
        if is_frugal or (parts := engine.wanted_parts(problem, target)).max() == 1:
            return [Task(problem, engine.offer(problem, target), (*inputs, result), subscripts)]
        writing, adding, elements = problem.in_parts(parts)
        between = Reference(Buffer(nbytes=elements * problem.output.itemsize))
        return [
            Task(writing, engine.offer(writing, target), (*inputs, between), subscripts + ", in parts"),
            Task(adding, engine.offer(adding, target), (between, result), f"the parts of {notation.show(output)}"),
        ]
