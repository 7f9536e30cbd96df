"""A contraction as one step after another on the CPU's compiled loops, or on BLAS, with no copies between them."""

import math
from collections.abc import Sequence

from ...core import dtypes
from ...core.layout import Layout
from ...core.problem import Access, Problem, Scaling, normalised, packed
from ...core.target import CPU
from ...engines import cpu
from ...engines.base import Candidate, Declined
from ...engines.cpu import arithmetic, compiled
from ...engines.cpu.compiled import types, ways
from ...engines.cpu.compiled.fusing import held_order
from ...engines.matrices import Product
from ...planner.paths.step_tree import StepTree
from ...program.arena import assemble
from ...program.launches import records_of
from ...program.steps import Buffer, Choices, Reference, Task
from ...runtime.linking import Executable
from .recipe import executable_of
from .structure import Structure


def _offer(problem: Problem, known: Candidate | None) -> Candidate:
    """The quickest, or else one like the offer that was quickest at other extents."""
    if known and isinstance(known.recipe, compiled.Passes) and isinstance(way := known.recipe.first, ways.Way):
        return compiled.offer_of(problem, ways.like(problem, way))
    if known and isinstance(known.recipe, Product) and (offer := arithmetic.on_blas(problem, CPU)):
        return offer
    offers = cpu.propose(problem, CPU, False)
    assert not isinstance(offers, Declined)
    return min(offers, key=lambda offer: (offer.tuning_only, offer.seconds))


class Steps:
    """One path, with the latest offer for each of its steps."""

    def __init__(self, structure: Structure, tree: StepTree, scaling: Scaling, is_deterministic: bool) -> None:
        self._structure, self._tree, self._scaling, self._is_deterministic = structure, tree, scaling, is_deterministic
        self._offers: dict[int, Candidate] = {}

    def _access(self, layout: Layout, term: Sequence[int], conj: bool = False) -> Access:
        strides, itemsize = [0] * (self._structure.one + 1), dtypes.ITEMSIZE[layout.dtype]
        for mode, stride in zip(term, layout.byte_strides):
            strides[mode] += stride // itemsize
        return Access((*strides[:-1], 0), layout.dtype, conj=conj)

    def _tasks(self, extents: Sequence[int], layouts: Sequence[Layout]) -> list[Task] | None:
        structure, tree, tasks = self._structure, self._tree, list[Task]()
        count, dtype = len(structure.terms), dtypes.arithmetic(structure.dtype)
        accesses = list(map(self._access, layouts, structure.terms, structure.conj))
        buffers = [Buffer(position=position) for position in range(count)]
        steps = tree.steps or {count: (0,)}
        for number, reads in steps.items():
            inputs, is_last = [accesses[value] for value in reads], len(tasks) == len(steps) - 1
            if is_last:
                accesses.append(self._access(layouts[-1], structure.output))
                buffers.append(Buffer(position=count))
            else:
                # An operand that repeats its elements has modes with no stride.
                by_size = sorted(reads, key=tree.size, reverse=True)
                orders = [list(dict.fromkeys([*accesses[v].modes, *tree.terms[v]])) for v in by_size]
                order = held_order(orders[0], orders[-1], tree.terms[number])
                strides = packed(extents, order)
                accesses.append(Access(tuple([strides.get(mode, 0) for mode in range(len(extents))]), dtype))
                buffers.append(Buffer(nbytes=math.prod([extents[m] for m in order]) * dtypes.ITEMSIZE[dtype]))
            modes = {mode for value in reads for mode in tree.terms[value]}
            own = [extent if mode in modes else 1 for mode, extent in enumerate(extents)]
            scaling = self._scaling if is_last else Scaling.NONE
            problem = normalised(own, inputs, accesses[-1], dtype, scaling=scaling)
            if types.unsupported(problem):
                return None
            known = None if self._is_deterministic else self._offers.get(number)
            offer = self._offers[number] = _offer(problem, known)
            tasks.append(Task(problem, offer, tuple([Reference(buffers[v]) for v in (*reads, number)]), "", ()))
        return tasks

    def bind(self, extents: Sequence[int], layouts: Sequence[Layout]) -> Executable | None:
        """`layouts` are the operands' and then the result's. None if the loops lack a type."""
        if not all(dtypes.can_cast(layout.dtype, self._structure.dtype) for layout in layouts[:-1]):
            return None  # The loops do not round an operand before they use it.
        if (tasks := self._tasks(extents, layouts)) is None:
            return None
        code = [cpu.compile(task.problem, task.candidate.recipe, None, None) for task in tasks]
        records, workspace_bytes = records_of(assemble(tasks, layouts[-1], Choices(())), code)
        return executable_of(records, layouts[-1], workspace_bytes)
