"""Calls on block-sparse tensors. A dispatcher stands for the subscripts and the structures, and takes the flat data."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from .. import caches
from ..arrays import HOST, ArrayInfo, Key, describe
from ..arrays.consumers import keeper_of
from ..builder.fitting import Fitting
from ..builder.placement import home_of, required_device
from ..core import dtypes
from ..core.blocks import Structure
from ..core.errors import OutOfMemoryError, UnsupportedError
from ..core.layout import FULL_ALIGNMENT, Layout
from ..core.options import Options
from ..core.problem import Scaling
from ..core.target import CPU, Target
from ..core.units import format_bytes, round_up
from ..cuda import libraries, lifetimes, streams
from ..cuda.device import Device, get_device
from ..engines.base import Compiled, Launch
from ..engines.kernels import grouped
from ..planner.blocks.planning import BlockContraction, Form, Tree
from ..planner.request import Aliases
from ..program.launches import whole_call
from ..program.steps import Path, Program
from ..runtime.linking import Executable, compile_offers, link, offers_of
from .binding import Binding, CallForm
from .dispatcher import Dispatcher
from .runners import GpuRunner, Runner
from .scripts import launch_entry

_MOST_BINDINGS = 8
# The allocator keeps smaller blocks for the next call, with their pages.
_FRESH_PAGES_BYTES = 2**25
# The paths that searches found, for structures of about these sizes.
_paths: caches.Bounded[Any, Path] = caches.dictionary(256)


class _Call(NamedTuple):
    """All that a program depends on besides the contraction."""

    inputs: tuple[Layout, ...]
    out: Layout | None
    scaling: Scaling
    overlaps: bool
    device: int
    room: float  # bytes for the workspace


class _TableRunner(GpuRunner):
    """Its tables are freed in the default stream's order, so it makes that wait for other streams that read them."""

    def run(self, owners: Any, pointers: Any, out: Any, alpha: Any, beta: Any, stream: Any, *more: Any) -> Any:
        result = super().run(owners, pointers, out, alpha, beta, stream, *more)
        if not streams.is_permanent(handle := self.current_stream() if stream is None else streams.handle_of(stream)):
            with self._gpu.current():
                lifetimes.hold(self.executable, handle)
        return result

    def entry(self, scalar_type: str | None = None) -> Any:
        tables = [record.launch.table for record in self.executable.records]  # type: ignore[attr-defined]
        known, current_stream = {streams.DEFAULT_STREAM}, self._lead.current_stream

        def noted_stream(device: int) -> int:
            if (stream := current_stream(device)) not in known:
                with get_device(device).current():
                    if not streams.is_capturing(stream):
                        for table in tables:
                            table.share_with(stream, keeper_of(stream, device))
                        known.add(stream)
            return stream

        has_out = self._out is not None
        count = len(self._arrays) - has_out
        return launch_entry(
            self.executable, self._lead, self.device, count, has_out, scalar_type, current_stream=noted_stream
        )


