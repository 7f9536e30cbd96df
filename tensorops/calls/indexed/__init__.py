"""One call of a contraction with indexed axes: it finds the tree of steps for like extents, and runs each."""

from collections.abc import Sequence
from typing import Any

from ... import caches
from ...arrays import HOST, ArrayInfo, describe, read_all
from ...arrays.indexed.libraries import library_for
from ...arrays.indexed.positions import Positions
from ...builder.placement import home_of, leading_adapter, required_device
from ...builder.specification import arithmetic_type
from ...core import dtypes
from ...core.errors import UnsupportedError
from ...core.indexed.expression import Expression
from ...core.notation import Mode
from ...core.options import Options
from ...planner.indexed import tree_of
from ...planner.indexed.nodes import DENSE, Node, Setting
from ..compiled import Arguments, key_of
from .fused import FusedStep
from .steps import Call, Context, DenseStep, Step

_MOST_TREES = 256


class Contraction:
    """An expression with its checked options. `contraction_for` gives the same one each time."""

    def __init__(self, expression: Expression, names: tuple[Mode, ...], options: Options) -> None:
        self.expression, self.names, self.options = expression, names, options
        self._trees: caches.Bounded[Any, Step] = caches.Bounded(_MOST_TREES)
        self._known_values: dict[Any, set[Any]] = {}

    def _rounded(self, extents: Sequence[int]) -> tuple[int, ...]:
        """The steps depend on these alone, and so on no earlier call."""
        if self.options.memory_limit is not None:
            return tuple(extents)
        return tuple([extent and 1 << (extent - 1).bit_length() for extent in extents])

    def steps_for(self, arrays: Sequence[ArrayInfo], extents: Sequence[int]) -> Step:
        """Give the last step, which has the others. The arrays are the operands, and perhaps `out`."""
        options, count = self.options, len(self.expression.terms)
        types = [array.layout.dtype for array in arrays]
        dtype = arithmetic_type(types[:count], types[count] if types[count:] else None, options.dtype, options.casting)
        home = home_of(arrays)
        device = required_device(options, home)
        device = HOST if device is None else device
        for name in (dtype, *types) if device != HOST else ():
            if dtypes.part_size(name) > 8:
                raise UnsupportedError(f"GPUs have no {name}")
        setting = Setting(
            self._rounded(extents), types[:count], dtype, options.precision, device != HOST, options.memory_limit
        )
        root = tree_of(self.expression, setting, is_in_passes=options.optimize not in ("auto", "hq"))
        spare_bytes = None if options.memory_limit is None else options.memory_limit - root.peak_bytes
        library = library_for(leading_adapter(arrays, home), home)
        context = Context(self.names, options._replace(memory_limit=spare_bytes), device, library, self._known_values)

        def step_of(node: Node) -> Step:
            inputs = [step_of(source) if isinstance(source, Node) else source for source in node.inputs]
            return (DenseStep if node.method == DENSE else FusedStep)(node, inputs, context, node is root)

        return step_of(root)

    def run(
        self,
        operands: tuple[Any, ...],
        indices: Sequence[Positions],
        extents: Sequence[int],
        out: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        stream: Any = None,
    ) -> Any:
        """`indices` and `extents` are indexed by mode, and the arrays' shapes have been checked against them."""
        arrays = operands if out is None else (*operands, out)
        kinds = key_of(Arguments(None, arrays), is_exact=False)
        if kinds is None:
            kinds = tuple([(own.adapter, own.layout.dtype, own.device) for own in map(describe, read_all(arrays)[2])])
        key = kinds, self._rounded(extents)
        if (last := self._trees.get(key)) is None:
            last = self._trees.keep(key, self.steps_for(list(map(describe, read_all(arrays)[2])), extents))
        return last.run(Call(operands, indices, extents, stream), out, alpha, beta)


contraction_for = caches.bounded(1024)(Contraction)
