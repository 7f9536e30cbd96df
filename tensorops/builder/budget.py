"""How much memory a call may take, and which of its arrays must therefore be streamed."""

from collections.abc import Sequence

from ..arrays import HOST, STORED, ArrayAdapter, ArrayInfo
from ..core.process_limits import free_host_bytes
from ..cuda.device import get_device

# Less than this is taken to be there, without asking.
SURELY_FREE_BYTES = 64 * 2**20
# Under a lower limit the pieces would be too small to move, so host arrays are copied whole, as operands.
_LEAST_STREAMING_BYTES = 64 * 2**10
_DATASET_BYTES = 2**30
# The driver loads each library's kernels on first use, and fails if a plan has left it no memory for that.
_DRIVER_BYTES = 2**28


def room(device: int, allocator: ArrayAdapter) -> int:
    """Bytes that could be allocated now, less a tenth for fragmentation, or on a GPU what the driver needs."""
    if device == HOST:
        return free_host_bytes() * 9 // 10
    free = get_device(device).free_bytes() + allocator.cached_bytes(device)
    return min(free * 9 // 10, max(free - _DRIVER_BYTES, free // 2))


def apportion(
    arrays: Sequence[ArrayInfo], device: int, limit: int | None, allocator: ArrayAdapter
) -> tuple[tuple[int, ...], int | None]:
    """The positions of the arrays to stream, among the operands and the result, and the limit on the workspace."""
    away = [n for n, array in enumerate(arrays) if array.adapter is STORED or array.device == HOST != device]
    nbytes = sum(arrays[n].layout.nbytes for n in away)
    if any(array.adapter is STORED for array in arrays):
        return tuple(away), min(room(device, allocator), _DATASET_BYTES) if limit is None else limit
    if limit is None:
        is_crowded = nbytes > SURELY_FREE_BYTES and 2 * nbytes > room(device, allocator)
        return (tuple(away), room(device, allocator) // 2) if is_crowded else ((), None)
    if limit < _LEAST_STREAMING_BYTES:
        return (), limit
    return (tuple(away), limit) if 2 * nbytes > limit else ((), limit - nbytes)
