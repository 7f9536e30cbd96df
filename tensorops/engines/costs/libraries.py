"""The terms of the cost model for cuBLAS and cuTENSOR, whose insides we can only guess at."""

import math

from ...core import dtypes
from ...core.problem import Problem
from ...core.target import Target
from ...core.units import ceil_div, round_up
from ..base import matrix_type
from ..matrices import Product
from . import Terms

# A library may round a product up to any of these tiles of rows, columns and terms. The fit finds which it does.
_TILES = ((1, 1, 1), (32, 16, 8), (64, 32, 16), (128, 64, 16), (128, 128, 32))
_NARROW_TYPES = (*dtypes.HALVES, "tf32", "int8")


def seconds_per_term(unit: str, target: Target) -> float:
    """The time of one real multiply-add that the libraries' weights multiply.

    For narrow types it is half of what the card takes, and their weights add up to a little over two.
    """
    return (0.5 if unit in _NARROW_TYPES else 1) / target.matrix_lanes(unit) / target.clocks_per_second


def _product_terms(problem: Problem, target: Target, batch: int, m: int, n: int, k: int, is_aligned: bool) -> Terms:
    (n, m), unit = sorted((m, n)), matrix_type(problem)
    is_complex = dtypes.is_complex(problem.dtype)
    per_term = (4 if is_complex else 1) * seconds_per_term(unit, target)
    kind = "narrow" if unit in _NARROW_TYPES else unit
    memory = problem.bytes_moved / target.bytes_per_second
    terms = {"serial.launch": 4e-6, "serial.sum": 1e-6 * math.log2(k) / 10}
    if n == 1 and k > 1:
        terms[f"memory.{'batched_' * (batch > 1)}{'dots' if m == 1 else 'vectors'}"] = memory
        terms["memory.short_vectors"] = memory * 16 / min(k, m if m > 1 else k)
        terms["pipe.vectors"] = batch * ceil_div(m, 8) * 30 / target.clocks_per_second
        terms["chain.vectors"] = (batch > 1) * k * 2e-10
        return terms
    is_split = batch * m * n < 64 * 64 * target.processors and k > 8 * m
    shape = "split_sum" if is_split else "bytes" if n < 32 or k < 32 else "full_tiles"
    terms[f"memory.{shape}{'_batched' * (batch > 1)}"] = memory
    terms[f"pipe.split_sum_{kind}"] = is_split * 0.2 * batch * round_up(m, 64) * round_up(n, 64) * k * per_term
    terms["memory.thin"] = memory * 8 / min(n, k)
    for rows, columns, depth in _TILES:
        padded = batch * round_up(m, rows) * round_up(n, columns) * round_up(k, depth)
        terms[f"pipe.{kind}_{rows}x{columns}"] = padded * per_term * (1 if rows == 1 else 0.1)
    tiles = batch * ceil_div(m, 64) * ceil_div(n, 64)
    terms["pipe.tiles"] = tiles * 100 / target.clocks_per_second
    terms["pipe.tail"] = per_term * 128 * 64 * min(k, 1024) * target.processors * 0.3
    terms["chain.sum"] = per_term * target.processors * 32 * 32 * k * (batch > 1) * 0.3
    if not is_aligned:
        terms[f"pipe.{kind}_unaligned"] = batch * round_up(m, 64) * round_up(n, 32) * round_up(k, 16) * per_term
        terms["memory.unaligned"] = memory * (1 if kind == "narrow" else 0.2)
    return terms


def _is_aligned(problem: Problem) -> bool:
    """Whether every row of every tensor is made of whole 16-byte vectors, which the quickest kernels need."""
    return all(
        tensor.alignment == 16 and (extent if stride == 1 else stride) * tensor.itemsize % 16 == 0
        for tensor in problem.tensors
        for extent, stride in zip(problem.extents, tensor.strides)
    )


def _arithmetic(terms: Terms) -> float:
    """The seconds of the arithmetic without padding, by which other terms are scaled."""
    return sum(seconds for name, seconds in terms.items() if name.endswith(("_1x1", "pipe.vectors")))


