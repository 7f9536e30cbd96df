"""Choosing a route for every node of the tree, fusing neighbours where that is quicker."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from .. import caches
from ..core.dtypes import ITEMSIZE
from ..core.errors import OutOfMemoryError, ShapeError
from ..core.exponents import Goal
from ..core.layout import Layout
from ..core.options import Options
from ..core.target import Target
from ..core.units import format_bytes
from ..program.arena import assemble, repacked
from ..program.steps import Buffer, Choices, Path, Program, Task
from . import paths, searches, stripping
from .boundary import Boundary, call_buffers
from .merging import merge
from .request import Request
from .routes import Refusals, Route, Router
from .sharing import repeating_path, without_repeats
from .shifting import Shifter
from .tree import Node, grow, lay_out

MAX_FUSED_STEPS = 6
# A step with more terms would run for years, and its index arithmetic could overflow 64 bits.
MAX_TERMS = 2**52
# Planning a step takes about this long, so a second path is tried only if the calls could repay that.
_STEP_PLANNING_SECONDS = 0.05
# A network with more steps that need a search has them searched in a few waves, each of which runs side by side.
_FEW_STEPS, _WAVES = 8, 3
_TINY_TERMS, _FEWEST_CALLS_TO_SEARCH = 2**13, 10**4
# There a bound counts this much more for each fused step, and a search must promise this share of the whole time.
_FUSION_DOUBT, _LEAST_GAIN = 0.05, 0.002
# A wave also takes the searches that would be wanted if its first ones came out this much over their bounds.
_GUESSES, _DISAPPOINTMENT = 3, 1.4


class Pick(NamedTuple):
    """A route that computes a node from `sources`: its children, or earlier nodes if it is fused."""

    route: Route
    sources: tuple[Node, ...]
    # These three are the route's, and are kept because every round of choosing asks for them.
    seconds: float
    extra_bytes: int
    has_bounds: bool


Picks = dict[Node, list[Pick]]


class Decision(NamedTuple):
    chosen: dict[Node, Pick]
    totals: dict[Node, float]  # the time to compute each node from the operands


class Planning:
    """The choice of routes for one request along one path."""

    def __init__(
        self,
        request: Request,
        target: Target,
        options: Options,
        refusals: Refusals,
        path: Path,
        buffers: Sequence[Buffer] = (),
    ) -> None:
        """A request that is a part of a larger program has `buffers`: its inputs', and then its result's."""
        self.router = Router(request, target, options, refusals)
        self.path, self._request = path, request
        buffers = buffers or call_buffers(request)
        self._boundary = boundary = Boundary(self.router, buffers)
        self.result = request.result
        self._shifter = Shifter(self.router, refusals) if Shifter.applies(self.router, refusals) else None
        self._stripper = stripping.Stripper(self.router, boundary.inputs if request.exponent else ())
        inputs = self._stripper.inputs or boundary.inputs
        self.steps = [] if boundary.is_empty_sum else grow(inputs, boundary.output, path)
        searched_steps = 0
        self._position = {node: position for position, node in enumerate(self.steps)}
        self._routes: dict[Node, list[Pick]] = {}
        for node in self.steps:
            terms = math.prod(request.extents[m] for m in node.modes.union(*(c.modes for c in node.children)))
            if terms > MAX_TERMS:
                hint = "; try another path" * (len(path) > 1)
                raise ShapeError(f"a step has {Decimal(terms):.3g} terms, past the limit of 2**52{hint}")
            searched_steps += terms > _TINY_TERMS
        self._is_large = target.is_gpu and searched_steps > _FEW_STEPS and request.calls >= _FEWEST_CALLS_TO_SEARCH
        if self._is_large:
            searches.SEARCHERS.get().expect(4 * searched_steps)
        frees_result = request.any_order and self.steps and boundary.output.buffer is buffers[-1]
        if frees_result:
            self.steps[-1].laid_out = None
        lay_out(self.steps, self.router)
        if frees_result:
            self._adopt_root_layout()

    def _adopt_root_layout(self) -> None:
        root, given, output = self.steps[-1], self._boundary.output, self._request.output
        root.laid_out = given._replace(strides=root.tensor.strides)
        order = sorted(range(len(output)), key=lambda axis: root.tensor.strides.get(output[axis], 0))
        self.result = Layout.dense(self.result.shape, self.result.dtype, order)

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
        if self._request.exponent:  # Each step's inputs must be scaled before it reads them.
            return []
        routes = self.router.merged([child.tensor for child in node.children], node.tensor)
        return [self._pick(route, node.children) for route in routes]

    def picks(self, node: Node) -> list[Pick]:
        if node not in self._routes:
            router, inputs = self.router, [child.tensor for child in node.children]
            routes = router.routes(inputs, node.tensor)
            routes += self._shifter.routes(inputs, node.tensor) if self._shifter else []
            picks = [self._pick(route, node.children) for route in routes]
            for sources, stages in self._groups(node) if router.can_fuse and not self._request.exponent else ():
                picks += [
                    self._pick(r, sources) for r in router.fused([s.tensor for s in sources], node.tensor, stages)
                ]
            self._routes[node] = picks
        return self._routes[node]

    def settle(self, pick: Pick, everything: bool) -> list[Pick]:
        """The pick with configs in place of bounds, once for each offer that a search finds."""
        route, router = pick.route, self.router
        main = route.tasks[route.main]
        before, after = (
            tuple(map(router.settled, part)) for part in (route.tasks[: route.main], route.tasks[route.main + 1 :])
        )
        mains = router.searched(main) if everything or main.candidate.config is None else [main]
        return [self._pick(route._replace(tasks=(*before, task, *after)), pick.sources) for task in mains]

    def total(self, pick: Pick, totals: dict[Node, float]) -> float:
        """The time of the pick and of all the steps that feed it."""
        return pick.seconds + sum([totals.get(source, 0.0) for source in pick.sources])

    def _pick(self, route: Route, sources: tuple[Node, ...]) -> Pick:
        unpriced = self._shifter.unpriced_seconds(route) if self._shifter else 0.0
        return Pick(route, sources, self.router.cost(route.tasks) + unpriced, route.extra_bytes, route.has_bounds)

    def ranked(self, node: Node, totals: dict[Node, float], ceiling: float = math.inf) -> list[tuple[float, Pick]]:
        """Every pick for the node that might take less than `ceiling`, those kept for tuning too; quickest first."""
        hopeful = [rough for rough in self.picks(node) if self.total(rough, totals) <= ceiling]
        found = {pick.route.name: pick for rough in hopeful for pick in self.settle(rough, everything=True)}
        return sorted(((self.total(pick, totals), pick) for pick in found.values()), key=lambda entry: entry[0])

    def _options(self, node: Node, pin: str | None, allowance: float) -> list[Pick]:
        merged = self._merged(node)
        if pin and not any(pick.route.name == pin for pick in merged):
            alike = [pick for pick in self.picks(node) if pin.startswith(pick.route.family)]
            for pick in (pick for rough in alike for pick in self.settle(rough, everything=True)):
                if pick.route.name == pin and pick.route.extra_bytes <= allowance:
                    return [pick]
        return merged or self.picks(node)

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
        Nodes that fusion leaves out keep their bounds, unless configs are wanted `everywhere`.
        Gives up once it is clear that the whole takes longer than `to_beat`.
        """
        names = dict(pins)
        pinned = ((node, names[i]) for i, node in enumerate(self.steps) if i in names and not self._merged(node))
        self._search_ahead(p for node, pin in pinned for p in self.picks(node) if pin.startswith(p.route.family))
        options = {node: self._options(node, names.get(i), allowance) for i, node in enumerate(self.steps)}
        if self._is_large and not everywhere and not self._search_in_waves(options, allowance, to_beat):
            return None
        while True:
            chosen, totals = decision = self._decide(options, allowance)
            if self.steps and totals[self.steps[-1]] > to_beat:
                return None
            unsearched = [
                (n, chosen[n]) for n in (self.steps if everywhere else self.used(chosen)) if chosen[n].has_bounds
            ]
            if not unsearched:
                return decision
            self._search(options, unsearched)

    def least_seconds(self) -> float:
        """The time of the best whole, with bounds in place of searches."""
        options = {node: self._options(node, None, math.inf) for node in self.steps}
        return self._decide(options, math.inf).totals[self.steps[-1]]

    def _decide(self, options: Picks, allowance: float, doubts: Mapping[int, float] = {}) -> Decision:
        """`doubts` has seconds to add to some picks, by their identity."""
        chosen, totals = decision = Decision({}, {})
        for node, picks in options.items():
            priced = ((max(p.extra_bytes, allowance), self.total(p, totals) + doubts.get(id(p), 0), p) for p in picks)
            _, totals[node], chosen[node] = min(priced, key=lambda entry: entry[:2])
        return decision

    def _search_ahead(self, picks: Iterable[Pick]) -> None:
        tasks = (task for pick in picks for task in pick.route.tasks if task.candidate.config is None)
        searches.search_ahead(((task.candidate.engine, task.problem) for task in tasks), self.router.target)

    def _search(self, options: Picks, wanted: Sequence[tuple[Node, Pick]]) -> None:
        """Put what a search finds in the place of each of these bounds."""
        self._search_ahead(pick for _, pick in wanted)
        for node, rough in wanted:
            settled = [pick for pick in self.settle(rough, False) if not pick.route.candidate.tuning_only]
            options[node] = [pick for pick in options[node] if pick is not rough] + settled

    def _search_in_waves(self, options: Picks, allowance: float, to_beat: float) -> bool:
        """Settle the likeliest bounds, and drop the other fused ones. False if the whole cannot beat `to_beat`."""
        for _ in range(_WAVES):
            least = self._decide(options, allowance).totals[self.steps[-1]]
            if least > to_beat:
                return False
            rough = (pick for picks in options.values() for pick in picks if pick.has_bounds)
            toll = min(_LEAST_GAIN, 0.1 / len(self.steps)) * least
            doubts = {id(pick): toll + pick.seconds * _FUSION_DOUBT * (len(pick.sources) - 2) for pick in rough}
            wave: dict[int, tuple[Node, Pick]] = {}
            for _ in range(_GUESSES):
                chosen = self._decide(options, allowance, doubts).chosen
                fresh = {id(p): (n, p) for n in self.used(chosen) if (p := chosen[n]).has_bounds and id(p) not in wave}
                wave |= fresh
                doubts |= {key: doubts[key] + pick.seconds * (_DISAPPOINTMENT - 1) for key, (_, pick) in fresh.items()}
            self._search(options, list(wave.values()))
        for node, picks in options.items():
            options[node] = [p for p in picks if not p.has_bounds or p.sources == node.children]
        return True

    def used(self, chosen: dict[Node, Pick]) -> list[Node]:
        needed = set(self.steps[-1:])
        for node in reversed(self.steps):
            if node in needed:
                needed.update(chosen[node].sources)
        return [node for node in self.steps if node in needed]

    def tasks(self, chosen: dict[Node, Pick]) -> list[Task]:
        """List the chosen routes' tasks in order, with the copies and the passes around them."""
        used, boundary, goal = self.used(chosen), self._boundary, self._request.exponent
        middle = [task for node in used for task in chosen[node].route.tasks] or [boundary.empty_sum()]
        last = _lone_exponent(self._request, self.router.target)
        if goal and used:
            middle, last = self._rescaled(chosen, goal)
        return [*map(self.router.settled, boundary.before), *middle, *map(self.router.settled, boundary.after), *last]

    def choices(self, chosen: dict[Node, Pick]) -> Choices:
        return Choices(self.path, tuple((self._position[node], chosen[node].route.name) for node in self.used(chosen)))

    def program(self, chosen: dict[Node, Pick], is_tight: bool = False) -> Program:
        tasks, request = self.tasks(chosen), self._request
        tasks = without_repeats(tasks) if request.aliases else tasks
        return closed(tasks, request.results(self.result), self.choices(chosen), self.router.target, is_tight)

    def _rescaled(self, chosen: dict[Node, Pick], goal: Goal) -> tuple[list[Task], list[Task]]:
        """The steps with the passes before them; and apart from them the result's, which follows any copy."""
        tasks: list[Task] = []
        for node in self.steps:
            before = self._stripper.before_step([child.tensor for child in node.children], node.tensor)
            tasks += [*before, *chosen[node].route.tasks]
        return tasks, [stripping.rescale(self._request, self.router.target, goal, [(before[-1].output, 1)])]


