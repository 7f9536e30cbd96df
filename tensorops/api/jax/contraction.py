"""What the primitive computes, as a frozen value, and the same computation in XLA's own operations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import opt_einsum

# Bound now, since a program may put ours in its place.
from jax.numpy import einsum as jax_einsum

from ...planner import paths
from ...planner.paths.step_tree import StepTree
from ...planner.request import MANY_CALLS
from ...program.steps import Path

Term = tuple[int, ...]
Shapes = Sequence[tuple[int, ...]]


class Contraction(NamedTuple):
    """Modes are numbers. The primitive takes only contractions whose transposes are contractions too.

    So no operand repeats a mode, sums one alone, or broadcasts along one.
    """

    terms: tuple[Term, ...]
    output: Term
    dtype: str  # the result's
    precision: Any  # a pair of jax.lax.Precision
    path: Path | None = None  # None leaves it to whoever runs the contraction

    @property
    def subscripts(self) -> str:
        *inputs, output = ("".join(map(opt_einsum.get_symbol, term)) for term in (*self.terms, self.output))
        return ",".join(inputs) + "->" + output

    @property
    def unused_mode(self) -> int:
        return 1 + max((mode for term in self.terms for mode in term), default=-1)

    def extents(self, shapes: Shapes) -> list[int]:
        found = {mode: extent for term, shape in zip(self.terms, shapes) for mode, extent in zip(term, shape)}
        return [found.get(mode, 1) for mode in range(self.unused_mode)]

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        return tuple(map(self.extents(shapes).__getitem__, self.output))

    def path_by(self, optimize: Any, shapes: Shapes) -> Path:
        """In steps of two operands. `optimize` is what `paths.frozen` gives."""
        terms, extents = list(map(frozenset, self.terms)), [max(extent, 1) for extent in self.extents(shapes)]
        return paths.candidates(terms, frozenset(self.output), extents, optimize, MANY_CALLS)[0]

    def pairs(self, shapes: Shapes) -> list[tuple[tuple[int, ...], "Contraction"]]:
        """The steps that jax.numpy.einsum takes. Each names two values: the operands, then the steps' results."""
        path = self.path or tuple(opt_einsum.contract_path(self.subscripts, *shapes, shapes=True)[0])
        tree = StepTree(self.terms, self.output).follow(self.path_by(path, shapes))
        terms = [*tree.terms[:-1], self.output]
        for number, (a, b) in list(tree.steps.items())[:-1]:
            # A matrix product leaves its batch first, then its rows, then its columns.
            kept = [mode for mode in dict.fromkeys(terms[a] + terms[b]) if mode in terms[number]]
            shared = [mode for mode in kept if mode in terms[a] and mode in terms[b]]
            terms[number] = tuple(dict.fromkeys(shared + kept))
        return [
            ((a, b), self._replace(terms=(terms[a], terms[b]), output=terms[number], path=None))
            for number, (a, b) in tree.steps.items()
        ]


def by_xla(*operands: Any, contraction: Contraction) -> Any:
    return jax_einsum(
        contraction.subscripts,
        *operands,
        optimize=list(contraction.path) if contraction.path else "auto",
        precision=contraction.precision,
        preferred_element_type=contraction.dtype,
    )
