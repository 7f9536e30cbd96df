"""The entries of a saved function: values, slots and statements as JSON, and back again with checks."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...builder import plan_files
from ...builder.plan_files import Document, Source, field
from ...core import dtypes
from ...core.errors import PlanFileError
from ...core.functions.graph import ELEMENTWISE, LEAVES, Graph, Statement, View
from ...core.functions.windows import Window
from ...core.layout import Layout
from ...core.options import check_choice
from ..blocks.plans import _read, _written
from . import structure
from .numbers import OPERATORS, NumberStep
from .own_plans import OwnContraction
from .structure import Described, Slot

_WINDOW, _VIEW = [[int], [int], int], [int, [int], [int], int]
_PLAIN = type(None), bool, int, str


def number_entry(number: Any) -> Any:
    """JSON has no complex numbers, infinities or NaN, so floats are text."""
    if isinstance(number, complex):
        return [repr(number.real), repr(number.imag)]
    return repr(number) if isinstance(number, float) else number


def _number(entry: Any) -> Any:
    return entry if isinstance(entry, int) else float(entry) if isinstance(entry, str) else complex(*map(float, entry))


def _value_entry(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) in (float, complex):
        return {"number": number_entry(value)}
    if type(value) is tuple:
        return list(map(_value_entry, value))
    text = structure.description(value)
    if " at 0x" in text or "<lambda>" in text:
        raise PlanFileError(
            f"the plan cannot be stored, since {text:.80} has no name by which to know it again; "
            "bind that argument with functools.partial"
        )
    return {"described": text}


def _value(entry: Any) -> Any:
    if isinstance(entry, dict):
        return _number(entry["number"]) if "number" in entry else Described(field(entry, "described", str))
    return tuple(map(_value, entry)) if isinstance(entry, list) else entry


def slot_entry(slot: Slot) -> list[Any]:
    if slot.kind in ("array", "number", "fixed"):
        return [slot.kind, _value_entry(slot.detail)]
    if slot.kind == "blocks":
        return [slot.kind, _written(slot.detail), list(slot.keys), list(map(slot_entry, slot.children))]
    if not all(type(_value(_value_entry(key))) is type(key) for key in slot.keys):
        raise PlanFileError(
            f"the plan cannot be stored, since the keys {slot.keys!r:.80} are not all strings, numbers or tuples"
        )
    children = list(map(slot_entry, slot.children))
    return [slot.kind, structure.description(slot.detail), _value_entry(slot.keys), children]


def _class(name: str, kind: str, source: Source) -> type:
    """Only a container's class, and only from a module that the program has imported."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, "__dict__", {}).get(attribute)
    if not isinstance(found, type) or structure.kind_of_class(found) != kind:
        raise LookupError(f"{source} gives its results in a {name:.80}; import that class before the plan is loaded")
    return found


def slot_of(entry: Any, counts: dict[str, int], source: Source | None) -> Slot:
    """The classes of containers are looked for if there is a `source`."""
    kind, detail, *rest = entry
    if kind == "fixed":
        return Slot(kind, _value(detail))
    if kind in counts:
        return Slot(kind, range(counts[kind]).index(operator.index(detail)))
    check_choice("a slot", kind, (*structure.CONTAINERS, "ordered"))
    keys, children = _value(rest[0]), tuple(slot_of(child, counts, source) for child in rest[1])
    require(len(set(keys)) == len(children), "a container's keys")
    if kind == "blocks":
        return Slot(kind, _read(detail, "uint8")[0], keys, children)
    return Slot(kind, _class(detail, kind, source) if source else Described(detail), keys, children)


def detail_entry(statement: Statement) -> Any:
    if statement.op == "number":
        return number_entry(statement.detail)
    if statement.op == "sum":
        return list(map(number_entry, statement.detail))
    if statement.op == "own plan":
        own = statement.detail
        return [own.subscripts, [form and _written(form) for form in own.structures], own.conj, own.sizes]
    return statement.detail


def require(condition: Any, what: str) -> None:
    if not condition:
        raise PlanFileError(f"{what} cannot be right")


