"""Contractions with indices under JAX's transformations."""

import numpy as np
import pytest
from support.indexed import random_indexed
from support.scale import scaled

import tensorops as to

jax = pytest.importorskip("jax")
jnp = jax.numpy


def ours(weights, x, s, t):
    return to.contract("e,s[e]u->t[e]u", weights, x, indices={"s": s, "t": t}, sizes={"t": len(x)})


def test_random_expressions_under_jit(rng):
    for _ in range(scaled(6, 200)):
        case = random_indexed(rng, str(rng.choice(["float32", "complex64", "int32"])))
        case.out, indices = None, case.options.pop("indices")
        case.options.pop("beta", None)
        traced = {name: own.astype("int32") for name, own in indices.items() if not isinstance(own, to.Index)}

        def function(operands, traced, case=case, indices=indices):
            return to.contract(case.subscripts, *operands, indices=indices | traced, **case.options)

        result = np.asarray(jax.jit(function)(case.operands, traced))
        case.options["indices"] = indices
        case.check(result, case.expected())


def test_gradients_and_a_bad_position(rng):
    weights, x, s, t = rng.random(9, "float32"), rng.random((4, 3), "float32"), *rng.integers(4, size=(2, 9))

    def gradient(f):
        return jax.jit(jax.grad(lambda *given: (f(*given) ** 2).sum(), 1))

    def theirs(weights, x, s, t):
        return jnp.zeros_like(x).at[t].add(weights[:, None] * x[s])

    np.testing.assert_allclose(gradient(ours)(weights, x, s, t), gradient(theirs)(weights, x, s, t), rtol=1e-5)
    for bad in (-1, 4):
        s[3] = bad
        assert np.isnan(jax.jit(ours)(weights, x, s, t)).all() and np.isnan(jax.jit(ours)(weights, x, t, s)).all()
        assert np.isnan(gradient(ours)(weights, x, s, t)).any()
    with pytest.raises(IndexError, match="index 's'"):
        jax.jit(lambda x: ours(weights, x, s, t))(x)
    with pytest.raises(TypeError, match="index 't' is float32"):
        jax.jit(ours)(weights, x, t, weights)
