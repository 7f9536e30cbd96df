"""Saved plans: versioned JSON that holds choices by name. plans/README.md describes the format.

Loading plans anew and takes a saved choice only if the planner offers it, so no file can
make a kernel, a stride or a size that planning would not have made.
"""

import json
import os
import zlib
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from .. import store
from ..core import dtypes
from ..core.descriptor import TensorDescriptor
from ..core.errors import PlanFileError, TensorOpsError
from ..core.groups import cut
from ..core.notation import MAX_MODES
from ..core.options import Options, check_choice
from ..core.units import format_bytes
from ..program.steps import Choices, Slices
from .definition import PlanDefinition
from .options import checked
from .specification import OPERATORS, Specification, arithmetic_type

FORMAT, VERSION = "tensorops plan", 4
MAX_FILE_BYTES = 8 * 2**20
# The keys that each version added, with what their absence means.
_ADDED: dict[int, dict[str, Any]] = {
    2: {"semiring": "sum-product", "constants": []},
    3: {"groups": []},
    4: {"slices": [], "strip_exponent": False},
}


class Saved(NamedTuple):
    """The definition's descriptors have the strides and alignments that the plan was made for."""

    definition: PlanDefinition
    operands_on_host: bool
    environment: dict[str, str]
    choices: Choices  # with constants, the routes are those of the plan that is left once they are folded
    constants: tuple[int, ...] = ()
    groups: tuple[tuple[int, ...], ...] = ()  # for each input and then the output, how many modes each axis holds
    slices: Slices = ()


def _checksum(document: dict[str, Any]) -> str:
    content = json.dumps({key: value for key, value in document.items() if key != "checksum"}, sort_keys=True)
    return f"{zlib.crc32(content.encode()):08x}"


def _tensor_entry(tensor: TensorDescriptor) -> dict[str, Any]:
    fields = ("modes", "extents", "strides", "alignment", "conjugated")
    return {"dtype": tensor._dtype, **{name: getattr(tensor, name) for name in fields}}


def to_json(saved: Saved) -> str:
    specification, options = saved.definition.specification, saved.definition.options
    # The lowest version that can hold the plan, so that earlier releases open it too.
    version = 4 if saved.slices or specification.strip_exponent else 3 if saved.groups else 2
    document = {
        "format": FORMAT,
        "version": version,
        "inputs": [_tensor_entry(tensor) for tensor in specification.inputs],
        "output": _tensor_entry(specification.output),
        **{name: getattr(specification, name) for name in ("dtype", "casting", "reduce", "combine", "any_order")},
        "semiring": specification.semiring,
        "constants": saved.constants,
        **({"groups": saved.groups} if version >= 3 else {}),
        **({"strip_exponent": specification.strip_exponent, "slices": saved.slices} if version >= 4 else {}),
        **{name: getattr(options, name) for name in ("precision", "device", "engine", "tune", "memory_limit")},
        "operands_on_host": saved.operands_on_host,
        "environment": saved.environment,
        "path": saved.choices.path,
        "routes": saved.choices.routes,
    }
    document["checksum"] = _checksum(document)

    def laid_out(key: str, value: Any) -> str:
        is_table = key in ("inputs", "slices", "routes") and value
        return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]" if is_table else json.dumps(value)

    return "{\n" + ",\n".join(f'  "{key}": {laid_out(key, value)}' for key, value in document.items()) + "\n}\n"


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    content = to_json(saved).encode()
    if len(content) > MAX_FILE_BYTES:
        raise PlanFileError(f"the plan would take more than a plan file's limit of {format_bytes(MAX_FILE_BYTES)}")
    try:
        store.save_file(Path(path), content)
    except OSError as error:  # It would name the file that is written aside.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _matches(value: Any, shape: Any) -> bool:
    """`shape` is a type or a tuple of types, [shape] for any list of that, or a longer list for exactly those."""
    if not isinstance(shape, list):
        return type(value) in (shape if isinstance(shape, tuple) else (shape,))
    if type(value) is not list or (len(shape) > 1 and len(value) != len(shape)):
        return False
    return all(map(_matches, value, shape if len(shape) > 1 else shape * len(value)))


