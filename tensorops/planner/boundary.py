"""The copies around a computation: operands that no engine reads as they lie, and results that none writes."""

from collections.abc import Sequence

from ..core import dtypes
from ..core.layout import Layout
from ..core.notation import show_subscripts
from ..core.problem import Access, normalised
from ..core.semirings import recast_zero
from ..program.steps import Buffer, Reference, Task
from .request import Request
from .routes import Router
from .tensors import Tensor, laid_over, restore_broadcast_sums, temporary


def call_buffers(request: Request) -> list[Buffer]:
    """Make the buffers of a request that is a whole call. Operands that are one array share theirs."""
    buffers = [Buffer(position) for position in range(len(request.inputs))]
    for position, original in request.aliases:
        buffers[position] = buffers[original]
    return [*buffers, Buffer(len(buffers), is_result=True, may_overlap=request.overlaps)]


class Boundary:
    """The computation reads `inputs` and writes `output`, between the tasks `before` and `after`."""

    def __init__(self, router: Router, buffers: Sequence[Buffer]) -> None:
        """`buffers` are those of the request's inputs, and then that of its result."""
        self._router, self._request = router, router.request
        self.before: list[Task] = []
        self.after: list[Task] = []
        request = router.request
        self.is_empty_sum = 0 in request.extents
        self._buffers = buffers
        self.inputs = [] if self.is_empty_sum else [self._input(position) for position in range(len(request.inputs))]
        restore_broadcast_sums(self.inputs, request.terms, request.output, request.extents)
        self.output = self._output()

    def _bytewise(self, term: tuple[int, ...], source: tuple[Buffer, Layout], target: tuple[Buffer, Layout]) -> Task:
        """A copy of raw bytes, which needs no alignment and can reverse each number's."""
        part, itemsize = dtypes.part_size(source[1].dtype), source[1].itemsize
        accesses, references = [], []
        for buffer, layout in (source, target):
            accesses.append(Access((*layout.byte_strides, part, -1 if layout.swapped else 1), "uint8", 1))
            references.append(Reference(buffer, part - 1 if layout.swapped else 0))
        problem = normalised((*source[1].shape, itemsize // part, part), accesses[:1], accesses[1], "uint8")
        names = [self._request.names[mode] for mode in term]
        return self._router.helper(problem, references, show_subscripts([names], names))

    def _input(self, position: int) -> Tensor:
        request = self._request
        buffer, term, layout = self._buffers[position], request.terms[position], request.inputs[position]
        if not layout.is_regular:
            regular = Buffer(nbytes=layout.nbytes), layout.compacted()
            self.before.append(self._bytewise(term, (buffer, layout), regular))
            buffer, layout = regular
        tensor = laid_over(buffer, term, layout)
        # A cast that loses something must happen before the arithmetic, as in NumPy.
        # Only a copy keeps "no edge" what it is in another type.
        has_other_zero = recast_zero(request.reduce, request.combine, tensor.dtype, request.dtype)
        if tensor.negated or has_other_zero or not dtypes.can_cast(tensor.dtype, request.dtype):
            plain = temporary(request.extents, tensor.modes, request.dtype)
            self.before.append(self._router.copy(tensor, plain))
            return plain
        return tensor

    def _output(self) -> Tensor:
        request, router = self._request, self._router
        given = buffer, layout = self._buffers[len(request.inputs)], request.result
        if not layout.is_regular:
            buffer, layout = Buffer(nbytes=layout.nbytes), layout.compacted()
            if request.scaling.reads_out:
                self.before.append(self._bytewise(request.output, given, (buffer, layout)))
            self.after.append(self._bytewise(request.output, (buffer, layout), given))
        output = laid_over(buffer, request.output, layout)
        if output.conj or output.negated:
            plain = temporary(request.extents, output.modes, output.dtype)
            if request.scaling.reads_out:
                self.before.append(router.copy(output, plain))
            marked = plain._replace(conj=output.conj, negated=output.negated)
            self.after.insert(0, router.copy(marked, output._replace(conj=False, negated=False)))
            output = plain
        router.scaled = output.buffer
        overlaps = request.overlaps and output.buffer is given[0]
        if overlaps or self.is_empty_sum or output.dtype not in (request.dtype, router.arithmetic):
            unscaled = temporary(request.extents, [] if self.is_empty_sum else output.modes, router.arithmetic)
            self.after.insert(0, router.copy(unscaled, output))
            return unscaled
        return output

    def empty_sum(self) -> Task:
        """The task that writes the value of an empty sum, which a later copy spreads over the result."""
        nothing = Access((0,), self._router.arithmetic)
        problem = normalised([0], [nothing], nothing, nothing.dtype, reduce=self._request.reduce)
        return self._router.helper(problem, [Reference(self.output.buffer)] * 2, "->")
