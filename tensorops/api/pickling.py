"""Pickles of plans: a saved plan's JSON and the constants' bytes, which need no GPU or framework to be read."""

import copyreg
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..arrays import DEVICE_ARRAY, HOST, NUMPY, ArrayAdapter, ArrayInfo, read_one, to_host
from ..builder import plan_files, saved
from ..cuda.device import device_count
from . import blocks
from .constants import PlanWithConstants
from .grouped_plans import GroupedPlan, with_saved_groups
from .loading import restored
from .plans import Plan

_SOURCE = "the pickled plan"
_MODULES = {"PyTorch": "torch", "CuPy": "cupy", "JAX": "jax.numpy"}


def reduced(plan: Plan) -> tuple[Any, ...]:
    document = plan._to_json()
    plan = plan._plain if isinstance(plan, GroupedPlan) else plan
    if not isinstance(plan, PlanWithConstants):
        return unpickle_plan, (document,)
    folded = {
        "plan": saved.to_json(plan._saved_rest()),
        "values": [to_host(array).tobytes() for array in plan._held],
        "module": _MODULES.get(plan._adapter.name),
        "gpu": None if plan._home == HOST else plan._home,
    }
    return unpickle_plan, (document, folded)


for _kind in (Plan, PlanWithConstants, GroupedPlan):
    copyreg.pickle(_kind, reduced)


def unpickle_plan(document: str, folded: dict[str, Any] | None = None) -> Plan:
    """Stored pickles name this function, so its module, its name and its arguments must stay."""
    if (read := plan_files.from_json(document, _SOURCE))["kind"] == "blocks":
        return blocks.module("plans").of_document(read, _SOURCE)
    if read["kind"] == "indexed":
        from .indexed import plans

        return plans.restored(read, _SOURCE)
    whole = _saved(document)
    if folded is None:
        return with_saved_groups(restored(whole, _SOURCE, None, (), ()), whole)
    rest = _saved(folded["plan"])
    home = HOST if folded["gpu"] is None or folded["gpu"] >= device_count() else folded["gpu"]
    adapter = _adapter(folded["module"], home)
    tensors = [rest.definition.specification.inputs[position] for position in rest.constants]
    arrays = [np.frombuffer(values, t.dtype).reshape(t.extents) for values, t in zip(folded["values"], tensors)]
    places = [ArrayInfo(adapter, tensor._layout(), home) for tensor in tensors]
    plan = restored(rest, _SOURCE, None, arrays, places, are_folded=True)
    assert isinstance(plan, PlanWithConstants)
    plan._stand_for(whole)
    return with_saved_groups(plan, whole)


def _saved(text: str) -> saved.Saved:
    return saved.of_document(plan_files.from_json(text, _SOURCE), _SOURCE)


def _adapter(module: str | None, home: int) -> ArrayAdapter:
    """The constants' kind decides the result's, so it is kept wherever it can be had."""
    if module is None or not find_spec(module.partition(".")[0]) or (module == "cupy" and home == HOST):
        return NUMPY if home == HOST else DEVICE_ARRAY
    example = import_module(module).zeros(1, **{"device": "cpu"} if module == "torch" else {})
    return read_one(example)[2].adapter
