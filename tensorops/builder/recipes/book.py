"""The recipes of one set of subscripts and options, by structure."""

from collections.abc import Sequence
from typing import Any

from ... import caches
from ...arrays import DEVICE_ARRAY, HOST, ArrayInfo
from ...core import dtypes
from ...core.notation import Subscripts
from ...core.options import Options
from ...core.problem import Scaling
from ...cuda.device import get_device
from ...engines.kernels.common.printing import C_TYPES
from ..placement import leading_adapter, required_device
from .on_cpu import CpuRecipe
from .on_gpu import GpuRecipe
from .recipe import Recipe
from .structure import StrideOrder, Structure, stride_order_of
from .toolbox import toolbox_for

_MOST_STRUCTURES = 256


class RecipeBook:
    def __init__(self, subscripts: Subscripts, options: Options) -> None:
        self._subscripts, self._options = subscripts, options
        self._recipes: caches.Bounded[Any, Recipe | None] = caches.Bounded(_MOST_STRUCTURES)

    def find(self, arrays: Sequence[ArrayInfo], has_out: bool, scaling: Scaling) -> Recipe | None:
        """None for a call that only the planner can take."""
        stride_orders = tuple(map(stride_order_of, arrays))
        key = (
            stride_orders,
            tuple([(array.adapter, array.device, array.writable) for array in arrays]),
            has_out,
            scaling,
        )
        recipe: Any = self._recipes.get(key, False)
        if recipe is False:
            known = [stride_order for stride_order in stride_orders if stride_order]
            is_read = len(known) == len(stride_orders)
            return self._recipes.keep(key, self._write(arrays, known, has_out, scaling) if is_read else None)
        return recipe

    def _write(
        self, arrays: Sequence[ArrayInfo], stride_orders: Sequence[StrideOrder], has_out: bool, scaling: Scaling
    ) -> Recipe | None:
        options, devices = self._options, {array.device for array in arrays}
        if len(devices) != 1 or scaling == Scaling.DEVICE:
            return None
        (device,) = devices
        structure = Structure(self._subscripts, options, [array.layout for array in arrays], has_out)
        if required_device(options, device) not in (device, None):
            return None
        if has_out:
            out, is_wider = stride_orders[-1], structure.result_type != structure.dtype
            is_written = arrays[-1].writable and out.is_orderly and not out.conj and out.rank == len(structure.output)
            if not is_written or (is_wider and structure.result_type != dtypes.arithmetic(structure.dtype)):
                return None
        lead = leading_adapter(arrays, device)
        order = "C" if lead.c_order_only else options.order
        if device == HOST:
            return CpuRecipe(structure, stride_orders, options, scaling, order)
        if not all(
            dtype in C_TYPES for dtype in (structure.dtype, *(stride_order.dtype for stride_order in stride_orders))
        ):
            return None
        framework = lead if all(array.adapter is lead for array in arrays) else DEVICE_ARRAY
        return GpuRecipe(structure, stride_orders, options, scaling, order, toolbox_for(get_device(device), framework))
