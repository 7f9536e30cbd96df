"""Plans of block-sparse contractions, and their files."""

import copyreg
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...arrays import HOST, ArrayInfo, outline
from ...builder import plan_files
from ...builder.options import checked
from ...builder.placement import described
from ...builder.plan_files import field
from ...calls.workspace import borrow_workspace
from ...core import dtypes, notation
from ...core.blocks import Structure
from ...core.descriptor import TensorDescriptor
from ...core.errors import DTypeError, OptionError, PlanFileError, ShapeError, SubscriptError
from ...core.layout import Layout
from ...core.notation import Subscripts
from ...core.options import Options
from ...cuda.device import is_missing_gpu
from ...planner.blocks.planning import Form, shape_of
from .. import explanation
from ..pickling import reduced
from ..plans import Plan
from ..profile.observing import is_wanted, observe
from .contraction import Caller, array_of, caller_for, form_of, is_plain
from .tensor import BlockTensor, untraced

KIND = "blocks"


class BlockPlan(Plan):
    """Its operands, and its result, have fixed structures."""

    def __init__(
        self,
        subscripts: Subscripts,
        options: Options,
        forms: Sequence[Form],
        out_form: Form | None,
        inputs: Sequence[ArrayInfo],
        out: ArrayInfo | None,
    ) -> None:
        self._types, self._out_form, self._note = tuple(own.layout.dtype for own in inputs), out_form, ""
        self._caller = Caller(subscripts, options, tuple(forms), out_form, types=self._types)
        dtype = self._caller.checked_type(inputs, out)
        # A call copies an array that cannot be read as it lies.
        copies = [own._replace(layout=Layout.dense(own.layout.shape, dtype)) for own in inputs]
        inputs = [own if is_plain(own) and own.layout.dtype == dtype else copy for own, copy in zip(inputs, copies)]
        self._primary = self._caller.dispatcher.bound(inputs, out)
        self._options = options._replace(dtype=dtype, optimize=self._program.choices.path)

    @untraced
    def __call__(
        self, *operands: Any, out: Any = None, alpha: Any = 1, beta: Any = 0, stream: Any = None, workspace: Any = None
    ) -> Any:
        if is_wanted():
            again = partial(self, *operands, out=out, alpha=alpha, beta=beta, stream=stream, workspace=workspace)
            return observe(self.subscripts, operands, again, stream)
        caller, forms = self._caller, self._caller.contraction.forms
        if len(operands) != len(forms):
            raise SubscriptError(f"the plan takes {len(forms)} operand(s) but {len(operands)} were passed")
        for position, (operand, form) in enumerate(zip(operands, forms)):
            if (given := form_of(operand)) is not form and given != form:
                raise ShapeError(f"operand {position} {_difference(given, form)}")
        if (out_form := None if out is None else form_of(out)) != self._out_form:
            subscripts = caller.contraction.terms, caller.contraction.output
            caller = caller_for(subscripts, self._options, forms, out_form, False, self._types)
        if workspace is not None:
            arrays = [array_of(own) for own in (*operands, out) if own is not None]
            workspace = borrow_workspace(workspace, self.workspace_size, self._primary.runner.device, arrays)
        return caller(operands, out, alpha, beta, stream, workspace)

    def map(
        self,
        operand_tuples: Iterable[Sequence[Any]],
        *,
        out: Iterable[Any] | None = None,
        alpha: Any = 1,
        beta: Any = 0,
        stream: Any = None,
        streams: int | None = None,
    ) -> list[Any]:
        raise OptionError("a plan with a BlockTensor has no map; call it in a loop")

    @property
    def subscripts(self) -> str:
        return notation.show_subscripts(self._caller.contraction.terms, self._caller.contraction.output)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._caller.contraction.shape

    @property
    def dtype(self) -> np.dtype:
        return dtypes.to_numpy(self._options.dtype)

    def explain(self) -> str:
        form = self._caller.dispatcher.result
        blocks = (
            f", giving {len(form.blocks)} block(s) of a tensor of shape {self.shape}"
            if isinstance(form, Structure)
            else ""
        )
        return explanation.explain(f"{self.subscripts} on {self.device}{blocks}", self._primary.runner.executable)

    @property
    def _operand_names(self) -> list[str]:
        return [f"operand {position}" for position in range(len(self._types))]

    def _to_json(self) -> str:
        contraction, options = self._caller.contraction, self._options
        given = zip(contraction.terms, contraction.forms, self._types)
        entries = {
            "operands": [{"modes": list(term), "dtype": dtype, **_written(form)} for term, form, dtype in given],
            "output": list(contraction.output),
            "out": None if self._out_form is None else _written(self._out_form),
            "dtype": options.dtype,
            "casting": options.casting,
            "conj": list(options.conj),
            "memory_limit": options.memory_limit,
            "device": options.device,
            "operands_on_host": all(own.device == HOST for own in self._primary.fitting.inputs),
            "path": list(map(list, options.optimize)),
        }
        return plan_files.to_json(KIND, entries, ("operands",))


