"""Matrix products in a batch: their subscripts, their check of shapes, and one launch for different sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...arrays import ArrayInfo
from ...builder.specification import check_out_layout
from ...core import dtypes
from ...core.errors import ShapeError
from ...core.layout import Layout, axis_order
from ...core.options import check_choice
from ...core.problem import Access, Scaling
from ...core.target import Target
from ...cuda import libraries
from ...cuda.device import get_device
from ...engines.base import multiply_adds
from ...engines.grouped.problem import TERMS, matrix_products
from ...engines.grouped.problem import Grouped as GroupedProblem
from ...engines.kernels import grouped
from ...engines.kernels.common.launch import KernelLaunch
from ..dispatcher import Dispatcher
from .launches import Grouped

Member = tuple[ArrayInfo, ...]  # the operands of one call, and then its out if there is one
# What one call of a loop costs, what share of the peak it reaches, and how long one block takes for a term of its sum.
_SECONDS_PER_CALL, _SHARE_OF_PEAK, _SECONDS_PER_TERM = 30e-6, 0.7, 30e-9


def gemm_subscripts(trans_a: str, trans_b: str) -> tuple[str, tuple[int, ...]]:
    """The subscripts, and the operands to conjugate."""
    check_choice("trans_a", trans_a, ("N", "T", "C"))
    check_choice("trans_b", trans_b, ("N", "T", "C"))
    subscripts = f"{'ik' if trans_a == 'N' else 'ki'},{'kj' if trans_b == 'N' else 'jk'}->ij"
    return subscripts, (0,) * (trans_a == "C") + (1,) * (trans_b == "C")


def check_matrices(a: tuple[int, ...], b: tuple[int, ...], trans_a: str, trans_b: str) -> None:
    """Unlike einsum, a matrix product does not broadcast its sum."""
    if len(a) != 2 or len(b) != 2 or a[1 if trans_a == "N" else 0] != b[0 if trans_b == "N" else 1]:
        raise ShapeError(f"cannot multiply matrices of shape {a} (trans_a={trans_a!r}) and {b} (trans_b={trans_b!r})")


@dataclass(frozen=True)
class MatrixCheck:
    """`check_matrices` as a value that a dispatcher can be cached under."""

    trans_a: str
    trans_b: str

    def __call__(self, a: tuple[int, ...], b: tuple[int, ...]) -> None:
        check_matrices(a, b, self.trans_a, self.trans_b)


def _oriented(layout: Layout, trans: str) -> Layout:
    if trans == "N":
        return layout
    return layout._replace(
        shape=layout.shape[::-1], byte_strides=layout.byte_strides[::-1], conj=layout.conj != (trans == "C")
    )


def transposed_products(
    matrices: Sequence[tuple[Layout, Layout, Layout]], dtype: str, scaling: Scaling
) -> GroupedProblem:
    """Every c = a @ b, as c.T = b.T @ a.T on tables of addresses. The members agree in types and conjugates."""
    a_list, b_list, c_list = zip(*matrices)
    sizes = np.array([(c.shape[1], c.shape[0], a.shape[1]) for a, c in zip(a_list, c_list)])
    places = [[(n, *own.strides[::-1]) for n, own in enumerate(column)] for column in (b_list, a_list, c_list)]
    b, a, c = (Access((), column[0].dtype, conj=column[0].conj) for column in (b_list, a_list, c_list))
    return replace(matrix_products(sizes, np.array(places), (b, a, c), dtype, scaling), has_addresses=True)


def grouped_launch(
    dispatcher: Dispatcher, members: Sequence[Member], has_out: bool, scaling: Scaling
) -> Grouped | None:
    """One launch for members of different layouts, if they are matrix products of one type and none is very large."""
    check = getattr(dispatcher, "check", None)
    if not isinstance(check, MatrixCheck):
        return None
    device = get_device(members[0][0].device)
    if any(libraries.unmet(feature, device.target) for feature in ("kernels", "own memory")):
        return None
    compiler = dispatcher.compiler(members[0], has_out)
    dtype, result_type = compiler.specification.dtype, compiler.specification.output._dtype
    types = {tuple((array.layout.dtype, array.layout.conj) for array in member) for member in members}
    if len(types) > 1 or result_type not in (dtype, dtypes.arithmetic(dtype)):
        return None
    order = axis_order(2, compiler.options.order)
    matrices = []
    for member in members:
        check(member[0].layout.shape, member[1].layout.shape)
        a, b = _oriented(member[0].layout, check.trans_a), _oriented(member[1].layout, check.trans_b)
        shape = a.shape[0], b.shape[1]
        c = member[2].layout if has_out else Layout.dense(shape, result_type, order)
        if has_out:
            check_out_layout(c, shape, "ij")
        is_regular = a.is_regular and b.is_regular and c.is_regular
        if not is_regular or a.negated or b.negated or c.negated or c.conj:
            return None
        matrices.append((a, b, c))
    scalar_type = dtypes.arithmetic(dtype)
    problem = transposed_products(matrices, scalar_type, scaling)
    if not problem.product_count or _is_quicker_in_a_loop(problem, device.target):
        return None
    [spec] = grouped.offer(problem, device.target).config.specs(problem)
    return Grouped([c for _, _, c in matrices], scalar_type, KernelLaunch.of(spec, device, scalar_type))


def _is_quicker_in_a_loop(problem: GroupedProblem, target: Target) -> bool:
    """Whether the products are so large, or a sum so long, that better kernels repay a call for each."""
    own = grouped.offer(problem, target).seconds + _SECONDS_PER_TERM * problem.sizes[TERMS].max()
    best = multiply_adds(problem) / (target.matrix_lanes(problem.inputs[0].dtype) * target.clocks_per_second)
    return own > _SECONDS_PER_CALL * (problem.product_count + 1) + best / _SHARE_OF_PEAK
