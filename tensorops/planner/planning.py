"""Choosing a route for every node of the tree, fusing neighbours where that is quicker."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from ..core.errors import OutOfMemoryError, ShapeError
from ..core.layout import Layout
from ..core.options import Options
from ..core.target import Target
from ..core.units import format_bytes
from ..program.arena import assemble
from ..program.steps import Choices, Path, Program, Task
from . import paths
from .boundary import Boundary
from .merging import merge
from .request import Request
from .routes import Refusals, Route, Router
from .sharing import repeating_path, without_repeats
from .tree import Node, grow, lay_out

MAX_FUSED_STEPS = 6
# A step with more terms would run for years, and its index arithmetic could overflow 64 bits.
MAX_TERMS = 2**52
# Planning a step takes about this long, so a second path is tried only if the calls could repay that.
_STEP_PLANNING_SECONDS = 0.05


class Pick(NamedTuple):
    """A route that computes a node from `sources`: its children, or earlier nodes if it is fused."""

    route: Route
    sources: tuple[Node, ...]


class Decision(NamedTuple):
    chosen: dict[Node, Pick]
    totals: dict[Node, float]  # the time to compute each node from the operands


class Planning:
    """The choice of routes for one request along one path."""

    def __init__(self, request: Request, target: Target, options: Options, refusals: Refusals, path: Path) -> None:
        self.router = Router(request, target, options, refusals)
        self.path, self._request = path, request
        self._boundary = boundary = Boundary(self.router)
        self._result = request.result
        self.steps = [] if boundary.is_empty_sum else grow(boundary.inputs, boundary.output, path)
        self._position = {node: position for position, node in enumerate(self.steps)}
        self._routes: dict[Node, list[Pick]] = {}
        for node in self.steps:
            terms = math.prod(request.extents[m] for m in node.modes.union(*(c.modes for c in node.children)))
            if terms > MAX_TERMS:
                hint = "; try another path" * (len(path) > 1)
                raise ShapeError(f"a step has {Decimal(terms):.3g} terms, past the limit of 2**52{hint}")
        frees_result = request.any_order and self.steps and boundary.output.buffer.position is not None
        if frees_result:
            self.steps[-1].laid_out = None
        lay_out(self.steps, self.router)
        if frees_result:
            self._adopt_root_layout()

    def _adopt_root_layout(self) -> None:
        root, given, output = self.steps[-1], self._boundary.output, self._request.output
        root.laid_out = given._replace(strides=root.tensor.strides)
        order = sorted(range(len(output)), key=lambda axis: root.tensor.strides.get(output[axis], 0))
        self._result = Layout.dense(self._result.shape, self._result.dtype, order)

    def _groups(self, root: Node) -> Iterator[tuple[tuple[Node, ...], tuple[tuple[int, ...], ...]]]:
        """Ever larger runs of steps that end in `root`, taking in the largest intermediate first."""
        members, sources = [root], list(root.children)
        while len(members) < MAX_FUSED_STEPS and (inner := [node for node in sources if node.children]):
            taken = max(inner, key=lambda node: node.tensor.buffer.nbytes)
            members = sorted([*members, taken], key=self._position.__getitem__)
            sources = [node for node in sources if node is not taken] + list(taken.children)
            values = [*sources, *members]
            yield tuple(sources), tuple(tuple(map(values.index, node.children)) for node in members)

    def _merged(self, node: Node) -> list[Pick]:
        """The pick that merges a tiny step with its neighbours. Where there is one, no other is worth pricing."""
        routes = self.router.merged([child.tensor for child in node.children], node.tensor)
        return [Pick(route, node.children) for route in routes]

    def _picks(self, node: Node) -> list[Pick]:
        if node not in self._routes:
            router = self.router
            routes = router.routes([child.tensor for child in node.children], node.tensor)
            picks = [Pick(route, node.children) for route in routes]
            for sources, stages in self._groups(node) if router.can_fuse else ():
                picks += [Pick(r, sources) for r in router.fused([s.tensor for s in sources], node.tensor, stages)]
            self._routes[node] = picks
        return self._routes[node]

    def _settle(self, pick: Pick, everything: bool) -> list[Pick]:
        """The pick with recipes in place of bounds, once for each offer that a search finds."""
        route, router = pick.route, self.router
        main = route.tasks[route.main]
        before, after = (
            tuple(map(router.settled, part)) for part in (route.tasks[: route.main], route.tasks[route.main + 1 :])
        )
        mains = router.searched(main) if everything or main.candidate.recipe is None else [main]
        return [pick._replace(route=route._replace(tasks=(*before, task, *after))) for task in mains]

    def _total(self, pick: Pick, totals: dict[Node, float]) -> float:
        """The time of the pick and of all the steps that feed it."""
        return self.router.cost(pick.route.tasks) + sum(totals.get(source, 0.0) for source in pick.sources)

    def ranked(self, node: Node, totals: dict[Node, float], ceiling: float = math.inf) -> list[tuple[float, Pick]]:
        """Every pick for the node that might take less than `ceiling`, those kept for tuning too; quickest first."""
        hopeful = [rough for rough in self._picks(node) if self._total(rough, totals) <= ceiling]
        found = {pick.route.name: pick for rough in hopeful for pick in self._settle(rough, everything=True)}
        return sorted(((self._total(pick, totals), pick) for pick in found.values()), key=lambda entry: entry[0])

    def _options(self, node: Node, pin: str | None, allowance: float) -> list[Pick]:
        merged = self._merged(node)
        if pin and not any(pick.route.name == pin for pick in merged):
            alike = [pick for pick in self._picks(node) if pin.startswith(pick.route.family)]
            for pick in (pick for rough in alike for pick in self._settle(rough, everything=True)):
                if pick.route.name == pin and pick.route.extra_bytes <= allowance:
                    return [pick]
        return merged or self._picks(node)

    def choose(
        self,
        allowance: float = math.inf,
        pins: Sequence[tuple[int, str]] = (),
        *,
        everywhere: bool = False,
        to_beat: float = math.inf,
    ) -> Decision | None:
        """For each node the pinned pick, else the quickest whose copies and workspace fit `allowance`.

        Bounds stand in for searches until they are part of the best whole, so most searches never run.
        Nodes that fusion leaves out keep their bounds, unless recipes are wanted `everywhere`.
        Gives up once it is clear that the whole takes longer than `to_beat`.
        """
        names = dict(pins)
        options = {node: self._options(node, names.get(i), allowance) for i, node in enumerate(self.steps)}
        while True:
            chosen, totals = decision = Decision({}, {})
            for node, picks in options.items():
                priced = ((max(p.route.extra_bytes, allowance), self._total(p, totals), p) for p in picks)
                _, totals[node], chosen[node] = min(priced, key=lambda entry: entry[:2])
            if self.steps and totals[self.steps[-1]] > to_beat:
                return None
            unsearched = [n for n in (self.steps if everywhere else self._used(chosen)) if chosen[n].route.has_bounds]
            if not unsearched:
                return decision
            for node in unsearched:
                settled = [pick for pick in self._settle(chosen[node], False) if not pick.route.candidate.tuning_only]
                options[node] = [pick for pick in options[node] if pick is not chosen[node]] + settled

    def _used(self, chosen: dict[Node, Pick]) -> list[Node]:
        needed = set(self.steps[-1:])
        for node in reversed(self.steps):
            if node in needed:
                needed.update(chosen[node].sources)
        return [node for node in self.steps if node in needed]

    def program(self, chosen: dict[Node, Pick], is_tight: bool = False) -> Program:
        used = self._used(chosen)
        boundary = self._boundary
        middle: Sequence[Task] = [task for node in used for task in chosen[node].route.tasks] or [boundary.empty_sum()]
        middle = merge(without_repeats(middle) if self._request.aliases else middle)
        tasks = [*map(self.router.settled, boundary.before), *middle, *map(self.router.settled, boundary.after)]
        routes = tuple((self._position[node], chosen[node].route.name) for node in used)
        return assemble(tasks, self._result, Choices(self.path, routes), self.router.target.is_gpu and not is_tight)


def modes_of(request: Request) -> tuple[list[paths.Modes], paths.Modes, list[int]]:
    """The network as a search for paths sees it: the inputs' modes, the result's, and the extents."""

    def modes(term: Sequence[int], shape: Sequence[int]) -> frozenset[int]:
        return frozenset(mode for mode, extent in zip(term, shape) if extent > 1)

    terms = [modes(term, layout.shape) for term, layout in zip(request.terms, request.inputs)]
    return terms, modes(request.output, request.result.shape), [max(extent, 1) for extent in request.extents]


def find_paths(request: Request, optimize: object) -> list[Path]:
    terms, output, extents = modes_of(request)
    found = paths.candidates(terms, output, extents, optimize, request.calls)
    if request.aliases and optimize in ("auto", "hq"):
        repeating = repeating_path(
            request, lambda rest: paths.candidates(rest, output, extents, optimize, request.calls)[0]
        )
        found += [repeating] if repeating and repeating not in found else []
    return found


def plan_program(
    request: Request,
    target: Target,
    options: Options,
    paths: Sequence[Path],
    refusals: Refusals,
    choices: Choices | None = None,
    frugal: bool = False,
) -> Program:
    """The quickest program that fits the memory limit, or, if `frugal`, the one that needs least. A pure function."""
    if 0 in request.result.shape:
        return assemble([], request.result, Choices(paths[0]))
    limit = math.inf if options.memory_limit is None else options.memory_limit
    programs: list[Program] = []
    for path in [choices.path] if choices else paths:
        fitting = [program.seconds for program in programs if program.workspace_bytes <= limit]
        if fitting and not frugal and fitting[0] * request.calls < _STEP_PLANNING_SECONDS * len(path):
            break
        planning = Planning(request, target, options, refusals, path)
        # Repeated steps are dropped only from the finished program.
        to_beat = math.inf if frugal or request.aliases else min(fitting, default=math.inf)
        for allowance in [0] if frugal else [math.inf, limit, limit / 2, limit / 4, 0]:
            decision = planning.choose(allowance, choices.routes if choices else (), to_beat=to_beat)
            if decision is None:
                break
            programs.append(planning.program(decision.chosen, is_tight=allowance < math.inf))
            if programs[-1].workspace_bytes <= limit:
                break
    least = min(programs, key=lambda program: program.workspace_bytes)
    if least.workspace_bytes > limit:
        raise OutOfMemoryError(
            f"the plan needs {format_bytes(least.workspace_bytes)} ({least.workspace_bytes} bytes) but memory_limit "
            f"is {format_bytes(limit)}; raise the limit, or pass a path with smaller intermediates"
        )
    return least if frugal else min((p for p in programs if p.workspace_bytes <= limit), key=lambda p: p.seconds)
