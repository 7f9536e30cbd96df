"""The compiled call path. A binding publishes an entry, and later calls like that one go from C to the launches.

A call key stands for all of a call's arguments but its arrays. A table maps a call key and a signature to entries.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .. import native
from ..arrays.host import TAGGED_TYPES
from ..arrays.torch_private import internals, is_dynamo_reading
from ..program.steps import Task

Table = dict[Any, Any]
# For the calls whose bindings lie in the plan cache.
SHARED: Table = {}
NEVER = 2**62
_MOST_KEYS = 64


class Arguments(NamedTuple):
    """What the compiled path reads of a call."""

    call_key: Any
    operands: tuple[Any, ...]
    out: Any = None
    alpha: Any = 1
    beta: Any = 0
    ignores_autocast: bool = True


def run_known(
    call_key: Any,
    operands: Sequence[Any],
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    ignores_autocast: bool = False,
    table: Table = SHARED,
) -> Any:
    """Give the result, or None if the call must take the dispatcher."""
    if is_dynamo_reading() or native.call_path is None:
        return None
    return native.call_path.run(call_key, operands, out, alpha, beta, ignores_autocast, table)


@cache
def _introduce(framework: str) -> None:
    module, call_path = sys.modules[framework], native.call_path
    if framework == "numpy":
        call_path.know_numpy(np.ndarray, TAGGED_TYPES)
    elif framework == "cupy":
        call_path.know_cupy(module.ndarray)
    else:
        private, exchange = internals(), getattr(module.Tensor, "__dlpack_c_exchange_api__", None)
        watchers = private.dispatch_modes, private.is_tracing, private.is_transforming, private.may_have_tangents
        settings = private.is_deterministic, module.is_grad_enabled, module.is_inference_mode_enabled
        autocast = private.is_autocasting, private.autocast_state
        call_path.know_torch(
            exchange, watchers, *settings, *autocast, private.is_profiling, module.nn.Parameter, module.Tensor
        )


def key_of(call: Arguments, is_exact: bool) -> Any:
    """Give the key for calls with just these extents and strides, or else for all like ones. None if they have none."""
    if native.call_path is None:
        return None
    for framework in ("numpy", "torch", "cupy"):
        if sys.modules.get(framework):
            _introduce(framework)
    return native.call_path.key(*call, is_exact)


class Published:
    """The base of bindings. It owns their entries in the C table, and counts calls from both C and Python."""

    # These defaults stand until a call changes them, which keeps a new binding cheap.
    python_calls = forgotten_calls = _withdrawn_calls = 0
    is_retired = False
    entries: tuple[Any, ...] = ()
    _places: tuple[tuple[Table, Any], ...] = ()

    @property
    def compiled_calls(self) -> int:
        return self._withdrawn_calls + sum([entry.calls for entry in self.entries])

    @property
    def calls(self) -> int:
        return self.python_calls + self.compiled_calls

    def describe(self) -> Sequence[Task]:
        """List what a call does. That is worked out only when it is asked for."""
        return ()

    def put_in(self, table: Table, key: Any) -> None:
        if (
            key is not None
            and not self.is_retired
            and table.get(key) is not self.entries
            and len(self._places) < _MOST_KEYS
        ):
            self._places += ((table, key),)
            table[key] = self.entries

    def withdraw(self) -> None:
        entries, places, self.entries, self._places = self.entries, self._places, (), ()
        for entry in entries:
            entry.limit = 0  # Another thread may be publishing it just now.
            self._withdrawn_calls += entry.calls
        for table, key in places:
            table.pop(key, None)

    def retire(self) -> None:
        """Its cache has dropped it."""
        self.is_retired = True
        self.withdraw()


class PublishedFunction(Published):
    """A function of the operands alone, for all calls like one. It gives None for a call that it cannot take."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self.function = function

    def publish(self, key: Any) -> None:
        if key is not None:
            self.entries = self.entries or (native.call_path.function_entry(self.function),)
            self.put_in(SHARED, key)
