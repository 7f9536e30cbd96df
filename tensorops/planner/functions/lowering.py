"""The forward pass over a function's outline: memory for each stored statement, and the tasks that fill it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core import dtypes
from ...core.functions.graph import LEAVES, Statement, View
from ...core.functions.pointwise import Pointwise
from ...core.functions.windows import Window
from ...engines.cpu import pointwise as on_cpu
from ...engines.kernels import pointwise as on_gpu
from ...program.steps import Buffer, Choices, Reference, Scalars, Task
from ..request import Request
from .fusing import Fused
from .instructions import Loads, Stored, problem_of
from .memory import Memory, fills_buffer, fresh, meet, place_of_source, unlisted
from .outline import Outline
from .prices import Prices
from .products import ProductPlanner, Slicer, Tree, placed, tree_of
from .sorting import behind_copies, is_pointwise, is_reduction


class Thrift(NamedTuple):
    """How far a program spares memory."""

    most_temporaries: int  # that one pointwise step reads
    most_side_sums: int  # in which products add up that cannot write their sum's layout
    allowance: float  # for one product's copies
    slices_beyond: float = math.inf  # a product that needs more bytes runs in slices


def on_buffers(tasks: Iterable[Task], new: Mapping[Buffer, Buffer]) -> list[Task]:
    return [replace(t, references=tuple(Reference(new.get(b, b), offset) for b, offset in t.references)) for t in tasks]


class Lowering:
    def __init__(
        self,
        outline: Outline,
        given: Mapping[Statement, Stored],
        prices: Prices,
        products: ProductPlanner,
        thrift: Thrift,
        slicer: Slicer,
    ) -> None:
        """`given` has the leaves that are in memory from the start."""
        self._outline, self._prices, self._products = outline, prices, products
        self._thrift, self._slicer = thrift, slicer
        self._memory = Memory(given, outline.readers)
        self._in_c_order: dict[Statement, Stored] = {}
        self._serial, self._where = 0, ""
        self.tasks: list[Task] = []
        self.serials: list[int] = []  # for each task, its place in the function as written
        self.choices: dict[Request, Choices] = {}

    def run(self, results: Sequence[tuple[View, Stored]], updates: Sequence[tuple[View, Stored]]) -> None:
        """Compute each view into its place: a fresh result, or an input that the function writes."""
        self._memory.writable = {place.buffer for _, place in updates}
        homes = {view.source: place_of_source(view, place) for view, place in updates}
        for statement in self._outline.stored:
            if statement.op not in LEAVES or statement.op == "number":
                self._serial, self._where = statement.serial, statement.where
                self._memory.unread.subtract(self._outline.reads[statement])
                home = homes.get(statement)
                is_free = home and self._memory.is_spent(home.buffer, statement)
                self._memory.keep(statement, self._compute(statement, home if is_free else None))
        self._deliver(results, updates)

    def _deliver(self, results: Sequence[tuple[View, Stored]], updates: Sequence[tuple[View, Stored]]) -> None:
        renamed: dict[Buffer, Buffer] = {}
        for view, place in results:
            found, self._where = self._memory.found(view), view.source.where
            is_own = found and found.buffer.position is None and not view.source.is_constant
            is_laid_out = found and found.window == place.window and fills_buffer(found)
            if found and is_own and is_laid_out and found.buffer not in renamed:
                renamed[found.buffer] = place.buffer
            else:
                self._copy(view, place)
        waiting = [(view, place) for view, place in updates if self._memory.found(view) != place]
        # An input may have to take what another holds now.
        waiting = [(self._set_aside(view), place) for view, place in waiting]
        for view, place in waiting:
            self._copy(view, place)
        self.tasks = on_buffers(self.tasks, renamed)

    def _set_aside(self, view: View) -> View:
        if view.source.op == "number" or self._memory.stored[view.source].buffer not in self._memory.writable:
            return view
        self._copy(view, aside := fresh(Window.dense(view.shape), view.dtype))
        return self._memory.as_view(aside, view.shape)

    def _located(self, statement: Statement, window: Window) -> Stored:
        """Where a window's elements lie. If no strides can say that, the statement is first copied into C order."""
        if found := self._memory.found(View(statement, window)):
            return found
        if statement not in self._in_c_order:
            shape = self._memory.stored[statement].window.shape
            self._in_c_order[statement] = fresh(Window.dense(shape), statement.dtype)
            self._copy(View(statement, Window.dense(shape)), self._in_c_order[statement])
        return self._in_c_order[statement]._replace(window=window)

    def _add(self, tasks: Iterable[Task], statements: Iterable[Statement]) -> None:
        as_written = sorted(statements, key=lambda own: own.serial)
        lines = [own.where for own in as_written if own.op not in ("number", "copy")]
        where = tuple(dict.fromkeys(filter(None, lines))) or (self._where,)
        for task in tasks:
            self.tasks.append(replace(task, where=where))
            self.serials.append(self._serial)

    def _compute(self, statement: Statement, place: Stored | None) -> Stored:
        """Compute a statement into `place`, or else where it suits. Tells where it lies."""
        if statement.op == "patch":
            return self._patch(statement)
        if is_pointwise(statement):
            fused = self._outline.fused[statement]
            found = self._pointwise(fused, place)
        elif statement.op == "dense":
            found = self._dense(self._outline.trees[statement], place or self._wished(statement), (1, 0))
        else:
            found = self._accumulate(statement, place)
        if place and found.buffer is not place.buffer:
            self._copy(self._memory.as_view(found, place.window.shape), place)
        return place or found

    def _wished(self, statement: Statement) -> Stored | None:
        wish = self._outline.wishes.get(statement)
        return fresh(wish, statement.dtype) if wish else None

    def _copy(self, view: View, place: Stored) -> None:
        """`place` may have another shape, but is then in one piece."""
        window = place.window.reshaped(view.shape)
        if window is None:
            self._copy(view, between := fresh(Window.dense(view.shape), view.dtype))
            return self._copy(self._memory.as_view(between, place.window.shape), place)
        root = unlisted("copy", view.shape, view.dtype, [view])
        found = self._pointwise(self._outline.fuser.alone(root), place := place._replace(window=window))
        if found.buffer is not place.buffer:
            self._copy(self._memory.as_view(found, view.shape), place)

    def _pointwise(self, fused: Fused, place: Stored | None) -> Stored:
        """It writes elsewhere if it cannot write `place`."""
        root, loops = fused.root, fused.loops
        is_plain_copy = root.op == "copy" and root.views[0].source in fused.loaded
        if is_plain_copy and not place and (same := self._memory.found(root.views[0])):
            return same
        loads = {(own, window): self._located(own, window) for own, places in fused.loaded.items() for window in places}
        if is_reduction(root):
            return self._reduce(fused, loads, place)
        window = place and loops.through(place.window)
        if not (place and window and self._may_write(place._replace(window=window), fused, loads)):
            spent = None if place else self._taken_over(fused, loads)
            place = spent or fresh(self._layout(fused, loads), root.dtype)
            window = loops.through(place.window)
        assert window is not None
        self._run(fused, *problem_of(fused, loads, place._replace(window=window)), place.buffer)
        return place

    def _may_write(self, output: Stored, fused: Fused, loads: Loads) -> bool:
        """A point may overwrite only what it alone reads."""
        return all(not meet(load, output) or (load == output and not fused.unrolled) for load in loads.values())

    def _taken_over(self, fused: Fused, loads: Loads) -> Stored | None:
        root, wish = fused.root, self._outline.wishes.get(fused.root)
        for load in loads.values():
            fits = load.dtype == root.dtype and load.window.shape == fused.loops.shape and fills_buffer(load)
            is_wanted = not wish or fused.loops.through(wish) == load.window
            if fits and is_wanted and self._memory.is_spent(load.buffer, root) and self._may_write(load, fused, loads):
                return load
        return None

    def _layout(self, fused: Fused, loads: Loads) -> Window:
        """As its readers wish. Or else like its largest input, with the unrolled axes slowest."""
        loops, wish = fused.loops, self._outline.wishes.get(fused.root)
        if wish and loops.through(wish):
            return wish
        grid = [axis for axis in range(len(loops.shape)) if axis not in fused.unrolled]
        leader = max((load.window for load in loads.values()), key=lambda own: own.footprint, default=None)
        if leader and leader.footprint == leader.size:
            grid = [grid[axis] for axis in leader.slowest_first]
        is_cut = loops.shape != fused.root.shape
        return loops if is_cut else Window.dense(loops.shape, [*fused.unrolled, *grid][::-1])

    def _run(self, fused: Fused, problem: Pointwise, buffers: Sequence[Buffer], output: Buffer) -> None:
        target = self._prices.target
        offers = (on_gpu if target.is_gpu else on_cpu).offers(problem, target)
        offer = min(offers, key=lambda own: own.seconds + own.setup_seconds / self._products.calls)
        ops = dict.fromkeys(own.op for own in reversed(fused.inside) if own.op not in ("number", "copy"))
        title = f"{', '.join(ops) or 'copy'} -> {fused.root.shape}"
        self._add([Task(problem, offer, tuple(map(Reference, (*buffers, output))), title)], fused.inside)

    def _reduce(self, fused: Fused, loads: Loads, place: Stored | None) -> Stored:
        """A pointwise step sums in parts, and a dense one adds those up."""
        root, engine = fused.root, on_gpu if self._prices.target.is_gpu else on_cpu
        dtype, rank = engine.type_of_parts(root.dtype), len(root.shape)
        window = fused.loops.through(Window.dense(root.shape).spread(range(rank), root.extents))
        assert window is not None
        problem, buffers = problem_of(fused, loads, Stored(Buffer(), window, dtype))
        count = engine.parts(problem, self._prices.target)
        parts = fresh(Window.dense((count, *root.shape)), dtype)
        self._run(fused, replace(problem, parts=count), buffers, parts.buffer)
        source, window = self._memory.as_view(parts, parts.window.shape)
        terms = View(source, window.permuted([*range(1, rank + 1), 0][: rank + (count > 1)]))
        total = parts._replace(window=Window.dense(root.shape))
        if count > 1:
            total = self._dense(tree_of(unlisted("dense", root.shape, dtype, [terms], (False,)), {}), None, (1, 0))
        if dtype == root.dtype:
            return total
        narrowed = unlisted("cast", root.shape, root.dtype, [self._memory.as_view(total, root.shape)])
        return self._pointwise(self._outline.fuser.alone(narrowed), place)

    def _factors(self, tree: Tree) -> list[Stored]:
        return [self._located(*view) for view in tree.factors]

    def _takes(self, tree: Tree, place: Stored | None) -> Stored | None:
        """The place with the product's shape, if the product can write there."""
        window = place and place.window.reshaped(tree.root.shape)
        if not place or not window or any(meet(factor, place) for factor in self._factors(tree)):
            return None
        return place._replace(window=window)

    def _dense(self, tree: Tree, place: Stored | None, scalars: Scalars) -> Stored:
        """It writes elsewhere if it cannot write `place`, which it must be able to if it adds."""
        products, factors, place = self._products, self._factors(tree), self._takes(tree, place)
        request = products.request(tree, factors, place, scalars)
        place = place or fresh(products.best_layout(request, tree.path), tree.root.dtype)
        tasks, choices = products.tasks(request, tree.path, self._thrift.allowance)
        self.choices[request] = choices
        needed = sum(task.candidate.workspace_bytes + task.output.nbytes for task in tasks)
        if needed > self._thrift.slices_beyond:
            in_place = products.request(tree, factors, place, scalars)
            tasks = [self._slicer(in_place, tree.path, int(self._thrift.slices_beyond))]
        scalar_type = dtypes.arithmetic(tree.root.dtype)
        alpha, beta = (dtypes.scalar_for(scalar, scalar_type, "a coefficient") for scalar in scalars)
        self._add(placed(tasks, [*factors, place], (alpha, beta)), tree.members)
        return place

    def _patch(self, statement: Statement) -> Stored:
        outline, windows = self._outline, statement.detail
        # A lone piece is computed from the old values before it is written. A second would find them changed.
        total = self._memory.started(statement, outline.reads[statement] if len(windows) > 1 else ())
        if not total or not all(window.through(total.window) for window in windows):
            layouts = outline.wishes.get(statement), _pieces_apart(statement), Window.dense(statement.shape)
            layout = next(own for own in layouts if own and all(window.through(own) for window in windows))
            total = fresh(layout, statement.dtype)
            if sum(window.size for window in windows) < statement.size:
                self._copy(statement.views[0], total)
        for window, view in zip(windows, statement.views[1:]):
            place = total._replace(window=window.through(total.window) or window)
            if outline.is_written_by_reader(view, statement):
                self._compute(view.source, place_of_source(view, place))
            else:
                self._copy(view, place)
        return total

    def _for_product(self, view: View, total: Stored) -> Stored | None:
        """Where a term of a sum has the elements of the product behind it."""
        place = place_of_source(view, total)
        if place and view.source.op == "copy":
            return self._for_product(view.source.views[0], place)
        return self._takes(self._outline.trees[view.source], place) if place else None

    def _natural(self, view: View, tree: Tree) -> Stored:
        """Memory for a sum, in the layout that suits this term."""
        request = self._products.request(tree, self._factors(tree), None, (1, 0))
        return fresh(_through_copies(view, self._products.best_layout(request, tree.path)), view.dtype)

    def _seconds(self, view: View, tree: Tree, total: Stored, scalars: Scalars) -> float:
        if not (place := self._for_product(view, total)):
            return math.inf
        return self._products.seconds(self._products.request(tree, self._factors(tree), place, scalars), tree.path)

    def _accumulate(self, statement: Statement, place: Stored | None) -> Stored:
        """Each product adds to the sum where it lies, or to a side sum in a layout that suits it better."""
        (beta, *coefficients), (start, *views) = statement.detail, statement.views
        trees = [self._outline.trees[behind_copies(view.source)] for view in views]
        read = [factor.source for tree in trees for factor in tree.factors]
        if place and self._memory.holds_any(place.buffer, read):
            place = None
        elif not place and beta:
            place = self._memory.started(statement, read)
        found, window = self._memory.found(start), place and place.window.reshaped(statement.shape)
        total = place._replace(window=window) if place and window else None
        if total and found and found != total and meet(found, total):
            total = None
        costliest = max(range(len(trees)), key=lambda n: math.prod(trees[n].extents))
        total = total or self._wished(statement) or self._natural(views[costliest], trees[costliest])
        if beta and found != total:
            self._copy(start, total)
        betas = {total: beta}  # for each sum, what its content is to be multiplied by; 0 while it is empty
        one_pass = self._prices.traffic(statement.nbytes)
        for coefficient, view, tree in zip(coefficients, views, trees):
            self._serial, chosen = tree.root.serial, total
            has_choice = self._thrift.most_side_sums and one_pass > self._prices.launch
            if has_choice or not self._for_product(view, total):
                seconds = {own: self._seconds(view, tree, own, (coefficient, betas[own])) for own in betas}
                side = self._natural(view, tree)
                extra = one_pass * (1 + 2 * (len(betas) == 1)) + self._prices.launch
                seconds[side] = self._seconds(view, tree, side, (coefficient, 0)) + extra
                chosen = min(seconds, key=seconds.__getitem__)
                if seconds[chosen] == math.inf:
                    chosen = side
            if chosen not in betas and len(betas) > max(1, self._thrift.most_side_sums):
                betas = self._gathered(statement, betas)
            if target := self._for_product(view, chosen):
                self._dense(tree, target, (coefficient, betas.get(chosen, 0)))
            else:
                self._memory.stored[tree.root] = self._dense(tree, None, (coefficient, 0))
                self._copy_through(view, chosen)
            betas[chosen] = 1
        self._gathered(statement, betas)
        return total

    def _copy_through(self, view: View, place: Stored) -> None:
        if view.source.op == "copy":
            self._memory.stored[view.source] = fresh(Window.dense(view.source.shape), view.dtype)
            self._copy_through(view.source.views[0], self._memory.stored[view.source])
        self._copy(view, place)

    def _gathered(self, statement: Statement, betas: dict[Stored, complex]) -> dict[Stored, complex]:
        """Add the side sums to the first."""
        total = next(iter(betas))
        if len(betas) > 1:
            terms = [(beta, self._memory.as_view(own, statement.shape)) for own, beta in betas.items() if beta]
            coefficients, views = zip(*terms)
            root = unlisted("sum", statement.shape, statement.dtype, views, coefficients)
            found = self._pointwise(self._outline.fuser.alone(root), total)
            if found.buffer is not total.buffer:
                self._copy(self._memory.as_view(found, total.window.shape), total)
        return {total: 1}


def _through_copies(view: View, layout: Window) -> Window:
    """The layout of a view's elements, given that of the statement behind its copies; or else C order."""
    inner = _through_copies(view.source.views[0], layout) if view.source.op == "copy" else layout
    return view.window.through(inner) or Window.dense(view.shape)


def _pieces_apart(statement: Statement) -> Window:
    """A layout in which the axes that no piece runs along are slowest, so that each piece of a stack is in one run."""
    own = Window.dense(statement.shape)
    moving = {abs(stride) for window in statement.detail for stride in window.strides}
    fastest_first = sorted(range(len(own.shape)), key=lambda axis: (own.strides[axis] not in moving, -axis))
    return Window.dense(own.shape, fastest_first)
