"""What a contraction may give, by docs/precision.md. Every term is formed in long double, with no code of tensorops."""

import math
from functools import reduce
from typing import NamedTuple

import ml_dtypes
import numpy as np

from .drawing import ORDINARY, kind_of


def widened(array):
    return np.asarray(array).astype({"f": np.longdouble, "c": np.clongdouble}.get(kind_of(array.dtype), array.dtype))


def _spread(array, term, modes):
    """A view with an axis for every mode."""
    own = [mode for mode in modes if mode in term]
    view = np.einsum(f"{term}->{''.join(own)}", array) if term else array
    return view[(*(slice(None) if mode in term else None for mode in modes), ...)]


def _log_sum_exp(terms):
    top = terms.max(-1, initial=-np.inf, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return np.log(np.exp(terms - top).sum(-1)) + top[..., 0]


def _extreme(terms, end):
    return getattr(np.iinfo(terms.dtype), end) if terms.dtype.kind == "i" else np.inf * (-1 if end == "min" else 1)


_SEMIRINGS = {
    ORDINARY: (np.multiply, lambda terms: terms.sum(-1, terms.dtype)),
    "max-plus": (np.add, lambda terms: terms.max(-1, initial=_extreme(terms, "min"))),
    "min-plus": (np.add, lambda terms: terms.min(-1, initial=_extreme(terms, "max"))),
    "max-product": (np.multiply, lambda terms: terms.max(-1, initial=0)),
    "log-sum-exp": (np.add, _log_sum_exp),
    "or-and": (np.logical_and, lambda terms: terms.any(-1)),
}


class Expected(NamedTuple):
    value: np.ndarray
    size: np.ndarray  # what rounding errors are proportional to
    count: int  # of the terms in each sum

    def scaled(self, factor):
        if factor == 1:  # Multiplying would turn a complex infinity into NaN.
            return self
        return Expected(self.value * factor, self.size * abs(factor), self.count)

    def __add__(self, other):
        return Expected(self.value + other.value, self.size + other.size, self.count + other.count)


def contraction(terms, output, arrays, semiring=ORDINARY):
    modes = list(dict.fromkeys(output + "".join(terms)))
    factors = [_spread(array, term, modes) for array, term in zip(arrays, terms)]
    product, total = _SEMIRINGS[semiring]
    every = np.asarray(reduce(product, factors))
    every = every.reshape(*every.shape[: len(output)], math.prod(every.shape[len(output) :]))
    value = np.asarray(total(every))
    if semiring == ORDINARY:
        size = np.abs(every).sum(-1)
    else:
        size = np.abs(value) + (0 if semiring == "max-product" else 2 * len(arrays))
    return Expected(value, np.asarray(size), every.shape[-1])


def gradient(terms, output, arrays, position, cotangent):
    """Of one operand, in PyTorch's convention for complex numbers."""
    term, shape = terms[position], arrays[position].shape
    factors = [np.ones(shape, x.dtype) if n == position else x.conj() for n, x in enumerate(arrays)]
    # Along an axis of extent 1 the operand is broadcast, so there its gradient is a sum.
    kept = "".join(dict.fromkeys(mode for mode, extent in zip(term, shape) if extent != 1))
    found = contraction([*terms, output], kept, [*factors, cotangent])
    indices = dict(zip(kept, np.indices(found.value.shape, sparse=True)))
    value, size = np.zeros(shape, found.value.dtype), np.zeros(shape, found.size.dtype)
    where = tuple(indices.get(mode, 0) for mode in term)
    value[where], size[where] = found.value, found.size
    return Expected(value, size, found.count)


def _arithmetic(dtype):
    return ml_dtypes.finfo(np.dtype("float32" if np.dtype(dtype).itemsize == 2 else dtype))


def allowance(expected, dtype, operands, rounded_to):
    """For sums in `dtype`'s arithmetic, whose values are rounded to each type of `rounded_to` on their way."""
    limits = _arithmetic(dtype)
    longest_run = 1024 if limits.bits == 32 else 8192
    relative = float(limits.eps) * (3 * operands + 3 + min(expected.count, longest_run) / 4)
    # What underflows in one step is multiplied by the factors of the later ones.
    growth = max(1, expected.count) * 3 ** (operands + 1)
    absolute = np.longdouble(limits.smallest_subnormal) * growth
    for own in map(ml_dtypes.finfo, map(np.dtype, rounded_to)):
        relative += float(own.eps) / 2
        absolute += np.longdouble(float(own.smallest_subnormal)) * growth
    return expected.size * relative + absolute


def disagreement(got, want, allowed, has_one_order):
    """Where `got` is not a rounding of anything within `allowed` of `want`."""
    is_finite, wide = np.isfinite(want), widened(got)
    if got.dtype.kind == "c":
        # An infinite part may turn the other into NaN.
        wrong = [disagreement(part(got), part(want), allowed, True) for part in (np.real, np.imag)]
        return np.where(is_finite, wrong[0] | wrong[1], np.isfinite(wide))
    if want.dtype.kind == "c":  # The real part of a complex gradient.
        return is_finite & disagreement(got, want.real, allowed, True)
    low, high = (widened(np.asarray(want + sign * allowed).astype(float).astype(got.dtype)) for sign in (-1, 1))
    is_same = (wide == want) | (np.isnan(wide) & np.isnan(want))
    if not has_one_order:  # Then inf * 0 and inf - inf arise in one order and not in another.
        is_same |= ~np.isfinite(wide) & (np.isnan(wide) | np.isnan(want))
    return np.where(is_finite, ~((low <= wide) & (wide <= high)), ~is_same)