def _window(entry: Any, size: int) -> Window:
    require(plan_files.matches(entry, _WINDOW) and len(entry[0]) == len(entry[1]) <= 1000, "a window")
    window = Window.of(*entry)
    is_within = not window.size or (window.reach[0] >= 0 and window.reach[1] <= size)
    require(min(window.shape, default=0) >= 0 and window.size < 2**52 and is_within, "a window")
    return window


def view_of(entry: Any, statements: Sequence[Statement]) -> View:
    require(plan_files.matches(entry, _VIEW) and 0 <= entry[0] < len(statements), "a view")
    return View(statements[entry[0]], _window(entry[1:], statements[entry[0]].size))


def _fits_type(op: str, dtype: str, views: Sequence[View]) -> bool:
    (given,), kind = {view.dtype for view in views}, dtypes.KIND[dtype]
    if op in ("real", "imag", "complex") or (op == "abs" and dtypes.is_complex(given)):
        real, whole = (given, dtype) if op == "complex" else (dtype, given)
        return (real, whole) in (("float32", "complex64"), ("float64", "complex128"))
    if op in ("cast", "copy", "patch", "product"):
        return op == "cast" or given == dtype
    kinds = {"sum": "biufc", "abs": "biuf", "conj": "c"}.get(op, "fc")
    return given == dtype and dtype not in dtypes.HALVES and kind in kinds


def statement_of(
    entry: Any, graph: Graph, earlier: Sequence[Statement], layouts: Sequence[Layout], recording: Document
) -> Statement:
    op, dtype, shape, views, detail, graph.where = entry
    check_choice("an operation", op, (*LEAVES, *ELEMENTWISE, "sum", "product", "copy", "patch", "own plan"))
    check_choice("dtype", dtype, tuple(name for name in dtypes.ITEMSIZE if dtypes.part_size(name) <= 8))
    require(plan_files.matches([shape, graph.where], [[int], str]), "a statement")
    shape, views = tuple(shape), [view_of(view, earlier) for view in views]
    if op in ("input", "constant"):
        positions = range(len(recording["inputs"])) if op == "input" else range(len(recording["inputs"]), len(layouts))
        is_right = detail in positions and (layouts[detail].shape, layouts[detail].dtype) == (shape, dtype)
    elif op in LEAVES:
        detail = _number(detail) if op == "number" else detail
        np.array(detail, dtypes.to_numpy(dtype))
        is_right = not shape and (op == "number" or (dtype == "float64" and detail in range(len(recording["scalars"]))))
    elif op == "own plan":  # Its plan checks it, and a run checks the result that it is given.
        structures: Any = tuple(form and _read(form, dtype)[0] for form in detail[1])
        detail = OwnContraction(_value(detail[0]), structures, _value(detail[2]), _value(detail[3]))
        require(plan_files.matches(entry[4][3], [[str, int]]), "an index")
        require(len(views) == len(structures) + len(detail.sizes), "an index")
        return graph.statement(op, shape, dtype, views, detail).source
    elif op == "patch":
        detail = tuple(_window(own, math.prod(shape)) for own in detail)
        is_right = bool(detail) and [view.shape for view in views] == [shape, *(window.shape for window in detail)]
        is_right = is_right and all(0 < window.footprint == window.size for window in detail)
    else:
        detail = tuple(map(_number, detail)) if op == "sum" else None
        np.array(detail or (), dtypes.to_numpy(dtype) if dtypes.KIND[dtype] in "fc" else "int8")
        count = len(detail) if detail else ELEMENTWISE.get(op, len(views) if op == "product" else 1)
        (extents,) = {view.shape for view in views}
        kept = extents[: len(shape)] if op == "product" else extents
        is_right = len(views) == count and 0 not in extents and kept == shape
    require(is_right and (not views if op in LEAVES else _fits_type(op, dtype, views)), f"statement {len(earlier)}")
    return graph.statement(op, shape, dtype, views, detail).source


def number_step_of(entry: Any, position: int, argument_count: int) -> NumberStep:
    op, detail, is_complex = entry
    check_choice("a number step", op, ("argument", "literal", *OPERATORS))
    if op == "literal":
        return NumberStep(op, _number(detail), is_complex)
    is_known = detail in range(argument_count) if op == "argument" else all(n in range(position) for n in detail)
    require(is_known, "a number step")
    return NumberStep(op, detail if op == "argument" else tuple(detail), is_complex)
