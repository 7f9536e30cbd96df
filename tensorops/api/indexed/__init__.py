"""Contractions with indexed axes. Only `index.py` is imported with tensorops; the rest when a call needs it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from ...arrays.torch_private import is_dynamo_reading


def has_indices(subscripts: Any, indices: Any) -> bool:
    """Whether the call is one for this folder, if only so that its error can name the index."""
    is_none = indices is None or (type(indices) is dict and not indices)
    return not is_none or (isinstance(subscripts, str) and "[" in subscripts)


def contract(*arguments: Any) -> Any:
    """Takes the arguments of `contraction.contract_indexed`."""
    if is_dynamo_reading():
        from . import for_dynamo

        return for_dynamo.contract(*arguments)
    return _eager_contract()(*arguments)


@cache
def _eager_contract() -> Callable[..., Any]:
    from .contraction import contract_indexed

    return contract_indexed
