"""The first calls of an expression on large PyTorch tensors on a GPU. PyTorch takes them, since it needs no set-up.

A recipe takes milliseconds of the host, and the GPU would stand idle meanwhile. So PyTorch keeps a burst of calls until
it has queued work that lasts as long. An expression that is used once then pays for no recipe.
"""

import math
import string
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import caches
from ...arrays import HOST, ArrayInfo
from ...arrays.torch_adapter import TorchAdapter, misleads_bmm
from ...arrays.torch_private import internals, is_watched
from ...builder.recipes.on_gpu import GpuRecipe
from ...builder.recipes.recipe import Recipe
from ...core import dtypes
from ...core.target import Target
from ...core.units import round_up
from ...cuda import cublas, streams
from ...cuda.device import get_device
from ...planner.paths.quick import FEW_OPERANDS, likeness, quick_tree
from ...planner.paths.step_tree import StepTree
from .. import notes

REASON = "it is one of an expression's first calls"
# A recipe's first two calls, with the kernels that cuBLAS loads for them.
_SET_UP_SECONDS = 6e-3
# Shorter calls wait for the host, so they build up no queue. Longer ones repay the set-up at once.
_LEAST_SECONDS, _MOST_SECONDS = 1e-4, 2e-3
# No call is that long if the product of its operands' sizes is below this.
_FEWEST_TERMS = 2**22
# PyTorch copies most tensors on their way into or out of a product, and its copies are slow.
_PASSES_OVER_MEMORY = 5
# cuBLAS works on whole tiles, with so many rows, columns and terms.
CUBLAS_TILE = 64, 64, 16
# With fewer tiles than this for each processor, cuBLAS may cut a sum into parts, unless it is this short.
_TILES_FOR_WHOLE_SUMS, _SHORT_SUM = 4, 128
# PyTorch has a switch that adds float16 up in its own type, and it holds intermediates so.
_TYPES = ("bfloat16", "float32", "float64", "complex64", "complex128")
_MOST_BURSTS = 256


class Einsum(NamedTuple):
    """A call in PyTorch's terms, on operands without their axes of extent 1."""

    equation: str
    path: list[int]
    seconds: float  # a rough estimate

    def run(self, operands: Sequence[Any], shape: Sequence[int]) -> Any:
        torch, private = sys.modules["torch"], internals()
        with private.without_function_modes():
            einsum = private.decomposed(torch.ops.aten.einsum.default)  # The patch would bring the call back to us.
            result = einsum(self.equation, [operand.squeeze() for operand in operands], path=self.path)
            # PyTorch restricts what may be done to a view, and a detached tensor counts as none.
            return result.contiguous().view(shape).detach()


def _step_seconds(tree: StepTree, step: int, dtype: str, target: Target) -> float:
    """Infinite for a step that PyTorch might round more often than we do."""
    if len(values := tree.steps[step]) == 1:
        return math.inf
    a, b, kept = (set(tree.terms[value]) for value in (*values, step))
    nbytes = _PASSES_OVER_MEMORY * sum(map(tree.size, (*values, step))) * dtypes.ITEMSIZE[dtype]
    seconds = nbytes / target.bytes_per_second
    if not (summed := (a | b) - kept):
        return seconds
    rows, columns, terms = map(round_up, map(tree.volume, (a - b, b - a, summed)), CUBLAS_TILE)
    batch, tile = tree.volume(a & b & kept), CUBLAS_TILE[0] * CUBLAS_TILE[1]
    tiles = batch * rows * columns // tile
    # PyTorch lets cuBLAS round such parts to bfloat16.
    if dtype == "bfloat16" and terms > _SHORT_SUM and tiles < _TILES_FOR_WHOLE_SUMS * target.processors:
        return math.inf
    # A batch of long sums may leave most processors idle.
    busy_tiles = max(tiles, target.processors) if batch > 1 else tiles
    return seconds + target.floor_seconds(0, 2 * busy_tiles * tile * terms, dtype)


