"""What a plan file holds of one contraction: its operation, and the planner's choices by name.

Loading plans anew and takes a saved choice only if the planner offers it, so no file can
make a kernel, a stride or a size that planning would not have made.
"""

from itertools import pairwise
from typing import NamedTuple

from ..core import dtypes
from ..core.descriptor import TensorDescriptor
from ..core.errors import PlanFileError
from ..core.groups import cut
from ..core.notation import MAX_MODES
from ..core.options import Options, check_choice
from ..program.steps import Choices, Slices
from . import plan_files
from .definition import PlanDefinition
from .options import checked
from .plan_files import Document, Source, blaming, field, matches
from .specification import OPERATORS, Specification, arithmetic_type


class Saved(NamedTuple):
    """The definition's descriptors have the strides and alignments that the plan was made for."""

    definition: PlanDefinition
    operands_on_host: bool
    environment: dict[str, str]
    choices: Choices  # with constants, the routes are those of the plan that is left once they are folded
    constants: tuple[int, ...] = ()
    groups: tuple[tuple[int, ...], ...] = ()  # for each input and then the output, how many modes each axis holds
    slices: Slices = ()


def tensor_entry(tensor: TensorDescriptor) -> Document:
    fields = ("modes", "extents", "strides", "alignment", "conjugated")
    return {"dtype": tensor._dtype, **{name: getattr(tensor, name) for name in fields}}


def to_json(saved: Saved) -> str:
    specification, options = saved.definition.specification, saved.definition.options
    entries = {
        "inputs": [tensor_entry(tensor) for tensor in specification.inputs],
        "output": tensor_entry(specification.output),
        **{name: getattr(specification, name) for name in ("dtype", "casting", "reduce", "combine", "any_order")},
        "semiring": specification.semiring,
        "constants": saved.constants,
        "groups": saved.groups,
        "strip_exponent": specification.strip_exponent,
        "slices": saved.slices,
        **{name: getattr(options, name) for name in ("precision", "device", "engine", "tune", "memory_limit")},
        "operands_on_host": saved.operands_on_host,
        "environment": saved.environment,
        "path": saved.choices.path,
        "routes": saved.choices.routes,
    }
    return plan_files.to_json("contraction", entries, tables=("inputs", "slices", "routes"))


def _type_name(entry: Document) -> str:
    check_choice("dtype", name := field(entry, "dtype", str), tuple(dtypes.ITEMSIZE))
    return name


def tensor_of(entry: Document) -> TensorDescriptor:
    modes, extents, strides = (
        field(entry, "modes", [(str, int)]),
        field(entry, "extents", [int]),
        field(entry, "strides", [int]),
    )
    tensor = TensorDescriptor(
        modes, extents, _type_name(entry), strides=strides, alignment=field(entry, "alignment", int)
    )
    return tensor.conj() if field(entry, "conjugated", bool) else tensor


def _groups(document: Document, tensors: tuple[TensorDescriptor, ...]) -> tuple[tuple[int, ...], ...]:
    if not (groups := field(document, "groups", [[int]])):
        return ()
    fit = (
        len(counts) <= MAX_MODES and min(counts, default=0) >= 0 and sum(counts) == len(tensor.modes)
        for counts, tensor in zip(groups, tensors)
    )
    if len(groups) != len(tensors) or not all(fit):
        raise PlanFileError(f"'groups' cannot be {groups!r:.60}")
    result = tensors[-1]._layout().compacted()
    for group in cut(list(zip(result.shape, result.strides)), groups[-1]):
        long = [(extent, stride) for extent, stride in group if extent > 1]
        is_apart = any(outer != extent * stride for (_, outer), (extent, stride) in pairwise(long))
        if len(group) > 1 and (document["any_order"] or (is_apart and result.nbytes)):
            raise PlanFileError("'groups' merges modes that do not lie together in the output")
    return tuple(map(tuple, groups))


def _interpret(document: Document) -> Saved:
    inputs, output = (
        tuple(map(tensor_of, field(document, "inputs", [dict]))),
        tensor_of(field(document, "output", dict)),
    )
    casting, reduce, combine = (field(document, name, str) for name in ("casting", "reduce", "combine"))
    check_choice("reduce", reduce, OPERATORS)
    check_choice("combine", combine, OPERATORS)
    dtype = arithmetic_type([tensor._dtype for tensor in inputs], output._dtype, _type_name(document), casting)
    any_order, semiring = field(document, "any_order", bool), field(document, "semiring", str)
    constants = field(document, "constants", [int])
    if constants != sorted(set(constants).intersection(range(len(inputs)))):
        raise PlanFileError(f"'constants' cannot be {constants!r:.60}")
    strips = field(document, "strip_exponent", bool)
    specification = Specification(inputs, output, dtype, casting, reduce, combine, any_order, semiring, strips)
    slices = field(document, "slices", [[int, [[(str, int), int]]]])
    path = tuple(map(tuple, field(document, "path", [[int, int]])))
    options = Options(
        optimize=path,
        precision=field(document, "precision", str),
        device=field(document, "device", str),
        engine=field(document, "engine", (str, type(None))),
        tune=field(document, "tune", bool),
        strip_exponent=strips,
    )
    limit, environment = field(document, "memory_limit", (int, type(None))), field(document, "environment", dict)
    if (limit is not None and not 0 <= limit < 2**63) or not matches(list(environment.values()), [str]):
        raise PlanFileError("'memory_limit' or 'environment' is out of range")
    choices = Choices(path, tuple(map(tuple, field(document, "routes", [[int, str]]))))
    on_host = field(document, "operands_on_host", bool)
    return Saved(
        PlanDefinition(specification, checked(options._replace(memory_limit=limit), 0)),
        on_host,
        environment,
        choices,
        tuple(constants),
        _groups(document, (*inputs, output)),
        tuple((step, tuple(map(tuple, sizes))) for step, sizes in slices),
    )


def of_document(document: Document, source: Source) -> Saved:
    with blaming(source):
        return _interpret(document)