copyreg.pickle(BlockPlan, reduced)


def _difference(given: Form, planned: Form) -> str:
    if not isinstance(planned, Structure) or not isinstance(given, Structure) or given.shape != planned.shape:
        own, wanted = (
            f"{'a BlockTensor' if isinstance(form, Structure) else 'a dense array'} of shape {shape_of(form)}"
            for form in (given, planned)
        )
        return f"is {own} but the plan is for {wanted}"
    for axis, (cuts, planned_cuts) in enumerate(zip(given.sections, planned.sections)):
        if cuts != planned_cuts:
            return f"is cut into {list(cuts)!r:.80} on axis {axis} but the plan is for {list(planned_cuts)!r:.80}"
    return "has other blocks or offsets than the plan is for; contract takes any"


def _written(form: Form) -> dict[str, Any]:
    if not isinstance(form, Structure):
        return {"shape": list(form)}
    offsets = None if form.is_packed else form.offsets.tolist()
    return {"sections": list(map(list, form.sections)), "blocks": form.blocks.tolist(), "offsets": offsets}


def plan(subscripts: Subscripts, operands: Sequence[Any], out: Any, options: Options, constants: Sequence[int]) -> Plan:
    if constants:
        raise OptionError("constants= is not supported with a BlockTensor; pass every operand at each call")
    given = operands if out is None else (*operands, out)
    forms = [own.extents if isinstance(own, TensorDescriptor) else form_of(own) for own in given]
    arrays = [own if isinstance(own, TensorDescriptor) else outline(own)[1] for own in map(array_of, given)]
    marked = {n for n, own in enumerate(arrays[: len(operands)]) if getattr(own, "conjugated", False)}
    options, inputs = options._replace(conj=tuple(sorted(marked ^ set(options.conj)))), described(arrays, options)
    out_form, out = (None, None) if out is None else (forms.pop(), inputs.pop()._replace(writable=True))
    return BlockPlan(subscripts, options, forms, out_form, inputs, out)


def _read(entry: dict[str, Any], dtype: str) -> tuple[Form, TensorDescriptor]:
    if "shape" in entry:
        shape = tuple(field(entry, "shape", [int]))
        return shape, TensorDescriptor(range(len(shape)), shape, dtype)
    offsets = None if field(entry, "offsets", (list, type(None))) is None else field(entry, "offsets", [int])
    endless = np.broadcast_to(np.uint8(0), 2**63 - 1)
    structure = BlockTensor(
        endless, field(entry, "sections", [[int]]), field(entry, "blocks", [[int]]), offsets
    )._structure
    return structure, TensorDescriptor([0], [structure.length], dtype)


def of_document(
    document: plan_files.Document, source: plan_files.Source, device: str | None = None, constants: Any = ()
) -> Plan:
    """The path is kept. The tables are made again, for whatever device is here."""
    if not isinstance(constants, list | tuple) or constants:
        raise OptionError(f"{source} has no constants, so it takes no constants=")
    with plan_files.blaming(source):
        entries, dtype = field(document, "operands", [dict]), field(document, "dtype", str)
        terms = tuple(tuple(field(entry, "modes", [(str, int)])) for entry in entries)
        subscripts = terms, tuple(field(document, "output", [(str, int)]))
        tensors = [_read(entry, field(entry, "dtype", str)) for entry in entries]
        out = field(document, "out", (dict, type(None)))
        out_form = None if out is None else _read(out, dtype)[0]
        options = Options(
            dtype,
            field(document, "casting", str),
            optimize=field(document, "path", [[int]]),
            memory_limit=field(document, "memory_limit", (int, type(None))),
            device=field(document, "device", str),
            conj=field(document, "conj", [int]),
        )
        options, is_on_host = checked(options, len(entries)), field(document, "operands_on_host", bool)
    if device is None and is_missing_gpu(options.device):
        warnings.warn(f"{source} asks for a GPU that is not here; its path is kept", stacklevel=3)
        device = "auto"
    options = options if device is None else checked(options._replace(device=device), len(entries))
    forms, descriptors = [form for form, _ in tensors], [descriptor for _, descriptor in tensors]
    inputs = described(descriptors, options._replace(device="cpu") if is_on_host else options)
    try:
        return BlockPlan(subscripts, options, forms, out_form, inputs, None)
    except (SubscriptError, ShapeError, OptionError, DTypeError) as error:
        raise PlanFileError(f"{source} is damaged: {error}") from None
