"""Batches of separately allocated arrays: one launch where they allow it, else a loop with the same outcome."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...arrays import DEVICE_ARRAY, HOST, Column, Key, describe, read_all, read_column
from ...arrays.torch_private import is_watched, refuse_recording
from ...builder.placement import required_device
from ...core.errors import ArrayError, OptionError, ShapeError
from ...core.layout import FULL_ALIGNMENT
from ...core.lazy import cached_property
from ...core.problem import Scaling
from ...cuda import streams as cuda_streams
from ...cuda.device import get_device
from ...engines import ENGINES
from ...planner.request import MANY_CALLS
from ..binding import CallForm
from ..cache import cached
from ..dispatcher import Dispatcher
from ..scalars import BorrowedArray, for_engine, lies_within, scaling_of
from ..stream_order import on_stream
from . import gemm
from .gemm import Member
from .launches import BatchLaunch, OverStreams, ThroughTables

MAX_STREAMS = 128
_LARGE_MEMBER_BYTES, _MAX_ARENAS_BYTES = 2**25, 2**30


def iterable(members: Iterable[Any], role: str) -> Iterable[Any]:
    if not isinstance(members, Iterable):
        raise ArrayError(f"{role} must be a sequence with an entry for each member of the batch, not {members!r:.80}")
    return members


def as_list(members: Iterable[Any], role: str) -> list[Any]:
    return list(iterable(members, role))


def check_streams(streams: Any) -> None:
    if streams is not None and not (isinstance(streams, int | np.integer) and 1 <= streams <= MAX_STREAMS):
        raise OptionError(f"streams must be None or a count from 1 to {MAX_STREAMS}, not {streams!r:.80}")


class _Batch:
    """All that follows from the members' layouts."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        signatures: tuple[Key, ...],
        low_bits: tuple[int, ...],
        has_out: bool,
        scaling: Scaling,
    ) -> None:
        columns = []
        for signature, bits in zip(signatures, low_bits):
            keys, alignment = signature[0].column_keys(signature), bits & -bits or FULL_ALIGNMENT
            info = {key: describe(key) for key in set(keys)}
            aligned = {key: p._replace(layout=p.layout._replace(alignment=alignment)) for key, p in info.items()}
            columns.append([aligned[key] for key in keys])
        self._dispatcher, self._has_out, self._scaling = dispatcher, has_out, scaling
        self.members: list[Member] = list(zip(*columns))
        self.arrays = [array for column in columns for array in column]
        self.adapter, self.device = self.arrays[0].adapter, self.arrays[0].device
        is_one_adapter = {(array.adapter, array.device) for array in self.arrays} == {(self.adapter, self.device)}
        # Whether every member can run from its addresses alone.
        self.is_resident = (
            is_one_adapter
            and self.device != HOST
            and (self.adapter.follows_current_stream or self.adapter is DEVICE_ARRAY)
        )
        if self.is_resident:
            self.is_resident = (
                required_device(dispatcher.compiler(self.members[0], has_out).options, self.device) != HOST
            )
        self._reaches = np.array([[array.layout.reach for array in column] for column in columns]) if has_out else None

    @cached_property
    def launch(self) -> BatchLaunch | None:
        dispatcher, first, count = self._dispatcher, self.members[0], len(self.members)
        if len(set(self.members)) > 1:
            return gemm.grouped_launch(dispatcher, self.members, self._has_out, self._scaling)
        compiler = dispatcher.compiler(first, self._has_out)
        # A few large members gain nothing from sharing a launch, and would lose the engines that take no tables.
        is_large = sum(array.layout.nbytes for array in first) > _LARGE_MEMBER_BYTES
        forced = ENGINES.get(compiler.options.engine or "")
        if is_large or (forced and not forced.takes_tables) or compiler.options.memory_limit is not None:
            return None
        inputs, out = first[: len(first) - self._has_out], first[-1] if self._has_out else None
        compiler.check(inputs, out)
        request = replace(
            compiler.request(inputs, out, self.device, self._scaling),
            repeats=1 << (count - 1).bit_length(),
            calls=min(dispatcher.calls * count, MANY_CALLS),
        )
        executable = compiler.whole(request, self.device)
        if executable.program.arena_bytes * count > _MAX_ARENAS_BYTES or not executable.records:
            return None
        return ThroughTables([executable.program.results[0]] * count, request.scalar_type, executable)

    @cached_property
    def make_results(self) -> Callable[[int], tuple[list[Any], Sequence[int]]]:
        assert self.launch is not None
        return self.adapter.column_maker(self.launch.results, self.device)

    def writes_overlap(self, pointers: np.ndarray, scalars: Sequence[BorrowedArray]) -> bool:
        """Whether an out may meet an operand, a scalar or another out, which fixes the order of the members."""
        if self._reaches is None:
            return False
        lows, highs = pointers + self._reaches[..., 0], pointers + self._reaches[..., 1]
        order = np.argsort(lows[-1])
        starts, ends = lows[-1][order], highs[-1][order]
        following = np.searchsorted(ends, lows[:-1], side="right")
        meets_input = np.append(starts, np.iinfo(np.int64).max)[following] < highs[:-1]
        meets_scalar = any(lies_within(scalar, starts, ends).any() for scalar in scalars)
        return bool((starts[1:] < ends[:-1]).any() or meets_input.any() or meets_scalar)


