"""What tensorops needs from each family of arrays."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from ..core import dtypes
from ..core.layout import FULL_ALIGNMENT, Layout
from ..cuda import memory, streams
from ..cuda.device import get_device

HOST = -1
# Indexed by the low bits of an address.
ALIGNMENTS = tuple(low & -low or FULL_ALIGNMENT for low in range(FULL_ALIGNMENT))
LOW_BITS = FULL_ALIGNMENT - 1

# What a call compares, in the framework's own terms because that is quickest. It starts with the ArrayAdapter.
Key = tuple[Any, ...]
# Given a stream, makes a fresh array and tells its address.
Maker = Callable[[int], tuple[Any, int]]


class Allocator(NamedTuple):
    """How the compiled path makes a dense array, on the host or the current GPU."""

    make: Callable[[tuple[int, ...], tuple[int, ...], Any], Any]  # from a shape, strides in elements, and `dtype`
    dtype: Any
    shortage: type[Exception]  # what `make` raises when memory is short
    finish: Callable[[Any], Any] | None = None  # from the filled array to what the user gets


class ArrayInfo(NamedTuple):
    """An array without its data."""

    adapter: "ArrayAdapter"
    layout: Layout
    device: int
    writable: bool = True


class Column(NamedTuple):
    """One operand of every member of a batch."""

    owners: Sequence[Any]
    pointers: Sequence[int]
    signature: Key  # equal for columns that differ only in their addresses


class ArrayAdapter:
    name = ""
    # The result's adapter is the one of highest rank among those on the device that decides.
    rank = 0
    # Whether arrays are always ready on the current stream, and freed in its order.
    follows_current_stream = False
    # Whether the compiled path reads and makes these arrays.
    has_compiled_path = False
    c_order_only = False
    why_read_only = "is not"

    def read(self, array: Any) -> tuple[Any, int, Key]:
        """An object that keeps the memory alive, the first element's address, and a key."""
        raise NotImplementedError

    def describe(self, key: Key) -> ArrayInfo:
        raise NotImplementedError

    def outline(self, array: Any) -> tuple[int, ArrayInfo]:
        """The address and description of an array whose values will not be read."""
        _, pointer, key = self.read(array)
        return pointer, key[0].describe(key)

    def read_column(self, arrays: Sequence[Any]) -> Column:
        """Many arrays of one Python type, which an adapter may know how to read more quickly together."""
        owners, pointers, keys = zip(*map(self.read, arrays))
        return Column(owners, pointers, (self, keys))

    def column_keys(self, signature: Key) -> Sequence[Key]:
        """Keys for the arrays of a column. Their alignments may be too hopeful."""
        return signature[1]

    def column_maker(self, layouts: Sequence[Layout], device: int) -> Callable[[int], tuple[list[Any], Sequence[int]]]:
        """Given a stream, makes fresh arrays and tells their addresses. Those of one layout are fully aligned."""
        return self.separate_maker(layouts, device)

    def separate_maker(
        self, layouts: Sequence[Layout], device: int
    ) -> Callable[[int], tuple[list[Any], Sequence[int]]]:
        """The same, with an allocation for each."""
        makers = {layout: self.maker(layout, device) for layout in set(layouts)}

        def make(stream: int) -> tuple[list[Any], Sequence[int]]:
            arrays, pointers = zip(*[makers[layout](stream) for layout in layouts])
            return list(arrays), pointers

        return make

    def note_all_written(self, outs: Sequence[Any], owners: Sequence[Any], stream: int) -> None:
        for out, owner in zip(outs, owners):
            self.note_written(out, owner, stream)

    def maker(self, layout: Layout, device: int) -> Maker:
        raise NotImplementedError

    def allocator(self, layout: Layout, device: int) -> Allocator:
        """For arrays whose axes lie in the order of this layout's. Its numbers may be formulas."""
        raise NotImplementedError

    def scratch_maker(self, nbytes: int, device: int) -> Maker:
        return self.maker(Layout.dense((nbytes,), "uint8"), device)

    def cached_bytes(self, device: int) -> int:
        """What this adapter's allocator has taken from a GPU and does not use."""
        with get_device(device).current():
            return memory.cached_bytes(get_device(device))

    def adopt(self, result: Any, stream: int) -> None:
        """Called once the work that fills a fresh `result` is queued on `stream`."""

    def finish(self, result: Any) -> Any:
        """What the user receives, given what `maker` made."""
        return result

    def note_written(self, out: Any, owner: Any, stream: int) -> None:
        """Called once the work that writes `out`, through what `read` gave, is queued on `stream`."""

    def current_stream(self, device: int) -> int:
        return streams.current_stream(device)

    def home_stream(self, owner: Any, device: int) -> int:
        """The stream on which the array is ready."""
        return self.current_stream(device)

    def allocating_on(self, stream: int, device: int) -> AbstractContextManager[Any]:
        return nullcontext()


def host_viewer(layout: Layout) -> Callable[[int], np.ndarray]:
    """A function that lays a NumPy array over host memory at an address. It does not keep the memory alive."""
    dtype = dtypes.to_numpy(layout.dtype)
    dtype = dtype.newbyteorder() if layout.swapped else dtype
    shape, strides, (low, high) = layout.shape, layout.byte_strides, layout.reach
    if 0 in shape:
        return lambda pointer: np.empty(shape, dtype)
    span: Callable[[int], Any] = (ctypes.c_char * (high - low)).from_address
    return lambda pointer: np.ndarray(shape, dtype, span(pointer + low), -low, strides)
