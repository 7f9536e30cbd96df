"""Calls whose structure is known and whose extents are new. Their recipe becomes formulas that C works out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from .. import native
from ..arrays import ArrayInfo
from ..builder.recipes.recipe import Bound, Recipe
from ..builder.recipes.structure import look_of
from ..builder.recipes.toolbox import is_compiling
from ..core.formulas import Worksheet
from .cache import bindings
from .compiled import SHARED, Published, key_of
from .scripts import launch_entry

# For one key. They differ in their guards, such as in how a kernel's boxes fit the extents.
_MOST_ENTRIES = 24
# One set of extents gets a binding of its own once a plan might have saved this much on its calls.
_FREQUENT_SECONDS, _MOST_REPEATS = 5e-3, 10**5


def in_formulas(recipe: Recipe, arrays: Sequence[ArrayInfo], sheet: Worksheet) -> Bound | None:
    """The sheet's inputs are each array's extents and then its strides."""
    formulas: Iterator[Any] = iter(sheet.inputs)
    layouts = []
    for array, look in zip(arrays, recipe.looks):
        shape, strides = (tuple([next(formulas) for _ in range(look.rank)]) for _ in range(2))
        layouts.append(array.layout._replace(shape=shape, byte_strides=strides))
        # This leaves the guards that keep other structures out.
        if look_of(array._replace(layout=layouts[-1])) != look:
            return None
    bound = recipe.bind(layouts)
    return bound if sheet.fits_words else None


def take_up(front: Any, operands: Sequence[Any], arrays: Sequence[ArrayInfo], recipe: Recipe) -> bool:
    """Whether the compiled path has a new entry for this call. The first of all like calls gets none."""
    key = key_of(front, operands, None, is_exact=False)
    if key is None or is_compiling() or (numbers := native.call_path.numbers(tuple(operands))) is None:
        return False
    published = bindings.keep(key, Published)
    published.python_calls += 1
    if (
        published.python_calls == 1
        or len(published.entries) >= _MOST_ENTRIES
        or native.call_path.has_entry(front, tuple(operands), None, True, SHARED)
    ):
        return False
    sheet = Worksheet(memoryview(numbers).cast("q").tolist())
    bound = in_formulas(recipe, arrays, sheet)
    if bound is None or bound.awaits_kernels:
        return False
    repeats = min(_MOST_REPEATS, math.ceil(_FREQUENT_SECONDS / bound.spare_seconds))
    published.entries += (
        launch_entry(bound.executable, arrays[0].adapter, arrays[0].device, len(arrays), None, sheet, repeats),
    )
    published.put_in(SHARED, key)
    return True
