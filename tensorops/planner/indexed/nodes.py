"""The ways to run an expression as one step, each with a rough time."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...core import dtypes
from ...core.indexed.expression import Expression, Lookup, Term, distinct
from ...core.indexed.nest import MOST_ENTRIES, MOST_KNOWN_POSITIONS
from ...core.indexed.products import product_of
from ...core.units import round_up
from ...engines.base import soft_max
from ...engines.cpu import indexed as cpu_loops
from ..paths.quick import quick_tree

DENSE, FUSED, NUMPY, PRODUCTS = "dense", "fused", "numpy", "products"
# Beyond these, a kernel for the values of small indices would not keep its work in registers.
_MOST_KNOWN_EXTENT, _MOST_KNOWN_SLOTS = 512, 1024
# A sparse matrix with more entries than this is likelier a graph, and its kernel would take seconds to compile.
_MOST_KNOWN_PAIRS = 256
# Sorting the entries of a gather pays only if a row has so many bytes.
_LEAST_SORTED_BYTES = 256
_SECTOR_BYTES = 32


class Rates(NamedTuple):
    """Of an H200, and of two cores with AVX2. Only their ratios matter."""

    step_seconds: float
    bytes_per_second: float
    gathered_weight: float  # a gathered byte often comes from a cache
    dense_terms_per_second: float
    row_factors_per_second: float  # in a fused step on long rows
    lone_factors_per_second: float
    products_seconds: float  # to start the products of an index that picks matrices
    tile_side: int


_GPU = Rates(1e-5, 3.5e12, 0.4, 2e13, 8e12, 4e12, 1e-5, 128)
_CPU = Rates(1e-5, 2e10, 0.4, 5e10, 3e10, 1e9, 5e-4, 16)


class Setting(NamedTuple):
    """All that the choice of steps knows besides the expression."""

    extents: Sequence[int]
    types: Sequence[str]  # of the operands
    dtype: str  # of the result
    precision: str
    is_gpu: bool
    memory_limit: int | None = None

    @property
    def has_one_type(self) -> bool:
        """Whether fused steps need all their tensors in the type of the arithmetic, as the CPU's loops do."""
        return not self.is_gpu and cpu_loops.has_type(dtypes.arithmetic(self.dtype))

    @property
    def held(self) -> str:
        """The type of an intermediate."""
        return dtypes.arithmetic(self.dtype) if self.has_one_type else dtypes.held_type(self.dtype, self.precision)

    @property
    def rates(self) -> Rates:
        return _GPU if self.is_gpu else _CPU

    def type_of(self, source: "Source") -> str:
        return source.dtype if isinstance(source, Node) else self.types[source]

    def volume(self, modes: Iterable[int]) -> int:
        return math.prod([self.extents[mode] for mode in set(modes)])


class Node(NamedTuple):
    method: str
    expression: Expression
    inputs: tuple["Source", ...]
    dtype: str  # of its result
    result_bytes: int
    flops: int
    bytes_moved: int
    seconds: float
    known: tuple[Lookup, ...] = ()  # the step is made for the values of these small indices
    sorted_by: Lookup | None = None  # a gather in whose sorted order the step runs
    only_rounds: bool = False  # it narrows the finished result

    @property
    def earlier(self) -> list["Node"]:
        return [source for source in self.inputs if isinstance(source, Node)]

    @property
    def total_seconds(self) -> float:
        return self.seconds + sum([node.total_seconds for node in self.earlier])

    @property
    def peak_bytes(self) -> int:
        """The most that intermediates take at once, up to this step."""
        held = peak = 0
        for node in self.earlier:
            held += node.result_bytes
            peak = max(peak, held + node.peak_bytes)
        return peak


# An earlier step, or the position of an operand.
Source = Node | int


