"""verify: one contraction checked against NumPy."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy import einsum as numpy_einsum  # Bound now, since a program may put ours in its place.

from ..arrays import to_host
from ..core import dtypes, notation
from ..core.errors import OptionError
from ..core.notation import Term
from ..core.semirings import ORDINARY
from .blocks import BlockTensor
from .contraction import contract
from .grouped import grouping_of, split_all
from .indexed import has_indices

# Past this, or past its 52 labels, NumPy's one loop gives way to NumPy's steps along a path.
_ONE_LOOP_TERMS = 10**8
# Long doubles have no BLAS, so a second opinion on more arithmetic than this would take minutes.
_MOST_LONG_DOUBLE_FLOPS = 10**10
_ROUNDING = {"bf16": 2.0**-7, "tf32": 2.0**-10, "fp16": 2.0**-10, "full": 0.0}


@dataclass(frozen=True)
class Verification:
    """`error` is relative, in the 2-norm; `tolerance` is what rounding can explain, 0 for integers."""

    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok


def _values(tensor: Any) -> np.ndarray:
    return to_host(tensor.to_dense() if isinstance(tensor, BlockTensor) else tensor)


def _limits(dtype: str) -> Any:
    if dtype == "bfloat16":
        import ml_dtypes

        return ml_dtypes.finfo(ml_dtypes.bfloat16)
    return np.finfo(dtype)


def _scaled_sizes(values: np.ndarray) -> tuple[np.ndarray, int]:
    """The finite magnitudes, divided by a power of two so that squaring them cannot overflow; and that power."""
    values = np.where(np.isfinite(values), values, 0).astype(np.result_type(values, np.float64))
    power = int(np.frexp(max(np.abs(part).max(initial=0) for part in (values.real, values.imag)))[1])
    sizes = np.hypot(np.ldexp(values.real, -power), np.ldexp(values.imag, -power))
    return np.asarray(sizes, np.float64), power


def _log_norm(values: np.ndarray) -> float:
    """In base 2. The norm itself may be too large or too small for any float."""
    sizes, power = _scaled_sizes(values)
    return float(np.log2(np.linalg.norm(sizes.ravel()))) + power


class _Reference:
    """What a call should give. The arrays already have the type of its arithmetic."""

    def __init__(
        self, terms: Sequence[Term], output: Term, arrays: Sequence[np.ndarray], alpha: Any, beta: Any, old: Any
    ) -> None:
        from opt_einsum import get_symbol

        self._arrays, self._alpha, self._beta, self._old = arrays, alpha, beta, old
        extents = notation.extents_of(terms, [array.shape for array in arrays])
        symbols = {mode: get_symbol(number) for number, mode in enumerate(extents)}
        *inputs, result = ("".join(symbols[mode] for mode in term) for term in (*terms, output))
        self._subscripts = ",".join(inputs) + "->" + result
        self._is_one_loop = math.prod(extents.values()) <= _ONE_LOOP_TERMS and len(extents) <= 52 and len(arrays) < 32
        sums = [{m for m, n in zip(term, a.shape) if n > 1}.difference(output) for term, a in zip(terms, arrays)]
        self.longest_sum = max(math.prod(extents[mode] for mode in modes) for modes in sums)
        # Where sums are taken before products, inf * 0 can arise in one order and not in another.
        self._has_one_order = len(arrays) <= 2 and sums[0] == sums[-1]

    def _einsum(self, arrays: Sequence[np.ndarray], in_steps: bool = False) -> np.ndarray:
        import opt_einsum

        if self._is_one_loop and not in_steps:
            return np.asarray(numpy_einsum(self._subscripts, *arrays, optimize=False))
        return np.asarray(opt_einsum.contract(self._subscripts, *arrays))

    def value(self, wide: str, in_steps: bool = False) -> np.ndarray:
        dtype = dtypes.promote([wide, self._alpha.dtype.name])
        want = self._einsum([array.astype(wide) for array in self._arrays], in_steps).astype(dtype)
        if self._alpha != 1:  # Multiplying by 1 would turn a complex infinity into NaN.
            want = self._alpha * want
        return np.asarray(want + self._beta * self._old.astype(dtype) if self._beta else want)

    def is_cheap(self) -> bool:
        import opt_einsum

        return opt_einsum.contract_path(self._subscripts, *self._arrays)[1].opt_cost <= _MOST_LONG_DOUBLE_FLOPS

    def _log_norm_of_terms(self, counted: np.ndarray) -> float:
        """Where terms cancel, rounding errors keep the size of the terms."""
        sizes, powers = zip(*map(_scaled_sizes, self._arrays))
        squares = self._einsum([np.square(own) for own in sizes])[counted]
        norm = float(np.log2(squares[np.isfinite(squares)].sum())) / 2 + sum(powers) + _log_norm(self._alpha)
        return max(norm, _log_norm(self._beta) + _log_norm(self._old[counted])) if self._beta else norm

    def _specials_agree(self, got: np.ndarray, want: np.ndarray) -> bool:
        """Both are infinite or NaN throughout."""
        is_product = len(self._arrays) > 1 or self._alpha != 1 or self._beta
        if want.dtype.kind == "c" and is_product:  # Which parts become NaN depends on how the product is formed.
            return True
        for ours, theirs in ((got.real, want.real), (got.imag, want.imag)):
            has_nan = np.isnan(ours) | np.isnan(theirs)
            agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | (np.isfinite(ours) & np.isfinite(theirs))
            if not (agree if self._has_one_order else agree | has_nan).all():
                return False
        return True

    def error(self, got: np.ndarray, want: np.ndarray, dtype: str) -> float:
        """`dtype` is the type that the operands were cast to."""
        limits, is_complex = _limits(got.dtype.name), got.dtype.kind == "c"
        want = want if is_complex else want.real
        rounded, got = want.astype(got.dtype).astype(want.dtype), got.astype(want.dtype)
        counted = np.isfinite(got) | np.isfinite(rounded)
        # A sum that is too large for the type may also have met both infinities on its way.
        is_special = ~counted & ~(np.isfinite(want) & np.isnan(got))
        if not self._specials_agree(got[is_special], rounded[is_special]):
            return math.inf
        got, want = got[counted], want[counted]
        if not is_complex:  # An overflow is wrong by the distance to the largest number.
            largest = want.dtype.type(limits.max)
            got = np.where(np.isinf(got) & (np.abs(want) > largest / 2), np.sign(got) * largest, got)
        if not (np.isfinite(got).all() and np.isfinite(want).all()):
            return math.inf

        # Below the normal numbers, rounding errors stop shrinking: in the result, and in each product of the sum.
        real = want.real.dtype.type
        underflow = real(limits.smallest_subnormal) * (0.75 if is_complex else 0.5)
        if dtypes.KIND[dtype] in "fc":
            products = self.longest_sum * (len(self._arrays) - 1) * max(1, abs(self._alpha)) + bool(self._beta)
            underflow += real(_limits(dtypes.arithmetic(dtype)).smallest_subnormal) * products * (1 + is_complex)
        excess = np.maximum(np.abs(got - want) - underflow, 0)
        if not excess.any() or not np.isfinite(excess).all():
            return math.inf if excess.any() else 0.0
        return float(np.exp2(_log_norm(excess) - max(_log_norm(want), self._log_norm_of_terms(counted))))


@np.errstate(all="ignore")
def verify(subscripts: Any, /, *operands: Any, **options: Any) -> Verification:
    """Run `contract` with these arguments, and compare with numpy.einsum in double precision.

    With a function in place of the subscripts, compare its plan with its own run.
    """
    if callable(subscripts):
        from .functions.verification import verify_function

        return verify_function(subscripts, operands, options)
    if options.get("semiring", ORDINARY) != ORDINARY:
        raise OptionError("verify compares with numpy.einsum, which has no other semiring")
    if options.get("strip_exponent"):
        raise OptionError("verify compares with numpy.einsum, which has no strip_exponent")
    if (torch := sys.modules.get("torch")) and torch.is_grad_enabled():  # Only the values are compared.
        with torch.no_grad():
            return verify(subscripts, *operands, **options)
    written, tensors = notation.split_arguments(subscripts, operands)
    if "conj" in options and hasattr(options["conj"], "__iter__"):
        options["conj"] = tuple(options["conj"])
    # These are read first, because the call may overwrite them through `out`.
    arrays = [_values(tensor) for tensor in tensors]
    old = None if options.get("out") is None else _values(options["out"])
    scalars = [options.get("alpha", 1), options.get("beta", 0)]
    scalars = [to_host(scalar) if hasattr(scalar, "shape") else scalar for scalar in scalars]
    if is_indexed := has_indices(written, options.get("indices")):
        from .indexed.verification import IndexedReference, host_indices

        indices = host_indices(options.get("indices"))
    got = _values(contract(subscripts, *operands, **options))
    make_reference: Callable[..., _Reference]
    if is_indexed:
        make_reference = partial(IndexedReference, written, indices, options.get("sizes"), got)
    elif grouping := grouping_of(written, arrays, options.get("sizes")):
        make_reference = partial(_Reference, tuple(axes.modes for axes in grouping.inputs), grouping.output.modes)
        arrays, got = split_all(arrays, grouping.inputs), got.reshape(grouping.output.extents)
        old = None if old is None else old.reshape(got.shape)
    else:
        make_reference = partial(_Reference, *notation.parse(written, [array.shape for array in arrays]))

    given = [array.dtype.name for array in (*arrays, got)]
    dtype = dtypes.promote(given) if options.get("dtype") is None else dtypes.name_of(options["dtype"])
    wide = dtype if dtypes.KIND[dtype] in "biu" else dtypes.promote([dtype, "float64"])
    arrays = [array.astype(dtypes.to_numpy(dtype), copy=False) for array in arrays]
    arrays = [array.astype("float32") if dtype == "bfloat16" else array for array in arrays]
    arrays = [x.conj() if n in options.get("conj", ()) and x.dtype.kind == "c" else x for n, x in enumerate(arrays)]
    is_exact = dtypes.KIND[got.dtype.name] in "biu"
    scalar_type = dtypes.promote([wide, got.dtype.name, *["float64"] * (not is_exact)])
    alpha, beta = (
        np.array(dtypes.scalar_for(x.item() if isinstance(x, np.ndarray) else x, scalar_type, role), scalar_type)
        for x, role in zip(scalars, ("alpha", "beta"))
    )
    reference = make_reference(arrays, alpha, beta, old.astype(scalar_type) if beta and old is not None else None)
    want = reference.value(wide)
    if is_exact:
        return Verification(float(np.mean(got != want.astype(got.dtype))) if got.size else 0.0, 0.0)

    floats = [name for name in (dtype, got.dtype.name) if dtypes.KIND[name] in "fc"]
    rounding = max(*(float(_limits(name).eps) for name in floats), _ROUNDING[options.get("precision", "full")])
    # The errors of a sum mostly cancel, but within one running total of equal terms they all have the same sign.
    count = reference.longest_sum
    summing = max(
        float(_limits(name).eps) * max(math.sqrt(count), min(count, dtypes.longest_run(name)) / 8)
        for name in map(dtypes.arithmetic, floats)
    )
    check = Verification(reference.error(got, want, dtype), 2 * len(arrays) * (rounding + summing))
    is_widest = dtype == wide and dtypes.KIND[dtype] in "fc"
    if check.ok or not is_widest or not reference.is_cheap():
        return check
    # The reference is no wider than the result here, so it may be the one that has overflowed or lost digits.
    second = reference.value(dtypes.promote([dtype, np.dtype(np.longdouble).name]), in_steps=True)
    return Verification(min(check.error, reference.error(got, second, dtype)), check.tolerance)
