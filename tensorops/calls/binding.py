"""A binding is an operation prepared for particular strides, alignments, devices and kinds of array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..arrays import HOST, ArrayInfo, Key
from ..builder import budget
from ..builder.compiler import Compiler
from ..builder.fitting import Fitting
from ..builder.placement import home_of, required_device
from ..core.errors import OutOfMemoryError, TensorOpsError
from ..core.problem import Scaling
from ..planner.request import MANY_CALLS, Aliases, scalar_type
from ..program.steps import Task
from ..runtime.linking import Executable
from . import notes
from .compiled import Arguments, Published, Table, key_of
from .runners import CpuRunner, GpuRunner, Runner
from .scalars import BorrowedArray, for_engine, lies_within


class CallForm(NamedTuple):
    """All that tells one binding of a dispatcher from another."""

    keys: tuple[Key, ...]  # the operands', and then out's
    has_out: bool
    scaling: Scaling = Scaling.NONE
    aliases: Aliases = ()
    overlaps: bool = False  # out may share memory with an operand


class Binding(Published):
    """It runs one executable for good, unless memory runs short."""

    runner: Runner
    fetches_scalars = False  # alpha and beta lie on a GPU, and the call may not run there

    def __init__(self, fitting: Fitting, scalars: str) -> None:
        self.fitting, self.scalar_type = fitting, scalars
        self._hazards = self._overlap_tests(fitting.out) if fitting.out and not fitting.overlaps else ()

    def _overlap_tests(self, out: ArrayInfo) -> list[tuple[int, int, int]]:
        """For each input: the open range of out's address minus its own within which the two meet."""
        low, high = out.layout.reach
        reaches = [(n, array.layout.reach) for n, array in enumerate(self.fitting.inputs) if array.device == out.device]
        return [(position, first - high, last - low) for position, (first, last) in reaches]

    def runner_of(self, executable: Executable, device: int) -> Runner:
        fitting = self.fitting
        executable = fitting.guarded(executable) if device == HOST else executable
        return (CpuRunner if device == HOST else GpuRunner)(
            executable, fitting.inputs, fitting.out, fitting.scaling, device
        )

    def plan(self, calls: int) -> None:
        """On the caller's thread, expecting so many calls."""
        fitting, home = self.fitting, home_of(self.fitting.arrays)
        fitting.compiler.check(fitting.inputs, fitting.out)
        # Only a call that is sure to run on the GPU can leave its scalars there.
        if fitting.scaling == Scaling.DEVICE and HOST in (home, required_device(fitting.options, home)):
            self.fetches_scalars = True
            return
        device = fitting.device(calls)
        try:
            self._plan_on(device, calls)
        except TensorOpsError:
            if not self._has_chosen(device):
                raise
            self._plan_on(HOST, calls)

    def _plan_on(self, device: int, calls: int) -> None:
        self.request, executable = self.fitting.fitted(device, calls)
        self.withdraw()
        self.runner = self.runner_of(executable, device)

    def _has_chosen(self, device: int) -> bool:
        """Whether this is a GPU that nobody asked for. Host arrays must not fail because of it."""
        return device != HOST and required_device(self.fitting.options, home_of(self.fitting.arrays)) is None

    def describe(self) -> Sequence[Task]:
        return self.runner.executable.describe()

    def publish(self, table: Table, call: Arguments) -> None:
        """Let the compiled path take later calls like this one, if it can."""
        if self.runner.suits_compiled_path and (key := key_of(call, is_exact=True)):
            if not self.entries and (entry := self.runner.entry(self.scalar_type if self.fitting.scaling else None)):
                self.entries = (entry,)
            self.put_in(table, key if self.entries else None)

    def out_overlaps(self, pointers: Sequence[int]) -> bool:
        return any(low < pointers[-1] - pointers[position] < high for position, low, high in self._hazards)

    def can_read_on_device(self, pointers: Sequence[int], *scalars: Any) -> bool:
        """Whether kernels may read alpha and beta where they lie. They must not lie within out."""
        low, high = self.fitting.out.layout.reach if self.fitting.out else (0, 0)
        is_overwritten = high > low and any(lies_within(s, pointers[-1] + low, pointers[-1] + high) for s in scalars)
        return not self.fetches_scalars and not is_overwritten

    def checked_scalars(self, alpha: Any, beta: Any) -> tuple[Any, Any]:
        """As the engines take them."""
        return for_engine(alpha, self.scalar_type, "alpha"), for_engine(beta, self.scalar_type, "beta")

    def executable_for(self, stream: Any) -> Executable:
        """For a caller that launches it by itself."""
        return self.runner.executable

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
        self.python_calls += 1
        borrowed: Sequence[BorrowedArray] = ()
        if self.fitting.scaling:
            if borrowed := [scalar for scalar in (alpha, beta) if isinstance(scalar, BorrowedArray)]:
                home_of([*self.fitting.arrays, *(scalar.info for scalar in borrowed)])
            alpha, beta = self.checked_scalars(alpha, beta)
        notes.ran(self.runner.executable)
        try:
            return self._launch(stream, (owners, pointers, out, alpha, beta, stream, workspace, borrowed))
        except OutOfMemoryError:
            if not self._shrink(stream):
                raise
        return self.runner.run(owners, pointers, out, alpha, beta, stream, workspace, borrowed)

    def _launch(self, stream: Any, arguments: tuple[Any, ...]) -> Any:
        return self.runner.run(*arguments)

    def _shrink(self, stream: Any, calls: int = MANY_CALLS) -> bool:
        """Plan for the memory that is free now, which may be less than there was. Tells whether that needs less."""
        if self._has_chosen(self.runner.device):
            self._plan_on(HOST, calls)
            return True
        before, options = self.runner.executable.workspace_bytes, self.fitting.options
        is_open = options.memory_limit is None and not options.deterministic and before > budget.SURELY_FREE_BYTES
        if is_open and not self.runner.is_capturing(stream):
            self.plan(calls)
        return self.runner.executable.workspace_bytes < before


def scalar_type_of(compiler: Compiler) -> str:
    return scalar_type(compiler.specification.dtype, compiler.specification.output._dtype)


def planned_binding(
    compiler: Compiler,
    inputs: Sequence[ArrayInfo],
    out: ArrayInfo | None,
    scaling: Scaling = Scaling.NONE,
    overlaps: bool = False,
    aliases: Aliases = (),
) -> Binding:
    binding = Binding(
        Fitting(compiler.options, compiler, inputs, out, scaling, overlaps, aliases), scalar_type_of(compiler)
    )
    binding.plan(MANY_CALLS)
    return binding