def _known(expression: Expression, setting: Setting) -> tuple[Lookup, ...]:
    """Find the coordinates of a small sparse tensor, such as coupling coefficients: short indices along one mode.

    A small graph's edges must not be taken for those, since they change. They index the first axis of their tensors.
    """
    tensors, extents, found = (*expression.terms, expression.output), setting.extents, []
    first_axes = {term[0] for term in tensors if term}
    for mode in distinct(mode for lookup in expression.lookups for mode in lookup.modes):
        lookups = tuple([lookup for lookup in expression.lookups if mode in lookup.modes])
        picked = [lookup.picked for lookup in lookups]
        slots = setting.volume(set(expression.output).intersection([mode, *picked]))
        if (
            len(lookups) > 1
            and all(lookup.modes == (mode,) for lookup in lookups)
            and not first_axes.issuperset(picked)
            and 0 < extents[mode] <= (MOST_KNOWN_POSITIONS if len(lookups) > 2 else _MOST_KNOWN_PAIRS)
            and all(extents[own] <= _MOST_KNOWN_EXTENT for own in picked)
            and slots <= _MOST_KNOWN_SLOTS
        ):
            found.append(lookups)
    return max(found, key=len, default=())


def _row(expression: Expression, term: Term, looked_up: Sequence[Lookup], setting: Setting) -> int:
    """Count the elements of a tensor that one position of these lookups stands for."""
    outer = {mode for picked, modes in looked_up for mode in (picked, *modes)}
    return setting.volume(set(term) - outer)


def _sorted_by(expression: Expression, gathers: Sequence[Lookup], setting: Setting) -> Lookup | None:
    """Choose the gather whose rows are best read once each, in a step that writes a result for each of its entries."""
    if not setting.is_gpu or len(expression.terms) < 2:
        return None
    best, most = None, _LEAST_SORTED_BYTES // dtypes.ITEMSIZE[setting.held] - 1
    for lookup in gathers:
        repeats_rows = setting.volume(lookup.modes) >= setting.extents[lookup.picked]
        if not lookup.modes or not repeats_rows or not set(lookup.modes).issubset(expression.output):
            continue
        rows = {term: _row(expression, term, gathers, setting) for term in expression.terms}
        own = next(row for term, row in rows.items() if lookup.picked in term)
        # An operand that lacks the index's last mode is read in runs as it is, and sorting would break those.
        in_runs = [
            row
            for term, row in rows.items()
            if lookup.modes[0] in expression.spanned(term) and lookup.modes[-1] not in expression.spanned(term)
        ]
        if own > max([most, *in_runs]):
            best, most = lookup, own
    return best


def _has_rows(expression: Expression, setting: Setting) -> bool:
    """Whether the operands end in a long run of modes that no index has, wherever they have its last mode."""
    outer = {mode for picked, modes in expression.lookups for mode in (picked, *modes)}
    for term in expression.terms:
        run = list(itertools.takewhile(lambda mode: mode not in outer, reversed(term)))
        if setting.volume(run) >= 8 and all(run[0] not in other[:-1] for other in expression.terms):
            return True
    return False


def _fused(expression: Expression, inputs: Sequence[Source], dtype: str, setting: Setting) -> Node | None:
    rates, looped, types = setting.rates, expression.looped, list(map(setting.type_of, inputs))
    is_native = setting.is_gpu or (cpu_loops.has_type(dtype) and set(types) == {dtype})
    known = _known(expression, setting) if is_native else ()
    scatters = [lookup for lookup in expression.lookups_in(expression.output) if lookup not in known]
    gathers = [lookup for lookup in expression.lookups_in(*expression.terms) if lookup not in known]
    fits = cpu_loops.has_room(len(inputs), len(gathers), len(looped) + len(expression.lookups))
    # The longest mode is likely to be the lane, and so not to be walked.
    walked = setting.volume(looped) // max([1, *(setting.extents[mode] for mode in looped)])
    if len(inputs) > 1 and not (is_native and fits and walked <= MOST_ENTRIES):
        return None
    sorted_by = None if scatters else _sorted_by(expression, gathers, setting)
    ordered = [mode for lookup in scatters for mode in lookup.modes]

    result_bytes = setting.volume(expression.output) * dtypes.ITEMSIZE[dtype]
    moved, traffic = result_bytes, float(result_bytes)
    for term, name in zip(expression.terms, types):
        own, itemsize = [lookup for lookup in gathers if lookup.picked in term], dtypes.ITEMSIZE[name]
        if not own or own == [sorted_by]:
            # A scatter reads in its own order, so it reads again what several of its entries share.
            again = setting.volume([*term, *ordered]) - setting.volume(term) if set(term) & set(ordered) else 0
            moved += setting.volume(term) * itemsize
            traffic += (setting.volume(term) + rates.gathered_weight * again) * itemsize
            continue
        entries, row = (
            [mode for lookup in own for mode in lookup.modes],
            _row(expression, term, own, setting) * itemsize,
        )
        moved += min(setting.volume(term) * itemsize, setting.volume(entries) * row)
        traffic += rates.gathered_weight * setting.volume(entries + ordered) * max(row, _SECTOR_BYTES)
    factors = setting.volume(looped) * len(inputs)
    speed = rates.row_factors_per_second if _has_rows(expression, setting) else rates.lone_factors_per_second
    seconds = rates.step_seconds + soft_max(traffic / rates.bytes_per_second, factors / speed / (2 if known else 1))
    method = FUSED if is_native and (fits or setting.is_gpu) else NUMPY
    known = known if method == FUSED else ()
    return Node(method, expression, tuple(inputs), dtype, result_bytes, factors, moved, seconds, known, sorted_by)