@dataclass(slots=True, eq=False)
class _AskForHugePages(Launch):
    """For a fresh result. PyTorch's come in small pages, whose first writes take longer than a permutation."""

    nbytes: int

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        first = round_up(addresses[-1], mmap.PAGESIZE)
        length = (addresses[-1] + self.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


class BlockBinding(Binding):
    def runner_of(self, executable: Executable, device: int) -> Runner:
        if device == HOST:
            nbytes = 0 if self.fitting.out else executable.program.results[0].nbytes
            if nbytes >= _FRESH_PAGES_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
                records = [whole_call(_AskForHugePages(nbytes), len(self.fitting.inputs) + 1), *executable.records]
                executable = replace(executable, records=records, schedule=records)
            return super().runner_of(executable, device)
        # A host's out travels both ways even with no beta, since what lies between its blocks must stay.
        return _TableRunner(executable, self.fitting.inputs, self.fitting.out, Scaling.BETA, device)

    def _shrink(self, stream: Any, calls: int = 0) -> bool:
        return False


class BlockDispatcher(Dispatcher):
    """All the arrays that it is given have one of BLAS's four types, and whole elements."""

    # These are known once there is a binding, and then stay.
    result: Form
    path: Path | None = None
    table_bytes = 0

    def __init__(self, contraction: BlockContraction, options: Options) -> None:
        self.contraction, self.options, self.table = contraction, options, {}
        self._bindings: caches.Bounded[CallForm, Binding] = caches.Bounded(_MOST_BINDINGS)
        self._executables: caches.Bounded[_Call, Executable] = caches.Bounded(_MOST_BINDINGS)

    def _aliases(self, pointers: Sequence[int], keys: Sequence[Key]) -> Aliases:
        return ()

    def binding(self, form: CallForm) -> Binding:
        if (found := self._bindings.get(form)) is not None:
            return found
        arrays = list(map(describe, form.keys))
        inputs, out = (arrays[:-1], arrays[-1]) if form.has_out else (arrays, None)
        return self._bindings.keep(form, self.bound(inputs, out, form.scaling, form.overlaps))

    def tree(self, target: Target, room: float = math.inf) -> Tree:
        """A search takes several times as long as the rest of planning, so its path serves similar structures too."""
        contraction, optimize = self.contraction, self.options.optimize if self.path is None else self.path
        if optimize != "auto" or room < math.inf or self.options.deterministic:
            return contraction.tree(target, optimize, room)
        sizes = [int(own.sizes.sum()) if isinstance(own, Structure) else 0 for own in contraction.forms]
        similar = tuple([size.bit_length() // 2 for size in (*sizes, *map(sum, contraction.sections))])
        key = contraction.terms, contraction.output, target.is_gpu, similar
        tree = contraction.tree(target, _paths.get(key, optimize))
        _paths.keep(key, tree.path)
        return tree

    def _program(self, call: _Call, target: Target) -> Program:
        """The quickest program whose workspace fits the call's room, or else the smallest."""
        dtype, programs = call.inputs[0].dtype, []
        # Two intermediates are alive at once in most steps.
        for share, is_frugal in ((1, False), (1, True), (2, True)):
            tree = self.tree(target, call.room / share / dtypes.ITEMSIZE[dtype])
            programs.append(tree.program(target, call.inputs, call.out, call.scaling, call.overlaps, is_frugal))
            if programs[-1].workspace_bytes <= call.room:
                self.result, self.path = tree.result, tree.path
                return programs[-1]
        limit = self.options.memory_limit
        needed = limit - call.room + min(program.workspace_bytes for program in programs)
        raise OutOfMemoryError(
            f"the blocks need {format_bytes(needed)} but memory_limit leaves {format_bytes(limit)}, "
            "and a block-sparse contraction is not sliced; raise the limit"
        )

    def bound(
        self,
        inputs: Sequence[ArrayInfo],
        out: ArrayInfo | None,
        scaling: Scaling = Scaling.NONE,
        overlaps: bool = False,
    ) -> Binding:
        fitting = Fitting(self.options, None, inputs, out, scaling, overlaps)  # type: ignore[arg-type]
        binding, home = BlockBinding(fitting, inputs[0].layout.dtype), home_of(fitting.arrays)
        required = required_device(self.options, home)
        index = HOST if required is None else required
        if scaling == Scaling.DEVICE and HOST in (home, index):
            binding.fetches_scalars = True
            return binding
        # Arrays that lie elsewhere are copied whole.
        copied = sum(own.layout.nbytes for own in fitting.arrays if own.device != index)
        room = math.inf if self.options.memory_limit is None else self.options.memory_limit - copied
        conjugated = self.options.conj if dtypes.is_complex(inputs[0].layout.dtype) else ()
        there = [own.layout.compacted() if own.device == HOST != index else own.layout for own in fitting.arrays]
        layouts = [
            own._replace(alignment=FULL_ALIGNMENT, conj=own.conj != (position in conjugated))
            for position, own in enumerate(there)
        ]
        call = _Call(tuple(layouts[: len(inputs)]), layouts[-1] if out else None, scaling, overlaps, index, room)
        if (executable := self._executables.get(call)) is None:
            device = None if index == HOST else get_device(index)
            program = self._program(call, device.target if device else CPU)
            self.table_bytes += sum(table.nbytes for task in program.tasks for table in task.problem.blocks)  # type: ignore[attr-defined]
            executable = self._executables.keep(call, _linked(program, device, len(inputs)))
        binding.runner = binding.runner_of(executable, index)
        return binding


def _linked(program: Program, device: Device | None, operand_count: int) -> Executable:
    if device:
        if reason := libraries.unmet("kernels", device.target) or libraries.unmet("own memory", device.target):
            raise UnsupportedError(f"block-sparse tensors on a GPU need our own kernels: {reason}")
        grouped.load_all(program.results[0].dtype, device)
    answers = compile_offers(offers := offers_of(program), device, None)
    # It is linked with no device, and so with no graph, which the few calls on one structure would not repay.
    return link(program, [cast(Compiled, answers[offer]) for offer in offers], operand_count)
