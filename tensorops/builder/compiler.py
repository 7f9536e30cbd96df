"""From a definition and the layouts of its arrays to an executable."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from ..arrays import HOST, ArrayInfo
from ..core.errors import ArrayError
from ..core.layout import Layout
from ..core.options import Options
from ..core.problem import Scaling
from ..cuda.device import get_device
from ..planner.paths.networks import horizon
from ..planner.planning import find_paths
from ..planner.request import Request
from ..program.steps import Choices, Path, Program, Slices
from ..runtime.linking import Executable
from . import close_calls
from .building import build
from .definition import PlanDefinition
from .placement import home_of, leading_adapter
from .slicing import fit
from .tuning import environment, tune


class Compiler:
    """Builds the executables of one definition. Bindings that differ only in the kind of array share them."""

    def __init__(self, definition: PlanDefinition) -> None:
        self.definition, self.specification, self.options = definition, definition.specification, definition.options
        self.was_tuned = self.options.tune
        self._paths: list[Path] = []
        self.slices: Slices = ()  # of a saved or earlier plan, along the first path
        self._horizon = 0  # of the latest search for paths
        self._saved: tuple[Choices, dict[str, str]] | None = None
        self._kept: dict[tuple[Any, ...], Choices] = {}
        self._last_on_host: tuple[Request, Program] | None = None
        self._built: WeakValueDictionary[tuple[Any, ...], Executable] = WeakValueDictionary()

    def restore(self, choices: Choices, made_in: dict[str, str], slices: Slices) -> None:
        """Follow saved slices, and saved choices if they were made in the environment where the plan will run."""
        self._saved, self.slices = (choices, made_in), slices

    def keep(self, request: Request, device: int, choices: Choices, slices: Slices) -> None:
        """Later bindings take this path and these slices, and on the same operands' layouts these routes too."""
        self._kept, self._paths, self._saved = {(request.inputs, device): choices}, [choices.path], None
        self.slices = slices

    def check(self, inputs: Sequence[ArrayInfo], out: ArrayInfo | None) -> None:
        self.specification.check_inputs([array.layout for array in inputs])
        if out is not None:
            self.specification.check_out(out.layout)
            if not out.writable:
                raise ArrayError(
                    f"out must be a writable array; this {out.adapter.name} one {out.adapter.why_read_only}"
                )

    def request(
        self, inputs: Sequence[ArrayInfo], out: ArrayInfo | None, device: int, scaling: Scaling, overlaps: bool = False
    ) -> Request:
        """For the arrays as they will lie on `device`; with HOST, as they lie now."""

        def there(array: ArrayInfo) -> Layout:
            return array.layout.compacted() if array.device == HOST and device != HOST else array.layout

        any_order = self.specification.any_order and out is None
        result = there(out) if out else self.specification.output._layout().compacted()
        if out is None and leading_adapter(inputs, home_of(inputs)).c_order_only:
            result, any_order = Layout.dense(result.shape, result.dtype), False
        return self.specification.request(list(map(there, inputs)), result, any_order, scaling, overlaps)

    def paths_for(self, request: Request) -> list[Path]:
        # A user's optimiser is asked once; our own search goes further as `contract`'s calls add up.
        if not self._paths or (self.options.optimize == "auto" and horizon(request.calls) > self._horizon):
            self._paths = find_paths(request, self.options.optimize, self.options.memory_limit)
            self._horizon = horizon(request.calls)
        return self._paths

    def draft(self, request: Request, device: int, *, frugal: bool = False) -> Executable:
        """Untuned, unsliced and with no limit on memory."""
        if frugal or self.options.tune:
            gpu = None if device == HOST else get_device(device)
            return build(request, gpu, self.options._replace(memory_limit=None), self.paths_for(request), frugal=frugal)
        return self.whole(request, device)

    def on_host(self, request: Request) -> Program:
        """The CPU's draft, to weigh against a GPU. The last one is kept, since a plan's first call asks again."""
        last = self._last_on_host
        if last is None or last[0] != request:
            last = self._last_on_host = request, self.draft(request, HOST).program
        return last[1]

    def within(self, request: Request, device: int, limit: int | None, limit_name: str) -> Executable:
        """In slices, if it would not fit whole or would run for long."""
        options = self.options._replace(memory_limit=limit)
        paths, gpu = self.paths_for(request), None if device == HOST else get_device(device)
        key = request, device, limit, "fitted"
        if fitted := self._built.get(key):
            return fitted
        make = partial(self._whole, device)
        return self._built.setdefault(key, fit(request, gpu, options, paths, self.slices, make, limit_name))

    def whole(self, request: Request, device: int) -> Executable:
        """Unsliced, and with no limit on memory."""
        return self._whole(device, request, self.options._replace(memory_limit=None), self.paths_for(request))

    def _whole(
        self, device: int, request: Request, options: Options, paths: Sequence[Path], first: int = 0
    ) -> Executable:
        """`first` is the number of the request's first step among the saved routes."""
        key = request, device, options.memory_limit
        if built := self._built.get(key):
            return built
        gpu = None if device == HOST else get_device(device)
        choices = None if request.repeats else self._kept.get((request.inputs, device))
        if self._saved and self._saved[1] == environment(gpu):
            choices = Choices(paths[0], tuple((step - first, name) for step, name in self._saved[0].routes))
        if choices is None and self.options.tune and not request.repeats:
            choices = tune(request, gpu, options, paths)
            if choices is None and not self._kept:  # A plan describes its first binding, whatever later ones do.
                self.was_tuned = False
        elif choices is None:
            choices = close_calls.decide(request, gpu, options, paths)
        return self._built.setdefault(key, build(request, gpu, options, paths, choices))
