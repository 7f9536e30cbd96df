"""Plans that hold some of their operands, already contracted among themselves and laid out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import HOST, ArrayInfo, DeviceArray, describe, read_all
from ..arrays.torch_private import is_dynamo_reading
from ..builder import saved
from ..builder.compiler import Compiler
from ..builder.definition import PlanDefinition
from ..builder.placement import home_of, leading_adapter, required_device
from ..builder.specification import Specification
from ..calls.binding import planned_binding
from ..calls.dispatcher import PlanDispatcher
from ..core import dtypes, notation
from ..core.descriptor import TensorDescriptor
from ..core.errors import OptionError, SubscriptError
from ..core.layout import dense_strides
from ..core.problem import Scaling
from ..core.target import CPU
from ..cuda import lifetimes, streams
from ..cuda.device import get_device
from ..planner import folding
from ..program.steps import Choices, Path, Slices
from .plans import Plan


class PlanWithConstants(Plan):
    """A plan of the other operands, followed by what the constants were folded to."""

    def __init__(
        self,
        definition: PlanDefinition,
        inputs: Sequence[ArrayInfo],
        out: ArrayInfo | None,
        constants: Mapping[int, Any],
        restored: tuple[Choices, dict[str, str], Slices] | None = None,
        are_folded: bool = False,
    ) -> None:
        """Constants that `are_folded` come from a pickle, and keep their types."""
        if definition.specification.strip_exponent:
            raise OptionError("strip_exponent=True takes no constants, since contracting them could overflow")
        whole = Compiler(definition)
        whole.check(inputs, out)
        home = home_of([*inputs, out] if out else inputs)
        required = required_device(definition.options, home)
        device = HOST if required is None else required
        request = whole.request(inputs, out, device, Scaling.NONE)
        self._whole, self._positions = definition.specification, sorted(constants)
        variables = [array for n, array in enumerate(inputs) if n not in constants]
        # If the constants fold to a wider type, a plan of that type would not round the other operands.
        dtype = self._whole.dtype
        folds = self._whole.held_type == dtype or all(dtypes.can_cast(v.layout.dtype, dtype) for v in variables)
        self._path = folding.best_path(request, definition.options.optimize, constants if folds else ())
        subtrees, path = folding.split(self._path, len(inputs), constants, folds)

        parts = [_part(self._whole, subtree.operands, folds, are_folded) for subtree in subtrees]
        self._adapter = adapter = leading_adapter(inputs, home)
        self._home, self._home_stream = home, 0 if home == HOST else adapter.current_stream(home)

        def placed(tensors: Iterable[TensorDescriptor]) -> list[ArrayInfo]:
            return [*variables, *(ArrayInfo(adapter, tensor._layout(), home) for tensor in tensors)]

        draft = Compiler(self._rest(definition, [part.output for part in parts], path))
        request = draft.request(placed(part.output for part in parts), out, device, Scaling.NONE)
        target = CPU if device == HOST else get_device(device).target
        for position, order in folding.best_orders(request, target, draft.options, path, len(variables)).items():
            part = parts[position - len(variables)]
            parts[position - len(variables)] = replace(
                part, output=_in_order(part.output, [request.names[m] for m in order])
            )

        self._held = tuple(
            _fold(definition, part, subtree.path, [constants[n] for n in subtree.operands], array)
            for part, subtree, array in zip(parts, subtrees, placed(part.output for part in parts)[len(variables) :])
        )
        compiler = Compiler(self._rest(definition, [part.output for part in parts], path))
        if restored:
            compiler.restore(*restored)
        super().__init__(
            compiler, planned_binding(compiler, [*variables, *map(describe, read_all(self._held)[2])], out)
        )

    def _rest(self, definition: PlanDefinition, folded: Sequence[TensorDescriptor], path: Path) -> PlanDefinition:
        whole = self._whole
        variables = [tensor for n, tensor in enumerate(whole.inputs) if n not in self._positions]
        is_widened = any(tensor._dtype == whole.held_type for tensor in folded)
        dtype = whole.held_type if is_widened else whole.dtype
        positions = *(n for n in range(len(whole.inputs)) if n not in self._positions), *self._positions[: len(folded)]
        rest = replace(whole, inputs=(*variables, *folded), dtype=dtype, positions=positions)
        return replace(definition, specification=rest, options=definition.options._replace(optimize=path))

    def _with_held(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        if len(operands) + len(self._positions) != len(self._whole.inputs):
            count = len(self._whole.inputs) - len(self._positions)
            raise SubscriptError(
                f"the plan takes {count} operand(s) besides its constants, but {len(operands)} were passed"
            )
        return (*operands, *self._held)

    def __call__(self, *operands: Any, **options: Any) -> Any:
        result = super().__call__(*self._with_held(operands), **options)
        if self._home != HOST and not is_dynamo_reading():
            self._hold_constants(options.get("stream"))
        return self._of_our_kind(result, options.get("out"))

    def _of_our_kind(self, result: Any, out: Any) -> Any:
        """JAX's constants are held as plainer arrays, but they still decide the result's kind."""
        if out is not None or not isinstance(result, (np.ndarray, np.generic, DeviceArray)):
            return result
        return self._adapter.finish(np.asarray(result) if isinstance(result, np.generic) else result)

    def map(self, operand_tuples: Iterable[Sequence[Any]], **options: Any) -> list[Any]:
        results = super().map(operand_tuples, **options)
        if self._home != HOST:
            self._hold_constants(options.get("stream"))
        return [self._of_our_kind(result, options.get("out")) for result in results]

    def _hold_constants(self, named: Any) -> None:
        """Only the stream that made the constants frees them in order, so work on any other must keep them alive."""
        stream = self._adapter.current_stream(self._home) if named is None else streams.handle_of(named)
        with get_device(self._home).current():
            (lifetimes.hold_if_captured if stream == self._home_stream else lifetimes.hold)(self._held, stream)

    def _row(self, position: int, row: Any) -> Sequence[Any]:
        return super()._row(position, self._with_held(row) if isinstance(row, tuple | list) else row)

    @property
    def _operand_names(self) -> list[str]:
        return [f"operand {n}" for n in range(len(self._whole.inputs)) if n not in self._positions] + [
            "constants"
        ] * len(self._held)

    @property
    def subscripts(self) -> str:
        return self._whole.subscripts

    @property
    def path(self) -> list[tuple[int, ...]]:
        return list(self._path) or [(0,)]

    def _saved_rest(self) -> saved.Saved:
        """The plan that is left, whose constants are the folded arrays. The original ones are not kept."""
        rest = super()._saved()
        specification = rest.definition.specification
        if specification.dtype != self._whole.dtype:  # Widened arithmetic is rounded to the result's type.
            specification = replace(specification, casting="unsafe")
        count = len(specification.inputs)
        return rest._replace(
            definition=replace(rest.definition, specification=specification),
            constants=tuple(range(count - len(self._held), count)),
        )

    def _stand_for(self, whole: saved.Saved) -> None:
        """Describe the operation that this plan's constants were folded from."""
        self._whole, self._path = whole.definition.specification, whole.choices.path
        self._positions = list(whole.constants)

    def _saved(self) -> saved.Saved:
        rest = super()._saved()
        laid_out = rest.definition.specification
        variables = iter(laid_out.inputs)
        inputs = tuple(t if n in self._positions else next(variables) for n, t in enumerate(self._whole.inputs))
        return rest._replace(
            definition=replace(
                rest.definition, specification=replace(self._whole, inputs=inputs, output=laid_out.output)
            ),
            choices=rest.choices._replace(path=self._path),
            constants=tuple(self._positions),
        )


