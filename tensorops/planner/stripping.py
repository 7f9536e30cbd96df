"""The tasks that keep every step of a program within its type's range, and add up the exponents that they take off."""

from collections.abc import Sequence
from typing import NamedTuple

from ..core import dtypes
from ..core.exponents import EXPONENT_BYTES, Goal, growth_of
from ..core.problem import Problem
from ..core.target import Target
from ..engines.base import Candidate
from ..engines.passes.balancing import balancing
from ..engines.passes.rescaling import rescaling
from ..program.steps import Buffer, Reference, Task
from .request import Request
from .routes import Router
from .tensors import Tensor, temporary


def rescale(request: Request, target: Target, goal: Goal, inherited: Sequence[tuple[Buffer, int]]) -> Task:
    """For the result, whose exponent is the address after it. `inherited` has lengths too."""
    result, exponent = (Buffer(len(request.inputs) + n, is_result=True) for n in range(2))
    lengths = tuple(length for _, length in inherited)
    offer = rescaling(request.result.nbytes, request.dtype, goal, lengths, target, True, request.headroom)
    buffers = result, *(buffer for buffer, _ in inherited), result, exponent
    return Task(*offer, tuple(map(Reference, buffers)), goal.value, writes=2)


class _Origin(NamedTuple):
    """Where the pass before a step finds one of its inputs."""

    source: Buffer
    exponent: Buffer | None = None  # An operand has none.
    copies: tuple[Task, ...] = ()  # They must run first.


class Stripper:
    """Steps read dense copies of the operands, since even two operands' product may be out of range."""

    def __init__(self, router: Router, operands: Sequence[Tensor]) -> None:
        self._router, request = router, router.request
        self._origins: dict[Buffer, _Origin] = {}
        self.inputs: list[Tensor] = []
        for operand in operands:
            copy = temporary(request.extents, operand.modes, request.dtype)
            is_alike = (operand.strides, operand.dtype) == (copy.strides, copy.dtype)
            if is_alike and operand.alignment >= dtypes.part_size(copy.dtype):
                copy, origin = copy._replace(conj=operand.conj), _Origin(operand.buffer)
            else:
                origin = _Origin(copy.buffer, copies=(router.copy(operand, copy),))
            self._origins[copy.buffer] = origin
            self.inputs.append(copy)

    def before_step(self, inputs: Sequence[Tensor], output: Tensor) -> list[Task]:
        """The tasks that scale its inputs. The last one writes its result's exponent. Ask in the steps' order."""
        router, exponent = self._router, Buffer(nbytes=EXPONENT_BYTES)
        inputs = sorted(inputs, key=lambda tensor: -tensor.buffer.nbytes)
        step, origins = router.problem(inputs, output), [self._origins[tensor.buffer] for tensor in inputs]
        sources, targets = [origin.source for origin in origins], [tensor.buffer for tensor in inputs]
        inherited = [origin.exponent for origin in origins if origin.exponent]
        in_place = tuple(source is target for source, target in zip(sources, targets))
        offer: tuple[Problem, Candidate]
        if len(inputs) == 2:
            offer = balancing(step, tuple(bool(origin.exponent) for origin in origins), in_place, router.target)
        else:
            nbytes, lengths, growth = targets[0].nbytes, (1,) * len(inherited), growth_of(step.volume(step.summed))
            offer = rescaling(nbytes, router.request.dtype, Goal.HIGH, lengths, router.target, in_place[0], growth)
        references = tuple(map(Reference, (*sources, *inherited, *targets, exponent)))
        self._origins[output.buffer] = _Origin(output.buffer, exponent)
        copies = [router.settled(copy) for origin in origins for copy in origin.copies]
        problem, candidate = offer
        return [*copies, Task(problem, candidate, references, candidate.name, writes=len(inputs) + 1)]
