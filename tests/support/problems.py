"""Seeded random problems, on small whole numbers so that every sum is exact."""

import math
import string
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import opt_einsum

from tensorops.core.dtypes import to_numpy

FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
ROOT = Path(__file__).parents[2]


def whole_numbers(rng, shape, dtype):
    dtype = to_numpy(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.3)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(-100, 100, shape)).astype(dtype)
    top = 1 if dtype.itemsize == 2 else 2
    real, imaginary = rng.integers(-top, top + 1, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def scattered(rng, values, negative=True):
    """The same values with permuted axes, gaps, an odd start and reversed axes, among elements not to be used."""
    order = rng.permutation(values.ndim)
    steps = [int(rng.choice([1, 1, 1, 2, -1 if negative else 1])) if n < 3 else 1 for n in range(values.ndim)]
    gaps = [int(rng.choice([0, 0, 1, 4])) if n < 3 else 0 for n in range(values.ndim)]
    shape = [values.shape[axis] * abs(steps[axis]) + gaps[axis] for axis in order]
    start = int(rng.choice([0, 0, 1, 2, 4]))
    backing = np.full(start + math.prod(shape) + 8, 77 if values.dtype.kind in "biu" else np.nan).astype(values.dtype)
    view = backing[start : start + math.prod(shape)].reshape(shape).transpose(np.argsort(order))
    view = view[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, values.shape), ...)]
    view[...] = values
    return view


@dataclass
class Case:
    subscripts: str
    operands: list
    out: np.ndarray | None = None
    options: dict = field(default_factory=dict)

    def __repr__(self):
        arrays = [(x.shape, x.strides, x.dtype.name) for x in (*self.operands, self.out) if x is not None]
        return f"{self.subscripts} {arrays} {self.options}"

    def expected(self):
        dtype = np.dtype(self.options.get("dtype", self.operands[0].dtype))
        wide = dtype if dtype.kind in "biu" else np.dtype(complex if dtype.kind == "c" else float)
        arrays = [x.astype(wide) for x in self.operands]
        arrays = [x.conj() if n in self.options.get("conj", ()) else x for n, x in enumerate(arrays)]
        is_one_loop = len(arrays) <= (2 if wide.kind in "fc" else 5)
        value = (np.einsum if is_one_loop else opt_einsum.contract)(self.subscripts, *arrays)
        alpha, beta = (
            np.array(self.options.get(role, default)).astype(wide) for role, default in (("alpha", 1), ("beta", 0))
        )
        with np.errstate(all="ignore"):
            return np.asarray(alpha * value + beta * self.out.astype(wide) if beta else alpha * value).astype(dtype)

    def check(self, got, expected):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), self
        # Between steps bfloat16 keeps only eight bits.
        rounds = expected.dtype.name == "bfloat16" and expected.size and np.abs(expected.astype(float)).max() > 64
        if rounds:
            np.testing.assert_allclose(
                got.astype(float), expected.astype(float), atol=np.abs(expected.astype(float)).max() / 32
            )
        else:
            wide = complex if got.dtype.kind not in "biu" else got.dtype
            np.testing.assert_array_equal(got.astype(wide), expected.astype(wide), repr(self))


def make_case(rng, subscripts, extents, dtype, strided=False, scaled=False, negative=True):
    inputs, output = subscripts.split("->")
    operands = [whole_numbers(rng, [extents[mode] for mode in term], dtype) for term in inputs.split(",")]
    case = Case(subscripts, [scattered(rng, x, negative) if strided and rng.random() < 0.6 else x for x in operands])
    if to_numpy(dtype).kind == "c":
        case.options["conj"] = tuple(n for n in range(len(operands)) if rng.random() < 0.3)
    if scaled:
        case.options["alpha"] = 1 if dtype == "bool" else [1, 2, 1 - 2j if "complex" in dtype else -1][rng.integers(3)]
        if rng.random() < 0.7:
            case.out = whole_numbers(rng, [extents[mode] for mode in output], dtype)
            case.options["beta"] = int(rng.integers(2 if dtype == "bool" else 3))
            if not case.options["beta"] and dtype in FLOATS:
                case.out[...] = np.nan
            case.out = scattered(rng, case.out, negative) if strided else case.out
    return case


def random_expression(rng, operands=None, sizes=(1, 2, 3, 4, 5), modes=6, repeats=True):
    labels = list(string.ascii_letters[: rng.integers(1, modes + 1)])
    extents = {mode: int(rng.choice(sizes)) for mode in labels}
    terms = [
        "".join(rng.choice(labels, rng.integers(0, min(len(labels), 4) + 1), replace=repeats and rng.random() < 0.2))
        for _ in range(operands or rng.integers(1, 5))
    ]
    used = sorted(set("".join(terms)))
    output = "".join(mode for mode in rng.permutation(used) if rng.random() < 0.55)
    return ",".join(terms) + "->" + output, extents


def random_case(rng, dtype, negative=True, **shape):
    subscripts, extents = random_expression(rng, **shape)
    return make_case(rng, subscripts, extents, dtype, rng.random() < 0.6, rng.random() < 0.5, negative)


def random_network(rng, operands, sizes=(2, 2, 3), open_modes=2):
    """A tree of operands with a few loops. Returns the subscripts and the extents."""
    labels, terms = iter(string.ascii_letters), [""] * operands
    loops = [rng.choice(operands, 2, replace=False) for _ in range(min(operands // 4, 8))]
    for ends in [(n, rng.integers(max(0, n - 3), n)) for n in range(1, operands)] + loops:
        label = next(labels)
        for end in ends:
            terms[end] += label
    output = "".join(next(labels) for _ in range(open_modes))
    for label in output:
        terms[rng.integers(operands)] += label
    terms = ["".join(rng.permutation(list(term))) for term in terms]
    return ",".join(terms) + "->" + output, {label: int(rng.choice(sizes)) for label in sorted(set("".join(terms)))}


def random_permutation(rng, max_rank, max_size):
    rank, extents, size = int(rng.integers(1, max_rank + 1)), {}, 1
    typical = max_size ** (1 / rank)
    for mode in rng.permutation(list(string.ascii_letters[:rank])):
        extent = round(typical * 2 ** rng.uniform(-1.5, 1.5))
        extent = extent // 8 * 8 if extent > 8 and rng.random() < 0.6 else extent
        extents[str(mode)] = max(1, min(extent, max_size // size))
        size *= extents[mode]
    return string.ascii_letters[:rank] + "->" + "".join(rng.permutation(list(extents))), extents
