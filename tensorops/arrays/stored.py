"""HDF5 datasets, which have no address: programs read and write them a slice at a time."""

from typing import Any

from ..core import dtypes
from ..core.errors import ArrayError
from ..core.layout import Layout
from .adapter import HOST, ArrayInfo, Key
from .host import NumPyAdapter


class StoredAdapter(NumPyAdapter):
    name = "h5py"

    def read(self, array: Any) -> tuple[Any, int, Key]:
        if not array or array.shape is None:
            raise ArrayError("an HDF5 dataset is closed, or has no shape")
        # An address that no array has, and that one dataset always gets, so that an overlapping out is noticed.
        stand_in = -(2**62) + hash(array) % 2**19 * 2**42
        return array, stand_in, (self, array.shape, array.dtype, array.file.mode != "r")

    def describe(self, key: Key) -> ArrayInfo:
        _, shape, dtype, writable = key
        return ArrayInfo(self, Layout.dense(shape, dtypes.name_of(dtype)), HOST, writable)


STORED = StoredAdapter()
