"""Products on Hopper's matrix units, in which one warpgroup loads while others multiply.

Rows, columns, terms and the batch may each be several modes, at any strides. An operand may be an elementwise
product, and the sums may be multiplied by further tensors, or be an operand of a second product.
"""

from ....core import dtypes, needs
from ....core.problem import Problem
from ....core.target import Target
from ....core.units import round_up
from ...base import Candidate
from .choosing import MOST_COLUMNS, search
from .pricing import rate_of
from .product import Method, Product, as_product

COMPILE_SECONDS = 0.7
# Thinner products waste most of a tile, and smaller ones end before the pipeline has filled.
_LEAST_ROWS, _LEAST_COLUMNS, _LEAST_TERMS, _LEAST_SECONDS = 32, 8, 16, 2e-6
# The units cut a sum short where float32 would round it. Pieces make up for that by rounding less often, which takes
# a sum this long if its terms' sizes differ widely.
_LEAST_TERMS_OF_EXACT_PIECES = 128
_PRODUCTS_OF_EXACT_PIECES = 6
_MOST_INDEX = 2**30
_LIKE_OFFERS, _UNLIKE_OFFERS = 2, 3


def _has_exact_pieces(problem: Problem, product: Product) -> bool:
    return product.method == Method.AS_PIECES and problem.precision == "full"


def _extents(problem: Problem, product: Product) -> tuple[int, int]:
    """The numbers of rows and columns. A lone product takes its longer side for the rows."""
    first, second = (problem.volume(side.modes) for side in product.sides)
    return (first, second) if product.onward or first > second else (second, first)


def _bound(problem: Problem, product: Product, target: Target) -> float:
    """The seconds that a good config might take. The planner uses this to decide whether a search is worth its time."""
    (rows, columns), terms = _extents(problem, product), problem.volume(product.summed)
    all_rows = problem.volume(product.batch) * round_up(rows, 64)
    if product.onward:  # Only the rows are shared out, so few of them leave processors idle.
        all_rows, terms = max(all_rows, 128 * target.processors), terms + problem.volume(product.onward.modes)
    work = all_rows * round_up(columns, 8) * terms * (4 if dtypes.is_complex(problem.dtype) else 1)
    products = _PRODUCTS_OF_EXACT_PIECES if _has_exact_pieces(problem, product) else 1
    arithmetic = work * products / (0.75 * rate_of(product.method, target) * target.clocks_per_second)
    # A tile holds one element of a batch, so it uses little of each sector if the batch lies innermost.
    scattered = (problem.size(t) * 16 for t in problem.tensors if t.modes and t.modes[0] in product.batch)
    memory = (1.1 * problem.bytes_moved + sum(scattered)) / target.bytes_per_second
    return 5e-6 + max(memory, arithmetic) + 0.1 * min(memory, arithmetic)


def product_of(problem: Problem, target: Target) -> Product | None:
    """The problem as a product, or None if it is not one for this family."""
    if problem.indirect or problem.flops < _LEAST_SECONDS * target.lanes(problem.dtype) * target.clocks_per_second:
        return None
    if needs.unmet("warpgroups", target) or not (product := as_product(problem)):
        return None
    pieces_rate = rate_of(Method.AS_PIECES, target) / _PRODUCTS_OF_EXACT_PIECES
    if _has_exact_pieces(problem, product) and pieces_rate <= target.lanes(problem.dtype):
        return None
    rows, columns = _extents(problem, product)
    parts, terms = 1 + dtypes.is_complex(problem.dtype), problem.volume(product.summed)
    if product.onward:
        has_room = columns * parts <= MOST_COLUMNS[product.method]
        if not has_room or not _LEAST_COLUMNS <= problem.volume(product.onward.modes) * parts < _MOST_INDEX:
            return None
    least_terms = _LEAST_TERMS_OF_EXACT_PIECES if _has_exact_pieces(problem, product) else _LEAST_TERMS
    is_thick = rows >= _LEAST_ROWS and columns * parts >= _LEAST_COLUMNS and terms * parts >= least_terms
    return product if is_thick and max(rows, terms, problem.volume(product.batch)) < _MOST_INDEX else None


def is_frugal(workspace_bytes: int, problem: Problem) -> bool:
    return workspace_bytes < problem.bytes_moved / 16


def propose(problem: Problem, target: Target, searches: bool) -> list[Candidate]:
    product = product_of(problem, target)
    if product is None:
        return []
    if not searches:
        return [Candidate("kernels", "warpgroups", _bound(problem, product, target), None, 0, COMPILE_SECONDS)]
    found = search(problem, product, target)
    # The quickest that packs nothing is offered too, since a limit on memory may rule out the others.
    frugal = [entry for entry in found if is_frugal(entry.config.workspace_bytes(problem), problem)][:1]
    # The model errs alike on configs with one shape of tile, so the clock gains more from other shapes.
    by_shape = {entry.config.layout.shape: entry for entry in reversed(found)}
    unlike = sorted(by_shape.values(), key=lambda entry: entry.seconds)
    offers = {
        config.name: Candidate(
            "kernels", config.name, seconds, config, config.workspace_bytes(problem), COMPILE_SECONDS
        )
        for seconds, config in (*found[:_LIKE_OFFERS], *unlike[:_UNLIKE_OFFERS], *frugal)
    }
    return list(offers.values())
