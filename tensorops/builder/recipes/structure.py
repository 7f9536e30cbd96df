"""A call's structure: its subscripts and types, the order of each array's strides, and which extents are 1."""

from collections.abc import Sequence
from typing import NamedTuple

from ...arrays import STORED, ArrayInfo
from ...core import dtypes, notation
from ...core.layout import Layout
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.semirings import ORDINARY
from ...planner.paths.quick import MOST_OPERANDS, is_quick_to_order
from ..specification import arithmetic_type

# A recipe's kernels count in 32 bits.
MOST_ELEMENTS = 2**30


class StrideOrder(NamedTuple):
    """An array without its extents."""

    dtype: str
    rank: int
    axes: tuple[int, ...]  # those longer than 1, fastest first
    gaps: tuple[int, ...]  # those that do not begin where the faster ones end
    is_orderly: bool  # its strides are positive, and no two elements share an address
    conj: bool
    alignment: int


def takes(options: Options, operand_count: int) -> bool:
    """Whether a recipe may run a call with these options. The others ask for the planner."""
    is_ordinary = options.semiring == ORDINARY and options.memory_limit is None and options.engine is None
    is_plain = not options.tune and not options.strip_exponent
    return is_ordinary and is_plain and is_quick_to_order(options.optimize) and operand_count <= MOST_OPERANDS


def stride_order_of(array: ArrayInfo) -> StrideOrder | None:
    """None for an array that no recipe reads."""
    shape, strides, dtype, alignment, conj, negated, swapped = array.layout
    itemsize = end = dtypes.ITEMSIZE[dtype]
    if negated or swapped or alignment < min(itemsize, 16) or 0 in shape or array.adapter is STORED:
        return None
    axes, gaps, is_orderly, span = [], [], True, 0
    for step, axis in sorted([(abs(strides[axis]), axis) for axis, extent in enumerate(shape) if extent > 1]):
        if strides[axis] != end:
            if step % itemsize:
                return None
            gaps.append(axis)
            is_orderly = is_orderly and strides[axis] > span
        axes.append(axis)
        end, span = strides[axis] * shape[axis], span + step * (shape[axis] - 1)
    if span >= MOST_ELEMENTS * itemsize:
        return None
    return StrideOrder(dtype, len(shape), tuple(axes), tuple(gaps), is_orderly, conj, alignment)


class Structure:
    """Axes of extent 1 belong to the mode `self.one`, and so take no part. That settles broadcasting."""

    def __init__(self, subscripts: Subscripts, options: Options, layouts: Sequence[Layout], has_out: bool) -> None:
        shapes = [layout.shape for layout in layouts[: len(layouts) - has_out]]
        named, named_output = notation.parse(subscripts, shapes)
        notation.extents_of(named, shapes)
        types, self.has_out = [layout.dtype for layout in layouts], has_out
        self.dtype = arithmetic_type(
            types[: len(shapes)], types[-1] if has_out else None, options.dtype, options.casting
        )
        self.result_type = types[-1] if has_out else self.dtype
        terms, output, self.one = notation.numbered(named, named_output)
        self.names = list(dict.fromkeys(mode for term in named for mode in term))
        # For each axis of each array, the result included.
        self.terms = [tuple([m if n > 1 else self.one for m, n in zip(*pair)]) for pair in zip(terms, shapes)]
        present = {mode for term in self.terms for mode in term}
        self.output = tuple([mode if mode in present else self.one for mode in output])
        self._modes_of_axes = [mode for term in self.terms for mode in term]
        self._first_axes = [self._modes_of_axes.index(m) if m in present else -1 for m in range(self.one + 1)]
        self._modes_of_axes += self.output * has_out
        self.conj = [
            layout.conj != (n in options.conj) and dtypes.is_complex(layout.dtype)
            for n, layout in enumerate(layouts[: len(shapes)])
        ]

    def extents(self, layouts: Sequence[Layout]) -> list[int] | None:
        """Give each mode's extent. None if two axes disagree."""
        lengths = [extent for layout in layouts for extent in layout.shape]
        extents = [lengths[axis] if axis >= 0 else 1 for axis in self._first_axes]
        return extents if [extents[mode] for mode in self._modes_of_axes] == lengths else None

    def modes(self, term: Sequence[int]) -> tuple[int, ...]:
        """Those that take part, once each."""
        return tuple([mode for mode in dict.fromkeys(term) if mode != self.one])
