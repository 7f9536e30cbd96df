"""A step that reads and writes through indices. Its tables are passed as more operands.

So a runner takes its first call, and the compiled path takes later ones, by formulas, for any like extents.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ... import native
from ...arrays import HOST, STORED, ArrayInfo, describe, read_all
from ...arrays.indexed.positions import Sorting, Table, reading
from ...builder.indexed import Form, executable_of
from ...builder.placement import home_of, leading_adapter
from ...builder.specification import check_out_layout
from ...core import dtypes
from ...core.errors import ArrayError
from ...core.formulas import Worksheet
from ...core.layout import Layout
from ...core.problem import Scaling
from ...cuda import streams
from ...planner.indexed.nodes import NUMPY, PRODUCTS, Node
from ...runtime.linking import Executable
from .. import notes
from ..cache import bindings
from ..compiled import NEVER, SHARED, Arguments, key_of, run_known
from ..new_extents import LikeCalls
from ..runners import CpuRunner, GpuRunner, Runner
from ..scalars import for_engine, scaling_of
from ..scripts import launch_entry
from .steps import Call, Context, Step, copied

# An expression gets steps for so many sets of small indices. If there are more, they change too often to be worth it.
_MOST_KNOWN_VALUES = 16
_MOST_ENTRIES = 64


class _Variant(NamedTuple):
    """The tables that a step reads, with or without the values of its small indices."""

    gathers: Sequence[int]  # their picked modes
    sorting: Sorting | None
    scatters: bool


def _variant(node: Node, has_values: bool) -> _Variant:
    expression, known = node.expression, node.known if has_values else ()
    gathers = [lookup.picked for lookup in expression.lookups_in(*expression.terms) if lookup not in known]
    if scatters := [lookup for lookup in expression.lookups_in(expression.output) if lookup not in known]:
        in_key = {mode for picked, modes in scatters for mode in (picked, *modes)}
        return _Variant(gathers, Sorting(scatters, tuple([m for m in expression.output if m in in_key])), True)
    return _Variant(gathers, node.sorted_by and Sorting([node.sorted_by], (node.sorted_by.picked,)), False)


class _Bound(LikeCalls):
    """A step for exact layouts."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.latest = runner, runner.executable


def _is_readable(array: ArrayInfo) -> bool:
    return array.layout.is_regular and not array.layout.negated and array.adapter is not STORED


def _has_rows(layout: Layout) -> bool:
    return 0 in layout.shape or layout.shape[-1] == 1 or layout.byte_strides[-1] == layout.itemsize


def _overlaps(arrays: Sequence[ArrayInfo], pointers: Sequence[int]) -> bool:
    """Whether the last array may share memory with another."""
    *spans, (low, high) = ([pointer + end for end in array.layout.reach] for array, pointer in zip(arrays, pointers))
    return any(first < high and low < last for first, last in spans)