def einsum_for(recipe: GpuRecipe, extents: Sequence[int]) -> Einsum | None:
    """None unless PyTorch gives what the recipe would, in a time that suits a queue."""
    structure, dtype = recipe.structure, recipe.structure.dtype
    is_plain = recipe.may_stand_in and recipe.order == "C" and not recipe.options.conj
    is_of_one_type = dtype in _TYPES and all(own.dtype == dtype for own in recipe.stride_orders)
    if not (is_plain and is_of_one_type and 2 <= len(structure.terms) <= FEW_OPERANDS):
        return None
    terms, output = list(map(structure.modes, structure.terms)), structure.modes(structure.output)
    tree = quick_tree(terms, output, extents, recipe.options.optimize)
    seconds = sum(_step_seconds(tree, step, dtype, recipe.toolbox.target) for step in tree.steps)
    if not _LEAST_SECONDS <= seconds <= _MOST_SECONDS:
        return None
    *inputs, kept = (
        "".join([string.ascii_letters[mode] for mode in term if mode != structure.one])
        for term in (*structure.terms, output)
    )
    return Einsum(",".join(inputs) + "->" + kept, [position for step in tree.path for position in step], seconds)


@dataclass(eq=False)
class _Burst:
    """The calls of one structure with like extents, each soon after the last."""

    einsum: Einsum | None  # None once the burst is over
    queued_seconds: float = 0.0
    deadline: float = math.inf

    def next_call(self) -> Einsum | None:
        now = time.monotonic()
        # After a pause the queue has run dry, and the program is likely to come by again.
        if self.einsum and now < self.deadline and self.queued_seconds < _SET_UP_SECONDS:
            self.queued_seconds += self.einsum.seconds
            self.deadline = now + self.queued_seconds + _SET_UP_SECONDS
        else:
            self.einsum = None
        return self.einsum


class PytorchCalls:
    """One dispatcher's."""

    def __init__(self) -> None:
        self._bursts: caches.Bounded[Any, _Burst] = caches.Bounded(_MOST_BURSTS)

    def run(
        self, operands: Sequence[Any], arrays: Sequence[ArrayInfo], find_recipe: Callable[[], Recipe | None]
    ) -> Any:
        """None leaves the call to our own roads."""
        if not _are_large_plain_tensors(operands, arrays) or any(map(misleads_bmm, operands)):
            return None
        if not isinstance(recipe := find_recipe(), GpuRecipe):
            return None
        if (extents := recipe.structure.extents([array.layout for array in arrays])) is None:
            return None
        key = recipe, likeness(extents, False)
        burst = self._bursts.get(key) or self._bursts.keep(key, _Burst(einsum_for(recipe, extents)))
        if not (einsum := burst.next_call()) or not _may_hand_over(recipe, arrays[0]):
            return None
        try:
            result = einsum.run(operands, [extents[mode] for mode in recipe.structure.output])
        except sys.modules["torch"].cuda.OutOfMemoryError:
            burst.einsum = None
            return None
        # The next call may be captured in a graph, where no handle can be made.
        with (device := get_device(arrays[0].device)).current():
            cublas.library().thread_handle(device)
        notes.handed_back("torch", REASON)
        return result


def _are_large_plain_tensors(operands: Sequence[Any], arrays: Sequence[ArrayInfo]) -> bool:
    if not isinstance(arrays[0].adapter, TorchAdapter) or arrays[0].device == HOST:
        return False
    torch = sys.modules["torch"]
    is_plain = all(type(operand) in (torch.Tensor, torch.nn.Parameter) for operand in operands)
    return is_plain and math.prod([math.prod(array.layout.shape) for array in arrays]) >= _FEWEST_TERMS


def _may_hand_over(recipe: GpuRecipe, first: ArrayInfo) -> bool:
    """A graph would replay PyTorch's kernels for good, and its settings may round what we must not."""
    is_single = dtypes.part_size(recipe.structure.dtype) == 4
    is_rounded = is_single and internals().allows_tf32() and recipe.options.precision == "full"
    with get_device(first.device).current():
        is_capturing = streams.is_capturing(first.adapter.current_stream(first.device))
    return not (is_rounded or is_capturing or is_watched()) and recipe.toolbox.has("cublas")
