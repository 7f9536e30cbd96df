"""Sums and products on the CPU: BLAS through numpy.matmul, and NumPy's loops for the rest."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import einsum as numpy_einsum  # Bound now, since a program may put ours in its place.
from numpy import matmul  # Bound now, since a program may put ours in its place.

from ... import native
from ...arrays.adapter import host_viewer
from ...core import dtypes
from ...core.layout import Layout
from ...core.problem import Access, Problem, Scaling
from ...core.semirings import UFUNCS, saturates
from ...core.target import Target
from ..base import Candidate, Declined, Launch, multiply_adds
from ..matrices import Product, as_product
from . import long_sums, semiring_sums
from .compiled.types import widest_vector_bytes
from .prices import PRICED_THREADS, Terms, halves, nanoseconds_of
from .views import viewer

_BLAS_TYPES = ("float32", "float64", "complex64", "complex128")
# Once woken, BLAS's threads spin for a tenth of a second. That slows our own threads, and PyTorch's or PySCF's.
_SPINNING_SECONDS = 1e-3
# By the bytes of a vector. OpenBLAS shares out its work worse than our loops: a little on two cores of an EPYC with
# AVX2, and much on 16 of a Xeon with AVX-512.
_SHARED_BLAS_SLOWDOWN = {16: 1.0, 32: 1.07, 64: 1.4}
_Viewers = list[Callable[[int], np.ndarray]]


def _refusal(problem: Problem) -> Declined | None:
    if problem.scaling == Scaling.BETA or problem.output.dtype != problem.dtype:
        return Declined(f"NumPy's loops overwrite a result of type {problem.dtype}")
    return Declined("NumPy's loops do not conjugate") if any(tensor.conj for tensor in problem.inputs) else None


def on_blas(problem: Problem, target: Target) -> Candidate | None:
    if _refusal(problem) or problem.dtype not in _BLAS_TYPES or any(t.dtype != problem.dtype for t in problem.inputs):
        return None
    if isinstance(product := as_product(problem), Product) and product.k > 1:
        # Our loops multiply by a vector at the speed of memory. BLAS may take ten times as long, with no pattern.
        is_doubtful = native.cpu_loops is not None and min(product.m, product.n) == 1
        return Candidate("cpu", "matmul", _blas_seconds(problem, product, target), product, tuning_only=is_doubtful)
    return None


def propose(problem: Problem, target: Target) -> list[Candidate] | Declined:
    loops, blas = Candidate("cpu", "loops", _loop_seconds(problem, target), "loops"), on_blas(problem, target)
    return _refusal(problem) or ([loops, blas] if blas else [loops])


def _loop_seconds(problem: Problem, target: Target) -> float:
    largest = max(problem.tensors, key=problem.size)
    inner = problem.extents[largest.modes[0]] if largest.modes else 1
    per_term = (0.5e-9 if problem.summed else 0.2e-9) * (3 if dtypes.is_complex(problem.dtype) else 1)
    per_term *= 1 if problem.is_sum_product else 10 if problem.reduce == "logaddexp" else 2
    terms = problem.volume(range(len(problem.extents)))
    return 4e-6 + terms * (per_term + 8e-9 / max(inner, 1)) + problem.bytes_moved / target.bytes_per_second


def blas_terms(problem: Problem, product: Product, target: Target) -> Terms:
    m, n, k, count = product.m, product.n, product.k, problem.volume(product.batch)
    vector_bytes = target.vector_bytes or widest_vector_bytes()
    lanes = vector_bytes // halves(vector_bytes) // dtypes.part_size(problem.dtype)
    lines, is_vector = count * problem.output.itemsize / 64, min(m, n) == 1
    shapes = (product.a, (m, k)), (product.b, (k, n))
    matrices = [(own.leading, *shape[:: 1 if own.operation == "N" else -1]) for own, shape in shapes]
    return {
        "BLAS calls": count,
        "BLAS chunked lines": lines * (m + n) * k * long_sums.is_needed(problem, product),
        "BLAS rows": count * (m + n + k),
        "BLAS rows with gaps": count * sum(rows for leading, length, rows in matrices if leading > length),
        "BLAS vector lines" if is_vector else "BLAS packed lines": lines * (m + n) * k,
        "BLAS written lines": lines * m * n,
        "BLAS terms": multiply_adds(problem) / lanes * (1 if is_vector else (1 + 8 / m) * (1 + 2 / n)),
        "calls": 2,
    }


def _blas_seconds(problem: Problem, product: Product, target: Target) -> float:
    # BLAS shares out one large matrix at a time, and is slow to start on a small one.
    least_shared = 2**17 if min(product.m, product.n) == 1 else 2**19
    threads = min(PRICED_THREADS, max(1, product.m * product.n * product.k / least_shared) ** 0.4)
    seconds = 1e-9 * nanoseconds_of(blas_terms(problem, product, target)) / threads
    if threads == 1 or native.cpu_loops is None:
        return seconds
    return seconds * _SHARED_BLAS_SLOWDOWN[target.vector_bytes or widest_vector_bytes()] + _SPINNING_SECONDS


def _matmul(problem: Problem, product: Product) -> tuple[_Viewers, Callable[..., Any]]:
    """NumPy prefers row-major matrices, so this computes the transpose of the column-major product."""

    def stack(tensor: Access, rows: int, columns: int, leading: int, flipped: bool) -> Callable[[int], np.ndarray]:
        batch = product.batch[::-1]
        shape = (*(problem.extents[m] for m in batch), columns, rows)
        strides = (*(tensor.strides[m] for m in batch), *((1, leading) if flipped else (leading, 1)))
        return host_viewer(Layout(shape, tuple(stride * tensor.itemsize for stride in strides), tensor.dtype))

    m, n, k, a, b, c_leading, _ = product
    right = stack(problem.inputs[a.position], m, k, a.leading, a.operation != "N")
    left = stack(problem.inputs[b.position], k, n, b.leading, b.operation != "N")
    result = stack(problem.output, m, n, c_leading, False)
    if b.position == 0:
        return [left, right, result], matmul
    return [right, left, result], lambda first, second, out: matmul(second, first, out)


def _loops(problem: Problem, room: int) -> tuple[_Viewers, Callable[..., Any]]:
    kept, every = problem.kept[::-1], problem.kept[::-1] + problem.summed[::-1]
    viewers = [*(viewer(problem, tensor, every) for tensor in problem.inputs), viewer(problem, problem.output, kept)]
    options: dict[str, Any] = {"dtype": dtypes.to_numpy(problem.dtype), "casting": "unsafe"}
    if 0 in problem.extents:
        return viewers, lambda *views: views[-1].fill(dtypes.identity(problem.reduce, problem.dtype))
    if not problem.summed and not saturates(problem.reduce, problem.dtype):
        return viewers, lambda a, b, out: UFUNCS[problem.combine](a, b, out=out, **options)
    if problem.is_sum_product:
        letters = string.ascii_letters[: len(every)]
        subscripts = ",".join([letters] * len(problem.inputs)) + "->" + letters[: len(kept)]
        return viewers, lambda *views: numpy_einsum(subscripts, *views[:-1], out=views[-1], **options)
    if len(problem.inputs) == 2 or problem.reduce == "logaddexp":
        viewers[:-1] = (viewer(problem, tensor, problem.summed[::-1] + kept) for tensor in problem.inputs)
        return viewers, semiring_sums.operation(problem, room)
    axes = tuple(range(len(kept), len(every)))
    return viewers, lambda a, out: UFUNCS[problem.reduce].reduce(a, axes, options["dtype"], out)


@dataclass(slots=True, eq=False)
class LoopLaunch(Launch):
    """One NumPy function on views of the problem's tensors."""

    problem: Problem
    viewers: _Viewers
    operate: Callable[..., Any]

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        views = [view(address) for view, address in zip(self.viewers, addresses)]
        self.operate(*views)
        if self.problem.scaling:
            views[-1] *= views[-1].dtype.type(alpha)


def prepare(problem: Problem, config: Product | str, room: int) -> Launch:
    product = config if isinstance(config, Product) else None
    if long_sums.is_needed(problem, product):
        return long_sums.prepare(problem, product, room)
    return LoopLaunch(problem, *(_matmul(problem, product) if product else _loops(problem, room)))
