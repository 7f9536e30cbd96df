"""BlockTensor: an array of which only some blocks exist."""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import zip_longest
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from ...arrays import DeviceArray, to_device, to_host
from ...arrays.host import unwrapped
from ...arrays.torch_private import is_compiler_loaded
from ...core.blocks import Sections, Structure, check, checked_sections, whole_numbers
from ...core.errors import ArrayError, ShapeError

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The checked structures that a tensor or a cached call still holds.
_in_use: WeakValueDictionary[Any, Structure] = WeakValueDictionary()


def untraced(function: _Function) -> _Function:
    """Keep torch.compile out of the function. It would take the NumPy arrays of a structure for tensors."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if is_compiler_loaded():
            from ..autograd.for_dynamo import outside_the_graph

            return outside_the_graph(partial(function, **options), *arguments)
        return function(*arguments, **options)

    return cast(_Function, call)


class BlockTensor:
    """A tensor whose axes are cut into `sections`, and which is zero but for the `blocks` at these coordinates.

    `data` is a flat array with the blocks in C order, one after another or at `offsets`; or a list with an array for
    each block. It is not copied.
    """

    __slots__ = ("_data", "_structure")

    @untraced
    def __init__(self, data: Any, sections: Any, blocks: Any, offsets: Any = None) -> None:
        cuts = checked_sections(sections)
        coordinates = whole_numbers(blocks, "blocks", (len(cuts),))
        if offsets is not None and isinstance(data, list | tuple):
            raise ArrayError("offsets are places in a flat array, and data is a list of blocks")
        places = None if offsets is None else whole_numbers(offsets, "offsets", ()).tobytes()
        self._structure = _structure_of(cuts, len(coordinates), coordinates.tobytes(), places)
        self._data = _checked(data, self._structure)

    @property
    def data(self) -> Any:
        return self._data

    @property
    def sections(self) -> Sections:
        return self._structure.sections

    @property
    def blocks(self) -> np.ndarray:
        """A row of coordinates for each block. It cannot be written."""
        return _read_only(self._structure.blocks)

    @property
    def offsets(self) -> np.ndarray:
        """Where each block starts in flat data. It cannot be written."""
        return _read_only(self._structure.offsets)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._structure.shape

    @property
    def ndim(self) -> int:
        return len(self.sections)

    @property
    def dtype(self) -> Any:
        """As the data's library names it."""
        return self._data[0].dtype if type(self._data) is list else self._data.dtype

    @untraced
    def block(self, number: int) -> Any:
        """A view of the block at `blocks[number]`."""
        places = self._structure.places
        if not -len(places) <= operator.index(number) < len(places):
            raise IndexError(f"there is no block {number} among {len(places)}")
        if type(self._data) is list:
            return self._data[number]
        if isinstance(self._data, DeviceArray):
            raise ArrayError("a DeviceArray has no views of its parts; use with_data(data.to_numpy())")
        stretch, shape = places[number]
        return self._data[stretch].reshape(shape)

    @untraced
    def with_data(self, data: Any) -> "BlockTensor":
        """A tensor of the same structure."""
        structure = self._structure.packed if isinstance(data, list | tuple) else self._structure
        return tensor_of(structure, _checked(data, structure))

    @untraced
    def to_dense(self) -> Any:
        """A fresh array of the data's kind."""
        if isinstance(self._data, DeviceArray):
            return to_device(self.with_data(self._data.to_numpy()).to_dense(), self._data.device)
        values, places = packed_data(self), _dense_places(self._structure)
        size, library = int(np.prod(self.shape, dtype=object)), library_of(values)
        if library.__name__ == "torch":
            places = library.as_tensor(places, device=values.device)
            return values.new_zeros(size).index_put((places,), values).reshape(self.shape)
        dense = library.zeros_like(values, shape=size)
        if hasattr(dense, "at"):
            return dense.at[places].set(values).reshape(self.shape)
        dense[places] = values
        return dense.reshape(self.shape)

    @staticmethod
    @untraced
    def from_dense(array: Any, sections: Any) -> "BlockTensor":
        """A copy of those blocks of the array that are not all zero, in lexical order."""
        if isinstance(array, DeviceArray):
            on_host = BlockTensor.from_dense(array.to_numpy(), sections)
            return on_host.with_data(to_device(on_host.data, array.device))
        cuts, is_used = checked_sections(sections), to_host(array.detach() if hasattr(array, "detach") else array) != 0
        if len(cuts) != is_used.ndim:
            raise ShapeError(f"sections cuts {len(cuts)} axes but the array has shape {is_used.shape}")
        filled = [np.flatnonzero(own) for own in cuts]
        for axis, (own, numbers) in enumerate(zip(cuts, filled)):
            if sum(own) != is_used.shape[axis]:
                raise ShapeError(f"the sections of axis {axis} add up to {sum(own)}, not to {is_used.shape[axis]}")
            is_used = np.logical_or.reduceat(is_used, np.cumsum([0, *own])[numbers], axis)
        blocks = np.argwhere(is_used).astype(np.int64, order="C")
        for axis, numbers in enumerate(filled):
            blocks[:, axis] = numbers[blocks[:, axis]]
        structure = Structure(cuts, blocks)
        array = array if hasattr(array, "reshape") else np.asarray(array)
        return tensor_of(structure, array.reshape(-1)[_dense_places(structure)])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise ArrayError("only contract, plan and verify take a BlockTensor; use to_dense() for a dense array")

    def __reduce__(self) -> tuple[Any, ...]:
        offsets = self._structure.given_offsets if type(self._data) is not list else None
        return BlockTensor, (self._data, self.sections, self._structure.blocks, offsets)

    def __repr__(self) -> str:
        stored = f"{len(self.blocks)} block(s) with {self._structure.sizes.sum()} element(s)"
        return f"<BlockTensor {self.shape} {self.dtype}, {stored}>"


