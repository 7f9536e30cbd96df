"""A binding is an operation prepared for particular strides, alignments, devices and kinds of array."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..arrays import HOST, NUMPY, ArrayInfo, Key, describe
from ..builder import budget
from ..builder.compiler import Compiler
from ..builder.placement import gpu_that_wins, home_of, leading_adapter, required_device
from ..core.errors import OutOfMemoryError
from ..core.problem import Scaling
from ..planner.request import MANY_CALLS, Aliases, Request, scalar_type
from ..planner.slices.cuts import LONG_SECONDS
from ..runtime.linking import Executable
from .runners import CpuRunner, GpuRunner
from .scalars import BorrowedArray, fetched, for_engine, lies_within, scaling_of

# `contract` thinks again once a binding has run for this long, and then each time its calls have grown by this factor.
_FIRST_REVIEW_SECONDS = 0.05
_REVIEW_GROWTH = 4


class Binding:
    def __init__(
        self,
        compiler: Compiler,
        inputs: Sequence[ArrayInfo],
        out: ArrayInfo | None,
        scaling: Scaling = Scaling.NONE,
        calls: int = MANY_CALLS,
        overlaps: bool = False,
        aliases: Aliases = (),
    ) -> None:
        """`aliases` are the operands that are expected to repeat earlier ones."""
        compiler.check(inputs, out)
        self._compiler, self.inputs, self.out, self._scaling, self._overlaps = compiler, inputs, out, scaling, overlaps
        self._arrays = [*inputs, out] if out else inputs
        self._home = home_of(self._arrays)
        self.aliases = tuple((n, earlier) for n, earlier in aliases if inputs[n] == inputs[earlier])
        self._first_horizon = MANY_CALLS if compiler.options.tune else calls
        self._calls, self._expected, self._review_lock = 0, 0, threading.Lock()
        self._has_device_scalars = scaling == Scaling.DEVICE
        self._siblings: dict[tuple[Any, ...], Binding] = {}
        specification = compiler.specification
        self._scalar_type = scalar_type(specification.dtype, specification.output._dtype)
        self._hazards = self._overlap_tests() if out and not overlaps else []
        # Only a call that is sure to run on the GPU can leave its scalars there.
        is_on_gpu = HOST not in (self._home, required_device(compiler.options, self._home))
        self._fetches_scalars = self._has_device_scalars and not is_on_gpu
        if not self._fetches_scalars:
            self._prepare(self._first_horizon)

    @staticmethod
    def for_arrays(
        compiler: Compiler,
        arrays: Sequence[ArrayInfo],
        has_out: bool,
        scaling: Scaling,
        calls: int = MANY_CALLS,
        aliases: Aliases = (),
    ) -> "Binding":
        inputs, out = arrays[: len(arrays) - has_out], arrays[-1] if has_out else None
        return Binding(compiler, inputs, out, scaling, calls, aliases=aliases)

    @staticmethod
    def for_keys(
        compiler: Compiler, keys: Sequence[Key], has_out: bool, scaling: Scaling, aliases: Aliases = ()
    ) -> "Binding":
        return Binding.for_arrays(compiler, [describe(key) for key in keys], has_out, scaling, aliases=aliases)

    def _sibling(self, *form: Any) -> "Binding":
        """For another scaling, overlap or aliases."""
        if form not in self._siblings:
            self._siblings[form] = Binding(
                self._compiler, self.inputs, self.out, form[0], self._first_horizon, *form[1:]
            )
        return self._siblings[form]

    def _overlap_tests(self) -> list[tuple[int, int, int]]:
        """For each input: the open range of out's address minus its own within which the two meet."""
        assert self.out is not None
        low, high = self.out.layout.reach
        reaches = [(n, array.layout.reach) for n, array in enumerate(self.inputs) if array.device == self.out.device]
        return [(position, first - high, last - low) for position, (first, last) in reaches]

    def request_for(self, device: int, calls: int = MANY_CALLS) -> Request:
        request = self._compiler.request(self.inputs, self.out, device, self._scaling, self._overlaps)
        return replace(request, aliases=self.aliases, calls=calls)

    def _fitted(self, device: int, calls: int) -> tuple[Request, Executable]:
        compiler, request, allocator = (
            self._compiler,
            self.request_for(device, calls),
            leading_adapter(self._arrays, device),
        )
        arrays = [*self.inputs, self.out or ArrayInfo(NUMPY, request.result, self._home)]
        moved, limit = budget.apportion(arrays, device, compiler.options.memory_limit, allocator)
        name = "the free memory" if compiler.options.memory_limit is None else "memory_limit"
        if moved:
            request = replace(self.request_for(HOST, calls), moved=moved)
        elif limit is None:
            draft = compiler.draft(request, device)
            if draft.workspace_bytes > budget.SURELY_FREE_BYTES:
                # Copies of host arrays, and a fresh result, are still to be allocated.
                taken = (a.layout.nbytes for n, a in enumerate(arrays) if a.device != device or n == len(self._arrays))
                free = budget.room(device, allocator) - sum(taken)
                # If even those do not fit, slices would not help.
                limit = max(free, budget.SURELY_FREE_BYTES) if 0 < free < draft.workspace_bytes else None
            if limit is None and draft.program.seconds < LONG_SECONDS:
                return request, compiler.whole(request, device)
        return request, compiler.within(request, device, limit, name)

    def _prepare(self, calls: int) -> None:
        device = required_device(self._compiler.options, self._home)
        if device is None:
            on_cpu = self._compiler.draft(self.request_for(HOST, calls), HOST)
            device = gpu_that_wins(on_cpu.program, self.inputs, calls)
        self.request, executable = self._fitted(device, calls)
        self._horizon = calls
        self.runner = (CpuRunner if device == HOST else GpuRunner)(
            executable, self.inputs, self.out, self._scaling, device
        )
        patience = math.ceil(_FIRST_REVIEW_SECONDS / max(executable.program.seconds, 1e-6))
        self._review_at = math.inf if calls >= MANY_CALLS else max(calls * _REVIEW_GROWTH, patience)

    def expect_if_repeated(self, calls: int) -> None:
        """From the second call on, plan for at least so many."""
        if calls > self._horizon:
            self._review_at, self._expected = 2, calls

    def _review(self, stream: Any) -> None:
        """Plan again, expecting as many calls to come as there have been, so that compiling may now repay itself."""
        if self._review_lock.acquire(blocking=False):
            try:
                if not self.runner.is_capturing(stream):
                    self._prepare(max(self._calls, self._expected))
            finally:
                self._review_lock.release()

    def _writes_over(self, out_pointer: int, *scalars: Any) -> bool:
        low, high = self.out.layout.reach if self.out else (0, 0)
        return high > low and any(lies_within(scalar, out_pointer + low, out_pointer + high) for scalar in scalars)

    def checked_scalars(self, alpha: Any, beta: Any) -> tuple[Any, Any]:
        """As the engines take them."""
        return for_engine(alpha, self._scalar_type, "alpha"), for_engine(beta, self._scalar_type, "beta")

    def run(
        self,
        owners: Sequence[Any],
        pointers: list[int],
        out: Any,
        alpha: Any,
        beta: Any,
        stream: Any,
        workspace: BorrowedArray | None,
    ) -> Any:
        for position, low, high in self._hazards:
            if low < pointers[-1] - pointers[position] < high:
                sibling = self._sibling(self._scaling, True, self.aliases)
                return sibling.run(owners, pointers, out, alpha, beta, stream, workspace)
        for position, earlier in self.aliases:
            if pointers[position] != pointers[earlier]:
                sibling = self._sibling(self._scaling, self._overlaps, ())
                return sibling.run(owners, pointers, out, alpha, beta, stream, workspace)
        if self._has_device_scalars and (self._fetches_scalars or self._writes_over(pointers[-1], alpha, beta)):
            scaling, alpha, beta = scaling_of(fetched(alpha), fetched(beta), out is not None)
            sibling = self._sibling(scaling, self._overlaps, self.aliases)
            return sibling.run(owners, pointers, out, alpha, beta, stream, workspace)
        self._calls += 1
        if self._calls >= self._review_at:
            self._review(stream)
        borrowed: Sequence[BorrowedArray] = ()
        if self._scaling:
            if borrowed := [scalar for scalar in (alpha, beta) if isinstance(scalar, BorrowedArray)]:
                home_of([*self._arrays, *(scalar.info for scalar in borrowed)])
            alpha, beta = self.checked_scalars(alpha, beta)
        try:
            return self.runner.run(owners, pointers, out, alpha, beta, stream, workspace, borrowed)
        except OutOfMemoryError:
            if not self._shrink(stream):
                raise
        return self.runner.run(owners, pointers, out, alpha, beta, stream, workspace, borrowed)

    def _shrink(self, stream: Any) -> bool:
        """Plan for the memory that is free now, which may be less than there was. Tells whether that needs less."""
        before = self.runner.executable.workspace_bytes
        is_open = self._compiler.options.memory_limit is None and before > budget.SURELY_FREE_BYTES
        if is_open and not self.runner.is_capturing(stream):
            self._prepare(self._horizon)
        return self.runner.executable.workspace_bytes < before
