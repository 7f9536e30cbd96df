"""The road through Python from a call to its launches: read the arrays, find their Binding, and run it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import caches
from ..arrays import ArrayInfo, Key, aliases_of, describe, read_all
from ..builder.compiler import Compiler
from ..builder.definition import definition_of
from ..builder.fitting import Fitting
from ..builder.recipes.book import RecipeBook
from ..builder.recipes.structure import takes
from ..core.notation import Subscripts
from ..core.options import Options
from ..core.problem import Scaling
from ..planner.request import MANY_CALLS, Aliases
from .binding import Binding, CallForm, planned_binding, scalar_type_of
from .cache import bindings, editing
from .compiled import SHARED, Arguments, Published, Table, run_known
from .first_calls.by_numpy import NumpyCalls
from .first_calls.by_pytorch import PytorchCalls
from .new_extents import take_up
from .scalars import BorrowedArray, fetched, scaling_of
from .tiers import TieredBinding

# With fewer operands than this, no two steps can be the same.
FEWEST_TO_SHARE = 4
_MAX_PLAN_BINDINGS = 64
# Takes two operands' shapes, and raises if a function is stricter about them than einsum is.
ShapeCheck = Callable[[tuple[int, ...], tuple[int, ...]], None]
_describe = caches.bounded(1024)(describe)


class Dispatcher:
    calls = MANY_CALLS  # that a new binding expects
    table: Table = SHARED

    def call(
        self,
        operands: Sequence[Any],
        out: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        stream: Any = None,
        workspace: BorrowedArray | None = None,
        call_key: Any = None,
    ) -> Any:
        """A caller that gives a `call_key` has already tried the compiled path under it."""
        has_out, has_tried = out is not None, call_key is not None
        call = Arguments(call_key if has_tried else self, tuple(operands), out, alpha, beta)
        is_plain = stream is None and workspace is None
        if is_plain and not has_tried and (result := run_known(*call, self.table)) is not None:
            return result
        scaling, alpha, beta = scaling_of(alpha, beta, has_out)
        if is_plain and not has_out and not scaling and (result := self.first_call(operands)) is not None:
            return result
        owners, pointers, keys = read_all((*operands, out) if has_out else operands)
        aliases = self._aliases(pointers, keys[: len(operands)]) if len(operands) >= FEWEST_TO_SHARE else ()
        form = CallForm(keys, has_out, scaling, aliases)
        if is_plain and (result := self._call_on_new_extents(call, form)) is not None:
            return result
        binding = self.binding(form)
        if has_out and binding.out_overlaps(pointers):
            binding, is_plain = self.binding(form._replace(overlaps=True)), False
        if scaling == Scaling.DEVICE and not binding.can_read_on_device(pointers, alpha, beta):
            return self.call(operands, out, fetched(alpha), fetched(beta), stream, workspace)
        result = binding.run(owners, pointers, out, alpha, beta, stream, workspace)
        if is_plain and binding.python_calls > 1:  # Shapes that come only once are not worth an entry.
            binding.publish(self.table, call)
        return result

    def first_call(self, operands: Sequence[Any]) -> Any:
        """Give the result if NumPy takes the call, or else None."""
        return None

    def _call_on_new_extents(self, call: Arguments, form: CallForm) -> Any:
        return None

    def binding(self, form: CallForm) -> Binding:
        """From a cache, or else made now."""
        raise NotImplementedError

    def compiler(self, arrays: Sequence[ArrayInfo], has_out: bool) -> Compiler:
        raise NotImplementedError

    def _planned(self, form: CallForm) -> Binding:
        arrays = list(map(_describe, form.keys))
        inputs, out = (arrays[:-1], arrays[-1]) if form.has_out else (arrays, None)
        return planned_binding(
            self.compiler(arrays, form.has_out), inputs, out, form.scaling, form.overlaps, form.aliases
        )

    def _aliases(self, pointers: Sequence[int], keys: Sequence[Key]) -> Aliases:
        """The operands that repeat earlier ones, as far as the binding should count on that."""
        raise NotImplementedError


class PlanDispatcher(Dispatcher):
    """A Plan owns one, and it keeps its own bindings."""

    def __init__(self, compiler: Compiler, aliases: Aliases = ()) -> None:
        self._compiler, self._planned_aliases = compiler, aliases
        self._bindings: dict[CallForm, Binding] = {}
        self.table = {}

    def binding(self, form: CallForm) -> Binding:
        if (binding := self._bindings.get(form)) is None:
            binding = self._planned(form)
            with editing:
                binding = self._bindings.setdefault(form, binding)
                if len(self._bindings) > _MAX_PLAN_BINDINGS:
                    self._bindings.pop(next(iter(self._bindings))).retire()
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
        self._book = RecipeBook(subscripts, options)
        self._by_numpy, self._by_pytorch = NumpyCalls(subscripts, options), PytorchCalls()

    def first_call(self, operands: Sequence[Any]) -> Any:
        if self.calls > 1 or not self._by_numpy.takes(operands):
            return None
        if self.check:
            self.check(*(operand.shape for operand in operands))
        bindings.get(self._by_numpy, Published)  # `cache_info` counts these calls too.
        return self._by_numpy.run(operands)

    def _call_on_new_extents(self, call: Arguments, form: CallForm) -> Any:
        if not call.operands:  # Reading the subscripts says what is wrong.
            return None
        options, adapter = self.options, form.keys[0][0]
        if not adapter.has_compiled_path or bindings.has((self, form)) or self.calls > 1 or options.deterministic:
            return None
        arrays, count = list(map(_describe, form.keys)), len(call.operands)
        if not takes(options, count) or any(array.adapter is not adapter for array in arrays):
            return None
        if self.check:
            self.check(*(array.layout.shape for array in arrays[:count]))
        find_recipe = partial(self._book.find, arrays, form.has_out, form.scaling)
        is_fresh = not form.has_out and not form.scaling
        if is_fresh and (result := self._by_pytorch.run(call.operands, arrays, find_recipe)) is not None:
            bindings.get(self._by_pytorch, Published)
            return result
        return run_known(*call) if take_up(call, arrays, find_recipe) else None

    def binding(self, form: CallForm) -> Binding:
        return bindings.get((self, form), self._planned if self.calls > 1 or self.options.tune else self._tiered, form)

    def _tiered(self, form: CallForm) -> Binding:
        arrays = list(map(_describe, form.keys))
        inputs, out = (arrays[:-1], arrays[-1]) if form.has_out else (arrays, None)
        if self.check:
            self.check(*(array.layout.shape for array in inputs))
        source = partial(self.compiler, arrays, form.has_out)
        fitting = Fitting(self.options, source, inputs, out, form.scaling, form.overlaps, form.aliases)
        has_recipe = takes(self.options, len(inputs)) and not form.overlaps
        recipe = self._book.find(arrays, form.has_out, form.scaling) if has_recipe else None
        if recipe and (prepared := recipe.bind([array.layout for array in arrays])):
            return TieredBinding(fitting, recipe.scalar_type, recipe, prepared)
        return TieredBinding(fitting, scalar_type_of(fitting.compiler), None, None)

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
