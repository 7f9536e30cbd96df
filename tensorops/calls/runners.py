"""The end of a call: streams, memory for the results and the workspace, transfers, and the launch."""

from collections.abc import Sequence
from typing import Any

from ..arrays import DEVICE_ARRAY, HOST, NUMPY, STORED, ArrayInfo, files, transfer
from ..builder.placement import home_of, leading_adapter
from ..core.problem import Scaling
from ..cuda import lifetimes, memory, streams
from ..cuda.device import get_device
from ..runtime.linking import Executable
from .on_host import as_host_call
from .scalars import BorrowedArray
from .scripts import launch_entry
from .stream_order import on_stream


class Runner:
    """`owners` and `pointers` cover the operands, and then `out` if there is one.

    A call gives `out`, or the one fresh result, or a tuple of several. Only a program with one result takes an `out`.
    """

    def __init__(
        self, executable: Executable, inputs: Sequence[ArrayInfo], out: ArrayInfo | None, scaling: Scaling, device: int
    ) -> None:
        self.executable, self.device = executable, device
        self._arrays = [*inputs, out] if out else list(inputs)
        self._out, self._reads_out, self._results = out, scaling.reads_out, executable.program.results
        self._home = home_of(self._arrays)
        self._adapter = out.adapter if out else leading_adapter(inputs, self._home)
        self._makers = [] if out else [self._adapter.maker(result, self._home) for result in self._results]
        self._has_host_out = out is not None and out.device == HOST
        self._lead = leading_adapter(self._arrays, device)
        self._stored = [n for n, array in enumerate(self._arrays) if array.adapter is STORED]
        size = executable.workspace_bytes
        self._make_scratch = (NUMPY if device == HOST else self._lead).scratch_maker(size, device) if size else None
        # The common case: one framework's arrays, which lie where the work runs, ready on its current stream.
        self.suits_compiled_path = self._lead.has_compiled_path and all(
            array.adapter is self._lead and array.device == device for array in self._arrays
        )

    def entry(self, scalar_type: str | None = None) -> Any:
        """Make an entry of the compiled path that does what `run` does. None if there can be none."""
        has_out = self._out is not None
        return launch_entry(self.executable, self._lead, self.device, len(self._arrays) - has_out, has_out, scalar_type)

    def _finished(self, fresh: Sequence[tuple[Any, int]], out: Any, owners: Sequence[Any], stream: int) -> Any:
        if self._out:
            self._adapter.note_written(out, owners[-1], stream)
            return out
        results = [self._adapter.finish(result) for result, _ in fresh]
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self,
        owners: Sequence[Any],
        pointers: list[int],
        out: Any,
        alpha: Any,
        beta: Any,
        stream: Any,
        borrowed: BorrowedArray | None,
        scalars: Sequence[BorrowedArray] = (),
    ) -> Any:
        raise NotImplementedError

    def is_capturing(self, stream: Any) -> bool:
        return False

    def _sources(self, owners: Sequence[Any], pointers: list[int]) -> tuple[list[Any], object]:
        """Where the program finds each array, and what must stay alive meanwhile.

        A dataset has no address, so the program gets the dataset. An operand that shares a file with `out` is copied.
        """
        sources = [owners[n] if n in self._stored else pointer for n, pointer in enumerate(pointers)]
        copies = files.set_aside(owners, pointers, self._arrays) if self._may_write_a_file(owners) else {}
        for position, (_, address) in copies.items():
            sources[position] = address
        return sources, copies

    def _may_write_a_file(self, owners: Sequence[Any]) -> bool:
        return self._has_host_out and files.may_lie_in_a_file(owners[-1])

    def _usable(self, borrowed: BorrowedArray | None) -> bool:
        """A binding may run elsewhere, or need more, than the plan that the buffer was sized for."""
        size = self.executable.workspace_bytes
        return borrowed is not None and borrowed.info.device == self.device and borrowed.info.layout.nbytes >= size


