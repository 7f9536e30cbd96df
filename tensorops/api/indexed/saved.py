"""What a plan file holds of a contraction with indices. docs/indices.md describes the keys."""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...builder import plan_files
from ...builder.options import checked
from ...builder.plan_files import Document, Source, blaming, field
from ...core import dtypes
from ...core.descriptor import TensorDescriptor
from ...core.errors import PlanFileError
from ...core.layout import Layout
from ...core.options import Options, check_choice

KIND = "indexed"
# A small file must not unpack to any size.
_MOST_POSITIONS = 2**27
_NOTHING = type(None)
_OPTIONS = {
    "dtype": (str, _NOTHING),
    "casting": str,
    "order": str,
    "memory_limit": (int, _NOTHING),
    "precision": str,
    "device": str,
    "engine": (str, _NOTHING),
    "conj": [int],
}


class SavedIndex(NamedTuple):
    shape: Sequence[int]
    size: int
    positions: np.ndarray | None  # None if each call passes its own


class Saved(NamedTuple):
    subscripts: str
    inputs: Sequence[Layout]
    dtype: str  # the result's
    options: Options
    operands_on_host: bool
    indices: Mapping[str, SavedIndex]


def _packed(positions: np.ndarray) -> str:
    """All the lowest bytes come first, and so on. The high ones then take next to no room."""
    planes = positions.astype("<i4").reshape(-1, 1).view(np.uint8).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def _unpacked(text: str, shape: Sequence[int]) -> np.ndarray:
    count = math.prod(shape)
    try:
        planes = np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), 4 * count + 1), np.uint8)
        return np.ascontiguousarray(planes.reshape(4, count).T).view("<i4").reshape(shape)
    except (ValueError, zlib.error):
        raise PlanFileError(f"'positions' do not fill the shape {tuple(shape)}") from None


def _check_count(shapes: Sequence[Sequence[int]]) -> None:
    if sum(map(math.prod, shapes)) > _MOST_POSITIONS or any(extent < 0 for shape in shapes for extent in shape):
        raise PlanFileError(f"a plan's indices must have from 0 to {_MOST_POSITIONS:,} positions in all")


def to_json(saved: Saved) -> str:
    _check_count([index.shape for index in saved.indices.values()])
    optimize = saved.options.optimize
    layouts = [layout if layout.is_regular else layout.compacted() for layout in saved.inputs]
    entries = {
        "subscripts": saved.subscripts,
        "inputs": [
            {"dtype": x.dtype, "extents": x.shape, "strides": x.strides, "alignment": x.alignment} for x in layouts
        ],
        "result_dtype": saved.dtype,
        **{name: getattr(saved.options, name) for name in _OPTIONS},
        # An optimiser is code, which no file holds.
        "optimize": optimize if isinstance(optimize, str | bool) or type(optimize) is tuple else "auto",
        "operands_on_host": saved.operands_on_host,
        "indices": [
            {"name": name, "shape": shape, "size": size, "positions": None if positions is None else _packed(positions)}
            for name, (shape, size, positions) in saved.indices.items()
        ],
    }
    return plan_files.to_json(KIND, entries, tables=("inputs", "indices"))


def _type_name(entry: Document, key: str) -> str:
    check_choice(key, name := field(entry, key, str), tuple(dtypes.ITEMSIZE))
    return name


def _layout(entry: Document) -> Layout:
    extents, strides, alignment = (
        field(entry, "extents", [int]),
        field(entry, "strides", [int]),
        field(entry, "alignment", int),
    )
    return TensorDescriptor(
        range(len(extents)), extents, _type_name(entry, "dtype"), strides=strides, alignment=alignment
    )._layout()


def of_document(document: Document, source: Source) -> Saved:
    with blaming(source):
        inputs, entries = list(map(_layout, field(document, "inputs", [dict]))), field(document, "indices", [dict])
        _check_count([field(entry, "shape", [int]) for entry in entries])
        indices = {}
        for entry in entries:
            text, shape = field(entry, "positions", (str, _NOTHING)), entry["shape"]
            positions = None if text is None else _unpacked(text, shape)
            indices[field(entry, "name", str)] = SavedIndex(shape, field(entry, "size", int), positions)
        options = Options(**{name: field(document, name, shape) for name, shape in _OPTIONS.items()})
        options = checked(options._replace(optimize=field(document, "optimize", (str, bool, list))), len(inputs))
        on_host, dtype = field(document, "operands_on_host", bool), _type_name(document, "result_dtype")
        return Saved(field(document, "subscripts", str), inputs, dtype, options, on_host, indices)
