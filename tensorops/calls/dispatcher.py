"""The one road from a call to its launches: read the arrays, find their Binding, and run it."""

import threading
from collections.abc import Sequence
from typing import Any

from .. import caches
from ..arrays import ArrayInfo, Key, aliases_of, describe, read_all
from ..builder.compiler import Compiler
from ..builder.definition import definition_of
from ..core.notation import Subscripts
from ..core.options import Options
from ..core.problem import Scaling
from ..planner.request import MANY_CALLS, Aliases
from .binding import Binding, CallForm
from .cache import cached
from .scalars import BorrowedArray, fetched, scaling_of

# With fewer operands than this, no two steps can be the same.
FEWEST_TO_SHARE = 4
_MAX_PLAN_BINDINGS = 64
# Takes the operands' shapes, and raises if a function is stricter about them than einsum is.
ShapeCheck = Any


class Dispatcher:
    calls = MANY_CALLS  # that a new binding expects

    def call(
        self,
        operands: Sequence[Any],
        out: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        stream: Any = None,
        workspace: BorrowedArray | None = None,
    ) -> Any:
        has_out = out is not None
        owners, pointers, keys = read_all((*operands, out) if has_out else operands)
        scaling, alpha, beta = scaling_of(alpha, beta, has_out)
        aliases = self._aliases(pointers, keys[: len(operands)]) if len(operands) >= FEWEST_TO_SHARE else ()
        form = CallForm(keys, has_out, scaling, aliases)
        binding = self.binding(form)
        if has_out and binding.out_overlaps(pointers):
            binding = self.binding(form._replace(overlaps=True))
        if scaling == Scaling.DEVICE and not binding.can_read_on_device(pointers, alpha, beta):
            return self.call(operands, out, fetched(alpha), fetched(beta), stream, workspace)
        return binding.run(owners, pointers, out, alpha, beta, stream, workspace)

    def binding(self, form: CallForm) -> Binding:
        """From a cache, or else made by `bind`."""
        raise NotImplementedError

    def bind(self, form: CallForm) -> Binding:
        arrays = [describe(key) for key in form.keys]
        inputs, out = (arrays[:-1], arrays[-1]) if form.has_out else (arrays, None)
        compiler = self.compiler(arrays, form.has_out)
        return Binding(compiler, inputs, out, form.scaling, self.calls, form.overlaps, form.aliases)

    def compiler(self, arrays: Sequence[ArrayInfo], has_out: bool) -> Compiler:
        raise NotImplementedError

    def _aliases(self, pointers: Sequence[int], keys: Sequence[Key]) -> Aliases:
        """The operands that repeat earlier ones, as far as the binding should count on that."""
        raise NotImplementedError


class PlanDispatcher(Dispatcher):
    """A Plan owns one, and it keeps its own bindings."""

    def __init__(self, compiler: Compiler, aliases: Aliases = ()) -> None:
        self._compiler, self._planned_aliases = compiler, aliases
        self._bindings: dict[CallForm, Binding] = {}
        self._lock = threading.Lock()

    def binding(self, form: CallForm) -> Binding:
        if (binding := self._bindings.get(form)) is None:
            binding = self.bind(form)
            with self._lock:
                self._bindings[form] = binding
                if len(self._bindings) > _MAX_PLAN_BINDINGS:
                    del self._bindings[next(iter(self._bindings))]
        return binding

    def compiler(self, arrays: Sequence[ArrayInfo], has_out: bool) -> Compiler:
        return self._compiler

    def _aliases(self, pointers: Sequence[int], keys: Sequence[Key]) -> Aliases:
        planned = self._planned_aliases
        return planned if all(n < len(keys) and pointers[n] == pointers[earlier] for n, earlier in planned) else ()


class EinsumDispatcher(Dispatcher):
    """For calls in einsum's notation with one set of options. Its bindings lie in the plan cache."""

    def __init__(self, subscripts: Subscripts, options: Options, calls: int, check: ShapeCheck | None) -> None:
        self.subscripts, self.options, self.calls, self.check = subscripts, options, calls, check

    def binding(self, form: CallForm) -> Binding:
        return cached(Dispatcher.bind, self, form)

    def compiler(self, arrays: Sequence[ArrayInfo], has_out: bool) -> Compiler:
        if self.check:
            self.check(*(array.layout.shape for array in arrays[: len(arrays) - has_out]))
        return Compiler(definition_of(self.subscripts, self.options, arrays, has_out))

    def _aliases(self, pointers: Sequence[int], keys: Sequence[Key]) -> Aliases:
        return aliases_of(pointers, keys) if len(set(pointers)) < len(pointers) else ()


@caches.bounded(4096)
def dispatcher_for(
    subscripts: Subscripts, options: Options, calls: int = 1, check: ShapeCheck | None = None
) -> EinsumDispatcher:
    return EinsumDispatcher(subscripts, options, calls, check)
