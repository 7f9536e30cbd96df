"""Seeded random functions, with views, updates in place, repeated operands, mixed types and special values.

python -m support.random_functions numpy-cpu 0 1000     # from tests/
"""

import math
import random
import string
import sys
import traceback
import warnings

import numpy as np

import tensorops as to
from tensorops.arrays import to_host

PALETTES = [
    ["float64"],
    ["float64"],
    ["float32"],
    ["complex128", "float64"],
    ["float32", "float64", "complex64"],
    ["int64", "int32", "float64"],
    ["float16", "float32"],
]
# What a function may be refused for: its eager result would depend on a layout that its library chooses.
UNCERTAIN = "may share its memory"


class RandomFunction:
    """Its choices depend only on its seed, and on shapes and types. So it does the same on arrays and on stand-ins."""

    def __init__(self, seed, xp, extents=(2, 3, 4, 12), length=14, most_elements=4000):
        self.seed, self.xp, self.extents, self.length, self.most = seed, xp, extents, length, most_elements
        self.is_torch = xp.__name__ == "torch"
        self.has_specials, self.types = seed % 5 == 0, PALETTES[seed % len(PALETTES)]

    def arguments(self):
        """NumPy arrays in several layouts. The first may also be the last."""
        rng, pick, arrays = np.random.default_rng(self.seed), random.Random(self.seed), []
        while len(arrays) < 4:
            shape, dtype = pick.choices(self.extents, k=pick.randint(1, 4)), pick.choice(self.types)
            if math.prod(shape) > self.most:
                continue
            values = rng.integers(-2, 3, shape) + (1j * rng.integers(-2, 3, shape) if "complex" in dtype else 0)
            values = values.astype(dtype)
            if self.has_specials and "int" not in dtype and pick.random() < 0.5:
                values.flat[pick.randrange(values.size)] = pick.choice([np.nan, np.inf, -np.inf, -0.0])
            layout = pick.random()
            arrays.append(
                np.asfortranarray(values)
                if layout < 0.15
                else np.repeat(values, 2, -1)[..., ::2]
                if layout < 0.25
                else values
            )
        return arrays

    def __call__(self, number, *arrays):
        self.pick, self.pool, self.number, self.log = random.Random(self.seed), list(arrays), number, []
        self.read_only = set()
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("step_")]
        steps += [self.step_product, self.step_sum_of_products, self.step_binary, self.step_update] * 2
        for _ in range(self.length):
            step = self.pick.choice(steps)
            made = step(self.any())
            self.log.append((step.__name__, getattr(made, "shape", None)))
            if made is not None and math.prod(made.shape) <= self.most:
                self.pool.append(made)
        return [self.pool[-1], *self.pick.sample(self.pool, 2)]

    def any(self):
        return self.pick.choice(self.pool[-3:] if self.pick.random() < 0.6 else self.pool)

    def kind(self, x):
        return str(x.dtype).removeprefix("torch.")

    def cast(self, x, dtype):
        return x.to(getattr(self.xp, dtype)) if self.is_torch else x.astype(dtype)

    def copy(self, x):
        return x.clone() if self.is_torch else x.copy()

    def permuted(self, x, axes):
        return x.permute(axes) if self.is_torch else x.transpose(axes)

    def like(self, x):
        """Another array that broadcasts to x's shape, with its axes permuted to fit."""
        for y in self.pick.sample(self.pool, len(self.pool)):
            free, index, axes = self.pick.sample(range(y.ndim), y.ndim), [], []
            for extent in x.shape:
                axis = next((axis for axis in free if y.shape[axis] == extent), None)
                index.append(None if axis is None else slice(None))
                if axis is not None:
                    axes.append(free.pop(free.index(axis)))
            if not free:
                return self.permuted(y, axes)[tuple(index)] if y.ndim else y
        return x

    def einsum(self, subscripts, *operands):
        dtype = np.result_type(*map(self.kind, operands)).name
        dtype = "float64" if self.is_torch and "int" in dtype else dtype  # On a GPU it has no products of integers.
        operands = [self.cast(x, dtype) if self.is_torch else x for x in operands]
        return (to.contract if self.pick.random() < 0.2 and "int" not in dtype else self.xp.einsum)(
            subscripts, *operands
        )

    def contraction(self, operands):
        letters, terms = {}, []
        for x in operands:
            term = ""
            for extent in x.shape:
                known = [
                    c for c, own in letters.items() if own == extent and (c not in term or self.pick.random() < 0.1)
                ]
                letter = (
                    self.pick.choice(known)
                    if known and self.pick.random() < 0.75
                    else string.ascii_letters[len(letters)]
                )
                letters[letter] = extent
                term += letter
            terms.append(term)
        if math.prod(letters.values()) > 100 * self.most:
            return None
        kept = [c for c in letters if self.pick.random() < (0.9 if "".join(terms).count(c) == 1 else 0.2)]
        return ",".join(terms) + "->" + "".join(self.pick.sample(kept, len(kept)))

    def step_product(self, x):
        operands = [x, *(self.any() for _ in range(self.pick.choice([0, 1, 1, 1, 2])))]
        subscripts = self.contraction(operands)
        return (
            self.einsum(subscripts, *operands)
            if subscripts and (len(operands) > 1 or "int" not in self.kind(x))
            else None
        )

    def step_sum_of_products(self, x):
        y = self.any()
        if not (subscripts := self.contraction([x, y])):
            return None
        total = self.einsum(subscripts, x, y)
        for _ in range(self.pick.randint(1, 3)):
            term = self.einsum(subscripts, x + self.like(x) if self.pick.random() < 0.5 else x, y - self.like(y))
            equal = [(a, b) for a in range(term.ndim) for b in range(a) if term.shape[a] == term.shape[b]]
            term = term.swapaxes(*self.pick.choice(equal)) if equal else term
            total = total + self.pick.choice([1, -1, 2, 0.5, 0, self.number]) * term
        return total - self.like(total) if self.pick.random() < 0.5 else total

    def step_matmul(self, x):
        y = next((y for y in self.pool[::-1] if x.ndim and 0 < y.ndim < 3 and y.shape[0] == x.shape[-1]), None)
        if y is None or self.kind(x) != self.kind(y) or (self.is_torch and "int" in self.kind(x)):
            return None
        return x @ y if self.pick.random() < 0.6 else self.xp.tensordot(x, y, 1)

    def step_binary(self, x):
        y, choice = self.pick.choice([self.like(x), self.like(x), 2, -1.5, self.number]), self.pick.randrange(5)
        return [lambda: x + y, lambda: y - x, lambda: x * y, lambda: x / (1 + abs(y)), lambda: x / 3][choice]()

    def step_unary(self, x):
        xp, choice = self.xp, self.pick.randrange(9)
        if choice == 8:
            return x.imag if "complex" in self.kind(x) else None
        size = abs(x) + 0.5
        makers = (
            lambda: -x,
            lambda: x**2,
            x.conj,
            lambda: x.real,
            lambda: xp.sqrt(size),
            lambda: xp.exp(-size),
            lambda: size**-1.5,
            lambda: self.copy(x),
        )
        return makers[choice]()

    def step_cast(self, x):
        dtype = self.pick.choice(self.types)
        return self.cast(x, dtype) if np.can_cast(self.kind(x), dtype, "same_kind") else None

    def step_transpose(self, x):
        return self.permuted(x, self.pick.sample(range(x.ndim), x.ndim))

    def index(self, x):
        def one(extent):
            start, choice = self.pick.randrange(extent + 1), self.pick.random()
            steps = [1, 1, 2] if self.is_torch else [1, 1, 2, -1]
            return (
                slice(None)
                if choice < 0.5
                else start % extent
                if choice < 0.65 and extent
                else slice(start // 2, None, self.pick.choice(steps))
            )

        return (*map(one, x.shape), ...)

    def step_slice(self, x):
        return x[self.index(x)] if x.ndim else None

    def step_reshape(self, x):
        shape = list(x.shape)
        if len(shape) > 1 and self.pick.random() < 0.7:
            axis = self.pick.randrange(len(shape) - 1)
            shape[axis : axis + 2] = self.pick.choice([[shape[axis] * shape[axis + 1]], [shape[axis + 1], shape[axis]]])
        elif shape and shape[-1] % 2 == 0:
            shape[-1:] = 2, shape[-1] // 2
        return x.reshape(shape)

    def step_diagonal(self, x):
        return self.copy(x.diagonal(self.pick.choice([0, 0, 1, -1]), 0, x.ndim - 1)) if x.ndim > 1 else None

    def step_roll(self, x):
        return self.xp.roll(x, self.pick.randint(-3, 3), self.pick.randrange(x.ndim)) if x.ndim else None

    def step_join(self, x):
        if not x.ndim:
            return None
        return self.pick.choice([self.xp.stack, self.xp.concatenate])(
            [x, x * self.like(x)], self.pick.randrange(x.ndim)
        )

    def step_reduce(self, x):
        axes, choice = (
            tuple(self.pick.sample(range(x.ndim), self.pick.randint(min(1, x.ndim), x.ndim))),
            self.pick.random(),
        )
        if choice < 0.25 and self.kind(x) not in ("int32", "int64", "float16"):
            return self.xp.linalg.norm(x)
        return (x * self.like(x) if choice < 0.7 else x).sum(axes) if x.ndim else None

    def step_zeros(self, x):
        return self.xp.zeros_like(x)

    def step_update(self, x):
        if not x.ndim:
            return None
        index, choice = self.index(x) if self.pick.random() < 0.6 else ..., self.pick.randrange(5)
        # PyTorch and CuPy do not mind an operand that overlaps the result, so it is a fresh one.
        value = self.like(x[index]) * 1 if choice < 4 else self.step_sum_of_products(self.any())
        if (
            value is None
            or (choice == 4 and value.shape != x[index].shape)
            or not np.can_cast(self.kind(value), self.kind(x), "same_kind")
        ):
            return None
        if choice == 0:
            x[index] = value
        elif choice == 1:
            x[index] *= value
        else:
            x[index] -= value
        return x


def check(function, put, **options):
    """Compare two calls of the function's plan with its eager run. Gives the plan, or None if it is rightly refused."""

    def arguments():
        arrays = list(map(put, function.arguments()))
        return [*arrays, arrays[0]] if function.seed % 4 == 0 else arrays

    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        eager = arguments()
        wanted = [to_host(x) for x in (*function(-2.0, *eager), *eager)]
        pool = [to_host(x) for x in function.pool]
        try:
            plan = to.plan(function, 0.25, *arguments(), **options)
        except to.TensorOpsError as error:
            if UNCERTAIN in str(error):
                return None
            raise
        largest = max(float(np.abs(x[np.isfinite(x)]).max(initial=1)) for x in pool)
        rounding = max((np.finfo(x.dtype).eps for x in pool if x.dtype.kind in "fc"), default=0)
        is_finite = all(np.isfinite(x).all() for x in pool)
        if any(x.dtype.kind in "fc" and largest > np.finfo(x.dtype).max / 64 for x in pool) or largest > 2**24:
            return plan  # Where sums overflow, their order decides the result.
        for _ in range(2):  # The second call takes the compiled path.
            given = arguments()
            for got, want in zip(map(to_host, (*plan(-2.0, *given), *given)), wanted, strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype), (function.seed, function.log)
                # Whether a sum with an infinite term is infinite or NaN depends on its order, and exp(-inf) is 0.
                counted = np.isfinite(want) & (np.isfinite(got) | is_finite)
                is_linear = not any(step in str(function.log) for step in ("step_unary", "step_binary"))
                if is_linear and not is_finite:
                    assert (np.isfinite(want) == np.isfinite(got)).all(), (function.seed, function.log)
                np.testing.assert_allclose(
                    got[counted], want[counted], 0, 256 * float(rounding) * largest, err_msg=str(function.seed)
                )
    return plan


if __name__ == "__main__":
    from support.functions import make_library

    name, first, end, *sizes = sys.argv[1:]
    shapes = {"extents": (3, 5, 32, 70), "most_elements": int(sizes[0])} if sizes else {}
    failed, refused = [], 0
    with make_library(name) as library:
        for seed in range(int(first), int(end)):
            try:
                function = RandomFunction(seed, library.xp, length=6 + seed % 20, **shapes)
                refused += check(function, library.put, **library.options) is None
            except Exception as error:
                failed.append(seed)
                print(seed, repr(error)[:200], traceback.extract_tb(error.__traceback__)[-1], flush=True)
    print(name, "failed:", failed, "refused:", refused)
