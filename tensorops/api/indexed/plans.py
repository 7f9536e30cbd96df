"""A plan of a contraction with indices. It keeps them, and has compiled its steps."""

import copyreg
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ... import caches
from ...arrays import HOST, NUMPY, ArrayInfo, outline, read_one, shape_of
from ...arrays.torch_private import is_dynamo_reading, loaded_torch
from ...builder.options import checked, engine_fits, wanted_device
from ...builder.placement import described
from ...builder.plan_files import Document, Source, blaming
from ...builder.specification import arithmetic_type, check_operands
from ...calls.batches import iterable
from ...calls.indexed.outline import compiled_outline
from ...calls.indexed.steps import Call
from ...core import dtypes
from ...core.descriptor import TensorDescriptor
from ...core.errors import DTypeError, OptionError, ShapeError, SubscriptError
from ...core.layout import axis_order
from ...core.options import Options
from ...cuda.device import is_missing_gpu
from ...program.steps import Program
from .. import drawing, explanation, indexed
from ..contraction import contract
from ..pickling import reduced
from ..plans import Plan
from ..profile.observing import is_wanted, observe
from . import saved
from .contraction import Reading, prepared, read
from .index import Index, checked_index


class IndexedPlan(Plan):
    """`indices` may hold descriptors. Each call must then pass those indices."""

    def __init__(
        self,
        subscripts: Any,
        operands: Sequence[Any],
        out: Any,
        options: Options,
        indices: Any,
        sizes: Any,
        is_on_host: bool = False,
    ) -> None:
        self._written, self._sizes = subscripts, _sizes_of(read(subscripts, operands, indices, sizes, options, out))
        self._index_shapes = {name: shape_of(index) for name, index in indices.items()}
        examples = {name: _example(index, self._sizes[name], name) for name, index in indices.items()}
        self._indices = {name: examples[name] for name in indices if not isinstance(indices[name], TensorDescriptor)}

        given = [*operands] if out is None else [*operands, out]
        arrays = described([x if isinstance(x, TensorDescriptor) else outline(x)[1] for x in given], options)
        arrays = [ArrayInfo(NUMPY, array.layout, HOST) for array in arrays] if is_on_host else arrays
        self._inputs = arrays[: len(operands)]
        self._planned = [(array.layout.shape, array.layout.dtype) for array in self._inputs]
        out_type = None if out is None else arrays[-1].layout.dtype
        self._arithmetic = arithmetic_type([own for _, own in self._planned], out_type, options.dtype, options.casting)
        self._type = out_type or self._arithmetic

        conjugated = {n for n, x in enumerate(operands) if isinstance(x, TensorDescriptor) and x.conjugated}
        self._options = options._replace(conj=tuple(sorted(conjugated.symmetric_difference(options.conj))))
        if out is not None:
            is_fortran = arrays[-1].layout.fastest_first == list(axis_order(len(shape_of(out)), "F"))
            self._options = self._options._replace(dtype=self._arithmetic, order="F" if is_fortran else "C")

        reading = read(subscripts, operands, examples, self._sizes, self._options)
        self._contraction, last = reading.contraction, reading.contraction.steps_for(self._inputs, reading.extents)
        self._device = last.context.device
        self._outline = compiled_outline(last, Call(self._inputs, prepared(reading), reading.extents), self._type)

    def __call__(
        self,
        *operands: Any,
        indices: Mapping[str, Any] | None = None,
        out: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        stream: Any = None,
        workspace: Any = None,
    ) -> Any:
        """`indices` take the place of those that the plan keeps, for this call. torch.compile traces this code."""
        if not is_dynamo_reading() and is_wanted():
            given = {"indices": indices, "out": out, "alpha": alpha, "beta": beta, "stream": stream}
            again = partial(self, *operands, workspace=workspace, **given)
            return observe(self.subscripts, operands, again, stream, self.flops)
        if workspace is not None:
            raise OptionError("a plan with indices allocates its own memory, and takes no workspace")
        self._check(operands, indices, out)
        every = self._indices if indices is None else {**self._indices, **indices}
        options = tuple(self._options)
        result = indexed.contract(self._written, operands, every, self._sizes, options, out, alpha, beta, stream)
        if out is None and self._type != self._arithmetic:
            return contract(
                "...->...", result, dtype=self._type, casting="unsafe", order=self._options.order, stream=stream
            )
        return result

    def _check(self, operands: Sequence[Any], indices: Any, out: Any) -> None:
        given = [(shape_of(operand), _type_of(operand)) for operand in operands]
        if given != self._planned:
            check_operands(given, self._planned, any_type=_is_autocasting())
        if out is not None and _type_of(out) != self._type:
            raise DTypeError(f"out is {_type_of(out)} but the plan is for {self._type}; pass such an out to plan")
        if indices is not None and not isinstance(indices, dict | Mapping):
            raise OptionError(f"indices maps names to arrays of positions, not {indices!r:.80}")
        for name, index in (indices or {}).items():
            if shape_of(index) != self._index_shapes.get(name, shape_of(index)):
                raise ShapeError(
                    f"index {name!r} has shape {shape_of(index)} but the plan is for {self._index_shapes[name]}"
                )

    def map(
        self,
        operand_tuples: Iterable[Sequence[Any]],
        *,
        out: Iterable[Any] | None = None,
        streams: int | None = None,
        **options: Any,
    ) -> list[Any]:
        """Call the plan on each tuple of operands in turn."""
        if streams is not None:
            raise OptionError("a plan with indices runs its members one at a time, and takes no streams")
        outs, results = itertools.repeat(None) if out is None else iter(iterable(out, "out")), []
        for position, row in enumerate(iterable(operand_tuples, "operand_tuples")):
            if not isinstance(row, tuple | list):
                raise SubscriptError(f"entry {position} of operand_tuples must be a tuple of operands")
            if (target := next(outs, ...)) is ...:
                raise OptionError("out has fewer arrays than operand_tuples has entries")
            results.append(self(*row, out=target, **options))
        if out is not None and next(outs, None) is not None:
            raise OptionError("out has more arrays than operand_tuples has entries")
        return results

    @property
    def _program(self) -> Program:
        return self._outline.program

    @property
    def subscripts(self) -> str:
        return self._contraction.expression.show(self._contraction.names)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._program.results[0].shape

    @property
    def dtype(self) -> np.dtype:
        return dtypes.to_numpy(self._type)

    @property
    def device(self) -> str:
        return "cpu" if self._device == HOST else f"cuda:{self._device}"

    @property
    def path(self) -> list[tuple[int, ...]]:
        """A step may have any number of operands. A gather or a scatter of its own has one."""
        left, path = list[Any](range(len(self._inputs))), []
        for task in self._program.tasks:
            read_now = [buffer if buffer.position is None else buffer.position for buffer in task.inputs]
            path.append(tuple(sorted(map(left.index, read_now))))
            left = [value for value in left if value not in read_now] + [task.output]
        return path

    @property
    def workspace_size(self) -> int:
        return self._outline.workspace_bytes

    def explain(self) -> str:
        return explanation.explain(f"{self.subscripts} on {self.device}", self._outline)

    def plot(self, ax: Any = None) -> Any:
        return drawing.draw(self._program, [f"operand {n}" for n in range(len(self._inputs))], repr(self)[1:-1], ax)

    def _repr_html_(self) -> str:
        return explanation.as_html(repr(self)[1:-1], self._outline)

    def _to_json(self) -> str:
        indices = {
            name: saved.SavedIndex(
                shape, self._sizes[name], self._indices[name].to_numpy() if name in self._indices else None
            )
            for name, shape in self._index_shapes.items()
        }
        on_host = all(array.device == HOST for array in self._inputs)
        layouts = [array.layout for array in self._inputs]
        return saved.to_json(saved.Saved(self._written, layouts, self._type, self._options, on_host, indices))


