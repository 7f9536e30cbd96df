"""The end of a call: streams, memory for the result and the workspace, transfers, and the launch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import DEVICE_ARRAY, HOST, NUMPY, STORED, ArrayInfo, files, transfer
from ..arrays.torch_adapter import TorchAdapter
from ..builder.placement import home_of, leading_adapter
from ..core.exponents import EXPONENT
from ..core.problem import Scaling
from ..cuda import lifetimes, memory, streams
from ..cuda.device import get_device
from ..runtime.linking import Executable
from ..thread_limits import is_on_tensors
from .scalars import BorrowedArray
from .stream_order import on_stream


class Runner:
    """`owners` and `pointers` cover the operands, and then `out` if there is one."""

    def __init__(
        self, executable: Executable, inputs: Sequence[ArrayInfo], out: ArrayInfo | None, scaling: Scaling, device: int
    ) -> None:
        self.executable, self.device = executable, device
        self._arrays = [*inputs, out] if out else list(inputs)
        self._out, self._reads_out, self._result = out, scaling.reads_out, executable.program.result
        self._home = home_of(self._arrays)
        self._adapter = out.adapter if out else leading_adapter(inputs, self._home)
        self._make_result = self._adapter.maker(self._result, self._home) if out is None else None
        self._make_exponent = self._adapter.maker(EXPONENT, self._home) if executable.has_exponent else None
        self._has_host_out = out is not None and out.device == HOST
        self._lead = leading_adapter(self._arrays, device)
        self._stored = [n for n, array in enumerate(self._arrays) if array.adapter is STORED]
        size = executable.workspace_bytes
        self._make_scratch = (NUMPY if device == HOST else self._lead).scratch_maker(size, device) if size else None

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
        if self._make_result is None:
            self._compute(pointers, alpha, beta, borrowed)
            self._adapter.note_written(out, owners[-1], 0)
            return out
        result, address = self._make_result(0)
        if self._make_exponent:
            exponent, exponent_address = self._make_exponent(0)
            self._compute([*pointers, address, exponent_address], alpha, beta, borrowed)
            return self._adapter.finish(result), self._adapter.finish(exponent)
        self._compute([*pointers, address], alpha, beta, borrowed)
        return self._adapter.finish(result)

    @np.errstate(all="ignore")  # As in numpy.einsum.
    def _compute(self, pointers: list[int], alpha: Any, beta: Any, borrowed: BorrowedArray | None) -> None:
        address = 0
        if self._make_scratch is not None:
            _scratch, address = borrowed[:2] if borrowed and self._usable(borrowed) else self._make_scratch(0)
        before = is_on_tensors.set(isinstance(self._lead, TorchAdapter))
        try:
            self.executable.run(pointers, address, 0, alpha, beta)
        finally:
            is_on_tensors.reset(before)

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
        if self._make_result is not None:
            mirror, address = NUMPY.maker(self._result, HOST)(0)
            addresses.append(address)
        on_host = np.zeros((), EXPONENT.dtype)
        self._compute([*addresses, on_host.ctypes.data] if self._make_exponent else addresses, alpha, beta, borrowed)
        result, destination = (out, pointers[-1]) if self._make_result is None else self._make_result(stream)
        if self._out is None or self._out.device != HOST:
            low, high = self._result.reach
            memory.upload(destination + low, addresses[-1] + low, high - low, stream)
            streams.synchronize(stream)
        if self._make_exponent:
            exponent, destination = self._make_exponent(stream)
            memory.upload(destination, on_host.ctypes.data, EXPONENT.nbytes, stream)
            streams.synchronize(stream)
            return self._adapter.finish(result), self._adapter.finish(exponent)
        if self._out is None:
            return self._adapter.finish(result)
        self._adapter.note_written(out, owners[-1], stream)
        return out


class GpuRunner(Runner):
    def __init__(
        self, executable: Executable, inputs: Sequence[ArrayInfo], out: ArrayInfo | None, scaling: Scaling, device: int
    ) -> None:
        super().__init__(executable, inputs, out, scaling, device)
        self._gpu = get_device(device)
        self._ends_on_host = (out.device if out else self._home) == HOST
        # The common case: one framework's arrays, which are ready on its current stream.
        is_usual = self._lead.follows_current_stream and not executable.has_exponent
        self.all_follow = is_usual and all(
            array.adapter is self._lead and array.device == device for array in self._arrays
        )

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
            if not self.all_follow or named != current or borrowed is not None or scalars:
                borrowed = borrowed if self._usable(borrowed) else None
                extras = [*scalars, borrowed] if borrowed else scalars
                used = [*owners, *(extra.owner for extra in extras)]
                with on_stream(
                    named, self._lead, self.device, used, [*self._arrays, *(extra.info for extra in extras)]
                ):
                    return self._run_with_transfers(owners, pointers, out, alpha, beta, named, borrowed)
            # The common case: one framework's arrays on its current stream, where it reuses memory safely.
            _scratch, address = self._make_scratch(current) if self._make_scratch else (None, 0)
            if self._make_result is None:
                self.executable.run(pointers, address, current, alpha, beta)
                self._adapter.note_written(out, out, current)
                return out
            result, destination = self._make_result(current)
            pointers.append(destination)
            self.executable.run(pointers, address, current, alpha, beta)
            return result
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
                    copy = DEVICE_ARRAY.maker(self._result, self.device)(stream)
                else:
                    copy = transfer.upload(
                        addresses[position], array.layout, self.device, stream, wait=self._ends_on_host
                    )
                copies.append(copy)
                addresses[position] = copy[1]
        result, destination = self._make_result(stream) if self._make_result else (out, pointers[-1])
        downloads = self._ends_on_host and moves_whole
        if out is None:
            copies.append(DEVICE_ARRAY.maker(self._result, self.device)(stream) if downloads else (result, destination))
            addresses.append(copies[-1][1])
        fresh, there = [result], []
        if self._make_exponent:
            exponent, exponent_address = self._make_exponent(stream)
            copies.append(
                DEVICE_ARRAY.maker(EXPONENT, self.device)(stream) if downloads else (exponent, exponent_address)
            )
            fresh, there = [result, exponent], [copies[-1][1]]
        self.executable.run([*addresses, *there], scratch[1], stream, alpha, beta)
        if downloads and there:
            transfer.download_into(exponent_address, EXPONENT, there[0], stream)
        if downloads:
            transfer.download_into(destination, self._out.layout if self._out else self._result, addresses[-1], stream)
        if borrowed and borrowed.info.adapter is DEVICE_ARRAY:
            DEVICE_ARRAY.adopt(borrowed.owner, stream)
        if out is not None:
            self._adapter.note_written(out, owners[-1], stream)
            return out
        for array in () if self._ends_on_host else fresh:
            self._adapter.adopt(array, stream)
        return tuple(map(self._adapter.finish, fresh)) if there else self._adapter.finish(result)
