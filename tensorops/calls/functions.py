"""The calls of a planned function, on its arrays as a flat list."""

import array as array_module
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from .. import native
from ..arrays import HOST, STORED, ArrayInfo, Key, describe, read_all
from ..arrays.adapter import host_viewer
from ..builder.functions import Built, Routes, build_function
from ..builder.placement import gpu_that_wins, home_of, leading_adapter, required_device
from ..core.errors import ArgumentError, ArrayError, DTypeError, ShapeError
from ..core.functions.graph import Function
from ..core.functions.windows import Window
from ..core.layout import Layout
from ..core.options import Options
from ..core.problem import Scaling
from ..cuda import lifetimes, streams
from ..cuda.device import get_device
from ..planner.request import MANY_CALLS
from . import notes
from .cache import editing
from .compiled import Arguments, Published, Table, key_of
from .dispatcher import dispatcher_for
from .runners import CpuRunner, GpuRunner
from .workspace import borrow_workspace

_MOST_BINDINGS = 16


class Inputs(NamedTuple):
    """What a function asks of the arrays of a call."""

    names: tuple[str, ...]
    layouts: tuple[Layout, ...]  # the examples'
    twins: tuple[tuple[int, int], ...]  # pairs that must be one array, since the function writes it
    needs_layouts: bool  # the strides must be the examples' too


def _is_plain(layout: Layout) -> bool:
    return layout.is_regular and not layout.conj and not layout.negated


def fresh_copy(source: Any, like: ArrayInfo) -> Any:
    """A dense copy, of this kind and on this device."""
    with nullcontext() if like.device == HOST else get_device(like.device).current():
        stream = 0 if like.device == HOST else like.adapter.current_stream(like.device)
        copy, _ = like.adapter.maker(like.layout, like.device)(stream)
    return dispatcher_for("...->...", Options(device="cpu" if like.device == HOST else "auto")).call([source], copy)


def _plain(info: ArrayInfo) -> ArrayInfo:
    if _is_plain(info.layout):
        return info
    return info._replace(layout=info.layout.compacted()._replace(conj=False, negated=False))


class FunctionBinding(Published):
    """A function prepared for particular layouts, devices and kinds of array. `held` follows a call's own arrays."""

    def __init__(self, dispatcher: "FunctionDispatcher", arrays: Sequence[ArrayInfo]) -> None:
        self.arrays, constants = arrays, dispatcher.constants
        infos = list(map(describe, read_all(constants)[2]))
        home = home_of(arrays or infos)
        adapter = leading_adapter(arrays or infos, home)
        places = [ArrayInfo(adapter, info.layout, home) for info in infos]
        self.held = tuple(
            own if info[::2] == place[::2] else fresh_copy(own, place)
            for own, info, place in zip(constants, infos, places)
        )
        given = [*map(_plain, arrays), *map(describe, read_all(self.held)[2])]
        device = required_device(dispatcher.options, home)
        self.built = dispatcher.built(given, HOST if device is None else device)
        if device is None:
            may_move = not dispatcher.function.updates and not dispatcher.options.deterministic
            device = gpu_that_wins(self.built.executable.program, given, MANY_CALLS) if may_move else HOST
            self.built = dispatcher.built(given, device)
        for position, _ in dispatcher.function.updates:
            if arrays[position].device != device:
                raise ArrayError(
                    f"the function writes {dispatcher.inputs.names[position]}, so that must lie where the plan runs"
                )
        runner = CpuRunner if device == HOST else GpuRunner
        if self.built.preparation.program.results:
            # It reads only the constants. One more array tells the kind of its results, in case there are none.
            seed = fresh_copy(np.zeros(1, "uint8"), ArrayInfo(adapter, Layout.dense((1,), "uint8"), home))
            owners, pointers, keys = read_all([*self.held, seed])
            preparing = runner(self.built.preparation, list(map(describe, keys)), None, Scaling.NONE, device)
            prepared = preparing.run(owners, pointers, None, 1, 0, None, None)
            self.held += prepared if type(prepared) is tuple else (prepared,)
        if self.held and home != HOST:
            with get_device(home).current():
                streams.synchronize(adapter.current_stream(home))
        self._held_owners, self._held_pointers, keys = read_all(self.held)
        self.runner = runner(
            self.built.executable, [*given[: len(arrays)], *map(describe, keys)], None, Scaling.NONE, device
        )
        self.is_plain = all(_is_plain(info.layout) for info in arrays)
        self._home, self._adapter = home, adapter

    def describe(self) -> Any:
        return self.built.executable.describe()

    def keep_alive(self, stream: Any) -> None:
        """Queued work and captured graphs must not outlive the held arrays."""
        if self.held and self._home != HOST:
            with get_device(self._home).current():
                current = self._adapter.current_stream(self._home) if stream is None else streams.handle_of(stream)
                (lifetimes.hold if current else lifetimes.hold_if_captured)(self.held, current)

    def run(self, owners: Sequence[Any], pointers: Sequence[int], alpha: int, stream: Any, workspace: Any) -> Any:
        self.python_calls += 1
        notes.ran(self.runner.executable)
        owners, pointers = [*owners, *self._held_owners], [*pointers, *self._held_pointers]
        return self.runner.run(owners, pointers, None, alpha, 0, stream, workspace)

    def publish(self, table: Table, operands: tuple[Any, ...], alpha: int) -> None:
        if self.runner.suits_compiled_path and (key := key_of(Arguments(self, operands, None, alpha), is_exact=True)):
            if not self.entries and (entry := self.runner.entry("int64" if alpha != 1 else None)):
                self.entries = (entry,)
            self.put_in(table, key if self.entries else None)


