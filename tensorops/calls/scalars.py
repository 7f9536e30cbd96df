"""alpha and beta: numbers, or 0-d arrays that may lie on a GPU."""

import numbers
from typing import Any, NamedTuple

from ..arrays import HOST, ArrayInfo, read_one, to_host
from ..core import dtypes
from ..core.errors import DTypeError, OptionError
from ..core.problem import Scaling
from ..engines.base import DeviceScalar

_UNSCALED = _, _ONE, _ZERO = Scaling.NONE, 1, 0


class BorrowedArray(NamedTuple):
    """An array that a call uses besides its operands: a workspace, or a scalar on the device."""

    owner: Any
    pointer: int
    info: ArrayInfo


def scaling_of(alpha: Any, beta: Any, has_out: bool) -> tuple[Scaling, Any, Any]:
    """Each scalar comes back as a Python number or as BorrowedArray."""
    if alpha is _ONE and beta is _ZERO:  # The defaults; nearly every call.
        return _UNSCALED
    alpha, beta = _read(alpha, "alpha"), _read(beta, "beta")
    if beta != 0 and not has_out:
        raise OptionError("beta scales out, so it needs out")
    if isinstance(alpha, BorrowedArray) or isinstance(beta, BorrowedArray):
        return Scaling.DEVICE, alpha, beta
    return Scaling.BETA if beta != 0 else Scaling.ALPHA if alpha != 1 else Scaling.NONE, alpha, beta


def _read(value: Any, role: str) -> Any:
    if type(value) in (int, float, complex, bool, BorrowedArray):
        return value
    if not hasattr(value, "shape"):
        if not isinstance(value, numbers.Complex):
            raise DTypeError(f"{role} must be a number or a 0-d array, not {value!r:.80}")
        return value
    owner, pointer, info = read_one(value)
    layout = info.layout
    if layout.shape != ():
        raise DTypeError(f"{role} must be a number or a 0-d array, not an array of shape {layout.shape}")
    if info.device == HOST or layout.conj or layout.negated or not layout.is_regular:
        return to_host(value).item()
    return BorrowedArray(owner, pointer, info)


def fetched(scalar: Any) -> Any:
    """As a Python number, waiting for the device if it must."""
    if not isinstance(scalar, BorrowedArray):
        return scalar
    return to_host(scalar.owner[0] if isinstance(scalar.owner, tuple) else scalar.owner).item()


def for_engine(scalar: Any, dtype: str, role: str) -> Any:
    if not isinstance(scalar, BorrowedArray):
        return dtypes.scalar_for(scalar, dtype, role)
    given = scalar.info.layout.dtype
    if not dtypes.can_cast(given, dtype, "same_kind"):
        raise DTypeError(f"{role} is {given}, which does not fit a result of type {dtype}")
    return DeviceScalar(scalar.pointer, given)


def lies_within(scalar: Any, low: Any, high: Any) -> Any:
    """Whether a scalar on the device meets these ranges of addresses, where a kernel would overwrite it."""
    return isinstance(scalar, BorrowedArray) and (low < scalar.pointer + scalar.info.layout.itemsize) & (
        scalar.pointer < high
    )
