"""The checks on a workspace that a user lends to a call."""

from collections.abc import Sequence
from typing import Any

from ..arrays import HOST, STORED, read_one
from ..core.errors import ArrayError, OptionError
from ..program.arena import ARENA_ALIGNMENT
from .scalars import BorrowedArray


def borrow_workspace(workspace: Any, needed: int, device: int, arrays: Sequence[Any]) -> BorrowedArray | None:
    """For a plan that needs so many bytes on `device`, called on these operands and out. None if it needs none."""
    owner, pointer, info = read_one(workspace)
    nbytes = info.layout.nbytes
    if nbytes < needed:
        raise OptionError(f"workspace has {nbytes} bytes but the plan needs {needed}")
    if not needed:
        return None
    is_dense = info.layout.reach == (0, nbytes) and not info.layout.may_self_overlap
    if not info.writable or not is_dense or info.adapter is STORED:
        raise ArrayError("workspace must be a writable array with no gaps")
    others = [read_one(array)[1:] for array in arrays]
    if info.device not in (device, *(other.device for _, other in others)):
        raise ArrayError(f"workspace must be where the plan runs, on {'cpu' if device == HOST else f'cuda:{device}'}")
    alignment = 16 if info.device == HOST else ARENA_ALIGNMENT
    if pointer % alignment:
        raise ArrayError(f"workspace must start at a multiple of {alignment} bytes, as a fresh array does")
    for address, other in others:
        low, high = other.layout.reach
        if other.device == info.device and pointer < address + high and address + low < pointer + nbytes:
            raise ArrayError("workspace overlaps an operand or out")
    return BorrowedArray(owner, pointer, info)
