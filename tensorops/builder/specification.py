"""What an operation computes, checked once and frozen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core import dtypes, exponents, notation, semirings
from ..core.descriptor import TensorDescriptor
from ..core.errors import DTypeError, OptionError, ShapeError, SubscriptError
from ..core.layout import Layout
from ..core.lazy import cached_property
from ..core.notation import Mode
from ..core.problem import Scaling
from ..planner.request import Request
from ..planner.tensors import laid_over
from ..program.steps import Buffer

OPERATORS = ("add", "mul", "max", "min")


def arithmetic_type(inputs: Sequence[str], out: str | None, dtype: Any, casting: str) -> str:
    """The type that the operands are cast to, by NumPy's rules."""
    name = dtypes.promote([*inputs, out] if out else inputs) if dtype is None else dtypes.name_of(dtype)
    for position, source in enumerate(inputs):
        if not dtypes.can_cast(source, name, casting):
            raise DTypeError(f"operand {position} is {source}, which casting={casting!r} does not turn into {name}")
    if out:
        _check_out_type(name, out, casting)
    return name


def _check_out_type(dtype: str, out: str, casting: str) -> None:
    if not dtypes.can_cast(dtype, out, casting):
        raise DTypeError(f"the result is {dtype}, which casting={casting!r} does not write to an out of type {out}")


def check_strippable(semiring: str, dtype: str) -> None:
    if semiring != semirings.ORDINARY:
        raise OptionError(f"strip_exponent=True is for sums of products, not for semiring={semiring!r}")
    if dtype not in exponents.TYPES:
        raise DTypeError(f"strip_exponent=True works in {', '.join(exponents.TYPES)}, not in {dtype}; pass a dtype")


def check_operands(
    given: Sequence[tuple[Any, str]],
    planned: Sequence[tuple[Any, str]],
    any_type: bool = False,
    terms: Sequence[Sequence[Mode]] = (),
) -> None:
    """Compare the shape and the type of each operand with a plan's. An error shows the operand's term, if given."""
    if len(given) != len(planned):
        raise SubscriptError(f"the plan takes {len(planned)} operand(s) but {len(given)} were passed")
    for position, ((shape, dtype), (planned_shape, planned_dtype)) in enumerate(zip(given, planned)):
        where = f"operand {position}" + (f" ({notation.show(terms[position])!r})" if terms else "")
        if shape != planned_shape:
            raise ShapeError(f"{where} has shape {shape} but the plan is for {planned_shape}")
        if dtype != planned_dtype and not any_type:
            raise DTypeError(f"{where} is {dtype} but the plan is for {planned_dtype}")


def check_out_layout(layout: Layout, shape: tuple[int, ...], modes: Sequence[Mode]) -> None:
    if layout.shape != shape:
        raise ShapeError(f"out has shape {layout.shape} but the result {notation.show(modes)!r} has {shape}")
    if layout.may_self_overlap:
        raise ShapeError(f"out has strides {layout.strides} for shape {shape}, so its elements may overlap")


