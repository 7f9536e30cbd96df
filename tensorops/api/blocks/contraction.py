"""contract, for calls with a BlockTensor."""

import math
from collections.abc import Sequence
from typing import Any

from ... import caches
from ...arrays import STORED, ArrayInfo, read_one, shape_of
from ...arrays.torch_adapter import TracedTensorError
from ...arrays.torch_private import is_watched, refuse_recording
from ...builder.options import checked_once
from ...builder.specification import arithmetic_type, check_operands, check_out_layout
from ...calls.blocks import BlockDispatcher
from ...calls.compiled import run_known
from ...calls.scalars import BorrowedArray
from ...core import dtypes
from ...core.blocks import Structure
from ...core.errors import ArrayError, DTypeError, OptionError, OutOfMemoryError, ShapeError
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.semirings import ORDINARY
from ...core.units import format_bytes
from ...planner.blocks.planning import BlockContraction, Form
from ...planner.paths.given_trees import SlicedPath
from ..contraction import contract_behind
from ..tracing import TRACES, _has_jax_tracer, is_zero, trace_of
from .tensor import BlockTensor, packed_data, tensor_of

TYPES = ("float32", "float64", "complex64", "complex128")
# A call's tables take from kilobytes to many megabytes, so their bytes are bounded too.
_callers: "caches.Bounded[Any, Caller]" = caches.dictionary(256)
_MOST_TABLE_BYTES = 2**26
# Each dispatcher has a table of its own in the compiled path, so one key serves all.
_CALL_KEY = "blocks"


def check_options(options: Options) -> None:
    refused = {
        f"semiring={options.semiring!r}": options.semiring != ORDINARY,
        "strip_exponent=True": options.strip_exponent,
        "tune=True": options.tune,
        "order='F'": options.order == "F",
        f"engine={options.engine!r}": options.engine not in (None, "cpu", "kernels"),
        "a tree with sliced modes": isinstance(options.optimize, SlicedPath),
    }
    for option, is_given in refused.items():
        if is_given:
            raise OptionError(f"{option} is not supported with a BlockTensor")


def form_of(tensor: Any) -> Form:
    return tensor._structure if isinstance(tensor, BlockTensor) else shape_of(tensor)


def is_listed(tensor: Any) -> bool:
    return isinstance(tensor, BlockTensor) and type(tensor._data) is list


def array_of(tensor: Any) -> Any:
    """The flat data, or a dense operand itself."""
    if not isinstance(tensor, BlockTensor):
        return tensor
    return packed_data(tensor) if type(tensor._data) is list else tensor._data


def type_for(types: Sequence[str], out: str | None, options: Options) -> str:
    dtype = arithmetic_type(types, out, options.dtype, options.casting)
    if dtype not in TYPES:
        raise DTypeError(f"blocks are contracted in {', '.join(TYPES)}, not in {dtype}; pass one of those as dtype")
    if out not in (None, dtype):
        raise DTypeError(f"out is {out}, and blocks are written only in the type of their arithmetic, {dtype}")
    return dtype


def check_out(out: ArrayInfo, form: Form) -> None:
    layout = out.layout
    if not out.writable:
        raise ArrayError(f"out must be a writable array, and this one {out.adapter.why_read_only}")
    if not is_plain(out) or layout.conj:
        raise ArrayError("with a BlockTensor, out must be an aligned array in memory, with no lazy conjugate or sign")
    if isinstance(form, Structure) and form.has_overlaps:
        raise ShapeError("the blocks of out overlap in its data")
    check_out_layout(layout, layout.shape, ())


def _check_listed_out(blocks: Sequence[Any], dtype: str, stream: Any) -> None:
    if stream is not None:
        raise OptionError("stream= cannot write an out whose data is a list; give it flat data")
    first: dict[int, int] = {}
    for number, (_, address, block) in enumerate(map(read_one, blocks)):
        check_out(block, ())
        if block.layout.dtype != dtype:
            raise DTypeError(f"block {number} of out is {block.layout.dtype} but the result is {dtype}")
        if block.layout.nbytes and first.setdefault(address, number) != number:
            raise ShapeError(f"blocks {first[address]} and {number} of out overlap")


def is_plain(array: ArrayInfo) -> bool:
    return array.layout.is_regular and not array.layout.negated and array.adapter is not STORED


