"""A contraction as a few differentiable steps. What lies between them is saved for the backward pass."""

import ast
import math
from collections import Counter
from dataclasses import astuple, dataclass, replace
from functools import cached_property

from ... import caches
from ...arrays import HOST, NUMPY, ArrayInfo
from ...builder.compiler import Compiler
from ...builder.options import Settings, definition_of
from ...core.layout import Layout
from ...core.notation import Subscripts
from ...core.problem import Scaling
from ...planner.paths import by_number, by_position, subpath
from ...planner.planning import find_paths
from ...program.steps import Path

# An intermediate that outgrows what it is made from, and sums no more than this, is cheaper to compute again.
_SHORT_SUM = 16
_EXPECTED_CALLS = 1000


@dataclass(frozen=True)
class OperatorStep:
    """One call of contract, as plain data. Modes are numbered."""

    terms: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    dtype: str
    order: str
    optimize: Path | str
    memory_limit: int | None
    precision: str
    device: str | None
    engine: str | None
    tune: bool
    semiring: str
    is_planned: bool = False  # worth compiling for from the first call

    @property
    def settings(self) -> Settings:
        shared = self.memory_limit, self.precision, self.device, self.engine
        return Settings(self.dtype, "safe", self.order, self.optimize, *shared, (), self.tune, self.semiring)

    @property
    def unused_mode(self) -> int:
        return 1 + max((mode for term in self.terms for mode in term), default=0)

    @cached_property
    def text(self) -> str:
        """As a custom operator can take it. It is also the quickest key for a cache."""
        return repr(astuple(self))

    @staticmethod
    @caches.bounded(512)
    def parse(text: str) -> "OperatorStep":
        return OperatorStep(*ast.literal_eval(text))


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


def steps_of(
    subscripts: Subscripts, operands: Described, settings: Settings, has_gradient: bool, is_planned: bool
) -> Steps:
    placed = [ArrayInfo(NUMPY, Layout.dense(shape, dtype), HOST) for shape, dtype in operands]
    compiler = Compiler(definition_of(subscripts, settings, placed, False))
    request, wishes, count = compiler.request(placed, None, HOST, Scaling.NONE), compiler.preference, len(placed)
    # Without a gradient, our own search is left to the call.
    is_deferred = wishes.optimize in ("auto", "hq") and not has_gradient
    optimize = wishes.optimize if is_deferred else find_paths(request, wishes.optimize, _EXPECTED_CALLS)[0]
    whole = OperatorStep(
        terms=request.terms,
        output=request.output,
        dtype=request.dtype,
        order=settings.order,
        optimize=optimize,
        memory_limit=compiler.definition.memory_limit,
        semiring=settings.semiring,
        is_planned=is_planned,
        **{name: getattr(wishes, name) for name in ("precision", "device", "engine", "tune")},
    )
    # Saved intermediates would break a limit on memory, and in float16 they could overflow.
    is_unsplit = whole.memory_limit is not None or (whole.dtype == "float16" and whole.precision != "fp16")
    if not has_gradient or count < 3 or is_unsplit:
        return [(tuple(range(count)), whole)]

    def size(modes: tuple[int, ...]) -> int:
        return math.prod(request.extents[mode] for mode in set(modes))

    uses = Counter(mode for term in (*request.terms, request.output) for mode in term)
    terms, pairs = list(request.terms), dict(enumerate(by_number(optimize, count), count))
    place = {n: n for n in range(count)}  # among the values, of each node of the tree that is one
    fused: dict[int, list[int]] = {}  # for each other node: it and those fused into it
    steps: Steps = []
    for number, (a, b) in pairs.items():
        both = terms[a] + terms[b]
        terms.append(tuple(mode for mode in dict.fromkeys(both) if uses[mode] > both.count(mode)))
        for mode in set(both):
            uses[mode] += (mode in terms[-1]) - both.count(mode)
        members = sorted([*fused.pop(a, []), *fused.pop(b, []), number])
        is_last, result = number == count + len(pairs) - 1, size(terms[-1])
        if not is_last and result > size(terms[a]) + size(terms[b]) and size(both) <= _SHORT_SUM * result:
            fused[number] = members
            continue
        reads = [n for member in members for n in pairs[member] if n not in members]
        step = replace(whole, terms=tuple(terms[n] for n in reads), optimize=subpath(pairs, reads, members))
        place[number] = count + len(steps)
        steps.append(
            (tuple(place[n] for n in reads), step if is_last else replace(step, output=terms[-1], order="any"))
        )
    return steps