@dataclass(frozen=True)
class Specification:
    inputs: tuple[TensorDescriptor, ...]
    output: TensorDescriptor
    dtype: str
    casting: str = "safe"
    reduce: str = "add"
    combine: str = "mul"
    any_order: bool = False
    semiring: str = semirings.ORDINARY  # any other takes the place of `reduce` and `combine`
    strip_exponent: bool | exponents.Goal = False
    positions: tuple[int, ...] = ()  # if it is part of a larger operation: where that one has each of its operands

    def __post_init__(self) -> None:
        if not self.inputs:
            raise SubscriptError("an operation needs at least one operand")
        notation.check_operand_count(len(self.inputs))
        if not self._is_supported_algebra:
            raise OptionError(f"no operation reduces by {self.reduce!r} what it combines by {self.combine!r}")
        semirings.check_type(self.semiring, self.dtype)
        if self.strip_exponent:
            check_strippable(self.semiring, self.dtype)
            if (self.reduce, self.combine, self.output._dtype) != ("add", "mul", self.dtype):
                raise OptionError("strip_exponent=True needs a contraction whose result has the arithmetic's type")
        if self.output.conjugated:
            raise OptionError("out cannot be conjugated; conjugate the operands")
        if dtypes.is_complex(self.dtype) and {self.reduce, self.combine} & {"max", "min"}:
            raise DTypeError(f"max and min need an order, which {self.dtype} lacks")
        notation.check_output([tensor.modes for tensor in self.inputs], self.output.modes)
        self._check_result(self.output._layout())

    @cached_property
    def extents(self) -> dict[Mode, int]:
        return notation.extents_of([t.modes for t in self.inputs], [t.extents for t in self.inputs])

    @cached_property
    def uses(self) -> Counter[Mode]:
        """On how many axes each mode lies, the result's included."""
        return Counter(mode for tensor in (*self.inputs, self.output) for mode in tensor.modes)

    @property
    def _is_supported_algebra(self) -> bool:
        """A contraction, a reduction of one operand, or an elementwise operation."""
        if self.semiring != semirings.ORDINARY:
            return (self.reduce, self.combine) == ("add", "mul")
        if self.combine != "mul":
            return self.reduce == "add" and len(self.extents) == len(self.output.modes)
        return self.reduce == "add" or len(self.inputs) == 1

    @property
    def _operators(self) -> tuple[str, str]:
        """How to reduce, and how to combine."""
        if self.semiring == semirings.ORDINARY:
            return self.reduce, self.combine
        if self.semiring == "max-product" and 0 in self.extents.values():
            return "add", "mul"  # Its zero is 0, where the maximum of nothing would be -inf.
        return semirings.SEMIRINGS[self.semiring][:2]

    @property
    def held_type(self) -> str:
        """Give the type of what a part of the operation computes for the rest, whatever the precision."""
        return dtypes.held_type(self.dtype, reduce=self._operators[0])

    @property
    def subscripts(self) -> str:
        return notation.show_subscripts([tensor.modes for tensor in self.inputs], self.output.modes)

    def check_inputs(self, layouts: Sequence[Layout]) -> None:
        planned = [(tensor.extents, tensor._dtype) for tensor in self.inputs]
        given = [(layout.shape, layout.dtype) for layout in layouts]
        check_operands(given, planned, terms=[tensor.modes for tensor in self.inputs])

    def check_out(self, layout: Layout) -> None:
        if self.strip_exponent:
            raise OptionError("strip_exponent=True returns two fresh arrays, and takes no out")
        self._check_result(layout)

    def _check_result(self, layout: Layout) -> None:
        shape = tuple(self.extents[mode] for mode in self.output.modes)
        check_out_layout(layout, shape, self.output.modes)
        if layout.dtype != self.output._dtype:
            raise DTypeError(
                f"out is {layout.dtype} but the plan is for {self.output._dtype}; pass such an out to plan"
            )

    def _guards_signs(self, terms: Sequence[tuple[int, ...]], output: Sequence[int], inputs: Sequence[Layout]) -> bool:
        """A lone step takes its maximum over whole terms, which is right for any values."""
        if not semirings.needs_signs_checked(self.semiring, self.dtype) or 0 in self.extents.values():
            return False
        if self.positions or len(inputs) > 2:
            return True
        # A mode along which only one operand varies is summed first, in a step of its own.
        tensors = (laid_over(Buffer(), term, layout) for term, layout in zip(terms, inputs))
        return len({frozenset(tensor.strides).difference(output) for tensor in tensors}) > 1

    def request(
        self, inputs: Sequence[Layout], result: Layout, any_order: bool, scaling: Scaling, overlaps: bool
    ) -> Request:
        if scaling and self.semiring != semirings.ORDINARY:
            raise OptionError(f"semiring={self.semiring!r} takes no alpha or beta")
        if scaling and self.strip_exponent:
            raise OptionError("strip_exponent=True takes no alpha or beta")
        number = {mode: index for index, mode in enumerate(self.extents)}
        *terms, output = (tuple(number[mode] for mode in tensor.modes) for tensor in (*self.inputs, self.output))
        return Request(
            terms=tuple(terms),
            output=output,
            extents=tuple(self.extents.values()),
            names=tuple(self.extents),
            inputs=tuple(layout._replace(conj=layout.conj != t.conjugated) for t, layout in zip(self.inputs, inputs)),
            result=result,
            dtype=self.dtype,
            reduce=self._operators[0],
            combine=self._operators[1],
            scaling=scaling,
            any_order=any_order,
            overlaps=overlaps,
            exponent=exponents.Goal.DECIMAL if self.strip_exponent is True else self.strip_exponent or None,
            guards_signs=self._guards_signs(terms, output, inputs),
        )