class CpuRunner(Runner):
    def run(
        self,
        owners: Sequence[Any],
        pointers: list[int],
        out: Any,
        alpha: Any,
        beta: Any,
        stream: Any,
        borrowed: BorrowedArray | None,
        scalars: Sequence[BorrowedArray] = (),
    ) -> Any:
        if stream is not None:
            stream = streams.handle_of(stream)
        if self._stored or self._may_write_a_file(owners):
            pointers, _copies = self._sources(owners, pointers)
        if self._home != HOST:
            with get_device(self._home).current():
                return self._run_on_mirrors(owners, pointers, out, alpha, beta, stream, borrowed)
        fresh = [make(0) for make in self._makers]
        self._compute([*pointers, *(address for _, address in fresh)], alpha, beta, borrowed)
        return self._finished(fresh, out, owners, 0)

    def _compute(self, pointers: list[int], alpha: Any, beta: Any, borrowed: BorrowedArray | None) -> None:
        address = 0
        if self._make_scratch is not None:
            _scratch, address = borrowed[:2] if borrowed and self._usable(borrowed) else self._make_scratch(0)
        as_host_call(self._lead, self.executable.run)(pointers, address, 0, alpha, beta)

    def _run_on_mirrors(
        self,
        owners: Sequence[Any],
        pointers: list[int],
        out: Any,
        alpha: Any,
        beta: Any,
        named: int | None,
        borrowed: Any,
    ) -> Any:
        """The CPU was asked for, and some arrays are on a GPU."""
        stream = leading_adapter(self._arrays, self._home).current_stream(self._home)
        if named is not None:
            streams.synchronize(named)
        mirrors, addresses = [], list(pointers)
        for position, (adapter, layout, device, _) in enumerate(self._arrays):
            if device != HOST:
                streams.wait_for(adapter.home_stream(owners[position], device), stream)
                mirror, addresses[position] = transfer.download_span(pointers[position], layout, stream)
                mirrors.append(mirror)
        on_host = [NUMPY.maker(result, HOST)(0) for result in self._results if not self._out]
        addresses += [address for _, address in on_host]
        self._compute(addresses, alpha, beta, borrowed)
        fresh = [make(stream) for make in self._makers]
        if not self._has_host_out:
            destinations = [address for _, address in fresh] or pointers[-1:]
            for result, source, destination in zip(self._results, addresses[-len(destinations) :], destinations):
                low, high = result.reach
                memory.upload(destination + low, source + low, high - low, stream)
            streams.synchronize(stream)
        return self._finished(fresh, out, owners, stream)


class GpuRunner(Runner):
    def __init__(
        self, executable: Executable, inputs: Sequence[ArrayInfo], out: ArrayInfo | None, scaling: Scaling, device: int
    ) -> None:
        super().__init__(executable, inputs, out, scaling, device)
        self._gpu = get_device(device)
        self._ends_on_host = (out.device if out else self._home) == HOST

    def current_stream(self) -> int:
        return self._lead.current_stream(self.device)

    def is_capturing(self, stream: Any) -> bool:
        with self._gpu.current():
            return streams.is_capturing(
                self._lead.current_stream(self.device) if stream is None else streams.handle_of(stream)
            )

    def run(
        self,
        owners: Sequence[Any],
        pointers: list[int],
        out: Any,
        alpha: Any,
        beta: Any,
        stream: Any,
        borrowed: BorrowedArray | None,
        scalars: Sequence[BorrowedArray] = (),
    ) -> Any:
        entered = self._gpu.enter()
        try:
            current = self._lead.current_stream(self.device)
            named = current if stream is None else streams.handle_of(stream)
            lifetimes.hold_if_captured(self.executable, named)
            if not self.suits_compiled_path or named != current or borrowed is not None or scalars:
                borrowed = borrowed if self._usable(borrowed) else None
                extras = [*scalars, borrowed] if borrowed else scalars
                used = [*owners, *(extra.owner for extra in extras)]
                with on_stream(
                    named, self._lead, self.device, used, [*self._arrays, *(extra.info for extra in extras)]
                ):
                    return self._run_with_transfers(owners, pointers, out, alpha, beta, named, borrowed)
            # The common case: one framework's arrays on its current stream, where it reuses memory safely.
            _scratch, address = self._make_scratch(current) if self._make_scratch else (None, 0)
            fresh = [make(current) for make in self._makers]
            self.executable.run([*pointers, *(own for _, own in fresh)], address, current, alpha, beta)
            return self._finished(fresh, out, owners, current)
        finally:
            if entered:
                self._gpu.leave()

    def _run_with_transfers(
        self,
        owners: Sequence[Any],
        pointers: list[int],
        out: Any,
        alpha: Any,
        beta: Any,
        stream: int,
        borrowed: BorrowedArray | None,
    ) -> Any:
        scratch = borrowed[:2] if borrowed else self._make_scratch(stream) if self._make_scratch else (None, 0)
        copies, (addresses, _set_aside) = [], self._sources(owners, pointers)
        moves_whole = not self.executable.moves_data
        for position, array in enumerate(self._arrays):
            if array.device == HOST and moves_whole:
                if out is not None and position == len(pointers) - 1 and not self._reads_out:
                    copy = DEVICE_ARRAY.maker(self._results[0], self.device)(stream)
                else:
                    copy = transfer.upload(
                        addresses[position], array.layout, self.device, stream, wait=self._ends_on_host
                    )
                copies.append(copy)
                addresses[position] = copy[1]
        fresh, downloads = [make(stream) for make in self._makers], self._ends_on_host and moves_whole
        there = [DEVICE_ARRAY.maker(r, self.device)(stream) for r in self._results] if fresh and downloads else fresh
        addresses += [address for _, address in there]
        self.executable.run(addresses, scratch[1], stream, alpha, beta)
        if downloads and self._out:
            transfer.download_into(pointers[-1], self._out.layout, addresses[-1], stream)
        for (_, destination), result, (_, source) in zip(fresh, self._results, there) if downloads else ():
            transfer.download_into(destination, result, source, stream)
        if borrowed and borrowed.info.adapter is DEVICE_ARRAY:
            DEVICE_ARRAY.adopt(borrowed.owner, stream)
        for array, _ in () if self._ends_on_host else fresh:
            self._adapter.adopt(array, stream)
        return self._finished(fresh, out, owners, stream)