def closed(
    tasks: Sequence[Task], results: Sequence[Layout], choices: Choices, target: Target, is_tight: bool = False
) -> Program:
    """Merge the tiny tasks and place the temporaries. A tight program gives up running branches side by side."""
    program = assemble(merge(tasks), results, choices, keeps_branches_apart=target.is_gpu and not is_tight)
    return repacked(program) if is_tight else program


def _lone_exponent(request: Request, target: Target) -> list[Task]:
    """For a result that no step computes."""
    return [stripping.rescale(request, target, request.exponent, ())] if request.exponent else []


def _planning(request: Request, target: Target, options: Options, refusals: frozenset[Any], path: Path) -> Planning:
    return Planning(request, target, options, dict(refusals), path)


# A sliced network has dozens of short phases, which must not push its long one out.
_long_planning, _short_planning = caches.bounded(8)(_planning), caches.bounded(64)(_planning)


def planning_of(request: Request, target: Target, options: Options, refusals: Refusals, path: Path) -> Planning:
    """Remembered, since a request with a limit on memory is planned without one first."""
    steering = Options(engine=options.engine, precision=options.precision)
    remembered = _long_planning if len(path) > _FEW_STEPS else _short_planning
    return remembered(request, target, steering, frozenset(refusals.items()), path)


