"""A binding is an operation prepared for particular strides, alignments, devices and kinds of array."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..arrays import HOST, NUMPY, ArrayInfo, Key
from ..builder import budget
from ..builder.compiler import Compiler
from ..builder.placement import gpu_that_wins, home_of, leading_adapter, required_device
from ..core.errors import OutOfMemoryError
from ..core.problem import Scaling
from ..planner.request import MANY_CALLS, Aliases, Request, scalar_type
from ..planner.slices.cuts import LONG_SECONDS
from ..runtime.linking import Executable
from .runners import CpuRunner, GpuRunner
from .scalars import BorrowedArray, for_engine, lies_within

# `contract` thinks again once a binding has run for this long, and then each time its calls have grown by this factor.
_FIRST_REVIEW_SECONDS = 0.05
_REVIEW_GROWTH = 4


class CallForm(NamedTuple):
    """All that tells one binding of a dispatcher from another."""

    keys: tuple[Key, ...]  # the operands', and then out's
    has_out: bool
    scaling: Scaling = Scaling.NONE
    aliases: Aliases = ()
    overlaps: bool = False  # out may share memory with an operand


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
        self._calls, self._review_lock = 0, threading.Lock()
        specification = compiler.specification
        self.scalar_type = scalar_type(specification.dtype, specification.output._dtype)
        self._hazards = self._overlap_tests() if out and not overlaps else []
        # Only a call that is sure to run on the GPU can leave its scalars there.
        is_on_gpu = HOST not in (self._home, required_device(compiler.options, self._home))
        self._fetches_scalars = scaling == Scaling.DEVICE and not is_on_gpu
        if not self._fetches_scalars:
            self._prepare(MANY_CALLS if compiler.options.tune else calls)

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

    def _review(self, stream: Any) -> None:
        """Plan again, expecting as many calls to come as there have been, so that compiling may now repay itself."""
        if self._review_lock.acquire(blocking=False):
            try:
                if not self.runner.is_capturing(stream):
                    self._prepare(self._calls)
            finally:
                self._review_lock.release()

    def out_overlaps(self, pointers: Sequence[int]) -> bool:
        return any(low < pointers[-1] - pointers[position] < high for position, low, high in self._hazards)

    def can_read_on_device(self, pointers: Sequence[int], *scalars: Any) -> bool:
        """Whether kernels may read alpha and beta where they lie. They must not lie within out."""
        low, high = self.out.layout.reach if self.out else (0, 0)
        is_overwritten = high > low and any(lies_within(s, pointers[-1] + low, pointers[-1] + high) for s in scalars)
        return not self._fetches_scalars and not is_overwritten

    def checked_scalars(self, alpha: Any, beta: Any) -> tuple[Any, Any]:
        """As the engines take them."""
        return for_engine(alpha, self.scalar_type, "alpha"), for_engine(beta, self.scalar_type, "beta")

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
