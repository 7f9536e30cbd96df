"""Derivatives in the semirings whose sum is a maximum or a minimum, where one term counts for each result.

That term is chosen once for all the operands, so a tie never leaves marks that belong to different assignments.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

import torch

from ...arrays.torch_private import internals, wants_gradient
from ...core import semirings
from .function import apply, are_plain
from .labelled import Labelled, aligned
from .steps import OperatorStep

# The terms that are compared at once: within a CPU's cache, and enough to fill a GPU.
_CPU_TERMS, _GPU_TERMS = 2**20, 2**26
_BYTES_FOR_A_TERM = 32
# For some of the results, which are called rows: the value of each mode that is settled.
Known = dict[int, torch.Tensor]


class Assignments:
    """No mode of the step repeats or broadcasts."""

    def __init__(self, step: OperatorStep, operands: Sequence[torch.Tensor]) -> None:
        self.step, self.operands, self._row = step, operands, step.unused_mode
        self._reduce, self._combine, _ = semirings.named(step.options.semiring)
        self._extents = {mode: extent for x, term in zip(operands, step.terms) for mode, extent in zip(term, x.shape)}
        # Modes are settled in this order, so an operand's settled ones always come first.
        order = list(dict.fromkeys(mode for term in (step.output, *step.terms) for mode in term))
        self._terms = [sorted(term, key=order.index) for term in step.terms]
        self._flat = [self._flattened(n, operand) for n, operand in enumerate(operands)]
        self._row_terms = sum(self._volume([m for m in term if m not in step.output]) for term in step.terms)

    def _flattened(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        return aligned(tensor, self.step.terms[position], self._terms[position]).reshape(-1)

    def _volume(self, modes: Sequence[int]) -> int:
        return math.prod([self._extents[mode] for mode in modes])

    def _unravelled(self, index: torch.Tensor, modes: Sequence[int]) -> Known:
        return {mode: index // self._volume(modes[n + 1 :]) % self._extents[mode] for n, mode in enumerate(modes)}

    def _ravelled(self, known: Known, modes: Sequence[int], rows: torch.Tensor) -> torch.Tensor:
        return reduce(lambda index, mode: index * self._extents[mode] + known[mode], modes, torch.zeros_like(rows))

    def _given(self, position: int, known: Known, rows: torch.Tensor) -> Labelled:
        """What is left of an operand once these modes are settled."""
        settled, free = ([m for m in self._terms[position] if (m in known) == side] for side in (True, False))
        table, shape = self._flat[position].detach(), [self._extents[mode] for mode in free]
        if not settled:
            return table.reshape(shape), free
        return table.reshape(-1, *shape)[self._ravelled(known, settled, rows)], [self._row, *free]

    def _scores(self, position: int, known: Known, rows: torch.Tensor, modes: list[int]) -> torch.Tensor:
        """For each value of one operand's free modes, the best term that has it."""
        others = [self._given(n, known, rows) for n in range(len(self._terms))]
        own = aligned(*others.pop(position), modes)
        if not others:
            return own
        best, present = others[0]
        if len(others) > 1 or not set(present) <= set(modes):
            present = [mode for mode in modes if any(mode in term for _, term in others)]
            terms = ((), *(tuple(term) for _, term in others))
            step = self.step.changed(terms, tuple(present), optimize=self.step.path_toward(position))
            best = apply(step, own.new_full((), self._combine == "mul"), *(tensor for tensor, _ in others))
        return (torch.mul if self._combine == "mul" else torch.add)(own, aligned(best, present, modes))

    def _best_places(self, rows: torch.Tensor) -> list[torch.Tensor]:
        known = self._unravelled(rows, self.step.output)
        for position, term in enumerate(self._terms):
            if free := [mode for mode in term if mode not in known]:
                scores = self._scores(position, known, rows, [self._row, *free]).flatten(1)
                known |= self._unravelled(scores.argmax(1) if self._reduce == "max" else scores.argmin(1), free)
        return [self._ravelled(known, term, rows) for term in self._terms]

    def _places(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """For each operand: where in it the best term of each of these results lies."""
        if not are_plain(self.operands):  # A compiler never forms the terms, and would unroll the loop.
            return self._best_places(rows)
        room, limit = _GPU_TERMS if rows.is_cuda else _CPU_TERMS, self.step.options.memory_limit
        room = room if limit is None else min(room, limit // _BYTES_FOR_A_TERM)
        return list(map(torch.cat, zip(*map(self._best_places, rows.split(max(1, room // self._row_terms))))))

    def _slope(self, position: int, places: Sequence[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
        factors = (flat[at] for n, (flat, at) in enumerate(zip(self._flat, places)) if n != position)
        return reduce(torch.mul, factors, values) if self._combine == "mul" else values

    def _all_rows(self) -> torch.Tensor:
        return torch.arange(self._volume(self.step.output), device=self.operands[0].device)

    def _may_skip_zeros(self, gradient: torch.Tensor) -> bool:
        """Finding them makes the host wait, and a transform or a trace cannot follow it."""
        private = internals()
        is_watched = private.is_transforming() or private.may_have_tangents() or private.is_vectorised(gradient)
        if is_watched or wants_gradient([gradient]) or not are_plain([gradient]):
            return False
        is_large = gradient.numel() * self._row_terms > _CPU_TERMS
        return not gradient.is_cuda or (is_large and not torch.cuda.is_current_stream_capturing())

    def gradients(self, gradient: torch.Tensor, positions: Sequence[int]) -> dict[int, Labelled]:
        weights, found = gradient.reshape(-1), {}
        # On the way back from one number, a single result of each step has a gradient.
        rows = weights.nonzero()[:, 0] if self._may_skip_zeros(weights) else self._all_rows()
        rows = rows if rows.numel() else rows.new_zeros(1)
        places, weights = self._places(rows), weights[rows]
        for n in positions:
            marks = torch.zeros_like(self._flat[n]).index_put((places[n],), self._slope(n, places, weights), True)
            found[n] = marks.reshape([self._extents[mode] for mode in self._terms[n]]), self._terms[n]
        return found

    def tangent(self, tangents: Mapping[int, torch.Tensor]) -> torch.Tensor:
        places = self._places(self._all_rows())
        slopes = (self._slope(n, places, self._flattened(n, tangent)[places[n]]) for n, tangent in tangents.items())
        return reduce(torch.add, slopes).reshape([self._extents[mode] for mode in self.step.output])
