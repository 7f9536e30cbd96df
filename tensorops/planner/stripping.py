"""The tasks that keep every tensor of a program near 1, and add up the exponents that they take off."""

from collections.abc import Sequence

from ..core import dtypes
from ..core.exponents import EXPONENT_BYTES, Goal
from ..core.target import Target
from ..engines.passes.rescaling import rescaling
from ..program.steps import Buffer, Reference, Task
from .request import Request
from .routes import Router
from .tensors import Tensor, temporary


def rescale(
    request: Request,
    target: Target,
    goal: Goal,
    inherited: Sequence[tuple[Buffer, int]],
    tensor: Buffer | None = None,
    source: Buffer | None = None,
) -> Task:
    """For a temporary, or else for the result, whose exponent is the address after it. `inherited` has lengths too."""
    count = len(request.inputs)
    nbytes = tensor.nbytes if tensor else request.result.nbytes
    outputs = (tensor, Buffer(nbytes=EXPONENT_BYTES)) if tensor else (Buffer(count), Buffer(count + 1))
    lengths = tuple(length for _, length in inherited)
    buffers = source or outputs[0], *(buffer for buffer, _ in inherited), *outputs
    offer = rescaling(nbytes, request.dtype, goal, lengths, target, is_in_place=source is None)
    return Task(*offer, tuple(map(Reference, buffers)), goal.value, writes=2)


def scaled_operand(router: Router, operand: Tensor) -> tuple[Tensor, list[Task]]:
    """A copy near 1, and the tasks that make it. Even two operands' product may be out of range."""
    request = router.request
    copy = temporary(request.extents, operand.modes, request.dtype)
    is_alike = (operand.strides, operand.dtype) == (copy.strides, copy.dtype)
    if is_alike and operand.alignment >= dtypes.part_size(copy.dtype):
        task = rescale(request, router.target, Goal.NEAR_ONE, (), copy.buffer, operand.buffer)
        return copy._replace(conj=operand.conj), [task]
    return copy, [router.copy(operand, copy), rescale(request, router.target, Goal.NEAR_ONE, (), copy.buffer)]
