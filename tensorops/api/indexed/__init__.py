"""Contractions with indexed axes. Only `index.py` is imported with tensorops; the rest when a call needs it."""

from typing import Any


def has_indices(subscripts: Any, indices: Any) -> bool:
    """Whether the call is one for this folder, if only so that its error can name the index."""
    is_none = indices is None or (type(indices) is dict and not indices)
    return not is_none or (isinstance(subscripts, str) and "[" in subscripts)
