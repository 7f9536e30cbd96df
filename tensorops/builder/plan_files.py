"""Plan files: versioned JSON with a checksum, for a plan of any kind. plans/README.md describes the format."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import store
from ..core.errors import PlanFileError, TensorOpsError
from ..core.options import check_choice
from ..core.units import format_bytes

FORMAT, VERSION = "tensorops plan", 5
KINDS = ("contraction", "blocks", "indexed", "function")
MAX_FILE_BYTES = 8 * 2**20
# The keys that each version added, with what their absence means.
_ADDED: dict[int, dict[str, Any]] = {
    2: {"semiring": "sum-product", "constants": []},
    3: {"groups": []},
    4: {"slices": [], "strip_exponent": False},
    5: {"kind": "contraction"},
}

Document = dict[str, Any]
Source = str | os.PathLike[str]  # names a file or a pickle in messages


def checksum(document: Document) -> str:
    content = json.dumps({key: value for key, value in document.items() if key != "checksum"}, sort_keys=True)
    return f"{zlib.crc32(content.encode()):08x}"


def to_json(kind: str, entries: Document, tables: tuple[str, ...] = ()) -> str:
    """The entries that `tables` names are lists, and get a line for each item."""
    document = {"format": FORMAT, "version": VERSION, "kind": kind, **entries}
    document["checksum"] = checksum(document)

    def laid_out(key: str, value: Any) -> str:
        is_table = key in tables and value
        return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]" if is_table else json.dumps(value)

    return "{\n" + ",\n".join(f'  "{key}": {laid_out(key, value)}' for key, value in document.items()) + "\n}\n"


def write(path: Source, text: str) -> None:
    content = text.encode()
    if len(content) > MAX_FILE_BYTES:
        raise PlanFileError(f"the plan would take more than a plan file's limit of {format_bytes(MAX_FILE_BYTES)}")
    try:
        store.save_file(Path(path), content)
    except OSError as error:  # It would name the file that is written aside.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def read(path: Source) -> Document:
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise PlanFileError(f"{path} is larger than a plan file's limit of {format_bytes(MAX_FILE_BYTES)}")
    return from_json(content, path)


def from_json(content: str | bytes, source: Source) -> Document:
    """The document, whole by its checksum, with the keys of the newest version."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise PlanFileError(f"{source} is not valid JSON, so it is damaged or is no plan: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise PlanFileError(f'{source} is not a tensorops plan: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise PlanFileError(
            f"{source} has format version {version}, and this release reads {VERSION}; upgrade tensorops"
        )
    with blaming(source):
        if version not in (1, *_ADDED) or document.get("checksum") != checksum(document):
            raise PlanFileError("its content does not match its version and checksum")
        for added in (keys for since, keys in _ADDED.items() if since > version):
            document |= added
        check_choice("kind", field(document, "kind", str), KINDS)
    return document


@contextmanager
def blaming(source: Source) -> Iterator[None]:
    """Reports what goes wrong while a document is read as damage to its source."""
    try:
        yield
    except (TensorOpsError, RecursionError) as error:
        raise PlanFileError(f"{source} is damaged: {error}") from None


def matches(value: Any, shape: Any) -> bool:
    """`shape` is a type or a tuple of types, [shape] for any list of that, or a longer list for exactly those."""
    if not isinstance(shape, list):
        return type(value) in (shape if isinstance(shape, tuple) else (shape,))
    if type(value) is not list or (len(shape) > 1 and len(value) != len(shape)):
        return False
    return all(map(matches, value, shape if len(shape) > 1 else shape * len(value)))


def field(entry: dict[str, Any], name: str, shape: Any) -> Any:
    if name not in entry:
        raise PlanFileError(f"{name!r} is missing")
    if not matches(entry[name], shape):
        raise PlanFileError(f"{name!r} cannot be {entry[name]!r:.60}")
    return entry[name]