class Caller:
    """Runs one contraction on tensors of given structures. A plan's also has the types of its operands."""

    def __init__(
        self,
        subscripts: Subscripts,
        options: Options,
        forms: Sequence[Form],
        out: Form | None,
        drops: bool = False,
        types: Sequence[str] = (),
    ) -> None:
        check_options(options)
        self.contraction, self.options, self._types = BlockContraction(subscripts, forms, out, drops), options, types
        self.dispatcher = BlockDispatcher(self.contraction, options)

    def __call__(
        self,
        operands: Sequence[Any],
        out: Any,
        alpha: Any,
        beta: Any,
        stream: Any,
        workspace: BorrowedArray | None = None,
    ) -> Any:
        if TRACES and (trace := trace_of(operands, out, alpha, beta)):
            return trace.own_call("contract with blocks", None, self, operands, out, alpha, beta, stream)
        arrays, target, dispatcher = tuple(map(array_of, operands)), array_of(out), self.dispatcher
        result = None
        # The compiled path sees only flat arrays. It cannot check a list, or count its copy against a limit.
        if stream is None and workspace is None and self.options.memory_limit is None and not is_listed(out):
            result = run_known(_CALL_KEY, arrays, target, alpha, beta, False, dispatcher.table)
        if result is None:
            if is_watched():
                refuse_recording()
            if _has_jax_tracer((*arrays, alpha)):
                raise ArrayError("a BlockTensor cannot be contracted under jax.jit, jax.grad or jax.vmap")
            try:
                arrays, dispatcher = self._readable(operands, arrays, out, target, stream)
                result = dispatcher.call(arrays, target, alpha, beta, stream, workspace, _CALL_KEY)
            except TracedTensorError:
                if out is not None or stream is not None or workspace is not None or not is_zero(beta):
                    raise
                from .autograd import differentiably

                return differentiably(self, operands, alpha)
        if out is None:
            return tensor_of(dispatcher.result, result) if isinstance(dispatcher.result, Structure) else result
        if is_listed(out):
            written = out.with_data(target)
            for number, block in enumerate(out._data):
                block[...] = written.block(number)
        return out

    def checked_type(self, inputs: Sequence[ArrayInfo], out: ArrayInfo | None) -> str:
        types = [own.layout.dtype for own in inputs]
        if self._types:
            check_operands([((), own) for own in types], [((), own) for own in self._types])
        given = zip(self.contraction.forms, inputs)
        for position, (form, array) in enumerate([*given, (self.contraction.out, out)] if out else given):
            if isinstance(form, Structure) and (len(array.layout.shape) != 1 or array.layout.shape[0] < form.length):
                name = f"operand {position}" if position < len(inputs) else "out"
                raise ShapeError(
                    f"the data of {name} now has shape {array.layout.shape}, and its blocks need {form.length}"
                )
        if out:
            check_out(out, self.contraction.out or ())
        return type_for(types, out.layout.dtype if out else None, self.options)

    def _readable(
        self, operands: Sequence[Any], arrays: Sequence[Any], out: Any, target: Any, stream: Any
    ) -> tuple[Any, BlockDispatcher]:
        """Copy the arrays that the engines cannot read as they lie. Copies count against `memory_limit`."""
        inputs, written = [read_one(array)[2] for array in arrays], None if out is None else read_one(target)[2]
        dtype = self.checked_type(inputs, written)
        if is_listed(out):
            _check_listed_out(out._data, dtype, stream)
        wrong = [n for n, own in enumerate(inputs) if own.layout.dtype != dtype or not is_plain(own)]
        dispatcher, limit = self.dispatcher, self.options.memory_limit
        if limit is not None:
            copied = sum(
                own.layout.nbytes
                for tensor, own in zip((*operands, out), (*inputs, written))
                if own and is_listed(tensor)
            )
            copied += sum(math.prod(inputs[n].layout.shape) * dtypes.ITEMSIZE[dtype] for n in wrong)
            if copied > limit:
                raise OutOfMemoryError(
                    f"copies of the operands take {format_bytes(copied)} but memory_limit is {format_bytes(limit)}"
                )
            dispatcher = _within(self, limit - copied) if copied else dispatcher
        casting = tuple(Options(dtype, "unsafe"))
        copies = {n: contract_behind(None, "...->...", [arrays[n]], casting, stream=stream) for n in wrong}
        return [copies.get(n, array) for n, array in enumerate(arrays)], dispatcher


@caches.bounded(8)
def _within(caller: Caller, limit: int) -> BlockDispatcher:
    return BlockDispatcher(caller.contraction, caller.options._replace(memory_limit=limit))


def caller_for(*arguments: Any) -> Caller:
    """The cached `Caller(*arguments)`. The oldest make room for it."""
    if (caller := _callers.get(arguments)) is None:
        held = 0
        for key, other in reversed(list(_callers.items())):
            if held > _MOST_TABLE_BYTES:
                _callers.pop(key, None)
            held += other.dispatcher.table_bytes
        caller = _callers.keep(arguments, Caller(*arguments))
    return caller


def contract(
    subscripts: Subscripts,
    operands: Sequence[Any],
    given: tuple[Any, ...],
    out: Any,
    alpha: Any,
    beta: Any,
    stream: Any,
) -> Any:
    options, forms = checked_once(given, len(operands)), tuple(map(form_of, operands))
    return caller_for(subscripts, options, forms, None if out is None else form_of(out))(
        operands, out, alpha, beta, stream
    )