def _sizes_of(reading: Reading) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, extent in zip(map(str, reading.contraction.names[: len(reading.indices)]), reading.extents):
        if sizes.setdefault(name, extent) != extent:
            raise ShapeError(f"index {name!r} has axes of two extents, so a plan needs it under two names")
    return sizes


def _example(index: Any, size: int, name: str) -> Index:
    if isinstance(index, TensorDescriptor):
        return checked_index(np.zeros(index.extents, index.dtype), size, f"index {name!r}")
    return index if type(index) is Index else checked_index(index, size, f"index {name!r}")


def _is_autocasting() -> bool:
    torch = loaded_torch()
    return torch is not None and (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))


def _type_of(array: Any) -> str:
    return _name_of(array.dtype) if hasattr(array, "dtype") else read_one(array)[2].layout.dtype


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.") if is_dynamo_reading() else _remembered_name(dtype)


_remembered_name = caches.bounded(64)(dtypes.name_of)


def restored(document: Document, source: Source, device: str | None = None) -> IndexedPlan:
    """Nothing in the file is a choice of the planner's, so the plan is made anew. Its positions are checked again."""
    stored = saved.of_document(document, source)
    options = stored.options
    if device is not None:
        options = options._replace(
            device=device, engine=options.engine if engine_fits(options.engine, str(device)) else None
        )
    elif is_missing_gpu(wanted_device(options)):
        options = options._replace(device="auto", engine=None)
        warnings.warn(f"{source} asks for a GPU that is not here; it is replanned", stacklevel=3)
    options = checked(options, len(stored.inputs))
    operands: list[Any] = [
        TensorDescriptor(range(len(x.shape)), x.shape, x.dtype, strides=x.strides, alignment=x.alignment)
        for x in stored.inputs
    ]
    indices = {
        name: TensorDescriptor(range(len(own.shape)), own.shape, "int32") if own.positions is None else own.positions
        for name, own in stored.indices.items()
    }
    sizes = {name: own.size for name, own in stored.indices.items()}
    with blaming(source):
        reading = read(stored.subscripts, operands, indices, sizes, options)
        shape = [reading.extents[mode] for mode in reading.contraction.expression.output]
        out = TensorDescriptor(range(len(shape)), shape, stored.dtype, order="F" if options.order == "F" else "C")
        out_if_typed = None if options.dtype is None else out
        return IndexedPlan(stored.subscripts, operands, out_if_typed, options, indices, sizes, stored.operands_on_host)


copyreg.pickle(IndexedPlan, reduced)