def tensor_of(structure: Structure, data: Any) -> BlockTensor:
    """For data that is known to fit."""
    tensor = object.__new__(BlockTensor)
    tensor._structure, tensor._data = structure, data
    return tensor


def _structure_of(sections: Sections, count: int, blocks: bytes, offsets: bytes | None) -> Structure:
    if (structure := _in_use.get(key := (sections, count, blocks, offsets))) is None:
        coordinates = np.frombuffer(blocks, np.int64).reshape(count, len(sections))
        structure = Structure(sections, coordinates, None if offsets is None else np.frombuffer(offsets, np.int64))
        check(structure)
        _in_use[key] = structure
    return structure


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _checked(data: Any, structure: Structure) -> Any:
    if isinstance(data, list | tuple):
        shapes = [shape for _, shape in structure.places]
        if len(data) != len(shapes):
            raise ShapeError(f"data lists {len(data)} array(s) for {len(shapes)} block(s)")
        if [getattr(array, "shape", None) for array in data] != shapes:
            _refuse_list(data, shapes, structure)
        return list(data) or np.zeros(0)
    shape = getattr(data, "shape", None) or getattr(data, "extents", None)
    if shape is None or len(shape) != 1:
        found = f"one of shape {tuple(shape)}" if shape else f"{data!r:.80}"
        raise ArrayError(f"data must be an array with one axis, or a list with an array for each block, not {found}")
    if shape[0] < structure.length:
        ends = (structure.offsets + structure.sizes) * (structure.sizes > 0)
        number = int(np.argmax(ends > shape[0]))
        raise ShapeError(
            f"data is too short: its axis 0 has {shape[0]} element(s), and the blocks need {structure.length}; "
            f"{structure.show(number)} ends at {ends[number]}"
        )
    return data


def _refuse_list(data: Sequence[Any], shapes: Sequence[tuple[int, ...]], structure: Structure) -> None:
    for number, (array, shape) in enumerate(zip(data, shapes)):
        if not hasattr(array, "shape"):
            raise ArrayError(f"entry {number} of data must be an array, not {array!r:.80}")
        if (own := tuple(array.shape)) != shape:
            axis = next(axis for axis, (extent, wanted) in enumerate(zip_longest(own, shape)) if extent != wanted)
            raise ShapeError(f"{structure.show(number)} has shape {own} but its sections give {shape}; see axis {axis}")


def library_of(array: Any) -> Any:
    """The module whose functions take this array."""
    for name, kind in (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array")):
        if isinstance(array, getattr(sys.modules.get(name), kind, ())):
            return sys.modules["jax.numpy" if name == "jax" else name]
    if not isinstance(array, np.ndarray | np.generic):
        raise ArrayError(
            f"blocks are cut and joined in NumPy, CuPy, PyTorch or JAX, and this is a {type(array).__name__}"
        )
    return np


def packed_data(tensor: BlockTensor) -> Any:
    """A flat array with just the blocks, one after another. It is a view if they lie so."""
    data, structure = tensor._data, tensor._structure
    if type(data) is not list and structure.is_packed:
        return data[: structure.length]
    if type(data) is not list:
        shifts = structure.offsets - structure.packed.offsets
        return data[np.arange(structure.packed.length) + shifts.repeat(structure.sizes)]
    libraries = {library_of(array) for array in {type(array): array for array in data}.values()}
    if len(libraries) > 1:
        raise ArrayError(
            f"the list of blocks mixes arrays of {' and '.join(sorted(own.__name__ for own in libraries))}"
        )
    if (library := libraries.pop()) is np:
        return np.concatenate([own if type(own) is np.ndarray else unwrapped(own) for own in data], axis=None)
    return library.concatenate([own.reshape(-1) for own in data])


def _dense_places(structure: Structure) -> np.ndarray:
    """Where each element of packed data lies in the flattened dense array."""
    places, owners = np.zeros(len(structure.blocks), np.int64), np.arange(len(structure.blocks))
    for axis, cuts in enumerate(structure.sections):
        starts, extents = np.cumsum([0, *cuts])[structure.blocks[owners, axis]], structure.shapes[owners, axis]
        firsts = places * sum(cuts) + starts - (extents.cumsum() - extents)
        places, owners = firsts.repeat(extents) + np.arange(extents.sum()), owners.repeat(extents)
    return places
