"""The contractions that a command line names: by shapes, sizes, .npy files or a file of cases."""

import json
import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..api import views
from ..api.grouped import grouping_of, split_all
from ..arrays.host import out_of_host_memory
from ..core import dtypes, groups, notation
from ..core.descriptor import TensorDescriptor
from ..core.errors import OptionError, TensorOpsError
from ..core.notation import Term
from ..core.units import format_bytes

_MAX_FILE_BYTES = 64 * 2**20


class Case(NamedTuple):
    """The tensors and arrays have an axis for each mode, as other libraries take them."""

    name: str
    subscripts: str
    tensors: Sequence[TensorDescriptor]
    output: Term
    path: Any = None
    arrays: Sequence[np.ndarray] | None = None  # from .npy files; without them the operands are random
    field: str = ""  # the science that the case comes from, if its file says
    sizes: Mapping[str, int] | None = None
    grouping: groups.Grouping | None = None
    written: Sequence[TensorDescriptor] = ()  # the tensors, with the axes that the subscripts give them

    def merged(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The operands with the axes that the subscripts give them."""
        return list(map(views.merged, operands, self.grouping.inputs)) if self.grouping else operands

    @property
    def extents(self) -> dict[notation.Mode, int]:
        return notation.extents_of([t.modes for t in self.tensors], [t.extents for t in self.tensors])

    def scales(self) -> list[float]:
        """A factor for each random operand that gives every sum a variance of one, so that nothing overflows."""
        uses = Counter(mode for tensor in self.tensors for mode in set(tensor.modes))
        summed = ({m: n for m, n in zip(t.modes, t.extents) if m not in self.output} for t in self.tensors)
        return [math.prod(max(extent, 1) ** (-0.5 / uses[mode]) for mode, extent in own.items()) for own in summed]

    def operands(self) -> Sequence[np.ndarray]:
        """The arrays of the files, or else seeded random ones."""
        if self.arrays is not None:
            return self.arrays
        rng = np.random.default_rng(0)
        return [_random_array(rng, tensor, scale) for tensor, scale in zip(self.tensors, self.scales())]


def _random_array(rng: np.random.Generator, tensor: TensorDescriptor, scale: float) -> np.ndarray:
    kind, real_type = dtypes.KIND[tensor._dtype], "float64" if dtypes.part_size(tensor._dtype) > 4 else "float32"
    try:
        parts = rng.standard_normal((1 + (kind == "c"), *tensor.extents), np.dtype(real_type))
        values = (parts[0] + 1j * parts[1] if kind == "c" else parts[0]) * scale if kind in "fc" else abs(parts[0]) // 1
        return np.asarray(values).astype(tensor.dtype, copy=False)
    except MemoryError:
        raise out_of_host_memory(tensor._layout().nbytes) from None


def make_case(
    name: str, subscripts: str, shapes: Sequence[Sequence[int]], dtype: Any, path: Any = None, sizes: Any = None
) -> Case:
    written = [TensorDescriptor(range(len(shape)), shape, dtype) for shape in shapes]
    return _case(name, subscripts, written, sizes)._replace(path=path)


def _case(name: str, subscripts: str, written: Sequence[TensorDescriptor], sizes: Any) -> Case:
    if grouping := grouping_of(subscripts, written, sizes):
        terms, output = tuple(axes.modes for axes in grouping.inputs), grouping.output.modes
    else:
        terms, output = notation.parse(subscripts, [tensor.shape for tensor in written])
    split = split_all(written, grouping.inputs) if grouping else written
    tensors = [TensorDescriptor(term, t.extents, t._dtype, strides=t.strides) for term, t in zip(terms, split)]
    return Case(name, subscripts, tensors, output, sizes=sizes, grouping=grouping, written=written)


def _shape(text: str) -> tuple[int, ...]:
    extents = re.split(r"\s*[x,]\s*", text.strip("()[], "))
    if extents != [""] and not all(re.fullmatch("[0-9]{1,19}", extent) for extent in extents):
        raise OptionError(f"a shape is written like 2x3x4, or () for a scalar, not {text!r:.80}")
    return tuple(map(int, filter(None, extents)))


def _sizes(given: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for entry in _as_typed(" ".join(given)).replace(",", " ").split():
        if not (match := re.fullmatch("([^=]+)=([0-9]{1,19})", entry)):
            raise OptionError(f"a size is written like i=2, not {entry!r:.80}")
        sizes[match[1]] = int(match[2])
    return sizes


def _shapes_from_sizes(subscripts: str, sizes: Mapping[str, int]) -> list[list[int]]:
    if "..." in subscripts:
        raise OptionError("--sizes cannot tell what '...' stands for; pass --shapes")
    if groups.has_groups(subscripts):
        terms = groups.read(subscripts, groups.checked_sizes(sizes))[:-1]
    else:
        has_names, texts = any(len(mode) > 1 for mode in sizes), subscripts.partition("->")[0].split(",")
        terms = [[(mode,) for mode in (text.split() if has_names else text.replace(" ", ""))] for text in texts]
    if missing := sorted({mode for term in terms for group in term for mode in group} - sizes.keys()):
        raise OptionError(f"--sizes lacks {', '.join(missing):.200}")
    return [[math.prod(sizes[mode] for mode in group) for group in term] for term in terms]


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


def read_cases(file: str | Path, dtype: str | None = None, only: str = "") -> list[Case]:
    """The case named `only`, or else those whose name contains it. `dtype` replaces the types in the file."""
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
        # JSON can spell half of a surrogate pair, which no terminal or plot can show.
        name = str(entry.get("name", entry["expr"])).encode(errors="backslashreplace").decode()
        if only in name:
            try:
                own_type = dtype or entry.get("dtype", "float32")
                case = make_case(name, entry["expr"], shapes, own_type, entry.get("path"), entry.get("sizes"))
            except TensorOpsError as error:
                raise OptionError(f"{file}, case {number} ({name:.60}): {error}") from None
            cases.append(case._replace(field=str(entry.get("field", ""))))
    if not cases:
        raise OptionError(f"{file} has no case" + f" whose name contains {only!r}" * bool(only))
    return [case for case in cases if only and case.name == only] or cases


def _as_typed(argument: str) -> str:
    """An ASCII locale hands over each byte of another letter as a surrogate. Read those bytes as UTF-8."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise OptionError(f"{argument!a:.80} is neither in the locale's encoding nor in UTF-8") from None


def cases_of(given: Namespace) -> list[Case]:
    subscripts, has_groups = given.subscripts, groups.has_groups(given.subscripts)
    # Beside shapes or files, sizes tell how the groups split.
    only_splits = has_groups and (given.files or given.shapes)
    sources = sum(map(bool, (given.files, given.shapes, given.sizes and not only_splits, given.cases)))
    if subscripts and subscripts.endswith(".json") and not sources:
        return read_cases(subscripts, given.dtype, _as_typed(given.only))
    if sources != 1 or (subscripts is None) != bool(given.cases):
        raise OptionError("pass subscripts and then one of --shapes, --sizes and .npy files; or pass --cases alone")
    if given.cases:
        return read_cases(given.cases, given.dtype, _as_typed(given.only))
    subscripts, sizes = _as_typed(subscripts), _sizes(given.sizes or ())
    if not given.files:
        shapes = list(map(_shape, given.shapes)) if given.shapes else _shapes_from_sizes(subscripts, sizes)
        return [
            make_case(subscripts, subscripts, shapes, given.dtype or "float32", sizes=sizes if has_groups else None)
        ]
    arrays = list(map(_array, given.files))
    if given.dtype:
        arrays = [array.astype(dtypes.to_numpy(dtypes.name_of(given.dtype))) for array in arrays]
    written = [TensorDescriptor(range(x.ndim), x.shape, x.dtype, order="F" if np.isfortran(x) else "C") for x in arrays]
    case = _case(subscripts, subscripts, written, sizes or None)
    return [case._replace(arrays=split_all(arrays, case.grouping.inputs) if case.grouping else arrays)]
