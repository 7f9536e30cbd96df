"""Operation: the builder's description of what to compute."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..builder.definition import PlanDefinition
from ..builder.placement import described
from ..builder.specification import OPERATORS, Specification, arithmetic_type
from ..calls.cache import cached
from ..core import notation
from ..core.descriptor import TensorDescriptor
from ..core.errors import DTypeError, OptionError, SubscriptError
from ..core.options import check_choice
from .plans import Plan, make_plan
from .preference import PlanPreference


@dataclass(frozen=True, repr=False)
class Operation:
    """A computation on mode-labelled tensors. Its plans compute out = alpha * result + beta * out.

    `dtype` and `casting` are as in `contract`.
    """

    _specification: Specification

    @classmethod
    def permutation(
        cls, a: TensorDescriptor, *, out: TensorDescriptor, dtype: Any = None, casting: str = "safe"
    ) -> "Operation":
        """`a` with its modes in the order of `out`'s."""
        return cls._make([a], out, dtype, casting)._without_sums("a permutation")

    @classmethod
    def contraction(
        cls, *operands: TensorDescriptor, out: TensorDescriptor, dtype: Any = None, casting: str = "safe"
    ) -> "Operation":
        """The operands' product, summed over the modes that `out` lacks."""
        return cls._make(operands, out, dtype, casting)

    @classmethod
    def reduction(
        cls, a: TensorDescriptor, *, out: TensorDescriptor, op: str = "add", dtype: Any = None, casting: str = "safe"
    ) -> "Operation":
        """`a` reduced by `op` ("add", "mul", "max" or "min") over the modes that `out` lacks."""
        check_choice("op", op, OPERATORS)
        return cls._make([a], out, dtype, casting, reduce=op)

    @classmethod
    def elementwise(
        cls,
        *operands: TensorDescriptor,
        out: TensorDescriptor,
        op: str = "add",
        dtype: Any = None,
        casting: str = "safe",
    ) -> "Operation":
        """The operands combined by `op` ("add", "mul", "max" or "min"), each broadcast to the modes of `out`."""
        check_choice("op", op, OPERATORS)
        return cls._make(operands, out, dtype, casting, combine=op)._without_sums("an elementwise operation")

    @classmethod
    def _make(
        cls, inputs: Sequence[TensorDescriptor], out: TensorDescriptor, dtype: Any, casting: str, **operators: Any
    ) -> "Operation":
        for tensor in (*inputs, out):
            if not isinstance(tensor, TensorDescriptor):
                raise DTypeError(
                    f"an Operation takes TensorDescriptors, not {type(tensor).__name__}; plan takes arrays"
                )
        name = arithmetic_type([tensor._dtype for tensor in inputs], out._dtype, dtype, casting)
        return cls(Specification(tuple(inputs), out, name, casting, **operators))

    def _without_sums(self, what: str) -> "Operation":
        kept = self._specification.output.modes
        for mode in self._specification.extents:
            if mode not in kept:
                raise SubscriptError(f"{what} keeps every mode, but out ({notation.show(kept)!r}) lacks {mode!r}")
        return self

    @property
    def subscripts(self) -> str:
        return self._specification.subscripts

    def estimate_workspace(self, size: str = "default", preference: PlanPreference | None = None) -> int:
        """Bytes of workspace: the least that needs no slices ("min"), what it takes unasked, or the most it can use."""
        check_choice("size", size, ("min", "default", "max"))
        default = self.plan(preference)
        if size == "min":
            return min(default.workspace_size, default._least_workspace())
        if size == "max":
            return max(default.workspace_size, self.plan(preference, memory_limit=sys.maxsize).workspace_size)
        return default.workspace_size

    def plan(self, preference: PlanPreference | None = None, *, memory_limit: int | str | None = None) -> Plan:
        """A plan that needs at most `memory_limit` bytes of workspace."""
        if preference is not None and not isinstance(preference, PlanPreference):
            raise OptionError(f"preference must be a PlanPreference, not {preference!r:.80}")
        specification, options = self._specification, (preference or PlanPreference())._options(memory_limit)
        *inputs, out = described([*specification.inputs, specification.output], options)
        return cached(make_plan, PlanDefinition(specification, options), tuple(inputs), out)

    def __repr__(self) -> str:
        return f"<Operation {self.subscripts} in {self._specification.dtype}>"