class FunctionDispatcher:
    """A call's operands are the function's arrays, and then its `constants`."""

    def __init__(
        self, function: Function, inputs: Inputs, constants: Sequence[Any], options: Options, routes: Routes
    ) -> None:
        self.function, self.inputs, self.constants, self.options = function, inputs, constants, options
        self._routes, self._written = routes, [position for position, _ in function.updates]
        self._built: dict[Any, Built] = {}
        self._bindings: dict[tuple[Key, ...], FunctionBinding] = {}
        self._table: Table = {}
        self._latest: FunctionBinding | None = None

    def built(self, arrays: Sequence[ArrayInfo], device: int) -> Built:
        """Host arrays come to a GPU with no gaps."""
        layouts = tuple(own.layout.compacted() if own.device == HOST != device else own.layout for own in arrays)
        if (built := self._built.get((layouts, device))) is None:
            gpu = None if device == HOST else get_device(device)
            built = self._built[layouts, device] = build_function(
                self.function, layouts, len(self.constants), gpu, self.options, self._routes
            )
            if len(self._built) > _MOST_BINDINGS:
                self._built.pop(next(iter(self._built)), None)
        return built

    def check(self, arrays: Sequence[ArrayInfo]) -> None:
        for position, (name, example, (adapter, layout, _, is_writable)) in enumerate(zip(*self.inputs[:2], arrays)):
            if adapter is STORED or adapter.c_order_only:
                raise ArrayError(
                    f"{name} is an array of {adapter.name}, but a function's plan takes NumPy's, CuPy's and PyTorch's"
                )
            if layout.shape != example.shape:
                raise ShapeError(f"{name} has shape {layout.shape}, but the plan was made for {example.shape}")
            if layout.dtype != example.dtype:
                raise DTypeError(f"{name} is {layout.dtype}, but the plan was made for {example.dtype}")
            if self.inputs.needs_layouts and Window.of(*layout[:2]) != Window.of(*example[:2]):
                raise ArgumentError(
                    f"{name} has strides {layout.strides}, but the plan was made for {example.strides}; the function "
                    "writes through a reshape, which is a view for some strides and a copy for others"
                )
            if position in self._written and (not is_writable or layout.may_self_overlap):
                why = "has elements that overlap" if is_writable else "is read-only"
                raise ArrayError(f"the function writes {name}, but this one {why}")

    def check_sharing(self, arrays: Sequence[ArrayInfo], pointers: Sequence[int]) -> None:
        """An array that is written must be apart from the others, unless the examples were one array too."""
        names, twins = self.inputs.names, self.inputs.twins
        reaches = [
            (pointer + own.layout.reach[0], pointer + own.layout.reach[1]) for own, pointer in zip(arrays, pointers)
        ]
        for first, second in twins:
            if (pointers[first], arrays[first].layout) != (pointers[second], arrays[second].layout):
                both = f"{names[first]} and {names[second]}"
                raise ArgumentError(f"{both} were one array when the plan was made, and the function writes it")

        def view(n: int) -> np.ndarray:
            """It is never read, so it may lie over a GPU's addresses."""
            return host_viewer(arrays[n].layout)(pointers[n])

        for n in self._written:
            for other, (low, high) in enumerate(reaches):
                meets = other != n and low < reaches[n][1] and reaches[n][0] < high and (n, other) not in twins
                if meets and np.shares_memory(view(n), view(other)):
                    raise ArgumentError(
                        f"the function writes {names[n]}, which shares memory with {names[other]}; pass a copy"
                    )

    def check_all(self, arrays: Sequence[Any]) -> None:
        """For a caller that runs the statements by itself."""
        _, pointers, keys = read_all(arrays)
        self.check(infos := list(map(describe, keys)))
        self.check_sharing(infos, pointers)

    def _binding(self, keys: tuple[Key, ...]) -> FunctionBinding:
        if (binding := self._bindings.get(keys)) is None:
            self.check(arrays := list(map(describe, keys)))
            binding = FunctionBinding(self, arrays)
            with editing:
                binding = self._bindings.setdefault(keys, binding)
                if len(self._bindings) > _MOST_BINDINGS:
                    self._bindings.pop(next(iter(self._bindings))).retire()
        return binding

    def call(
        self, arrays: Sequence[Any], scalars: Sequence[float], stream: Any = None, workspace: Any = None
    ) -> Sequence[Any]:
        numbers = array_module.array("d", scalars)
        alpha, is_plain = numbers.buffer_info()[0] if scalars else 1, stream is None and workspace is None
        binding = self._latest
        results = self._from_c(binding, arrays, alpha) if binding and is_plain and not self._written else None
        if binding is None or results is None:
            owners, pointers, keys = read_all(arrays)
            binding = self._latest = self._binding(keys)
            if self._written:
                self.check_sharing(binding.arrays, pointers)
            if not binding.is_plain and stream is not None:
                raise ArrayError("with stream=, each array must be aligned, and have no conjugation pending")
            if not binding.is_plain:
                return self._call_on_copies(binding, arrays, scalars, stream, workspace)
            if not is_plain or (results := self._from_c(binding, arrays, alpha)) is None:
                size, device = binding.built.executable.workspace_bytes, binding.runner.device
                borrowed = None if workspace is None else borrow_workspace(workspace, size, device, arrays)
                results = binding.run(owners, pointers, alpha, stream, borrowed)
                if is_plain:
                    binding.publish(self._table, (*arrays, *binding.held), alpha)
            for n in self._written:
                adapter, device = binding.arrays[n][::2]
                current = 0 if device == HOST else adapter.current_stream(device)
                adapter.note_written(arrays[n], owners[n], current if stream is None else streams.handle_of(stream))
        binding.keep_alive(stream)
        return results if type(results) is tuple else (results,)

    def _from_c(self, binding: FunctionBinding, arrays: Sequence[Any], alpha: int) -> Any:
        if not binding.entries:
            return None
        return native.call_path.run(binding, (*arrays, *binding.held), None, alpha, 0, False, self._table)

    def _call_on_copies(self, binding: FunctionBinding, arrays: Sequence[Any], *rest: Any) -> Sequence[Any]:
        """For arrays that are misaligned or byte-swapped, or that PyTorch has yet to conjugate or negate."""
        copies = [
            own if _is_plain(info.layout) else fresh_copy(own, _plain(info))
            for own, info in zip(arrays, binding.arrays)
        ]
        for first, second in self.inputs.twins:
            copies[second] = copies[first]
        results = self.call(copies, *rest)
        for n in self._written:
            if copies[n] is not arrays[n]:
                dispatcher_for("...->...", Options(device="auto")).call([copies[n]], arrays[n])
        return results
