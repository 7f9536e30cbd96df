"""verify, for a function: its plan against its own run."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...arrays import to_host
from ...core import dtypes
from ...core.functions.graph import in_order
from ..contraction import plan
from ..verification import _ROUNDING, Verification, _limits, _log_norm
from . import structure
from .recording import is_array
from .structure import Slot


def _leaves(value: Any) -> tuple[Slot, list[Any]]:
    found: list[Any] = []

    def leaf(own: Any) -> Slot:
        if not is_array(own) and not isinstance(own, float | complex | np.generic):
            return structure.fixed(own)
        found.append(own)
        return Slot("array", len(found) - 1)

    return structure.slot_of(value, leaf), found


def _copied(value: Any, written: Sequence[Any]) -> Any:
    """With a copy in the place of each of these arrays."""
    slot, leaves = _leaves(value)
    copies = {id(own): own.clone() if hasattr(own, "clone") else own.copy(order="K") for own in written}
    return structure.built(slot, {"array": [copies.get(id(own), own) for own in leaves]})


def _error(got: np.ndarray, want: np.ndarray) -> float:
    """Where a value is not finite, the order of a sum decides between infinity and NaN."""
    if got.shape != want.shape or dtypes.KIND[want.dtype.name] in "biu":
        return float(np.mean(got != want)) if got.shape == want.shape and got.size else float(got.shape != want.shape)
    got, want = (own.astype(dtypes.promote([own.dtype.name, "float64"])) for own in (got, want))
    counted = np.isfinite(want)
    if (np.isfinite(got) != counted).any():
        return math.inf
    difference = (got - want)[counted]
    return float(np.exp2(_log_norm(difference) - _log_norm(want[counted]))) if difference.any() else 0.0


@np.errstate(all="ignore")
def verify_function(function: Callable[..., Any], arguments: Sequence[Any], given: Mapping[str, Any]) -> Verification:
    """The arguments are left as they are. The error is the largest among the results and the written arrays."""
    names = inspect.signature(plan).parameters
    options = {key: value for key, value in given.items() if key in names}
    keywords = {key: value for key, value in given.items() if key not in options}
    with sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext():
        planned: Any = plan(function, *arguments, **options, **keywords)
        recording = planned._recording
        variables = [own for n, own in enumerate(arguments) if n not in recording.constants]
        arrays = [own for own in _leaves((variables, keywords))[1] if is_array(own)]
        written = [arrays[position] for position, _ in recording.function.updates]
        outcomes = []
        for call, own in ((planned, variables), (function, arguments)):
            own, own_keywords = _copied((list(own), keywords), written)
            results = call(*own, **own_keywords)
            after = [x for n, x in enumerate(own) if call is planned or n not in recording.constants], own_keywords
            now = [x for x in _leaves(after)[1] if is_array(x)]
            outcomes.append([*_leaves(results)[1], *(now[position] for position, _ in recording.function.updates)])
    errors = [_error(to_host(got), to_host(want)) for got, want in zip(*outcomes, strict=True)]
    statements = in_order(recording.function.roots)
    floats = {own.dtype for own in statements if dtypes.KIND[own.dtype] in "fc"}
    rounding = max((float(_limits(name).eps) for name in floats), default=0.0)
    if floats - {"float64", "complex128"}:
        rounding = max(rounding, _ROUNDING[options.get("precision", "full")])
    # Rounding errors add up like a random walk, with a step for each statement and each term of the longest sum.
    longest = max((math.prod(own.extents) // own.size for own in statements if own.is_contraction), default=1)
    summing = max((float(_limits(dtypes.arithmetic(name)).eps) for name in floats), default=0.0) * math.sqrt(longest)
    return Verification(max(errors, default=0.0), 8 * (rounding * math.sqrt(len(statements)) + summing))
