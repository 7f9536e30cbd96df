"""Planning a contraction on XLA's buffers, and deciding whether to run it at all."""

from collections.abc import Sequence

from jax.lax import Precision

from ...arrays import HOST
from ...builder.building import build, known_refusals
from ...builder.definition import definition_of
from ...core.descriptor import TensorDescriptor
from ...core.lazy import cached_property
from ...core.options import Options
from ...core.problem import Scaling
from ...core.target import Target
from ...cuda.device import get_device
from ...planner.planning import find_paths, plan_program
from ...planner.request import Request
from ...planner.routes import Refusals
from ...program.steps import Path
from ...runtime.linking import Executable
from .contraction import Contraction, Shapes
from .xla_costs import xla_seconds

# What it costs to leave XLA: a callback into Python, and the fusions with the neighbouring operations that are lost.
_CALL_SECONDS = 20e-6
# XLA gets whatever lies within the model's usual error.
_MARGIN = 1.15


class Job:
    """A contraction of arrays in C order, which is how XLA hands them to a callback."""

    def __init__(self, contraction: Contraction, shapes: Shapes, types: Sequence[str]) -> None:
        self.contraction, self.shapes, self.types = contraction, shapes, types
        # On a GPU, XLA rounds single precision to TF32 unless either side asks for the highest.
        precision = "full" if Precision.HIGHEST in contraction.precision else "tf32"
        self.options = Options(casting="same_kind", optimize=contraction.path or "auto", precision=precision)

    @cached_property
    def request(self) -> Request:
        contraction = self.contraction
        tensors = list(map(TensorDescriptor, contraction.terms, self.shapes, self.types))
        tensors.append(TensorDescriptor(contraction.output, contraction.shape(self.shapes), contraction.dtype))
        definition = definition_of((contraction.terms, contraction.output), self.options, tensors, True)
        *inputs, result = (tensor._layout() for tensor in tensors)
        return definition.specification.request(inputs, result, False, Scaling.NONE, False)

    @cached_property
    def paths(self) -> list[Path]:
        return find_paths(self.request, self.options.optimize)

    def beats_xla(self, target: Target, refusals: Refusals) -> bool:
        """A pure function. What could not win even at the speed of memory is not planned."""
        if any(0 in shape for shape in self.shapes):
            return False
        theirs = xla_seconds(self.contraction, self.shapes, self.types, self.options.precision, target)
        allowed = (theirs - _CALL_SECONDS) / _MARGIN
        nbytes = sum(layout.nbytes for layout in (*self.request.inputs, self.request.result))
        if nbytes / target.bytes_per_second >= allowed:
            return False
        return plan_program(self.request, target, self.options, self.paths, refusals).seconds < allowed

    def wins_on(self, device: int) -> bool:
        gpu = get_device(device)
        return self.beats_xla(gpu.target, known_refusals(gpu))

    def executable(self, device: int) -> Executable:
        return build(self.request, None if device == HOST else get_device(device), self.options, self.paths)