class FusedStep(Step):
    def __init__(self, node: Node, inputs: Sequence[Step | int], context: Context, is_last: bool) -> None:
        super().__init__(node, inputs, context, is_last)
        self._variants = [_variant(node, has_values) for has_values in (False, True)]
        self._known_axes = [lookup.picked for lookup in node.known]

    def _values(self, call: Call) -> tuple[Any, ...]:
        """Give the positions and the extent of each small index, or nothing if the step must do without them."""
        sizes = tuple([call.extents[picked] for picked in self._known_axes])
        values = tuple([call.indices[picked].small for picked in self._known_axes])
        seen = self.context.known_values.setdefault(sizes, set())
        if values not in seen:
            if len(seen) >= _MOST_KNOWN_VALUES:
                return ()
            seen.add(values)
        return values, sizes

    def _tables(self, call: Call) -> tuple[tuple[Any, ...], list[Table]]:
        """Give the call key, and the tables."""
        values, library = self._values(call) if self._known_axes else (), self.context.library
        gathers, sorting, _ = self._variants[bool(values)]
        tables = [call.indices[picked].table(library) for picked in gathers]
        if sorting is None:
            return (self, values, 0), tables
        tables.append(sorting.table(library, call.indices, call.extents))
        return (self, values, tables[-1].longest.bit_length()), tables

    def run_on(self, arrays: Sequence[Any], call: Call, out: Any, alpha: Any, beta: Any) -> Any:
        key, tables = self._tables(call)
        arguments = Arguments(key, (*arrays, *[array for table in tables for array in table.arrays]), out, alpha, beta)
        library = self.context.library
        stream = library.stream()
        is_plain = call.stream is None and (stream is None or {table.stream for table in tables} == {stream})
        if is_plain and (result := run_known(*arguments)) is not None:
            return result
        if call.stream is not None and library.device != HOST:
            stream = streams.handle_of(call.stream)
        with library.working(), reading(tables, stream):
            # The GPU is now current, as it may not have been on the thread of a backward pass.
            if stream is not None and call.stream is None and (result := run_known(*arguments)) is not None:
                return result
            return self._run_in_python(arguments, call)

    def _run_in_python(self, arguments: Arguments, call: Call) -> Any:
        key, operands, out, alpha, beta, _ = arguments
        context, count, dtype = self.context, len(self.inputs), self.node.dtype
        scaling, read_alpha, read_beta = scaling_of(alpha, beta, out is not None)
        owners, pointers, keys = read_all(operands if out is None else (*operands, out))
        arrays = list(map(describe, keys))
        if not all(are_taken := self._takes(arrays)):
            inputs = [x if is_taken else copied(x, context, call.stream) for x, is_taken in zip(operands, are_taken)]
            return self.run_on(inputs, call, out, alpha, beta)
        if scaling == Scaling.DEVICE or (out is not None and not self._can_write(arrays, pointers)):
            result = self.run_on(operands[:count], call, None, 1, 0)
            return copied(result, context, call.stream, dtype, out, alpha, beta, order=self.order)
        scalars = [for_engine(x, dtypes.arithmetic(dtype), n) for x, n in ((read_alpha, "alpha"), (read_beta, "beta"))]
        bound: _Bound = bindings.get((key, keys, scaling), self._bound, key, arrays, out is not None, scaling)
        bound.python_calls += 1
        notes.ran(bound.runner.executable)
        if call.stream is None:
            self._publish(arguments, arrays, scaling, bound.runner.executable)
        return bound.runner.run(owners, pointers, out, scalars[0], scalars[1], call.stream, None)

    def _takes(self, arrays: Sequence[ArrayInfo]) -> list[bool]:
        """Tell for each input whether the step reads it as it lies.

        Products want rows without gaps. A copy costs little beside them, but their matrices are never copied.
        """
        expression, wants_rows = self.node.expression, self.node.method == PRODUCTS and self.context.device != HOST
        return [
            _is_readable(array) and (not wants_rows or bool(expression.lookups_in(term)) or _has_rows(array.layout))
            for array, term in zip(arrays, expression.terms)
        ]

    def _can_write(self, arrays: Sequence[ArrayInfo], pointers: Sequence[int]) -> bool:
        adapter, layout, _, is_writable = out = arrays[-1]
        if not is_writable:
            raise ArrayError(f"out must be a writable array; this {adapter.name} one {adapter.why_read_only}")
        check_out_layout(layout, layout.shape, ())
        is_plain = _is_readable(out) and not layout.conj and layout.dtype == self.node.dtype
        return is_plain and not _overlaps(arrays, pointers)

    def _executable(self, key: Any, arrays: Sequence[ArrayInfo], has_out: bool, scaling: Scaling) -> Executable:
        """The arrays are the inputs, the tables, and perhaps `out`. Their numbers may be formulas."""
        (_, values, longest_bits), context = key, self.context
        _, sorting, scatters = self._variants[bool(values)]
        is_in_c_order = leading_adapter(arrays, home_of(arrays)).c_order_only
        form = Form(
            self.node,
            context.names,
            self.conj,
            "C" if is_in_c_order else self.order,
            tuple(zip(self._known_axes, *values)) if values else (),
            sorting.ordered if sorting else (),
            sorting.key if sorting else (),
            scatters,
            2**longest_bits - 1,
        )
        # A host array goes to a GPU without its gaps.
        layouts = [own.layout.compacted() if own.device == HOST != context.device else own.layout for own in arrays]
        out = layouts.pop() if has_out else None
        return executable_of(form, layouts, out, scaling, context.device, context.options.memory_limit)

    def _bound(self, key: Any, arrays: Sequence[ArrayInfo], has_out: bool, scaling: Scaling) -> _Bound:
        inputs, out = (arrays[:-1], arrays[-1]) if has_out else (arrays, None)
        runner = CpuRunner if self.context.device == HOST else GpuRunner
        return _Bound(
            runner(self._executable(key, arrays, has_out, scaling), inputs, out, scaling, self.context.device)
        )

    def _publish(self, call: Arguments, arrays: Sequence[ArrayInfo], scaling: Scaling, plain: Executable) -> None:
        """Give the compiled path an entry for calls like this one, unless it has one or can have none."""
        has_out, device = call.out is not None, self.context.device
        given = [*arrays[: len(self.inputs)], *arrays[len(call.operands) :]]
        lead = leading_adapter(arrays, device)
        is_plain = lead.has_compiled_path and all(own.adapter is lead and own.device == device for own in given)
        is_in_python = device == HOST and self.node.method in (NUMPY, PRODUCTS)
        if not is_plain or is_in_python or (key := key_of(call, is_exact=False)) is None:
            return
        if (numbers := native.call_path.numbers(*call, None)) is None or native.call_path.has_entry(*call, SHARED):
            return
        like: LikeCalls = bindings.keep(key, LikeCalls)
        if len(like.entries) >= _MOST_ENTRIES:
            return
        sheet = Worksheet(memoryview(numbers).cast("q").tolist())
        formulas = iter(sheet.inputs)
        traced = [array._replace(layout=_in_formulas(array.layout, formulas)) for array in arrays]
        # These tests leave the guards that keep other layouts out.
        if not all(self._takes(traced)) or (
            has_out and (not _is_readable(traced[-1]) or traced[-1].layout.may_self_overlap)
        ):
            return
        executable = self._executable(call.call_key, traced, has_out, scaling)
        scalar_type = dtypes.arithmetic(self.node.dtype) if scaling else None
        if entry := launch_entry(executable, lead, device, len(call.operands), has_out, scalar_type, sheet, NEVER):
            like.entries, like.latest = (*like.entries, entry), plain
            like.put_in(SHARED, key)

    def compiled_for(self, arrays: Sequence[ArrayInfo], call: Call) -> Executable:
        key, tables = self._tables(call)
        described = map(describe, read_all(array for table in tables for array in table.arrays)[2])
        copies = [own._replace(layout=Layout.dense(own.layout.shape, own.layout.dtype)) for own in arrays]
        inputs = [own if is_taken else copy for own, copy, is_taken in zip(arrays, copies, self._takes(arrays))]
        return self._executable(key, [*inputs, *described], False, Scaling.NONE)


def _in_formulas(layout: Layout, formulas: Iterator[Any]) -> Layout:
    shape, strides = (tuple([next(formulas) for _ in layout.shape]) for _ in range(2))
    return layout._replace(shape=shape, byte_strides=strides)
