"""Arrays on which a function's operations mean something else than on plain ones."""

import sys

import numpy as np

from ... import caches
from ...core.errors import ArrayError


@caches.bounded(256)
def has_own_arithmetic(cls: type) -> bool:
    """A matrix multiplies as one, a table aligns its labels, and a masked array hides what it cannot compute."""
    torch, cupy = map(sys.modules.get, ("torch", "cupy"))
    if torch and issubclass(cls, torch.Tensor):
        own_classes = (own for own in cls.__mro__ if own not in torch.nn.Parameter.__mro__)
        return any({"__torch_function__", "__torch_dispatch__"} & vars(own).keys() for own in own_classes)
    if issubclass(cls, np.generic) or (cupy and cls is cupy.ndarray):
        return False
    if issubclass(cls, np.ndarray):
        return any(getattr(cls, name) is not getattr(np.ndarray, name) for name in ("__array_ufunc__", "__mul__"))
    return hasattr(cls, "__array_ufunc__") or hasattr(cls, "__array_priority__")


def check_plain(array: object) -> None:
    if has_own_arithmetic(type(array)):
        raise ArrayError(
            f"a {type(array).__name__} has arithmetic of its own, which cannot be planned; pass its plain values"
        )
