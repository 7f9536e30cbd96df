"""Matrix products in a batch: their subscripts, their check of shapes, and one launch for different sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...arrays import ArrayInfo
from ...builder.specification import check_out_layout
from ...core import dtypes
from ...core.errors import ShapeError
from ...core.layout import Layout, axis_order
from ...core.options import check_choice
from ...core.problem import Scaling
from ...cuda import libraries
from ...cuda.device import get_device
from ...engines.kernels import grouped
from ...engines.kernels.common.launch import KernelLaunch
from ..dispatcher import Dispatcher
from .launches import Grouped

Member = tuple[ArrayInfo, ...]  # the operands of one call, and then its out if there is one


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


def grouped_launch(
    dispatcher: Dispatcher, members: Sequence[Member], has_out: bool, scaling: Scaling
) -> Grouped | None:
    """One launch for members of different layouts, if they are small matrix products of one type."""
    check = getattr(dispatcher, "check", None)
    if not isinstance(check, MatrixCheck):
        return None
    device = get_device(members[0][0].device)
    if libraries.unmet("kernels", device.target):
        return None
    compiler = dispatcher.compiler(members[0], has_out)
    dtype, result_type = compiler.specification.dtype, compiler.specification.output._dtype
    types = {tuple(array.layout.dtype for array in member) for member in members}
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
        if not is_regular or a.negated or b.negated or c.negated or c.conj or not grouped.is_small(a, c):
            return None
        matrices.append((a, b, c))
    scalar_type = dtypes.arithmetic(dtype)
    spec, products, jobs = grouped.group(matrices, scalar_type, scaling)
    launch = KernelLaunch.of(spec, device, scalar_type)
    return Grouped([c for _, _, c in matrices], scalar_type, launch, products, jobs)