def _part(whole: Specification, operands: Sequence[int], sums: bool, is_folded: bool) -> Specification:
    """The contraction of some operands. If it `sums`, only the modes that the rest has too are left."""
    inputs = tuple(whole.inputs[n] for n in operands)
    extents = notation.extents_of([tensor.modes for tensor in inputs], [tensor.extents for tensor in inputs])
    inside = Counter(mode for tensor in inputs for mode in tensor.modes)
    # An empty sum stays, since it makes the whole result zero whatever the other operands hold.
    modes = [mode for mode, extent in extents.items() if whole.uses[mode] > inside[mode] or not extent or not sums]
    is_computed = len(inputs) > 1 or len(modes) < len(extents)
    dtype = whole.held_type if is_computed else whole.dtype
    if is_folded:
        dtype = inputs[0]._dtype
    output = TensorDescriptor(modes, [extents[mode] for mode in modes], dtype)
    return replace(whole, inputs=inputs, output=output, any_order=False, positions=tuple(operands))


def _in_order(tensor: TensorDescriptor, fastest_first: Sequence[notation.Mode]) -> TensorDescriptor:
    axes = dict.fromkeys(map(tensor.modes.index, [*fastest_first, *tensor.modes]))
    return TensorDescriptor(
        tensor.modes, tensor.extents, tensor._dtype, strides=dense_strides(tensor.extents, list(axes))
    )


def _fold(whole: PlanDefinition, part: Specification, path: Path, arrays: Sequence[Any], like: ArrayInfo) -> Any:
    """A fresh array, ready on every stream."""
    options = whole.options._replace(optimize=path, engine=None, tune=False)
    with nullcontext() if like.device == HOST else get_device(like.device).current():
        stream = 0 if like.device == HOST else like.adapter.current_stream(like.device)
        held, _ = like.adapter.maker(like.layout, like.device)(stream)
        dispatcher = PlanDispatcher(Compiler(PlanDefinition(part, options)))
        dispatcher.calls = 1
        dispatcher.call(arrays, held)
        if like.device != HOST:
            streams.synchronize(stream)
    return held
