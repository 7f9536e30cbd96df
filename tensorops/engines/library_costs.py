"""How long cuBLAS and cuTENSOR take."""

from ..problem import Problem
from ..target import Target
from ..units import round_up
from .base import matrix_type, multiply_adds, soft_max
from .matrices import Product


def _seconds(problem: Problem, target: Target, m: int, n: int, k: int) -> float:
    waste = round_up(m, 64) / m * round_up(n, 32) / n * round_up(k, 16) / k
    arithmetic = multiply_adds(problem) * waste / target.matrix_lanes(matrix_type(problem)) / target.clocks_per_second
    return soft_max(arithmetic / 0.78, problem.bytes_moved / target.bytes_per_second / 0.8)


def cublas_seconds(problem: Problem, product: Product, target: Target) -> float:
    return 6e-6 + _seconds(problem, target, max(product.m, product.n), min(product.m, product.n), product.k)


def cutensor_seconds(problem: Problem, target: Target) -> float:
    if len(problem.inputs) == 1 or not problem.summed:
        return 5e-6 + problem.bytes_moved / target.bytes_per_second / 0.7
    _, m, n, k = map(problem.volume, problem.groups)
    return 1e-5 + 1.1 * _seconds(problem, target, max(m, n), min(m, n), k)
