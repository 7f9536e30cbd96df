"""Calls whose structure is known and whose extents are new. Their recipe becomes formulas that C works out."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import native
from ..arrays import ArrayInfo
from ..builder.recipes.recipe import Prepared, Recipe
from ..builder.recipes.structure import stride_order_of
from ..builder.recipes.toolbox import is_compiling
from ..core.formulas import Worksheet
from ..program.steps import Task
from ..runtime.linking import Executable
from .cache import bindings
from .compiled import SHARED, Arguments, Published, key_of
from .scripts import launch_entry

# The entries of one key differ in their guards, such as in how a kernel's boxes fit the extents.
_MOST_ENTRIES = 64
# After so many calls that formulas could not serve, a key gets no more attempts.
_MOST_FAILURES = 4
# One set of extents gets a binding of its own once a plan might have saved this much on its calls.
_FREQUENT_SECONDS, _MOST_REPEATS = 5e-3, 10**5


class LikeCalls(Published):
    """The entries for all calls of one structure with like extents."""

    failures = 0
    latest: Executable | None = None

    def describe(self) -> Sequence[Task]:
        return self.latest.describe() if self.latest else ()


def in_formulas(recipe: Recipe, arrays: Sequence[ArrayInfo], sheet: Worksheet) -> Prepared | None:
    """The sheet's inputs are each array's extents and then its strides."""
    formulas: Iterator[Any] = iter(sheet.inputs)
    layouts = []
    for array, stride_order in zip(arrays, recipe.stride_orders):
        shape, strides = (tuple([next(formulas) for _ in range(stride_order.rank)]) for _ in range(2))
        layouts.append(array.layout._replace(shape=shape, byte_strides=strides))
        # Run `stride_order_of` on the formulas, so that its comparisons become guards that reject other stride orders.
        if stride_order_of(array._replace(layout=layouts[-1])) != stride_order:
            return None
    return recipe.bind(layouts)


def take_up(call: Arguments, arrays: Sequence[ArrayInfo], find_recipe: Callable[[], Recipe | None]) -> bool:
    """Tell whether the compiled path has a new entry for this call. The first of all like calls gets none."""
    if (key := key_of(call, is_exact=False)) is None or is_compiling():
        return False
    like: LikeCalls = bindings.keep(key, LikeCalls)
    like.python_calls += 1
    if like.python_calls == 1 or len(like.entries) >= _MOST_ENTRIES or like.failures >= _MOST_FAILURES:
        return False
    if (numbers := native.call_path.numbers(*call, None)) is None or native.call_path.has_entry(*call, SHARED):
        return False
    if (recipe := find_recipe()) is None:
        return False
    sheet = Worksheet(memoryview(numbers).cast("q").tolist())
    prepared = in_formulas(recipe, arrays, sheet)
    if prepared and prepared.awaits_kernels:
        return False
    if prepared is None or (entry := _entry(call, arrays[0], recipe, prepared, sheet)) is None:
        like.failures += 1
        return False
    like.entries, like.latest = (*like.entries, entry), prepared.executable
    like.put_in(SHARED, key)
    return True


def _entry(call: Arguments, first: ArrayInfo, recipe: Recipe, prepared: Prepared, sheet: Worksheet) -> Any:
    repeats = min(_MOST_REPEATS, math.ceil(_FREQUENT_SECONDS / prepared.spare_seconds))
    has_out, scalar_type = call.out is not None, recipe.scalar_type if recipe.scaling else None
    place = first.adapter, first.device
    return launch_entry(prepared.executable, *place, len(call.operands), has_out, scalar_type, sheet, repeats)