def run_batch(
    dispatcher: Dispatcher,
    operands: Sequence[Sequence[Any]],
    out: Iterable[Any] | None,
    alpha: Any,
    beta: Any,
    stream: Any,
    streams: int | None,
) -> list[Any]:
    """`operands` has a column for each operand of the dispatcher's operation."""
    outs, count = None if out is None else as_list(out, "out"), len(operands[0])
    if outs is not None and len(outs) != count:
        raise ShapeError(f"out has {len(outs)} array(s) for a batch of {count}")
    check_streams(streams)
    scaling, alpha, beta = scaling_of(alpha, beta, outs is not None)
    if not count:
        return []
    if is_watched():
        refuse_recording()
    if outs is None and all(type(array) is np.ndarray for column in operands for array in column):
        # There is no launch to share, and no out that a later refusal would leave half written.
        return [dispatcher.call(member, None, alpha, beta, stream) for member in zip(*operands)]
    arrays = operands if outs is None else [*operands, outs]
    columns = [read_column(column) for column in arrays]
    pointers = np.array([column.pointers for column in columns], np.int64)
    low_bits = tuple((np.bitwise_or.reduce(pointers, axis=1) % FULL_ALIGNMENT).tolist())
    batch = cached(
        _Batch, dispatcher, tuple(column.signature for column in columns), low_bits, outs is not None, scaling
    )

    borrowed = [scalar for scalar in (alpha, beta) if isinstance(scalar, BorrowedArray)]
    is_free = (
        batch.is_resident
        and all(s.info.device == batch.device for s in borrowed)
        and not batch.writes_overlap(pointers, borrowed)
    )
    launch = batch.launch if is_free and streams is None else None
    if launch is None:
        forms = (CallForm(read_all(member)[2], outs is not None, scaling) for member in zip(*arrays))
        bindings = list(map(dispatcher.binding, forms))
        for binding in set(bindings):  # Any refusal comes before the first out is written.
            binding.checked_scalars(alpha, beta)
        if not is_free or streams is None or len({binding.scalar_type for binding in bindings}) > 1:
            members = zip(zip(*operands), outs or [None] * count)
            return [dispatcher.call(member, own_out, alpha, beta, stream) for member, own_out in members]
        executables = [binding.executable_for(stream) for binding in bindings]
        results, scalar_type = [e.program.results[0] for e in executables], bindings[0].scalar_type
        launch = OverStreams(results, scalar_type, executables, operator.index(streams), batch.device)
    return _run_resident(batch, launch, columns, pointers, outs, alpha, beta, stream)


def _run_resident(
    batch: _Batch,
    launch: BatchLaunch,
    columns: Sequence[Column],
    pointers: np.ndarray,
    outs: list[Any] | None,
    alpha: Any,
    beta: Any,
    named: Any,
) -> list[Any]:
    adapter, device, held = batch.adapter, batch.device, []
    borrowed = [scalar for scalar in (alpha, beta) if isinstance(scalar, BorrowedArray)]
    alpha, beta = for_engine(alpha, launch.scalar_type, "alpha"), for_engine(beta, launch.scalar_type, "beta")
    owners: list[Any] = [owner for column in columns for owner in column.owners]
    # A framework's arrays all have one home, so one of them stands for the rest.
    used, info = ([owners], batch.arrays[:1]) if adapter.follows_current_stream else (owners, batch.arrays)

    def scratch(nbytes: int) -> int:
        held.append(adapter.scratch_maker(nbytes, device)(stream))
        return held[-1][1]

    with get_device(device).current():
        stream = adapter.current_stream(device) if named is None else cuda_streams.handle_of(named)
        with on_stream(
            stream, adapter, device, [*used, *(s.owner for s in borrowed)], [*info, *(s.info for s in borrowed)]
        ):
            if outs is not None:
                launch.start(pointers, scratch, stream, alpha, beta)
                adapter.note_all_written(outs, columns[-1].owners, stream)
                return outs
            # Members planned one by one count on the alignment of an allocation each.
            make = (
                adapter.separate_maker(launch.results, device)
                if isinstance(launch, OverStreams)
                else batch.make_results
            )
            results, addresses = make(stream)
            launch.start(np.vstack([pointers, addresses]), scratch, stream, alpha, beta)
            for result in results if adapter is DEVICE_ARRAY else ():
                adapter.adopt(result, stream)
            return results
