"""What gemm_batched computes: each member's plan, and one grouped launch for members of different sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...arrays import ArrayInfo, Key, describe
from ...builder.compiler import Compiler
from ...builder.definition import definition_of
from ...builder.options import checked
from ...builder.specification import check_out_layout
from ...core import dtypes
from ...core.errors import ShapeError
from ...core.layout import Layout, axis_order
from ...core.options import Options, check_choice
from ...core.problem import Scaling
from ...cuda.device import get_device
from ...engines.kernels import grouped
from ...engines.kernels.common.launch import KernelLaunch
from ..binding import Binding
from ..cache import cached
from ..dispatcher import binding_of
from . import Member
from .launches import BatchLaunch, Grouped


def gemm_subscripts(trans_a: str, trans_b: str) -> tuple[str, tuple[int, ...]]:
    """The subscripts, and the operands to conjugate."""
    check_choice("trans_a", trans_a, ("N", "T", "C"))
    check_choice("trans_b", trans_b, ("N", "T", "C"))
    subscripts = f"{'ik' if trans_a == 'N' else 'ki'},{'kj' if trans_b == 'N' else 'jk'}->ij"
    return subscripts, (0,) * (trans_a == "C") + (1,) * (trans_b == "C")


def check_matrices(a: tuple[int, ...], b: tuple[int, ...], trans_a: str, trans_b: str) -> None:
    """Unlike einsum, a matrix product does not broadcast its sum."""
    if len(a) != 2 or len(b) != 2 or a[trans_a == "N"] != b[trans_b != "N"]:
        raise ShapeError(f"cannot multiply matrices of shape {a} (trans_a={trans_a!r}) and {b} (trans_b={trans_b!r})")


def _oriented(layout: Layout, trans: str) -> Layout:
    if trans == "N":
        return layout
    return layout._replace(
        shape=layout.shape[::-1], byte_strides=layout.byte_strides[::-1], conj=layout.conj != (trans == "C")
    )


@dataclass(frozen=True)
class GemmJob:
    trans_a: str
    trans_b: str
    subscripts: str
    options: Options
    calls: int = 1

    @classmethod
    def make(cls, trans_a: str, trans_b: str, dtype: Any, order: str) -> "GemmJob":
        subscripts, conj = gemm_subscripts(trans_a, trans_b)
        options = checked(Options(dtype, order=order, conj=conj), 2)
        return cls(trans_a, trans_b, subscripts, options)

    def _check(self, member: Sequence[ArrayInfo]) -> None:
        check_matrices(member[0].layout.shape, member[1].layout.shape, self.trans_a, self.trans_b)

    def compiler(self, member: Member, has_out: bool) -> Compiler:
        self._check(member)
        return Compiler(definition_of(self.subscripts, self.options, member, has_out))

    def binding(self, keys: tuple[Key, ...], has_out: bool, scaling: Scaling) -> Binding:
        return cached(GemmJob._checked_binding, self, keys, has_out, scaling)

    def _checked_binding(self, keys: tuple[Key, ...], has_out: bool, scaling: Scaling) -> Binding:
        self._check([describe(key) for key in keys])
        return binding_of(self.subscripts, self.options, keys, has_out, scaling)

    def group(self, members: Sequence[Member], has_out: bool, scaling: Scaling) -> BatchLaunch | None:
        specification = self.compiler(members[0], has_out).specification
        dtype, result_type = specification.dtype, specification.output._dtype
        types = {tuple(array.layout.dtype for array in member) for member in members}
        if len(types) > 1 or result_type not in (dtype, dtypes.arithmetic(dtype)):
            return None
        order = axis_order(2, self.options.order)
        matrices = []
        for member in members:
            self._check(member)
            a, b = _oriented(member[0].layout, self.trans_a), _oriented(member[1].layout, self.trans_b)
            shape = a.shape[0], b.shape[1]
            c = member[2].layout if has_out else Layout.dense(shape, result_type, order)
            if has_out:
                check_out_layout(c, shape, "ij")
            is_plain = (
                a.is_regular and b.is_regular and c.is_regular and not (a.negated or b.negated or c.negated or c.conj)
            )
            if not is_plain or not grouped.is_small(a, c):
                return None
            matrices.append((a, b, c))
        scalar_type = dtypes.arithmetic(dtype)
        spec, products, jobs = grouped.group(matrices, scalar_type, scaling)
        launch = KernelLaunch.of(spec, get_device(members[0][0].device), scalar_type)
        return Grouped([c for _, _, c in matrices], scalar_type, launch, products, jobs)