def modes_of(request: Request) -> tuple[list[paths.Modes], paths.Modes, list[int]]:
    """The network as a search for paths sees it: the inputs' modes, the result's, and the extents."""

    def modes(term: Sequence[int], shape: Sequence[int]) -> frozenset[int]:
        return frozenset(mode for mode, extent in zip(term, shape) if extent > 1)

    terms = [modes(term, layout.shape) for term, layout in zip(request.terms, request.inputs)]
    return terms, modes(request.output, request.result.shape), [max(extent, 1) for extent in request.extents]


def find_paths(request: Request, optimize: object, memory_limit: int | None = None) -> list[Path]:
    terms, output, extents = modes_of(request)
    room = math.inf if memory_limit is None else memory_limit / ITEMSIZE[request.dtype]
    found = paths.candidates(terms, output, extents, optimize, request.calls, room)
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
        return assemble(_lone_exponent(request, target), request.results(request.result), Choices(paths[0]))
    limit = math.inf if options.memory_limit is None else options.memory_limit
    programs: list[Program] = []
    for path in [choices.path] if choices else paths:
        fitting = [program.seconds for program in programs if program.workspace_bytes <= limit]
        if fitting and not frugal and fitting[0] * request.calls < _STEP_PLANNING_SECONDS * len(path):
            break
        planning = planning_of(request, target, options, refusals, path)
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
