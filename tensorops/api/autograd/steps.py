"""A contraction as a few differentiable steps. What lies between them is saved for the backward pass."""

import ast
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ... import caches
from ...arrays import HOST, NUMPY, ArrayInfo
from ...builder.compiler import Compiler
from ...builder.definition import definition_of
from ...builder.options import checked
from ...builder.recipes.order import FEW_OPERANDS, quick_path
from ...core.layout import Layout
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.problem import Scaling
from ...planner.paths.step_tree import StepTree, by_number, by_position, subpath
from ...planner.planning import find_paths, modes_of
from ...planner.request import Request
from ...program.steps import Path

# An intermediate that outgrows what it is made from, and sums no more than this, is cheaper to compute again.
_SHORT_SUM = 16
# One that is huge, and dwarfs what it is made from, is worth a longer sum for the memory that it would hold.
_HUGE_ELEMENTS, _HUGE_GROWTH, _HUGE_SUM = 2**22, 8, 128
_EXPECTED_CALLS = 1000
_IN_TEXT = ("dtype", "order", "optimize", "memory_limit", "precision", "device", "engine", "tune", "semiring")


@dataclass(frozen=True)
class OperatorStep:
    """One call of contract, as plain data. Modes are numbered, and the options name the type."""

    terms: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    options: Options
    is_planned: bool = False  # worth compiling for from the first call

    def changed(self, terms: Any = None, output: Any = None, **options: Any) -> "OperatorStep":
        terms, output = self.terms if terms is None else terms, self.output if output is None else output
        return OperatorStep(terms, output, self.options._replace(**options), self.is_planned)

    @property
    def unused_mode(self) -> int:
        return 1 + max((mode for term in self.terms for mode in term), default=0)

    @cached_property
    def text(self) -> str:
        """The argument of the custom operator. Exported programs hold it, so its fields and their order are fixed."""
        return repr((self.terms, self.output, *(getattr(self.options, name) for name in _IN_TEXT), self.is_planned))

    @staticmethod
    @caches.bounded(512)
    def parse(text: str) -> "OperatorStep":
        terms, output, *values, is_planned = ast.literal_eval(text)
        options = Options(**dict(zip(_IN_TEXT, values, strict=True)))
        return OperatorStep(terms, output, checked(options, len(terms))._replace(deterministic=False), is_planned)


# Each tensor's shape and type.
Described = tuple[tuple[tuple[int, ...], str], ...]
# Each step with the values that it reads, which are the operands and then the results of earlier steps.
Steps = list[tuple[tuple[int, ...], OperatorStep]]


def gradient_path(path: Path, position: int) -> Path:
    """The same tree with one operand for its root: over the result's gradient, and then the other operands."""
    count = len(path) + 1
    new = {n: n + (n < position) for n in range(count) if n != position}
    steps: list[tuple[int, int]] = []
    siblings = []  # of the nodes on the way from that operand to the result
    for number, (a, b) in enumerate(by_number(path, count), count):
        if a in new and b in new:
            new[number] = count + len(steps)
            steps.append((new[a], new[b]))
        else:
            siblings.append(new[a if a in new else b])
    for n, sibling in enumerate(reversed(siblings)):
        steps.append((count + len(steps) - 1 if n else 0, sibling))
    return by_position(steps, count)


def _best_path(request: Request) -> Path:
    terms, output, extents = modes_of(request)
    shared = [term & output.union(*terms[:n], *terms[n + 1 :]) for n, term in enumerate(terms)]
    return tuple(tuple(sorted(step)) for step in quick_path(list(map(sorted, shared)), sorted(output), extents, "auto"))


def _is_cheaper_again(tree: StepTree, number: int) -> bool:
    """Whether an intermediate is better computed again in the backward pass than saved for it."""
    size, sources = tree.size(number), sum(map(tree.size, tree.steps[number]))
    is_huge = size > max(_HUGE_ELEMENTS, _HUGE_GROWTH * sources)
    return size > sources and tree.work(number) <= (_HUGE_SUM if is_huge else _SHORT_SUM) * size


def steps_of(
    subscripts: Subscripts, operands: Described, options: Options, has_gradient: bool, is_planned: bool
) -> Steps:
    placed = [ArrayInfo(NUMPY, Layout.dense(shape, dtype), HOST) for shape, dtype in operands]
    compiler = Compiler(definition_of(subscripts, options, placed, False))
    request, count = replace(compiler.request(placed, None, HOST, Scaling.NONE), calls=_EXPECTED_CALLS), len(placed)
    # Without a gradient, our own search is left to the call.
    is_deferred = options.optimize in ("auto", "hq") and not has_gradient
    optimize = options.optimize
    if not is_deferred and optimize == "auto" and count <= FEW_OPERANDS:
        optimize = _best_path(request)
    elif not is_deferred:
        optimize = find_paths(request, optimize)[0]
    settled = options._replace(dtype=request.dtype, casting="safe", optimize=optimize, conj=())
    whole = OperatorStep(request.terms, request.output, settled, is_planned)
    # Saved intermediates would break a limit on memory, and in float16 they could overflow.
    is_unsplit = options.memory_limit is not None or (request.dtype == "float16" and options.precision != "fp16")
    # An empty sum is zero, which a later step could multiply by an infinity.
    if not has_gradient or count < 3 or is_unsplit or 0 in request.extents:
        return [(tuple(range(count)), whole)]

    tree = StepTree(request.terms, request.output, request.extents).follow(optimize)
    terms, pairs = tree.terms, tree.steps
    place = {n: n for n in range(count)}  # among the values, of each node of the tree that is one
    fused: dict[int, list[int]] = {}  # for each other node: it and those fused into it
    steps: Steps = []
    for number, (a, b) in pairs.items():
        members = sorted([*fused.pop(a, []), *fused.pop(b, []), number])
        is_last = number == len(terms) - 1
        if not is_last and _is_cheaper_again(tree, number):
            fused[number] = members
            continue
        reads = [n for member in members for n in pairs[member] if n not in members]
        step = whole.changed(terms=tuple(terms[n] for n in reads), optimize=subpath(pairs, reads, members))
        place[number] = count + len(steps)
        steps.append(
            (tuple(place[n] for n in reads), step if is_last else step.changed(output=terms[number], order="any"))
        )
    return steps
