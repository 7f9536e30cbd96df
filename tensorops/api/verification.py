"""verify: one contraction checked against NumPy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import opt_einsum
from numpy import einsum as numpy_einsum  # Bound now, since a program may put ours in its place.

from ..arrays import to_host
from ..core import dtypes, notation
from ..core.errors import OptionError
from ..core.notation import Term
from ..core.semirings import ORDINARY
from .contraction import contract

# Past this, or past its 52 labels, NumPy's one loop gives way to NumPy's steps along a path.
_ONE_LOOP_TERMS = 10**8
_EPSILON = {"bfloat16": 2.0**-7, "bf16": 2.0**-7, "tf32": 2.0**-10, "fp16": 2.0**-10, "full": 0.0}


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


def _epsilon(dtype: str) -> float:
    return _EPSILON[dtype] if dtype in _EPSILON else float(np.finfo(dtype).eps)


def _einsum(terms: Sequence[Term], output: Term, arrays: Sequence[np.ndarray]) -> np.ndarray:
    extents = notation.extents_of(terms, [array.shape for array in arrays])
    symbols = {mode: opt_einsum.get_symbol(number) for number, mode in enumerate(extents)}
    *inputs, result = ("".join(symbols[mode] for mode in term) for term in (*terms, output))
    subscripts = ",".join(inputs) + "->" + result
    if math.prod(extents.values()) <= _ONE_LOOP_TERMS and len(extents) <= 52 and len(arrays) < 32:
        return np.asarray(numpy_einsum(subscripts, *arrays, optimize=False))
    return np.asarray(opt_einsum.contract(subscripts, *arrays))


@np.errstate(all="ignore")
def verify(subscripts: Any, /, *operands: Any, **options: Any) -> Verification:
    """Run `contract` with these arguments, and compare with numpy.einsum in double precision."""
    if options.get("semiring", ORDINARY) != ORDINARY:
        raise OptionError("verify compares with numpy.einsum, which has no other semiring")
    written, tensors = notation.split_arguments(subscripts, operands)
    if "conj" in options and hasattr(options["conj"], "__iter__"):
        options["conj"] = tuple(options["conj"])
    arrays = [to_host(tensor) for tensor in tensors]
    before = None if options.get("out") is None else to_host(options["out"])
    got = to_host(contract(subscripts, *operands, **options))
    terms, output = notation.parse(written, [array.shape for array in arrays])

    given = [array.dtype.name for array in (*arrays, got)]
    dtype = dtypes.promote(given) if options.get("dtype") is None else dtypes.name_of(options["dtype"])
    wide = dtypes.to_numpy(dtype if dtypes.KIND[dtype] in "biu" else dtypes.promote([dtype, "float64"]))
    arrays = [array.astype(dtypes.to_numpy(dtype)).astype(wide) for array in arrays]
    arrays = [
        array.conj() if n in options.get("conj", ()) and wide.kind == "c" else array for n, array in enumerate(arrays)
    ]
    scalar_type = dtypes.promote([wide.name, got.dtype.name])
    alpha, beta = (
        np.array(dtypes.scalar_for(to_host(options.get(role, default)).item(), scalar_type, role), scalar_type)
        for role, default in (("alpha", 1), ("beta", 0))
    )
    want = alpha * _einsum(terms, output, arrays)
    if before is not None and beta:
        want = want + beta * before.astype(scalar_type)
    if dtypes.KIND[got.dtype.name] in "biu":
        return Verification(float(np.mean(got != want.astype(got.dtype))) if got.size else 0.0, 0.0)

    finite = np.isfinite(want.astype(got.dtype))
    exact_parts = np.array_equal(np.isfinite(got), finite)
    # Where terms cancel, rounding errors keep the size of the terms.
    squares = _einsum(terms, output, [np.abs(array).astype(np.float64) ** 2 for array in arrays])
    scale = max(float(np.linalg.norm(want[finite])), float(abs(alpha)) * math.sqrt(squares[finite].sum()))
    difference = np.linalg.norm(got.astype(want.dtype)[finite] - want[finite])
    error = math.inf if not exact_parts else float(difference / scale) if difference else 0.0

    extents = notation.extents_of(terms, [array.shape for array in arrays])
    longest_sum = max(math.prod(extents[mode] for mode in set(term) - set(output)) for term in terms)
    floats = [name for name in (dtype, got.dtype.name) if dtypes.KIND[name] in "fc"]
    rounding = max(*map(_epsilon, floats), _EPSILON[options.get("precision", "full")])
    summing = max(_epsilon(dtypes.arithmetic(name)) for name in floats) * math.sqrt(longest_sum)
    return Verification(error, 2 * len(arrays) * (rounding + summing))
