"""Small matrix products four ways: one alone, many on one stream, many on a stream each, and one batched call."""

import argparse
import time

import numpy as np

import tensorops as to
from tensorops import blas

parser = argparse.ArgumentParser(description=__doc__)
for size in "mnk":
    parser.add_argument(f"-{size}", type=int, default=128, help="c is m by n, and the sum has k terms (default 128)")
parser.add_argument("--count", type=int, default=10, help="products in a batch (default 10)")
parser.add_argument("--repeats", type=int, default=100, help="timed calls (default 100)")
flags = parser.parse_args()
if min(vars(flags).values()) < 1:
    parser.error("sizes and counts must be at least 1")

stream = to.Stream() if to.device_count() else None


def place(values):
    return to.to_device(values, stream=stream) if stream else values.copy()


def seconds(call):
    for count in (1, flags.repeats):  # The first call plans.
        start = time.perf_counter()
        for _ in range(count):
            call()
        if stream:
            stream.synchronize()
    return (time.perf_counter() - start) / count


def measure(dtype, tolerance):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((flags.count, flags.m, flags.k), dtype)
    b = rng.standard_normal((flags.count, flags.k, flags.n), dtype)
    exact, xs, ys = a.astype("float64") @ b, [place(x) for x in a], [place(y) for y in b]
    ways = {
        "one product": (1, lambda outs: blas.gemm(xs[0], ys[0], outs[0], stream=stream)),
        "one stream": (flags.count, lambda outs: blas.gemm_batched(xs, ys, outs, streams=1, stream=stream)),
        "a stream each": (
            flags.count,
            lambda outs: blas.gemm_batched(xs, ys, outs, streams=min(flags.count, 128), stream=stream),
        ),
        "one batched call": (flags.count, lambda outs: blas.gemm_batched(xs, ys, outs, stream=stream)),
    }
    for name, (count, way) in ways.items():
        outs = [place(np.full((flags.m, flags.n), np.nan, dtype)) for _ in range(count)]
        rate = 2e-9 * count * flags.m * flags.n * flags.k / seconds(lambda way=way, outs=outs: way(outs))
        error = np.linalg.norm(np.array([np.asarray(out) for out in outs]) - exact[:count]) / np.linalg.norm(
            exact[:count]
        )
        if not error < tolerance:
            raise SystemExit(f"{dtype}, {name}: the relative error is {error:.1e}")
        print(f"{dtype}  {name:17} {rate:9.1f} GFLOP/s")


print(f"{flags.count} products of {flags.m}x{flags.n}x{flags.k} on the {'GPU' if stream else 'CPU'}")
measure("float32", 6e-6)
measure("float64", 1e-14)
print("Every result matches NumPy.")
