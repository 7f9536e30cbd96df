"""A contraction as a few differentiable steps. What lies between them is saved for the backward pass."""

import ast
from dataclasses import dataclass, replace
from typing import Any

from ... import caches
from ...arrays import HOST, NUMPY, ArrayInfo
from ...builder.compiler import Compiler
from ...builder.definition import definition_of
from ...builder.options import checked
from ...core import dtypes
from ...core.layout import Layout
from ...core.lazy import cached_property
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.problem import Scaling
from ...core.semirings import ORDINARY
from ...core.target import CPU
from ...planner.paths.quick import FEW_OPERANDS, quick_path
from ...planner.paths.step_tree import StepTree, by_number, by_position, subpath
from ...planner.planning import find_paths, modes_of
from ...planner.request import Request
from ...planner.slices.outline import choose_loop
from ...planner.slices.schedule import least_bytes
from ...program.steps import Path

# An intermediate that outgrows what it is made from, and sums no more than this, is cheaper to compute again.
_SHORT_SUM = 16
# One that is huge, and dwarfs what it is made from, is worth a longer sum for the memory that it would hold.
_HUGE_ELEMENTS, _HUGE_GROWTH, _HUGE_SUM = 2**22, 8, 128
_EXPECTED_CALLS = 1000
_FEW_FOR_A_SEARCH = 6
# Saved intermediates may take this share of a limit on memory, and their gradients as much again.
_SAVED_SHARE = 1 / 4
# A limit cannot bind if it has room for the libraries' workspaces, and for so many copies of every tensor.
_LIBRARY_BYTES, _MOST_COPIES = 2**26, 8
_IN_TEXT = ("dtype", "order", "optimize", "memory_limit", "precision", "device", "engine", "tune", "semiring")


def call_key_of(text: str) -> tuple[str, str]:
    """What the compiled path knows a step's calls by."""
    return text, "step"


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

    def path_toward(self, position: int) -> Any:
        """The `optimize` of a step on the result's gradient and all the operands but this one."""
        # A search for each operand of a large network would take far longer than the backward pass.
        is_large = len(self.terms) > _FEW_FOR_A_SEARCH and isinstance(self.options.optimize, tuple)
        return gradient_path(self.options.optimize, position) if is_large else "auto"

    @cached_property
    def text(self) -> str:
        """The argument of the custom operator. Exported programs hold it, so its fields and their order are fixed."""
        return repr((self.terms, self.output, *(getattr(self.options, name) for name in _IN_TEXT), self.is_planned))

    @cached_property
    def call_key(self) -> tuple[str, str]:
        return call_key_of(self.text)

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


def _searched_path(request: Request, options: Options) -> Path:
    """Under a limit that binds, one that suits slices. Each step finds those for itself."""
    limit, found = options.memory_limit, find_paths(request, options.optimize, options.memory_limit)
    if options.optimize in ("auto", "hq") and limit is not None and least_bytes(request, found) > limit:
        return choose_loop(request, CPU, options, found)[0]
    return found[0]


def _is_cheaper_again(tree: StepTree, number: int) -> bool:
    """Whether an intermediate is better computed again in the backward pass than saved for it."""
    size, sources = tree.size(number), sum(map(tree.size, tree.steps[number]))
    is_huge = size > max(_HUGE_ELEMENTS, _HUGE_GROWTH * sources)
    return size > sources and tree.work(number) <= (_HUGE_SUM if is_huge else _SHORT_SUM) * size


def _saved(tree: StepTree, options: Options) -> tuple[set[int], int | None]:
    """The intermediates to save, the smallest first as far as memory allows; and the limit that is left for a step."""
    # In pairs, a step needs no rescaling inside it, and its best terms are quick to find.
    in_pairs = options.strip_exponent or options.semiring != ORDINARY
    worthwhile = [number for number in list(tree.steps)[:-1] if in_pairs or not _is_cheaper_again(tree, number)]
    limit, itemsize = options.memory_limit, dtypes.ITEMSIZE[dtypes.arithmetic(options.dtype)]
    if limit is None or limit > _LIBRARY_BYTES + _MOST_COPIES * itemsize * sum(map(tree.size, range(len(tree.terms)))):
        return set(worthwhile), None
    saved, held = set(), 0
    for number in sorted(worthwhile, key=tree.size):
        if held + itemsize * tree.size(number) <= _SAVED_SHARE * limit:
            saved.add(number)
            held += itemsize * tree.size(number)
    return saved, limit - 2 * held


def steps_of(
    subscripts: Subscripts, operands: Described, options: Options, has_gradient: bool, is_planned: bool
) -> Steps:
    placed = [ArrayInfo(NUMPY, Layout.dense(shape, dtype), HOST) for shape, dtype in operands]
    compiler = Compiler(definition_of(subscripts, options, placed, False))
    request, count = replace(compiler.request(placed, None, HOST, Scaling.NONE), calls=_EXPECTED_CALLS), len(placed)
    has_steps = has_gradient or options.strip_exponent
    # Without steps, our own search is left to the call.
    is_deferred = options.optimize in ("auto", "hq") and not has_steps
    optimize = options.optimize
    if not is_deferred and optimize == "auto" and count <= FEW_OPERANDS:
        optimize = _best_path(request)
    elif not is_deferred:
        optimize = _searched_path(request, compiler.options)
    # A sliced tree has left its path, and a limit on memory among the compiler's options.
    settled = compiler.options._replace(dtype=request.dtype, casting="safe", optimize=optimize, conj=())
    whole = OperatorStep(request.terms, request.output, settled._replace(strip_exponent=False), is_planned)
    # The gradients of a sum of products would have to be held in the wider type too.
    could_overflow = (
        options.semiring == ORDINARY and dtypes.held_type(request.dtype, options.precision) != request.dtype
    )
    # An empty sum is zero, which a later step could multiply by an infinity.
    if not has_steps or could_overflow or 0 in request.extents:
        return [(tuple(range(count)), whole)]
    tree = StepTree(request.terms, request.output, request.extents).follow(optimize)
    saved, limit = _saved(tree, settled)
    whole = whole.changed(memory_limit=limit)
    if count < 3:
        return [(tuple(range(count)), whole)]

    terms, pairs = tree.terms, tree.steps
    place = {n: n for n in range(count)}  # among the values, of each node of the tree that is one
    fused: dict[int, list[int]] = {}  # for each other node: it and those fused into it
    steps: Steps = []
    for number, (a, b) in pairs.items():
        members = sorted([*fused.pop(a, []), *fused.pop(b, []), number])
        is_last = number == len(terms) - 1
        if not is_last and number not in saved:
            fused[number] = members
            continue
        reads = [n for member in members for n in pairs[member] if n not in members]
        step = whole.changed(terms=tuple(terms[n] for n in reads), optimize=subpath(pairs, reads, members))
        place[number] = count + len(steps)
        steps.append(
            (tuple(place[n] for n in reads), step if is_last else step.changed(output=terms[number], order="any"))
        )
    return steps
