"""Objects whose calls begin in C. Python's own entry into a function would take a fifth of a tiny call's time.

Their classes still have a __call__ in Python. It takes what the compiled path does not, and torch.compile reads it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .. import native
from .compiled import Table

_Class = TypeVar("_Class", bound=type)

if TYPE_CHECKING:
    Front = object
else:
    Front = native.call_path.Front if native.call_path else object


class Settings(NamedTuple):
    """What native/front.c reads in an instance's `_front`. Every front takes out, alpha and beta."""

    tag: Any  # the call key; with subscripts, that is the pair of them and the tag, or they alone if the tag is None
    takes_subscripts: bool
    table: Table
    neutral_options: Mapping[str, tuple[Any, ...]]  # the other keywords, with the very objects that change nothing


def begins_in_c(kind: _Class) -> _Class:
    """Decorates a subclass of Front. The calls of that class's own subclasses begin in Python."""
    if native.call_path is not None:
        method = vars(kind)["__call__"]
        delattr(kind, "__call__")
        native.call_path.set_call_behind(kind, method)
    return kind
