"""Sharding, JAX's disk cache and the benchmark. JAX fixes its devices as it starts, so each needs a process."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.problems import ROOT

jax = pytest.importorskip("jax", minversion="0.10")

from support.under_jax import on_our_engines  # noqa: E402

from tensorops.jax import einsum  # noqa: E402

P, AxisType = jax.P, jax.sharding.AxisType
X, W = np.arange(48, dtype="float32").reshape(8, 6) % 5, np.arange(24, dtype="float32").reshape(6, 4) % 3
GRADIENTS = 2 * (X @ W) @ W.T, 2 * X.T @ (X @ W)
product = partial(einsum, "ij,jk->ik")


def check_with_gradients(function, x, w):
    np.testing.assert_array_equal(jax.jit(function)(x, w), X @ W)
    for got, expected in zip(jax.jit(jax.grad(lambda x, w: (function(x, w) ** 2).sum(), (0, 1)))(x, w), GRADIENTS):
        np.testing.assert_array_equal(got, expected)


def sharded_operands_stay_sharded(calls):
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
        x = jax.device_put(X, jax.NamedSharding(mesh, P("a")))
        assert "all-gather" not in jax.jit(product).lower(x, W).compile().as_text()
        assert product(x, W).addressable_shards[0].data.shape == (4, 4)
        rows = jax.jit(jax.vmap(partial(einsum, "j,jk->k"), (0, None)))(x, W)
        assert rows.addressable_shards[0].data.shape == (4, 4)
        np.testing.assert_array_equal(rows, X @ W)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    check_with_gradients(product, jax.device_put(X, jax.NamedSharding(mesh, P("a", "b"))), W)
    partly = jax.shard_map(product, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
    check_with_gradients(partly, X, W)
    assert not calls


def shard_map_runs_ours_on_each_shard(calls):
    def summed(x, w):
        return jax.lax.psum(product(x, w), "b")

    for kind, check_vma in ((AxisType.Auto, True), (AxisType.Auto, False), (AxisType.Explicit, True)):
        mesh, specs = jax.make_mesh((2, 2), ("a", "b"), (kind, kind)), (P("a", "b"), P("b"))
        mapped = jax.shard_map(summed, mesh=mesh, in_specs=specs, out_specs=P("a"), check_vma=check_vma)
        with jax.set_mesh(mesh):
            x, w = (jax.device_put(array, spec) for array, spec in zip((X, W), specs))
            calls.clear()
            np.testing.assert_array_equal(jax.jit(mapped)(x, w), X @ W)
            assert len(calls) == 4
            np.testing.assert_array_equal(mapped(x, w), X @ W)
            check_with_gradients(mapped, x, w)


def the_disk_cache_never_gives_another_plan(calls):
    folder = Path("cache")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    square = X[:6]
    # XLA sees the same program for both subscripts, so only the callback tells them apart.
    for subscripts in ("ij,jk->ik", "ij,kj->ki") * 2:
        jax.clear_caches()
        got = jax.jit(partial(einsum, subscripts))(square, square + 1)
        np.testing.assert_array_equal(got, np.einsum(subscripts, square, square + 1))
    assert len(calls) == 4
    jax.jit(jax.numpy.matmul)(X, W)
    assert list(folder.glob("*"))


@pytest.mark.parametrize(
    "check", [sharded_operands_stay_sharded, shard_map_runs_ours_on_each_shard, the_disk_cache_never_gives_another_plan]
)
def test_on_four_devices(check, tmp_path):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, check.__name__]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_benchmark_runs():
    script, cases = ROOT / "benchmarks/under_jit.py", ROOT / "benchmarks/cases/wild.json"
    command = [sys.executable, script, cases, "--every", "12", "--device", "cpu", "--small"]
    done = subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
    assert done.stdout.count("left to XLA") == 3 and "geomean" in done.stdout, done.stderr


if __name__ == "__main__":
    with on_our_engines("cpu") as calls:
        globals()[sys.argv[1]](calls)