def _field(entry: dict[str, Any], name: str, shape: Any) -> Any:
    if name not in entry:
        raise PlanFileError(f"{name!r} is missing")
    if not _matches(entry[name], shape):
        raise PlanFileError(f"{name!r} cannot be {entry[name]!r:.60}")
    return entry[name]


def _type_name(entry: dict[str, Any]) -> str:
    check_choice("dtype", name := _field(entry, "dtype", str), tuple(dtypes.ITEMSIZE))
    return name


def _tensor(entry: dict[str, Any]) -> TensorDescriptor:
    modes, extents, strides = (
        _field(entry, "modes", [(str, int)]),
        _field(entry, "extents", [int]),
        _field(entry, "strides", [int]),
    )
    tensor = TensorDescriptor(
        modes, extents, _type_name(entry), strides=strides, alignment=_field(entry, "alignment", int)
    )
    return tensor.conj() if _field(entry, "conjugated", bool) else tensor


def _groups(document: dict[str, Any], tensors: tuple[TensorDescriptor, ...]) -> tuple[tuple[int, ...], ...]:
    if not (groups := _field(document, "groups", [[int]])):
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


def _interpret(document: dict[str, Any]) -> Saved:
    inputs, output = tuple(map(_tensor, _field(document, "inputs", [dict]))), _tensor(_field(document, "output", dict))
    casting, reduce, combine = (_field(document, name, str) for name in ("casting", "reduce", "combine"))
    check_choice("reduce", reduce, OPERATORS)
    check_choice("combine", combine, OPERATORS)
    dtype = arithmetic_type([tensor._dtype for tensor in inputs], output._dtype, _type_name(document), casting)
    any_order, semiring = _field(document, "any_order", bool), _field(document, "semiring", str)
    constants = _field(document, "constants", [int])
    if constants != sorted(set(constants).intersection(range(len(inputs)))):
        raise PlanFileError(f"'constants' cannot be {constants!r:.60}")
    strips = _field(document, "strip_exponent", bool)
    specification = Specification(inputs, output, dtype, casting, reduce, combine, any_order, semiring, strips)
    slices = _field(document, "slices", [[int, [[(str, int), int]]]])
    path = tuple(map(tuple, _field(document, "path", [[int, int]])))
    options = Options(
        optimize=path,
        precision=_field(document, "precision", str),
        device=_field(document, "device", str),
        engine=_field(document, "engine", (str, type(None))),
        tune=_field(document, "tune", bool),
        strip_exponent=strips,
    )
    limit, environment = _field(document, "memory_limit", (int, type(None))), _field(document, "environment", dict)
    if (limit is not None and not 0 <= limit < 2**63) or not _matches(list(environment.values()), [str]):
        raise PlanFileError("'memory_limit' or 'environment' is out of range")
    choices = Choices(path, tuple(map(tuple, _field(document, "routes", [[int, str]]))))
    on_host = _field(document, "operands_on_host", bool)
    return Saved(
        PlanDefinition(specification, checked(options._replace(memory_limit=limit), 0)),
        on_host,
        environment,
        choices,
        tuple(constants),
        _groups(document, (*inputs, output)),
        tuple((step, tuple(map(tuple, sizes))) for step, sizes in slices),
    )


def read(path: str | os.PathLike[str]) -> Saved:
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise PlanFileError(f"{path} is larger than a plan file's limit of {format_bytes(MAX_FILE_BYTES)}")
    return from_json(content, path)


def from_json(content: str | bytes, path: str | os.PathLike[str]) -> Saved:
    """`path` names the source in errors."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise PlanFileError(f"{path} is not valid JSON, so it is damaged or is no plan: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise PlanFileError(f'{path} is not a tensorops plan: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise PlanFileError(f"{path} has format version {version}, and this release reads {VERSION}; upgrade tensorops")
    try:
        if version not in (1, *_ADDED) or document.get("checksum") != _checksum(document):
            raise PlanFileError("its content does not match its version and checksum")
        for added in (keys for since, keys in _ADDED.items() if since > version):
            document |= added
        return _interpret(document)
    except (TensorOpsError, RecursionError) as error:
        raise PlanFileError(f"{path} is damaged: {error}") from None