def cublas_terms(problem: Problem, product: Product, target: Target) -> Terms:
    batch = problem.volume(product.batch)
    terms = _product_terms(problem, target, batch, product.m, product.n, product.k, _is_aligned(problem))
    if product.m == product.n == 1 and max(product.a.leading, product.b.leading) > product.k:
        terms["memory.gapped_dots"] = 2 * problem.bytes_moved / target.bytes_per_second
    if product.n == 1 or product.m == 1:
        terms[f"memory.vectors_of_{problem.inputs[0].itemsize}"] = 0.2 * problem.bytes_moved / target.bytes_per_second
        terms["memory.narrow_dots"] = terms.get("memory.dots", 0.0) * 2 / problem.inputs[0].itemsize
    for role, factor in (("a", product.a), ("b", product.b)):
        along_sum = (factor.operation == "N") == (role == "b")
        terms[f"pipe.{role}_along_sum_{dtypes.part_size(problem.dtype)}"] = 0.03 * _arithmetic(terms) * along_sum
    return terms


def cutensor_terms(problem: Problem, target: Target) -> Terms:
    is_contraction = len(problem.inputs) == 2 and bool(problem.summed)
    memory = problem.bytes_moved / target.bytes_per_second
    if is_contraction:
        batch, m, n, k = map(problem.volume, problem.groups)
        terms = _product_terms(problem, target, batch, m, n, k, _is_aligned(problem))
        arithmetic, size = _arithmetic(terms), dtypes.part_size(problem.dtype)
        fastest = {tensor.modes[0] for tensor in problem.inputs if tensor.modes}
        is_crossed = len(fastest) == 2 and fastest <= set(problem.summed)
        terms[f"pipe.many_modes_{size}"] = arithmetic * 0.1 * any(len(group) > 1 for group in problem.groups)
        terms["pipe.many_summed"] = arithmetic * 0.1 * (len(problem.summed) > 1)
        # If the operands' fastest modes are two different summed modes, one operand must be read across its rows.
        terms["memory.crossed_sums"] = memory * 2 * is_crossed
        terms["pipe.crossed_sums"] = arithmetic * 0.5 * is_crossed
        # A milder form of that cost arises when the operands only disagree on the order of the summed modes.
        firsts = [next((mode for mode in tensor.modes if mode in problem.summed), -1) for tensor in problem.inputs]
        terms[f"memory.reordered_sums_{problem.inputs[0].itemsize}"] = memory * (firsts[0] != firsts[1])
        # cuTENSOR seems to cut its tiles from single modes, so an extent that 128 does not divide wastes arithmetic.
        firsts = [problem.extents[group[0]] for group in problem.groups[1:3] if len(group) > 1]
        terms["pipe.ragged_modes"] = arithmetic * 0.3 * sum(round_up(e, 128) / e - 1 for e in firsts if 32 < e < 512)
        # A short one makes the tiles narrow, and each reads the other operand again.
        terms[f"pipe.narrow_tiles_{problem.inputs[0].itemsize}"] = arithmetic * sum(
            128 / max(e, 32) - 1 for e in firsts if e < 128
        )
        terms["memory.many_modes"] = memory * 0.1 * max(0, len(problem.extents) - 3)
        # Only the very smallest matrices have a kernel of their own. Each of the others takes a whole block.
        terms["pipe.small_matrices"] = batch * (m * n > 16) * 300 / target.clocks_per_second
        terms[f"memory.batched_vectors_of_{size}"] = memory * (batch > 1 and min(m, n) == 1)
        kind = "contraction"
    else:
        kind = "copy" if problem.is_copy else "reduction" if problem.summed else "elementwise"
        terms = {"serial.launch": 4e-6, f"memory.{kind}": memory}
        is_broadcast = any(len(tensor.modes) < len(problem.extents) for tensor in problem.inputs)
        terms[f"memory.broadcast_{problem.output.itemsize}"] = memory * is_broadcast
        terms["memory.scalar"] = memory * 4 / min(4, problem.output.itemsize) ** 2 * (not _is_aligned(problem))
    for tensor in problem.tensors:
        if modes := tensor.modes:
            seconds = problem.size(tensor) * tensor.itemsize / target.bytes_per_second
            side = "write" if tensor is problem.output else "read"
            shortness = min(4.0, 32 / (problem.extents[modes[0]] * tensor.itemsize))
            is_batch = is_contraction and modes[0] in problem.groups[0]
            for name, share in ((f"{kind}_short_{side}s", shortness), (f"batch_first_{side}s", is_batch)):
                terms[f"memory.{name}"] = terms.get(f"memory.{name}", 0.0) + seconds * share
    return terms
