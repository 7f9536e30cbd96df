"""Arrays that lie in files, where `out` can overlap an operand although their addresses differ."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..core.errors import unless_the_system_refuses
from ..core.layout import FULL_ALIGNMENT, Layout
from .adapter import HOST, ArrayInfo, host_viewer
from .stored import STORED

# A larger copy goes to a temporary file, since an array in a file may not fit memory or memory_limit.
_PIECE_BYTES = 2**16
_MOST_NESTED = 8
_MAPS, _PAGES = "/proc/self/maps", "/proc/self/pagemap"
_IS_PRESENT, _IS_IN_A_FILE = 1 << 63, 1 << 61  # in an entry of Linux's pagemap


class _Region(NamedTuple):
    file: Hashable  # an inode, a dataset, or None for a place that could not be found
    low: float = 0
    high: float = math.inf
    origin: int | None = None  # in a mapping: the address at which the file would start

    def meets(self, other: "_Region") -> bool:
        """Two regions of one mapping do not count, because their addresses already tell."""
        if self.file is None or other.file is None:
            return True
        is_one_mapping = self.origin is not None and self.origin == other.origin
        return self.file == other.file and self.low < other.high and other.low < self.high and not is_one_mapping


class _Mapping(NamedTuple):
    start: int
    end: int
    inode: int
    offset: int


_known: WeakKeyDictionary[mmap.mmap, list[_Mapping] | None] = WeakKeyDictionary()


def _root(owner: Any) -> Any:
    """The object that has allocated or mapped the memory, as far as it can be followed."""
    while True:
        base = owner.base if isinstance(owner, np.ndarray) else owner.obj if isinstance(owner, memoryview) else None
        if base is None:
            return owner
        owner = base


def may_lie_in_a_file(owner: Any) -> bool:
    """A quick test of a host array or a dataset. It is false for memory that NumPy or PyTorch has allocated."""
    root = _root(owner)
    if isinstance(root, np.ndarray):
        return not root.flags.owndata
    if hasattr(root, "untyped_storage"):
        return not root.untyped_storage().resizable()
    return not isinstance(root, bytes | bytearray)


def _is_anonymous(address: int) -> bool:
    """Whether the page is known to belong to no file, which is far quicker to learn than the list of mappings."""
    ctypes.string_at(address, 1)  # Only a page that has been touched has flags.
    with unless_the_system_refuses(), open(_PAGES, "rb", buffering=0) as pages:
        entry = int.from_bytes(os.pread(pages.fileno(), 8, address // mmap.PAGESIZE * 8), sys.byteorder)
        return entry & (_IS_PRESENT | _IS_IN_A_FILE) == _IS_PRESENT
    return False


def _mappings(low: int, high: int) -> list[_Mapping] | None:
    """List the files that are mapped between two addresses. None on a system that does not tell."""
    with unless_the_system_refuses(), open(_MAPS, "rb") as listing:
        spans = ((*row[0].split(b"-"), row[4], row[2]) for row in map(bytes.split, listing) if row[4] != b"0")
        every = (_Mapping(int(start, 16), int(end, 16), int(inode), int(at, 16)) for start, end, inode, at in spans)
        return [mapping for mapping in every if mapping.start < high and low < mapping.end]
    return None


def _mapped_regions(owner: Any, low: int, high: int) -> list[_Region]:
    if low == high or not may_lie_in_a_file(owner):
        return []
    if isinstance(root := _root(owner), mmap.mmap):
        if not any(known.start <= low < known.end for known in _known.get(root) or ()):
            start = np.frombuffer(root, np.uint8).ctypes.data
            _known[root] = _mappings(start, start + len(root))
        mappings = _known[root]
    else:
        mappings = [] if _is_anonymous(low) else _mappings(low, high)
    if mappings is None:
        return [_Region(None)]
    origins = ((m, m.start - m.offset) for m in mappings if m.start < high and low < m.end)
    return [_Region(m.inode, max(low, m.start) - origin, min(high, m.end) - origin, origin) for m, origin in origins]


def _dataset_regions(dataset: Any, depth: int = 0) -> Iterator[_Region]:
    yield _Region(("dataset", hash(dataset)))
    if dataset.is_virtual:
        for file_name, name in {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}:
            yield from _source_regions(dataset, file_name, name, depth + 1)
    elif dataset.external:
        is_prefixed = dataset.id.get_access_plist().get_efile_prefix()
        for path, offset, nbytes in dataset.external:
            if is_prefixed or os.path.exists(path):
                yield _Region(None) if is_prefixed else _Region(os.stat(path).st_ino, offset, offset + nbytes)
    elif dataset.file.driver == "sec2" and (offset := dataset.id.get_offset()) is not None:
        yield _Region(os.fstat(dataset.file.id.get_vfd_handle()).st_ino, offset, offset + dataset.nbytes)


def _source_regions(virtual: Any, file_name: str, name: str, depth: int) -> Iterator[_Region]:
    """List the regions of one source of a virtual dataset, in each place where HDF5 would look for it."""
    import h5py

    if depth > _MOST_NESTED or "%" in file_name + name:  # With a percent sign, the names are patterns.
        yield _Region(None)
    elif file_name == ".":
        yield from _dataset_regions(virtual.file[name], depth) if name in virtual.file else ()
    elif virtual.id.get_access_plist().get_virtual_prefix() or os.environ.get("HDF5_VDS_PREFIX"):
        yield _Region(None)
    else:
        folders, tails = ("", os.path.dirname(virtual.file.filename)), (file_name, os.path.basename(file_name))
        paths = {os.path.abspath(os.path.join(folder, tail)) for folder in folders for tail in tails}
        for path in filter(os.path.exists, paths):
            try:
                with h5py.File(path, "r") as file:
                    yield from _dataset_regions(file[name], depth) if name in file else ()
            except OSError:
                yield _Region(None)


def _regions(owner: Any, pointer: int, array: ArrayInfo) -> list[_Region]:
    if array.device != HOST:
        return []
    if array.adapter is STORED:
        return list(_dataset_regions(owner))
    low, high = array.layout.reach
    return _mapped_regions(owner, pointer + low, pointer + high)


def _spare(nbytes: int) -> np.ndarray:
    if nbytes <= _PIECE_BYTES:
        return np.empty(nbytes, np.uint8)
    import tempfile

    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # Otherwise a full disk would kill the process as it writes.
            os.posix_fallocate(file.fileno(), 0, nbytes)
        return np.memmap(file, np.uint8, "w+", shape=nbytes)


def _copy(owner: Any, pointer: int, array: ArrayInfo) -> tuple[np.ndarray, int]:
    """Memory with the same values in the same layout, and the address of its first element."""
    layout: Layout = array.layout
    low, high = layout.reach
    spare = _spare(high - low + FULL_ALIGNMENT)
    address = spare.ctypes.data - low
    address += (layout.alignment - address) % FULL_ALIGNMENT
    view = host_viewer(layout)
    if array.adapter is STORED:
        owner.read_direct(view(address))
    else:
        view(address)[...] = view(pointer)
    return spare, address


def set_aside(owners: Sequence[Any], pointers: Sequence[int], arrays: Sequence[ArrayInfo]) -> dict[int, Any]:
    """By position: a copy and its address, for each operand that shares bytes of a file with `out`, which is last."""
    written = _regions(owners[-1], pointers[-1], arrays[-1])
    copies = {}
    for position, operand in enumerate(zip(owners[:-1], pointers, arrays) if written else ()):
        # An operand that is `out` itself has been noticed by its address.
        if operand[1] != pointers[-1] and any(own.meets(other) for own in _regions(*operand) for other in written):
            copies[position] = _copy(*operand)
    return copies
