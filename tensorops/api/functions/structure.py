"""Arguments and results: arrays and numbers, inside tuples, lists, dicts, dataclasses and namespaces."""

import argparse
import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.descriptor import TensorDescriptor
from ...core.errors import ArgumentError
from ..blocks.tensor import BlockTensor, tensor_of

CONTAINERS = "sequence", "mapping", "namespace", "blocks"
_DEEPEST = 64


class Slot(NamedTuple):
    """An "array" or a "number" has its position among those of its kind for `detail`, and a "fixed" one its value.

    A container has its class, but a BlockTensor its structure.
    An "ordered" one is a mapping through which the function has iterated.
    """

    kind: str
    detail: Any
    keys: tuple[Any, ...] = ()
    children: tuple["Slot", ...] = ()


class Described(NamedTuple):
    """What a saved plan knows of a fixed value or a class."""

    text: str


def description(value: Any) -> str:
    if isinstance(value, Described):
        return value.text
    if isinstance(value, types.ModuleType):
        return value.__name__
    is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    return f"{value.__module__}:{value.__qualname__}" if is_named else repr(value)


class WatchedDict(dict[Any, Any]):
    """It notes whether the order of its keys may matter to the function."""

    was_iterated = False


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(self: WatchedDict) -> Any:
        self.was_iterated = True
        return method(self)

    return noted


for _name in ("__iter__", "__reversed__", "keys", "values", "items", "copy"):
    setattr(WatchedDict, _name, _noting(getattr(dict, _name)))


def kind_of_class(cls: type) -> str | None:
    if cls in (TensorDescriptor, BlockTensor):
        return "blocks" if cls is BlockTensor else None
    if cls in (tuple, list) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return "sequence"
    if dataclasses.is_dataclass(cls) or issubclass(cls, types.SimpleNamespace | argparse.Namespace):
        return "namespace"
    return "mapping" if issubclass(cls, MutableMapping) else None


def entries_of(value: Any, kind: str) -> Mapping[Any, Any]:
    if kind == "sequence":
        return dict(enumerate(value))
    if kind == "blocks":
        return {"data": value.data}
    if kind != "namespace":
        return dict(dict.items(value)) if isinstance(value, WatchedDict) else value
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {field.name: getattr(value, field.name) for field in fields} | getattr(value, "__dict__", {})


def _can_be_made_empty(cls: type) -> bool:
    try:
        return not cls()
    except TypeError:
        return False


def slot_of(value: Any, leaf: Callable[[Any], Slot], depth: int = 0) -> Slot:
    """`leaf` gives the slot of whatever is no container."""
    cls = dict if type(value) is WatchedDict else type(value)
    kind = kind_of_class(cls)
    if kind is None or (kind == "mapping" and not _can_be_made_empty(cls)):
        return leaf(value)
    if depth > _DEEPEST:
        raise ArgumentError(f"a {cls.__name__} holds itself, or containers are nested past the limit of {_DEEPEST}")
    entries = entries_of(value, kind)
    return Slot(
        kind,
        value._structure if kind == "blocks" else cls,
        tuple(entries),
        tuple(slot_of(own, leaf, depth + 1) for own in entries.values()),
    )


def built(slot: Slot, leaves: Mapping[str, Sequence[Any]], is_watched: bool = False) -> Any:
    """`leaves` has the arrays and the numbers."""
    kind, detail, keys, children = slot
    if kind in leaves:
        return leaves[kind][detail]
    if kind == "fixed":
        return detail
    values = [built(child, leaves, is_watched) for child in children]
    if kind == "sequence":
        return detail(values) if detail in (tuple, list) else tuple.__new__(detail, values)
    if kind == "blocks":
        return tensor_of(detail, values[0])
    if kind == "namespace":
        made = detail.__new__(detail)
        for key, value in zip(keys, values):
            object.__setattr__(made, key, value)
        return made
    made = WatchedDict() if is_watched and detail is dict else detail()
    made.update(zip(keys, values))
    return made


def with_orders(slot: Slot, used: Any) -> Slot:
    """Mark the mappings whose order may matter, given the containers that the function has had."""
    if slot.kind not in CONTAINERS:
        return slot
    entries = entries_of(used, slot.kind)
    children = tuple(with_orders(child, entries[key]) for key, child in zip(slot.keys, slot.children))
    is_ordered = slot.kind == "mapping" and isinstance(used, dict) and getattr(used, "was_iterated", True)
    return slot._replace(kind="ordered" if is_ordered else slot.kind, children=children)


def fixed(value: Any) -> Slot:
    return Slot("fixed", copy.copy(value) if isinstance(value, set | bytearray) else value)


def _is_same(planned: Any, given: Any) -> bool:
    if isinstance(planned, Described):
        return planned.text == description(given)
    is_equal = planned is given or (type(planned) is type(given) and planned == given)
    return isinstance(is_equal, bool | np.bool) and bool(is_equal)


def collect(slot: Slot, value: Any, leaves: Mapping[str, list[Any]], name: str) -> None:
    """Put a call's arrays and numbers at their positions in `leaves`."""
    kind, detail, keys, children = slot
    if kind in leaves:
        leaves[kind][detail] = value
    elif kind == "fixed":
        if not _is_same(detail, value):
            raise ArgumentError(
                f"{name} is {value!r:.60}, but the plan was made for {description(detail):.60}; plan again"
            )
    else:
        expected = "mapping" if kind == "ordered" else kind
        is_alike = type(value) is detail or kind_of_class(type(value)) == expected
        entries = entries_of(value, expected) if is_alike else {}
        if not is_alike or (tuple(entries) != keys and (kind == "ordered" or set(entries) != set(keys))):
            wanted = f"{len(keys)} item(s)" if kind == "sequence" else f"{', '.join(map(repr, keys)):.200}"
            given = f"{len(entries)}" if kind == "sequence" else f"{', '.join(map(repr, entries)):.200}"
            found = f"has {given or 'nothing'}" if is_alike else f"is a {type(value).__name__}"
            raise ArgumentError(
                f"{name} must be a {expected} with {wanted}{' in this order' * (kind == 'ordered')}, but {found}"
            )
        if kind == "blocks" and value._structure != detail:
            raise ArgumentError(f"{name} has other sections, blocks or offsets than the plan was made for")
        for key, child in zip(keys, children):
            if child.kind in leaves:  # The common case, which needs no name.
                leaves[child.kind][child.detail] = entries[key]
            else:
                collect(child, entries[key], leaves, _inner_name(name, kind, key))


def _inner_name(name: str, kind: str, key: Any) -> str:
    return f"{name}.{key}" if kind in ("namespace", "blocks") else f"{name}[{key!r}]"


def named_leaves(slot: Slot, name: str) -> Iterator[tuple[str, Slot]]:
    if not slot.children:
        yield name, slot
    for key, child in zip(slot.keys, slot.children):
        yield from named_leaves(child, _inner_name(name, slot.kind, key))
