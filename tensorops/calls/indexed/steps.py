"""What all steps of a contraction with indices share, and those that are dense contractions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...arrays import HOST, ArrayInfo
from ...arrays.indexed.libraries import OnHost
from ...arrays.indexed.positions import Positions
from ...core.notation import Mode
from ...core.options import Options
from ...planner.indexed.nodes import Node
from ...runtime.linking import Executable
from ..binding import CallForm
from ..dispatcher import dispatcher_for


class Context(NamedTuple):
    """What the steps of one tree have in common."""

    names: Sequence[Mode]
    options: Options  # its memory_limit is what the intermediates leave
    device: int  # where the steps run
    library: OnHost  # of the tables, which lie where the operands do
    known_values: dict[Any, set[Any]]  # of the small indices that steps have been made for, by their axes' extents


class Call(NamedTuple):
    operands: Sequence[Any]
    indices: Sequence[Positions]
    extents: Sequence[int]
    stream: Any = None


class Step:
    def __init__(self, node: Node, inputs: Sequence["Step | int"], context: Context, is_last: bool) -> None:
        self.node, self.inputs, self.context = node, inputs, context
        self.order = "F" if is_last and context.options.order == "F" else "C"
        self.conj = tuple([n for n, source in enumerate(inputs) if source in context.options.conj])

    def run(self, call: Call, out: Any = None, alpha: Any = 1, beta: Any = 0) -> Any:
        """Run the steps that this one reads, and then this one."""
        arrays = [source.run(call) if isinstance(source, Step) else call.operands[source] for source in self.inputs]
        return self.run_on(arrays, call, out, alpha, beta)

    def run_on(self, arrays: Sequence[Any], call: Call, out: Any, alpha: Any, beta: Any) -> Any:
        raise NotImplementedError

    def compiled_for(self, arrays: Sequence[ArrayInfo], call: Call) -> Executable:
        """Give what would run on such arrays, with no `out`."""
        raise NotImplementedError


def dense_options(context: Context, dtype: str | None, **others: Any) -> Options:
    """The call's casts have been checked, so a step may make any."""
    device = "cpu" if context.device == HOST else f"cuda:{context.device}"
    options = context.options._replace(dtype=dtype, casting="unsafe", device=device, conj=(), is_steady=True)
    return options._replace(**{"optimize": "auto", **others})


def copied(
    array: Any,
    context: Context,
    stream: Any,
    dtype: str | None = None,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    order: str = "C",
) -> Any:
    """Leave to a dense call whatever array, or scalar, a step with indices cannot take."""
    options = dense_options(context, dtype, order=order, memory_limit=None)
    return dispatcher_for("...->...", options).call((array,), out, alpha, beta, stream)


class _Described:
    """Stands in a key for the adapter of an array that does not exist yet."""

    @staticmethod
    def describe(key: tuple[Any, ArrayInfo]) -> ArrayInfo:
        return key[1]


class DenseStep(Step):
    def __init__(self, node: Node, inputs: Sequence[Step | int], context: Context, is_last: bool) -> None:
        super().__init__(node, inputs, context, is_last)
        # With an order of the user's, only one step has several operands.
        optimize = context.options.optimize if len(inputs) > 1 else "auto"
        options = dense_options(context, node.dtype, order=self.order, conj=self.conj, optimize=optimize)
        self._dispatcher = dispatcher_for((node.expression.terms, node.expression.output), options)

    def run(self, call: Call, out: Any = None, alpha: Any = 1, beta: Any = 0) -> Any:
        wide = self.inputs[0]
        if not self.node.only_rounds or not isinstance(wide, Step):
            return super().run(call, out, alpha, beta)
        # A sum is scaled before it is rounded, since it could overflow float16.
        if out is None:
            return self.run_on([wide.run(call, alpha=alpha)], call, None, 1, beta)
        return copied(wide.run(call), self.context, call.stream, wide.node.dtype, out, alpha, beta)

    def run_on(self, arrays: Sequence[Any], call: Call, out: Any, alpha: Any, beta: Any) -> Any:
        return self._dispatcher.call(tuple(arrays), out, alpha, beta, call.stream)

    def compiled_for(self, arrays: Sequence[ArrayInfo], call: Call) -> Executable:
        form = CallForm(tuple([(_Described, array) for array in arrays]), has_out=False)
        return self._dispatcher.binding(form).runner.executable