def _products(fused: Node, setting: Setting) -> Node | None:
    """Run a fused step as a matrix product for each position of its index. It falls back on the same tables."""
    expression, rates = fused.expression, setting.rates
    if fused.method != FUSED or dtypes.KIND[fused.dtype] not in "fc" or not (product := product_of(expression)):
        return None
    (lookup,), types = expression.lookups, set(map(setting.type_of, fused.inputs))
    # Each group's last tile is half empty, on average.
    entries = setting.volume(lookup.modes + product.inner) + setting.extents[lookup.picked] * rates.tile_side // 2
    sides = [
        round_up(setting.volume(modes), rates.tile_side // 2) for modes in (product.row + product.term, product.column)
    ]
    speed = rates.dense_terms_per_second * (10 if setting.is_gpu and types.issubset(dtypes.HALVES) else 1)
    seconds = rates.products_seconds + entries * setting.volume(product.batch) * math.prod(sides) / speed
    seconds += fused.bytes_moved * (1 if setting.is_gpu else 3) / rates.bytes_per_second
    return fused._replace(method=PRODUCTS, seconds=seconds, sorted_by=None if product.scatters else lookup)


def _dense(expression: Expression, inputs: Sequence[Source], dtype: str, setting: Setting) -> Node:
    rates, itemsize = setting.rates, dtypes.ITEMSIZE[dtype]
    tree = quick_tree(list(map(distinct, expression.terms)), expression.output, setting.extents, "auto")
    result_bytes, terms = setting.volume(expression.output) * itemsize, sum(map(tree.work, tree.steps))
    moved = result_bytes + itemsize * sum([tree.size(n) for n in range(len(inputs))])
    moved += 2 * itemsize * sum([tree.size(n) for n in list(tree.steps)[:-1]])
    speed = rates.dense_terms_per_second * (10 if setting.is_gpu and dtype in dtypes.HALVES else 1)
    seconds = rates.step_seconds * max(1, len(tree.steps)) + moved / rates.bytes_per_second + terms / speed
    return Node(DENSE, expression, tuple(inputs), dtype, result_bytes, 2 * terms, moved, seconds)


def offers(expression: Expression, inputs: Sequence[Source], dtype: str, setting: Setting) -> list[Node]:
    """There is always one for a dense expression, and for one with a single operand."""
    if not expression.lookups:
        return [_dense(expression, inputs, dtype, setting)]
    fused = _fused(expression, inputs, dtype, setting)
    # On the CPU, products work on sorted copies of the rows.
    may_copy = setting.is_gpu or setting.memory_limit is None
    return [node for node in (fused, fused and may_copy and _products(fused, setting)) if node]


def recounted(node: Node, setting: Setting) -> Node:
    """Give a step's counts for exact extents. The setting's types are those of the step's own inputs."""
    found = offers(node.expression, range(len(node.inputs)), node.dtype, setting)
    return next((own for own in found if own.method == node.method), node)
