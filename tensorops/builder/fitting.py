"""Planning for one call's arrays: on which device, and whole or in slices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..arrays import HOST, NUMPY, ArrayInfo
from ..core.errors import OptionError
from ..core.layout import Layout
from ..core.options import Options
from ..core.problem import Scaling
from ..core.semirings import ORDINARY
from ..engines.passes import signs
from ..planner.request import MANY_CALLS, Aliases, Request
from ..planner.slices.cuts import LONG_SECONDS
from ..planner.slices.schedule import least_bytes
from ..program.launches import whole_call
from ..runtime.linking import Executable
from . import budget
from .compiler import Compiler
from .placement import gpu_that_wins, home_of, leading_adapter, required_device


@dataclass(slots=True, eq=False)
class Fitting:
    options: Options
    source: Compiler | Callable[[], Compiler]  # A call that a recipe runs may never need its compiler.
    inputs: Sequence[ArrayInfo]
    out: ArrayInfo | None
    scaling: Scaling = Scaling.NONE
    overlaps: bool = False
    aliases: Aliases = ()  # the operands that are expected to repeat earlier ones

    @property
    def compiler(self) -> Compiler:
        if not isinstance(self.source, Compiler):
            self.source = self.source()
        return self.source

    @property
    def arrays(self) -> Sequence[ArrayInfo]:
        return [*self.inputs, self.out] if self.out else self.inputs

    def request(self, device: int, calls: int = MANY_CALLS, result: Layout | None = None) -> Request:
        """`result` fixes the layout of a result whose order is free."""
        request = self.compiler.request(self.inputs, self.out, device, self.scaling, self.overlaps)
        aliases = tuple((n, earlier) for n, earlier in self.aliases if self.inputs[n] == self.inputs[earlier])
        if request.any_order and result is not None:
            request = replace(request, result=result, any_order=False)
        return replace(request, aliases=aliases, calls=calls)

    def guarded(self, executable: Executable) -> Executable:
        """For the CPU: it refuses a negative value where that would make a max-product wrong."""
        specification = self.source.specification if isinstance(self.source, Compiler) else None
        if not specification or specification.semiring == ORDINARY or not self.request(HOST).guards_signs:
            return executable
        given = zip(specification.positions or range(len(self.inputs)), specification.inputs, self.inputs)
        operands = [signs.Operand(position, tuple(tensor.modes), array.layout) for position, tensor, array in given]
        check = whole_call(signs.SignCheck(operands, specification.dtype), len(operands) + 1)
        return replace(executable, records=[check, *executable.records], schedule=[check, *executable.schedule])

    def device(self, calls: int) -> int:
        """Where so many calls are best run."""
        device = required_device(self.options, home_of(self.arrays))
        if device is not None:
            return device
        if self.options.deterministic:  # Whether a GPU wins depends on whether CUDA has started.
            return HOST
        return gpu_that_wins(self.compiler.on_host(self.request(HOST, 1)), self.inputs, calls)

    def _with_result(self, device: int) -> list[ArrayInfo]:
        return [*self.inputs, self.out or ArrayInfo(NUMPY, self.request(device).result, home_of(self.arrays))]

    def _apportioned(self, device: int) -> tuple[tuple[int, ...], int | None]:
        allocator = leading_adapter(self.arrays, device)
        return budget.apportion(self._with_result(device), device, self.compiler.options.memory_limit, allocator)

    def is_streamed(self, device: int) -> bool:
        return bool(self._apportioned(device)[0])

    def workspace_limit(self, device: int) -> int | None:
        return self._apportioned(device)[1]

    def _free_if_short(self, device: int, needed: float) -> int | None:
        """The free memory, if a workspace of `needed` bytes would not fit."""
        if needed <= budget.SURELY_FREE_BYTES or self.options.deterministic:
            return None
        # Copies of host arrays, and a fresh result, are still to be allocated.
        arrays, fresh = self._with_result(device), len(self.arrays)
        taken = sum(a.layout.nbytes for n, a in enumerate(arrays) if a.device != device or n == fresh)
        free = budget.room(device, leading_adapter(self.arrays, device)) - taken
        # If even those do not fit, slices would not help.
        return max(free, budget.SURELY_FREE_BYTES) if 0 < free < needed else None

    def fitted(self, device: int, calls: int, result: Layout | None = None) -> tuple[Request, Executable]:
        compiler, request = self.compiler, self.request(device, calls, result)
        moved, limit = self._apportioned(device)
        name = "the free memory" if self.options.memory_limit is None else "memory_limit"
        if compiler.options.memory_limit != self.options.memory_limit:
            name = "twice the tree's own peak"
        if request.exponent and len(self.inputs) in moved:
            raise OptionError("strip_exponent=True cannot stream its result from a GPU; pass arrays that lie on it")
        if moved:
            request = replace(self.request(HOST, calls, result), moved=moved)
        elif limit is None:
            if compiler.slices:
                limit = self._free_if_short(device, math.inf)
            elif (limit := self._free_if_short(device, least_bytes(request, compiler.paths_for(request)))) is None:
                draft = compiler.draft(request, device)
                limit = self._free_if_short(device, draft.workspace_bytes)
                if limit is None and draft.program.seconds < LONG_SECONDS:
                    return request, compiler.whole(request, device)
        return request, compiler.within(request, device, limit, name)
