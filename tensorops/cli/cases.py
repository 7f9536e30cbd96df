"""The contractions that a command line names: by shapes, sizes, .npy files or a file of cases."""

import json
import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..arrays.host import out_of_host_memory
from ..core import dtypes, notation
from ..core.descriptor import TensorDescriptor
from ..core.errors import OptionError, TensorOpsError
from ..core.notation import Term
from ..core.units import format_bytes

_MAX_FILE_BYTES = 64 * 2**20


class Case(NamedTuple):
    name: str
    subscripts: str
    tensors: Sequence[TensorDescriptor]
    output: Term
    path: Any = None
    arrays: Sequence[np.ndarray] | None = None

    def operands(self) -> Sequence[np.ndarray]:
        """Those of the files, or else seeded random ones, scaled so that every sum keeps its size."""
        if self.arrays is not None:
            return self.arrays
        rng, uses = np.random.default_rng(0), Counter(mode for t in self.tensors for mode in set(t.modes))
        operands = []
        for tensor in self.tensors:
            summed = {m: max(extent, 1) for m, extent in zip(tensor.modes, tensor.extents) if m not in self.output}
            scale = math.prod(extent ** (-0.5 / uses[mode]) for mode, extent in summed.items())
            kind, real_type = (
                dtypes.KIND[tensor._dtype],
                "float64" if dtypes.part_size(tensor._dtype) > 4 else "float32",
            )
            try:
                parts = rng.standard_normal((1 + (kind == "c"), *tensor.extents), np.dtype(real_type))
                values = (
                    (parts[0] + 1j * parts[1] if kind == "c" else parts[0]) * scale
                    if kind in "fc"
                    else abs(parts[0]) // 1
                )
                operands.append(np.asarray(values).astype(tensor.dtype, copy=False))
            except MemoryError:
                raise out_of_host_memory(tensor._layout().nbytes) from None
        return operands


def _case(name: str, subscripts: str, shapes: Sequence[Sequence[int]], dtype: Any, path: Any = None) -> Case:
    terms, output = notation.parse(subscripts, shapes)
    return Case(name, subscripts, [TensorDescriptor(t, shape, dtype) for t, shape in zip(terms, shapes)], output, path)


def _shape(text: str) -> tuple[int, ...]:
    extents = re.split(r"\s*[x,]\s*", text.strip("()[], "))
    if extents != [""] and not all(re.fullmatch("[0-9]{1,19}", extent) for extent in extents):
        raise OptionError(f"a shape is written like 2x3x4, or () for a scalar, not {text!r:.80}")
    return tuple(map(int, filter(None, extents)))


def _shapes_from_sizes(subscripts: str, given: Sequence[str]) -> list[list[int]]:
    sizes = {}
    for entry in " ".join(given).replace(",", " ").split():
        if not (match := re.fullmatch("([^=]+)=([0-9]{1,19})", entry)):
            raise OptionError(f"a size is written like i=2, not {entry!r:.80}")
        sizes[match[1]] = int(match[2])
    if "..." in subscripts:
        raise OptionError("--sizes cannot tell what '...' stands for; pass --shapes")
    has_names = any(len(mode) > 1 for mode in sizes)
    terms = [term.split() if has_names else term.replace(" ", "") for term in subscripts.partition("->")[0].split(",")]
    if missing := sorted({mode for term in terms for mode in term} - sizes.keys()):
        raise OptionError(f"--sizes lacks {', '.join(missing):.200}")
    return [[sizes[mode] for mode in term] for term in terms]


def _array(file: str) -> np.ndarray:
    with open(file, "rb") as stream:
        start = stream.read(len(np.lib.format.MAGIC_PREFIX))
    if start != np.lib.format.MAGIC_PREFIX:
        what = "an .npz archive; pass its arrays as .npy files" if start[:2] == b"PK" else "not an .npy file"
        raise OptionError(f"{file} is {what}")
    try:
        array = np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise OptionError(f"{file} is cut short, or does not hold numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        raise OptionError(f"{file} holds {array.dtype}, which is not a type of number that an .npy file can name")
    return array


def _read_cases(file: str, dtype: str | None, only: str) -> list[Case]:
    if Path(file).stat().st_size > _MAX_FILE_BYTES:
        raise OptionError(f"{file} is larger than a case file's limit of {format_bytes(_MAX_FILE_BYTES)}")
    try:
        entries = json.loads(Path(file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{file} is not valid JSON: {error}") from None
    cases = []
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        shapes = entry.get("shapes") if isinstance(entry, dict) else None
        if (
            not isinstance(shapes, list)
            or not all(isinstance(s, list) for s in shapes)
            or type(entry.get("expr")) is not str
        ):
            raise OptionError(f'{file}, case {number}: expected such as {{"expr": "ij->ji", "shapes": [[2, 3]]}}')
        if only in (name := str(entry.get("name", entry["expr"]))):
            try:
                cases.append(
                    _case(name, entry["expr"], shapes, dtype or entry.get("dtype", "float32"), entry.get("path"))
                )
            except TensorOpsError as error:
                raise OptionError(f"{file}, case {number} ({name:.60}): {error}") from None
    if not cases:
        raise OptionError(f"{file} has no case" + f" whose name contains {only!r}" * bool(only))
    return [case for case in cases if only and case.name == only] or cases


def cases_of(given: Namespace) -> list[Case]:
    subscripts, sources = given.subscripts, sum(map(bool, (given.files, given.shapes, given.sizes, given.cases)))
    if subscripts and subscripts.endswith(".json") and not sources:
        return _read_cases(subscripts, given.dtype, given.only)
    if sources != 1 or (subscripts is None) != bool(given.cases):
        raise OptionError("pass subscripts and then one of --shapes, --sizes and .npy files; or pass --cases alone")
    if given.cases:
        return _read_cases(given.cases, given.dtype, given.only)
    if not given.files:
        shapes = list(map(_shape, given.shapes)) if given.shapes else _shapes_from_sizes(subscripts, given.sizes)
        return [_case(subscripts, subscripts, shapes, given.dtype or "float32")]
    arrays = list(map(_array, given.files))
    if given.dtype:
        arrays = [array.astype(dtypes.to_numpy(dtypes.name_of(given.dtype))) for array in arrays]
    terms, output = notation.parse(subscripts, [array.shape for array in arrays])
    tensors = [
        TensorDescriptor(term, array.shape, array.dtype, order="F" if np.isfortran(array) else "C")
        for term, array in zip(terms, arrays)
    ]
    return [Case(subscripts, subscripts, tensors, output, arrays=arrays)]
